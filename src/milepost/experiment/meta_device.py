"""Initialises a model that was built on the meta device, and may since have been sharded.

The task's `init_weights` gets a copy of the unsharded model, whose tensors are proxies with no
memory. A tensor is made whole only while operations use it, and each rank then keeps its shard. So
any code can initialise the model, its values are the same however it is sharded, and a rank never
holds all of it.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from milepost.data import rng
from milepost.errors import first_few, require
from milepost.experiment.context import Context
from milepost.experiment.task import Task, defines
from milepost.runtime import distributed
from milepost.tensors import wrappers
from milepost.tensors.dtensors import box_of, is_dtensor, local_part, sharding_of
from milepost.tensors.private import pytree

TaskModels = list[tuple[str | None, Task, nn.Module]]
"""Each task's name, the task and its model."""

_BLANK_BYTE = 0x7F
"""A boolean that is neither of the two."""


def has_meta_tensors(model: nn.Module) -> bool:
    """Whether any of the model's parameters or buffers is on the meta device."""
    return any(tensor.is_meta for tensor in itertools.chain(model.parameters(), model.buffers()))


def prepare_init(
    model: nn.Module, models: TaskModels, stage: int, job: Context
) -> Callable[[], None]:
    """Returns the function that allocates the model and runs each task's `init_weights`.

    Call this before the model is sharded, and that function afterwards. Either raises UsageError if
    a tensor would be left without values.
    """
    _refuse_what_cannot_be_filled(model, models)
    cache = _WholeTensors(job.device)
    slots: dict[str, _Slot] = {}
    proxies: dict[int, Any] = {}
    for key, tensor in _tensors(model):
        if id(tensor) not in proxies:
            slots[key] = _Slot(cache, is_set=not tensor.is_meta)
            proxy = _Proxy(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), slots[key])
            is_parameter = isinstance(tensor, nn.Parameter)
            proxies[id(tensor)] = (
                nn.Parameter(proxy, tensor.requires_grad) if is_parameter else proxy
            )
    skeleton, parts = copy.deepcopy((model, [part for _, _, part in models]), proxies)

    @torch.no_grad()
    def fill() -> None:
        _allocate(model, job.device)
        targets = dict(_tensors(model))
        for key, slot in slots.items():
            require(key in targets, f"parallelize has removed or renamed {key}.")
            slot.target = targets[key]
        with rng.isolated(job.seed, "init", stage, device=job.device):
            for (_, task, _), part in zip(models, parts, strict=True):
                task.init_weights(part)
        for key, tensor in _tensors(skeleton):
            if key in slots and getattr(tensor, "slot", None) is not slots[key]:  # It was replaced.
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                _Proxy(whole, slots[key]).copy_(tensor)
        cache.clear()
        unset = [key for key, slot in slots.items() if not slot.is_set]
        require(
            not unset,
            f"The model was built on the meta device, and init_weights leaves all or part of "
            f"{first_few(unset, 8)} without values.",
        )

    return fill


def _refuse_what_cannot_be_filled(model: nn.Module, models: TaskModels) -> None:
    for _, task, _ in models:
        require(
            defines(task, "init_weights"),
            f"The model is built on the meta device, where its constructor can't initialise it. "
            f"Give {type(task).__name__} an init_weights(model) method that does.",
        )
    loose = [
        f"{path}.{name}".lstrip(".")
        for path, module in wrappers.named_modules(model)
        for name, value in vars(module).items()
        if name not in ("_parameters", "_buffers")
        and any(isinstance(x, torch.Tensor) and x.is_meta for x in pytree.tree_leaves(value))
    ]
    require(
        not loose,
        f"{first_few(loose)} is on the meta device, and is neither a parameter nor a buffer, so it "
        'would never get values. Register it as a buffer, or make it with device="cpu".',
    )


class _Slot:
    """The link from a proxy to `target`, the model's real tensor, which may be sharded."""

    target: Any

    def __init__(self, cache: _WholeTensors, *, is_set: bool) -> None:
        self.cache, self.is_set = cache, is_set
        self.has_been_whole = is_set


class _WholeTensors:
    """Holds unsharded copies of the tensors that the last operation has used."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._whole: dict[_Slot, torch.Tensor] = {}

    def take(self, slots: list[_Slot]) -> dict[_Slot, torch.Tensor]:
        """Makes these slots' tensors whole, after writing all others back to the model."""
        self.clear(keep=slots)
        for slot in slots:
            if slot not in self._whole:
                target = slot.target.detach()
                if not slot.has_been_whole:
                    self._whole[slot] = _blank_like(target, self.device)
                else:
                    whole = target.full_tensor() if is_dtensor(target) else target
                    self._whole[slot] = whole.clone(memory_format=torch.contiguous_format)
        return self._whole

    def clear(self, keep: list[_Slot] | tuple[()] = ()) -> None:
        """Writes this rank's shard of each tensor back, and frees it, except those in `keep`."""
        for slot in [slot for slot in self._whole if slot not in keep]:
            whole = self._whole.pop(slot)
            slot.is_set, slot.has_been_whole = not _has_blanks(whole), True
            _copy_share(whole, slot.target.detach())


class _Proxy(torch.Tensor):
    """Stands for a slot's tensor, or a view of it, and runs each operation on the whole one.

    It has no memory. It reports the job's device, since some initialisers skip meta tensors.
    """

    slot: _Slot
    form: torch.Tensor

    @staticmethod
    def __new__(cls: Any, form: torch.Tensor, slot: _Slot) -> Any:
        proxy = cls._make_wrapper_subclass(
            *(cls, form.shape, form.stride(), form.storage_offset()),
            dtype=form.dtype,
            device=slot.cache.device,
        )
        proxy.slot, proxy.form = slot, form
        return proxy

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        if function.is_view:
            views = function(args[0].form, *args[1:], **given[1])
            return pytree.tree_map(lambda form: _Proxy(form, args[0].slot), views)
        used = [x for x in pytree.tree_leaves(given) if isinstance(x, _Proxy)]
        whole = used[0].slot.cache.take([x.slot for x in used])
        real = {
            id(x): whole[x.slot]
            .view(-1)
            .view(x.dtype)
            .as_strided(x.shape, x.stride(), x.storage_offset())
            for x in used
        }
        arguments, options = pytree.tree_map_only(_Proxy, lambda x: real[id(x)], given)
        written = {id(real[id(x)]): x for x in used}
        return pytree.tree_map(lambda x: written.get(id(x), x), function(*arguments, **options))


def _blank_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a tensor that is filled with a value which no initialiser gives."""
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if blank.is_floating_point() or blank.is_complex():
        return blank.fill_(torch.nan)
    blank.view(-1).view(torch.uint8).fill_(_BLANK_BYTE)
    return blank


def _has_blanks(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    are_blank = (tensor.view(-1, 1).view(torch.uint8) == _BLANK_BYTE).all(1)
    # Among a narrow type's few values, the blank one may well be meant.
    is_narrow = tensor.element_size() < 4 and tensor.dtype is not torch.bool
    return bool(are_blank.any() and (not is_narrow or are_blank.all()))


def _allocate(model: nn.Module, device: torch.device) -> None:
    """As `to_empty`, but ties stay, and so do the values of what wasn't on the meta device."""
    before = list(_tensors(model))
    kept = {key: tensor.detach() for key, tensor in before if not tensor.is_meta}
    first_keys: dict[int, str] = {}
    ties = {key: first_keys.setdefault(id(tensor), key) for key, tensor in before}
    del before
    model.to_empty(device=device)
    now, modules = dict(_tensors(model)), dict(wrappers.named_modules(model))
    for key, first in ties.items():
        if now[key] is not now[first]:
            path, _, name = key.rpartition(".")
            setattr(modules[path], name, now[first])
        elif key in kept:
            local_part(now[key]).copy_(local_part(kept[key]))


def _copy_share(whole: torch.Tensor, target: torch.Tensor) -> None:
    if not is_dtensor(target):
        target.copy_(whole)
    elif local_part(target).numel():
        box = box_of(tuple(target.shape), sharding_of(target), distributed.rank())
        assert box
        cuts = tuple(slice(at, at + size) for at, size in zip(*box, strict=True))
        local_part(target).copy_(whole[cuts])


def _tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters and buffers with their names. A tied one comes under each name."""
    for path, module in wrappers.named_modules(model):
        for own in (module.named_parameters, module.named_buffers):
            for name, tensor in own(recurse=False, remove_duplicate=False):
                yield f"{path}.{name}".lstrip("."), tensor
