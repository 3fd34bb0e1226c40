"""The commands that start from a run's checkpoints: `eval`, `decode`, `export` and `fork`.

Each loads the experiment that the run has recorded, unless `--experiment` names another. `fork`
also takes a plain directory, which has none.
"""

import argparse
import os
import re

from milepost.checkpoint import DirectoryView
from milepost.cli.loading import check_spelling, experiment_name, experiment_of_run
from milepost.cli.views.formatting import one_line
from milepost.errors import command_line, first_few, require, require_positive
from milepost.experiment.config import changes, secrets
from milepost.experiment.experiment import Experiment
from milepost.launch import spawning
from milepost.log import Logger
from milepost.run.directory import RunDirectory, parse_job
from milepost.runtime.signals import exiting_on_signals
from milepost.scrubbing import is_secret
from milepost.storage import Location, locate

logger = Logger(__name__)

_MOST_SKIPPED = 100_000


def eval(options: argparse.Namespace) -> None:
    """Scores the run's checkpoints as they appear, as the job `eval_<split>`."""
    _follow(options, "eval")


def decode(options: argparse.Namespace) -> None:
    """Writes the model's outputs for the run's checkpoints, as the job `decoder_<split>`."""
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
    checkpoint = None if options.checkpoint is None else _parse_checkpoint(options.checkpoint)
    with exiting_on_signals():
        if not (options.experiment or options.once or checkpoint is not None):
            run.wait_for_record(options.timeout)
        experiment = experiment_of_run(options, run)
        import torch

        from milepost.evaluation import sidecar_job
        from milepost.launch import cores

        torch.set_num_threads(cores.follower_threads(run))
        is_one_off = options.once or checkpoint is not None
        if is_one_off and (options.overrides or options.params):
            keys = _newly_overridden(experiment, run)
            if others := sidecar_job.changed_settings(experiment, run, job, keys):
                logger.notice(
                    "%s has scores that were made with another %s. These are only printed.",
                    run.sidecar(job.name),
                    first_few(others),
                )
                newest = None if options.all else "newest"
                sidecar_job.score_without_recording(
                    experiment, run, job, newest if checkpoint is None else checkpoint
                )
                return
        sidecar_job.run_sidecar(
            experiment,
            run,
            job,
            all_checkpoints=options.all,
            checkpoint=checkpoint,
            once=options.once,
            strict=options.strict,
            timeout=options.timeout,
        )


def _newly_overridden(experiment: Experiment, run: RunDirectory) -> list[str]:
    """Returns the keys of the overrides, other than secrets, that the run hasn't recorded alike."""
    recorded = secrets.fill_from_environment((run.read_record() or {}).get("overrides", {}))
    return [
        key
        for key, value in experiment.origin.overrides.items()
        if not is_secret(key, value)
        and (key not in recorded or changes.differ(key, recorded[key], value))
    ]


def export(options: argparse.Namespace) -> None:
    """Writes a checkpoint's model to files for inference, and prints their paths."""
    require(options.output != "", "--output needs a folder.")
    run, checkpoint = RunDirectory(options.run_dir), _parse_checkpoint(options.checkpoint)
    output = options.output and locate(options.output)
    with exiting_on_signals():
        check_spelling(options)
        if run.read_record() and options.formats not in ("weights", "pretrained"):
            spawning.preload("milepost.export.export_job", spawning.TRACING)
        experiment = experiment_of_run(options, run)
        from milepost.export.export_job import run_export
        from milepost.run.mirrored_run import send_late_results

        paths = run_export(
            experiment,
            run,
            checkpoint=checkpoint,
            signatures=options.signatures,
            formats=options.formats,
            output=output,
        )
        send_late_results(run, experiment.mirror)
    print(*paths, sep="\n")


def fork(options: argparse.Namespace) -> None:
    """Makes a new run from one of this run's checkpoints, and prints the command that starts it."""
    old, new = RunDirectory(options.run_dir), RunDirectory(options.new_run_dir)
    which, here = _parse_checkpoint(options.checkpoint), os.getcwd()
    skipped = _parse_steps(options.skip) if options.skip else range(0)
    if DirectoryView(old.root).steps():
        return _fork_plain(options, which)
    with exiting_on_signals():
        experiment = experiment_of_run(options, old)
        from milepost.launch import forking

        made = forking.fork(experiment, old, new, which, skipped)
    command = command_line("milepost", "run", experiment_name(new), new.argument)
    # The experiment's relative paths hold where it was trained.
    if (there := os.getcwd()) != here:
        command = f"{command_line('cd', there)} && {command}"
        os.chdir(here)
    overrides = (new.read_record() or {}).get("overrides", {})
    lacking = [f"--{key}" for key in overrides if key not in secrets.usable(overrides)]
    note = f" Secrets aren't recorded, so give it {' and '.join(lacking)} again." if lacking else ""
    said = one_line(f"{new} continues from step {made.step} of {old}.{note}", 3000)
    print(f"{said} Start it with: {command}")
    return None


def _fork_plain(options: argparse.Namespace, which: str | int | Location) -> None:
    old, new = (RunDirectory(p, is_plain=True) for p in (options.run_dir, options.new_run_dir))
    check_spelling(options)
    require(
        not options.skip,
        f"{old} isn't an experiment's run, so only its script knows its data. Fork it as it is, "
        "and have the script call loader.skip(batches) at that step.",
    )
    require(
        not (options.overrides or options.params or options.experiment),
        f"{old} isn't an experiment's run, so it has no parameters to override. Fork it as it is, "
        "and make the change in the script.",
    )
    with exiting_on_signals():
        from milepost.launch import forking

        made = forking.fork_plain(old, new, which)
    said = one_line(f"{new} continues from step {made.step} of {old}.", 3000)
    print(f"{said} Run the script with that directory, and with no mirror or a new one.")


def _parse_steps(word: str) -> range:
    """Reads the value of `--skip`: a step, or the first and the last with a dash between."""
    found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
    steps = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    require(steps, f"--skip must be a step, or steps like 450-470, not {word!r:.40}.")
    require(len(steps) <= _MOST_SKIPPED, f"--skip takes at most {_MOST_SKIPPED:,} steps.")
    return steps


def _parse_checkpoint(word: str) -> str | int | Location:
    """Reads the value of `--checkpoint`: "newest", "best", a step, or a path that exists."""
    if word in ("newest", "best"):
        return word
    if re.fullmatch(r"[0-9]+", word):
        return int(word)
    place = locate(word)
    require(
        word and (place.names() or place.exists()),
        f"--checkpoint takes newest, best, a step or a checkpoint's path, and {place} isn't there.",
    )
    return place
