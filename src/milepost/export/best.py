"""Keeps the best weights so far as a checkpoint of their own, in `exported_ckpts/best/`.

Whichever job makes the scores that the run ranks by calls this: a sidecar, or the trainer if it
evaluates in place. The run's retention doesn't touch that folder.
"""

import time
from collections.abc import Mapping

from torch import nn

from milepost.checkpoint import (
    Checkpoint,
    CheckpointWriter,
    DirectoryView,
    Keep,
    ScoreName,
    best_step,
    checkpoint_at,
    checkpoints,
)
from milepost.errors import DamagedError
from milepost.experiment import builders
from milepost.experiment.experiment import Experiment
from milepost.export.checkpoint_choice import (
    WhichCheckpoint,
    best_of,
    leased_checkpoint,
    scores_by_step,
)
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.scores import ScoreHistory
from milepost.run.withdrawing import retry_while_locked
from milepost.runtime.distributed import Ranks

logger = Logger(__name__)


def export_if_best(
    run: RunDirectory,
    experiment: Experiment,
    step: int,
    weights: nn.Module,
    scores: Mapping[str, float],
    ranks: Ranks | None = None,
) -> None:
    """Saves `weights` as the best export, if `scores` beat those of the export that is there.

    `scores` are keyed like `keep.metric`, and nothing happens if they lack it. With `ranks`, every
    rank must call this.
    """
    keep = experiment.retention
    if keep.metric is None or keep.metric not in scores:
        return
    metric = keep.metric

    def improves() -> bool:
        if not best_export(run, keep):
            repair_best(run, experiment, other_than=step)
        exported = scores_by_step(run, metric, checkpoints(run.exported / "best"))
        rivals = {at: score for at, (_, score) in exported.items()}
        return best_step(rivals | {step: scores[metric]}, keep.mode) == step

    if ranks and ranks.on_rank_zero(improves):
        _save(run, experiment, step, weights, scores, ranks)
    elif not ranks and improves():
        retry_while_locked(run, lambda: _save(run, experiment, step, weights, scores))


def best_export(run: RunDirectory, keep: Keep) -> Checkpoint | None:
    """Returns the best checkpoint in `exported_ckpts/best/`, if any there has a score."""
    return best_of(scores_by_step(run, keep.metric or "", checkpoints(run.exported / "best")), keep)


def repair_best(run: RunDirectory, experiment: Experiment, other_than: int | None = None) -> None:
    """Makes the best export again from the best checkpoint left, if it is lost or damaged.

    It also does so after a withdrawal. The step `other_than` is left out, as its caller is about to
    export it.
    """
    keep, metric = experiment.retention, experiment.retention.metric or ""
    facts = DirectoryView(run.exported / "best").describe(time.time())
    damage = {fact["step"]: fact["damage"] for fact in facts if fact["damage"]}
    exports = [found for found in checkpoints(run.exported / "best") if found.step not in damage]
    # Only those with a note, since a checkpoint that waits for its score is exported with that.
    saved = [c for c in checkpoints(run.train) if metric in c.scores and c.step != other_than]
    scored = scores_by_step(run, metric, [*exports, *saved])
    for problem in damage.values():
        logger.trouble("%s", problem)
    while (best := best_of(scored, keep)) and best not in exports:
        try:
            _export_again(run, experiment, best)
        except DamagedError as error:
            logger.trouble("The best export can't be made from %s: %s", best.location, error)
            del scored[best.step]
        else:
            break
    if best is None:
        return
    job, name = ScoreName.parse(metric)
    history = ScoreHistory(run.sidecar(job)).of(name) if job else {}
    left = DirectoryView(run.train).steps()
    if (truly := best_step(history, keep.mode)) not in (None, best.step, other_than, *left):
        logger.trouble(
            "Step %d has the best %s, but its weights are gone. Step %d is the best that is left.",
            *(truly, metric, best.step),
        )


def _export_again(run: RunDirectory, experiment: Experiment, source: Checkpoint) -> None:
    scores, model = source.scores, _scored_model(run, experiment, source)
    retry_while_locked(run, lambda: _save(run, experiment, source.step, model, scores))
    logger.trouble(
        "%s lacked the best weights, and has got those of %s.",
        *(run.exported / "best", source.location),
    )


def export_last(run: RunDirectory, experiment: Experiment, step: int) -> None:
    """Makes the plain export of a run's last step, where no trainer is left to make it."""
    if checkpoint_at(run.exported, step) is None:
        keep, memory = Keep(last=experiment.export.keep), experiment.save_memory
        with CheckpointWriter(
            run.exported, keep=keep, label="export", collective=False, memory=memory
        ) as saver:
            saver.save(step, {builders.MODEL: _scored_model(run, experiment, step)})


def _scored_model(run: RunDirectory, experiment: Experiment, which: WhichCheckpoint) -> nn.Module:
    with leased_checkpoint(run, experiment.retention, which) as source:
        assert source
        return builders.load_model(experiment, source)


def _save(
    run: RunDirectory,
    experiment: Experiment,
    step: int,
    weights: nn.Module,
    scores: Mapping[str, float],
    ranks: Ranks | None = None,
) -> None:
    folder, keep = run.exported / "best", experiment.retention
    rule = Keep(last=1, best=1, metric=keep.metric, mode=keep.mode, unscored=0)
    is_first = not ranks or ranks.is_rank_zero
    with CheckpointWriter(
        folder,
        keep=rule,
        label="best",
        collective=bool(ranks),
        memory=experiment.save_memory,
        in_order=False,
    ) as saver:
        saver.pin(_needed_after_a_roll_back(run, experiment, step) if is_first else None)
        saver.save(step, {builders.MODEL: weights}, scores)
        saver.wait()
        # An earlier step may be scored late. The folder's newest must be the best all the same.
        if is_first and (
            later := [found for found in checkpoints(folder) if found.step > step and found.save_id]
        ):
            saver.retire(later)


def _needed_after_a_roll_back(run: RunDirectory, experiment: Experiment, step: int) -> list[int]:
    """The earlier exports that would be the best again, if a roll-back withdrew this step's."""
    options = experiment.divergence
    if not options.rollbacks or step >= experiment.steps:
        return []
    saved = DirectoryView(run.train).steps()
    targets = list(filter(experiment.is_on_save_interval, saved)) or saved
    lowest = step
    for _ in range(min(options.rollbacks, len(targets))):
        reach = lowest + 1 - options.skip_steps
        lowest = max((at for at in targets if at <= reach), default=targets[0])
    earlier = [at for at in DirectoryView(run.exported / "best").steps() if at < step]
    first = max((at for at in earlier if at <= lowest), default=0)
    return [at for at in earlier if at >= first and lowest < step]
