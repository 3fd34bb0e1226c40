"""Takes back the scores and exports that were made from steps which the run has undone.

A run goes back when its user asks for an earlier step, at a roll-back after a divergence, at an
early stop that it has passed, and when it redoes steps with other parameters.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from milepost import checkpoint as store
from milepost.checkpoint import DirectoryView, Keep, checkpoint_at
from milepost.errors import LockedError
from milepost.log import Logger
from milepost.run import publishing
from milepost.run.directory import RunDirectory
from milepost.run.score_writer import withdraw_scores
from milepost.run.scores import has_scores_after
from milepost.storage import Location

logger = Logger(__name__)

_PATIENCE_SECONDS = 120.0


def set_aside_after(run: RunDirectory, writer: store.CheckpointWriter, last_step: int) -> None:
    """Ends the run at a step that it has passed. Later checkpoints are moved aside, whole."""
    writer.set_aside_after(last_step)
    withdraw_after(run, last_step)


def has_later_results(run: RunDirectory, last_step: int) -> bool:
    """Returns whether `set_aside_after` has anything to do, as after a kill in its middle."""
    folders = run.train, run.exported, run.exported / "best"
    steps = [DirectoryView(folder).newest_step() for folder in folders]
    if any(step is not None and step > last_step for step in steps):
        return True
    return any(has_scores_after(run.sidecar(job), last_step) for job in run.sidecar_names())


def withdraw_after(run: RunDirectory, last_step: int) -> None:
    """Withdraws the scores and the exported checkpoints of all steps after `last_step`.

    Call it once those steps' checkpoints are gone, and before any save. It can be repeated after a
    kill, and never waits for a sidecar. Inference programs stay, with a warning.
    """
    withdraw_scores(run, last_step)
    _retire(run.exported, lambda step: step > last_step)
    withdraw_best(run, lambda step: step > last_step, waits=False)
    if (step := publishing.exported_step(run.inference)) is not None and step > last_step:
        logger.notice(
            "%s was exported from step %d, which the run has undone. Export again to replace it.",
            *(run.inference, step),
        )


def withdraw_best(run: RunDirectory, is_withdrawn: Callable[[int], bool], *, waits: bool) -> None:
    """Removes the best exports, in both forms, whose steps `is_withdrawn` picks.

    Unless it `waits`, it gives up if a folder is locked. The trainer can afford that, since the
    sidecar that has the lock calls this next.
    """

    def withdraw() -> None:
        folder = run.exported / "best_pretrained"
        if (step := publishing.exported_step(folder)) is not None and is_withdrawn(step):
            publishing.withdraw(folder)
        _retire(run.exported / "best", is_withdrawn)

    try:
        retry_while_locked(run, withdraw) if waits else withdraw()
    except LockedError:
        if waits:
            raise


def retry_while_locked(run: RunDirectory, action: Callable[[], object]) -> None:
    """Repeats an action while it raises LockedError, for up to two minutes.

    A sidecar needs this, since at a roll-back the trainer has the best export's lock for a moment.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            action()
            return
        except LockedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(run.root.poll_seconds)


def _retire(folder: Location, is_withdrawn: Callable[[int], bool]) -> None:
    view = DirectoryView(folder)
    found = (checkpoint_at(folder, step) for step in view.steps() if is_withdrawn(step))
    if withdrawn := [checkpoint for checkpoint in found if checkpoint]:
        keep = view.keep() or Keep(last=None)
        with store.CheckpointWriter(
            folder, keep=keep, label="roll-back", collective=False
        ) as saver:
            saver.retire(withdrawn)
