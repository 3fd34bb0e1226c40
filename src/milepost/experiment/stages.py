"""Training in stages, between which everything may change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from milepost.errors import require, require_count
from milepost.experiment.multitask import MultiTask
from milepost.experiment.task import Task, check_task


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
