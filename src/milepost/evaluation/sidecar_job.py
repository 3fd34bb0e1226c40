"""An experiment's `eval_<split>` and `decoder_<split>` jobs, which score a run's checkpoints.

`run_sidecar` runs one job. It hands a `JobWork` to the loop in `follower`: that builds each stage's
model, scores it, publishes to the job's folder and keeps the best export up to date.
"""

from __future__ import annotations

import gc
import itertools
import json
import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from milepost.checkpoint import Checkpoint, DirectoryView, checkpoints, newest_first
from milepost.device import accelerator
from milepost.device.cuda import SoleGpu
from milepost.errors import (
    WAITING_LOGGER,
    DamagedError,
    MilepostError,
    MismatchError,
    UsageError,
    VanishedError,
    require,
)
from milepost.evaluation.follower import (
    Follower,
    Metrics,
    OnScored,
    refuse_incomplete_ranking,
    score_checkpoint,
)
from milepost.evaluation.scorer import TOTAL_SAMPLES, SplitScorer
from milepost.evaluation.shared_gpu import SharedGpu
from milepost.evaluation.sidecar_stop import SidecarEarlyStop
from milepost.experiment import builders
from milepost.experiment.config import epoch_length, params, provenance
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.extra_state import restore_extra_state
from milepost.experiment.ranking import (
    can_decode,
    check_metric,
    has_evaluation,
    ranking_score,
    require_evaluation,
    scoring_jobs,
)
from milepost.experiment.task import Output
from milepost.experiment.trial import Trial
from milepost.export.best import export_if_best, repair_best
from milepost.export.best_pretrained import BestPretrained, rehearse
from milepost.export.checkpoint_choice import WhichCheckpoint, is_own, leased_checkpoint
from milepost.export.graph import graph_text
from milepost.lifecycle.implicit_state import ModelAttributes
from milepost.log import Logger
from milepost.run import mirrored_run
from milepost.run.consistency import repair_writer_status
from milepost.run.directory import Job, RunDirectory, parse_job
from milepost.run.job_status import JobStatus, read_status
from milepost.run.records import write_report
from milepost.run.score_writer import ScoreWriter, log_end_of_evaluation, restore_note
from milepost.run.scores import ScoreHistory, scored_steps
from milepost.run.withdrawing import withdraw_best
from milepost.scrubbing import escape_surrogates
from milepost.storage.retry import retrying
from milepost.trackers.supervisor import Trackers

waiting_logger = Logger(WAITING_LOGGER)

T = TypeVar("T")

_SCORE_TOLERANCE = 0.01
"""By how much of itself a score may differ on another device."""
_HARMLESS = ("device", "threads", "mirror", "stall_timeout", "first_step", "splits", "to")
"""The last words of the parameters that have no bearing on a score."""


def sidecar_names(experiment: Experiment) -> list[str]:
    """Returns the names of the sidecars that a run has by default."""
    jobs, scorer = scoring_jobs(experiment), ranking_score(experiment).scorer
    # An evaluator whose scores are awaited stays, so that a start without them is refused.
    is_wanted = has_evaluation(experiment) or (scorer in jobs and scorer.startswith("eval_"))
    evaluates = is_wanted and not experiment.eval.is_in_place
    return [job for job in jobs if evaluates or not job.startswith("eval_")]


def ranks_checkpoints(experiment: Experiment, job: Job) -> bool:
    """Returns whether this job's scores choose the best checkpoint, so that it takes every one."""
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
    """Runs an evaluator or decoder until the run has ended, and returns how many it has scored.

    It takes the newest checkpoint each time, or every one with `all_checkpoints` or if its scores
    rank them. With `checkpoint` it scores that one alone, and with `once` only what is there. The
    experiment's reporting job passes its scores on to `trial`.

    Raises MilepostError after `timeout` seconds without a checkpoint, or with `strict` if nothing
    was new. A job that ranks the checkpoints raises DamagedError at its end if it couldn't score
    one.
    """
    if job.kind == "eval":
        require_evaluation(experiment)
    require(
        job.kind == "eval" or can_decode(experiment),
        f"{job.name} needs a task with a decode method.",
    )

    def on_scored(scored: Checkpoint, metrics: Metrics) -> None:
        log_end_of_evaluation(job.name, scored.step, metrics)
        reports = job.name == experiment.reporting_job
        if trial and reports and trial.report_eval(scored.step, metrics, scored):
            run.request_stop(epoch_length.with_recorded_epoch(experiment, run).steps)

    with ExitStack() as stack:
        chosen = None
        if checkpoint is not None:
            chosen = stack.enter_context(leased_checkpoint(run, experiment.retention, checkpoint))
            _check_choice(run, chosen)
        repair_writer_status(run)
        _rehearse_export(experiment, run, job)
        if ranks_checkpoints(experiment, job):
            refuse_other_scoring(experiment, run)
        # In a study, another trial's trainer may start on the same GPU at any time.
        work = JobWork(experiment, run, job, card=None if trial else SoleGpu())
        trackers = stack.enter_context(Trackers())
        stack.enter_context(JobStatus(run, job.name))
        stack.callback(work.close)
        # A mirror's scores go back to the run, whose own jobs send them on.
        trackers.start(
            run, () if mirrored_run.is_mirror(run, experiment.mirror) else experiment.log.to
        )
        follower = Follower(
            run.train,
            job.name,
            work,
            all_checkpoints=chosen is None and (all_checkpoints or work.ranks_checkpoints),
            first_step=experiment.options_of(job).first_step,
            pauses_at=work.early_stop.pauses_at if work.early_stop else lambda _: False,
        )
        if chosen is None:
            count = _follow(experiment, run, work, follower, on_scored, once=once, timeout=timeout)
        else:
            count = _score_chosen(run, work, follower, on_scored, chosen)
        work.scores.complete_events()
        if work.ranks_checkpoints and follower.unscorable:
            # A damaged checkpoint that the trainer has since taken back no longer matters.
            (history := ScoreHistory(run.sidecar(job.name))).read()
            refuse_incomplete_ranking(job.name, run, follower.unscorable & history.failed_steps())
    mirrored_run.send_late_results(run, experiment.mirror, [job.name])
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


def _follow(
    experiment: Experiment,
    run: RunDirectory,
    work: JobWork,
    follower: Follower,
    on_scored: OnScored,
    *,
    once: bool,
    timeout: float | None,
) -> int:
    follow = partial(follower.follow, on_scored, once=once, timeout=timeout)
    if work.early_stop:
        return work.early_stop.follow(follower, follow, once=once, timeout=timeout)
    count = follow()
    if experiment.stops_by_sidecar and not once:
        # The run may yet go back, to a last step that this job has passed over.
        scorer = ranking_score(experiment).scorer
        while (retrying(lambda: read_status(run, scorer)) or {}).get("state") == "running":
            time.sleep(5 * run.root.poll_seconds)
        count += follow()
    return count


def _score_chosen(
    run: RunDirectory, work: JobWork, follower: Follower, on_scored: OnScored, chosen: Checkpoint
) -> int:
    """Returns 1, or 0 if the checkpoint had been scored already."""
    retrying(work.catch_up)
    if chosen.location.parent.path == run.train.path and work.counts(chosen.step):
        metrics = None if follower.is_done(chosen) else follower.score_one(chosen)
    else:  # The checkpoint gets no note of its scores, so they don't rank it.
        metrics = None if work.scores.has_processed(chosen) else score_checkpoint(work, chosen)
    if work.early_stop:
        work.early_stop.finish(follower)
    if metrics is None:
        return 0
    on_scored(chosen, metrics)
    return 1


def _rehearse_export(experiment: Experiment, run: RunDirectory, job: Job) -> None:
    """Tries `export.pretrained` at the start, if the trainer didn't have that option to try it."""
    if experiment.export.pretrained and ranks_checkpoints(experiment, job):
        recorded = (run.read_record() or {}).get("params", {})
        if not recorded.get("export.pretrained"):
            with leased_checkpoint(run, experiment.retention, "newest") as newest:
                rehearse(experiment, newest)


def refuse_other_scoring(experiment: Experiment, run: RunDirectory) -> None:
    """Raises MismatchError if edited code would rank new checkpoints by another measure.

    If the code isn't that of the ranking job's last start, its newest score is made again.
    """
    scorer, metric = ranking_score(experiment)
    file, code = run.jobs / f"{scorer}.source", provenance.source_hash(experiment)
    before = (file.read_record() or {}).get("hash")
    if (before or (run.read_record() or {}).get("source_hash", code)) != code:
        scores = ScoreHistory(run.sidecar(scorer)).read()
        scored = (one for one in newest_first(run.train) if metric in scores.get(one.step, ()))
        with (
            suppress(DamagedError, VanishedError),
            closing(JobWork(experiment, run, parse_job(scorer))) as work,
        ):
            for checkpoint in itertools.islice(scored, 1):
                work.restore(checkpoint)
                then, now = scores[checkpoint.step][metric], work.run().get(metric, math.nan)
                if math.isfinite(then) and not math.isclose(then, now, rel_tol=_SCORE_TOLERANCE):
                    raise MismatchError(
                        f"The experiment's code has changed: {scorer}/{metric} of step "
                        f"{checkpoint.step} was {then:.6g} and is now {now:.6g}, so old and new "
                        f"scores can't share a ranking. Undo the edit, or move "
                        f"{run.sidecar(scorer)} out of the run to have all scored again."
                    )
    if before != code:
        run.jobs.make_folder()
        file.write_record({"hash": code}, durable=False)


def changed_settings(
    experiment: Experiment, run: RunDirectory, job: Job, overridden: Collection[str]
) -> list[str]:
    """Returns the `overridden` keys whose values differ from those behind the job's scores so far.

    A score that is made with such settings can't be compared with the others.
    """
    folder = run.sidecar(job.name)
    if not scored_steps(folder):
        return []
    then = _as_written((run.read_record() or {}).get("params", {}))
    with suppress(FileNotFoundError):  # Only a sidecar writes it.
        then = (folder / "params.txt").read()
    now = params.flatten(experiment)
    keys = [key for key in overridden if key in now and key.rpartition(".")[2] not in _HARMLESS]
    keys = [key for key in keys if not key.startswith(("keep.", "export.", "early_stop."))]
    return [key for key in keys if b"\n" + _as_written({key: now[key]}) not in b"\n" + then]


def _as_written(values: Mapping[str, object]) -> bytes:
    return escape_surrogates(params.to_text(values)).encode()


def score_without_recording(
    experiment: Experiment, run: RunDirectory, job: Job, which: WhichCheckpoint | None
) -> None:
    """Scores one checkpoint, or all if `which` is None, and only logs the results."""
    with closing(JobWork(experiment, run, job)) as work:
        for choice in checkpoints(run.train) if which is None else [which]:
            with leased_checkpoint(run, experiment.retention, choice) as checkpoint:
                if checkpoint is None:
                    raise MilepostError(f"{run} has no checkpoint yet.")
                work.restore(checkpoint)
            log_end_of_evaluation(job.name, checkpoint.step, work.run())


class JobWork:
    """The `SidecarWork` of a run's evaluator or decoder. It builds a model for each stage.

    With a `card`, it may share the trainer's GPU where it would otherwise be left with the CPU.
    Close it when the job ends.
    """

    def __init__(
        self, experiment: Experiment, run: RunDirectory, job: Job, card: SoleGpu | None = None
    ) -> None:
        self.scores = ScoreWriter(run.sidecar(job.name))
        self._experiment, self._run, self._job = experiment, run, job
        self._best_pretrained = BestPretrained(run, experiment)
        self.ranks_checkpoints = ranks = ranks_checkpoints(experiment, job)
        self._exports_best = experiment.export.best and ranks
        self.early_stop = (
            SidecarEarlyStop(run, experiment) if ranks and experiment.stops_by_sidecar else None
        )
        self._is_best_unsettled = False
        trainer_ranks = (run.read_record() or {}).get("world_size", 1)
        chosen = experiment.options_of(job).device
        self._own_device = accelerator.for_sidecar(chosen, experiment.device, trainer_ranks)
        self._gpu: SharedGpu | None = None
        if card and not chosen and self._own_device.type == "cpu" and card.is_candidate():
            self._gpu = SharedGpu(experiment, run, job.name, set(sidecar_names(experiment)), card)
        self._move_to(self._own_device)
        self._wanted_stage: int | None = None
        self._drop_model()
        self._described_stage = -1
        self._restore: Callable[[], None] = lambda: None
        """Loads the present checkpoint, on the present device."""
        self._lines: list[bytes] = []

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads a checkpoint's weights and extra state, into a new model if its stage is new."""
        stage = builders.stage_of(checkpoint, self._experiment)
        self._restore = lambda: self._load(checkpoint, stage)
        if self._wanted_stage not in (None, stage):  # Before the next stage's model is built.
            self._free_model()
        self._wanted_stage = stage
        if self._gpu:
            self._gpu.decide(checkpoint, stage)
        self._falling_back(self._restore)

    def run(self) -> Metrics:
        """Scores the restored model on the job's split. A decoder keeps its outputs to publish."""
        return self._falling_back(self._score)

    def catch_up(self) -> None:
        """Brings the job's folder and the best export in line with the journal and roll-backs."""
        self._is_best_unsettled |= self.scores.catch_up() and self._exports_best
        if self._is_best_unsettled:
            withdraw_best(self._run, self.scores.withdrawn.__contains__, waits=True)
            repair_best(self._run, self._experiment)
            self._best_pretrained.update()
            self._is_best_unsettled = False

    def has_results(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the journal has this save, and restores its note if that is lost."""
        if not self.scores.has_processed(checkpoint):
            return False
        if (
            self.ranks_checkpoints
        ):  # Without its note, retention would keep the checkpoint for ever.
            with suppress(VanishedError, OSError):
                restore_note(checkpoint, self._job.name, self.scores.entries[checkpoint.step])
        return True

    def counts(self, step: int) -> bool:
        """Returns False for a step that early stopping has cut off, or may yet cut off."""
        return self.early_stop is None or self.early_stop.counts(step)

    def publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        """Records the scores, and exports the weights if they are the best so far.

        Raises UsageError if the experiment ranks by a metric of this job that isn't among them.
        """
        check_metric(self._experiment, self._run, self._job.name, self._stage, metrics)
        self._falling_back(lambda: self._publish(checkpoint, metrics))

    def fail(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        """Records the checkpoint as failed, so that it isn't tried again."""
        self.scores.publish_failure(checkpoint, error)

    def close(self) -> None:
        """Closes the job's logs, and lifts the limit on the GPU for the process's later work."""
        self.scores.close()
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

    def _drop_model(self) -> None:
        self._stage, self._model = -1, nn.Module()
        self._weights: dict[str, nn.Module] = {}
        self._attributes = ModelAttributes(builders.MODEL, self._model)

    def _free_model(self) -> None:
        self._drop_model()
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
            self._drop_model()
            self._move_to(self._gpu.device)
        if stage != self._stage:
            self._model = builders.build_model(self._experiment, stage, self._context)
            self._stage, self._attributes = stage, ModelAttributes(builders.MODEL, self._model)
        self._weights = {builders.weights_part(checkpoint): self._model}
        checkpoint.restore(self._weights)
        self._attributes.restore(checkpoint)
        restore_extra_state(self._experiment, stage, self._model, self._context, checkpoint)

    def _score(self) -> Metrics:
        if self._job.kind == "eval":
            return self._scorer.score(self._stage, self._model)
        self._lines, started = [], time.perf_counter()

        def collect(task: str | None, output: Output, _examples: int) -> None:
            self._lines += _to_json_lines(task, output)

        metrics = self._scorer.score(self._stage, self._model, on_output=collect)
        return metrics | {"examples/sec": metrics[TOTAL_SAMPLES] / (time.perf_counter() - started)}

    def _publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        name, experiment = self._job.name, self._experiment
        outputs = b"".join(self._lines) if self._job.kind == "decoder" else None
        self.scores.publish(checkpoint.step, metrics, outputs, checkpoint.save_id)
        scores = {f"{name}/{metric}": value for metric, value in metrics.items()}
        is_ranked = experiment.retention.metric in scores
        if self._exports_best and is_ranked and self.counts(checkpoint.step):
            checkpoint.restore(self._weights)  # Scoring may have changed the model's buffers.
            measured = epoch_length.with_recorded_epoch(experiment, self._run)
            export_if_best(self._run, measured, checkpoint.step, self._model, scores)
            self._best_pretrained.update(self._model)
        if self._described_stage != self._stage:
            folder, text = self.scores.folder, params.to_text(params.flatten(experiment))
            write_report(folder / "params.txt", text)
            graph = graph_text(experiment, self._stage, self._model, self._job.split, self._context)
            write_report(folder / f"{name}.graph.txt", graph)
            self._described_stage = self._stage


def _to_json_lines(task: str | None, output: Output) -> list[bytes]:
    """A decoder's per-example outputs for one batch, as JSON Lines."""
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
