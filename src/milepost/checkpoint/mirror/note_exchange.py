"""Carries a checkpoint's notes between its two copies, in both directions.

The notes are its scores, and the marks of the followers that are done with it. Followers add them
after the save, on either side, and both sides' retention depends on them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from milepost.checkpoint.directory.keep_rules import KnownSave
from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import MAX_BYTES, is_sealed
from milepost.checkpoint.layouts.native import PLAIN_MARK
from milepost.storage import Location

Notes = dict[str, bytes]
"""Contents by file name."""

_BATCH = 20
"""A pass looks at this many of the newest checkpoints, and at as many older ones, in turn."""


def read_notes(folder: Location, save_id: str) -> Notes:
    """Returns a save's notes. A damaged one is left out, so that the other side's replaces it."""
    notes = {}
    for member in names.members(folder.names()):
        if member.save_id == save_id and member.kind in ("scores", "done"):
            with suppress(FileNotFoundError):
                data = (folder / member.name).read(MAX_BYTES)
                if is_sealed(data) or (member.kind == "done" and data == PLAIN_MARK):
                    notes[member.name] = data
    return notes


class NoteExchange:
    """Brings the notes of the checkpoints that both sides have into agreement.

    `before_sending` is called before a note goes to the mirror. A checkpoint that is marked as done
    isn't scored again, so its entry in the score journal must be there first.
    """

    def __init__(
        self, local: Location, mirror: Location, before_sending: Callable[[], None]
    ) -> None:
        self._local, self._mirror, self._before_sending = local, mirror, before_sending
        self._batch_start = 0
        self._agreed: dict[str, Notes] = {}
        """By save id, what both sides last had. It shows on which side a score was replaced."""
        self._left_behind: dict[str, Notes] = {}

    def rescue(self, save: KnownSave) -> None:
        """Keeps the notes of a save that is being deleted here, for its copy in the mirror."""
        with suppress(OSError):
            if notes := read_notes(self._local / names.folder_name(save.step), save.save_id):
                self._left_behind[save.save_id] = notes

    def exchange_all(
        self, local: Sequence[KnownSave], mirror: Sequence[KnownSave], *, thorough: bool
    ) -> None:
        """Exchanges the notes of all common saves if `thorough`, and else those of a batch."""
        deleted = set(self._left_behind)
        ours = deleted | {save.save_id for save in local}
        common = [save for save in mirror if save.save_id in ours]
        older = max(0, len(common) - _BATCH)
        self._batch_start = self._batch_start + _BATCH if self._batch_start + _BATCH < older else 0
        for index, save in enumerate(common):
            is_due = index >= older or 0 <= index - self._batch_start < _BATCH
            if thorough or is_due or save.save_id in deleted:
                self.exchange(save)
        for save_id in deleted:
            del self._left_behind[save_id]
        self._agreed = {key: notes for key, notes in self._agreed.items() if key in ours}

    def exchange(self, save: KnownSave) -> None:
        """Exchanges one save's notes. If both sides have replaced a score, the local one counts."""
        local, mirror = (
            root / names.folder_name(save.step) for root in (self._local, self._mirror)
        )
        ours = self._left_behind.get(save.save_id) or read_notes(local, save.save_id)
        theirs, before = read_notes(mirror, save.save_id), self._agreed.get(save.save_id, {})
        agreed = ours | theirs | {n: data for n, data in ours.items() if data != before.get(n)}
        if agreed != theirs:
            self._before_sending()
        # Scores come before marks, as from a follower. Otherwise it would seem to have given up.
        for name, data in sorted(agreed.items(), reverse=True):
            if data != theirs.get(name):
                (mirror / name).write(data)
            if data != ours.get(name) and _has_files_of(local, save.save_id):
                try:
                    (local / name).write(data)
                except OSError:  # The disk may be full. The next pass tries again.
                    agreed[name] = ours.get(name, b"")
        self._agreed[save.save_id] = agreed


def _has_files_of(folder: Location, save_id: str) -> bool:
    members = names.members(folder.names())
    return any(member.kind == "tensors" and member.save_id == save_id for member in members)
