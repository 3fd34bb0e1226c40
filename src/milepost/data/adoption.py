"""Makes the loader in a script's state resume, though the script iterates over it directly.

`for batch in loader` asks the loader's class for `__iter__`. While a loader is *adopted*, that
method hands it to an `AdoptedLoader`, which reads it through the `adapter`, and leaves the class's
other instances alone. The store saves and restores the `AdoptedLoader` in the loader's place.

`StrayPasses` notices a DataLoader that a loop is reading, and that nobody has adopted.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from milepost.data import rng
from milepost.data.adapter import Method, ResumableLoader, holders_of, length_of
from milepost.data.batches import Pinnable
from milepost.data.drawing import Draws, Place, how_opened
from milepost.data.fetching import unchanged
from milepost.data.loader import Loader
from milepost.data.streams.datasets_library import shuffle_generators, streams_in
from milepost.runtime.callers import is_users_module
from milepost.tensors import private

_END: Any = object()
_OURS = unchanged, Pinnable
"""The collate functions of the DataLoaders that Milepost makes for itself."""

_adopted: dict[int, AdoptedLoader] = {}
"""By the id of the user's loader."""
_is_reading: ContextVar[bool] = ContextVar("is_reading", default=False)
"""Set while an adapter reads, which needs the loaders' own iteration."""
_users: dict[tuple[type, str], tuple[Any, int]] = {}
"""Each method that is wrapped, with the original and the number of those who need the wrapper."""


def adopted(value: Any) -> Any:
    """Returns the `AdoptedLoader` that stands for a loader, and any other value as it is."""
    found = _adopted.get(id(value))
    return found if found and found.stands_in else value


def is_adopted(value: Any) -> bool:
    """Whether the passes over this iterable are followed already."""
    return id(value) in _adopted


def is_loader(value: Any) -> bool:
    """Whether it is a DataLoader or a stream. Other iterables may be mere collections."""
    if isinstance(value, DataLoader | IterableDataset):
        return True
    # A user's class around a shuffled stream may pass on that stream's state, which is incomplete.
    is_iterable = isinstance(value, Iterable) and hasattr(value, "state_dict")
    return is_iterable and not isinstance(value, Loader | nn.Module) and bool(streams_in(value))


class AdoptedLoader:
    """Counts the passes over a user's loader and their batches, and resumes the one that is open.

    Creating it adopts the loader, until `close`.
    """

    def __init__(self, loader: Any) -> None:
        self.loader, self.draws = loader, Draws(self._batches_left)
        self.stands_in = is_loader(loader)
        """False for an iterable that may hold more than a position, and is saved beside this."""
        # The state of a shuffled stream leaves out its buffer, and that of Accelerate's its order.
        is_replayed = shuffle_generators(loader) or hasattr(loader, "base_dataloader")
        self._adapter = ResumableLoader(loader, () if is_replayed else list(Method))
        private.drop_early_iterator(getattr(loader, "base_dataloader", None))
        self._passes = self._done = 0
        self._batches: int | None = None
        """The length of the open pass, if that is known."""
        self._is_exhausted = True
        self._saved: dict[str, Any] | None = None
        """The state that was restored, until a step has ended or its pass has been read."""
        self._is_opened = False
        """Whether a pass has been opened since that state was restored."""
        self._pass: Callable[[], _Pass | None] = lambda: None
        self._was_left = False
        """Whether the script had dropped the last pass by the end of the last step."""
        self._has_lasted = False
        """Whether the last pass was open at the end of a step."""
        self._at_opening: dict[str, Any] = {}
        """The samplers' counts and orders, as they were before the last pass was opened."""
        self._stack = ExitStack()
        owner = next(cls for cls in type(self.loader).__mro__ if "__iter__" in vars(cls))
        self._stack.enter_context(_wrapped(owner, "__iter__", _iterate))
        _adopted[id(self.loader)] = self
        self._stack.callback(_adopted.pop, id(self.loader), None)

    def close(self) -> None:
        """Gives the loader its own iteration back."""
        self._stack.close()
        self.draws.batches_left = lambda: None  # It refers back to this object.

    @property
    def knows_position(self) -> bool:
        """False if the script may be in a pass that it had opened before the adoption."""
        return bool(self._passes or self._saved or self._adapter.loads_state)

    def end_step(self) -> None:
        """Notes that a step has ended, so that a pass which is open was no mere look."""
        if self._is_opened:
            self._saved, self._was_left = None, self._pass() is None
            self._has_lasted |= not (self._was_left or self._is_exhausted)

    def state_dict(self) -> dict[str, Any]:
        """Returns the number of passes, the batches of the last, and how to open that again."""
        if self._saved and not self._is_opened:
            return self._saved
        counts = {"passes": self._passes, "done": self._done, "is_exhausted": self._is_exhausted}
        now = self._samplers()
        moved = {k: v for k, v in self._at_opening.items() if not np.array_equal(v, now.get(k, ()))}
        facts = {"was_left": self._was_left, "has_lasted": self._has_lasted, "samplers": moved}
        facts["batches"] = self._batches
        with _Reading():
            return counts | facts | {"adapter": self._adapter.position()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Has the script's next loop over the loader continue from that state."""
        if "adapter" not in state:  # It is the loader's own, saved while that wasn't adopted.
            self.loader.load_state_dict(state)
            return
        self._saved, self._is_opened = state, False

    def open(self) -> Iterator[Any]:
        """Returns the iterator that the script gets for the loader."""
        saved, is_resumed = self._saved, False
        if saved and saved["passes"]:
            length = length_of(self.loader)
            if length and saved["done"] == saved.get("batches"):  # The length may have changed.
                saved = saved | {"done": length}
            is_at_end = saved["is_exhausted"] or saved["done"] == length
            place = self.draws.place_of_loop(is_sure=saved["is_exhausted"] or not is_at_end)
            if place is Place.ELSEWHERE:
                return self._aside()
            # A pass that has ended within a step, as one over a rollout does, has no rest.
            if saved["is_exhausted"] and saved["has_lasted"] and place is Place.SAME_EPOCH:
                self.draws.counters = {}  # So that the script's next loop is the next epoch.
                return iter(())
            has_moved_on = place is Place.NEXT_EPOCH and (is_at_end or self.draws.opening != "held")
            is_resumed = not (saved["is_exhausted"] or saved["was_left"] or has_moved_on)
            if has_moved_on and is_at_end and not (saved["is_exhausted"] or self._is_opened):
                self.draws.note_skipped_end()
            with _Reading():
                if is_resumed:
                    self._adapter.resume_at(saved["adapter"], saved["done"])
                    self._set_samplers(saved["samplers"])
                else:
                    self._adapter.resume_after(saved["adapter"], was_complete=is_at_end)
            if is_resumed and self.draws.opening == "for":
                self.draws.before_rest()
            self._passes, self._done = saved["passes"], saved["done"]
        if not is_resumed:
            self.draws.before_draw()
            self._passes, self._done = self._passes + 1, 0
        self.draws.note_loop(self._passes - 1)
        self._at_opening = {key: copy.copy(value) for key, value in self._samplers().items()}
        self._has_lasted = is_resumed
        self._is_opened, self._is_exhausted, self._batches = True, False, length_of(self.loader)
        with _Reading():
            opened = _Pass(self, iter(self._adapter), is_resumed)
        self._pass, self._was_left = weakref.ref(opened), False
        return opened

    def _samplers(self) -> dict[str, Any]:
        """Lists what a sampler may change as it is opened: a count of epochs, or its order."""
        return {
            f"{number} {name}": value
            for number, holder in enumerate(holders_of(self.loader)[1:])
            for name, value in getattr(holder, "__dict__", {}).items()
            if is_users_module(type(holder).__module__) and _is_count_or_order(value)
        }

    def _set_samplers(self, values: dict[str, Any]) -> None:
        holders = holders_of(self.loader)[1:]
        for key in values.keys() & self._samplers().keys():
            number, _, name = key.partition(" ")
            setattr(holders[int(number)], name, copy.copy(values[key]))

    def _batches_left(self) -> int | None:
        return None if self._batches is None else self._batches - self._done

    def _aside(self) -> Iterator[Any]:
        """Gives the batches from the start, and leaves the position and the generators alone."""
        with rng.preserved(), _Reading():
            batches = iter(self.loader)
        while True:
            with rng.preserved(), _Reading():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def begin(self, opened: _Pass, batches: Iterator[Any], is_resumed: bool) -> None:
        """Resumes the counts around a pass. Raises StopIteration if the script was to leave it."""
        has_length = self._batches is not None
        is_look = self.draws.opening == "look"
        if is_look or self.draws.counts.begin(opened, is_resumed=is_resumed, has_length=has_length):
            return
        if not self._adapter.loads_state:
            with _Reading():  # The samplers change as the pass is opened, as they did before.
                next(batches, None)
        self._saved = None
        raise StopIteration

    def take(self, batches: Iterator[Any]) -> Any:
        """Returns the next batch of the open pass, or raises StopIteration."""
        if self._done != self._batches:
            self.draws.before_draw()
        with _Reading():
            batch = next(batches, _END)
        if batch is _END:
            self._saved, self._is_exhausted = None, True
            self.draws.counts.end(is_exhausted=True)
            raise StopIteration
        self._done += 1
        self.draws.counts.given += 1
        self.draws.after_draw(batch)
        return batch


class _Pass:
    """Has a length if the loader has, as torch's own iterators do."""

    def __init__(self, owner: AdoptedLoader, batches: Iterator[Any], is_resumed: bool) -> None:
        self._owner, self._batches = owner, batches
        self._is_resumed, self._has_begun = is_resumed, False

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        if not self._has_begun:
            self._has_begun = True
            self._owner.begin(self, self._batches, self._is_resumed)
        return self._owner.take(self._batches)

    def __len__(self) -> int:
        return len(self._owner.loader)


class StrayPasses:
    """Within its `with` block, notes the DataLoaders that are read and haven't been adopted."""

    def __init__(self) -> None:
        self.step = 0
        """The step that has ended last. The caller keeps it current."""
        self._steps: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        """For each iterator, the steps after which this pass gave its first and its last batch."""
        self._stack = ExitStack()

    def __enter__(self) -> StrayPasses:
        self._stack.enter_context(_wrapped(private.LoaderIterator, "__next__", _next_batch))
        self._stack.enter_context(_wrapped(DataLoader, "__iter__", _iterate))
        _watching.append(self)
        self._stack.callback(_watching.remove, self)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def note(self, iterator: Any) -> None:
        """Notes that an iterator is about to give a batch."""
        is_new = not private.pass_of(iterator).batches or iterator not in self._steps
        if is_new:
            # A `for` loop drops its iterator when it is left, so one that a save finds will last.
            will_last = how_opened() == "for" and not private.is_persistent(iterator)
            self._steps[iterator] = self.step - will_last, self.step
        else:
            self._steps[iterator] = self._steps[iterator][0], self.step

    def in_mid_epoch(self) -> list[private.LoaderPass]:
        """Returns the passes that serve more than one step, and have batches left."""
        lasting = (each for each, (first, last) in list(self._steps.items()) if first != last)
        return [one for one in map(private.pass_of, lasting) if one.batches != length_of(one.order)]


_watching: list[StrayPasses] = []


def _iterate(original: Callable[..., Any], loader: Any) -> Any:
    if _is_reading.get():
        return original(loader)
    if found := _adopted.get(id(loader)):
        return found.open()
    if _watching and private.has_workers_to_start(loader) and loader.collate_fn not in _OURS:
        # Starting them draws a number once in each process, and so once more after a resume.
        with rng.preserved():
            original(loader)
    return original(loader)


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    if not _is_reading.get() and private.pass_of(iterator).collate not in _OURS:
        for watching in _watching:
            watching.note(iterator)
    return original(iterator)


def _is_count_or_order(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return type(value) is int or (type(value) is list and set(map(type, value)) == {int})


class _Reading:
    """Sets `_is_reading` for a block. Each batch pays for it, so it is no `contextmanager`."""

    def __enter__(self) -> None:
        self._token = _is_reading.set(True)

    def __exit__(self, *_: object) -> None:
        _is_reading.reset(self._token)


@contextmanager
def _wrapped(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Has a class's method call `wrapper` with the original, until nobody needs that any more."""
    original, count = _users.get((owner, name), (vars(owner)[name], 0))
    _users[owner, name] = original, count + 1
    setattr(owner, name, functools.wraps(original)(lambda self: wrapper(original, self)))
    try:
        yield
    finally:
        if count := _users.pop((owner, name))[1] - 1:
            _users[owner, name] = original, count
        else:
            setattr(owner, name, original)
