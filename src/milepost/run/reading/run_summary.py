"""What a run has come to: its best checkpoint, its latest scores, and where its time went."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from milepost.checkpoint import DirectoryView, best_step, checkpoints
from milepost.run import goodput
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_attempts
from milepost.run.scores import Samples, Scores, latest_samples, latest_scores
from milepost.storage import Location


class BestCheckpoint(NamedTuple):
    metric: str
    """As `Checkpoint.scores` names it, such as `eval_dev/loss`."""
    step: int
    value: float


@dataclass(frozen=True)
class RunSummary:
    checkpoint: Location | None
    """The best one, or the newest where none is ranked."""
    best: BestCheckpoint | None
    scores: dict[str, Scores]
    """The latest of each sidecar."""
    goodput_seconds: dict[str, float]
    samples: dict[str, Samples]


def best_checkpoint(
    root: Location, candidates: Iterable[tuple[int, Mapping[str, float | str]]]
) -> BestCheckpoint | None:
    """The best of these steps and their scores, by the metric that `root` keeps checkpoints for.

    None where it has no such metric, and then `candidates` isn't read.
    """
    keep = DirectoryView(root).keep()
    if not keep or not keep.metric:
        return None
    values = {step: float(scores.get(keep.metric, math.nan)) for step, scores in candidates}
    step = best_step(values, keep.mode)
    return None if step is None else BestCheckpoint(keep.metric, step, values[step])


def summarise_run(run: RunDirectory) -> RunSummary:
    saved = {checkpoint.step: checkpoint for checkpoint in checkpoints(run.train)}
    best = best_checkpoint(run.train, ((step, found.scores) for step, found in saved.items()))
    folders = {job: run.sidecar(job) for job in run.sidecar_names()}
    return RunSummary(
        checkpoint=saved[best.step if best else max(saved)].location if saved else None,
        best=best,
        scores={job: found for job, at in folders.items() if (found := latest_scores(at))},
        goodput_seconds=goodput.split_time(read_attempts(run)),
        samples={job: rows for job, at in folders.items() if (rows := latest_samples(at, 1))},
    )
