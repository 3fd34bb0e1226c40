"""Evaluation in the trainer's own process, between two steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial

from milepost.checkpoint import ScoreName
from milepost.evaluation.scorer import GivenUp, SplitScorer
from milepost.experiment.ranking import check_metric
from milepost.export.best import export_if_best, repair_best
from milepost.export.best_pretrained import BestPretrained
from milepost.run.directory import RunDirectory
from milepost.run.score_writer import ScoreWriter, log_end_of_evaluation
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.duties.saving import Saving
from milepost.trainer.duties.stopping import Stopper
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage.weight_averaging import swapped_weights


class InlineEvaluation:
    """`saving_on_failure` wraps the user's scoring code, so that its failure loses no steps."""

    def __init__(
        self,
        run: RunDirectory,
        context: TrainerContext,
        progress: Progress,
        saving: Saving,
        stopper: Stopper,
        saving_on_failure: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._run, self._context, self._experiment = run, context, context.experiment
        self._progress, self._saving, self._stopper = progress, saving, stopper
        self._saving_on_failure = saving_on_failure
        self._scorers: dict[str, SplitScorer] = {}
        self._score_writers = {
            split: ScoreWriter(run.sidecar(f"eval_{split}"))
            for split in self._experiment.eval.splits
        }
        self._passes: Counter[tuple[int, str, int | None]] = Counter()
        """The watchdog gives the first pass of each kind more time."""
        self._best_pretrained = BestPretrained(run, context.experiment)

    def repair(self) -> None:
        """Rebuilds what the scores' folders and the best export have lost. No sidecar will."""

        def rebuild() -> None:
            for writer in self._score_writers.values():
                writer.catch_up()
            experiment, metric = self._experiment, self._experiment.retention.metric or ""
            if experiment.export.best and experiment.is_scored_in_place(metric):
                repair_best(self._run, experiment)
                self._best_pretrained.update()

        if self._experiment.eval.is_in_place:
            self._context.ranks.on_rank_zero(rebuild)

    def close(self) -> None:
        for writer in self._score_writers.values():
            writer.close()

    def complete_events(self) -> None:
        for writer in self._score_writers.values():
            writer.complete_events()

    def is_due(self, step: int, is_last: bool) -> bool:
        options = self._experiment.eval
        if not options.is_in_place or step < options.first_step:
            return False
        return is_last or self._experiment.is_on_eval_interval(step)

    def after_step(self, step: Step) -> None:
        if step.due.evaluation:
            step.scores = self.evaluate()

    def evaluate(self) -> dict[str, float]:
        """Scores every split, and returns the scores as `Checkpoint.scores` names them.

        If it is cut short, it stays owed, and is made again when the training resumes.
        """
        self._saving.finish_copy()
        self._progress.owes_evaluation = True
        with self._saving_on_failure():
            try:
                scores = self._score_and_publish()
            except GivenUp:
                return {}
            self._step_plateaus(scores)
        self._progress.owes_evaluation = False
        self._stopper.check_soon()
        self._report_to_trial(scores)
        return scores

    def check_plateau_metric(self) -> None:
        """Before a stage's first step, since only a pass shows which metrics there are."""
        if plateaus := self._progress.stage.plateaus:
            self._saving.finish_copy()
            job = ScoreName.parse(plateaus.metric).scorer
            with self._saving_on_failure(), suppress(GivenUp):
                metrics = self.score(job.removeprefix("eval_"))
                plateaus.score_in({f"{job}/{name}": value for name, value in metrics.items()})

    def score(self, split: str, steps: int | None = None) -> dict[str, float]:
        """Raises GivenUp at a signal, since a whole pass could outlast the time left to save."""
        context, stage = self._context, self._progress.stage
        if split not in self._scorers:
            self._scorers[split] = SplitScorer(
                self._experiment,
                split,
                context.job,
                ranks=context.ranks,
                should_give_up=self._between_batches,
            )
        with (
            context.stopwatch.doing("evaluating"),
            swapped_weights(stage.model, stage.scored_weights(), context.ranks.size),
        ):
            board, passes = context.stopwatch.board, self._passes
            board.evaluations_done = passes[key := (board.stages, split, steps)]
            context.stopwatch.note_progress()
            passes[key] += 1
            return self._scorers[split].score(stage.index, stage.model, steps)

    def _between_batches(self) -> int:
        self._context.stopwatch.note_progress()
        return self._stopper.signal

    def _score_and_publish(self) -> dict[str, float]:
        """Writes the same files as the evaluator jobs would."""
        step, stage, ranks = self._progress.step, self._progress.stage, self._context.ranks
        scores: dict[str, float] = {}
        for split in self._experiment.eval.splits:
            job, metrics = f"eval_{split}", self.score(split)
            ranks.on_rank_zero(
                partial(check_metric, self._experiment, self._run, job, stage.index, metrics)
            )
            scores |= {f"{job}/{name}": value for name, value in metrics.items()}
            if ranks.is_rank_zero:
                self._score_writers[split].catch_up()
                self._score_writers[split].publish(step, metrics)
                log_end_of_evaluation(job, step, metrics)
        if self._experiment.export.best:
            with self._context.stopwatch.doing("saving"):
                export_if_best(
                    self._run, self._experiment, step, stage.scored_weights(), scores, ranks
                )
                ranks.on_rank_zero(lambda: self._best_pretrained.update(stage.model))
        return scores

    def _step_plateaus(self, scores: dict[str, float]) -> None:
        """Not for the last step's extra evaluation, which a longer run wouldn't have made."""
        step, plateaus = self._progress.step, self._progress.stage.plateaus
        if plateaus and self._experiment.is_on_eval_interval(step):
            # Rank 0's score counts, since a whole-set metric is worked out on each rank.
            score = self._context.ranks.broadcast(plateaus.score_in(scores), 0)
            plateaus.step(step, score)

    def _report_to_trial(self, scores: dict[str, float]) -> None:
        trial, job = self._context.trial, self._experiment.reporting_job
        named = {ScoreName.parse(name): value for name, value in scores.items()}
        reported = {name.metric: value for name, value in named.items() if name.scorer == job}
        if reported and trial and trial.report_eval(self._progress.step, reported, None):
            self._stopper.stop_for_trial()
