"""Notices that checkpoints have been deleted from outside, so that a run doesn't silently restart.

The writer's status records the newest step that was reached, and this compares the directory with
it. Step 0 isn't progress, since starting afresh gives it again.
"""

from milepost.checkpoint.checkpoint import checkpoint_at
from milepost.checkpoint.directory.writer_status import read_status
from milepost.checkpoint.format import names
from milepost.errors import DamagedError
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)


def step_reached(root: Location) -> int | None:
    """Returns the newest step that was saved and not retired, or None where that is unknown."""
    status = read_status(root)
    reached = status.get("reached")
    # The first release has only `saved`, which may have been retired since.
    if "reached" not in status and not names.steps_in(root.names()):
        reached = status.get("saved")
    return reached if isinstance(reached, int) else None


def check_resume(root: Location, resumed: int | None) -> None:
    """Checks the step that a resume has found, or None, against the step that was reached.

    A fresh start after progress raises DamagedError. A resume from an older step logs a warning.
    """
    reached = step_reached(root)
    if resumed is None and reached:
        raise DamagedError(
            f"{root} has had a checkpoint of step {reached}, and now has none. Put back a copy of "
            f"one. To start over on purpose, delete {names.store_of(root)}, or use another "
            "directory."
        )
    if resumed is not None and reached and resumed < reached and is_gone(root, reached):
        logger.trouble(
            "%s is gone, so this resumes from the older step %d.",
            *(root / names.folder_name(reached), resumed),
        )


def is_gone(root: Location, step: int) -> bool:
    """Whether that step is missing, with no later one in its place, and wasn't set aside."""
    listing = root.names()
    is_aside = any(f"-{names.folder_name(step)}-" in name for name in listing)
    later = (other for other in names.steps_in(listing) if other >= step)
    return step > 0 and not is_aside and not any(checkpoint_at(root, other) for other in later)
