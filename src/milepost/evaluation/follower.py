"""What every sidecar does with a checkpoint: lease, run, publish, record."""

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


class Work(Protocol):
    """What one kind of sidecar does. It may be killed anywhere, so each part must be repeatable."""

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads the weights, and nothing else."""

    def run(self) -> Metrics: ...

    def catch_up(self) -> None:
        """Takes back what a roll-back has withdrawn. It is called often, so it must be cheap."""

    def has_results(self, checkpoint: Checkpoint) -> bool:
        """False has a checkpoint that is marked as done scored again."""

    def publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None: ...

    def fail(self, checkpoint: Checkpoint, error: DamagedError) -> None: ...


def score_checkpoint(work: Work, checkpoint: Checkpoint) -> Metrics:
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
    """For the end of a scorer whose scores choose the best checkpoint."""
    if damaged := [folder_name(step) for step in sorted(unscorable)]:
        raise DamagedError(
            f"{scorer} has scored the rest, but not these damaged checkpoints of {place}, which "
            f"may have been the best: {first_few(damaged)}."
        )


class Follower:
    """Does its work on each new checkpoint, under a lease that keeps retention from deleting it.

    `follow` returns at a checkpoint of which `holds` is true, before or after scoring it, and
    leaves it unmarked. `unscorable` has the steps whose checkpoints turned out to be damaged.
    """

    def __init__(
        self,
        directory: Location,
        name: str,
        work: Work,
        *,
        all_checkpoints: bool,
        first_step: int = 0,
        holds: Callable[[Checkpoint], bool] = lambda _: False,
    ) -> None:
        self._work, self._holds = work, holds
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
        on_scored: Callable[[Checkpoint, Metrics], object],
        *,
        once: bool = False,
        timeout: float | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> int:
        """Returns how many checkpoints it has scored."""

        def catch_up_and_ask() -> bool:
            retrying(self._work.catch_up)
            return should_stop()

        count = 0
        leased = self._watcher.follow(once=once, timeout=timeout, should_stop=catch_up_and_ask)
        with closing(leased):
            for checkpoint in leased:
                if self._holds(checkpoint):
                    break
                if (metrics := self._try_to_score(checkpoint)) is not None:
                    count += 1
                    on_scored(checkpoint, metrics)
                    if not self.is_done(checkpoint):
                        break
        return count

    def is_done(self, checkpoint: Checkpoint) -> bool:
        return self._watcher.is_done(checkpoint)

    def mark_done(self, checkpoint: Checkpoint) -> None:
        self._watcher.mark_done(checkpoint)

    def score_one(self, checkpoint: Checkpoint) -> Metrics:
        """Scores a checkpoint of the directory, whether or not it was done. Damage is raised."""
        metrics = score_checkpoint(self._work, checkpoint)
        self._watcher.write_scores(checkpoint, metrics)
        self.unscorable.discard(checkpoint.step)
        if not self._holds(checkpoint):
            self.mark_done(checkpoint)
        return metrics

    def _on_damage(self, damaged: Checkpoint) -> None:
        """Tries it all the same, so that the error is logged and recorded like any other."""
        if not self._holds(damaged):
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
