"""Trains a few steps, and notes a hash of each part of the training after every one."""

from __future__ import annotations

import dataclasses
import json
import os
import signal
from collections.abc import Iterator
from typing import Any

import torch

from milepost.building.builders import MODEL
from milepost.checkpoint import digest_of
from milepost.data.batches import fingerprint
from milepost.data.feeds import Feed
from milepost.data.seeding import RNG
from milepost.experiment.experiment import Experiment
from milepost.experiment.output import StepResult
from milepost.experiment.stages import Progressive
from milepost.run.directory import RunDirectory
from milepost.runners import rescoring
from milepost.training.trainer import Trainer

NOTES = "notes.jsonl"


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
    batches: list[str] = []
    watched: set[Feed] = set()

    def watch(feed: Feed) -> None:
        draw = feed.draw

        def draw_and_note() -> tuple[Any, int]:
            batch, examples = draw()
            batches.append(fingerprint(batch))
            return batch, examples

        watched.add(feed)
        feed.draw = draw_and_note  # type: ignore[method-assign]

    def note(result: StepResult) -> None:
        hashes = {"data": " ".join(batches), **dict(_hashes(trainer))}
        batches.clear()
        log.append(json.dumps({"step": result.step, "hashes": hashes}).encode() + b"\n")
        if result.step == kill_at:
            trainer._saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = Trainer(experiment, run.root, hooks=[note])
    while trainer.step < until and not trainer._loop.is_over:
        for learner in trainer._loop.stage.learners.values():
            if learner.feed not in watched:
                watch(learner.feed)
        trainer.train(1)
    trainer._shut_down(None)  # No last save: nothing would read it.


def _hashes(trainer: Trainer) -> Iterator[tuple[str, str]]:
    parts = trainer._loop.stage.parts()
    del parts["data"]
    yield "generator", digest_of(RNG())
    yield "gradients", digest_of([parameter.grad for parameter in trainer.model.parameters()])
    yield "parameters", digest_of(list(trainer.model.parameters()))
    yield "weights", digest_of(parts.pop(MODEL))
    yield "optimizer", digest_of([parts.pop("optimizer"), parts.pop("schedule", None)])
    for name, part in parts.items():
        yield name, digest_of(part)
