"""What runs in each process that the check of an experiment starts.

It either trains under the check's orders, or scores an earlier start's checkpoints again: as a
sidecar does, and from exported weights. It leaves that result in a file in its run.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from milepost.checkpoint import Checkpoint, checkpoints
from milepost.device import accelerator
from milepost.errors import MilepostError
from milepost.evaluation.scorer import SplitScorer
from milepost.evaluation.sidecar_job import JobWork
from milepost.experiment import builders
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.extra_state import restore_extra_state
from milepost.experiment.stages import Progressive
from milepost.export.export_job import run_export
from milepost.run.directory import Job, RunDirectory, parse_job
from milepost.runtime.check_orders import VARIABLE
from milepost.tensors.weights import transfer
from milepost.trainer.setup import numerics
from milepost.trainer.trainer import Trainer

RESCORED_FILE = "rescored.json"
"""The scores that differ from the trainer's own, and why the export failed, if it did."""

_TOLERANCE = 1e-5

Metrics = Mapping[str, float]


def run_probe(
    experiment: Experiment,
    run: RunDirectory,
    job: Job,
    *,
    stage_steps: int,
    until: int,
    orders: list[Any],
    steps: int | None = None,
    rescore: bool = False,
) -> None:
    """Trains as `orders` say, or for `steps`, with several stages cut to `stage_steps` each.

    Such a run ends at step `until`. With `rescore` it trains nothing, and scores the checkpoints
    that an earlier start has left.
    """
    if len(experiment.stages) > 1:
        short = [dataclasses.replace(stage, steps=stage_steps) for stage in experiment.stages]
        experiment = dataclasses.replace(experiment, task=Progressive(short), steps=until)
    if rescore:
        _rescore(experiment, run, experiment.threads or torch.get_num_threads())
    else:
        os.environ[VARIABLE] = json.dumps(orders)
        with Trainer(experiment, run.root) as trainer:
            trainer.train(steps)


def _rescore(experiment: Experiment, run: RunDirectory, threads: int) -> None:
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
    (run.root / RESCORED_FILE).write_text(json.dumps(outcome))


def _compare_export(
    experiment: Experiment, run: RunDirectory, checkpoint: Checkpoint, context: Context
) -> Iterator[Any]:
    stage = builders.stage_of(checkpoint, experiment)
    model = builders.build_model(experiment, stage, context)
    transfer(Checkpoint(run.inference / "model.safetensors").load_weights("model"), model)
    restore_extra_state(experiment, stage, model, context, checkpoint)
    for split in experiment.eval.splits:
        score = partial(SplitScorer(experiment, split, context).score, stage, model)
        yield from _compare(checkpoint, split, score, "export")


def _compare(
    checkpoint: Checkpoint, split: str, score: Callable[[], Metrics], place: str
) -> list[tuple[int, str, float, float, str]]:
    """Returns (step, metric, the trainer's score, this score, `place`) for each that differs."""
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
