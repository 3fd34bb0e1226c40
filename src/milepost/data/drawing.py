"""Follows how a script's own loop draws from a loader, without a change to that loop.

A checkpoint that is saved in an epoch's last batch leaves a question open. One script resumes with
`for epoch in range(step // len(loader), …)`, and its first loop over the loader is the next epoch.
Another keeps its epoch in the state, and its first loop is the empty rest of the saved one. The
loader can't tell them apart, and a wrong answer gains or loses an epoch. So `Draws` notes which of
the script's variables counts the epochs, and looks at that again after the resume.
"""

from __future__ import annotations

import inspect
import itertools
import linecache
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal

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
        self.before_rest: Callable[[], None] = lambda: None
        """Is called where a `for` statement takes up the pass that was saved."""
        self.before_draw: Callable[[], None] = lambda: None
        self.after_draw: Callable[[Any], None] = lambda batch: None

    def state(self) -> list[Any]:
        """Returns what a checkpoint keeps of the last loop."""
        return [self.counters, self.opening]

    def restore(self, state: list[Any]) -> None:
        """Takes what `state` returned."""
        self.counters, self.opening = state

    def note_loop(self, epoch: int) -> None:
        """Notes the variable `epoch`, or those that have this epoch's number, from 0 or from 1."""
        self.opening = _how_opened()
        integers = _callers_integers().items()
        found = {name: n for name, n in integers if n - epoch in (0, 1) or _is_counter(name)}
        named = [name for name in found if _EPOCH.search(name.rpartition(" ")[2])]
        shortest = min(named, key=lambda name: len(name.rpartition(" ")[2]), default=None)
        self.counters = {shortest: found[shortest]} if shortest else found

    def place_of_loop(self, *, is_sure: bool = False) -> Place | None:
        """Compares the script's variables with `counters`. None where they don't tell.

        With `is_sure`, only a variable that is named for the epoch counts.
        """
        if _how_opened() == "look" != self.opening:
            return Place.ELSEWHERE
        now = _callers_integers()
        is_named = any(_EPOCH.search(name.rpartition(" ")[2]) for name in self.counters)
        moves = {now[name] - before for name, before in self.counters.items() if name in now}
        if not is_named:
            return Place.NEXT_EPOCH if 1 in moves and not is_sure else None
        if not moves:  # Its function may have been renamed since the save.
            return (
                Place.ELSEWHERE
                if self.opening == "for" and not any(map(_is_counter, now))
                else None
            )
        return {0: Place.SAME_EPOCH, 1: Place.NEXT_EPOCH}.get(moves.pop())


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


def _how_opened() -> Opening:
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
