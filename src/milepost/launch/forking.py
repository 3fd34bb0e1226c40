"""Makes a new run that continues from one of another run's checkpoints, for `milepost fork`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from milepost import checkpoint as store
from milepost.checkpoint import Checkpoint
from milepost.errors import LockedError, MilepostError, UsageError, require
from milepost.experiment.builders import PROGRESS
from milepost.experiment.config import epoch_length, params, provenance, run_record
from milepost.experiment.experiment import Experiment
from milepost.export.checkpoint_choice import WhichCheckpoint, leased_checkpoint
from milepost.run.directory import RunDirectory
from milepost.run.mirrored_run import copy_log
from milepost.run.score_journal import Journal
from milepost.run.score_writer import ScoreWriter
from milepost.scrubbing import without_secrets
from milepost.storage import locate

_LOCK = ".fork.lock"


def fork(
    experiment: Experiment, old: RunDirectory, new: RunDirectory, which: WhichCheckpoint
) -> Checkpoint:
    """Fills the empty directory `new` from a checkpoint of `old`, and returns its copy there.

    `experiment` has the new run's parameters, which may differ from the old one's. The new run also
    gets the log and the scores up to that step. The old run is only read. If this fails or is
    killed, `new` doesn't pass for a run, and the same call starts afresh.

    It raises `UsageError` if `new` is in use or the checkpoint can't be resumed from, and
    `LockedError` if another fork is writing there.
    """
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
    with leased_checkpoint(old, experiment.retention, which) as source:
        require(
            source and source.location.parent.path == old.train.path,
            f"A fork needs a checkpoint in {old.train}, which has the optimizer's and the data's "
            "state. To start from weights alone, use init_from.",
        )
        assert source
        _require_resumable(source, old)
        step, progress = source.step, source.load(*{PROGRESS} & {*source.parts}).get(PROGRESS, {})
        if step:
            epoch_length.require_same_epoch(old, epoch_length.recorded_epoch(record), experiment)
        require(experiment.steps >= step, f"A fork at step {step} needs at least that many steps.")
        with _marked_unfinished(new):
            new.train.make_folder()
            store.copy_checkpoints([source], new.train, experiment.retention, outcome="stopped")
            copied = store.checkpoint_at(new.train, step)
            assert copied
            if without_secrets(then := progress.get("params")) != then:
                store.amend_values(copied.location, _scrub_parameters)
            _copy_history(experiment, old, new, step, progress.get("rollbacks"))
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


def _require_unused(new: RunDirectory) -> None:
    is_empty = all(name.startswith(_LOCK) for name in new.root.names())
    require(
        is_empty or new.unfinished_fork.exists(), f"{new} isn't empty. Fork into a new directory."
    )


def _require_resumable(source: Checkpoint, old: RunDirectory) -> None:
    if not source.is_resumable:
        steps = [str(found.step) for found in store.checkpoints(old.train) if found.is_resumable]
        raise UsageError(
            f"{source.location} is kept without its optimizer's state, so a fork can't resume from "
            f"it. Give --checkpoint one of the steps that have theirs ({', '.join(steps[-20:])}), "
            "or start from its weights with init_from."
        )


@contextmanager
def _marked_unfinished(new: RunDirectory) -> Iterator[None]:
    """Marks the run as unfinished during the block, and takes back what a failed one wrote."""
    new.root.make_folder()
    lock = (new.root / _LOCK).lock()
    if not lock.acquire():
        raise LockedError(f"Another fork is writing to {new}.")
    try:
        _require_unused(new)
        new.unfinished_fork.touch()
        new.root.sync()
        _clear(new)
        try:
            yield
        except BaseException:
            with suppress(OSError, MilepostError):  # The mark then stays, for the next try.
                _clear(new)
                new.unfinished_fork.remove()
            raise
        new.unfinished_fork.remove()
        new.root.sync()
    finally:
        lock.release()


def _clear(new: RunDirectory) -> None:
    for place in (new.record_file, new.train, *map(new.sidecar, new.sidecar_names())):
        place.remove_tree()
    new.root.clear_partial_writes()


def _scrub_parameters(parts: dict[str, Any]) -> None:
    """Removes the secrets that an older checkpoint may hold among its parameters."""
    for tree in parts[PROGRESS]:
        tree["dict"]["params"] = without_secrets(tree["dict"]["params"])


def _copy_history(
    experiment: Experiment, old: RunDirectory, new: RunDirectory, step: int, rollbacks: Any
) -> None:
    copy_log(old, new, step)
    for job in old.sidecar_names():
        journal = Journal(old.sidecar(job))
        journal.read()
        with closing(ScoreWriter(new.sidecar(job))) as results:
            for scored in sorted(at for at in journal.entries if at <= step):
                results.copy(journal.entries[scored], journal.folder)
    if rollbacks:
        done = [
            one | {"reason": "before the fork", "retire": [], "done": True} for one in rollbacks
        ]
        new.rollbacks.write_record({"count": len(done), "rollbacks": done})
