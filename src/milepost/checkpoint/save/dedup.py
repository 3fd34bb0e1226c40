"""Finds the steady files that an earlier checkpoint already holds, and shares them with it.

A file's *content* is a digest of its header and of its tensors' fingerprints. If a recent
checkpoint has a file with the same content, the snapshot leaves those tensors out, and `commit`
links that file under the new name. That is what makes a save of a mostly frozen model cheap.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import torch
import xxhash

from milepost.checkpoint.checkpoint import checkpoint_at, newest_first
from milepost.checkpoint.directory.keep_rules import Donors
from milepost.checkpoint.directory.repair import StoredFile, repair_file
from milepost.checkpoint.format import chunks, names
from milepost.checkpoint.format.manifest import File, Manifest, Sharing, checksum
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.save.plan import FileLayout, SavePlan
from milepost.checkpoint.save.staging import chunks_of
from milepost.errors import DamagedError, MilepostError, OvertakenError
from milepost.log import Logger
from milepost.storage import Location
from milepost.storage.failures import lacks_hard_links
from milepost.tensors import private, raw
from milepost.tensors.fingerprints import Fingerprints, checked_copy

logger = Logger(__name__)

REMEMBERED_SAVES = 3
"""How many of the latest saves' files are candidates for sharing."""


class SteadyFiles:
    """The steady files of one save: what they hold, and which of them are unchanged.

    `found` has the fingerprints of all their slots, in order. Every method may wait for the GPU.
    """

    def __init__(self, files: Sequence[FileLayout] = (), found: Fingerprints | None = None) -> None:
        self.files, self._found = files, found or Fingerprints([])
        # Not `cached_property`, whose lock would be held during the wait for the GPU. A signal's
        # handler may interrupt that wait, and wait for the writer.
        self._fingerprints: dict[int, bytes] | None = None
        self._contents: dict[str, str] | None = None
        self.unchanged: dict[str, list[StoredFile]] = {}
        """By label, the files that the snapshot leaves out, each with the earlier ones like it."""
        self.is_assumed = False
        """Whether `unchanged` was decided before the GPU had given the fingerprints."""

    def fingerprints(self) -> dict[int, bytes]:
        """Returns each steady tensor's fingerprint, by slot."""
        if self._fingerprints is None:
            slots = (slot for file in self.files for slot in file.slots)
            self._fingerprints = dict(zip(slots, self._found.result(), strict=True))
        return self._fingerprints

    def contents(self) -> dict[str, str]:
        """Returns the digest of each file's content, by label."""
        if self._contents is None:
            fingerprints = self.fingerprints()
            self._contents = {
                file.label: xxhash.xxh3_128_hexdigest(
                    names.part_of(file.label).encode()
                    + file.header
                    + b"".join(fingerprints[slot] for slot in file.slots)
                )
                for file in self.files
            }
        return self._contents

    def mistaken(self) -> set[str]:
        """Returns the labels of the files that were assumed to be unchanged, and aren't."""
        contents = self.contents() if self.is_assumed else {}
        return {k for k, now in contents.items() if now != self.unchanged[k][0].sharing.content}


class Deduplicator:
    """Finds the files of this rank's save that an earlier checkpoint holds, and links them.

    An earlier file that proves damaged is written anew, and the earlier checkpoints are repaired.
    """

    def __init__(self, root: Location, rank: int) -> None:
        self._root, self._rank = root, rank
        self._recent: dict[int, dict[str, StoredFile]] | None = None
        self._own_saves: set[str] = set()
        self._checked: set[Sharing] = set()
        """The files that this process has written, or has read whole and found intact."""
        self._suspects: dict[str, list[StoredFile]] = {}
        """By content, the earlier files that this save has found changed or damaged."""
        self._may_have_damage = False
        self._has_links = True
        self._contents: dict[str, str] = {}
        """Each file's content by label, as of the last save that waited for its fingerprints."""
        self._write_signs: object = None
        """What `_write_signs_of` gave at that save, if it found every steady file unchanged."""

    def start_over(self) -> None:
        """Forgets the earlier saves, and checks each file before it is shared again.

        Call it after a resume or a roll-back, which may have met damage that no revision shows.
        """
        self._recent, self._may_have_damage, self._write_signs = None, True, None
        self._checked.clear()

    def has_any(self) -> bool:
        """Whether a recent checkpoint has any steady file of this rank."""
        return any(self._known().values())

    def find_unchanged(
        self, plan: SavePlan, sources: Sequence[torch.Tensor], *, may_assume: bool
    ) -> SteadyFiles:
        """Fingerprints the plan's steady files, and looks for each in the recent checkpoints.

        It runs on the loop's thread, since the tensors may change as soon as that continues.
        `sources` has each slot's tensor. With `may_assume`, it may decide without waiting for a
        GPU, and the caller must then ask the result for `mistaken`.
        """
        layouts = [file for file in plan.files if file.is_steady and self._has_links]
        if not layouts:
            return SteadyFiles()
        tensors = [sources[slot] for file in layouts for slot in file.slots]
        try:
            found = Fingerprints(tensors)
        except torch.OutOfMemoryError:
            return SteadyFiles()
        steady, signs = SteadyFiles(layouts, found), _write_signs_of(layouts, tensors, found)
        if may_assume and signs and signs == self._write_signs:
            # Nothing shows a write since the last save, which found all of them unchanged. The
            # loop needn't wait for the GPU to confirm that, since the writer can.
            steady.unchanged = self._earlier_files(self._contents)
            steady.is_assumed = len(steady.unchanged) == len(layouts)
        if not steady.is_assumed:
            self._contents = steady.contents()
            steady.unchanged = self._earlier_files(self._contents)
            self._write_signs = signs if len(steady.unchanged) == len(layouts) else None
        return steady

    def remember(self, manifest: Manifest) -> None:
        """Makes the steady files of a save that has just been published available for sharing."""
        if self._recent is not None:
            self._recent.pop(manifest.step, None)
            self._recent[manifest.step] = self._steady_files(manifest)
            self._recent = dict(list(self._recent.items())[-REMEMBERED_SAVES:])
            # No other file can be shared any more.
            held = [earlier.sharing for own in self._recent.values() for earlier in own.values()]
            self._checked &= set(map(_written_file, held))
            self._own_saves &= {sharing.origin for sharing in held}

    def as_written(self, file: File, target: Location, content: str, save_id: str) -> File:
        """Returns the manifest's entry for a steady file whose bytes this save has written."""
        sharing = Sharing(content, save_id, target.revision(), 0)
        self._checked.add(_written_file(sharing))
        self._own_saves.add(save_id)
        return file._replace(name=target.name, sharing=sharing)

    def share(self, same: list[StoredFile], donors: Donors, target: Location) -> File | None:
        """Links one of `same` as `target`, and returns its entry. None where no donor's will do."""
        apart = self._files_at(donors.apart_from).get(same[0].sharing.content)
        must_check = donors.are_last_copies or donors.is_kept_for_good
        for earlier in same:
            if _step_of(earlier) not in donors.steps or (apart and apart.origin == earlier.origin):
                continue
            if not earlier.is_untouched():
                self._suspect(earlier)
                continue
            with suppress(OSError, DamagedError):
                return self._link(earlier, target, must_check=must_check)
        return None

    def repair_earlier(self, saved: StoredFile) -> None:
        """Repairs the earlier files that should hold the same as one that this save has stored."""
        for suspect in self._suspects.pop(saved.sharing.content, ()):
            repair_file(suspect, [saved])

    def rewrite(
        self,
        same: list[StoredFile],
        target: Location,
        layout: FileLayout,
        plan: SavePlan,
        sources: Sequence[torch.Tensor],
    ) -> None:
        """Writes an unchanged file that mustn't or can't be linked.

        The snapshot has left its tensors out, so they come from one of `same`, or else from the
        live ones. Either way each chunk must match its earlier checksum, or this raises
        OvertakenError.
        """
        for earlier in same:
            try:
                return earlier.copy_to(target)
            except (OSError, DamagedError) as error:
                logger.debug("%s", error)
                target.remove()
                self._suspect(earlier)
        file = same[0].file
        # Other accelerators may not take calls from this thread beside the training's.
        is_readable = all(sources[slot].is_cpu or sources[slot].is_cuda for slot in layout.slots)
        if not is_readable or _write_file(file, target, layout, plan, sources.__getitem__) != file:
            raise OvertakenError(
                f"{file.name}, which it was to share, is damaged or gone, and those tensors "
                "may have changed since."
            )
        return None

    def write_changed(
        self,
        steady: SteadyFiles,
        target: Location,
        layout: FileLayout,
        plan: SavePlan,
        sources: Sequence[torch.Tensor],
    ) -> File:
        """Writes a file that was wrongly assumed to be unchanged, from the live tensors.

        Returns its entry. Raises OvertakenError if one of them has been written since the save.
        """
        self._write_signs, fingerprints = None, steady.fingerprints()

        @functools.lru_cache(1)
        def saved_values(slot: int) -> torch.Tensor:
            copy = checked_copy(sources[slot], fingerprints[slot])
            if copy is None:
                raise OvertakenError(
                    f"{plan.ids[slot]} seemed frozen, but was written both before this save and "
                    "just after it."
                )
            return copy

        earlier = steady.unchanged[layout.label][0].file
        return _write_file(earlier, target, layout, plan, saved_values)

    def _earlier_files(self, contents: dict[str, str]) -> dict[str, list[StoredFile]]:
        """By label, the earlier files with each content, where one of them can be shared."""
        found = {}
        for label, content in contents.items():
            same = [own[content] for own in reversed(self._known().values()) if content in own]
            if any(earlier.is_untouched() for earlier in same):
                found[label] = same
            else:
                for earlier in same:
                    self._suspect(earlier)
        return found

    def _link(self, earlier: StoredFile, target: Location, *, must_check: bool) -> File:
        must_check |= self._may_have_damage and _written_file(earlier.sharing) not in self._checked
        try:
            sharing = earlier.link_to(target, lambda: self._check(earlier), must_check=must_check)
        except OSError as error:
            # Another user's file may refuse a link where our own wouldn't.
            if lacks_hard_links(error) and earlier.origin in self._own_saves:
                self._has_links = False
                logger.notice(
                    "Files in %s can't be shared, so saves are whole: %s", self._root, error
                )
            raise
        return earlier.file._replace(name=target.name, sharing=sharing)

    def _check(self, earlier: StoredFile) -> None:
        if damage := earlier.damage():
            self._suspect(earlier)
            raise DamagedError(damage)
        self._checked.add(_written_file(earlier.sharing))

    def _suspect(self, earlier: StoredFile) -> None:
        """Shares this file no more, and has its other names checked before they are used."""
        self._may_have_damage = True
        self._checked.discard(_written_file(earlier.sharing))
        self._known().get(_step_of(earlier), {}).pop(earlier.sharing.content, None)
        self._suspects.setdefault(earlier.sharing.content, []).append(earlier)

    def _known(self) -> dict[int, dict[str, StoredFile]]:
        """The recent saves' steady files: by step, in the order of saving, and then by content."""
        if self._recent is None:
            self._recent = {}
            with suppress(OSError, MilepostError):  # What is unknown is simply written.
                for checkpoint in reversed([*itertools.islice(newest_first(self._root), 2)]):
                    if checkpoint.save_id:
                        self._recent[checkpoint.step] = self._steady_files(checkpoint.manifest)
        return self._recent

    def _files_at(self, step: int | None) -> dict[str, StoredFile]:
        if step is None:
            return {}
        if step in self._known():
            return self._known()[step]
        checkpoint = checkpoint_at(self._root, step)
        return self._steady_files(checkpoint.manifest) if checkpoint and checkpoint.save_id else {}

    def _steady_files(self, manifest: Manifest) -> dict[str, StoredFile]:
        return {
            file.sharing.content: StoredFile(manifest.location.parent, file)
            for label, file in manifest.files.items()
            if file.sharing
            and names.group_and_rank(label, manifest.world_size)[1] == self._rank
            and file.chunk_size == self._root.chunk_size(file.size)
        }


def _written_file(sharing: Sharing) -> Sharing:
    """Returns a key that is equal for all the names of one written file."""
    return sharing._replace(revision="", unchecked=0)


def _step_of(stored: StoredFile) -> int:
    step = names.step_of(stored.folder.name)
    assert step is not None
    return step


def _write_signs_of(
    files: Sequence[FileLayout], tensors: Sequence[torch.Tensor], found: Fingerprints
) -> object:
    """All that shows a change without a wait for the GPU. None where there is no such wait."""
    if not found.are_queued:
        return None
    versions = [private.version_of(t) for t in tensors if t.is_cuda and not t.is_inference()]
    return [(file.label, file.header) for file in files], found.of_host_tensors, versions


def _write_file(
    like: File,
    target: Location,
    layout: FileLayout,
    plan: SavePlan,
    source_of: Callable[[int], torch.Tensor],
) -> File:
    """Writes tensors that aren't in the snapshot. Returns `like` with the new checksums."""
    memory, checksums = memoryview(chunks.allocate(like.chunk_size)), []
    with closing(target.open_writer(like.size)) as writer:
        for chunk in chunks_of(layout, plan.slots, like.chunk_size):
            chunk.put_header(memory)
            for slot, start, size, offset in chunk.segments:
                raw.copy_to_host(chunks.address_of(memory) + offset, source_of(slot), start, size)
            checksums.append(checksum(memory[: chunk.size]))
            writer.write(chunk.start, memory[: aligned(chunk.size)])
        writer.finish()
    return like._replace(checksums=checksums)
