"""`milepost eval` and `milepost decode`."""

import argparse
import logging
import time

from milepost.checkpoint import DirectoryView
from milepost.cli.loading import check_spelling, followed_experiment
from milepost.errors import MilepostError, require, require_positive
from milepost.process.exiting import exiting_on_signals
from milepost.run.directory import RunDirectory, parse_job
from milepost.storage import locate

logger = logging.getLogger(__name__)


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
    checkpoint = options.checkpoint and locate(options.checkpoint)
    with exiting_on_signals():
        if not (options.experiment or options.once or checkpoint):
            _wait_for_record(run, options.timeout)
        experiment = followed_experiment(options, run)
        import torch

        from milepost.runners import cores
        from milepost.sidecar.job import run_sidecar

        torch.set_num_threads(cores.follower_threads(run))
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


def _wait_for_record(run: RunDirectory, timeout: float | None) -> None:
    started = time.monotonic()
    if not run.read_record():
        logger.info("Waiting for a run in %s: no trainer has started there yet.", run)
    while not run.read_record():
        if timeout and time.monotonic() - started > timeout:
            raise MilepostError(f"No run started in {run} in {timeout:g} s.")
        time.sleep(run.root.poll_seconds)
