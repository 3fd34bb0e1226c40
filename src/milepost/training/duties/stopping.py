"""Decides whether a run ends before its last step."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping

from milepost.distributed import Ranks
from milepost.errors import suggest
from milepost.experiment.experiment import Experiment
from milepost.experiment.options import EarlyStop
from milepost.experiment.trial import Trial
from milepost.process.signals import Signals
from milepost.run.directory import TRIAL_STOPPED, RunDirectory
from milepost.run.scores import ScoreHistory

logger = logging.getLogger(__name__)


def early_stop_reason(rule: EarlyStop, scores: Mapping[int, float]) -> str | None:
    """A function of the scores alone, so patience and the best score need no saving."""
    sign = 1 if rule.mode == "min" else -1
    best, best_step = math.inf, min(scores, default=0)
    for step in sorted(scores):
        if sign * scores[step] < best - rule.tolerance:
            best, best_step = sign * scores[step], step
        if step - best_step >= rule.window and step >= rule.min_steps:
            return f"{rule.metric} didn't improve from step {best_step} to step {step}"
    return None


def _warn_of_unscored_metric(experiment: Experiment) -> None:
    """Not an error, since a sidecar for any split can be started by hand."""
    jobs = [f"eval_{split}" for split in experiment.eval.splits]
    jobs += [f"decoder_{split}" for split in experiment.decode.splits]
    metric = experiment.retention.metric
    if metric and metric.partition("/")[0] not in jobs:
        logger.warning(
            "Checkpoints are ranked by %s, but this experiment's scores start with %s.",
            *(metric, " or ".join(f"{job}/" for job in jobs)),
        )


class Stopper:
    """All ranks stop together. `reason` says why the run is over; a signal merely pauses it."""

    def __init__(
        self, run: RunDirectory, experiment: Experiment, trial: Trial | None, ranks: Ranks
    ) -> None:
        self.signals = Signals()
        self.reason: str | None = None
        self._run, self._experiment, self._ranks = run, experiment, ranks
        self._trial = trial
        self._wish: str | None = None
        self._next_look = 0.0
        rule = experiment.early_stop
        self._scorer, _, self._metric = rule.metric.partition("/") if rule else ("", "", "")
        self._history = ScoreHistory(run.sidecar(self._scorer))
        self._warned = False
        if ranks.is_first:
            _warn_of_unscored_metric(experiment)

    def stop_for_trial(self) -> None:
        self._wish = TRIAL_STOPPED
        self._run.request_stop(self._experiment.steps)

    def look_again(self) -> None:
        self._next_look = 0.0

    def forget_scores(self) -> None:
        self._history = ScoreHistory(self._run.sidecar(self._scorer))

    def should_stop(self, step: int) -> bool:
        self.signals.take_back()
        if self._trial and not self._wish and self._trial.should_stop():
            self.stop_for_trial()
        if self._ranks.is_first and not self._wish and time.monotonic() >= self._next_look:
            self._wish = self._look(step)
            self._next_look = time.monotonic() + 5 * self._run.root.poll_seconds
        received, wished = self._ranks.largest([self.signals.received, self._wish is not None])
        if wished:
            self.reason = self._ranks.exchange(self._wish)[0]
        return bool(received or wished)

    def _look(self, step: int) -> str | None:
        try:
            return self._run.stop_reason(self._experiment.steps) or self._early_stop(step)
        except OSError as error:
            logger.warning("The scores can't be read just now: %s", error)
            return None

    def _early_stop(self, step: int) -> str | None:
        rule = self._experiment.early_stop
        if rule is None:
            return None
        history = {at: found for at, found in self._history.read().items() if at <= step}
        scores = {at: found[self._metric] for at, found in history.items() if self._metric in found}
        if history and not scores and not self._warned:
            self._warned = True
            known = [f"{self._scorer}/{name}" for name in history[max(history)]]
            logger.warning(
                "early_stop watches %s, which isn't scored.%s",
                rule.metric,
                suggest(rule.metric, known),
            )
        return early_stop_reason(rule, scores)
