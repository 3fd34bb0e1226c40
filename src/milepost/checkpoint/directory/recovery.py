"""The start of a resume: finds the newest checkpoint that restores whole on every rank.

A damaged one is first repaired from its twins, and then replaced by a mirror's copy. Only if
neither helps is an older step tried. The restoring itself is the caller's, through `load/`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at
from milepost.checkpoint.directory.removal import ABANDONED_PREFIX, set_aside
from milepost.checkpoint.directory.repair import repair
from milepost.checkpoint.format import chunks, names
from milepost.checkpoint.layouts.native import find_manifest
from milepost.errors import DamagedError, MilepostError, UsageError, first_few
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.storage import Location
from milepost.storage.heartbeat import timing

logger = Logger(__name__)

_COMPARED_STEPS = 3
"""How many of its newest steps each rank tells the others."""


class Spares(Protocol):
    """A mirror's checkpoints, for where the directory's own is missing or damaged."""

    def spare_steps(self) -> list[int]:
        """Returns the steps that may be fetched."""

    def fetch(self, step: int) -> bool:
        """Copies that step into the directory. Returns False if it has no intact one."""


class NodeDisks(Protocol):
    """Gives rank 0's checkpoints to ranks that have another disk."""

    is_apart: bool
    """Whether the ranks have no disk in common."""
    reading_root: Location
    """The directory from which this rank reads a checkpoint after `distribute`."""

    def distribute(self, ranks: Ranks, step: int) -> None:
        """Makes that step readable on every rank. All ranks call it together."""


def patience() -> float:
    """For how many seconds a network file system may show one node's files late on another."""
    return timing()[1] / 4


def restore_newest(
    root: Location,
    ranks: Ranks,
    restore: Callable[[Checkpoint], None],
    on_set_aside: Callable[[int], None],
    spares: Spares | None,
    nodes: NodeDisks,
    only: int | None = None,
) -> Checkpoint | None:
    """Calls `restore` on checkpoints, newest first, and returns the first that isn't damaged.

    All ranks call it together, and only rank 0 has `spares`. Damaged checkpoints are set aside once
    another has loaded, and `on_set_aside` gets their steps. It returns None only where there is no
    checkpoint at all, and raises DamagedError where none can be resumed.

    With `only`, no other step is tried, and a slim one will do if `restore` needs no optimizer. If
    that step doesn't exist, it raises UsageError.
    """
    listing, spare = ranks.on_rank_zero(
        lambda: (root.names(), spares.spare_steps() if spares else [])
    )
    own = ranks.together(lambda: [] if ranks.is_rank_zero or nodes.is_apart else root.names())
    elsewhere = set[int]().union(*ranks.exchange(names.steps_in(own)[-_COMPARED_STEPS:]))
    damage: dict[int, str] = {}
    moved: dict[int, Location] = {}
    slim: set[int] = set()

    def attempt(step: int) -> Checkpoint | None:
        nodes.distribute(ranks, step)
        if not (checkpoint := _seen_by_all(nodes.reading_root, ranks, step)):
            return None
        if not checkpoint.is_resumable and (only is None or (step in spare and step not in slim)):
            slim.add(step)
            return None
        for is_last_try in (False, True):
            problem = ranks.together(lambda: _try(restore, checkpoint))
            problems = ranks.exchange(problem.replace(str(nodes.reading_root), str(root)))
            if not any(problems):
                return checkpoint
            rank, text = next((rank, text) for rank, text in enumerate(problems) if text)
            if not rank or ranks.on_rank_zero(lambda: _has_damaged_files(checkpoint)):
                damage[step] = text
                return None
            if not is_last_try:
                nodes.distribute(ranks, step)
        raise _disagreement(root, step, f"it is intact on rank 0, but on rank {rank}, {text}")

    def put_aside(step: int) -> None:
        if (folder := root / names.folder_name(step)).exists():
            target = moved[step] = set_aside(folder)
            on_set_aside(step)
            logger.trouble("%s It is set aside as %s.", damage[step], target.name)

    def replace(step: int) -> bool:
        if step in damage:
            put_aside(step)
        is_fetched = bool(spares and spares.fetch(step))
        if is_fetched and step in moved and (found := find_manifest(moved[step])):
            # Older checkpoints may share its damage, and now there is a twin.
            repair(Checkpoint.of(moved[step], found))
        return is_fetched

    def is_repaired(step: int) -> bool:
        checkpoint = checkpoint_at(root, step)
        return checkpoint is not None and repair(checkpoint)

    steps = sorted({*names.steps_in(listing), *spare, *elsewhere}, reverse=True)
    for step in steps if only is None else [int(only)]:
        checkpoint = attempt(step)
        if step in damage and ranks.on_rank_zero(partial(is_repaired, step)):
            del damage[step]
            checkpoint = attempt(step)
        if not checkpoint and step in spare and ranks.on_rank_zero(partial(replace, step)):
            damage.pop(step, None)
            checkpoint = attempt(step)
        if not checkpoint and only in slim:  # The mirror's whole copy couldn't be had.
            checkpoint = attempt(step)
        if checkpoint:
            # Damaged ones are otherwise set aside only once another has loaded, so that a run with
            # none intact stays as it was found.
            ranks.on_rank_zero(lambda: list(map(put_aside, damage)))
            if damage and ranks.is_rank_zero:
                logger.trouble("Resuming from the older step %d.", step)
            return checkpoint
    if only is not None:
        if damage:
            raise DamagedError(damage[only])
        held = first_few([str(step) for step in steps], 10) or "none"
        raise UsageError(f"{root} has no checkpoint of step {only}. It has: {held}.")
    aside = [name for name in listing if name.startswith(f"{names.DAMAGED_PREFIX}ckpt-")]
    lines = [*damage.values(), *(f"{root / name} was set aside as damaged." for name in aside)]
    advice = "Put back a copy of one, or start afresh in another directory."
    if slim:
        held = first_few([str(step) for step in sorted(slim, reverse=True)], 10)
        lines.append(f"These steps are kept without the optimizers' state, for scoring: {held}.")
        advice = "Put back a copy of a whole one, or warm-start from these in another directory."
        if later := [name for name in listing if name.startswith(ABANDONED_PREFIX)]:
            advice += f" To resume from {max(later)}, rename it to its ckpt-… part."
    if lines:
        verdict = f"No checkpoint in {root} {'can be resumed' if slim else 'is intact'}."
        raise DamagedError("\n".join([verdict, *lines, advice]))
    return None


def _seen_by_all(root: Location, ranks: Ranks, step: int) -> Checkpoint | None:
    """Looks until all ranks see the same, since falling back a step would silently lose work."""
    deadline = time.monotonic() + patience()

    def look() -> tuple[Checkpoint | None, str]:
        checkpoint = checkpoint_at(root, step)
        return checkpoint, _view_of(checkpoint) if ranks.size > 1 else ""

    while True:
        (checkpoint, view), agree = ranks.comparing(look, lambda seen: seen[1])
        if agree:
            return checkpoint
        if ranks.largest([time.monotonic() - deadline])[0] > 0:
            views = ranks.exchange(view)
            firsts = [f"rank {views.index(text)} sees {text}" for text in dict.fromkeys(views)]
            raise _disagreement(root, step, first_few(firsts))
        time.sleep(root.poll_seconds)


def _view_of(checkpoint: Checkpoint | None) -> str:
    if not checkpoint or not checkpoint.save_id:
        return "a damaged manifest" if checkpoint else "none"
    folder, files = checkpoint.location, checkpoint.manifest.files.values()
    found = {f.name for f in files if f.is_attached and chunks.locate_file(folder, f).exists()}
    missing = sorted({file.name for file in files}.difference(folder.names(), found))
    view = f"{'save' if checkpoint.is_resumable else 'slim save'} {checkpoint.save_id}"
    return view + (f" without {first_few(missing)}" if missing else "")


def _has_damaged_files(checkpoint: Checkpoint) -> bool:
    if not checkpoint.save_id:
        return True
    return bool(chunks.Files(checkpoint.location, checkpoint.manifest.files).problems())


def _disagreement(root: Location, step: int, how: str) -> MilepostError:
    return MilepostError(
        f"The ranks see different checkpoints at {root / names.folder_name(step)}: "
        f"{how.rstrip('.')}. Check that every node has the same file system mounted there, and "
        "start again."
    )


def _try(restore: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> str:
    """Restores a checkpoint, and returns a description of its damage, or "" for none."""
    try:
        restore(checkpoint)
    except DamagedError as error:
        return str(error)
    return ""
