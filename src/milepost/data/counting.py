"""Resumes what counts a loader's batches in a script: `enumerate`, `islice` and Accelerate.

After a resume in mid-epoch, `enumerate(loader)` would count from 0, which shifts an accumulation or
a schedule, and `islice(loader, n)` would give n more batches. Refusing them would stop the many
scripts that only print the count. So at a loop's first batch, `Counts` finds these *wrappers*
through the garbage collector, and after a resume it sets their counts to what they were. Python has
no way to set those, so they are written in memory, once a trial has shown where they lie.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Iterable
from itertools import cycle, islice
from types import GeneratorType
from typing import Any

from milepost.data.batches import is_for_training
from milepost.data.loop_source import Loop, running_loops
from milepost.runtime.allowances import DATA, refuse_inexact
from milepost.runtime.callers import (
    calling_frames,
    instances_in_scope,
    is_users_module,
    users_frames,
)

_WRAPPERS = (enumerate, islice, cycle)
_NAMES = {kind.__name__ for kind in _WRAPPERS}
_COUNT = 0
"""The word of an `enumerate`, after the object's header, that has its next count."""
_START, _STOP, _STEP, _TAKEN = 1, 2, 3, 4
"""The words of an `islice`."""


class Counts:
    """Follows the wrappers around one loader's open loop. The loader adds each batch to `given`."""

    def __init__(self) -> None:
        self.given = 0
        self._opening: dict[str, Any] | None = None
        """The wrappers' numbers at the start of the open loop. It is None if there is no such."""
        self._saved: dict[str, Any] | None = None
        self._wrappers = -1
        """How many the last loop had."""
        self._is_cycled = False

    def state(self) -> dict[str, Any] | None:
        """Returns what `begin` needs to continue the open loop in another process."""
        return self._saved or (self._opening and self._opening | {"given": self.given})

    def restore(self, state: dict[str, Any] | None) -> None:
        """Takes what `state` returned."""
        self._saved = state

    def begin(self, batches: object, *, is_resumed: bool, has_length: bool) -> bool:
        """Notes the wrappers that are asking the iterator `batches` for its first batch.

        If the loop `is_resumed`, they get their saved counts. The result is False if the script was
        about to leave that loop, so that it has no batch left. Raises MismatchError for a wrapper
        that can't be resumed, unless that is allowed.
        """
        saved, self._saved = self._saved if is_resumed else None, None
        wrappers = self._find(batches)
        self._is_cycled = is_for_training() and cycle in map(type, wrappers)
        self._opening, self.given = None, 0
        if has_length:
            self.end(is_exhausted=True)
        if wrappers and not _IS_SETTABLE:
            if is_resumed:
                refuse_inexact("On this Python, enumerate and islice can't be resumed.", DATA)
            return True
        counters, slices = (
            sorted((_words(one) for one in wrappers if type(one) is kind), key=lambda x: x[word])
            for kind, word in ((enumerate, _COUNT), (islice, _STOP))
        )
        if not (counters or slices):
            return True
        loop = _drawing_loop() if counters else None
        self._opening = now = {
            "starts": [counter[_COUNT] for counter in counters],
            "stops": [one[_STOP] for one in slices],
            "offsets": loop.offsets() if loop else {},
        }
        if not saved:
            return True
        given, has_more = saved["given"], True
        if any(one[_START] or one[_STEP] != 1 for one in slices):
            refuse_inexact(
                "The loader continues where it was, so islice(loader, start, …) would leave out "
                "more batches. Give islice only a stop.",
                DATA,
            )
        # A script that has changed a stop, or what it adds to the count, makes up for the resume.
        if now["stops"] == saved["stops"]:
            for one in slices:
                one[_TAKEN] = given
            has_more = not any(0 <= stop <= given for stop in now["stops"])
        if now["offsets"] == saved["offsets"] and len(counters) == len(saved["starts"]):
            for counter, start in zip(counters, saved["starts"], strict=True):
                counter[_COUNT] = start + given
                has_more &= not (loop and loop.breaks_at(start + given - 1))
        self._opening, self.given = saved, given
        return has_more

    def would_have_dropped_one(self) -> bool:
        """Says whether the saved loop was about to draw a batch, and `break` without using it."""
        saved = self._saved
        if not (saved and saved["starts"] and (loop := _drawing_loop())):
            return False
        return loop.breaks_at(saved["starts"][0] + saved["given"], before_its_work=True)

    def end(self, *, is_exhausted: bool) -> None:
        """Notes that the loop is over. Raises MismatchError if `cycle` is about to repeat it."""
        self._opening = None
        if is_exhausted and self._is_cycled:
            self._is_cycled = False
            refuse_inexact(
                "itertools.cycle(loader) repeats the first epoch's batches from memory, which a "
                "resume doesn't have. In its place, write "
                "itertools.chain.from_iterable(itertools.repeat(loader)).",
                DATA,
            )

    def _find(self, batches: object) -> list[Any]:
        frames = list(users_frames())
        if not any(_NAMES.intersection(frame.f_code.co_names) for frame in frames):
            return []
        # A script that keeps the iterator itself may put many wrappers around it, one by one.
        held = {id(value) for frame in frames for value in frame.f_locals.values()}

        def among(objects: Iterable[Any]) -> list[Any]:
            wrappers = [one for one in objects if type(one) in _WRAPPERS]
            return [one for one in wrappers if _draws_from(one, batches, held)]

        # The wrappers have just been made, so a search of the young objects usually finds them.
        found = among([*gc.get_objects(0), *gc.get_objects(1)])
        if len(found) != self._wrappers:
            found = among(gc.get_objects())
        self._wrappers = len(found)
        return found


def accelerators() -> list[Any]:
    """Lists the script's Accelerators, whose `step` counts the batches of an accumulation."""
    kind = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    return instances_in_scope(kind) if kind else []


def _drawing_loop() -> Loop | None:
    loop = next(running_loops(), None)
    return loop if loop and loop.is_drawing else None


def _draws_from(wrapper: Any, batches: object, held: set[int]) -> bool:
    """Says whether a wrapper takes one item from `batches` for each that it gives."""
    for inner in gc.get_referents(wrapper):
        if inner is batches:
            return id(inner) not in held
        if type(inner) is GeneratorType and inner.gi_running:
            # It is a Loader's, or a progress bar's. The script's own may regroup the batches.
            frame = inner.gi_frame
            if frame is batches:
                return id(inner) not in held
            if frame and frame in calling_frames():
                return not is_users_module(frame.f_globals.get("__name__", ""))
        is_link = type(inner) in (*_WRAPPERS, zip, map) or (type(inner) is tuple and len(inner) < 9)
        if is_link and _draws_from(inner, batches, held):
            return True
    return False


def _words(wrapper: Any) -> Any:
    """Returns a view of the machine words that follow a wrapper's header."""
    count = (type(wrapper).__basicsize__ - object.__basicsize__) // ctypes.sizeof(ctypes.c_ssize_t)
    return (ctypes.c_ssize_t * count).from_address(id(wrapper) + object.__basicsize__)


def _has_known_layout() -> bool:
    counter, part = enumerate("", 7), islice(range(9), 2, 8, 3)
    next(part)
    return bool(_words(counter)[_COUNT] == 7 and _words(part)[_START:] == [5, 8, 3, 3])


_IS_SETTABLE = sys.implementation.name == "cpython" and _has_known_layout()
