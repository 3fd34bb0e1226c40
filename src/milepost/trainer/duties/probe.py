"""The duty that `milepost check` adds: it hashes each part of the training after every step."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

from milepost.checkpoint import CheckpointWriter, digest_of
from milepost.data.batches import fingerprint
from milepost.data.rng import RNG
from milepost.experiment.builders import MODEL
from milepost.trainer.duties.duty import Step
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage.active import ActiveStage

Recorder = Callable[[int, dict[str, str]], object]
"""Takes a step's number, and its hashes by part."""


class Probe:
    """Kills the process with SIGKILL after step `kill_at`, once the save before it is durable."""

    def __init__(
        self,
        context: TrainerContext,
        checkpointer: CheckpointWriter,
        record: Recorder,
        kill_at: int | None,
    ) -> None:
        self._context, self._checkpointer = context, checkpointer
        self._record, self._kill_at = record, kill_at
        self._batches: list[str] = []

    def watch_data(self, stage: ActiveStage) -> None:
        for learner in stage.learners.values():
            self._context.batch_observers[learner.data] = self._note_batch

    def after_step(self, step: Step) -> None:
        self._record(step.number, {"data": " ".join(self._batches), **dict(_hashes(step.stage))})
        self._batches.clear()
        if step.number == self._kill_at:
            self._checkpointer.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    def _note_batch(self, batch: Any) -> None:
        self._batches.append(fingerprint(batch))


def _hashes(stage: ActiveStage) -> Iterator[tuple[str, str]]:
    """In the order in which a difference spreads, so that the first to differ is the cause."""
    parts = stage.parts()
    del parts["data"]
    yield "generator", digest_of(RNG())
    yield "gradients", digest_of([parameter.grad for parameter in stage.model.parameters()])
    yield "parameters", digest_of(list(stage.model.parameters()))
    yield "weights", digest_of(parts.pop(MODEL))
    yield "optimizer", digest_of([parts.pop("optimizer"), parts.pop("schedule", None)])
    for name, part in parts.items():
        yield name, digest_of(part)
