"""The duties that report: each step to the hooks, and each interval's means to the logs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from milepost.checkpoint import kind_of
from milepost.evaluation.aggregation import Mean, Tally, Total
from milepost.experiment.multitask import qualified
from milepost.experiment.task import StepResult, defines
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.runtime.distributed import Ranks
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.duties.stopping import Stopper
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage.active import ActiveStage

T = TypeVar("T")
Hook = Callable[[StepResult], object]

Shares = list[dict[str, float]]
"""The totals of each share of the batch. Kept apart, they don't depend on when a save came."""

_SPEED = "steps/sec"


class Totals:
    """All ranks must call `of_all_ranks` and `shares` together."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.restore([])

    def restore(self, saved: Shares | None) -> None:
        """None where the steps so far weren't counted, so that no total can be right."""
        self._is_known = saved is not None
        self._own: dict[str, Any] = defaultdict(float)
        for totals in _own_shares(saved or [], self._ranks):
            for name, total in totals.items():
                self._own[name] += total

    def after_step(self, step: Step) -> None:
        for name, metric in step.outcome.metrics.items():
            if type(metric) is Total:
                value = metric.value
                wide = value.double() if isinstance(value, torch.Tensor) else value
                self._own[qualified(step.task, name)] += wide

    def shares(self) -> Shares | None:
        if not self._is_known:
            return None
        own = {name: float(total) for name, total in self._own.items()}
        shares = self._ranks.exchange_by_share(own)
        return shares if any(shares) else []

    def of_all_ranks(self) -> dict[str, float]:
        """Under the names that they are logged by."""
        sums: dict[str, float] = defaultdict(float)
        for totals in self.shares() or ():
            for name, total in totals.items():
                sums[f"total/{name}"] += total
        return dict(sums)


class IntervalMeans:
    """Averages the steps' metrics from one row of the log to the next, across any resume.

    All ranks must call `unlogged` and `end_interval` together.
    """

    def __init__(self, ranks: Ranks, totals: Totals) -> None:
        self._ranks, self._totals = ranks, totals
        self.restore(None)

    def unlogged(self) -> dict[str, Any] | None:
        """Returns what a checkpoint must hold of the steps since the last row, if there are any."""
        if not self._has_steps:
            return None
        return {"shares": self._ranks.exchange_by_share(self._tally.sums()), "rate": self._rate()}

    def restore(self, unlogged: dict[str, Any] | None) -> None:
        """Resumes the interval that `unlogged` returned, or with None begins a new one."""
        self._tally, self._has_steps = Tally(), bool(unlogged)
        self._last_rate: Mean | None = None
        if unlogged:
            for sums in _own_shares(unlogged["shares"], self._ranks):
                self._tally.merge(sums)
            self._last_rate = None if unlogged["rate"] is None else Mean(unlogged["rate"], 1.0)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Times the interval's speed from now."""
        self._since, self._timed_steps = time.perf_counter(), 0

    def after_step(self, step: Step) -> None:
        metrics = step.outcome.metrics
        self._has_steps = True
        self._timed_steps += 1
        self._tally.add(metrics, qualified(step.task, ""))
        if step.task and "loss" in metrics:
            self._tally.add({"loss": metrics["loss"]})
        self._last_rate = metrics.get("learning_rate")

    def end_interval(self) -> dict[str, float] | None:
        """Returns the means over all ranks, or None if the interval had no step.

        They have no speed if all its steps came before a resume.
        """
        if not self._has_steps:
            return None
        means = self._totals.of_all_ranks() | self._tally.results(self._ranks)
        if (rate := self._rate()) is not None:
            means["learning_rate"] = rate
        if self._timed_steps:
            means[_SPEED] = self._timed_steps / (time.perf_counter() - self._since)
        self.restore(None)
        return means

    def _rate(self) -> float | None:
        return float(self._last_rate.value) if self._last_rate else None


class Hooks:
    """Calls the task's `on_step`, then the model's, and then the Trainer's hooks."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self._hooks = list(hooks)
        self._by_task: dict[str | None, list[Hook]] = {}

    @property
    def objects(self) -> dict[str, Any]:
        """The user's objects behind the Trainer's hooks, by name. They may count or remember."""
        owners = (getattr(hook, "__self__", hook) for hook in self._hooks)
        return {
            f"hooks.{n}": one
            for n, one in enumerate(owners)
            if kind_of(one) in ("object", "dataclass")
        }

    def follow(self, stage: ActiveStage | None) -> None:
        """Finds this stage's hooks. None only lets go of the old stage's model."""
        self._by_task = {}
        for name, learner in stage.learners.items() if stage else ():
            own = [learner.task.on_step] if defines(learner.task, "on_step") else []
            models = [method] if callable(method := getattr(learner.model, "on_step", None)) else []
            self._by_task[name] = [*own, *models, *self._hooks]

    def after_step(self, step: Step) -> None:
        if hooks := self._by_task[step.task]:
            metrics, per_example = step.outcome.metrics, _joined(step.outcome.per_example)
            result = StepResult(step.number, step.stage.index, metrics, per_example, step.task)
            for hook in hooks:
                hook(result)


class LogWriter:
    """Writes each interval's means to the run's logs, and reports them to the trial."""

    def __init__(
        self,
        context: TrainerContext,
        cycle: LifeCycle,
        progress: Progress,
        means: IntervalMeans,
        stopper: Stopper,
    ) -> None:
        self._cycle, self._ranks, self._trial = cycle, context.ranks, context.trial
        self._interval = context.experiment.log.every_steps
        self._last_step = context.experiment.steps
        self._progress, self._means, self._stopper = progress, means, stopper
        self._owes_costs = False

    def is_due(self, step: int) -> bool:
        """Whether this step ends an interval."""
        return step % self._interval == 0

    def after_step(self, step: Step) -> None:
        if step.due.log:
            self.write(is_last=step.is_last)

    def write(self, *, is_last: bool = False) -> None:
        """Ends the interval with a row, if it has had a step.

        The run's last row comes before its last save, since nothing would log it after a kill.
        `conclude` then adds the costs of saving, so that they include that save.
        """
        means, step = self._means.end_interval(), self._progress.step
        if means is None:
            return
        if _SPEED in (last := self._cycle.attempt.metrics):
            # If the log has this row from before the resume, it recognises it by the same names.
            means.setdefault(_SPEED, last[_SPEED])
        self._cycle.attempt.metrics, self._owes_costs = means, is_last
        costs = {} if is_last else self._cycle.writer.metrics.scalars()
        self._cycle.log.write(step, self._progress.stage_index, means | costs)
        if self._trial and self._trial.report_train(step, means):
            self._stopper.stop_for_trial()

    def conclude(self) -> None:
        """Completes the log of a run that has ended. Call it once this step's save is durable.

        A run that only pauses gets no row, since its checkpoint carries the interval on.
        """
        if self._owes_costs:
            self._owes_costs = False
            self._cycle.log.add_to_last(self._progress.step, self._cycle.writer.metrics.scalars())
        if self._stopper.reason or self._progress.step >= self._last_step:
            self.write()

    def reopen(self) -> None:
        """Continues the logs from the step that has just been restored."""
        self._owes_costs, attempt = False, self._cycle.attempt
        self._cycle.continue_from(self._progress.step)
        attempt.metrics = self._ranks.broadcast(attempt.metrics, 0)
        if self.is_due(self._progress.step):  # A hook may have saved just before this row.
            self.write()


def _own_shares(saved: list[T], ranks: Ranks) -> list[T]:
    """Deals out what each share of the batch has saved, also to another number of shares."""
    return saved[ranks.rank // ranks.peers :: ranks.size // ranks.peers]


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
