"""The share of wall time that a training loop really loses under `Every(overhead=…)`.

A second run without saves can't show 1%, since a machine drifts by more than that. Nor can it take
turns with this one, whose interval goes by the clock. So the steps that follow each save are paired
with as many undisturbed ones just before and just after them, in which a steady drift cancels.
"""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import milepost as mp
from benchmarks import measuring
from benchmarks.contender import require_full
from benchmarks.measuring import Samples
from benchmarks.settings import Settings
from benchmarks.workload import Workload

_LEAST_SAVES = 5
"""The first and the last only bound the intervals that count."""


class Step(NamedTuple):
    """The timing of one step of the paced run."""

    training: float
    """The seconds in forward, backward and the optimizer's step."""
    asking: float
    """The seconds in the `maybe_save` that came before it."""
    saved: bool
    is_writing: bool
    """Whether a save was still on its way when it began."""


class Share(NamedTuple):
    """An estimate of a share of the wall time, with its error, both in percent."""

    percent: float
    standard_error: float


def measure(settings: Settings, samples: Samples) -> None:
    """Trains with paced saves, and records the time lost beside a control."""
    steps = _train(settings)
    name, asked = "Every(overhead=)", 100 * settings.size.overhead
    lost, control = share_lost(steps), share_seen_between_saves(steps)
    samples.add("wall time lost, %", name, lost.percent)
    samples.add("wall time lost, %", "its standard error", lost.standard_error)
    samples.add("wall time lost, %", "asked for", asked)
    samples.add("wall time lost, %", "a control, between saves", control.percent)
    samples.add("wall time lost, %", "the control's standard error", control.standard_error)
    samples.add("paced run, saves", name, sum(step.saved for step in steps))


def share_lost(steps: Sequence[Step]) -> Share:
    """Adds up what the steps after each save took beyond their neighbours, and the calls' time."""
    lost = [
        _excess(steps, saved.start, _reach(steps, saved)) + sum(steps[n].asking for n in saved)
        for saved in _intervals(steps)
    ]
    return _share(lost, steps)


def share_seen_between_saves(steps: Sequence[Step]) -> Share:
    """Makes the same comparison halfway to the next save, where it should find nothing."""
    lost = [
        _excess(steps, saved.start + len(saved) // 2, _reach(steps, saved))
        for saved in _intervals(steps)
    ]
    return _share(lost, steps)


def _train(settings: Settings) -> list[Step]:
    """The state is small, since 1% leaves a hundred times a save's cost between two of them."""
    size, root = settings.size, settings.folder / "paced"
    small = replace(size, layers=2, width=size.paced_width, vocabulary=32 * size.paced_width)
    workload, every = Workload(small, settings.device), mp.Every(overhead=size.overhead)
    steps, futures = [], []
    with mp.Checkpointer(root, every=every) as saver:
        saver.warm(workload.parts)
        end = time.perf_counter() + size.paced_seconds
        while time.perf_counter() < end or len(futures) < _LEAST_SAVES:
            started = time.perf_counter()
            future = saver.maybe_save(len(steps), workload.parts)
            asked = time.perf_counter()
            futures += [future] if future else []
            is_writing = bool(futures) and not futures[-1].done()
            workload.forward_and_backward()
            workload.optimizer.step()
            workload.synchronize()
            training = time.perf_counter() - asked
            steps.append(Step(training, asked - started, future is not None, is_writing))
    for future in futures:
        require_full(future.result())
    measuring.remove(root)
    return steps


def _intervals(steps: Sequence[Step]) -> list[range]:
    """From each save to the next. The first save has no steps before it to be paired with."""
    saves = [number for number, step in enumerate(steps) if step.saved]
    return [range(*pair) for pair in itertools.pairwise(saves[1:])]


def _reach(steps: Sequence[Step], interval: range) -> int:
    """Twice as many steps as the writing took, which takes in the deletion that follows it."""
    writing = sum(steps[number].is_writing for number in interval)
    return max(1, min(2 * writing + 1, len(interval) // 2))


def _excess(steps: Sequence[Step], start: int, count: int) -> float:
    def seconds(first: int) -> float:
        first = min(max(0, first), len(steps) - count)
        return sum(step.training for step in steps[first : first + count])

    # The step in which a save falls due is likelier to be a long one, so it is left out.
    return seconds(start) - (seconds(start - 1 - count) + seconds(start + 1 + count)) / 2


def _share(lost: list[float], steps: Sequence[Step]) -> Share:
    spans = [sum(steps[n].training + steps[n].asking for n in each) for each in _intervals(steps)]
    share = sum(lost) / sum(spans)
    residues = [seconds - share * span for seconds, span in zip(lost, spans, strict=True)]
    error = statistics.stdev(residues) * math.sqrt(len(residues)) / sum(spans)
    return Share(100 * share, 100 * error)
