"""Runs torch's operators on the simulated device: each is the CPU's, over the same memory."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulated_gpu import KIND, native
from tests.simulated_gpu.timeline import Span, timeline

KEY = "CUDA" if KIND == "cuda" else "PrivateUse1"
aten = torch.ops.aten

default_generators = []
registered = {}
"""By its start, each range of host memory that was pinned after it was allocated."""
_libraries = []

_METADATA_ONLY = {aten.set_, aten.is_set_to, aten._reshape_alias}
_TAKES_HOST_TENSORS = {aten.index, aten.index_put_, aten._index_put_impl_}
_SYNCHRONIZING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def install():
    everything, operators = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    _libraries.extend([everything, operators])
    everything.fallback(_kernel, KEY)
    operators.impl("copy_", _copy, KEY)
    operators.impl("resize_", _resize, KEY)
    operators.impl("record_stream", _record_stream, KEY)
    operators.impl("native_dropout", _dropout, KEY)
    operators.impl("histc", _histogram, KEY)


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == KIND


def current_stream(device):
    return native.library().current_stream_of(device.index)


def alias_of(tensor):
    """A CPU tensor at the same address. Like a kernel's pointer, it keeps nothing alive."""
    storage = tensor.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def spans_of(tensors):
    spans = []
    for tensor in tensors:
        if tensor.numel():
            last = sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            base = tensor.untyped_storage().data_ptr() if is_ours(tensor) else 0
            start = tensor.data_ptr()
            spans.append(Span(base, start, start + (last + 1) * tensor.element_size()))
    return spans


def _kernel(operator, *arguments, **options):
    if operator.is_view or operator.overloadpacket in _METADATA_ONLY:
        host = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        return operator.redispatch(host, *arguments, **options)
    schema = operator._schema
    given = dict(zip((a.name for a in schema.arguments), arguments, strict=False)) | options
    leaves = tree_leaves(given)
    device = _device_of(operator, leaves)
    is_written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    written = [given[a.name] for a in is_written if a.name in given]
    on_host = tree_map(_on_host, given)
    # An `out` tensor may be resized by the kernel, which a raw address can't be.
    scratch = [a.name for a in is_written if a.is_out and is_ours(given[a.name])]
    scratch = [name for name in scratch if given[name].numel() <= 1]
    on_host |= {name: on_host[name].new_empty(0) for name in scratch}
    result = _drawing(operator, device, on_host)
    for name in scratch:
        alias_of(given[name].resize_(on_host[name].shape)).copy_(on_host[name])
    if any(returned.alias_info for returned in schema.returns):
        result = written[0] if len(schema.returns) == 1 else tuple(written)
    else:
        result = tree_map(functools.partial(_on_device, device), result)
    stream, changed = current_stream(device), filter(is_ours, tree_leaves([written, result]))
    timeline.launch(stream, str(operator), spans_of(filter(is_ours, leaves)), spans_of(changed))
    if _synchronizes(operator, leaves):
        timeline.wait_for_stream(stream)
    return result


def _device_of(operator, leaves):
    """Refuses a mixture as torch does: only a CPU tensor of no dimensions may join in."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.ndim or is_ours(tensor)}
    if operator.overloadpacket in _TAKES_HOST_TENSORS:
        devices.discard(torch.device("cpu"))
    if len(devices) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(sorted(map(str, devices)))}, in {operator}"
        )
    if devices:
        return devices.pop()
    named = next(leaf for leaf in leaves if isinstance(leaf, torch.device))
    return torch.empty(0, device=named).device


def _synchronizes(operator, leaves):
    """Whether the host needs the data to know the result, or its shape."""
    if operator.overloadpacket is aten.index:
        return any(is_ours(leaf) and leaf.dtype is torch.bool for leaf in leaves[1:])
    return not _SYNCHRONIZING.isdisjoint(operator.tags)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if is_ours(value):
        return alias_of(value)
    # A Python number arrives as a float64 tensor, which would change the result's type.
    is_number = isinstance(value, torch.Tensor) and not value.ndim and value.dtype is torch.float64
    return value.item() if is_number else value


def _on_device(device, value):
    if not isinstance(value, torch.Tensor):
        return value
    is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(value)
    value = value if is_dense else value.contiguous()
    tensor = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    alias_of(tensor).copy_(value)
    return tensor


def _drawing(operator, device, arguments):
    """Runs the CPU's kernel, with any random numbers from the device's generator."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(**arguments)
    generator = arguments.get("generator") or default_generators[device.index]
    if generator.device.type != KIND:
        raise RuntimeError(f"Expected a '{KIND}' device type for generator but found 'cpu'")
    takes_one = any(a.name == "generator" for a in operator._schema.arguments)
    stand_in = torch.Generator() if takes_one else torch.default_generator
    earlier = stand_in.get_state()
    stand_in.set_state(generator.get_state())
    try:
        return operator(**arguments | ({"generator": stand_in} if takes_one else {}))
    finally:
        generator.set_state(stand_in.get_state())
        stand_in.set_state(earlier)


def _copy(target, source, non_blocking=False):
    if is_ours(target) and is_ours(source):
        # Between two devices, torch makes the streams of both wait for each other.
        ours, theirs = current_stream(source.device), current_stream(target.device)
        timeline.order(ours, theirs)
        timeline.launch(ours, "a copy", spans_of([source]), spans_of([target]))
        timeline.order(theirs, ours)
        alias_of(target).copy_(alias_of(source))
    elif is_ours(target):
        _copy_to_device(target, source, non_blocking)
    else:
        _copy_to_host(target, source, non_blocking)
    return target


def _copy_to_device(target, source, non_blocking):
    stream = current_stream(target.device)
    if not (non_blocking and native.library().is_pinned(source.data_ptr())):
        # The driver takes its own copy of pageable memory before the call returns.
        timeline.launch(stream, "a copy from the host", writes=spans_of([target]))
        alias_of(target).copy_(source)
        if not non_blocking:
            timeline.wait_for_stream(stream)
        return
    timeline.deliver_to(stream)
    watched, sent = _held(source), source.clone()

    def check():
        if not torch.equal(_bytes_of(watched), _bytes_of(sent)):
            timeline.report("The host wrote to pinned memory that a copy was still reading.")

    timeline.launch(stream, "a copy from the host", spans_of([source]), spans_of([target]), check)
    alias_of(target).copy_(sent)


def _copy_to_host(target, source, non_blocking):
    stream = current_stream(source.device)
    if non_blocking and native.library().is_pinned(target.data_ptr()):
        spans = spans_of([source]), spans_of([target])
        arrive = functools.partial(_held(target).copy_, alias_of(source).clone())
        timeline.launch(stream, "a copy to the host", *spans, arrive)
    else:
        timeline.launch(stream, "a copy to the host", spans_of([source]))
        timeline.wait_for_stream(stream)
        alias_of(target).copy_(alias_of(source))


def _held(pinned):
    """torch keeps its own pinned memory until copies are over, but not registered memory."""
    alias = alias_of(pinned)
    if not any(pinned.data_ptr() in addresses for addresses in list(registered.values())):
        alias.owner = pinned.untyped_storage()
    return alias


def _bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    return tensor.set_(torch.empty(size, dtype=tensor.dtype, device=tensor.device))


def _record_stream(tensor, stream):
    """The memory isn't handed out again before that stream's work so far is over."""
    storage = tensor.untyped_storage()
    timeline.launch(stream.stream_id, "record_stream", at_end=lambda: storage)


def _histogram(values, *arguments):
    """Unlike the CPU's, CUDA's takes integers."""
    return _kernel(aten.histc.default, values.float(), *arguments).to(values.dtype)


def _dropout(values, rate, is_training):
    mask = torch.empty_like(values).bernoulli_(1 - rate)
    return values * mask / (1 - rate), mask.bool()
