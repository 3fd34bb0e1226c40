"""Tells the epoch to whatever has `set_epoch`: a loader, its samplers and its datasets.

Such an object is called a *listener* here. This module remembers what each was last told, since
training and scoring may share a dataset, and a repeated call may reset it.
"""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from milepost.tensors import private

_HOLDERS = ("sampler", "batch_sampler", "dataset", "datasets", "base_dataloader")

_told: dict[int, int] = {}
"""The epoch that each object was last told, by its id."""


def listeners(*sources: Any) -> list[Any]:
    """Finds the objects with `set_epoch` among the sources and their samplers and datasets.

    Inner ones come first, so that an outer one that passes the epoch on has the last word.
    """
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
    """Says whether any of the listeners was last told another epoch, or none."""
    return any(_told.get(id(listener)) != epoch for listener in found)


def tell(found: Iterable[Any], epoch: int, *, again: bool = False) -> None:
    """Calls `set_epoch` on the listeners that have another epoch, or with `again` on all."""
    for listener in found:
        if again or _told.get(id(listener)) != epoch:
            listener.set_epoch(epoch)
            with suppress(TypeError):  # One that can't be referred to weakly is told each time.
                if id(listener) not in _told:
                    weakref.finalize(listener, _told.pop, id(listener), None)
                _told[id(listener)] = epoch


def rewind(source: Any) -> None:
    """Tells epoch 0 to the listeners that training has used, before a pass that scores."""
    tell([listener for listener in listeners(source) if id(listener) in _told], 0)


def restart_workers(source: Any) -> None:
    """Ends a DataLoader's persistent workers, if their copies of the dataset need the new epoch."""
    if isinstance(source, DataLoader) and source.persistent_workers and listeners(source.dataset):
        private.drop_iterator(getattr(source, "base_dataloader", source))
