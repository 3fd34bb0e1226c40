"""Notices that checkpoints are gone, from the newest step that the writer's status has had.

Step 0 isn't progress: starting afresh gives it again.
"""

from milepost.checkpoint.checkpoint import checkpoint_at
from milepost.checkpoint.directory.writer_status import read_status
from milepost.checkpoint.format import names
from milepost.errors import DamagedError
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)


def step_reached(root: Location) -> int | None:
    """The newest step that was saved and not retired. None where the directory can't tell."""
    status = read_status(root)
    reached = status.get("reached")
    # The first release has only `saved`, which may have been retired since.
    if "reached" not in status and not names.steps_in(root.names()):
        reached = status.get("saved")
    return reached if isinstance(reached, int) else None


def check_resume(root: Location, resumed: int | None) -> None:
    """Refuses a fresh start where there has been progress, and names a resume that goes back."""
    reached = step_reached(root)
    if resumed is None and reached:
        raise DamagedError(
            f"{root} has had a checkpoint of step {reached}, and now has none. Put back a copy of "
            f"one. To start over on purpose, delete {root / names.STORE}, or use another directory."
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
