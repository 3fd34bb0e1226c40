// The part of the simulated GPU that torch only accepts from C++: a device guard, hooks, allocators
// and generators. What streams and events mean is decided in Python, behind one callback.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

using namespace c10;

namespace {

// In the order of `Request` in native.py.
enum Request {
  NEW_STREAM, RECORD, BLOCK, QUERY_EVENT, WAIT_FOR_EVENT, QUERY_STREAM, WAIT_FOR_STREAM,
  WAIT_FOR_DEVICE,
};

constexpr int MOST_DEVICES = 2;
constexpr size_t ALIGNMENT = 512;

DeviceType kind;
DispatchKey key;
DeviceIndex device_count;
int64_t (*callback)(int, int64_t, int64_t);

// A stream's id is unique across devices, and that of a default stream is its device's index.
thread_local DeviceIndex current_device = 0;
thread_local int64_t current_streams[MOST_DEVICES] = {0, 1};

int64_t ask(Request request, int64_t first = 0, int64_t second = 0) {
  int64_t answer = callback(request, first, second);
  TORCH_CHECK(answer >= 0, "called a synchronizing CUDA operation");
  return answer;
}

DeviceIndex index_of(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < device_count, "invalid device ordinal");
  return index;
}

Stream stream_on(Device device, int64_t id) {
  return Stream(Stream::UNSAFE, Device(kind, index_of(device)), id);
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kind; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kind, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {kind, std::exchange(current_device, index_of(device))};
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, index_of(device)); }
  Stream getNewStream(Device device, int) const override {
    return stream_on(device, ask(NEW_STREAM, index_of(device)));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  bool queryStream(const Stream& stream) const override { return ask(QUERY_STREAM, stream.id()); }
  void synchronizeStream(const Stream& stream) const override { ask(WAIT_FOR_STREAM, stream.id()); }
  void synchronizeDevice(DeviceIndex index) const override {
    ask(WAIT_FOR_DEVICE, index_of({kind, index}));
  }

  // An event is a number, which starts at 1 since a null pointer is one that was never recorded.
  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    *event = reinterpret_cast<void*>(ask(RECORD, stream.id()));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) ask(BLOCK, reinterpret_cast<int64_t>(event), stream.id());
  }
  bool queryEvent(void* event) const override {
    return !event || ask(QUERY_EVENT, reinterpret_cast<int64_t>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) ask(WAIT_FOR_EVENT, reinterpret_cast<int64_t>(event));
  }
};

// In the order of `Usage` in native.py.
struct Usage {
  int64_t capacity, limit, allocated, peak_allocated, reserved, peak_reserved, frees, refusals;
};

// As torch's caching allocator does, it hands a freed block out again at once, on the same stream.
struct Memory final : DeviceAllocator {
  struct Block {
    void* address;
    DeviceIndex device;
    int64_t stream;
    int64_t size;
  };

  std::mutex mutex;
  std::multimap<std::pair<int64_t, int64_t>, Block*> cache;
  Usage usage[MOST_DEVICES] = {};

  DataPtr allocate(size_t bytes) override;
  void release(Block* block) {
    std::lock_guard held(mutex);
    usage[block->device].allocated -= block->size;
    cache.insert({{block->stream, block->size}, block});
  }

  // Freeing memory waits for the device, as `cudaFree` does.
  void empty_cache_of(DeviceIndex device) {
    ask(WAIT_FOR_DEVICE, device);
    std::lock_guard held(mutex);
    std::erase_if(cache, [&](auto& entry) {
      Block* block = entry.second;
      if (block->device != device) return false;
      usage[device].reserved -= block->size;
      usage[device].frees++;
      free(block->address);
      delete block;
      return true;
    });
  }

  Block* take(DeviceIndex device, int64_t size) {
    std::lock_guard held(mutex);
    Usage& used = usage[device];
    Block* block;
    if (auto cached = cache.find({current_streams[device], size}); cached != cache.end()) {
      block = cached->second;
      cache.erase(cached);
    } else if (used.reserved + size <= used.limit) {
      block = new Block{aligned_alloc(ALIGNMENT, size), device, current_streams[device], size};
      // New memory isn't zero on a GPU. The rest of a large block is left unmapped, for ballast.
      memset(block->address, 0xAB, std::min<int64_t>(size, 1 << 20));
      used.peak_reserved = std::max(used.peak_reserved, used.reserved += size);
    } else {
      return nullptr;
    }
    used.peak_allocated = std::max(used.peak_allocated, used.allocated += size);
    return block;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    memcpy(target, source, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {
    for (DeviceIndex device = 0; device < device_count; device++) empty_cache_of(device);
  }
  void recordStream(const DataPtr&, Stream) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = usage[device].allocated;
    stats.allocated_bytes[0].peak = usage[device].peak_allocated;
    stats.reserved_bytes[0].current = usage[device].reserved;
    stats.reserved_bytes[0].peak = usage[device].peak_reserved;
    stats.num_device_free = usage[device].frees;
    stats.num_ooms = usage[device].refusals;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex device) override {
    usage[device].peak_allocated = usage[device].allocated;
    usage[device].peak_reserved = usage[device].reserved;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return {usage[device].capacity - usage[device].reserved, usage[device].capacity};
  }
};

// Tensors may be freed after static objects have been, so it is never destroyed.
Memory& memory = *new Memory;

DataPtr Memory::allocate(size_t bytes) {
  Device device(kind, current_device);
  if (!bytes) return {nullptr, device};
  int64_t size = bytes + -bytes % ALIGNMENT;
  Block* block = take(current_device, size);
  if (!block) {
    empty_cache_of(current_device);
    block = take(current_device, size);
  }
  if (!block) {
    usage[current_device].refusals++;
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory, on a simulated GPU.");
  }
  return {block->address, block, [](void* block) { memory.release(static_cast<Block*>(block)); }, device};
}

// The host memory that is pinned, by torch's allocator or by registering it.
struct Pinned final : Allocator {
  std::mutex mutex;
  std::map<int64_t, int64_t> sizes;

  void add(int64_t address, int64_t size) {
    std::lock_guard held(mutex);
    sizes[address] = size;
  }
  bool remove(int64_t address) {
    std::lock_guard held(mutex);
    return sizes.erase(address);
  }
  bool contains(int64_t address) {
    std::lock_guard held(mutex);
    auto range = sizes.upper_bound(address);
    return range != sizes.begin() && address < std::prev(range)->first + std::prev(range)->second;
  }
  DataPtr allocate(size_t bytes) override;
  void copy_data(void* target, const void* source, size_t bytes) const override {
    memcpy(target, source, bytes);
  }
};

Pinned& pinned = *new Pinned;

DataPtr Pinned::allocate(size_t bytes) {
  size_t size = bytes + ALIGNMENT - bytes % ALIGNMENT;
  void* address = aligned_alloc(ALIGNMENT, size);
  add(reinterpret_cast<int64_t>(address), size);
  auto release = [](void* address) {
    pinned.remove(reinterpret_cast<int64_t>(address));
    free(address);
  };
  return {address, address, release, Device(kCPU)};
}

// A CPU generator that says it is the device's. Kernels draw from a CPU copy of its state.
struct DeviceGenerator final : at::CPUGeneratorImpl {
  explicit DeviceGenerator(DeviceIndex index) {
    device_ = Device(kind, index);
    key_set_ = DispatchKeySet(key);
  }
  // Copying a device's generator asks for these. Here the state holds the position.
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t) override {}
};

template <typename Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* address) const override {
    return pinned.contains(reinterpret_cast<int64_t>(address));
  }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return device_count > 0; }
  DeviceIndex current_device() const override { return ::current_device; }
};

struct OnDevice {
  explicit OnDevice(std::optional<Device> device)
      : earlier(std::exchange(current_device, device ? index_of(*device) : current_device)) {}
  ~OnDevice() { current_device = earlier; }
  DeviceIndex earlier;
};

ScalarType checked(std::optional<ScalarType> type) {
  TORCH_CHECK_TYPE(
      kind == kCUDA || dtype_or_default(type) != kDouble, "The simulated device has no float64.");
  return dtype_or_default(type);
}

at::Tensor empty(
    IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  OnDevice guard(device);
  return at::detail::empty_generic(size, &memory, DispatchKeySet(key), checked(type), format);
}

at::Tensor empty_strided(
    IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>) {
  OnDevice guard(device);
  return at::detail::empty_strided_generic(size, stride, &memory, DispatchKeySet(key), checked(type));
}

}  // namespace

extern "C" {

// torch caches the CUDA hooks at their first use, so this must come before it is imported.
void install(bool as_cuda, int count, int64_t capacity) {
  kind = as_cuda ? DeviceType::CUDA : DeviceType::PrivateUse1;
  key = as_cuda ? DispatchKey::CUDA : DispatchKey::PrivateUse1;
  device_count = count;
  for (Usage& usage : memory.usage) usage.capacity = usage.limit = capacity;
  impl::registerDeviceGuard(kind, new Guard);
  SetAllocator(kind, &memory);
  if (as_cuda) {
    at::CUDAHooksRegistry()->Register(
        "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<CudaHooks>(); });
  } else {
    at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
  }
  auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  library->impl("empty.memory_format", empty);
  library->impl("empty_strided", empty_strided);
}

// A CPU build refuses to resize a CUDA storage, as FSDP does to free and regain its parameters.
void resize_storage(StorageImpl* storage, int64_t bytes) {
  OnDevice guard(storage->device());
  DataPtr resized = memory.allocate(bytes);
  if (size_t kept = std::min<size_t>(bytes, storage->nbytes())) memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(bytes);
}

void set_callback(decltype(callback) function) { callback = function; }
Usage* usage_of(int device) { return &memory.usage[device]; }
int64_t current_stream_of(int device) { return current_streams[device]; }
void pin(int64_t address, int64_t size) { pinned.add(address, size); }
bool unpin(int64_t address) { return pinned.remove(address); }
bool is_pinned(int64_t address) { return pinned.contains(address); }
}
