"""Follows how a script's own loop draws from a loader, without a change to that loop.

A checkpoint that is saved in an epoch's last batch leaves a question open. One script resumes with
`for epoch in range(step // len(loader), …)`, and its first loop over the loader is the next epoch.
Another keeps its epoch in the state, and its first loop is the empty rest of the saved one. The
loader can't tell them apart, and a wrong answer gains or loses an epoch. So `Draws` notes which of
the script's variables counts the epochs, and looks at that again after the resume. Where none does,
it goes by how many turns the `range` of the loop around it has left.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal

from milepost.data.counting import Counts, accelerators
from milepost.data.loop_source import Loop, running_loops
from milepost.runtime.callers import calling_frames, users_frames

_CALLERS = 6
"""How far up from the loader the counter is looked for, past such wrappers as tqdm's."""
_EPOCH = re.compile(r"(?<![a-z])(epoch|ep)(?![a-z])", re.IGNORECASE)


Opening = Literal["for", "look", "held", "wrapped"]
"""How a script opens a loader: in a `for` statement, for one batch, as an iterator or a generator
that may outlast an epoch, or otherwise, as within `zip`."""


class Place(Enum):
    """Where a script's first loop after a resume stands, compared with the one that was saved."""

    SAME_EPOCH = auto()
    NEXT_EPOCH = auto()
    ELSEWHERE = auto()
    """It isn't the training's loop, as a look at one batch isn't."""


class Draws:
    """Hears of each loop over one loader, and of each batch that the script takes from it.

    The loader calls `before_draw` and `after_draw`, which whoever is interested may replace.
    """

    def __init__(self, batches_left: Callable[[], int | None]) -> None:
        self.batches_left = batches_left
        """Returns how many batches this epoch has left, if that is known."""
        self.counters: dict[str, int] = {}
        """The variables that may count the epochs, with their values in the last loop."""
        self.opening: Opening = "wrapped"
        self.counts = Counts()
        self._turns_left: int | None = None
        """Those of the `range` around the last loop, with that loop's own."""
        self._ranges: dict[ast.For, Any] = {}
        self._outer = {loop.place: loop.variable for loop in running_loops() if not loop.is_drawing}
        """The loops around the resume itself, such as one of retries, which count no epochs."""
        self.before_rest: Callable[[], None] = lambda: None
        """Is called where a `for` statement takes up the pass that was saved."""
        self.before_skipping: Callable[[list[str]], None] = lambda calls: None
        """Gets the calls after the saved epoch's loop, where the script passes over those."""
        self.before_loop: Callable[[], None] = lambda: None
        self.before_draw: Callable[[], None] = lambda: None
        self.after_draw: Callable[[Any], None] = lambda batch: None

    def state(self) -> list[Any]:
        """Returns what a checkpoint keeps of the last loop."""
        steps = [accelerator.step for accelerator in accelerators()]
        return [self.counters, self.opening, self.counts.state(), self._turns_left, steps]

    def restore(self, state: list[Any]) -> None:
        """Takes what `state` returned."""
        self.counters, self.opening, *rest = state
        counts, self._turns_left, steps = rest or (None, None, [])
        self.counts.restore(counts)
        for accelerator, step in zip(accelerators(), steps, strict=False):
            accelerator.step = step

    def note_loop(self, epoch: int) -> None:
        """Notes the variable `epoch`, or those that have this epoch's number, from 0 or from 1."""
        self.before_loop()
        self.opening = how_opened()
        integers = self._integers().items()
        found = {name: n for name, n in integers if n - epoch in (0, 1) or _is_counter(name)}
        named = [name for name in found if _EPOCH.search(name.rpartition(" ")[2])]
        shortest = min(named, key=lambda name: len(name.rpartition(" ")[2]), default=None)
        self.counters = {shortest: found[shortest]} if shortest else found
        self._turns_left = None if shortest or self.opening != "for" else self._turns_around()

    def place_of_loop(self, *, is_sure: bool = False) -> Place | None:
        """Compares the script's variables with `counters`. None where they don't tell.

        With `is_sure`, only a variable that is named for the epoch counts.
        """
        if how_opened() == "look" != self.opening:
            return Place.ELSEWHERE
        now = self._integers()
        is_named = any(_EPOCH.search(name.rpartition(" ")[2]) for name in self.counters)
        moves = {now[name] - before for name, before in self.counters.items() if name in now}
        if not is_named:
            if self._turns_left and self._turns_around() == self._turns_left - 1:
                return Place.NEXT_EPOCH
            return Place.NEXT_EPOCH if 1 in moves and not is_sure else None
        if not moves:  # Its function may have been renamed since the save.
            return (
                Place.ELSEWHERE
                if self.opening == "for" and not any(map(_is_counter, now))
                else None
            )
        return {0: Place.SAME_EPOCH, 1: Place.NEXT_EPOCH}.get(moves.pop())

    def note_skipped_end(self) -> None:
        """Notes that the save came before an epoch's loop had ended, and the script is past it."""
        if how_opened() == "for" and (loop := self._loop_around()):
            self.before_skipping(loop.calls_left())

    def _loop_around(self) -> Loop | None:
        loop = next((one for one in running_loops() if not one.is_drawing), None)
        return None if loop is None or loop.place in self._outer else loop

    def _integers(self) -> dict[str, int]:
        outer = {name for name in self._outer.values() if not _is_counter(name)}
        return {name: value for name, value in _callers_integers().items() if name not in outer}

    def _turns_around(self) -> int | None:
        """Returns how many turns are left to the loop around the loader's, if it has a `range`."""
        if (loop := self._loop_around()) is None:
            return None
        if loop.node not in self._ranges:  # Its bounds may name variables that the steps change.
            self._ranges[loop.node] = loop.value_of(loop.node.iter)
        turns, turn = self._ranges[loop.node], loop.value_of(loop.counter)
        is_within = isinstance(turns, range) and type(turn) is int and turn in turns
        return len(turns) - turns.index(turn) if is_within else None


def _is_counter(name: str) -> bool:
    return bool(_EPOCH.fullmatch(name.rpartition(" ")[2]))


def _callers_integers() -> dict[str, int]:
    """Returns the integers in the functions that are calling, each as "function variable".

    Those of a first argument, such as `self`, count too, where they are named for the epoch.
    """
    found: dict[str, int] = {}
    for frame in itertools.islice(calling_frames(), _CALLERS):
        first = frame.f_code.co_varnames[0] if frame.f_code.co_argcount else ""
        own = getattr(frame.f_locals.get(first), "__dict__", {})
        values = {k: v for k, v in own.items() if _EPOCH.search(str(k))} | dict(frame.f_locals)
        found |= {f"{frame.f_code.co_name} {k}": v for k, v in values.items() if type(v) is int}
    return found


def how_opened() -> Opening:
    """Reads the script's line that is opening a loader."""
    if (frame := next(users_frames(), None)) is None:
        return "wrapped"
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    if "next(iter(" in line:
        return "look"
    if frame.f_code.co_flags & inspect.CO_GENERATOR:
        return "held"
    if line.startswith("for "):
        return "for"
    return "held" if re.search(r"\b(iter|next)\(", line) else "wrapped"
