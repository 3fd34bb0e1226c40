"""`milepost eval` and `milepost decode`."""

import argparse

from milepost.checkpoint import DirectoryView
from milepost.cli.commands.export import parse_checkpoint
from milepost.cli.loading import check_spelling, followed_experiment
from milepost.errors import first_few, require, require_positive
from milepost.experiment.config import changes, secrets
from milepost.log import Logger
from milepost.run.directory import RunDirectory, parse_job
from milepost.runtime.signals import exiting_on_signals
from milepost.scrubbing import is_secret

logger = Logger(__name__)


def eval(options: argparse.Namespace) -> None:
    _follow(options, "eval")


def decode(options: argparse.Namespace) -> None:
    _follow(options, "decoder")


def _follow(options: argparse.Namespace, kind: str) -> None:
    require(not (options.all and options.checkpoint), "Give --all or --checkpoint, not both.")
    require_positive("--timeout", options.timeout, optional=True)
    check_spelling(options)
    run, job = RunDirectory(options.run_dir), parse_job(f"{kind}_{options.split}")
    require(
        not DirectoryView(run.root).steps(),
        f"{run} holds checkpoints, but isn't a run. Give the run directory, which has run.json.",
    )
    checkpoint = None if options.checkpoint is None else parse_checkpoint(options.checkpoint)
    with exiting_on_signals():
        if not (options.experiment or options.once or checkpoint is not None):
            run.wait_for_record(options.timeout)
        experiment = followed_experiment(options, run)
        import torch

        from milepost.evaluation import one_off
        from milepost.evaluation.sidecar_job import run_sidecar
        from milepost.launch import cores

        torch.set_num_threads(cores.follower_threads(run))
        if (options.once or checkpoint is not None) and (options.overrides or options.params):
            recorded = secrets.fill_from_environment((run.read_record() or {}).get("overrides", {}))
            keys = [
                key
                for key, value in experiment.origin.overrides.items()
                if not is_secret(key, value)
                and (key not in recorded or changes.differ(key, recorded[key], value))
            ]
            if others := one_off.other_settings(experiment, run, job, keys):
                logger.notice(
                    "%s has scores that were made with another %s. These are only printed.",
                    *(run.sidecar(job.name), first_few(others)),
                )
                newest = None if options.all else "newest"
                one_off.score_aside(
                    experiment, run, job, newest if checkpoint is None else checkpoint
                )
                return
        run_sidecar(
            experiment,
            run,
            job,
            all_checkpoints=options.all,
            checkpoint=checkpoint,
            once=options.once,
            strict=options.strict,
            timeout=options.timeout,
        )
