"""Milepost's own layout: a `ckpt-…` folder with a manifest, tensor files and followers' notes.

`format/` defines those files. This module decides what a folder amounts to while a writer may be
saving, slimming or deleting it, and reads and writes the notes. Each follower has two there: its
scores, and a *mark* that says that it is done. The mark holds a copy of the scores, so that losing
either file loses no score.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

from milepost.checkpoint.format import attached, names
from milepost.checkpoint.format import manifest as manifests
from milepost.checkpoint.format.chunks import Files
from milepost.checkpoint.format.manifest import MALFORMED, Manifest
from milepost.checkpoint.layouts.protocol import CheckpointLayout
from milepost.errors import DamagedError
from milepost.storage import Location, locate

PLAIN_MARK = b"{}\n"
"""The mark of a follower that has finished with a checkpoint, and has recorded no scores."""
_DEEPEST_ITEM = 3
"""Lightning makes a folder for each slash in a file's name, as for a metric such as `val/loss`."""


class MilepostLayout(CheckpointLayout):
    """A folder that Milepost saved. It is made from what `find_manifest` returns for the folder."""

    is_foreign = False

    @classmethod
    def recognizes(cls, location: Location, listing: list[str]) -> bool:
        """Also true of a manifest's own path, and of a `ckpt-…` folder that has none yet."""
        has_manifest = names.MANIFEST in (location.name, *listing)
        return has_manifest or names.step_of(location.name) is not None

    @property
    def step(self) -> int:
        """The step in the folder's name, which a damaged checkpoint has too, or the manifest's."""
        step = names.step_of(self.location.name)
        return self.manifest.step if step is None else step

    def verify(self) -> None:
        """Reads every byte. The DamagedError has a line for each damaged file."""
        now = MilepostLayout(self.location, find_manifest(self.location) or self._found).manifest
        if now.save_id != self.manifest.save_id:
            raise self.vanished()
        files = Files(self.location, now.files)
        problems = files.problems()
        read_scores(
            self.location,
            now.save_id,
            names.members(self.location.names()),
            lambda error: problems.append(str(error)),
            lambda note, _: problems.append(describe_lost_note(note)),
        )
        if problems:
            raise DamagedError("\n".join(problems))
        for tensor in now.all_tensors():
            files.find_all(tensor)

    def verify_unchecked(self, part: str) -> None:
        """Has nothing to do, since a load compares each byte with its checksum."""

    def is_current(self) -> bool:
        return self._is_this_save(find_manifest(self.location))

    def refresh(self) -> bool:
        found = find_manifest(self.location)
        is_current = self._is_this_save(found)
        if is_current and isinstance(found, Manifest) and found.dropped and not self.dropped:
            self._found = found
        return is_current

    def read_scores(self) -> dict[str, float]:
        if self.save_id is None:
            return {}
        notes = names.members(self.location.names())
        return self.manifest.scores | read_scores(self.location, self.save_id, notes)

    def write_scores(
        self, follower: str, metrics: Mapping[str, Any], root: Location | None = None
    ) -> None:
        note, mark = _notes_of(self.location, self.manifest.save_id, follower)
        sealed = manifests.seal({"scores": manifests.encode_scores(metrics)})
        if not self.is_current():
            raise self.vanished()
        try:
            note.write(sealed)
            if mark.exists():
                mark.write(sealed)
        except FileNotFoundError:
            raise self.vanished() from None

    def mark_done(self, follower: str, root: Location) -> None:
        note, mark = _notes_of(self.location, self.manifest.save_id, follower)
        if (copy := _read_note(note)) and manifests.is_sealed(copy):
            mark.write(copy)
        elif not mark.exists():
            mark.write(PLAIN_MARK)

    def is_done(self, follower: str, root: Location, listing: list[str] | None = None) -> bool:
        mark = names.note_file("done", self.manifest.save_id, follower)
        return mark in (self.location.names() if listing is None else listing)

    def _is_this_save(self, found: Manifest | DamagedError | None) -> bool:
        """A damaged manifest names no save, and is taken to be this one's."""
        return found.save_id == self.save_id if isinstance(found, Manifest) else found is not None


def find_manifest(folder: Location) -> Manifest | DamagedError | None:
    """Reads a folder's manifest.

    Damage is returned and not raised, since a damaged checkpoint is still listed. The result is
    None where no save has been published in the folder, where its deletion has begun, or where
    a user has deleted the host's checkpoint that it stood for.
    """
    orphans: list[str] = []
    # A save or a deletion may be under way, so a manifest counts as lost only if a second listing
    # shows the same files.
    while True:
        try:
            manifest = manifests.read(folder)
        except DamagedError as error:
            return error
        except FileNotFoundError:
            listing = folder.names()
            before, orphans = orphans, _unexplained_tensors(listing)
            if not orphans:
                return None
            if orphans == before:
                return DamagedError(f"{folder / names.MANIFEST} is damaged: it is missing.")
        else:
            if names.step_of(folder.name) not in (None, manifest.step):
                return manifest.damaged(f"it is of step {manifest.step}, unlike its folder's name")
            return attached.without_lost_items(manifest)


def find_owner(item: Location, step: int | None) -> Manifest | None:
    """Returns the manifest of the checkpoint that has this file or folder attached, if any has.

    `step` is the one to try first.
    """
    base = item = locate(os.path.realpath(item.path)) if item.is_link() else item
    for _ in range(_DEEPEST_ITEM):
        base = base.parent
        if names.is_home(base.name):
            folders = [base.parent]
        elif (base / names.STORE).exists():
            steps = names.steps_in((shelf := names.shelf_of(base)).names())
            steps.sort(key=lambda other: (other != step, -other))
            folders = [shelf / names.folder_name(other) for other in steps]
        else:
            continue
        name = str(item.path).removeprefix(f"{base.path}/")
        for found in map(find_manifest, folders):
            is_listed = isinstance(found, Manifest) and name in found.items
            if is_listed and attached.place_of(cast(Manifest, found), name).path == item.path:
                return cast(Manifest, found)
    return None


def _unexplained_tensors(listing: list[str]) -> list[str]:
    """The tensor files that no unfinished save or deletion accounts for."""
    members = names.members(listing)
    marked = {member.save_id for member in members if member.kind == "unfinished"}
    return [m.name for m in members if m.kind == "tensors" and m.save_id not in marked]


def read_scores(
    folder: Location,
    save_id: str,
    notes: list[names.Member],
    on_damage: Callable[[DamagedError], object] = lambda _: None,
    on_copy: Callable[[Location, bytes], object] = lambda *_: None,
) -> dict[str, float]:
    """Reads the scores that followers have recorded for one save, as `follower/metric`.

    `notes` is the folder's listing. Where a note is lost or damaged, the copy in its follower's
    mark stands in, and `on_copy` gets the note's location and the copy's bytes. Where there is no
    intact copy either, `on_damage` gets the error.
    """
    listed = {(note.kind, note.owner) for note in notes if note.save_id == save_id}
    scores = {}
    for owner in sorted({owner for kind, owner in listed if kind in ("scores", "done")}):
        note, mark = _notes_of(folder, save_id, owner)
        data = _read_note(note) if ("scores", owner) in listed else None
        found = _scores_in(data)
        if found is None and ("done", owner) in listed:
            copy = _read_note(mark)
            found = _scores_in(copy)
            if copy and found is not None:
                # A listing during a follower's two writes may show the second alone.
                if _scores_in(_read_note(note)) is None and mark.exists():
                    on_copy(note, copy)
            elif data is None and copy not in (None, PLAIN_MARK):
                on_damage(_damaged_note(mark))
        if found is None and data is not None:
            on_damage(_damaged_note(note))
        scores.update({f"{owner}/{name}": value for name, value in (found or {}).items()})
    return scores


def describe_lost_note(note: Location) -> str:
    """The sentence that reports a note of scores whose copy is intact."""
    state = "damaged" if note.exists() else "missing"
    return f"{note} is {state}. The copy in its follower's mark stands in for it."


def _notes_of(folder: Location, save_id: str, follower: str) -> list[Location]:
    """A follower's note of scores, and its mark."""
    return [folder / names.note_file(kind, save_id, follower) for kind in ("scores", "done")]


def _read_note(file: Location) -> bytes | None:
    with suppress(FileNotFoundError):
        return file.read(manifests.MAX_BYTES)
    return None


def _scores_in(data: bytes | None) -> dict[str, float] | None:
    with suppress(*MALFORMED):
        if data and manifests.is_sealed(data):
            return manifests.decode_scores(json.loads(data)["scores"])
    return None


def _damaged_note(file: Location) -> DamagedError:
    return DamagedError(f"{file} is damaged: it doesn't match its checksum.")
