"""Finds the checkpoint that `--checkpoint` names, and leases it. This imports no torch.

Export, `fork` and the sidecars share this. It looks among the run's checkpoints and its exported
ones.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from milepost.checkpoint import (
    Checkpoint,
    Keep,
    Lease,
    ScoreName,
    best_step,
    checkpoint_at,
    checkpoints,
    newest_first,
    resolve,
)
from milepost.errors import MilepostError, UsageError, command_line, require
from milepost.run.directory import RunDirectory
from milepost.run.score_journal import quote_metric
from milepost.run.scores import ScoreHistory
from milepost.storage import Location, Place, locate

WhichCheckpoint = int | Place | Checkpoint
"""The word newest or best, a step of the run, or any path that `resolve` takes."""


@contextmanager
def leased_checkpoint(
    run: RunDirectory, keep: Keep, choice: WhichCheckpoint
) -> Iterator[Checkpoint | None]:
    """Yields the chosen checkpoint, which retention can't delete until the block ends.

    `keep` says which is the best. It yields None if the newest is asked for and there is none, and
    raises MilepostError if any other choice can't be found. A checkpoint from outside the run gets
    no lease, so that its folder is only read.
    """
    passed_over = None
    while (found := _find(run, keep, choice)) and is_own(run, found):
        lease = Lease(found)
        if lease.acquire():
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


def is_own(run: RunDirectory, checkpoint: Checkpoint) -> bool:
    """Returns whether a checkpoint is one of the run's, or one of its exported ones."""
    return checkpoint.location.parent.path in [folder.path for folder in _folders(run)]


def _find(run: RunDirectory, keep: Keep, choice: WhichCheckpoint) -> Checkpoint | None:
    if isinstance(choice, Checkpoint):
        return choice
    if isinstance(choice, int):
        return _at_step(run, choice)
    if choice == "newest":
        return next((found for folder in _folders(run) for found in newest_first(folder)), None)
    return _best(run, keep) if choice == "best" else resolve(locate(choice))


def _all(run: RunDirectory) -> list[Checkpoint]:
    return [found for folder in _folders(run) for found in checkpoints(folder)]


def _at_step(run: RunDirectory, step: int) -> Checkpoint:
    for folder in _folders(run):
        if found := checkpoint_at(folder, step):
            return found
    steps = ", ".join(map(str, sorted({found.step for found in _all(run)})[-20:]))
    raise UsageError(f"{run} has no checkpoint of step {step}. It has: {steps or 'none'}.")


def scores_by_step(
    run: RunDirectory, metric: str, candidates: Iterable[Checkpoint]
) -> dict[int, tuple[Checkpoint, float]]:
    """Returns, by step, each candidate that has a value for `metric`, with that value.

    Of several copies of a step it takes the first that is intact. The value is the checkpoint's
    own, by which retention ranks it. The job's journal stands in where that is lost.
    """
    job, name = ScoreName.parse(metric)
    published = functools.cache(lambda: ScoreHistory(run.sidecar(job)).of(name) if job else {})
    scored: dict[int, tuple[Checkpoint, float]] = {}
    for found in candidates:
        if found.step in scored and scored[found.step][0].save_id:
            continue
        score = found.scores.get(metric)
        if (score := published().get(found.step) if score is None else score) is not None:
            scored[found.step] = found, score
    return scored


def best_of(scored: dict[int, tuple[Checkpoint, float]], keep: Keep) -> Checkpoint | None:
    """Returns the best checkpoint among the results of `scores_by_step`, if there is one."""
    best = best_step({step: score for step, (_, score) in scored.items()}, keep.mode)
    return None if best is None else scored[best][0]


def _best(run: RunDirectory, keep: Keep) -> Checkpoint:
    require(
        keep.metric,
        "Nothing says which checkpoint is best. Set keep.metric, such as eval_dev/loss, and "
        "keep.mode if higher is better.",
    )
    best = best_of(scores_by_step(run, keep.metric or "", _all(run)), keep)
    if best is None:
        known = {quote_metric(name) for found in _all(run) for name in found.scores}
        advice = f"They have: {', '.join(sorted(known))}."
        command = command_line("milepost", "eval", run, "--all", "--once")
        raise MilepostError(
            f"No checkpoint in {run} has a score for {keep.metric}. "
            + (advice if known else f"Score them with `{command}`.")
        )
    return best
