"""`milepost inspect`, `prune`, `average` and `fork`. Only the last imports the user's code."""

import argparse
import dataclasses
import os

from milepost import checkpoint as store
from milepost.cli.commands.export import parse_checkpoint
from milepost.cli.loading import experiment_name, followed_experiment
from milepost.cli.views.text import count, one_line, size, table
from milepost.errors import command_line, require, require_count
from milepost.experiment.config import secrets
from milepost.run.directory import RunDirectory, find_checkpoints
from milepost.runtime.signals import exiting_on_signals
from milepost.storage import locate


def inspect(options: argparse.Namespace) -> None:
    checkpoint = store.resolve(locate(options.path), prefer_weights=False)
    step = f"step {checkpoint.step:,}, " if checkpoint.has_step else ""
    print(one_line(f"{checkpoint.location}: {step}{size(checkpoint.nbytes)}", 1000))
    if not checkpoint.is_resumable:
        dropped = " and ".join(checkpoint.manifest.dropped)
        print(one_line(f"It is kept without its {dropped}, so it can be scored but not resumed."))
    for name, score in checkpoint.scores.items():
        print(one_line(f"{name}: {score:.6g}"))
    for part, items in store.outline(checkpoint).items():
        total = size(sum(item.nbytes or 0 for item in items))
        rows = [[i.path, "" if i.nbytes is None else size(i.nbytes), i.text] for i in items]
        print("", *table([part, total, ""], rows), sep="\n")


def prune(options: argparse.Namespace) -> None:
    require(
        not store.is_one_checkpoint(place := locate(options.path), prefer_weights=False),
        f"{place} is one checkpoint. Give a run, or a directory of checkpoints.",
    )
    root = find_checkpoints(options.path)[-1].location.parent
    fields = (field.name for field in dataclasses.fields(store.Keep))
    given = {name: v for name in fields if (v := vars(options)[f"keep.{name}"]) is not None}
    require(given, "Say what to keep, such as --keep.last 2.")
    keep = dataclasses.replace(store.DirectoryView(root).keep() or store.Keep(None), **given)
    verdicts = (store.prune if options.yes else store.plan_pruning)(root, keep)
    fate = "deleted" if options.yes else "would go"
    rows = [
        [f"{one.step:,}", "stays" if why else fate, ", ".join(why)] for one, why in verdicts.items()
    ]
    print(*table(["checkpoint", "outcome", "kept for"], rows), sep="\n")
    going = count(sum(not why for why in verdicts.values()), "checkpoint")
    if slimmed := sum(store.SLIMMED in why for why in verdicts.values()):
        going += f", and the optimizer's state of {count(slimmed, 'other')}"
    print(f"Deleted {going}." if options.yes else f"With --yes, this deletes {going}.")


def average(options: argparse.Namespace) -> None:
    require_count("--last", options.last, least=2)
    trained = [found for found in store.resolve_all(locate(options.path)) if found.step]
    steps = ", ".join(str(found.step) for found in trained[-options.last :])
    require(
        len(trained) >= options.last,
        f"--last is {options.last}, but {locate(options.path)} has only these steps above 0: "
        f"{steps or 'none'}.",
    )
    from milepost.export import averaging

    made = averaging.average(trained[-options.last :], locate(options.directory))
    print(one_line(f"{made.location} is the mean of the steps {steps}.", 2000))


def fork(options: argparse.Namespace) -> None:
    old, new = RunDirectory(options.run_dir), RunDirectory(options.new_run_dir)
    which, here = parse_checkpoint(options.checkpoint), os.getcwd()
    with exiting_on_signals():
        experiment = followed_experiment(options, old)
        from milepost.launch import forking

        made = forking.fork(experiment, old, new, which)
    command = command_line("milepost", "run", experiment_name(new), new.argument)
    # The experiment's relative paths hold where it was trained.
    if (there := os.getcwd()) != here:
        command = f"{command_line('cd', there)} && {command}"
        os.chdir(here)
    overrides = (new.read_record() or {}).get("overrides", {})
    lacking = [f"--{key}" for key in overrides if key not in secrets.usable(overrides)]
    note = f" Secrets aren't recorded, so give it {' and '.join(lacking)} again." if lacking else ""
    said = one_line(f"{new} goes on from step {made.step} of {old}.{note}", 3000)
    print(f"{said} Start it with: {command}")
