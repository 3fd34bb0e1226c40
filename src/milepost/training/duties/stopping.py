"""Decides whether a run ends before its last step."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from milepost.checkpoint import ScoreName
from milepost.errors import suggest
from milepost.experiment.epochs import Epoch
from milepost.experiment.experiment import Experiment
from milepost.experiment.options import EarlyStop
from milepost.log import Logger
from milepost.process.signals import Signals
from milepost.run.directory import TRIAL_STOPPED, RunDirectory
from milepost.run.scores import ScoreHistory
from milepost.training.setup import TrainerContext

logger = Logger(__name__)


def early_stop_reason(
    rule: EarlyStop, scores: Mapping[int, float], epoch: Epoch | None = None
) -> str | None:
    """Depends on the scores alone, so checkpoints needn't hold the patience or the best score."""
    sign = 1 if rule.mode == "min" else -1
    best, best_step = math.inf, min(scores, default=0)
    for step in sorted(scores):
        if sign * scores[step] < best - rule.tolerance:
            best, best_step = sign * scores[step], step
        has_waited = step - best_step >= rule.window
        if rule.window_epochs and epoch:
            has_waited = epoch.have_passed(rule.window_epochs, best_step, step)
        if has_waited and step >= rule.min_steps:
            return f"{rule.metric} didn't improve from step {best_step} to step {step}"
    return None


def _warn_of_unscored_metric(experiment: Experiment) -> None:
    """Not an error, since a sidecar for any split can be started by hand."""
    jobs = [f"eval_{split}" for split in experiment.eval.splits]
    jobs += [f"decoder_{split}" for split in experiment.decode.splits]
    metric = experiment.retention.metric
    if metric and ScoreName.parse(metric).job not in jobs:
        logger.warning(
            "Checkpoints are ranked by %s, but this experiment's scores start with %s.",
            *(metric, " or ".join(f"{job}/" for job in jobs)),
        )


class Stopper:
    """The loop asks this before each step, and all ranks get the same answer.

    `reason` says why the run is over. It stays None at a signal, which only pauses the run.
    """

    def __init__(self, run: RunDirectory, context: TrainerContext) -> None:
        experiment, ranks = context.experiment, context.ranks
        self.signals = Signals()
        self.reason: str | None = None
        self._run, self._experiment, self._ranks = run, experiment, ranks
        self._trial = context.trial
        self._request: str | None = None
        """The first rank's reason to stop, before the other ranks have heard it."""
        self._next_check = 0.0
        rule = experiment.early_stop
        self._scorer, self._metric = ScoreName.parse(rule.metric if rule else "")
        self._history = ScoreHistory(run.sidecar(self._scorer))
        self._warned = False
        if ranks.is_first:
            _warn_of_unscored_metric(experiment)

    def stop_for_trial(self) -> None:
        self._request = TRIAL_STOPPED
        self._run.request_stop(self._experiment.steps)

    def check_soon(self) -> None:
        """Makes the next `should_stop` read the run's files, which it does only now and then."""
        self._next_check = 0.0

    def forget_scores(self) -> None:
        """For after a roll-back, which withdraws the scores of the steps that it undoes."""
        self._history = ScoreHistory(self._run.sidecar(self._scorer))

    def should_stop(self, step: int) -> bool:
        self.signals.reclaim_sigterm()
        if self._trial and not self._request and self._trial.should_stop():
            self.stop_for_trial()
        now = time.monotonic()
        if now >= self._next_check and self._ranks.is_first and not self._request:
            self._request = self._read_reason(step)
            # Less often as the scores grow, so that reading them stays a hundredth of the time.
            cost = time.monotonic() - now
            self._next_check = now + max(5 * self._run.root.poll_seconds, 100 * cost)
        if self._ranks.size == 1 and self._request is None:
            return bool(self.signals.received)
        received, requested = self._ranks.largest(
            [self.signals.received, self._request is not None]
        )
        if requested:
            self.reason = self._ranks.exchange(self._request)[0]
        return bool(received or requested)

    def _read_reason(self, step: int) -> str | None:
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
        return early_stop_reason(rule, scores, self._experiment.epoch)
