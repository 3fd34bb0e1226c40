"""`milepost verify` and `milepost diff`. Neither imports the user's code."""

import argparse

from milepost.cli.terminal import printable
from milepost.errors import MilepostError, VanishedError
from milepost.run.directory import find_checkpoints


def verify(options: argparse.Namespace) -> int:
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
            print(f"{checkpoint.location} is intact.")
    print(f"{intact} intact, {failed} damaged.")
    return 1 if failed else 0


def diff(options: argparse.Namespace) -> int:
    first, second = (find_checkpoints(path)[-1] for path in (options.first, options.second))
    from milepost.checkpoint import compare

    differences = compare(first, second)
    for difference in differences:
        print(printable(str(difference)))
    verdict = f"differ in {len(differences):,} of their values" if differences else "are equal"
    print(f"{first.location} and {second.location} {verdict}.")
    return 1 if differences else 0
