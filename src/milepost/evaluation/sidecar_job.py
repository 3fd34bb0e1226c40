"""A decoder's per-example outputs, as JSON Lines."""

from __future__ import annotations

import gc
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from milepost import mirroring
from milepost.checkpoint import Checkpoint, DirectoryView
from milepost.device import accelerator
from milepost.device.cuda import Card
from milepost.errors import (
    WAITING_LOGGER,
    DamagedError,
    MilepostError,
    UsageError,
    VanishedError,
    require,
)
from milepost.evaluation.follower import (
    Follower,
    Metrics,
    refuse_incomplete_ranking,
    score_checkpoint,
)
from milepost.evaluation.scorer import TOTAL_SAMPLES
from milepost.evaluation.shared_gpu import SharedGpu
from milepost.evaluation.sidecar_stop import Ending
from milepost.evaluation.split_scorer import SplitScorer
from milepost.experiment import builders
from milepost.experiment.config import epoch_length, params
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.extra_state import restore_extra_state
from milepost.experiment.ranking import can_decode, check_metric, ranking_score, scoring_jobs
from milepost.experiment.task import Output
from milepost.experiment.trial import Trial
from milepost.export.best import export_if_best, mend_best
from milepost.export.best_pretrained import BestPretrained, rehearse
from milepost.export.choosing import WhichCheckpoint, holding, is_own
from milepost.export.graph import graph_text
from milepost.export.withdrawing import withdraw_best
from milepost.log import Logger
from milepost.run.consistency import repair_writer_status
from milepost.run.directory import Job, RunDirectory
from milepost.run.job_status import JobStatus, read_status
from milepost.run.records import write_report
from milepost.run.score_writer import ScoreWriter, log_end_of_evaluation, restore_note
from milepost.run.scores import ScoreHistory
from milepost.scrubbing import escape_surrogates
from milepost.storage.retry import retrying
from milepost.trackers.supervisor import Trackers


def to_lines(task: str | None, output: Output) -> list[bytes]:
    columns = {name: _to_json_value(name, column) for name, column in output.per_example.items()}
    lengths = {name: len(c) if isinstance(c, list) else None for name, c in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise UsageError(
            "Each of decode's per_example columns needs one value for each example, but their "
            f"lengths are {lengths}."
        )
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    texts = [json.dumps(({"task": task} if task else {}) | row, ensure_ascii=False) for row in rows]
    # Escape the Unicode line separators, at which readers such as `str.splitlines` would split.
    breaks = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
    return [escape_surrogates(text).translate(breaks).encode() + b"\n" for text in texts]


def _to_json_value(name: str, value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(name, item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"decode's {name} holds a {type(value).__name__}, which JSON can't.")


waiting_logger = Logger(WAITING_LOGGER)

T = TypeVar("T")


def sidecar_names(experiment: Experiment) -> list[str]:
    """The sidecars that a run has by default."""
    jobs = scoring_jobs(experiment)
    return [job for job in jobs if not (experiment.eval.is_in_place and job.startswith("eval_"))]


def ranks_checkpoints(experiment: Experiment, job: Job) -> bool:
    """Whether this job's scores choose the best checkpoint, so that it should take every one."""
    return ranking_score(experiment).scorer == job.name


def run_sidecar(
    experiment: Experiment,
    run: RunDirectory,
    job: Job,
    *,
    trial: Trial | None = None,
    all_checkpoints: bool = False,
    checkpoint: WhichCheckpoint | None = None,
    once: bool = False,
    strict: bool = False,
    timeout: float | None = None,
) -> int:
    """Returns how many checkpoints it has scored."""
    require(
        job.kind == "eval" or can_decode(experiment),
        f"{job.name} needs a task with a decode method.",
    )
    with ExitStack() as stack:
        chosen = None
        if checkpoint is not None:
            chosen = stack.enter_context(holding(run, experiment.retention, checkpoint))
            _check_choice(run, chosen)
        repair_writer_status(run)
        count = _score(
            experiment,
            run,
            job,
            trial,
            chosen,
            all_checkpoints=all_checkpoints,
            once=once,
            timeout=timeout,
        )
    mirroring.hand_over(run, experiment, [job.name])
    if not count:
        if strict:
            raise MilepostError(f"{job.name} found no new checkpoint to score in {run}.")
        waiting_logger.info("%s found no new checkpoint to score.", job.name)
    return count


def _check_choice(run: RunDirectory, chosen: Checkpoint | None) -> None:
    if chosen is None:
        raise MilepostError(f"{run} has no checkpoint yet.")
    require(
        is_own(run, chosen) or not DirectoryView(run.train).steps(),
        f"That checkpoint isn't one of {run}'s own, and its score would "
        "pass for theirs. Score it into a new directory, with --experiment.",
    )


def _score(
    experiment: Experiment,
    run: RunDirectory,
    job: Job,
    trial: Trial | None,
    chosen: Checkpoint | None,
    *,
    all_checkpoints: bool,
    once: bool,
    timeout: float | None,
) -> int:
    _rehearse_export(experiment, run, job)
    # In a study, another trial's trainer may start on the same GPU at any time.
    work = JobWork(experiment, run, job, card=None if trial else Card())
    ending = work.ending

    def on_scored(scored: Checkpoint, metrics: Metrics) -> None:
        log_end_of_evaluation(job.name, scored.step, metrics)
        reports = trial and job.name == experiment.reporting_job
        if trial and reports and trial.report_eval(scored.step, metrics, scored):
            run.request_stop(epoch_length.with_recorded_epoch(experiment, run).steps)

    def new_follower(everything: bool) -> Follower:
        return Follower(
            run.train,
            job.name,
            work,
            all_checkpoints=everything,
            first_step=experiment.options_of(job).first_step,
            holds=ending.holds if ending else lambda _: False,
        )

    with Trackers() as trackers, JobStatus(run, job.name), closing(work):
        # A mirror's scores go back to the run, whose own jobs send them on.
        trackers.start(run, () if mirroring.is_mirror(run, experiment) else experiment.log.to)
        if chosen is not None:
            metrics = _score_chosen(run, work, new_follower(False), chosen)
            if metrics is not None:
                on_scored(chosen, metrics)
            work.results.complete_events()
            return int(metrics is not None)
        ranks = ranks_checkpoints(experiment, job)
        follower = new_follower(all_checkpoints or ranks)
        follow = partial(follower.follow, on_scored, once=once, timeout=timeout)
        count = ending.follow(follower, follow, once=once, timeout=timeout) if ending else follow()
        if experiment.stops_by_sidecar and not (ending or once):
            # The run may yet go back, to a last step that this job has passed over.
            _wait_for_job(run, ranking_score(experiment).scorer)
            count += follow()
        work.results.complete_events()
        if ranks and follower.unscorable:
            # One that the trainer has taken back no longer matters.
            (history := ScoreHistory(run.sidecar(job.name))).read()
            refuse_incomplete_ranking(job.name, run, follower.unscorable & history.failed_steps())
        return count


def _score_chosen(
    run: RunDirectory, work: JobWork, follower: Follower, chosen: Checkpoint
) -> Metrics | None:
    """None where it had been scored already."""
    retrying(work.catch_up)
    if chosen.location.parent.path == run.train.path and work.counts(chosen.step):
        metrics = None if follower.is_done(chosen) else follower.score_one(chosen)
    else:  # The checkpoint gets no note of its scores, so they don't rank it.
        metrics = None if work.results.has_processed(chosen) else score_checkpoint(work, chosen)
    if work.ending:
        work.ending.finish(follower)
    return metrics


def _wait_for_job(run: RunDirectory, job: str) -> None:
    while (retrying(lambda: read_status(run, job)) or {}).get("state") == "running":
        time.sleep(5 * run.root.poll_seconds)


def _rehearse_export(experiment: Experiment, run: RunDirectory, job: Job) -> None:
    """A trainer does this, unless the option was given to this job alone."""
    if experiment.export.pretrained and ranks_checkpoints(experiment, job):
        recorded = (run.read_record() or {}).get("params", {})
        if not recorded.get("export.pretrained"):
            with holding(run, experiment.retention, "newest") as newest:
                rehearse(experiment, newest)


class JobWork:
    """The `Work` of a run's evaluator or decoder. It builds a model for each stage.

    With a `card`, it may share the trainer's GPU where it would otherwise be left with the CPU.
    """

    def __init__(
        self, experiment: Experiment, run: RunDirectory, job: Job, card: Card | None = None
    ) -> None:
        self.results = ScoreWriter(run.sidecar(job.name))
        self._experiment, self._run, self._job = experiment, run, job
        self._best_pretrained = BestPretrained(run, experiment)
        self._ranks = ranks = ranks_checkpoints(experiment, job)
        self._exports_best = experiment.export.best and ranks
        self.ending = Ending(run, experiment) if ranks and experiment.stops_by_sidecar else None
        self._is_best_unsettled = False
        trainer_ranks = (run.read_record() or {}).get("world_size", 1)
        chosen = experiment.options_of(job).device
        self._own_device = accelerator.for_sidecar(chosen, experiment.device, trainer_ranks)
        self._gpu: SharedGpu | None = None
        if card and not chosen and self._own_device.type == "cpu" and card.is_candidate():
            self._gpu = SharedGpu(experiment, run, job.name, set(sidecar_names(experiment)), card)
        self._move_to(self._own_device)
        self._wanted_stage: int | None = None
        self._stage = -1
        """That of the model, once it is built."""
        self._model: nn.Module = nn.Module()
        self._weights: dict[str, nn.Module] = {}
        self._described_stage = -1
        self._restore: Callable[[], None] = lambda: None
        """Loads the present checkpoint, on the present device."""
        self._lines: list[bytes] = []

    def restore(self, checkpoint: Checkpoint) -> None:
        stage = builders.stage_of(checkpoint, self._experiment)
        self._restore = lambda: self._load(checkpoint, stage)
        if self._wanted_stage not in (None, stage):  # Before the next stage's model is built.
            self._free_model()
        self._wanted_stage = stage
        if self._gpu:
            self._gpu.decide(checkpoint, stage)
        self._falling_back(self._restore)

    def run(self) -> Metrics:
        return self._falling_back(self._score)

    def catch_up(self) -> None:
        self._is_best_unsettled |= self.results.catch_up() and self._exports_best
        if self._is_best_unsettled:
            withdraw_best(self._run, self.results.withdrawn.__contains__, waits=True)
            mend_best(self._run, self._experiment)
            self._best_pretrained.update()
            self._is_best_unsettled = False

    def has_results(self, checkpoint: Checkpoint) -> bool:
        if not self.results.has_processed(checkpoint):
            return False
        if self._ranks:  # Without its note, retention would keep the checkpoint for ever.
            with suppress(VanishedError, OSError):
                restore_note(checkpoint, self._job.name, self.results.entries[checkpoint.step])
        return True

    def counts(self, step: int) -> bool:
        """False for a step that early stopping has cut off, or may yet cut off."""
        return self.ending is None or self.ending.counts(step)

    def publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        check_metric(self._experiment, self._run, self._job.name, self._stage, metrics)
        self._falling_back(lambda: self._publish(checkpoint, metrics))

    def fail(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        self.results.publish_failure(checkpoint, error)

    def close(self) -> None:
        """The process may go on to other work, which mustn't inherit the limit on the GPU."""
        self.results.close()
        if self._gpu and self._gpu.device is not None:
            self._free_model()

    def _falling_back(self, action: Callable[[], T]) -> T:
        """Repeats on the CPU whatever fails on a shared GPU. A real mistake fails there too."""
        try:
            return action()
        except (DamagedError, VanishedError, OSError):
            raise
        except Exception as error:
            if not self._gpu or self._gpu.device is None:
                raise
            self._gpu.give_up(error)
        self._free_model()  # Only now, since the error's traceback held the model.
        retrying(self._restore)
        return action()

    def _free_model(self) -> None:
        self._stage, self._model, self._weights = -1, nn.Module(), {}
        self._move_to(self._own_device)
        gc.collect()
        if self._gpu:
            self._gpu.release()

    def _move_to(self, device: torch.device) -> None:
        self._context = Context(0, 1, device, self._experiment.seed)
        method: Any = "evaluate" if self._job.kind == "eval" else "decode"
        self._scorer = SplitScorer(self._experiment, self._job.split, self._context, method)

    def _load(self, checkpoint: Checkpoint, stage: int) -> None:
        if self._gpu and self._gpu.device is not None and self._gpu.device != self._context.device:
            self._stage, self._model, self._weights = -1, nn.Module(), {}
            self._move_to(self._gpu.device)
        if stage != self._stage:
            self._model = builders.build_model(self._experiment, stage, self._context)
            self._stage = stage
        self._weights = {builders.weights_part(checkpoint): self._model}
        checkpoint.restore(self._weights)
        restore_extra_state(self._experiment, stage, self._model, self._context, checkpoint)

    def _score(self) -> Metrics:
        if self._job.kind == "eval":
            return self._scorer.score(self._stage, self._model)
        self._lines, started = [], time.perf_counter()

        def collect(task: str | None, output: Output, _examples: int) -> None:
            self._lines += to_lines(task, output)

        metrics = self._scorer.score(self._stage, self._model, on_output=collect)
        return metrics | {"examples/sec": metrics[TOTAL_SAMPLES] / (time.perf_counter() - started)}

    def _publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        name, experiment = self._job.name, self._experiment
        outputs = b"".join(self._lines) if self._job.kind == "decoder" else None
        self.results.publish(checkpoint.step, metrics, outputs, checkpoint.save_id)
        scores = {f"{name}/{metric}": value for metric, value in metrics.items()}
        is_ranked = experiment.retention.metric in scores
        if self._exports_best and is_ranked and self.counts(checkpoint.step):
            checkpoint.restore(self._weights)  # Scoring may have changed the model's buffers.
            measured = epoch_length.with_recorded_epoch(experiment, self._run)
            export_if_best(self._run, measured, checkpoint.step, self._model, scores)
            self._best_pretrained.update(self._model)
        if self._described_stage != self._stage:
            folder, text = self.results.folder, params.to_text(params.flatten(experiment))
            write_report(folder / "params.txt", text)
            graph = graph_text(experiment, self._stage, self._model, self._job.split, self._context)
            write_report(folder / f"{name}.graph.txt", graph)
            self._described_stage = self._stage
