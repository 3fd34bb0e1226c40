"""The Checkpointer as a trainer needs it."""

from collections.abc import Iterable
from contextlib import suppress

from milepost.checkpoint import (
    Checkpoint,
    Checkpointer,
    DirectoryView,
    Outcome,
    checkpoints,
    folder_name,
)
from milepost.experiment.experiment import Experiment
from milepost.storage import Location
from milepost.training.stopwatch import Stopwatch


class RunSaver(Checkpointer):
    def __init__(
        self,
        folder: Location,
        experiment: Experiment,
        listeners: Iterable[object],
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(
            folder,
            every=experiment.save,
            keep=experiment.retention,
            listeners=listeners,
            overlap=experiment.overlap,
        )
        self._folder, self._stopwatch = folder, stopwatch
        self._rollback_interval = experiment.save.steps if experiment.divergence.rollbacks else None

    def has_saved(self, step: int) -> bool:
        return self._last_step == step

    def checkpoint_of(self, step: int) -> Checkpoint:
        return Checkpoint(self._folder / folder_name(step))

    def finish_copy(self) -> None:
        if self._snapshot:
            with self._stopwatch.doing("saving"):
                super().finish_copy()

    def keep_for_rollback(self, step: int) -> None:
        """A save for a signal mustn't push out the checkpoint that a roll-back would go to."""
        if interval := self._rollback_interval:
            steps = [step] if step % interval == 0 else DirectoryView(self._folder).steps()
            if on_interval := [step for step in steps if step % interval == 0]:
                self.pin(on_interval[-1])

    def retire_all(self) -> None:
        self.retire(checkpoints(self._folder))

    def end(self, state: Outcome) -> None:
        """Closes, and tells followers whether the run is over or will go on."""
        self.close(outcome=state)

    def abandon(self) -> None:
        """Frees the directory, and raises nothing, for a trainer that is being collected."""
        with suppress(Exception):
            self.close(outcome="stopped")
