"""`milepost export`."""

import argparse
import re

from milepost.cli.loading import followed_experiment
from milepost.errors import require
from milepost.run.directory import RunDirectory
from milepost.runtime.signals import exiting_on_signals
from milepost.storage import Location, locate


def export(options: argparse.Namespace) -> None:
    require(options.output != "", "--output needs a folder.")
    run, checkpoint = RunDirectory(options.run_dir), parse_checkpoint(options.checkpoint)
    output = options.output and locate(options.output)
    with exiting_on_signals():
        experiment = followed_experiment(options, run)
        from milepost.export.export_job import run_export
        from milepost.mirroring import hand_over

        paths = run_export(
            experiment,
            run,
            checkpoint=checkpoint,
            signatures=options.signatures,
            formats=options.formats,
            output=output,
        )
        hand_over(run, experiment)
    print(*paths, sep="\n")


def parse_checkpoint(word: str) -> str | int | Location:
    """What `--checkpoint` was given, for any command."""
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
