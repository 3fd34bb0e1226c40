"""Tells the epoch to whatever has `set_epoch`: a loader, its samplers and its datasets."""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from milepost.tensors import private

_HOLDERS = ("sampler", "batch_sampler", "dataset", "datasets", "base_dataloader")

_told: dict[int, int] = {}
"""The epoch that each object was last told, by its id. Training and scoring may share a dataset."""


def listeners(*sources: Any) -> list[Any]:
    """Inner ones first, so that an outer one that passes the epoch on has the last word."""
    found, waiting, seen = [], list(sources), {}
    while waiting:
        value = waiting.pop(0)
        if value is None or id(value) in seen:
            continue
        seen[id(value)] = value
        if callable(getattr(value, "set_epoch", None)):
            found.append(value)
        for name in _HOLDERS:
            inner: Any = getattr(value, "__dict__", {}).get(name)
            is_many = name == "datasets" and isinstance(inner, list | tuple)
            waiting += inner if is_many else [inner]
    return found[::-1]


def is_outdated(found: Iterable[Any], epoch: int) -> bool:
    return any(_told.get(id(listener)) != epoch for listener in found)


def tell(found: Iterable[Any], epoch: int, *, again: bool = False) -> None:
    """Calls `set_epoch`.

    Unless `again`, it skips objects that have this epoch already, since the call may reset them.
    """
    for listener in found:
        if again or _told.get(id(listener)) != epoch:
            listener.set_epoch(epoch)
            with suppress(TypeError):  # One that can't be referred to weakly is told each time.
                if id(listener) not in _told:
                    weakref.finalize(listener, _told.pop, id(listener), None)
                _told[id(listener)] = epoch


def rewind(source: Any) -> None:
    """For a pass that scores: undoes what the training has told any object that it shares."""
    tell([listener for listener in listeners(source) if id(listener) in _told], 0)


def restart_workers(source: Any) -> None:
    """Persistent workers would go on with their copies of the dataset, which were never told."""
    if isinstance(source, DataLoader) and source.persistent_workers and listeners(source.dataset):
        private.drop_iterator(getattr(source, "base_dataloader", source))
