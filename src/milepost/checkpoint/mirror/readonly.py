"""What a process that isn't the directory's writer may do with its mirror.

It takes neither side's writer lock for longer than a sweep, and adds no turn to the history. A
command asks which side is ahead before it starts a trainer, and a sidecar or an export that
outlasts the trainer sends its own results.
"""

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
    """Returns whether a writer of `root` would resume from the mirror. False if that is silent."""
    step, own, mirror = DirectoryView(root).newest_step(), History(root), target.checkpoints

    def look() -> bool:
        mirror_step, theirs = DirectoryView(mirror).newest_step(), history.read_turns(mirror)
        own.refuse_if_copy(target.top, theirs)
        if mirror_step is None or step is None:
            return mirror_step is not None
        if not theirs or own.turns[:1] != theirs[:1]:
            return False
        return own.is_overtaken(mirror, theirs) or (theirs == own.turns and mirror_step > step)

    seconds = FIRST_ANSWER_SECONDS if step is None else _GLANCE_SECONDS
    try:
        return start_call(look).result(min(limit(), seconds))
    except (OSError, Conflict):  # The writer looks again, and says what is wrong.
        return False


def send_without_writer(root: Location, target: MirrorTarget) -> None:
    """Sends the notes, and the files of the target's rules, after the writer has ended.

    It does nothing while a writer is running, or if the two sides' histories differ. Raises OSError
    if the mirror fails, and LockedError if `root` is a copy of the mirror's directory.
    """
    mirror, status = target.checkpoints, read_status(root)
    if writer_state(status) in ("running", "expected") or not recorded_mirror(status):
        return

    def send() -> None:
        target.require_mounted(has_held_run=True)
        # With other turns, the mirror's steps may be of another line of the run.
        own = History(root)
        if not own.turns or own.turns != history.read_turns(mirror):
            return
        own.refuse_if_copy(target.top, own.turns)
        ours, theirs = (
            [retention.entry_of(found.manifest) for found in checkpoints_in(side) if found.save_id]
            for side in (root, mirror)
        )
        step = theirs[-1].step if theirs else None

        def send_files() -> None:
            target.send_files(step, lambda: None)

        send_files()
        NoteExchange(root, mirror, send_files).exchange_all(ours, theirs, thorough=True)
        owner.sweep(mirror)

    start_call(send).result(limit())
