"""Keeps the best weights so far as a checkpoint of their own, which retention doesn't touch."""

from collections.abc import Mapping

from torch import nn

from milepost.building.builders import MODEL
from milepost.checkpoint import Checkpointer, Keep, best_step, newest_first
from milepost.distributed import Ranks
from milepost.experiment.experiment import Experiment
from milepost.run.directory import RunDirectory


def export_if_best(
    run: RunDirectory,
    experiment: Experiment,
    step: int,
    weights: nn.Module,
    scores: Mapping[str, float],
    ranks: Ranks | None = None,
) -> None:
    """Saves to `exported_ckpts/best/` if `scores`, keyed like `keep.metric`, beat those there."""
    keep = experiment.retention
    metric, folder = keep.metric, run.exported / "best"
    if metric is None or metric not in scores:
        return

    def improves() -> bool:
        best = {c.step: c.scores[metric] for c in newest_first(folder) if metric in c.scores}
        return best_step(best | {step: scores[metric]}, keep.mode) == step

    if ranks.on_first(improves) if ranks else improves():
        rule = Keep(last=1, best=1, metric=metric, mode=keep.mode, unscored=0)
        memory = experiment.save_memory
        with Checkpointer(
            folder, keep=rule, label="best", collective=bool(ranks), memory=memory
        ) as saver:
            saver.save(step, {MODEL: weights}, scores)
