"""The score that ranks a run's checkpoints, and the checks that its name matches something.

A score's name is a job and a metric, such as `eval_dev/loss`. The job is checked when training
starts. Only a score shows which metrics there are, so the metric is checked at the first one.
"""

import difflib
import re
from collections.abc import Collection

from milepost.checkpoint import DirectoryView, ScoreName
from milepost.errors import UsageError, command_line, first_few, require, suggest
from milepost.experiment.experiment import Experiment
from milepost.experiment.task import can_evaluate, defines
from milepost.run.directory import RunDirectory, parse_job
from milepost.run.scores import ScoreHistory


def can_decode(experiment: Experiment) -> bool:
    """Whether any of the experiment's tasks has a `decode` method."""
    return any(defines(task, "decode") for task in experiment.all_tasks)


def has_evaluation(experiment: Experiment) -> bool:
    """Whether any of the experiment's tasks can be evaluated."""
    return any(map(can_evaluate, experiment.all_tasks))


def require_evaluation(experiment: Experiment) -> None:
    """Raises UsageError if none of the experiment's tasks can be evaluated."""
    require(
        has_evaluation(experiment),
        "Evaluation needs a task with an evaluate or a loss method. Add one that returns the "
        "scores, or leave out the options and jobs that ask for them.",
    )


def scoring_jobs(experiment: Experiment) -> list[str]:
    """Returns the names of the declared evaluators and decoders, also of those run in place."""
    decoded = experiment.decode.splits if can_decode(experiment) else ()
    evaluators = [f"eval_{split}" for split in experiment.eval.splits]
    return evaluators + [f"decoder_{split}" for split in decoded]


def ranking_score(experiment: Experiment) -> ScoreName:
    """Returns the score that retention, early stopping and the best export go by.

    Its job and its metric are both empty if nothing ranks the checkpoints.
    """
    keep = experiment.retention
    return ScoreName.parse((keep.metric or "") if keep.best or experiment.export.best else "")


def check_jobs(experiment: Experiment, run: RunDirectory, *, has_trial: bool) -> None:
    """Raises UsageError where the ranking score, or a trial, names a job that can't be meant."""
    if experiment.eval.is_in_place and experiment.eval.splits:
        require_evaluation(experiment)
    scorer, metric = ranking_score(experiment)
    if metric:
        option = _ranking_option(experiment)
        flag = command_line(f"--{option}", f"{experiment.reporting_job}/{metric}")
        require(
            scorer,
            f"{option} is {metric}, but a score's name begins with the job that gives it. "
            f"Set it in full, such as {flag}.",
        )
        _check_job(experiment, run, option, scorer)
    if has_trial:
        job = parse_job(experiment.reporting_job)
        require(
            job.split, f"reporting_job must be eval_<split> or decoder_<split>, not {job.name}."
        )
        _check_job(experiment, run, "reporting_job", job.name)


def check_metric(
    experiment: Experiment, run: RunDirectory, job: str, stage: int, metrics: Collection[str]
) -> None:
    """Raises UsageError if this job should give the ranking score, and neither does nor ever has.

    `metrics` are those of a checkpoint of `stage`. A later stage may have more of them.
    """
    scorer, metric = ranking_score(experiment)
    if job != scorer or metric in metrics or ScoreHistory(run.sidecar(job)).of(metric):
        return
    # The same metric of another task is no slip, since a later stage may add that task.
    own_name, *others = (name.rpartition("/")[2] for name in (metric, *metrics))
    is_typo = own_name not in others and any(_is_typo(own_name, name) for name in others)
    if stage == len(experiment.stages) - 1 or is_typo:
        scored = [f"{job}/{name}" for name in metrics]
        raise UsageError(
            f"{_ranking_option(experiment)} is {job}/{metric}, which isn't scored."
            f"{suggest(f'{job}/{metric}', scored)} Set it to one of {first_few(scored, 8)}."
        )


def _ranking_option(experiment: Experiment) -> str:
    return "early_stop.metric" if experiment.early_stop else "keep.metric"


def _check_job(experiment: Experiment, run: RunDirectory, option: str, job: str) -> None:
    """Refuses a likely typo. Other names pass, since a scorer may be started by hand later."""
    require(
        can_decode(experiment) or not job.startswith("decoder_"),
        f"{option} names {job}, which needs a task with a decode method.",
    )
    declared = scoring_jobs(experiment)
    if job in (*declared, *run.sidecar_names(), *DirectoryView(run.train).followers()):
        return
    for known in declared:
        require(
            job != parse_job(known).split and not _is_typo(job, known),
            f"{option} names {job}, which isn't a job of this experiment. Did you mean {known}? "
            f"If not, start {job} first, or add its split to eval.splits or decode.splits.",
        )


def _is_typo(given: str, known: str) -> bool:
    """Whether the two differ as by a typing error, unlike `top1` and `top5`."""
    given, known = given.lower(), known.lower()
    if abs(len(given) - len(known)) > 1 or re.findall(r"\d", given) != re.findall(r"\d", known):
        return False
    is_close = difflib.SequenceMatcher(None, given, known).ratio() >= 0.85
    return is_close or sorted(given) == sorted(known)
