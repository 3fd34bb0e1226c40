"""Says when a save is due, for each kind of interval that `Every` can give."""

import math
import statistics
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from milepost.checkpoint import CheckpointWriter, Every, check_state, walk
from milepost.data.loader import Loader
from milepost.errors import UsageError, first_few, require

_STEPS = 50
_SAVES = 5
"""How many of the latest undisturbed steps, and of the latest saves, the estimate is taken from."""


class SaveSchedule:
    """Tells a loop when to save with `writer`. All ranks ask together, and get the same answer."""

    def __init__(self, every: Every | None, writer: CheckpointWriter) -> None:
        self._every, self._writer = every, writer
        self._pace = Pace(every.overhead) if every and every.overhead else None
        self._epochs = EpochCount(every.epochs) if every and every.epochs else None
        self._previous_step: int | None = None
        """The last step that was saved, resumed or found not to be due."""
        self._last_saved_at = time.monotonic()

    def follow(self, state: Mapping[str, Any]) -> None:
        """Finds the Loader whose epochs are counted, if any are. Call it with each step's state."""
        if self._epochs:
            self._epochs.follow(state)

    def note_saved(self, step: int, started: float | None = None) -> None:
        """Begins the next interval, after a resume or after a save that began at `started`."""
        if self._pace and started is not None:
            self._pace.note_save(step, started)
        if self._epochs:
            self._epochs.note_saved()
        self._previous_step, self._last_saved_at = int(step), time.monotonic()

    def is_due(self, step: int) -> bool:
        """Whether the interval is over, or the last save was dropped. Ask after each step."""
        every, writer = self._every, self._writer
        if writer.needs_retake():
            return True
        if every is None or step == writer.last_step:
            return False
        if every.steps:
            return self._has_passed_multiple(step, every.steps)
        if self._epochs:
            return self._epochs.is_due()
        if self._pace:
            return writer.ranks.largest([self._seconds_left(self._pace, step)])[0] <= 0
        waited = time.monotonic() - self._last_saved_at
        return writer.ranks.largest([waited])[0] >= (every.seconds or 0)

    def _has_passed_multiple(self, step: int, interval: int) -> bool:
        """A step may advance by more than 1, as a count of tokens does, and so skip a multiple."""
        previous = step if self._previous_step is None else self._previous_step
        if step % interval == 0 or step // interval > previous // interval:
            return True
        self._previous_step = int(step)  # A tensor that counts the steps changes in place.
        return False

    def _seconds_left(self, pace: "Pace", step: int) -> float:
        now, is_writing, metrics = time.monotonic(), self._writer.is_writing, self._writer.metrics
        written = metrics.written
        pace.note_step(step, now, None if is_writing else (metrics.blocked.last, written.last))
        # Behind a write that hangs no save would ever be due, and nobody would notice.
        patience = max(60.0, 10 * written.last) if written.count else 1800.0
        is_hanging = is_writing and now - self._last_saved_at > patience
        return 0.0 if is_hanging else pace.seconds_left(now)


@dataclass
class _Span:
    """From a save's call to the end of the first step that ends after its writing."""

    started: float
    ended: float = 0.0
    steps: int = 0
    blocked: float = 0.0
    written: float = 0.0


class Pace:
    """Spaces saves so that they take the share `overhead` of the wall time.

    A save costs more than it blocks, since its writing slows the steps beside it. So its cost is
    taken to be the length of its span, less that of as many undisturbed steps.
    """

    def __init__(self, overhead: float) -> None:
        self._overhead = overhead
        self._step_seconds: deque[float] = deque(maxlen=_STEPS)
        self._spans: deque[_Span] = deque(maxlen=_SAVES)
        self._open: _Span | None = None
        self._last: tuple[int, float] | None = None
        self._due_at = -math.inf

    def note_save(self, step: int, started: float) -> None:
        """Opens the span of a save that was called at the time `started`."""
        self._open, self._last = _Span(started), (step, started)

    def note_step(self, step: int, now: float, done: tuple[float, float] | None) -> None:
        """Times a step. `done` is how long the last save blocked and wrote, once it is over."""
        if self._last and step == self._last[0]:
            return
        (before, then), self._last = self._last or (step, now), (step, now)
        if span := self._open:
            span.steps += max(1, step - before)
            if done:
                span.ended, (span.blocked, span.written) = now, done
                self._spans.append(span)
                self._open, self._due_at = None, self._estimate()
        elif step > before:
            has_few = len(self._step_seconds) < _STEPS
            self._step_seconds.append((now - then) / (step - before))
            # At every step, estimating would itself use up part of the overhead.
            if has_few and self._spans:
                self._due_at = self._estimate()

    def seconds_left(self, now: float) -> float:
        """The time until a save is due. The first is due at once, to have something to measure."""
        return math.inf if self._open else max(0.0, self._due_at - now)

    def _estimate(self) -> float:
        usual = statistics.median(self._step_seconds) if self._step_seconds else 0.0
        if len(self._spans) == 1 and len(self._step_seconds) == _STEPS:
            return -math.inf  # A first save is cold, and may be many times slower than the rest.
        cost = statistics.median_low(_cost(span, usual) for span in self._spans)
        return self._spans[-1].started + cost / self._overhead


def _cost(span: _Span, usual: float) -> float:
    """Steps vary, and a span may hold an evaluation, so the figure is kept to what is possible."""
    lost = span.ended - span.started - span.steps * usual
    return min(max(lost, span.blocked), span.blocked + span.written)


_ADVICE = "Or else save by steps, such as with Every(steps=len(loader))."


class EpochCount:
    """Counts the epochs of the state's one Loader, and makes a save due after `every` of them."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._loader: Loader | None = None
        self._saved = 0
        """How many epochs were over at the last save or resume."""

    def follow(self, state: Mapping[str, Any]) -> None:
        """Finds the Loader. Call it with each state, since a loop may replace its Loader."""
        check_state(state)
        if self._loader is not None and any(part is self._loader for part in state.values()):
            return
        found = {
            id(value): (path, value) for path, value in walk(state) if isinstance(value, Loader)
        }
        paths = [path for path, _ in found.values()]
        require(
            len(found) == 1,
            "Every(epochs=…) counts the epochs of one mp.Loader in the state, and this state has "
            f"{first_few(paths) if paths else 'none'}. Put the training's Loader there, and no "
            f"other. {_ADVICE}",
        )
        ((path, loader),) = found.values()
        if loader is not self._loader:
            try:
                len(loader)
            except TypeError:
                raise UsageError(
                    f"Every(epochs=…) needs data with a length, and the Loader {path} has none, so "
                    "a save might never be due. Save by steps or seconds."
                ) from None
            self._loader, self._saved = loader, 0

    def note_saved(self) -> None:
        """Counts from the epochs that are over now."""
        self._saved = self._count()

    def is_due(self) -> bool:
        """Whether the count has passed a multiple of `every` since the last save."""
        require(
            self._loader is not None,
            "With Every(epochs=…), is_due needs the state's Loader. Call resume(state) first.",
        )
        return self._count() // self._every != self._saved // self._every

    def _count(self) -> int:
        # The state counts an epoch as over from its last batch on, while `epoch` stays behind.
        return 0 if self._loader is None else int(self._loader.state_dict()["epoch"])
