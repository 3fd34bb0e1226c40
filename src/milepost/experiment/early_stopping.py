"""Works out, from a run's files alone, where `EarlyStop` ends it.

A sidecar's scores come late, so the trainer may be far beyond that step by the time it is known.
The run then goes back to it: the trainer does that while it runs, and the sidecar once training has
finished. Nothing records the decision. It follows from the scores, so whoever starts next after a
kill comes to the same one, and completes the work.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from milepost.checkpoint import DirectoryView, ScoreName, best_step, checkpoint_at
from milepost.experiment.experiment import Experiment
from milepost.experiment.options import EarlyStop
from milepost.experiment.stages import Epoch
from milepost.run.directory import RunDirectory, parse_job
from milepost.run.job_status import read_attempts
from milepost.run.scores import ScoreHistory


class Stop(NamedTuple):
    """The step at which the rule is met, and the reason in words."""

    step: int
    reason: str


def find_stop(
    rule: EarlyStop,
    scores: Mapping[int, float],
    epoch: Epoch | None = None,
    unscorable: Collection[int] = (),
) -> Stop | None:
    """Returns the first step at which `scores`, given by step, meet the rule, or None.

    An `unscorable` step, whose checkpoint is damaged or gone, may have been an improvement. So the
    window begins again there. `epoch` is needed for a window in epochs.
    """
    sign = 1 if rule.mode == "min" else -1
    best, since = math.inf, min(scores, default=0)
    for step in sorted({*scores, *unscorable}):
        if step not in scores:
            since = step
        elif sign * scores[step] < best - rule.tolerance:
            best, since = sign * scores[step], step
        has_waited = step - since >= rule.window
        if rule.window_epochs and epoch:
            has_waited = epoch.have_passed(rule.window_epochs, since, step)
        if has_waited and step >= rule.min_steps:
            return Stop(step, f"{rule.metric} didn't improve from step {since} to step {step}")
    return None


class StopDecision(NamedTuple):
    """What the rule makes of the scores so far."""

    stop: Stop | None
    last_step: int | None
    """The stop's step, if the run can go back there.

    It can't if that checkpoint or the best before it is gone, as when the rule was added to a run
    that had long passed it. Such a run ends where it is.
    """
    first_unscored: float
    """The step of the oldest checkpoint that awaits its score. The rule sees nothing beyond it."""

    def counts(self, step: int) -> bool:
        """Whether this step is known to belong to the run, so that its score may rank it."""
        return step <= (self.first_unscored if self.last_step is None else self.last_step)


class EarlyStopping:
    """Applies an experiment's `early_stop`, which must be set, to the scores of its run.

    `job` is the job that gives those scores, and `first_step` is the first step that it scores.
    Keep one object, since each call then parses only the new scores.
    """

    def __init__(self, run: RunDirectory, experiment: Experiment) -> None:
        assert experiment.early_stop
        self._run, self._rule = run, experiment.early_stop
        self.job, self._metric = ScoreName.parse(self._rule.metric)
        self.first_step = experiment.options_of(parse_job(self.job)).first_step
        self._is_late = experiment.stops_by_sidecar
        self._history = ScoreHistory(run.sidecar(self.job))

    def decide(self, measured: Experiment) -> StopDecision:
        """Reads the scores so far, and returns whether and where they end the run.

        `measured` is the experiment with its epoch's length, if it counts in epochs.
        """
        # Listed first, so that one which is scored and deleted meanwhile is in the history.
        saved = DirectoryView(self._run.train).steps() if self._is_late else []
        history, failed = self._history.read(), self._history.failed_steps()
        waiting = (s for s in saved if s >= self.first_step and not (s in history or s in failed))
        gap = next((step for step in waiting if checkpoint_at(self._run.train, step)), math.inf)
        scores = {
            step: metrics[self._metric]
            for step, metrics in history.items()
            if step < gap and self._metric in metrics
        }
        regular = {
            step: scores[step] for step in scores.keys() - self._saved_for_signals(measured, scores)
        }
        unscorable = [s for s in (*failed, *self._deleted_unscored(measured, history)) if s < gap]
        stop = find_stop(self._rule, regular, measured.epoch, unscorable)
        last_step = stop.step if stop and self._can_end_at(stop.step, scores) else None
        return StopDecision(stop, last_step, gap)

    def _saved_for_signals(self, measured: Experiment, steps: Collection[int]) -> set[int]:
        """Returns the steps that only a signal saved. An undisturbed run has no score there."""
        extra = {step for step in steps if not measured.is_on_save_interval(step)}
        attempts = read_attempts(self._run) if extra and self._is_late else []
        return extra & {one.get("step") for one in attempts if one.get("reason") == "by a signal"}

    def _deleted_unscored(self, measured: Experiment, scored: Collection[int]) -> list[int]:
        """Returns the last regular save before each score, where that was deleted unscored."""
        pairs = itertools.pairwise(sorted(scored) if self._is_late else ())
        missing = [
            at for one, other in pairs if (at := measured.regular_save_before(other) or 0) > one
        ]
        # Under an earlier interval, those steps may never have been saved.
        changes = (self._run.read_record() or {}).get("changes", []) if missing else []
        return [] if any(change["key"].startswith("save.") for change in changes) else missing

    def _can_end_at(self, step: int, scores: Mapping[int, float]) -> bool:
        best = best_step({at: score for at, score in scores.items() if at <= step}, self._rule.mode)
        last = checkpoint_at(self._run.train, step)
        has_best = best is None or checkpoint_at(self._run.train, best)
        return bool(has_best and last and last.save_id)
