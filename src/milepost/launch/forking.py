"""Makes a new run that continues from one of another run's checkpoints, for `milepost fork`."""

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from milepost import checkpoint as store
from milepost.checkpoint import Checkpoint
from milepost.errors import LockedError, MilepostError, UsageError, require
from milepost.experiment.config import (
    epoch_length,
    params,
    provenance,
    run_record,
)
from milepost.experiment.experiment import Experiment
from milepost.export.checkpoint_choice import WhichCheckpoint, leased_checkpoint
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import FILE_NAME
from milepost.run.mirrored_run import copy_log
from milepost.run.records import read_rollbacks
from milepost.run.score_journal import Journal
from milepost.run.score_writer import ScoreWriter
from milepost.scrubbing import without_secrets
from milepost.storage import Location, locate

_LOCK = ".fork.lock"


def fork(
    experiment: Experiment,
    old: RunDirectory,
    new: RunDirectory,
    which: WhichCheckpoint,
    skipped: range = range(0),
) -> Checkpoint:
    """Fills the empty directory `new` from a checkpoint of `old`, and returns its copy there.

    `experiment` has the new run's parameters, which may differ from the old one's. The new run also
    gets the log and the scores up to that step. The old run is only read. If this fails or is
    killed, `new` doesn't pass for a run, and the same call starts afresh.

    The new run leaves out the data of the old one's `skipped` steps. It raises `UsageError` if
    `new` is in use or the checkpoint can't be resumed from, and `LockedError` if another fork is
    writing there.
    """
    from milepost.experiment.builders import PROGRESS  # A plain directory's fork needs no torch.

    record = old.read_record()
    require(record, f"{old} isn't a run directory.")
    assert record
    _require_unused(new)
    mirrors = params.recorded(experiment)["mirror"], record["params"].get("mirror")
    if (
        all(mirrors)
        and len({locate(run_record.from_recorded_cwd(m, record)).path for m in mirrors}) == 1
    ):
        # The mirror stays the old run's.
        experiment = provenance.with_overrides(experiment, {"mirror": None})
    experiment = epoch_length.with_measured_epoch(experiment, old)
    with _leased_source(old, experiment.retention, which) as source:
        step, progress = source.step, source.load(*{PROGRESS} & {*source.parts}).get(PROGRESS, {})
        if step:
            epoch_length.require_same_epoch(old, epoch_length.recorded_epoch(record), experiment)
        require(experiment.steps >= step, f"A fork at step {step} needs at least that many steps.")
        rollbacks = [*progress.get("rollbacks", ()), *_skipping(old, step, progress, skipped)]
        with _marked_unfinished(new):
            copied = _copy(source, old, new, experiment.retention)
            if without_secrets(then := progress.get("params")) != then:
                store.amend_values(copied.location, lambda parts: _scrub(parts[PROGRESS]))
            _copy_rollbacks(new, rollbacks)
            everything = [*params.flatten(experiment), *record["params"]]
            planned = run_record.plan_record(
                new,
                experiment,
                threads=record["threads"],
                allow_change=everything,
                forked_from=record,
            )
            new.write_record(planned)
    return Checkpoint(copied.location)


def fork_plain(old: RunDirectory, new: RunDirectory, which: WhichCheckpoint) -> Checkpoint:
    """As `fork`, for a plain directory, whose script holds all the parameters."""
    _require_unused(new)
    keep = store.DirectoryView(old.train).keep() or store.Keep()
    with _leased_source(old, keep, which) as source, _marked_unfinished(new):
        return _copy(source, old, new, keep)


def _require_unused(new: RunDirectory) -> None:
    is_empty = all(place.name.startswith(_LOCK) for place in _contents(new))
    require(
        is_empty or new.unfinished_fork.exists(), f"{new} isn't empty. Fork into a new directory."
    )


def _contents(new: RunDirectory) -> list[Location]:
    """What a directory holds. A plain one's hidden folder counts only by what is in it."""
    places = [new.root / name for name in new.root.names()]
    if new.is_plain:
        hidden = [new.own / name for name in new.own.names()]
        return [place for place in places if place.name != new.own.name] + hidden
    return places


@contextmanager
def _leased_source(
    old: RunDirectory, keep: store.Keep, which: WhichCheckpoint
) -> Iterator[Checkpoint]:
    """Yields the chosen checkpoint, if it is one of the run's own that can be resumed from."""
    start = "Checkpoint.restore" if old.is_plain else "init_from"
    with leased_checkpoint(old, keep, which) as source:
        require(
            source and source.location.parent.path == old.train.path,
            f"A fork needs a checkpoint in {old.train}, which has the optimizer's and the data's "
            f"state. To start from weights alone, use {start}.",
        )
        assert source
        if not source.is_resumable:
            steps = [str(one.step) for one in store.checkpoints(old.train) if one.is_resumable]
            raise UsageError(
                f"{source.location} is kept without its optimizer's state, so a fork can't resume "
                "from it. Give --checkpoint one of the steps that have theirs "
                f"({', '.join(steps[-20:])}), or start from its weights with {start}."
            )
        yield source


def _skipping(
    old: RunDirectory, step: int, progress: dict[str, Any], skipped: range
) -> list[dict[str, Any]]:
    """Returns what leaves out these steps' data: a roll-back from the fork's step to itself."""
    if not skipped:
        return []
    require(
        skipped.start > step,
        f"The data of step {skipped.start} is in the checkpoint of step {step} already. Fork from "
        "an earlier one, with --checkpoint.",
    )
    passed = {draw for entry in read_rollbacks(old.rollbacks) or () for draw in entry["skipped"]}
    first = progress.get("draws", step) + 1
    draws = (draw for draw in itertools.count(first) if draw not in passed)
    chosen = list(itertools.islice(draws, skipped.start - step - 1, skipped.stop - step - 1))
    later = [draw for draw in passed if draw >= first]
    return [{"step": step, "to_step": step, "skipped": sorted([*later, *chosen])}]


@contextmanager
def _marked_unfinished(new: RunDirectory) -> Iterator[None]:
    """Marks the run as unfinished during the block, and takes back what a failed one wrote."""
    new.root.make_folder()
    lock = (new.root / _LOCK).lock()
    if not lock.acquire():
        raise LockedError(f"Another fork is writing to {new}.")
    try:
        _require_unused(new)
        new.own.make_folder()
        new.unfinished_fork.touch()
        new.own.sync()
        _clear(new)
        try:
            yield
        except BaseException:
            with suppress(OSError, MilepostError):  # The mark then stays, for the next try.
                _clear(new)
                new.unfinished_fork.remove()
            raise
        new.unfinished_fork.remove()
        new.own.sync()
    finally:
        lock.release()


def _clear(new: RunDirectory) -> None:
    """Removes what a fork writes, and nothing that the user has put beside it."""
    places = [new.record_file, new.train]
    if new.is_plain:
        names = [name for name in new.root.names() if store.step_of(name) is not None]
        manifests = (one.manifest for one in store.checkpoints(new.root) if names)
        names += [item for one in manifests if one.is_hosted for item in one.items]
        places = [new.root / name for name in (*names, FILE_NAME)] + [new.own / FILE_NAME]
    for place in (*places, *map(new.sidecar, new.sidecar_names())):
        place.remove_tree()
    new.root.clear_partial_writes()


def _scrub(progress: list[Any]) -> None:
    """Removes the secrets that an older checkpoint may hold among its parameters."""
    for tree in progress:
        tree["dict"]["params"] = without_secrets(tree["dict"]["params"])


def _copy(source: Checkpoint, old: RunDirectory, new: RunDirectory, keep: store.Keep) -> Checkpoint:
    """Copies a checkpoint, with the log and the scores up to its step, and returns the copy."""
    step = source.step
    new.train.make_folder()
    store.copy_checkpoints([source], new.train, keep, outcome="stopped")
    copy_log(old, new, step, is_hosted=True)
    for job in old.sidecar_names():
        journal = Journal(old.sidecar(job))
        journal.read()
        with closing(ScoreWriter(new.sidecar(job))) as results:
            for scored in sorted(at for at in journal.entries if at <= step):
                results.copy(journal.entries[scored], journal.folder)
    copied = store.checkpoint_at(new.train, step)
    assert copied
    return copied


def _copy_rollbacks(new: RunDirectory, rollbacks: Any) -> None:
    if rollbacks:
        done = [
            one | {"reason": "before the fork", "retire": [], "done": True} for one in rollbacks
        ]
        new.rollbacks.write_record({"count": len(done), "rollbacks": done})
