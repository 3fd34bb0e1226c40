"""Checks after a stage's first step, and whenever its model changes, that it could be resumed."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

from milepost.checkpoint import CheckpointWriter, digest_of
from milepost.data.batches import fingerprint
from milepost.data.rng import RNG
from milepost.experiment.builders import MODEL
from milepost.log import Logger
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.duties.saving import Saving
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage.active import ActiveStage

logger = Logger(__name__)

Recorder = Callable[[int, dict[str, str]], object]
"""Takes a step's number, and its hashes by part."""


class ResumeCheck:
    """Runs the stage's `ResumeProof` when that is due. `Saving` also checks before each save."""

    def __init__(self, context: TrainerContext, saving: Saving) -> None:
        self._stopwatch, self._saving = context.stopwatch, saving

    def after_step(self, step: Step) -> None:
        stage = step.stage
        if (is_due := stage.proof.is_due()) or stage.proof.has_new_members():
            self._saving.finish_copy()
            with self._stopwatch.doing("starting"):
                if is_due:
                    stage.prove_resumable()
                else:
                    stage.check_resumable()


class EpochCheck:
    """A sampler may give another number of batches in each epoch, which only training shows."""

    def __init__(self, context: TrainerContext, progress: Progress) -> None:
        self._experiment, self._progress = context.experiment, progress
        self._is_silent = not context.ranks.is_rank_zero

    def after_step(self, step: Step) -> None:
        epoch, draws = self._experiment.epoch, self._progress.draws
        if not epoch or not (epoch.is_due(draws, 1) or epoch.is_due(draws - 1, 1)):
            return
        drawn = draws * epoch.accumulate
        # Some data moves on to the next epoch with its last batch, and some only after it.
        expected = (drawn - 1) // epoch.batches, drawn // epoch.batches
        found = step.stage.learners[None].data.state_dict().get("epoch", expected[0])
        if found not in expected and not self._is_silent:
            self._is_silent = True
            logger.notice(
                "The training data's epochs don't all have %d batches: it has ended %d of them by "
                "step %d. The run still counts every %d batches as one epoch.",
                *(epoch.batches, found, step.number, epoch.batches),
            )


class Probe:
    """Kills the process with SIGKILL after step `kill_at`, once the save before it is durable."""

    def __init__(
        self,
        context: TrainerContext,
        writer: CheckpointWriter,
        record: Recorder,
        kill_at: int | None,
    ) -> None:
        self._context, self._writer = context, writer
        self._record, self._kill_at = record, kill_at
        self._batches: list[str] = []

    def watch_data(self, stage: ActiveStage) -> None:
        for learner in stage.learners.values():
            self._context.batch_observers[learner.data] = self._note_batch

    def after_step(self, step: Step) -> None:
        self._record(step.number, {"data": " ".join(self._batches), **dict(_hashes(step.stage))})
        self._batches.clear()
        if step.number == self._kill_at:
            self._writer.wait()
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
