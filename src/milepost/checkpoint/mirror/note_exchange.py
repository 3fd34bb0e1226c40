"""Carries scores and followers' marks between the two copies of a checkpoint, in both ways."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from milepost.checkpoint.directory.preservation import KnownSave
from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import MAX_BYTES, is_sealed
from milepost.checkpoint.layouts.native import PLAIN_MARK
from milepost.storage import Location

Notes = dict[str, bytes]
"""Contents by file name."""

_AT_A_TIME = 20
"""A pass looks at this many of the newest checkpoints, and at as many older ones, in turn."""


def read_notes(folder: Location, save_id: str) -> Notes:
    """A damaged one is left out, so the other side's replaces it."""
    notes = {}
    for member in names.members(folder.names()):
        if member.save_id == save_id and member.kind in ("scores", "done"):
            with suppress(FileNotFoundError):
                data = (folder / member.name).read(MAX_BYTES)
                if is_sealed(data) or (member.kind == "done" and data == PLAIN_MARK):
                    notes[member.name] = data
    return notes


class NoteExchange:
    """`before_sending` sends what a note stands for: a checkpoint that is marked as done isn't
    scored again, so its score file must be in the mirror first."""

    def __init__(self, near: Location, far: Location, before_sending: Callable[[], None]) -> None:
        self._near, self._far, self._before_sending = near, far, before_sending
        self._turn = 0
        self._agreed: dict[str, Notes] = {}
        """By save id, what both sides last had. It shows on which side a score was replaced."""
        self._left_behind: dict[str, Notes] = {}

    def rescue(self, save: KnownSave) -> None:
        """For a checkpoint that the directory is deleting. Its copy would wait on for a score."""
        with suppress(OSError):
            if notes := read_notes(self._near / names.folder_name(save.step), save.save_id):
                self._left_behind[save.save_id] = notes

    def exchange_all(
        self, near: Sequence[KnownSave], far: Sequence[KnownSave], *, thorough: bool
    ) -> None:
        deleted = set(self._left_behind)
        ours = deleted | {save.save_id for save in near}
        common = [save for save in far if save.save_id in ours]
        older = max(0, len(common) - _AT_A_TIME)
        self._turn = self._turn + _AT_A_TIME if self._turn + _AT_A_TIME < older else 0
        for place, save in enumerate(common):
            is_due = place >= older or 0 <= place - self._turn < _AT_A_TIME
            if thorough or is_due or save.save_id in deleted:
                self.exchange(save)
        for save_id in deleted:
            del self._left_behind[save_id]
        self._agreed = {key: notes for key, notes in self._agreed.items() if key in ours}

    def exchange(self, save: KnownSave) -> None:
        """Where both sides have replaced one score, the directory's counts."""
        near, far = (root / names.folder_name(save.step) for root in (self._near, self._far))
        ours = self._left_behind.get(save.save_id) or read_notes(near, save.save_id)
        theirs, before = read_notes(far, save.save_id), self._agreed.get(save.save_id, {})
        agreed = ours | theirs | {n: data for n, data in ours.items() if data != before.get(n)}
        if agreed != theirs:
            self._before_sending()
        # Scores come before marks, as from a follower. Otherwise it would seem to have given up.
        for name, data in sorted(agreed.items(), reverse=True):
            if data != theirs.get(name):
                (far / name).write(data)
            if data != ours.get(name) and _has_files_of(near, save.save_id):
                try:
                    (near / name).write(data)
                except OSError:  # The disk may be full. The next pass tries again.
                    agreed[name] = ours.get(name, b"")
        self._agreed[save.save_id] = agreed


def _has_files_of(folder: Location, save_id: str) -> bool:
    members = names.members(folder.names())
    return any(member.kind == "tensors" and member.save_id == save_id for member in members)
