"""The loop of every sidecar: lease a checkpoint, restore it, score it, publish, and mark it done.

A sidecar is a process that scores a trainer's checkpoints as they appear. `Follower` has the order
of those steps, which makes a kill or a roll-back safe at any moment. What a step means is left to
the sidecar's `SidecarWork`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from typing import Protocol

from milepost.checkpoint import Checkpoint, Watcher, folder_name, repair
from milepost.errors import DamagedError, VanishedError, first_few
from milepost.log import Logger
from milepost.storage import Location
from milepost.storage.retry import retrying

logger = Logger(__name__)

Metrics = dict[str, float]
OnScored = Callable[[Checkpoint, Metrics], object]


class SidecarWork(Protocol):
    """What one kind of sidecar does. It may be killed anywhere, so each part must be repeatable."""

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads a checkpoint's weights, and nothing that scoring doesn't need."""

    def run(self) -> Metrics:
        """Scores the weights that were last restored."""

    def catch_up(self) -> None:
        """Takes back what a roll-back has withdrawn. It is called often, so it must be cheap."""

    def has_results(self, checkpoint: Checkpoint) -> bool:
        """Returns False if a checkpoint that is marked as done must be scored again."""

    def publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        """Writes out the metrics of a checkpoint that is still in place."""

    def fail(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        """Records that a checkpoint is too damaged to be scored."""


def score_checkpoint(work: SidecarWork, checkpoint: Checkpoint) -> Metrics:
    """Restores, scores and publishes one checkpoint, retrying after transient storage errors.

    Returns its metrics, and writes nothing to the checkpoint itself. Raises VanishedError if a
    roll-back has withdrawn it meanwhile, and DamagedError if it can't be read.
    """
    retrying(lambda: work.restore(checkpoint))
    metrics = work.run()

    def publish() -> None:
        # In this order, a roll-back either shows in the checkpoint or comes after the score.
        work.catch_up()
        # Another tool's trainer deletes one only to make room.
        if not checkpoint.is_foreign and not checkpoint.is_current():
            raise VanishedError(f"{checkpoint.location} was withdrawn while it was being scored.")
        work.publish(checkpoint, metrics)

    retrying(publish)
    retrying(work.catch_up)
    return metrics


def refuse_incomplete_ranking(scorer: str, place: object, unscorable: Collection[int]) -> None:
    """Raises DamagedError if any steps are `unscorable`, since one may have been the best.

    A scorer whose scores choose the best checkpoint calls it at its end.
    """
    if damaged := [folder_name(step) for step in sorted(unscorable)]:
        raise DamagedError(
            f"{scorer} has scored the rest, but not these damaged checkpoints of {place}, which "
            f"may have been the best: {first_few(damaged)}."
        )


class Follower:
    """Scores each new checkpoint of a directory, under a lease that keeps retention off it.

    `name` is the sidecar's, under which scores and marks are kept in each checkpoint. Without
    `all_checkpoints` it takes only the newest. `follow` returns at a checkpoint for which
    `pauses_at` is true, before or after scoring it, and leaves it unmarked. `unscorable` collects
    the steps whose checkpoints turned out to be damaged.
    """

    def __init__(
        self,
        directory: Location,
        name: str,
        work: SidecarWork,
        *,
        all_checkpoints: bool,
        first_step: int = 0,
        pauses_at: Callable[[Checkpoint], bool] = lambda _: False,
    ) -> None:
        self._work, self._pauses_at = work, pauses_at
        self.unscorable: set[int] = set()
        self._watcher = Watcher(
            directory,
            name,
            all_checkpoints=all_checkpoints,
            first_step=first_step,
            on_damage=self._on_damage,
            has_results=work.has_results,
        )

    def follow(
        self,
        on_scored: OnScored,
        *,
        once: bool = False,
        timeout: float | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> int:
        """Scores checkpoints until the writer has finished, and returns how many it has scored.

        It calls `on_scored` after each, and returns early once `should_stop` is true. With `once`
        it takes only what is there. Raises MilepostError after `timeout` seconds without a new
        checkpoint.
        """

        def catch_up_and_ask() -> bool:
            retrying(self._work.catch_up)
            return should_stop()

        count = 0
        leased = self._watcher.follow(once=once, timeout=timeout, should_stop=catch_up_and_ask)
        with closing(leased):
            for checkpoint in leased:
                if self._pauses_at(checkpoint):
                    break
                if (metrics := self._try_to_score(checkpoint)) is not None:
                    count += 1
                    on_scored(checkpoint, metrics)
                    if not self.is_done(checkpoint):
                        break
        return count

    def is_done(self, checkpoint: Checkpoint) -> bool:
        """Returns whether this sidecar has marked the checkpoint as done, and has its results."""
        return self._watcher.is_done(checkpoint)

    def mark_done(self, checkpoint: Checkpoint) -> None:
        """Tells retention, and this sidecar's later starts, that it is done with the checkpoint."""
        self._watcher.mark_done(checkpoint)

    def score_one(self, checkpoint: Checkpoint) -> Metrics:
        """Scores a checkpoint of the directory, even one that is done, and notes the scores on it.

        Raises as `score_checkpoint` does.
        """
        metrics = score_checkpoint(self._work, checkpoint)
        self._watcher.write_scores(checkpoint, metrics)
        self.unscorable.discard(checkpoint.step)
        if not self._pauses_at(checkpoint):
            self.mark_done(checkpoint)
        return metrics

    def _on_damage(self, damaged: Checkpoint) -> None:
        """Tries it all the same, so that the error is logged and recorded like any other."""
        if not self._pauses_at(damaged):
            self._try_to_score(damaged)

    def _try_to_score(self, checkpoint: Checkpoint) -> Metrics | None:
        try:
            try:
                return self.score_one(checkpoint)
            except DamagedError:
                if not repair(checkpoint):
                    raise
                return self.score_one(checkpoint)
        except VanishedError:
            logger.trouble("%s has gone, and is passed over.", checkpoint.location)
        except DamagedError as error:
            logger.trouble("Step %d can't be scored. %s", checkpoint.step, error)
            retrying(partial(self._fail, checkpoint, error))
        return None

    def _fail(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        self._work.catch_up()
        if checkpoint.is_current():
            self._work.fail(checkpoint, error)
            self.unscorable.add(checkpoint.step)
