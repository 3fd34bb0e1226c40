"""Gives the simulated device its Python module: `torch.cuda` with new insides, or `torch.sim`."""

import contextlib
import os
import sys
import types

import torch

from tests.simulated_gpu import KIND, kernels, native
from tests.simulated_gpu.timeline import timeline

accelerator = torch.accelerator
_callback = native.Callback(timeline.answer)
_started_in = None
"""The id of the process that has initialised the device."""
_INVALID_VALUE, _ALREADY_REGISTERED, _NOT_REGISTERED = 1, 712, 713


def install():
    native.library().set_callback(_callback)
    # A thread of the device's own would leave the main thread idle during a backward pass.
    torch.autograd.set_multithreading_enabled(False)
    if KIND == "cuda":
        from tests.simulated_gpu import collectives

        members = _any_accelerator() | _cuda_only()
        for module in (torch.cuda.random, torch.cuda.memory, torch.cuda.graphs):
            vars(module).update({name: members[name] for name in members.keys() & vars(module)})
        vars(torch.cuda).update(members)
        torch.UntypedStorage.clone = _clone_storage
        collectives.install()
        sys.modules["bitsandbytes"] = None  # It would load CUDA kernels of its own, even for peft.
    else:
        module = types.ModuleType("torch.sim")
        vars(module).update(_any_accelerator() | _generators())
        torch.utils.rename_privateuse1_backend(KIND)
        torch._register_device_module(KIND, module)
        torch._tensor_str.tensor_totype = torch.Tensor.float  # Printing would ask for float64.
    torch.UntypedStorage.resize_ = _resize_storage
    kernels.install()
    for index in range(native.device_count()):
        kernels.default_generators.append(torch.Generator(torch.device(KIND, index)))


def _index_of(device=None):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return accelerator.current_device_index() if device is None else device


def _lazy_init():
    global _started_in
    if _is_in_bad_fork():
        raise RuntimeError(f"Cannot re-initialize {KIND.upper()} in forked subprocess.")
    if _started_in is None:
        _started_in = os.getpid()
        torch.empty(1, pin_memory=True)  # torch takes nothing for pinned until it has pinned some.


def _is_in_bad_fork():
    return _started_in not in (None, os.getpid())


class _Device(accelerator.device_index):
    def __init__(self, device):
        super().__init__(None if device in (None, -1) else _index_of(device))


def _any_accelerator():
    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0):
            return torch.Stream(torch.device(KIND, _index_of(device)))

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
            return torch.Event(KIND)

    return {
        "_is_in_bad_fork": _is_in_bad_fork,
        "_lazy_init": _lazy_init,
        "init": _lazy_init,
        "is_initialized": lambda: _started_in == os.getpid(),
        "is_available": lambda: native.device_count() > 0,
        "device_count": native.device_count,
        "current_device": _index_of,
        "set_device": lambda device: accelerator.set_device_index(_index_of(device)),
        "device": _Device,
        "synchronize": lambda device=None: accelerator.synchronize(_index_of(device)),
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: accelerator.current_stream(_index_of(device)),
        "set_stream": accelerator.set_stream,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "empty_cache": accelerator.empty_cache,
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
    }


def _generators():
    """`torch.cuda` has these already, on top of its `default_generators`."""
    generators = kernels.default_generators

    def seed_all(seed):
        for generator in generators:
            generator.manual_seed(seed)

    return {
        "manual_seed": lambda seed: generators[_index_of()].manual_seed(seed),
        "manual_seed_all": seed_all,
        "get_rng_state": lambda device=None: generators[_index_of(device)].get_state(),
        "set_rng_state": lambda state, device=None: generators[_index_of(device)].set_state(state),
    }


def _cuda_only():
    def usage(device=None):
        return native.usage_of(_index_of(device))

    def set_fraction(fraction, device=None):
        usage(device).limit = int(fraction * usage(device).capacity)

    def set_sync_debug_mode(mode):
        timeline.forbids_waiting = mode in ("error", 2)

    def occupy(cycles):
        timeline.launch(accelerator.current_stream().stream_id, "a long kernel")

    def properties(device=None):
        name, memory = "Simulated GPU", usage(device).capacity
        bus = {"memory_clock_rate": 1_000_000, "memory_bus_width": 1024}
        return types.SimpleNamespace(name=name, major=8, minor=0, total_memory=memory, **bus)

    runtime = types.SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    return {
        "_lazy_call": lambda call, **_: call(),
        "_sleep": occupy,
        "cudart": lambda: runtime,
        "default_generators": kernels.default_generators,
        "get_allocator_backend": lambda: "native",
        "get_device_properties": properties,
        "get_per_process_memory_fraction": lambda d=None: usage(d).limit / usage(d).capacity,
        "set_per_process_memory_fraction": set_fraction,
        "get_sync_debug_mode": lambda: 2 * timeline.forbids_waiting,
        "set_sync_debug_mode": set_sync_debug_mode,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda device=None: accelerator.get_memory_info(_index_of(device)),
        "memory_stats": _memory_stats,
        "reset_peak_memory_stats": lambda d=None: accelerator.reset_peak_memory_stats(_index_of(d)),
    }


def _memory_stats(device=None):
    return accelerator.memory_stats(_index_of(device)) if _started_in else {}


def _register(address, size, flags):
    if flags > 15:
        return _INVALID_VALUE
    if native.library().is_pinned(address):
        return _ALREADY_REGISTERED
    native.library().pin(address, size)
    kernels.registered[address] = range(address, address + size)
    return 0


def _unregister(address):
    accelerator.synchronize()
    kernels.registered.pop(address, None)
    return 0 if native.library().unpin(address) else _NOT_REGISTERED


def _resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    if storage.device.type != KIND:
        return resize(storage, size)
    native.library().resize_storage(storage._cdata, size)
    return storage


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """A CPU build can't construct a CUDA storage, which `copy.deepcopy` of a tensor asks for."""
    if storage.device.type != "cuda":
        return clone(storage)
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()
