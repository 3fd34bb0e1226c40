"""Checks after a stage's first step that the stage could be resumed."""

from milepost.data import seeding
from milepost.training.duties.duty import Step
from milepost.training.duties.saving import Saving
from milepost.training.setup import TrainerContext
from milepost.training.stage.transitions import warn_of_idle_modules


class ResumeCheck:
    """Runs the stage's `ResumeProof` when that is due, without moving the random generators."""

    def __init__(self, context: TrainerContext, saving: Saving) -> None:
        self._stopwatch, self._device, self._saving = context.stopwatch, context.job.device, saving

    def after_step(self, step: Step) -> None:
        if step.stage.proof.is_due():
            self._saving.finish_copy()
            with self._stopwatch.doing("starting"), seeding.isolated(device=self._device):
                step.stage.prove_resumable()
                warn_of_idle_modules(step.stage)
