"""The commands that start from an experiment: `run`, `train`, `show` and `check`."""

import argparse
import sys
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext

from milepost.checkpoint import ScoreName
from milepost.cli.loading import experiment_to_train, is_rank_0, named_experiment
from milepost.cli.views.training_output import (
    ending_line,
    showing_progress,
    summary_text,
    without_evaluation_lines,
)
from milepost.errors import require
from milepost.experiment.config import params
from milepost.experiment.experiment import Experiment
from milepost.launch import cores, spawning
from milepost.run import job_status
from milepost.run.directory import RunDirectory
from milepost.run.reading.run_status import summarise_run
from milepost.runtime.check_orders import stand_in_for
from milepost.runtime.signals import exiting_on_signals


def run(options: argparse.Namespace) -> None:
    """Trains with the sidecars beside it, each job in its own process, and prints a summary."""
    with exiting_on_signals(), ExitStack() as stack:
        directory = RunDirectory(stand_in_for(options.run_dir) or options.run_dir)
        if "torch" not in sys.modules:
            stack.enter_context(spawning.forking_jobs(cores.likely_trainer_threads(directory)))
        experiment = experiment_to_train(options, directory)
        from milepost.launch.manager import RunnerManager

        manager = RunnerManager(experiment, directory.root, allow_change=options.allow_change)
        before = job_status.read_status(directory, "trainer")
        # Without the trainer there is no progress to show, and each score gets a line instead.
        trains = options.jobs is None or "trainer" in map(str.strip, options.jobs.split(","))
        with _progress(directory, experiment) if trains else nullcontext():
            manager.start(options.jobs, restarts=options.restarts)
        if job_status.read_status(directory, "trainer") != before:
            _print_ending(directory)


def train(options: argparse.Namespace) -> None:
    """Trains in this process, which may be one of torchrun's ranks. Rank 0 prints a summary."""
    job_status.note_process_start(time.time())
    with exiting_on_signals():
        directory = RunDirectory(stand_in_for(options.run_dir) or options.run_dir)
        experiment = experiment_to_train(options, directory)
        import torch

        from milepost.trainer.trainer import Trainer

        torch.set_num_threads(cores.trainer_threads())
        progress = _progress(directory, experiment) if is_rank_0() else nullcontext()
        with (
            progress,
            Trainer(experiment, directory.root, allow_change=options.allow_change) as trainer,
        ):
            trainer.train()
        if is_rank_0():
            _print_ending(directory)


def _progress(directory: RunDirectory, experiment: Experiment) -> AbstractContextManager[None]:
    job, name = ScoreName.parse(experiment.retention.metric or "loss")
    return showing_progress(directory, f"{job or experiment.reporting_job}/{name}")


def _print_ending(directory: RunDirectory) -> None:
    print(ending_line(directory, job_status.read_status(directory, "trainer") or {}))
    print(summary_text(summarise_run(directory)))


def show(options: argparse.Namespace) -> None:
    """Prints the experiment's parameters, and a table of its model's weights."""
    experiment = named_experiment(options)
    from milepost.launch.jobs import analyse

    listed = params.flatten(experiment)
    if listed.get("early_stop.window_epochs"):  # The default in steps then has no effect.
        del listed["early_stop.window"]
    print(params.to_text(listed))
    print(analyse(experiment)[0], end="")


def check(options: argparse.Namespace) -> int:
    """Tests in short runs that an experiment or a command resumes exactly. Returns 1 if not."""
    require(
        bool(options.experiment) != bool(options.program),
        "Give an experiment, or else a command after --: milepost check -- python train.py",
    )
    with exiting_on_signals(), without_evaluation_lines():
        from milepost.check.command import check_command, training_forbidden
        from milepost.check.experiment_check import check_experiment

        if options.program:
            require(not options.overrides, "Put the command's own flags after --.")
            verdict = check_command(options.program, options.length)
        else:
            with training_forbidden():
                experiment = named_experiment(options)
            verdict = check_experiment(experiment, options.length)
    print(verdict.text)
    return 0 if verdict.matches else 1
