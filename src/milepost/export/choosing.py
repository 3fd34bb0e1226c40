"""Finds the checkpoint to export, and keeps it from retention while it is read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from milepost.checkpoint import (
    Checkpoint,
    Keep,
    Lease,
    best_step,
    checkpoint_at,
    checkpoints,
    newest_first,
)
from milepost.errors import MilepostError, UsageError, require
from milepost.run.directory import RunDirectory
from milepost.storage import Location, Place
from milepost.storage.retry import is_read_only

WhichCheckpoint = int | Place | Checkpoint
"""The word newest or best, a step of the run, or any checkpoint's path."""


@contextmanager
def holding(run: RunDirectory, keep: Keep, choice: WhichCheckpoint) -> Iterator[Checkpoint | None]:
    """None where the newest is asked for and there is none. Another run's files are only read."""
    passed_over = None
    while (found := _find(run, keep, choice)) and _is_own(run, found):
        lease = Lease(found)
        try:
            held = lease.acquire()
        except OSError as error:
            if not is_read_only(error):
                raise
            break
        if held:
            try:
                yield found
            finally:
                lease.release()
            return
        if found == passed_over:
            raise MilepostError(f"{found.location} has been deleted. Choose another checkpoint.")
        # It was deleted before the lease, so by now another is the newest or best.
        passed_over = found
    yield found


def _folders(run: RunDirectory) -> list[Location]:
    return [run.train, run.exported / "best", run.exported]


def _is_own(run: RunDirectory, checkpoint: Checkpoint) -> bool:
    return checkpoint.location.parent.path in [folder.path for folder in _folders(run)]


def _find(run: RunDirectory, keep: Keep, choice: WhichCheckpoint) -> Checkpoint | None:
    if isinstance(choice, Checkpoint):
        return choice
    if isinstance(choice, int):
        return _at_step(run, choice)
    if choice == "newest":
        return next((found for folder in _folders(run) for found in newest_first(folder)), None)
    return _best(run, keep) if choice == "best" else Checkpoint(choice)


def _all(run: RunDirectory) -> list[Checkpoint]:
    return [found for folder in _folders(run) for found in checkpoints(folder)]


def _at_step(run: RunDirectory, step: int) -> Checkpoint:
    for folder in _folders(run):
        if found := checkpoint_at(folder, step):
            return found
    steps = ", ".join(map(str, sorted({found.step for found in _all(run)})[-20:]))
    raise UsageError(f"{run} has no checkpoint of step {step}. It has: {steps or 'none'}.")


def _best(run: RunDirectory, keep: Keep) -> Checkpoint:
    require(
        keep.metric,
        "Nothing says which checkpoint is best. Set keep.metric, such as eval_dev/loss, and "
        "keep.mode if higher is better.",
    )
    scored: dict[int, tuple[Checkpoint, float]] = {}
    known: set[str] = set()
    for found in _all(run):
        scores = found.scores
        known.update(scores)
        if keep.metric in scores:
            scored.setdefault(found.step, (found, scores[keep.metric]))
    best = best_step({step: score for step, (_, score) in scored.items()}, keep.mode)
    if best is None:
        advice = f"They have: {', '.join(sorted(known))}."
        raise MilepostError(
            f"No checkpoint in {run} has a score for {keep.metric}. "
            + (advice if known else f"Score them with `milepost eval {run} --all --once`.")
        )
    return scored[best][0]
