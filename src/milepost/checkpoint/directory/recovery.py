"""Finds the newest checkpoint that restores whole on every rank."""

import logging
from collections.abc import Callable

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at
from milepost.checkpoint.directory.removal import set_aside
from milepost.checkpoint.format import names
from milepost.distributed import Ranks
from milepost.errors import DamagedError
from milepost.storage import Location

logger = logging.getLogger(__name__)


def restore_newest(
    root: Location,
    ranks: Ranks,
    restore: Callable[[Checkpoint], None],
    on_set_aside: Callable[[int], None],
) -> Checkpoint | None:
    """None only where there has never been a checkpoint."""
    listing = ranks.on_first(root.names)
    damage: dict[int, str] = {}
    for step in reversed(names.steps_in(listing)):
        checkpoint = ranks.together(lambda: checkpoint_at(root, step))  # noqa: B023
        if not all(ranks.exchange(checkpoint is not None)) or checkpoint is None:
            continue
        problem = ranks.together(lambda: _try(restore, checkpoint))  # noqa: B023
        if problems := [text for text in ranks.exchange(problem) if text]:
            damage[step] = problems[0]
            continue

        def put_damaged_aside() -> None:
            for damaged_step, text in damage.items():
                target = set_aside(root / names.folder_name(damaged_step))
                on_set_aside(damaged_step)
                logger.warning("%s It is set aside as %s.", text, target.name)

        # Damaged ones are set aside only once another has loaded. If all were, the next start would
        # find none and begin afresh.
        ranks.on_first(put_damaged_aside)
        if damage and ranks.is_first:
            logger.warning("Resuming from the older step %d.", step)
        return checkpoint
    aside = [name for name in listing if name.startswith(f"{names.DAMAGED_PREFIX}ckpt-")]
    if damage or aside:
        lines = [*damage.values(), *(f"{root / name} was set aside as damaged." for name in aside)]
        raise DamagedError(
            "\n".join([f"No checkpoint in {root} is intact.", *lines])
            + "\nPut back a copy of one, or start afresh in another directory."
        )
    return None


def _try(restore: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> str | None:
    try:
        restore(checkpoint)
    except DamagedError as error:
        return str(error)
    return None
