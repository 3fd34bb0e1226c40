"""The two duties that notice when training has diverged."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from milepost.evaluation.aggregation import Mean
from milepost.runtime.distributed import Ranks
from milepost.tensors.dtensors import local_part
from milepost.trainer.duties.duty import Fault, Progress, Step
from milepost.trainer.setup import TrainerContext

_MEAN_STEPS = 20
"""The running mean spans about this many steps. A spike counts only after half as many."""

_Series = tuple[int, str | None]
"""A stage's index and a task's name. Each pair has its own running mean of the loss."""


class LossCheck:
    """Checks each step's loss and gradient norm.

    Reading a value from a CUDA GPU waits for it, so there the steps are checked in arrears, when
    something is about to be logged or published.
    """

    def __init__(self, context: TrainerContext, progress: Progress) -> None:
        self._options, self._ranks = context.experiment.divergence, context.ranks
        self._progress = progress
        self._reads_are_free = context.job.device.type != "cuda"
        self.reset()

    def reset(self) -> None:
        self._unread: list[tuple[int, int, _Series, Mapping[str, Mean]]] = []
        self._means: dict[_Series, list[Any]] = {}
        """For each series, how many losses it has seen and their running mean."""

    @property
    def parts(self) -> dict[str, Any]:
        """What a checkpoint must hold for a resumed run to find the same spikes."""
        return {"guard": self._means} if self._options.spike else {}

    def after_step(self, step: Step) -> Fault | None:
        series = step.stage.index, step.task
        if self._reads_are_free:
            reason = self._fault_reason(series, step.outcome.metrics)
            fault = Fault(step.number, self._progress.draws, reason) if reason else None
            return _first_on_any_rank(fault, self._ranks)
        self._unread.append((step.number, self._progress.draws, series, step.outcome.metrics))
        return self.check() if step.due.log or step.due.publishes else None

    def check(self) -> Fault | None:
        """The first fault on any rank, among the steps that haven't been checked yet."""
        unread, self._unread, fault = self._unread, [], None
        for step, draw, series, metrics in unread:
            if reason := self._fault_reason(series, metrics):
                fault = Fault(step, draw, reason)
                break
        return _first_on_any_rank(fault, self._ranks)

    def _fault_reason(self, series: _Series, metrics: Mapping[str, Mean]) -> str | None:
        options = self._options
        if "loss" in metrics and metrics["loss"].weight:
            loss = float(metrics["loss"].value)
            if not math.isfinite(loss):
                return f"the loss is {loss}"
            if options.max_loss and loss > options.max_loss:
                return f"the loss is {loss:.4g}, above the limit of {options.max_loss:g}"
            if options.spike:
                seen, mean = self._means.get(series, (0, 0.0))
                if seen >= _MEAN_STEPS // 2 and 0 < options.spike * mean < loss:
                    return f"the loss is {loss:.4g}, against a running mean of {mean:.4g}"
                self._means[series] = [seen + 1, mean + (loss - mean) / min(seen + 1, _MEAN_STEPS)]
        norm = metrics.get("grad_norm")
        if norm and norm.weight and not math.isfinite(norm.value):
            return f"the gradients' norm is {float(norm.value)}"
        return None


class WeightCheck:
    """Checks that weights are finite before they are published, since a roll-back may need them."""

    def __init__(self, context: TrainerContext, progress: Progress) -> None:
        options = context.experiment.divergence
        self._is_wanted = bool(options.check_weights or options.rollbacks)
        self._ranks, self._progress = context.ranks, progress

    def after_step(self, step: Step) -> Fault | None:
        return self.check() if self._is_wanted and step.due.publishes else None

    def check(self) -> Fault | None:
        if not self._is_wanted:
            return None
        progress = self._progress
        parameters = progress.stage.model.named_parameters()
        name = next((n for n, p in parameters if not local_part(p).isfinite().all()), None)
        fault = Fault(progress.step, progress.draws, f"{name} isn't finite") if name else None
        return _first_on_any_rank(fault, self._ranks)


def _first_on_any_rank(fault: Fault | None, ranks: Ranks) -> Fault | None:
    if ranks.size == 1 or not ranks.largest([fault is not None])[0]:
        return fault
    return min(found for found in ranks.exchange(fault) if found)
