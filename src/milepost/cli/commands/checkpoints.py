"""The commands that work on checkpoints alone, and never import the user's code.

They are `verify`, `diff`, `convert`, `inspect`, `prune` and `average`.
"""

import argparse
import dataclasses
from collections import defaultdict

from milepost import checkpoint as store
from milepost.cli.terminal import printable
from milepost.cli.views.formatting import count, one_line, size, table
from milepost.errors import MilepostError, VanishedError, require, require_count
from milepost.run.directory import find_checkpoints
from milepost.run.reading.losses import first_other_loss
from milepost.runtime import memory
from milepost.storage import locate

_EXAMPLES = 3
"""How many of each part's differences are shown for two runs."""


def verify(options: argparse.Namespace) -> int:
    """Checks every byte of the checkpoints at a path. Returns 1 if any is damaged."""
    intact = failed = 0
    for checkpoint in find_checkpoints(options.path, with_exports=True):
        try:
            checkpoint.verify()
        except VanishedError:  # A running trainer has deleted it since the listing.
            continue
        except MilepostError as error:
            failed += 1
            print(printable(str(error)))
        else:
            intact += 1
            print(f"{checkpoint.place} is intact.")
    print(f"{intact} intact, {failed} damaged.")
    return 1 if failed else 0


def diff(options: argparse.Namespace) -> int:
    """Prints how two checkpoints differ, or where two runs begin to. Returns 1 if they do."""
    paths = options.first, options.second
    runs = [find_checkpoints(path) for path in paths]
    first, second = (run[-1] for run in runs)
    differences = _compare(first, second)
    are_runs = not any(
        run[-1].location.path in (place.path, place.parent.path) or store.is_attached_item(place)
        for run, place in zip(runs, map(locate, paths), strict=True)
    )
    if differences and are_runs and _print_parting(*runs):
        return 1
    for difference in differences:
        print(printable(str(difference)))
    _print_verdict(first, second, differences)
    return 1 if differences else 0


def _compare(first: store.Checkpoint, second: store.Checkpoint) -> list["store.Difference"]:
    """Importing torch takes longer than reading most checkpoints."""
    if store.are_twins(first, second):
        return []
    with memory.importing():
        compare = store.compare
    return compare(first, second)


def _print_parting(ones: list[store.Checkpoint], others: list[store.Checkpoint]) -> bool:
    """Says where two runs begin to differ. Returns False if they have no saved step in common."""
    if logged := first_other_loss(*(run[0].location.parent for run in (ones, others))):
        print(one_line("The logs first differ at step {:,}: {} is {} against {}.".format(*logged)))
    by_step, equal = {other.step: other for other in others}, None
    for one in ones:
        if not (other := by_step.get(one.step)):
            continue
        dropped = {*one.manifest.dropped, *other.manifest.dropped}
        try:
            differences = [d for d in _compare(one, other) if d.part not in dropped]
        except VanishedError:  # A running trainer has deleted it since the listing.
            continue
        if differences:
            since = "the first that both have" if equal is None else f"and are equal at {equal:,}"
            print(f"The checkpoints first differ at step {one.step:,}, {since}.")
            for found in _by_part(differences).values():
                print(*(printable(str(each)) for each in found[:_EXAMPLES]), sep="\n")
            _print_verdict(one, other, differences)
            return True
        equal = one.step
    if equal is not None:
        print(
            f"The checkpoints are equal through step {equal:,}, the last that both have. The first "
            f"run ends at step {ones[-1].step:,}, and the second at step {others[-1].step:,}."
        )
    return equal is not None


def _by_part(differences: list["store.Difference"]) -> dict[str, list["store.Difference"]]:
    parts = defaultdict(list)
    for difference in differences:
        parts[difference.part].append(difference)
    return parts


def _print_verdict(
    first: store.Checkpoint, second: store.Checkpoint, differences: list["store.Difference"]
) -> None:
    verdict, parts = "are equal", _by_part(differences)
    if differences:
        names = dict.fromkeys([*first.parts, *second.parts, *parts])
        rows = [[n, count(len(parts[n]), "value") if parts[n] else "none"] for n in names]
        print("", *table(["part", "differences"], rows), "", sep="\n")
        verdict = f"differ in {len(differences):,} of their values"
    print(f"{first.place} and {second.place} {verdict}.")


def convert(options: argparse.Namespace) -> None:
    """Converts another tool's checkpoint into ours, and says what couldn't be carried over."""
    source, directory = locate(options.source), locate(options.directory)
    with memory.importing():
        convert = store.convert
    made = convert(source, directory, options.step, has_same_order=options.same_order)
    origin = made.origin or {}
    for label, key in (("Left out", "left_out"), ("Kept as plain data", "made_plain")):
        for path, name in origin[key].items():
            print(printable(f"{label}: {path} ({name})"))
    parts = ", ".join(part for part in made.parts if part != "converted_from")
    print(printable(f"{origin['path']} is now {made.location}, with the parts {parts}."))
    if "optimizer" not in made.parts:
        print("It has no part named optimizer, so an mp.Trainer can use it only as init_from.")
    elif made.location.parent.name != "train":
        print("A Checkpointer resumes from there. An mp.Trainer looks only in RUN/train.")


def inspect(options: argparse.Namespace) -> None:
    """Prints a checkpoint's step and scores, and a table of each part's tensors and values."""
    checkpoint = store.resolve(locate(options.path), prefer_weights=False)
    step = f"step {checkpoint.step:,}, " if checkpoint.has_step else ""
    print(one_line(f"{checkpoint.place}: {step}{size(checkpoint.nbytes)}", 1000))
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
    """Lists which checkpoints stricter rules would keep, and with `--yes` deletes the rest."""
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
    """Writes the mean of the newest checkpoints' weights, never step 0's, as a new checkpoint."""
    require_count("--last", options.last, least=2)
    trained = [found for found in store.resolve_all(locate(options.path)) if found.step]
    steps = ", ".join(str(found.step) for found in trained[-options.last :])
    require(
        len(trained) >= options.last,
        f"--last is {options.last}, but {locate(options.path)} has only these steps above 0: "
        f"{steps or 'none'}.",
    )
    with memory.importing():
        from milepost.export import averaging

    made = averaging.average(trained[-options.last :], locate(options.directory))
    print(one_line(f"{made.location} is the mean of the steps {steps}.", 2000))
