"""Tells hooks of each step, and the logs and the trial of each interval."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from milepost.checkpoint import CheckpointMetrics
from milepost.distributed import Ranks
from milepost.experiment.multitask import qualified
from milepost.experiment.output import StepResult
from milepost.experiment.task import defines
from milepost.run.events import EventLog
from milepost.run.metrics_log import MetricsLog
from milepost.scoring.metrics import Mean, Tally
from milepost.storage import Location
from milepost.training.stage.active import ActiveStage
from milepost.training.stage.learner import StepOutcome

logger = logging.getLogger(__name__)

Hook = Callable[[StepResult], object]


class Reporter:
    def __init__(self, folder: Location, hooks: Iterable[Hook], ranks: Ranks) -> None:
        self.latest: dict[str, float] = {}
        """The means over the last interval."""
        self._folder, self._hooks, self._ranks = folder, list(hooks), ranks
        self._logs: tuple[MetricsLog, EventLog] | None = None
        self._observers: dict[str | None, list[Hook]] = {}
        self._rate: Mean | None = None
        self._is_failing = False
        self._start_interval()

    def go_on_from(self, step: int) -> None:
        self.close()
        self._start_interval()
        if self._ranks.is_first:
            self._logs = MetricsLog(self._folder, step), EventLog(self._folder, step)
        self.latest = self._ranks.exchange(self._logs[0].last_means if self._logs else {})[0]

    def follow(self, stage: ActiveStage | None) -> None:
        self._observers = {}
        for name, learner in stage.learners.items() if stage else ():
            own = [learner.task.on_step] if defines(learner.task, "on_step") else []
            models = [method] if callable(method := getattr(learner.model, "on_step", None)) else []
            self._observers[name] = [*own, *models, *self._hooks]

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def notify(self, step: int, stage: int, task: str | None, outcome: StepOutcome) -> None:
        metrics = outcome.metrics
        self._steps += 1
        self._tally.add(metrics, qualified(task, ""))
        if task and "loss" in metrics:
            self._tally.add({"loss": metrics["loss"]})
        self._rate = metrics.get("learning_rate")
        if observers := self._observers[task]:
            result = StepResult(step, stage, metrics, _joined(outcome.per_example), task)
            for observer in observers:
                observer(result)

    def log(self, step: int, stage: int, saving: CheckpointMetrics) -> dict[str, float] | None:
        """Ends the interval, and returns its means; None where it had no step."""
        if not self._steps:
            return None
        means = self._tally.results(self._ranks)
        if self._rate:
            means["learning_rate"] = float(self._rate.value)
        means["steps/sec"] = self._steps / (time.perf_counter() - self._since)
        self.latest = means
        self._start_interval()
        if self._logs:
            row = means | saving.scalars()
            with self._despite_storage():
                self._logs[0].write(step, stage, row)
                self._logs[1].write(step, row)
        return means

    def close(self) -> None:
        logs, self._logs = self._logs, None
        for log in logs or ():
            with self._despite_storage():
                log.close()

    @contextmanager
    def _despite_storage(self) -> Iterator[None]:
        """A row that can't be written is no reason to lose the training since the last save."""
        try:
            yield
        except OSError as error:
            if not self._is_failing:
                logger.warning("The logs in %s will miss some steps: %s", self._folder, error)
            self._is_failing = True
        else:
            self._is_failing = False

    def _start_interval(self) -> None:
        self._tally, self._steps = Tally(), 0
        self.restart_clock()


def _joined(parts: list[Mapping[str, Any]]) -> dict[str, Any]:
    """The micro-batches' columns as one batch's; a list of them where their shapes differ."""
    joined: dict[str, Any] = {}
    for name in parts[0] if parts else ():
        values = [part[name] for part in parts if name in part]
        values = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
        tensors = all(isinstance(value, torch.Tensor) and value.ndim for value in values)
        if len(values) == 1:
            joined[name] = values[0]
        elif tensors and len({value.shape[1:] for value in values}) == 1:
            joined[name] = torch.cat(values)
        elif all(isinstance(value, list) for value in values):
            joined[name] = [item for value in values for item in value]
        else:
            joined[name] = values
    return joined
