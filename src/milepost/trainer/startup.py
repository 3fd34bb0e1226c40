"""Brings a run's records in line with a new start of its trainer. Only rank 0 does this."""

from typing import Any

from milepost.checkpoint import DirectoryView, checkpoints, newest_first, register_follower
from milepost.errors import first_few, require
from milepost.experiment import ranking
from milepost.experiment.config import changes, params, run_record, secrets
from milepost.experiment.early_stopping import EarlyStopping
from milepost.experiment.experiment import Experiment
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.log import Logger
from milepost.run import consistency
from milepost.run.directory import RunDirectory, RunRecord, steps_of
from milepost.run.metrics_log import MetricsLog, read_metrics
from milepost.run.records import write_report
from milepost.run.withdrawing import withdraw_after
from milepost.runtime.distributed import Ranks
from milepost.trackers import supervisor

logger = Logger(__name__)

_EVALUATING = ("eval.every_steps", "eval.every_epochs")


def refuse_misplaced_checkpoint(run: RunDirectory, experiment: Experiment) -> None:
    """One that was converted into the run's own folder would be passed over in silence."""
    found = None if experiment.init_from else next(newest_first(run.root), None)
    if found and found.save_id and found.origin:
        require(
            next(newest_first(run.train), None),
            f"{found.location} isn't where a Trainer looks for checkpoints. Move it into "
            f"{run.train} to resume from it, or use another run directory.",
        )


def require_same_parameters(experiment: Experiment, ranks: Ranks) -> None:
    """With a disk for each node, only the first is sure to have the run's recorded overrides."""
    own = changes.learning_params(params.recorded(experiment))
    first = ranks.broadcast(own, 0)
    differences = [
        f"{key} is {params.show(own.get(key))} here and {params.show(first.get(key))} on rank 0"
        for key in changes.changed_keys(first, own)
    ]
    message = f"{first_few(differences)}. Give every node the same command, with all its flags."
    ranks.together(lambda: require(not differences, message))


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


def begin_attempt(cycle: LifeCycle, record: RunRecord, experiment: Experiment) -> None:
    """Records a new attempt, and discards the results of a run that starts over.

    Raises DamagedError if the run has lost its checkpoints.
    """
    run = cycle.run
    # These two read the last trainer's status, which the new attempt replaces.
    consistency.refuse_lost_checkpoints(run)
    consistency.repair_stop_request(run)
    cycle.attempt.begin()
    if run_record.starts_over(run, record["params"]):
        _forget_results(run)
        cycle.writer.retire(checkpoints(run.train))
        withdraw_after(run, -1)
    elif experiment.log.to:
        _replace_outdated_trackers(run, record)
    if experiment.stops_by_sidecar:
        # Retention then keeps the stop's checkpoint, even if its scorer follows the mirror.
        rule = EarlyStopping(run, experiment)
        register_follower(run.train, rule.job, rule.first_step)
    job = ranking.ranking_score(experiment).scorer
    if job and job not in ranking.scoring_jobs(experiment):
        logger.notice(
            "Checkpoints are ranked by %s, which this experiment doesn't score. They are kept "
            "until you start %s yourself.",
            *(experiment.retention.metric, job),
        )


def record_start(run: RunDirectory, record: RunRecord, resumed_from: int | None) -> None:
    """Writes `run.json`, and withdraws the scores of steps that will now come out differently."""
    if resumed_from is not None and _redoes_differently(run, record, *_EVALUATING):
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


def _redoes_differently(run: RunDirectory, record: RunRecord, *also: str) -> bool:
    """Whether the steps after the newest checkpoint will come out differently this time."""
    before = secrets.recorded_params(run.read_record() or {}, record["params"])
    keys = changes.changed_keys(before, record["params"])
    others = {"divergence.skip_steps", *also}
    return any(changes.affects_learning(key) or key in others for key in keys)


def _replace_outdated_trackers(run: RunDirectory, record: RunRecord) -> None:
    """Trackers can't take a step back, so a run that redoes steps differently gets new ones."""
    saved = DirectoryView(run.train).newest_step() or 0
    if _redoes_differently(run, record) and (redone := read_metrics(run.train, after=saved)):
        MetricsLog(run.train, saved).close()
        supervisor.note_start_over(run)
        logger.notice(
            "Steps %d to %d are redone with other parameters. A tracker can't replace their "
            "values, so the whole run is sent to a new tracker run.",
            *(saved + 1, redone[-1]["step"]),
        )
