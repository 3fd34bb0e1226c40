"""`milepost verify` and `milepost diff`. Neither imports the user's code."""

import argparse

from milepost.checkpoint import MANIFEST, Checkpoint, checkpoints, inspect
from milepost.cli.terminal import printable
from milepost.errors import MilepostError, VanishedError, require
from milepost.run.directory import RunDirectory
from milepost.storage import locate


def verify(options: argparse.Namespace) -> int:
    intact = failed = 0
    for checkpoint in _find(options.path, with_exports=True):
        try:
            checkpoint.verify()
        except VanishedError:  # The run is going on.
            continue
        except MilepostError as error:
            failed += 1
            print(printable(str(error)))
        else:
            intact += 1
            print(f"{checkpoint.location} is intact.")
    print(f"{intact} intact, {failed} damaged.")
    return 1 if failed else 0


def diff(options: argparse.Namespace) -> int:
    first, second = (_find(path)[-1] for path in (options.first, options.second))
    from milepost.checkpoint import compare

    differences = compare(first, second)
    for difference in differences:
        print(printable(str(difference)))
    verdict = f"differ in {len(differences):,} of their values" if differences else "are equal"
    print(f"{first.location} and {second.location} {verdict}.")
    return 1 if differences else 0


def _find(path: str, *, with_exports: bool = False) -> list[Checkpoint]:
    """The checkpoints that a path means, oldest first."""
    location = locate(path)
    if location.name == MANIFEST:
        location = location.parent
    if inspect(location):
        return [Checkpoint(location)]
    run = RunDirectory(location)
    folders = [location, run.train, *([run.exported, run.exported / "best"] * with_exports)]
    found = [checkpoint for folder in folders for checkpoint in checkpoints(folder)]
    require(
        found, f"{location} {'holds no checkpoint' if location.exists() else 'does not exist'}."
    )
    return found
