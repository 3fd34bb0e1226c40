"""Finds the attributes that training has changed in modules, datasets, callbacks and the like.

A module that counts its calls, a dropout rate that a schedule lowers, and a sampler's generator are
all state that no `state_dict` has. Whatever is still as it was built needn't be saved, and mustn't
be restored, since the script may now have good reason to give it another value, such as a path.

The user's own attributes all count. Of a library's, only numbers and generators do, since the
others are mostly hooks and caches that belong to one process. A public name that a library's module
never uses is the user's. What a trainer's or a callback's base class keeps is left to that library.
An object that has filled a cache which can't be saved keeps its flags and whole numbers too, which
may describe that cache.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from milepost.checkpoint.state.objects import GENERATORS, attributes_of, kind_of, set_attribute
from milepost.checkpoint.state.parts import is_stateful
from milepost.runtime.callers import is_users_module
from milepost.tensors import private, wrappers
from milepost.tensors.dtensors import is_dtensor

_NUMBERS = frozenset([int, float])
_SCALARS = frozenset([*_NUMBERS, bool, str, bytes, type(None)])
_CONTAINERS = (list, tuple, set, deque, dict)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_LOOKED_AT = 256
"""How many items of a container or an array are compared, to tell whether it has changed."""
_DEPTH = 4
_ACTIVATION_BYTES = 1 << 20
_CLOCK = re.compile("time|clock|start|beg[ai]n|t0|tic", re.IGNORECASE)
_REQUEST = re.compile("stop|sig|term|preempt|interrupt|exit|kill|requeue", re.IGNORECASE)
"""A flag with such a name asks this process to end, and would end the next one too."""
_SET_UP = re.compile("hook.*ed$|ed_hook|(?<!dis)patched|compiled", re.IGNORECASE)
"""A flag with such a name would keep the next process from setting the same up."""
_YEAR = 365 * 86_400
_MISSING: Any = object()


class ChangedAttributes:
    """Remembers how some objects were built, and gives the attributes that have changed since.

    An attribute goes by a key such as "model.head:calls".
    """

    def __init__(self) -> None:
        self._holders: dict[str, _Holder] = {}
        self._earlier: dict[int, _Holder] = {}
        self._seen: set[int] = set()
        self._stale: list[tuple[_Holder, str, Any]] = []
        """What had changed before the present restore began."""

    def take_over(self, other: ChangedAttributes) -> None:
        """Has the next `follow` count the other's objects as built when that one met them."""
        self._holders |= {f"other {path}": holder for path, holder in other._holders.items()}

    def follow(self, roots: Mapping[str, Any], elsewhere: set[int]) -> None:
        """Follows these objects by name, their submodules, and the plain objects that any hold.

        `elsewhere` has the ids of objects to leave out. One that is followed already still counts
        as it was built.
        """
        self._earlier = {id(holder.owner): holder for holder in self._holders.values()}
        self._holders, self._seen = {}, elsewhere - set(map(id, roots.values()))
        for name, root in roots.items():
            self._follow(name, root, 0)
        self._earlier = {}

    def changed(self) -> dict[str, Any]:
        """Returns the live value of each attribute that has changed, and can be restored."""
        return {
            f"{path}:{name}": value
            for path, holder in self._holders.items()
            for name, value in holder.changed().items()
        }

    def live(self, keys: list[str]) -> dict[str, Any]:
        """Returns those of these attributes that exist, for a restore to fill in place."""
        holders = self._holders.values()
        self._stale = [(one, *item) for one in holders for item in one.changed().items()]
        found = ((key, holder.values().get(name)) for key, holder, name in self._located(keys))
        return {key: value for key, value in found if value is not None}

    def restore(self, values: Mapping[str, Any]) -> None:
        """Sets these attributes, and puts back any other number or flag that `live` found changed.

        One that a `load_state_dict` has set since then stays.
        """
        stale, self._stale = self._stale, []
        for holder, name, value in stale:
            holder.reset(name, value)
        for key, holder, name in self._located(list(values)):
            holder.set(name, values[key])

    def _located(self, keys: list[str]) -> Iterator[tuple[str, _Holder, str]]:
        for key in keys:
            path, _, name = key.rpartition(":")
            if path in self._holders:
                yield key, self._holders[path], name

    def _follow(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _DEPTH:
            return
        members = [("", value)]
        if isinstance(value, nn.Module):
            members = [(name, wrappers.unwrap(m)) for name, m in wrappers.named_modules(value)]
        fresh = {id(m): (name, m) for name, m in reversed(members) if id(m) not in self._seen}
        self._seen |= fresh.keys()
        for name, member in reversed(fresh.values()):
            place = f"{path}.{name}" if name else path
            self._holders[place] = holder = self._earlier.get(id(member)) or _Holder(member)
            for key, item in holder.values().items():
                for inner, held in _objects_in(item):
                    self._follow(f"{place}.{key}{inner}", held, depth + 1)


class _Holder:
    """One object, and a mark of each of its attributes as it was built."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._is_module = owner, isinstance(owner, nn.Module)
        cls: type = type(owner)
        self._is_users = is_users_module(cls.__module__)
        self._inherited = _inherited_names(cls) if self._is_users else frozenset()
        # The values are kept too, so that no new one can take the id of one of them.
        self._built = {name: (value, _mark(value)) for name, value in self.values().items()}
        self._changed: set[str] = set()
        """An attribute stays among these, since a restore sets it to what a mark can't show."""
        counted = (value for name, (value, _) in self._built.items() if self._counts(name, value))
        self._is_plain = all(type(value) in _SCALARS for value in counted)
        self._last: list[Any] = []
        """All its attributes when none had changed. Most modules have only numbers."""

    def values(self) -> dict[str, Any]:
        if not self._is_module:
            return {k: v for k, v in attributes_of(self.owner).items() if k not in self._inherited}
        own = {k: v for k, v in vars(self.owner).items() if k not in _OF_EVERY_MODULE}
        return own | private.transient_buffers(self.owner)

    def changed(self) -> dict[str, Any]:
        everything = [*vars(self.owner).values()] if self._is_plain and self._is_module else []
        if everything and list(map(id, everything)) == list(map(id, self._last)):
            return {}
        now = self.values()
        for name in now.keys() - self._changed:
            if name not in self._built or _mark(now[name]) != self._built[name][1]:
                self._changed.add(name)
        self._last = [] if self._changed else everything
        found = {name: now[name] for name in sorted(self._changed) if name in now}
        kept = {k: v for k, v in found.items() if self._counts(k, v) and self._is_state(k, v)}
        left = found.keys() - kept.keys() - self._inherited
        lost = [found[name] for name in left if not _is_passing(found[name])]
        if not all(map(callable, lost)):
            return {k: v for k, v in kept.items() if type(v) is float or kind_of(v) in GENERATORS}
        # A flag may say that a function has been set up.
        return {name: value for name, value in kept.items() if not lost or type(value) is not bool}

    def reset(self, name: str, stale: Any) -> None:
        built = self._built.get(name, (getattr(type(self.owner), name, _MISSING),))[0]
        if type(stale) in _SCALARS and type(built) in _SCALARS and self.values().get(name) is stale:
            self.set(name, built)

    def set(self, name: str, value: Any) -> None:
        self._changed.add(name)
        self._last = []
        if self._is_module and name in private.transient_buffers(self.owner):
            setattr(self.owner, name, value)
        else:
            set_attribute(self.owner, name, value)

    def _counts(self, name: str, value: Any) -> bool:
        if type(value) in _NUMBERS or kind_of(value) in GENERATORS:
            return True
        if self._is_users:
            return name not in self._inherited
        is_public = self._is_module and not name.startswith("_")
        return is_public and not any(
            name in names_used_by(base) for base in type(self.owner).__mro__
        )

    def _is_state(self, name: str, value: Any) -> bool:
        """False for a clock, a path, a large activation, a cache, and what can't be stored."""
        if isinstance(value, torch.Tensor):
            is_activation = value.grad_fn is not None and value.nbytes > _ACTIVATION_BYTES
            is_plain = type(value) is torch.Tensor and value.layout is torch.strided
            return is_plain and not (is_activation or value.is_meta or value.is_nested)
        if isinstance(value, _CONTAINERS):
            items = [*value.items()] if isinstance(value, dict) else [*value]
            is_flat = all(type(item) in _SCALARS for item in _flattened(items))
            return is_flat or (self._is_module and all(self._is_state(name, x) for x in items))
        if isinstance(value, np.ndarray):
            return value.dtype.kind in "biufc" and not isinstance(value, np.memmap)
        if type(value) in _SCALARS or isinstance(value, np.number | np.bool_):
            is_path = type(value) is str and (os.path.isabs(value) or "://" in value)
            is_of_process = value is True and (_REQUEST.search(name) or _SET_UP.search(name))
            return not (is_clock(name, value) or is_path or is_of_process)
        return kind_of(value) in (*GENERATORS, "enum")


@functools.lru_cache(maxsize=1024)
def _inherited_names(cls: type) -> frozenset[str]:
    """The names that the code of a user's class's bases uses, where those are a trainer's library.

    torch's own bases keep nothing under a name that a user would choose.
    """
    bases = (base for base in cls.__mro__ if not base.__module__.startswith("torch."))
    return frozenset().union(
        *(names_used_by(b) for b in bases if not is_users_module(b.__module__))
    )


@functools.lru_cache(maxsize=1024)
def names_used_by(cls: type) -> frozenset[str]:
    """Returns the attributes and globals that a class's own methods use, and their strings."""
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(cls).values()))
    codes = (one.__code__ for one in methods if inspect.isfunction(one))
    used = (name for code in codes for name in (*code.co_names, *code.co_consts))
    return frozenset(name for name in used if isinstance(name, str))


def _is_passing(value: Any) -> bool:
    """Whether a value that isn't saved can't be a cache, as a clock or an activation can't."""
    return type(value) in _SCALARS or getattr(value, "grad_fn", None) is not None


def is_clock(name: str, value: Any) -> bool:
    """Whether a number is a reading of a clock, which means nothing to another process."""
    if type(value) not in _NUMBERS:
        return False
    is_named = bool(_CLOCK.search(name))
    for unit in (1, 10**3, 10**9):
        if abs(value - time.time() * unit) < _YEAR * unit:
            return is_named or (type(value) is float and unit == 1)
    is_reading = type(value) is float and value != int(value) if abs(value) < _YEAR else False
    return is_named and is_reading and abs(value - time.monotonic()) < 3600


def _flattened(items: list[Any]) -> Iterator[Any]:
    for item in items:
        yield from item if type(item) in (list, tuple) else (item,)


def _objects_in(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the plain objects that an attribute is or lists, such as a dataset's transforms."""
    is_short_list = type(value) in (list, tuple) and len(value) <= _LOOKED_AT
    for label, item in enumerate(value) if is_short_list else [(None, value)]:
        if kind_of(item) in ("object", "dataclass") and not (
            is_stateful(item) and not isinstance(item, nn.Module)
        ):
            yield "" if label is None else f".{label}", item


def _mark(value: Any, depth: int = 0) -> Any:
    """Returns something cheap that differs once the value has changed, even in place."""
    if type(value) in _SCALARS:
        return repr(value) if type(value) is float else value
    if isinstance(value, torch.Tensor):
        is_counted = not (is_dtensor(value) or value.is_inference())
        return id(value), is_counted and private.version_of(value)
    if isinstance(value, np.ndarray):
        is_read = value.dtype.kind in "biufc" and not isinstance(value, np.memmap)
        return id(value), is_read and value.flat[:: 1 + value.size // _LOOKED_AT].tobytes()
    if isinstance(value, _CONTAINERS) and depth < 2:
        items = value.values() if isinstance(value, dict) else value
        return len(value), [_mark(item, depth + 1) for item in islice(items, _LOOKED_AT)]
    # A generator always counts as changed. One without a seed starts otherwise in each process.
    return object() if kind_of(value) in GENERATORS else id(value)
