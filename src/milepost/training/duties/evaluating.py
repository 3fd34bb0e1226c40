"""Evaluation and plain checkpoints, made by the trainer itself."""

from __future__ import annotations

from milepost.building.builders import MODEL
from milepost.checkpoint import Checkpointer, Keep
from milepost.export.best import export_if_best
from milepost.process.signals import Signals
from milepost.run.directory import RunDirectory
from milepost.run.results import Results, log_end_of_evaluation
from milepost.scoring.split_scorer import SplitScorer
from milepost.training.setup import TrainerContext
from milepost.training.stage.active import ActiveStage
from milepost.training.stage.averaging import swapped_weights


class InlineEvaluation:
    def __init__(self, run: RunDirectory, context: TrainerContext, signals: Signals) -> None:
        self._run, self._context, self._experiment = run, context, context.experiment
        self._signals = signals
        self._scorers: dict[str, SplitScorer] = {}

    def evaluation_is_due(self, step: int, is_last: bool) -> bool:
        options = self._experiment.eval
        return _is_due(options.every_steps, step, is_last) and step >= options.first_step

    def export_is_due(self, step: int, stage: ActiveStage, is_last: bool) -> bool:
        options = self._experiment.export
        if not _is_due(options.every_steps, step, is_last):
            return False
        return is_last or options.stages == "all" or stage.index == len(self._experiment.stages) - 1

    def score(self, stage: ActiveStage, split: str, steps: int | None = None) -> dict[str, float]:
        """Raises GivenUp at a signal, since a whole pass could outlast the time left to save."""
        context = self._context
        if split not in self._scorers:
            self._scorers[split] = SplitScorer(
                self._experiment,
                split,
                context.job,
                ranks=context.ranks,
                should_give_up=lambda: self._signals.received,
            )
        with (
            context.stopwatch.doing("evaluating"),
            swapped_weights(stage.model, stage.scored_weights(), context.ranks.size),
        ):
            return self._scorers[split].score(stage.index, stage.model, steps)

    def evaluate_and_publish(self, step: int, stage: ActiveStage) -> dict[str, float]:
        """Does the evaluator jobs' work, and returns the scores as `Checkpoint.scores` has them."""
        scores: dict[str, float] = {}
        for split in self._experiment.eval.splits:
            job, metrics = f"eval_{split}", self.score(stage, split)
            scores |= {f"{job}/{name}": value for name, value in metrics.items()}
            if self._context.ranks.is_first:
                Results(self._run.sidecar(job)).publish(step, metrics)
                log_end_of_evaluation(job, step, metrics)
        if self._experiment.export.best:
            keep, ranks = self._experiment.retention, self._context.ranks
            with self._context.stopwatch.doing("saving"):
                export_if_best(self._run, keep, step, stage.scored_weights(), scores, ranks)
        return scores

    def export(self, step: int, stage: ActiveStage) -> None:
        """Durable before the step's own checkpoint is, or a kill between them would lose it."""
        keep = Keep(last=self._experiment.export.keep)
        with Checkpointer(self._run.exported, keep=keep, label="export") as saver:
            saver.save(step, {MODEL: stage.scored_weights()})


def _is_due(interval: int | None, step: int, is_last: bool) -> bool:
    return interval is not None and (is_last or step % interval == 0)
