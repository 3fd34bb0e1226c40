"""Finds the random generators that a dataset or a collate function has of its own, and seeds them.

Such a generator would make a batch depend on all the batches that this process has loaded before,
which a resume leaves out. So it is treated like the global generators in `rng`: seeded for each
sample or batch, and then put back as it was, since the training loop may draw from it too.
"""

from __future__ import annotations

import functools
import logging
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader

from milepost.data import rng
from milepost.runtime.callers import is_users_module

Result = TypeVar("Result")

KINDS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_PLAIN = frozenset([str, bytes, int, float, bool, type(None)])
_CONTAINERS = (dict, list, tuple)
_OPAQUE = (torch.Tensor, np.ndarray, np.generic, ModuleType, logging.Logger, DataLoader)
_FEW, _MOST_ITEMS, _MOST_OBJECTS = 32, 1000, 20_000
"""The limits that keep a search short, however many samples a dataset holds in memory."""


class OwnGenerators:
    """Seeds the generators that can be reached from `holders` while a batch is loaded.

    `origin` is a digest of their states at first, or 0 if there are none. It goes into each seed,
    so two datasets that were seeded differently still differ. A checkpoint has to keep it, since a
    generator without a seed starts elsewhere in the next process.
    """

    def __init__(self, *holders: Any) -> None:
        self._holders = holders
        self._found: list[tuple[Any, int]] = []
        """Each generator, with a number that it shares with those that are in the same state."""
        self._searched_for: object = None
        digests = [digest_of(generator) for generator in find(*holders)]
        self.origin = rng.derive(*digests) if digests else 0

    def state(self) -> dict[str, int]:
        """Returns the entries that a loader adds to its position: none without any generator."""
        return {"origin": self.origin} if self.origin else {}

    def restore(self, position: Mapping[str, Any]) -> None:
        """Takes over the origin in a saved position, if it has one."""
        self.origin = position.get("origin", self.origin)

    @property
    def has_any(self) -> bool:
        """Whether the last search has found a generator."""
        return bool(self._found)

    def forget(self) -> None:
        """Has the next load look for the generators again, since they may have been replaced."""
        self._searched_for = None

    def lend(
        self, load: Callable[[], Result], occasion: object = None, *, may_repeat: bool = True
    ) -> Result:
        """Calls `load`, which may call `seed`, and undoes what it seeds and draws.

        The generators are looked for in each process, and again when `occasion` changes, as an
        epoch does. If that first load makes new ones, it is repeated with those seeded too, unless
        `may_repeat` is False.
        """
        if self._searched_for == (now := (os.getpid(), occasion)):
            return self._lend(load) if self._found else load()
        self._search()
        result, self._searched_for = self._lend(load), now
        return self._lend(load) if self._search() and may_repeat else result

    def seed(self, seed: int) -> None:
        """Seeds each generator from this number and `origin`."""
        for generator, number in self._found:
            seed_one(generator, rng.derive(seed, self.origin, number))

    def _lend(self, load: Callable[[], Result]) -> Result:
        before = [(generator, state_of(generator)) for generator, _ in self._found]
        try:
            return load()
        finally:
            for generator, state in before:
                set_state(generator, state)

    def _search(self) -> bool:
        """Finds the generators, and says whether any of them is new."""
        before, found = self._found, find(*self._holders)
        # Two that were seeded alike stay alike, as for the same crop of an image and of its mask.
        numbers: dict[int, int] = {}
        self._found = [(one, numbers.setdefault(digest_of(one), len(numbers))) for one in found]
        return not {*map(id, found)} <= {id(generator) for generator, _ in before}


def find(*holders: Any, besides: Iterable[Any] = ()) -> list[Any]:
    """Lists the generators that the holders can reach, nearest first, except for the global ones.

    The search follows attributes, short containers and closures. In code that isn't an installed
    library's, it also follows class attributes and the global variables that a function names. It
    doesn't enter the objects in `besides`.
    """
    seen = {id(random.random.__self__), id(np.random.rand.__self__), id(torch.default_generator)}  # type: ignore[attr-defined]
    seen.update(map(id, besides))
    found, waiting = [], list(holders)
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), KINDS):
            if not isinstance(value, random.SystemRandom):
                found.append(value)
        elif len(waiting) < _MOST_OBJECTS:
            waiting += [held for held in _held_by(value) if type(held) not in _PLAIN]
    return found


def rewind(found: list[Any], restore: Callable[[], None]) -> Callable[[], None]:
    """Calls `restore`, which sets generators back for a replay, and returns what to call after it.

    That undoes `restore` for those that the replay hasn't drawn from, which may be the loop's.
    """
    before = list(map(state_of, found))
    restore()
    digests = list(map(digest_of, found))

    def finish() -> None:
        for generator, state, digest in zip(found, before, digests, strict=True):
            if digest_of(generator) == digest:
                set_state(generator, state)

    return finish


def state_of(generator: Any) -> Any:
    """Returns a copy of a generator's state, in values that a checkpoint can hold."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Puts a generator into a state that `state_of` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_one(generator: Any, seed: int) -> None:
    """Seeds a generator of any kind in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        if isinstance(bits := generator._bit_generator, np.random.MT19937):
            generator.seed(seed >> 32)
        else:
            generator.set_state(type(bits)(seed).state | {"has_gauss": 0, "gauss": 0.0})  # type: ignore[operator]
    elif type(bits := generator.bit_generator) is np.random.PCG64:
        # This takes a tenth of the time of making a new one.
        words = {"state": xxhash.xxh3_128_intdigest(b"", seed), "inc": seed << 1 | 1}
        bits.state = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}  # type: ignore[typeddict-item]
    else:
        bits.state = type(bits)(seed).state


def digest_of(generator: Any) -> int:
    """Returns a hash of a generator's state."""

    def plain(state: Any) -> Any:
        if isinstance(state, dict):
            return list(map(plain, state.values()))
        return np.asarray(state).tobytes() if hasattr(state, "shape") else state

    return rng.derive(plain(state_of(generator)))


def _held_by(value: Any) -> Iterator[Any]:
    """Yields what an object refers to, without running any of its properties."""
    kind = type(value)
    if issubclass(kind, _OPAQUE) or str(kind.__module__).startswith("milepost.data."):
        return
    if issubclass(kind, type):
        if is_users_module(str(value.__module__)):
            yield from (*vars(value).values(), *value.__bases__)
    elif kind is FunctionType:
        yield from _held_by_function(value)
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind in (MethodType, type(len), staticmethod, classmethod):
        yield from (getattr(value, name, None) for name in ("__self__", "__func__"))
    elif issubclass(kind, _CONTAINERS):
        yield from _items(value)
    else:
        yield kind
        if kind.__dictoffset__:
            with suppress(AttributeError):  # From Python 3.12 on, a TypeVar hides its own.
                yield from object.__getattribute__(value, "__dict__").values()
        for slot in _slots(kind):
            with suppress(AttributeError):
                yield slot.__get__(value)


def _held_by_function(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    # A library's global generators make such things as ids, and no samples.
    if is_users_module(str(function.__globals__.get("__name__"))):
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            yield from map(function.__globals__.get, code.co_names)


def _items(container: Any) -> Iterable[Any]:
    """Returns a container's items, or none where they look like samples and not like transforms."""
    base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    items, count = (dict.values if base is dict else base.__iter__), base.__len__(container)
    if count <= _FEW:
        return list(items(container))
    first = next(iter(items(container)))
    is_sample = type(first) in _PLAIN or isinstance(first, _CONTAINERS + _OPAQUE)
    return [] if is_sample or count > _MOST_ITEMS else list(items(container))


def _slots(kind: type) -> list[Any]:
    slotted = [base for base in kind.__mro__ if vars(base).get("__slots__")]
    members = (member for base in slotted for member in vars(base).values())
    return [member for member in members if type(member).__name__ == "member_descriptor"]
