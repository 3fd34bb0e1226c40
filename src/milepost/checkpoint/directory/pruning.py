"""Applies rules of the user's choice to a directory that has no writer, for `milepost prune`.

Unlike `retention`, it reads the whole directory each time, and gives a verdict on every checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from milepost.checkpoint.checkpoint import Checkpoint, checkpoints_in
from milepost.checkpoint.directory import keep_rules, leases, owner, retention
from milepost.checkpoint.directory.removal import drop_optimizers, tidy, unpublish
from milepost.checkpoint.directory.writer_status import read_status, recorded_pins
from milepost.checkpoint.format import names
from milepost.checkpoint.policy import Keep
from milepost.errors import require, suggest
from milepost.storage import Location

Verdicts = dict[Checkpoint, list[str]]
"""Oldest first, why each checkpoint stays. One with no reason goes."""

SLIMMED = "not its optimizer"
"""Follows the reasons of a checkpoint that `Keep.resumable` slims."""


def plan_pruning(root: Location, keep: Keep) -> Verdicts:
    """Returns what `prune` would do, and changes nothing. Damaged checkpoints always stay.

    Raises UsageError if `keep` ranks by a metric that no checkpoint has.
    """
    found = checkpoints_in(root)
    entries = [retention.entry_of(one.manifest) for one in found if one.save_id]
    for entry in entries:
        retention.refresh(root, entry)
    known = {name for entry in entries for name in entry.scores}
    require(
        not keep.best or keep.metric in known,
        f"No checkpoint in {root} has a score for {keep.metric}, so none is known to be the best."
        f"{suggest(keep.metric or '', known)}",
    )
    pins = recorded_pins(read_status(root))
    reasons = keep_rules.reasons_to_keep(entries, keep, leases.registered(root), pins)
    staying = sorted(set[int]().union(*reasons.values()).intersection(e.step for e in entries))
    whole = {entry.step for entry in entries if entry.optimizer_bytes} - pins
    whole -= reasons[keep_rules.LAST_FINITE]
    reasons[SLIMMED] = whole.intersection(keep_rules.steps_to_slim(staying, (), keep))
    return {
        one: [why for why, steps in reasons.items() if one.step in steps]
        if one.save_id
        else ["damaged"]
        for one in found
    }


def prune(root: Location, keep: Keep) -> Verdicts:
    """Deletes and slims checkpoints by these rules, and returns what became of each.

    It changes nothing unless the newest checkpoint that stays is intact, and otherwise raises
    DamagedError. One that a reader holds is left. Raises LockedError where a writer is running.
    """
    with _as_only_writer(root):
        verdicts = plan_pruning(root, keep)
        if any(not reasons or SLIMMED in reasons for reasons in verdicts.values()):
            [one for one, reasons in verdicts.items() if reasons and one.save_id][-1].verify()
        for checkpoint, reasons in verdicts.items():
            folder = checkpoint.location
            if SLIMMED in reasons and not drop_optimizers(folder, checkpoint.manifest.save_id):
                reasons[-1] = "being read"
            elif not reasons and unpublish(folder, checkpoint.manifest.save_id):
                tidy(folder)
            elif not reasons:
                reasons.append("being read")
        return verdicts


@contextmanager
def _as_only_writer(root: Location) -> Iterator[None]:
    names.store_of(root).make_folder()
    lock = owner.wait_for_lock(root)
    try:
        yield
    finally:
        lock.release()
