"""Scores checkpoints with other settings than a job's own, and records nothing."""

from collections.abc import Collection, Mapping
from contextlib import closing, suppress

from milepost.checkpoint import checkpoints
from milepost.errors import MilepostError
from milepost.evaluation.sidecar_job import JobWork
from milepost.experiment.config import params
from milepost.experiment.experiment import Experiment
from milepost.export.choosing import WhichCheckpoint, holding
from milepost.run.directory import Job, RunDirectory
from milepost.run.score_writer import log_end_of_evaluation
from milepost.run.scores import scored_steps
from milepost.scrubbing import escape_surrogates

_HARMLESS = ("device", "threads", "mirror", "stall_timeout", "first_step", "splits", "to")


def other_settings(
    experiment: Experiment, run: RunDirectory, job: Job, overridden: Collection[str]
) -> list[str]:
    """Those of these keys whose values differ from what the job's scores so far were made with."""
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


def score_aside(
    experiment: Experiment, run: RunDirectory, job: Job, which: WhichCheckpoint | None
) -> None:
    """None stands for all checkpoints."""
    with closing(JobWork(experiment, run, job)) as work:
        for choice in checkpoints(run.train) if which is None else [which]:
            with holding(run, experiment.retention, choice) as checkpoint:
                if checkpoint is None:
                    raise MilepostError(f"{run} has no checkpoint yet.")
                work.restore(checkpoint)
            log_end_of_evaluation(job.name, checkpoint.step, work.run())
