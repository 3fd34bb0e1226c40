"""What a process that isn't the directory's writer may do with its mirror. It needs no torch."""

from milepost.checkpoint.checkpoint import checkpoints_in
from milepost.checkpoint.directory import owner, retention
from milepost.checkpoint.directory.view import DirectoryView
from milepost.checkpoint.directory.writer_status import read_status, recorded_mirror, writer_state
from milepost.checkpoint.mirror import history
from milepost.checkpoint.mirror.history import Conflict, History
from milepost.checkpoint.mirror.note_exchange import NoteExchange
from milepost.checkpoint.mirror.target import MirrorTarget
from milepost.checkpoint.mirror.timeouts import FIRST_ANSWER_SECONDS, limit, start_call
from milepost.storage import Location

_GLANCE_SECONDS = 10.0


def is_mirror_ahead(root: Location, target: MirrorTarget) -> bool:
    """Whether a writer would go on from the mirror. False where that gives no answer."""
    step, own, far = DirectoryView(root).newest_step(), History(root), target.checkpoints

    def look() -> bool:
        far_step, theirs = DirectoryView(far).newest_step(), history.read_turns(far)
        own.refuse_if_copy(target.top, theirs)
        if far_step is None or step is None:
            return far_step is not None
        if not theirs or own.turns[:1] != theirs[:1]:
            return False
        return own.is_overtaken(far, theirs) or (theirs == own.turns and far_step > step)

    seconds = FIRST_ANSWER_SECONDS if step is None else _GLANCE_SECONDS
    try:
        return start_call(look).result(min(limit(), seconds))
    except (OSError, Conflict):  # The writer looks again, and says what is wrong.
        return False


def send_without_writer(root: Location, target: MirrorTarget) -> None:
    """Sends the scores that were made after the writer had ended.

    Raises OSError, or LockedError where the mirror is that of a copy of the directory.
    """
    far, status = target.checkpoints, read_status(root)
    if writer_state(status) in ("running", "expected") or not recorded_mirror(status):
        return

    def send() -> None:
        target.require_mounted(has_held_run=True)
        # With other turns, the mirror's steps may be of another line of the run.
        own = History(root)
        if not own.turns or own.turns != history.read_turns(far):
            return
        own.refuse_if_copy(target.top, own.turns)
        ours, theirs = (
            [retention.entry_of(found.manifest) for found in checkpoints_in(side) if found.save_id]
            for side in (root, far)
        )
        step = theirs[-1].step if theirs else None

        def send_files() -> None:
            target.send_files(step, lambda: None)

        send_files()
        NoteExchange(root, far, send_files).exchange_all(ours, theirs, thorough=True)
        owner.sweep(far)

    start_call(send).result(limit())
