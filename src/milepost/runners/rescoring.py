"""Scores a run's checkpoints as a sidecar does, and from exported weights, for `check`."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from milepost.building import builders
from milepost.building.extra_state import restore_extra_state
from milepost.checkpoint import Checkpoint, checkpoints, read_weights
from milepost.device import accelerator
from milepost.errors import MilepostError
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.export.job import run_export
from milepost.run.directory import RunDirectory, parse_job
from milepost.scoring.split_scorer import SplitScorer
from milepost.sidecar.job import JobWork
from milepost.tensors.weights import transfer
from milepost.training.setup import numerics

RESCORED = "rescored.json"

_TOLERANCE = 1e-5

Metrics = Mapping[str, float]


def rescore(experiment: Experiment, run: RunDirectory, threads: int) -> None:
    """Scores on the trainer's device, so that other hardware can't be the cause of a difference."""
    context = Context(0, 1, accelerator.for_trainer(experiment.device), experiment.seed)
    options = dataclasses.replace(experiment.eval, device=str(context.device))
    experiment = dataclasses.replace(experiment, eval=options)
    scored = [checkpoint for checkpoint in checkpoints(run.train) if checkpoint.scores]
    differences: list[Any] = []
    unexported = ""
    with numerics(threads, experiment.deterministic):
        for split in experiment.eval.splits:
            work = JobWork(experiment, run, parse_job(f"eval_{split}"))
            for checkpoint in scored:
                work.restore(checkpoint)
                differences += _compare(checkpoint, split, work.run, "sidecar")
            del work
        for checkpoint in scored if not differences else ():
            try:
                run_export(experiment, run, checkpoint=checkpoint, formats="weights")
            except MilepostError as error:
                unexported = str(error)
                break
            differences += _compare_export(experiment, run, checkpoint, context)
    outcome = {"differences": differences, "unexported": unexported}
    (run.root / RESCORED).write_text(json.dumps(outcome))


def _compare_export(
    experiment: Experiment, run: RunDirectory, checkpoint: Checkpoint, context: Context
) -> Iterator[Any]:
    stage = builders.stage_of(checkpoint, experiment)
    model = builders.build_model(experiment, stage, context)
    transfer(read_weights(run.inference / "model.safetensors"), model)
    restore_extra_state(experiment, stage, model, context, checkpoint)
    for split in experiment.eval.splits:
        score = partial(SplitScorer(experiment, split, context).score, stage, model)
        yield from _compare(checkpoint, split, score, "export")


def _compare(
    checkpoint: Checkpoint, split: str, score: Callable[[], Metrics], place: str
) -> list[tuple[int, str, float, float, str]]:
    own, found = checkpoint.scores, score()
    keys = {name: f"eval_{split}/{name}" for name in found}
    off = [name for name in found if not _agree(found[name], own.get(keys[name], math.nan))]
    # Score again, to pass over metrics that differ between any two passes, such as a latency.
    again = score() if off else found
    steady = [name for name in off if name.endswith("loss") or _agree(found[name], again[name])]
    return [(checkpoint.step, keys[n], own.get(keys[n], math.nan), found[n], place) for n in steady]


def _agree(first: float, second: float) -> bool:
    are_nan = math.isnan(first) and math.isnan(second)
    return are_nan or math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=1e-12)
