"""How a run's steps divide up: into stages, which users declare, and into epochs.

This module only describes them. `trainer/stage/` builds a stage and trains it.
"""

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
    """The length of one pass over the training data, which converts between epochs and steps.

    `batches` is the data's length, and each step takes `accumulate` of them. Steps run on across
    epochs, so one may hold batches of two. An epoch ends at the step that takes its last batch.
    """

    batches: int
    accumulate: int

    @property
    def steps(self) -> Fraction:
        """The exact number of steps in an epoch, which needn't be whole."""
        return Fraction(self.batches, self.accumulate)

    def end_of(self, epochs: int) -> int:
        """Returns the step at which this many epochs are over."""
        return math.ceil(epochs * self.steps)

    def count_at(self, step: int) -> int:
        """Returns how many epochs are over after this step."""
        return step * self.accumulate // self.batches

    def is_due(self, step: int, every: int) -> bool:
        """Whether this step ends a multiple of `every` epochs. Step 0 does."""
        return self.count_at(step) // every > self.count_at(step - 1) // every

    def have_passed(self, epochs: int, since: int, step: int) -> bool:
        """Whether the steps from `since` to `step` span this many epochs, in ends and in length."""
        has_ended = self.count_at(step) - self.count_at(since) >= epochs
        return has_ended and step - since >= math.floor(epochs * self.steps)


@dataclass(frozen=True)
class Stage:
    """A stretch of a run with its own model, optimizer, schedule and data.

    Args:
        task: What this stage learns.
        steps: Its length. The last stage stretches or shrinks to the experiment's `steps`.
        grow: A function of the old model and the new one, which fills the new one in place. By
            default the weights that fit are copied. A resume doesn't call it again.
        keep_data: Continues the data where the stage before left it, instead of starting afresh.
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
    """Stages that are trained one after another. Give it to an `Experiment` as its task.

    Args:
        stages: The stages in order. There must be at least one.
    """

    stages: Sequence[Stage]

    def __post_init__(self) -> None:
        require(
            isinstance(self.stages, Sequence)
            and self.stages
            and all(isinstance(stage, Stage) for stage in self.stages),
            "Progressive needs a list of Stage(task, steps).",
        )
        object.__setattr__(self, "stages", tuple(self.stages))
