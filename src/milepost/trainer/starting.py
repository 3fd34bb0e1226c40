"""Brings a run's records in line with a new start of its trainer. Only the first rank does this."""

from typing import Any

from milepost.checkpoint import CheckpointWriter, DirectoryView, checkpoints
from milepost.errors import first_few
from milepost.experiment.config import changes, params, run_record, secrets
from milepost.experiment.experiment import Experiment
from milepost.log import Logger
from milepost.run import consistency
from milepost.run.directory import RunDirectory, RunRecord, steps_of
from milepost.run.metrics_log import MetricsLog, read_metrics
from milepost.run.records import write_report
from milepost.run.withdrawing import withdraw_after
from milepost.trackers import supervisor

logger = Logger(__name__)

_EVALUATING = ("eval.every_steps", "eval.every_epochs")


def recorded_params(run: RunDirectory) -> dict[str, Any]:
    """Returns the recorded parameters that affect learning, or none if `run.json` can't be read."""
    return changes.learning_params((run.record_file.read_record() or {}).get("params", {}))


def warn_of_fetched_params(run: RunDirectory, before: dict[str, Any]) -> None:
    """Warns if the mirror's record has replaced the `recorded_params` that the run had `before`."""
    now = recorded_params(run)
    keys = [key for key in changes.changed_keys(before, now) if key not in changes.LENGTH]
    if before and now and keys:
        logger.notice(
            "%s resumes from its mirror, where another directory has trained it with other "
            "parameters: %s.",
            *(run, first_few([changes.describe(k, before.get(k), now.get(k)) for k in keys], 5)),
        )


def check_remains(run: RunDirectory) -> None:
    """Call it before the new attempt replaces the last trainer's status, which it reads."""
    consistency.refuse_lost_checkpoints(run)
    consistency.repair_stop_request(run)


def before_resuming(
    run: RunDirectory, record: RunRecord, experiment: Experiment, checkpointer: CheckpointWriter
) -> None:
    if run_record.starts_over(run, record["params"]):
        _forget_results(run)
        checkpointer.retire(checkpoints(run.train))
        withdraw_after(run, -1)
    elif experiment.log.to:
        _leave_outdated_trackers(run, record)


def record_start(run: RunDirectory, record: RunRecord, resumed_from: int | None) -> None:
    if resumed_from is not None and _redoes_otherwise(run, record, *_EVALUATING):
        withdraw_after(run, resumed_from)
    run_record.write_record(run, record)
    write_report(run.train / "trainer_params.txt", params.to_text(record["params"]))
    if resumed_from is not None and resumed_from < steps_of(record):
        logger.info("Resuming %s from step %d.", run, resumed_from)


def _forget_results(run: RunDirectory) -> None:
    """For a run that starts over with other parameters."""
    MetricsLog(run.train, 0).close()
    run.rollbacks.remove()
    supervisor.note_start_over(run)


def _redoes_otherwise(run: RunDirectory, record: RunRecord, *also: str) -> bool:
    """Whether the steps after the newest checkpoint will come out differently this time."""
    before = secrets.recorded_params(run.read_record() or {}, record["params"])
    keys = changes.changed_keys(before, record["params"])
    others = {"divergence.skip_steps", *also}
    return any(changes.affects_learning(key) or key in others for key in keys)


def _leave_outdated_trackers(run: RunDirectory, record: RunRecord) -> None:
    """Trackers can't take a step back, so a run that redoes steps differently gets new ones."""
    saved = DirectoryView(run.train).newest_step() or 0
    if _redoes_otherwise(run, record) and (redone := read_metrics(run.train, after=saved)):
        MetricsLog(run.train, saved).close()
        supervisor.note_start_over(run)
        logger.notice(
            "Steps %d to %d are redone with other parameters. A tracker can't replace their "
            "values, so the whole run is sent to a new tracker run.",
            *(saved + 1, redone[-1]["step"]),
        )
