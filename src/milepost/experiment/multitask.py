"""Several named tasks in one run, and the helpers that treat a plain task in the same way."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import xxhash

from milepost.errors import require
from milepost.experiment.task import Task, check_task

TaskWeights = Mapping[str, float]


@dataclass(frozen=True)
class MultiTask:
    """Several tasks that take turns. Each step trains one, with its own optimizer and data.

    Args:
        tasks: The tasks by name. Their metrics are named `name/metric`, and the model is a
            `ModuleDict` of theirs.
        schedule: How a step's task is chosen: "round_robin", constant weights by name, or a
            function from the step (1, 2, …) to such weights.
        share: The submodules, such as "encoder", that all tasks which have them use as one.

    Raises:
        UsageError: A name, a task or the weights can't be used.
    """

    tasks: Mapping[str, Task]
    schedule: Literal["round_robin"] | TaskWeights | Callable[[int], TaskWeights] = "round_robin"
    share: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(isinstance(self.tasks, Mapping) and self.tasks, "MultiTask needs a dict of tasks.")
        for name, task in self.tasks.items():
            require(
                isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_]+", name),
                f"{name!r} can't be a task's name. Use letters, digits and '_'.",
            )
            check_task(task)
        require(not isinstance(self.share, str), f"share must be like ({self.share!r},).")
        if not callable(self.schedule) and self.schedule != "round_robin":
            self._check_weights(self.schedule)

    def choose(self, step: int, seed: int) -> str:
        """Returns the name of the task that takes this step.

        The choice is a function of the step and the seed, so it needs no state to resume, and is
        the same on every rank.
        """
        names = list(self.tasks)
        if self.schedule == "round_robin":
            return names[(step - 1) % len(names)]
        weights = self.schedule(step) if callable(self.schedule) else self.schedule
        self._check_weights(weights)
        assert isinstance(weights, Mapping)
        candidates = [name for name in names if weights.get(name, 0) > 0]
        draw = xxhash.xxh3_64_intdigest(f"task {seed} {step}".encode()) / 2**64
        remaining = draw * sum(weights.values())
        for name in candidates:
            remaining -= weights[name]
            if remaining < 0:
                return name
        return candidates[-1]

    def _check_weights(self, weights: object) -> None:
        require(
            isinstance(weights, Mapping)
            and weights.keys() <= self.tasks.keys()
            and all(0 <= weight < math.inf for weight in weights.values())
            and any(weights.values()),
            f'A schedule is "round_robin", or weights for {", ".join(self.tasks)} that aren\'t '
            f"negative or all 0, not {weights!r:.200}.",
        )


def tasks_of(task: Task | MultiTask) -> Mapping[str | None, Task]:
    """Returns the tasks by name. A plain task's name is None."""
    return dict(task.tasks.items()) if isinstance(task, MultiTask) else {None: task}


def qualified(task_name: str | None, metric: str) -> str:
    """Returns a metric's name with its task's in front, if the task has one."""
    return f"{task_name}/{metric}" if task_name else metric
