"""The orders that `milepost check` gives to the command that it starts, in a variable.

Under such orders every way in writes to a folder of the check's, with no mirror and no trackers,
and `lifecycle.probe` watches its steps. Reading them imports no torch.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from milepost.errors import require

VARIABLE = "MILEPOST_CHECK"


class Orders(NamedTuple):
    """What one start of the command is to do. Steps are counted from the run's first."""

    folder: str | None = None
    """Takes the checkpoints and the hashes. None forbids any training."""
    done: int = 0
    """The steps that earlier starts have taken."""
    until: int = 0
    saves: bool = False
    """Whether step `until` is saved before the process is killed."""
    longest_epoch: int = 0
    """It continues past the end of the second epoch, if the first has no more batches than this."""


def orders() -> Orders | None:
    """Returns the orders of the check that has started this process, if one has."""
    return Orders(*json.loads(text)) if (text := os.environ.get(VARIABLE)) else None


def stand_in_for(directory: object) -> Path | None:
    """Under a check, returns the folder that takes the place of a training's directory.

    Directories go by the order in which they are opened, since a name may have the time in it.
    Raises UsageError where the check forbids training.
    """
    if not (given := orders()):
        return None
    require(
        given.folder,
        "This is a training script, and not an experiment. Check it as a command: "
        "milepost check -- python SCRIPT",
    )
    if Path(str(directory)).is_relative_to(str(given.folder)):
        return Path(str(directory))
    return Path(str(given.folder), f"directory-{_opened.setdefault(str(directory), len(_opened))}")


_opened: dict[str, int] = {}
