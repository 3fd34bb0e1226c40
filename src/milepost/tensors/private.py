"""What the layers above need of torch's private attributes, behind plain names.

Check each of these when torch is upgraded.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree
from torch.utils.data._utils import worker as _worker

pytree = _pytree
"""Flattens and rebuilds nested containers, including those that libraries have registered."""

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""Returns a tensor's counter, which goes up with each write in place that autograd knows of."""


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns a COO tensor's indices and values. The public accessors need it to be coalesced."""
    return {"indices": tensor._indices(), "values": tensor._values().detach()}


def metadata_in(state: object) -> Any:
    """Returns the modules' versions that a state dict carries, or None."""
    return getattr(state, "_metadata", None)


def set_metadata(state: Any, metadata: Mapping[str, Any]) -> None:
    """Attaches the modules' versions to a state dict, where `load_state_dict` looks for them."""
    vars(state)["_metadata"] = OrderedDict(metadata)


def one_of_each_class(model: torch.nn.Module) -> Iterable[torch.nn.Module]:
    """Returns one module of each class in the model.

    `model.modules()` takes several times as long, since it builds every name.
    """
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return dict(zip(map(type, found), found, strict=True)).values()


def drop_iterator(loader: Any) -> None:
    """Ends a DataLoader's persistent workers."""
    loader._iterator = None


def pose_as_worker(worker: tuple[int, int] | None, base_seed: int, dataset: Any) -> None:
    """Makes `get_worker_info` describe a worker, given as its id and the count, or return None."""
    _worker._worker_info = worker and _worker.WorkerInfo(
        id=worker[0], num_workers=worker[1], seed=base_seed + worker[0], dataset=dataset
    )


@contextmanager
def keeping_worker_info() -> Iterator[None]:
    """Undoes any `pose_as_worker` at the end of the block."""
    before = _worker._worker_info
    try:
        yield
    finally:
        _worker._worker_info = before


def is_marked_as_parameter(tensor: torch.Tensor) -> bool:
    """Whether `nn.Parameter` has marked this tensor subclass, which keeps its own class."""
    return hasattr(tensor, "_is_param")


@torch.no_grad()
def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source, all of one dtype, into its target: with one kernel for common floats."""
    if sources[0].dtype in (torch.float32, torch.bfloat16, torch.float16):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def lerp_each(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """Moves each tensor towards its end by the fraction `weight`, in place and with one kernel."""
    torch._foreach_lerp_(tensors, ends, weight)


def mark_as_stepped(optimizer: Any) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True


def inner_schedulers(scheduler: object) -> Iterable[Any]:
    """Returns the schedulers that a `SequentialLR` or a `ChainedScheduler` holds, or none."""
    return getattr(scheduler, "_schedulers", ())


def default_store() -> Any:
    """Returns the key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_begun() -> dict[str, int]:
    """Returns how many collectives this rank has begun, by process group. Any thread may ask."""
    counts: dict[str, int] = {}
    for group, name in list(torch.distributed.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # Only some backends count.
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def is_view(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is a view of another."""
    return tensor._base is not None


LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
"""The class of all the iterators that a DataLoader gives."""


class LoaderPass(NamedTuple):
    """What a DataLoader's iterator reads, and how many `batches` of this pass it has given."""

    dataset: Any
    order: Any
    collate: Any
    batches: int


def pass_of(iterator: Any) -> LoaderPass:
    """Returns the facts of a `LoaderIterator`."""
    return LoaderPass(
        iterator._dataset, iterator._index_sampler, iterator._collate_fn, iterator._num_yielded
    )


def has_scheduler(optimizer: Any) -> bool:
    """Returns whether one of torch's learning-rate schedulers has been built on an optimizer."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def transient_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Returns a module's own buffers that its state dict leaves out."""
    return {name: module._buffers[name] for name in module._non_persistent_buffers_set}


def takes_hooks(optimizer: Any) -> bool:
    """Returns False for a wrapper that has skipped `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_manual_seed() -> bool:
    """Whether `torch.manual_seed` was called, which seeds CUDA too, or notes that for later."""
    if torch.cuda.is_initialized():
        return torch.cuda.initial_seed() == torch.initial_seed()
    return any(torch.cuda._lazy_seed_tracker.get_calls())


def is_persistent(iterator: Any) -> bool:
    """Whether a DataLoader keeps this iterator, and its workers, from one pass to the next."""
    return bool(iterator._persistent_workers)


def has_workers_to_start(loader: Any) -> bool:
    """Whether it is a DataLoader with persistent workers that has never been opened."""
    is_persistent = getattr(loader, "persistent_workers", False)
    return bool(is_persistent and getattr(loader, "_iterator", True) is None)


def drop_early_iterator(loader: Any) -> None:
    """Drops the pass that torchdata's loader has opened for a `state_dict` before any iteration."""
    if getattr(loader, "_initial_iter_for_state_dict", False):
        loader._initial_iter_for_state_dict, loader._iterator = False, None


def record_offsets(path: str, records: list[str]) -> list[int]:
    """Returns where these records start in a file that `torch.save` wrote."""
    reader: Any = torch._C.PyTorchFileReader(path)
    return [reader.get_record_offset(record) for record in records]


def tensor_over_storage(storage: Any) -> torch.Tensor:
    """Returns a flat tensor over all of a storage, typed or not, as `torch.save` meets one."""
    untyped = getattr(storage, "_untyped_storage", storage)
    dtype = getattr(storage, "dtype", torch.uint8)
    is_plain = dtype.is_floating_point and not untyped.nbytes() % dtype.itemsize
    empty = torch.empty(0, dtype=dtype if is_plain else torch.uint8, device=untyped.device)
    return empty.set_(untyped)
