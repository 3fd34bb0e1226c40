"""The command `tune`, which makes this process one of a study's workers."""

import argparse
import re
import sys
from contextlib import ExitStack

from milepost.cli.loading import named_experiment, overridden_keys
from milepost.cli.terminal import printable
from milepost.cli.views.status_text import study_text
from milepost.cli.views.training_output import showing_progress
from milepost.errors import MilepostError, command_line, import_extra, require
from milepost.experiment.config import secrets
from milepost.launch import cores, spawning
from milepost.run.directory import RunDirectory
from milepost.runtime.signals import exiting_on_signals
from milepost.scrubbing import without_secrets
from milepost.tuning.space import parse_space
from milepost.tuning.study_directory import StudyDirectory, TrialRecord, best_trial
from milepost.tuning.study_status import describe_study


def tune(options: argparse.Namespace) -> None:
    """Runs trials until the study has all of its own, and prints them and how to rerun the best."""
    space, directory = parse_space(options.search), StudyDirectory(options.study_dir)
    for key in sorted(overridden_keys(options)):
        require(key not in space, f"{key} is both set and searched. Drop one.")
    with exiting_on_signals(), ExitStack() as stack:
        if "torch" not in sys.modules:
            threads = cores.likely_trainer_threads(directory.run(0))
            stack.enter_context(spawning.forking_jobs(threads, for_many_runs=True))
        import_extra("optuna", "tune")
        experiment = named_experiment(options)
        from milepost.tuning.study import Study
        from milepost.tuning.study_plan import make_plan
        from milepost.tuning.worker import StudyWorker

        plan = make_plan(
            experiment,
            space,
            options.trials,
            metric=options.metric,
            mode=options.mode,
            prune=not options.no_prune,
            prune_after=options.prune_after,
        )
        StudyWorker(
            Study(plan, directory, options.storage),
            skip_failed=options.skip_failed,
            while_running=lambda run: showing_progress(run, plan.metric),
        ).work()
    if facts := describe_study(directory):
        print(study_text(facts))
    best = best_trial(directory.read_trials(), plan.mode)
    if best is None:
        raise MilepostError(f"No trial of {directory} is complete. Search other values.")
    print(f"\nTo run it again:\n{printable(_rerun_command(options, directory, best))}")


def _rerun_command(
    options: argparse.Namespace, directory: StudyDirectory, best: TrialRecord
) -> str:
    words = {key: "true" if word is None else word for key, word in options.overrides.items()}
    # Results depend on the thread count, and the trial's worker may have been another machine.
    if threads := (directory.run(best.number).read_record() or {}).get("threads"):
        words["threads"] = str(threads)
    if options.params:
        words = {"params": options.params} | words
    name = without_secrets(options.experiment)
    rerun = RunDirectory(directory.root / f"rerun-{best.number:04d}").argument
    command = ["milepost", "run", re.sub("^-", "./-", name), rerun]
    for key, word in secrets.masked(words | best.params).items():
        command += [f"--{key}={word}"] if word.startswith("-") else [f"--{key}", word]
    return command_line(*command)
