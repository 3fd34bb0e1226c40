"""Checks after a stage's first step, and whenever its model changes, that it could be resumed."""

from __future__ import annotations

from milepost.log import Logger
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.duties.saving import Saving
from milepost.trainer.setup import TrainerContext

logger = Logger(__name__)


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
