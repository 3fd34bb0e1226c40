"""What a study is asked to do, all of which is checked here before anything is written."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from milepost.checkpoint import Mode, ScoreName
from milepost.errors import MilepostError, command_line, first_few, require, require_count
from milepost.experiment import ranking
from milepost.experiment.config import changes, epoch_length, params, run_record, secrets
from milepost.experiment.experiment import Experiment
from milepost.run.directory import parse_job
from milepost.tuning.space import Space, check_space
from milepost.tuning.study_directory import STUDY_FORMAT, StudyDirectory, StudyRecord

_SCORING = ("eval.steps", "eval.samples", "decode.steps", "decode.samples", "init_from.path")
"""A run may change these as it goes, but they would make the trials' scores differ in meaning."""


@dataclass(frozen=True)
class StudyPlan:
    """A checked request for a study: what to search, with how many trials, and how to rank them."""

    experiment: Experiment
    space: Space
    trials: int
    metric: str
    """As `Checkpoint.scores` names it, like `eval_dev/loss`."""
    mode: Mode
    prune_after: int | None
    """The first step whose score may end a trial; None where none may."""


def make_plan(
    experiment: Experiment,
    space: Space,
    trials: int,
    *,
    metric: str | None = None,
    mode: Mode | None = None,
    prune: bool = True,
    prune_after: int | None = None,
) -> StudyPlan:
    """Checks the options of `milepost tune`, fills in their defaults, and returns the plan.

    By default, trials are ranked by the reporting job's `keep.metric` or loss, and may be pruned
    after a quarter of their steps. It raises `UsageError` for anything that no trial could work
    with.
    """
    require_count("--trials", trials)
    require_count("--prune-after", prune_after, optional=True)
    require(prune or not prune_after, "Give --no-prune or --prune-after, not both.")
    require(
        not experiment.mirror and "mirror" not in space,
        "A study has no mirror. Put its directory on the bucket or the shared file system itself.",
    )
    _check_reporting_job(experiment)
    run_record.require_warm_start(experiment)
    metric, mode = _objective(experiment, metric, mode)
    check_space(space, experiment)
    first_step = prune_after or max(1, epoch_length.with_measured_epoch(experiment).steps // 4)
    return StudyPlan(experiment, space, trials, metric, mode, first_step if prune else None)


def needed_jobs(experiment: Experiment) -> list[str]:
    """Returns the jobs of a trial: the trainer, and the sidecars whose scores decide something."""
    sidecars = [
        job
        for job in dict.fromkeys(
            [experiment.reporting_job, ranking.ranking_score(experiment).scorer]
        )
        if job.startswith(("eval_", "decoder_")) and not experiment.is_scored_in_place(f"{job}/")
    ]
    return ["trainer", *sidecars]


def plan_record(plan: StudyPlan, directory: StudyDirectory, storage_kind: str) -> StudyRecord:
    """Returns the `study.json` to start or resume with, and writes nothing.

    It raises `UsageError` for a change that would make the trials' scores incomparable.
    """
    require(
        not (directory.root / "run.json").exists(),
        f"{directory} is a run directory. A study needs one of its own.",
    )
    ranking.check_jobs(plan.experiment, directory.run(0), has_trial=True)
    record: StudyRecord = {
        "format_version": STUDY_FORMAT.version,
        "name": f"{directory.root.name[:200]}-{os.urandom(4).hex()}",  # Unique in a database.
        "storage": storage_kind,
        "trials": plan.trials,
        "metric": plan.metric,
        "mode": plan.mode,
        "search": {key: str(values) for key, values in plan.space.items()},
        "params": params.recorded(plan.experiment),
        "keeps_urls": True,
    }
    old, trials = directory.read_record(), directory.read_trials()
    # A misspelt metric shows only once a trial runs, and can be put right until one has a score.
    is_scored = any(trial.value is not None for trial in trials)
    if old is None:
        if trials:
            raise MilepostError(
                f"{directory} has trials, but {directory.record_file.name} and its copy are "
                f"missing. Put one back, or use a new directory. {STUDY_FORMAT.repair}"
            )
        return record
    old["params"] = secrets.recorded_params(old, record["params"])
    before, now = _comparable_settings(old, is_scored), _comparable_settings(record, is_scored)
    differences = [
        changes.describe(key, before.get(key), now.get(key))
        for key in changes.changed_keys(before, now)
    ]
    require(
        not differences,
        f"{directory} is another study: {first_few(differences, 5)}. Give its first command again, "
        "or use a new directory.",
    )
    require(
        plan.trials >= len(trials),
        f"{directory} has begun {len(trials)} trials, so --trials can't be {plan.trials}.",
    )
    record["name"] = old["name"]
    return record


def _comparable_settings(record: StudyRecord, is_scored: bool) -> dict[str, Any]:
    """Returns what must stay the same throughout a study, for its scores to be comparable."""
    values = record["params"]
    fixed = changes.learning_params(values) | {key: values.get(key) for key in _SCORING}
    options = ["search", "mode", "storage", *(["metric"] if is_scored else [])]
    unsearched = {key: value for key, value in fixed.items() if key not in record["search"]}
    return {f"--{name}": record.get(name) for name in options} | unsearched


def _check_reporting_job(experiment: Experiment) -> None:
    job, options = parse_job(experiment.reporting_job), experiment.eval
    require(
        job.kind != "eval" or not options.is_in_place or job.split in options.splits,
        f"reporting_job is {job.name}, so eval.splits must hold {job.split}.",
    )


def _objective(experiment: Experiment, metric: str | None, mode: Mode | None) -> tuple[str, Mode]:
    """Returns the full name of the score that ranks trials, and which way is better."""
    prefix, keep = f"{experiment.reporting_job}/", experiment.retention
    if metric is None:
        ranked_by = ScoreName.parse(keep.metric or "").scorer
        metric = keep.metric if keep.metric and ranked_by == experiment.reporting_job else "loss"
    name = metric.removeprefix(prefix)
    other_job = ScoreName.parse(name).scorer
    require(
        not other_job.startswith(("eval_", "decoder_")),
        f"--metric {metric} isn't a score of {experiment.reporting_job}, the reporting job. "
        f"Add {command_line('--reporting_job', other_job)}.",
    )
    known: dict[str | None, Mode] = {f"{prefix}loss": "min", keep.metric: keep.mode}
    mode = mode or known.get(prefix + name)
    require(mode, f"Say which way {name} is better: --mode min or --mode max.")
    assert mode
    return prefix + name, mode
