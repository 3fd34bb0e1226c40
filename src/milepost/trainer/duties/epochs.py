"""Notices when the data's epochs aren't as long as it said at the start."""

from milepost.log import Logger
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.setup import TrainerContext

logger = Logger(__name__)


class EpochCheck:
    """A sampler may give another number of batches in each epoch, which only training shows."""

    def __init__(self, context: TrainerContext, progress: Progress) -> None:
        self._experiment, self._progress = context.experiment, progress
        self._is_silent = not context.ranks.is_first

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
                "step %d. The run goes on counting every %d batches as one epoch.",
                *(epoch.batches, found, step.number, epoch.batches),
            )
