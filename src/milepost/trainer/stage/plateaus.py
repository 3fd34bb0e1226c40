"""Drives `ReduceLROnPlateau`, which follows a score where other schedulers follow the steps.

The scores must come from evaluation in place, since only those arrive at steps that a resume can
repeat.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from milepost.errors import first_few, require, suggest
from milepost.experiment.config import changes
from milepost.experiment.experiment import Experiment
from milepost.experiment.multitask import MultiTask
from milepost.trainer.stage.added_parameters import with_inner

NEEDS_EVALUATION = "ReduceLROnPlateau needs scores from evaluation in place"
"""Begins the error by which `milepost check` knows that a run can't do without evaluating."""

_SCORING = ("every_steps", "every_epochs", "first_step", "steps", "samples")
"""A resume may change these freely, except where the learning rate depends on them."""
_OVERWRITING = (
    *(lr_scheduler.LambdaLR, lr_scheduler.SequentialLR, lr_scheduler.CosineAnnealingWarmRestarts),
    *(lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR),
)
"""These set the rate from their own first one, and not from the group's present one."""


class PlateauSchedulers:
    """The `ReduceLROnPlateau` schedulers among a stage's schedules. It is false if there are none.

    `metric` is the score that they follow. `scores` keeps its values by step, so that a resume with
    changed parameters can run new schedulers forward. Raises UsageError if the experiment gives no
    such score, or if another scheduler would undo their work.
    """

    def __init__(self, experiment: Experiment, stage: int, schedules: Sequence[Any]) -> None:
        self.schedules = [s for s in schedules if isinstance(s, ReduceLROnPlateau)]
        self.scores: dict[int, float] = {}
        self.metric = ""
        self._experiment = experiment
        if self.schedules:
            self.metric = _metric(experiment, stage, self.schedules)
            self._refuse_overwriting(schedules)

    def __bool__(self) -> bool:
        return bool(self.schedules)

    def score_in(self, scores: Mapping[str, float]) -> float:
        """Returns the followed score among an evaluation's. Raises UsageError if it isn't there."""
        require(
            self.metric in scores,
            f"ReduceLROnPlateau follows {self.metric}, which isn't scored."
            f"{suggest(self.metric, scores)} Set plateau_metric to one of "
            f"{first_few(list(scores), 8)}.",
        )
        return scores[self.metric]

    def step(self, step: int, score: float) -> None:
        """Records a step's score, and steps the schedulers with it."""
        self.scores[step] = score
        self.replay(step)

    def replay(self, step: int) -> None:
        """Steps the schedulers with the recorded score of this step, if it has one."""
        for schedule in self.schedules if step in self.scores else ():
            schedule.step(self.scores[step])

    def governs(self, group: Mapping[str, Any]) -> bool:
        """Whether one of the schedulers sets this parameter group's learning rate."""
        return any(group is own for s in self.schedules for own in s.optimizer.param_groups)

    def notes(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold for `restore`: the scores, and how they were made."""
        history = {"steps": list(self.scores), "scores": list(self.scores.values())}
        return {"settings": self._settings(), **history}

    def restore(self, notes: Mapping[str, Any], where: object, allowed: Collection[str]) -> bool:
        """Takes back the scores in `notes`. Returns True if it drops them, as another metric's.

        Raises UsageError, which names `where`, if the evaluation's settings have changed and aren't
        among the `allowed`.
        """
        then, now = notes["settings"], self._settings()
        keys = changes.changed_keys(then, now) if notes["steps"] else []
        if refused := [key for key in keys if not changes.is_under(key, allowed)]:
            differences = [changes.describe(key, then[key], now[key]) for key in refused]
            differences[-1] += ", which ReduceLROnPlateau depends on"
            raise changes.refusal(where, differences, refused)
        if "plateau_metric" not in keys:
            self.scores = dict(zip(notes["steps"], notes["scores"], strict=True))
        return "plateau_metric" in keys

    def _settings(self) -> dict[str, Any]:
        scoring = {f"eval.{name}": getattr(self._experiment.eval, name) for name in _SCORING}
        return {"plateau_metric": self.metric, **scoring}

    def _refuse_overwriting(self, schedules: Sequence[Any]) -> None:
        for other in with_inner(schedules):
            require(
                not isinstance(other, _OVERWRITING)
                or all(other.optimizer is not own.optimizer for own in self.schedules),
                f"build_schedule gives one optimizer a {type(other).__name__}, which would undo "
                "what its ReduceLROnPlateau does. For a warm-up beside that, use LinearLR.",
            )


def _metric(experiment: Experiment, stage: int, schedules: Sequence[ReduceLROnPlateau]) -> str:
    """Returns `plateau_metric`, else what ranks the checkpoints, else the only split's loss."""
    options, keep = experiment.eval, experiment.retention
    require(
        options.is_in_place and options.splits,
        f"{NEEDS_EVALUATION}, since a sidecar's come at no fixed step. Give the experiment "
        "eval=Evaluation(every_epochs=1), or every_steps.",
    )
    has_one_loss = len(options.splits) == 1
    has_one_loss &= not isinstance(experiment.stages[stage].task, MultiTask)
    loss = f"eval_{options.splits[0]}/loss"
    metric = experiment.plateau_metric or keep.metric or (loss if has_one_loss else "")
    require(
        metric,
        "It isn't clear which score ReduceLROnPlateau should follow, since several splits or tasks "
        'are scored. Name one, like Experiment(plateau_metric="eval_dev/loss").',
    )
    prefixes = " or ".join(f"eval_{split}/" for split in options.splits)
    require(
        experiment.is_scored_in_place(metric),
        f"ReduceLROnPlateau would follow {metric}, which evaluation in place doesn't give. Set "
        f"plateau_metric to a score that starts with {prefixes}.",
    )
    better = keep.mode if metric == keep.metric else "min" if metric.endswith("/loss") else None
    for schedule in schedules:
        require(
            better in (None, schedule.mode),
            f'ReduceLROnPlateau has mode="{schedule.mode}", but would follow {metric}, whose best '
            f"is its {better}. Change that mode, or name another score with plateau_metric.",
        )
    return metric
