"""Writes checkpoints that hold only the weights, for `Experiment.export`."""

from milepost.checkpoint import CheckpointWriter, Keep, checkpoint_at
from milepost.experiment.builders import MODEL
from milepost.run.directory import RunDirectory
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.duties.saving import Saving
from milepost.trainer.setup import TrainerContext


class InlineExport:
    """Comes before `Saving`. Otherwise a kill between the two would lose the export for good."""

    def __init__(
        self, run: RunDirectory, context: TrainerContext, progress: Progress, saving: Saving
    ) -> None:
        self._folder, self._stopwatch, self._ranks = run.exported, context.stopwatch, context.ranks
        self._progress, self._saving = progress, saving
        self._options, self._memory = context.experiment.export, context.experiment.save_memory
        self._last_stage = len(context.experiment.stages) - 1

    def is_due(self, step: int, is_last: bool) -> bool:
        interval = self._options.every_steps
        if interval is None:
            return False
        in_stage = self._options.stages == "all" or self._progress.stage_index == self._last_stage
        return is_last or (step % interval == 0 and in_stage)

    def after_step(self, step: Step) -> None:
        if step.due.export:
            self.export()

    def export_last(self) -> None:
        """For a run that has stopped early at this step. An earlier start may have exported it."""
        step = self._progress.step

        def is_missing() -> bool:
            return checkpoint_at(self._folder, step) is None

        if self.is_due(step, is_last=True) and self._ranks.on_first(is_missing):
            self.export()

    def export(self) -> None:
        """Returns once the export is durable."""
        self._saving.finish_copy()  # `scored_weights` may move the weights, by `optimizer.eval()`.
        progress, keep = self._progress, Keep(last=self._options.keep)
        with (
            self._stopwatch.doing("saving"),
            CheckpointWriter(
                self._folder, keep=keep, label="export", memory=self._memory, in_order=False
            ) as checkpointer,
        ):
            checkpointer.save(progress.step, {MODEL: progress.stage.scored_weights()})
