"""Training in stages, between which everything may change."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from milepost.errors import require, require_count
from milepost.experiment.multitask import MultiTask
from milepost.experiment.task import Task, check_task


class CountedSteps(int):
    """A length that follows from `epochs`. It is 0 until the data has been measured."""


@dataclass(frozen=True)
class Epoch:
    """One pass over the training data.

    Steps run on across epochs, so with `accumulate` one may hold batches of two. An epoch ends at
    the step that takes its last batch.
    """

    batches: int
    accumulate: int

    @property
    def steps(self) -> Fraction:
        return Fraction(self.batches, self.accumulate)

    def end_of(self, epochs: int) -> int:
        return math.ceil(epochs * self.steps)

    def count_at(self, step: int) -> int:
        """How many epochs are over after this step."""
        return step * self.accumulate // self.batches

    def is_due(self, step: int, every: int) -> bool:
        """Whether this step ends a multiple of `every` epochs. Step 0 does."""
        return self.count_at(step) // every > self.count_at(step - 1) // every

    def have_passed(self, epochs: int, since: int, step: int) -> bool:
        has_ended = self.count_at(step) - self.count_at(since) >= epochs
        return has_ended and step - since >= math.floor(epochs * self.steps)


@dataclass(frozen=True)
class Stage:
    """`grow(old_model, new_model)` carries weights over; by default those that fit.

    With `keep_data` the data goes on from where the stage before left it.
    """

    task: Task | MultiTask
    steps: int
    grow: Callable[[Any, Any], object] | None = None
    keep_data: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.task, MultiTask):
            check_task(self.task)
        require_count("steps", self.steps)
        require(self.grow is None or callable(self.grow), "grow must be a function.")


@dataclass(frozen=True)
class Progressive:
    """Stages in order. It stands where a task does."""

    stages: Sequence[Stage]

    def __post_init__(self) -> None:
        require(
            isinstance(self.stages, Sequence)
            and self.stages
            and all(isinstance(stage, Stage) for stage in self.stages),
            "Progressive needs a list of Stage(task, steps).",
        )
        object.__setattr__(self, "stages", tuple(self.stages))
