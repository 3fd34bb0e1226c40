"""One of the short runs that `milepost check` compares, in a process of its own."""

from __future__ import annotations

import dataclasses
import json

import torch

from milepost.experiment.experiment import Experiment
from milepost.experiment.stages import Progressive
from milepost.run.directory import RunDirectory
from milepost.runners import rescoring
from milepost.training.trainer import train_with_probe

NOTES = "notes.jsonl"
"""A line for each step, with a hash of each part of the training."""


def run_probe(
    experiment: Experiment,
    run: RunDirectory,
    *,
    stage_steps: int,
    until: int,
    kill_at: int | None = None,
    rescore: bool = False,
) -> None:
    """Dies by SIGKILL after step `kill_at`, once the save before it is durable.

    With `rescore` it trains nothing, and scores what an earlier probe has left.
    """
    if len(experiment.stages) > 1:
        short = [dataclasses.replace(stage, steps=stage_steps) for stage in experiment.stages]
        experiment = dataclasses.replace(experiment, task=Progressive(short), steps=until)
    if rescore:
        rescoring.rescore(experiment, run, experiment.threads or torch.get_num_threads())
    else:
        _train(experiment, run, until, kill_at)


def _train(experiment: Experiment, run: RunDirectory, until: int, kill_at: int | None) -> None:
    log = (run.root / NOTES).open_log()

    def record(step: int, hashes: dict[str, str]) -> None:
        log.append(json.dumps({"step": step, "hashes": hashes}).encode() + b"\n")

    train_with_probe(experiment, run.root, record, until=until, kill_at=kill_at)
