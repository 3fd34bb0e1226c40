"""Checks after a stage's first step, and whenever its model changes, that it could be resumed."""

from milepost.trainer.duties.duty import Step
from milepost.trainer.duties.saving import Saving
from milepost.trainer.setup import TrainerContext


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
