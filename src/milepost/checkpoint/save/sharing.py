"""Finds the steady files that an earlier save already holds, and shares them with it."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import torch
import xxhash

from milepost.checkpoint.checkpoint import checkpoint_at, newest_first
from milepost.checkpoint.directory.keeping import Donors
from milepost.checkpoint.directory.repair import StoredFile, repair_file
from milepost.checkpoint.format import chunks, names
from milepost.checkpoint.format.manifest import File, Manifest, Sharing, checksum
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.save.plan import FileLayout, SavePlan
from milepost.checkpoint.save.staging import chunks_of
from milepost.errors import DamagedError, MilepostError, SaveError
from milepost.log import Logger
from milepost.storage import Location
from milepost.tensors import raw
from milepost.tensors.fingerprints import fingerprints

logger = Logger(__name__)

CHECK_EVERY = 10
"""A file is read whole and checked before every tenth time that it is shared, and whenever
it is shared with a checkpoint that is kept for good."""
REMEMBERED_SAVES = 3
_NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EINVAL)


class Survey(NamedTuple):
    """What the steady files of one save hold, by label."""

    contents: dict[str, str]
    unchanged: dict[str, list[StoredFile]]
    """Those that needn't be copied, each with the files that hold the same."""
    fingerprints: dict[int, bytes]
    """By slot."""


class SharedFiles:
    """Finds the files of this rank's save that an earlier checkpoint holds, and links them.

    An earlier file that proves damaged is written anew, and the earlier checkpoints are repaired.
    """

    def __init__(self, root: Location, rank: int) -> None:
        self._root, self._rank = root, rank
        self._recent: dict[int, dict[str, StoredFile]] | None = None
        self._own_saves: set[str] = set()
        self._checked: set[Sharing] = set()
        self._suspects: dict[str, list[StoredFile]] = {}
        """By content, the earlier files that this save has found changed or damaged."""
        self._is_wary = False
        self._has_links = True

    def start_over(self) -> None:
        """For a resume or a roll-back, which may have met damage that no revision shows."""
        self._recent, self._is_wary = None, True
        self._checked.clear()

    def has_any(self) -> bool:
        return any(self._known().values())

    def survey(self, plan: SavePlan, sources: Sequence[torch.Tensor]) -> Survey:
        """Runs on the loop's thread, since the tensors may change as soon as it goes on."""
        survey = Survey({}, {}, {})
        steady = [file for file in plan.files if file.is_steady and self._has_links]
        if not steady:
            return survey
        slots = [slot for file in steady for slot in file.slots]
        try:
            found = fingerprints([sources[slot] for slot in slots])
        except torch.OutOfMemoryError:
            return survey
        survey.fingerprints.update(zip(slots, found, strict=True))
        for file in steady:
            part = names.part_of(file.label).encode()
            digests = [survey.fingerprints[slot] for slot in file.slots]
            content = xxhash.xxh3_128_hexdigest(b"".join([part, file.header, *digests]))
            survey.contents[file.label] = content
            same = [own[content] for own in reversed(self._known().values()) if content in own]
            if any(earlier.is_untouched() for earlier in same):
                survey.unchanged[file.label] = same
            else:
                for earlier in same:
                    self._suspect(earlier)
        return survey

    def note(self, manifest: Manifest) -> None:
        """Takes in a save of this Checkpointer's."""
        if self._recent is not None:
            self._recent.pop(manifest.step, None)
            self._recent[manifest.step] = self._steady_files(manifest)
            self._recent = dict(list(self._recent.items())[-REMEMBERED_SAVES:])
            # No other file can be shared any more.
            held = [earlier.sharing for own in self._recent.values() for earlier in own.values()]
            self._checked &= set(map(_written_file, held))
            self._own_saves &= {sharing.origin for sharing in held}

    def as_written(self, file: File, target: Location, content: str, save_id: str) -> File:
        """The entry for a steady file whose bytes this save has written."""
        sharing = Sharing(content, save_id, target.revision(), 0)
        self._checked.add(_written_file(sharing))
        self._own_saves.add(save_id)
        return file._replace(name=target.name, sharing=sharing)

    def share(self, same: list[StoredFile], donors: Donors, target: Location) -> File | None:
        """None where no donor's file will do."""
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
            target.remove()
        return None

    def repair_earlier(self, saved: StoredFile) -> None:
        """Repairs the earlier files that should hold the same as one that this save has stored."""
        for suspect in self._suspects.pop(saved.sharing.content, ()):
            repair_file(suspect, [saved])

    def write_anew(
        self,
        same: list[StoredFile],
        target: Location,
        layout: FileLayout,
        plan: SavePlan,
        sources: Sequence[torch.Tensor],
    ) -> None:
        """The snapshot left these tensors out, so they come from a file, or else from the live
        ones. Either way each chunk must match the checksum that it had before."""
        for earlier in same:
            try:
                return earlier.copy_to(target)
            except (OSError, DamagedError) as error:
                logger.debug("%s", error)
                target.remove()
                self._suspect(earlier)
        return _copy_live(same[0].file, target, layout, plan, sources)

    def _link(self, earlier: StoredFile, target: Location, *, must_check: bool) -> File:
        sharing = earlier.sharing
        unchecked = sharing.unchecked + 1
        is_doubtful = self._is_wary and _written_file(sharing) not in self._checked
        if must_check or is_doubtful or unchecked >= CHECK_EVERY:
            self._check(earlier)
            unchecked = 0
        try:
            earlier.location.share_as(target)
        except OSError as error:
            # Another user's file may refuse a link where our own wouldn't.
            if error.errno in _NO_LINKS and sharing.origin in self._own_saves:
                self._has_links = False
                logger.notice(
                    "Files in %s can't be shared, so saves are whole: %s", self._root, error
                )
            raise
        sharing = sharing._replace(revision=target.revision(), unchecked=unchecked)
        return earlier.file._replace(name=target.name, sharing=sharing)

    def _check(self, earlier: StoredFile) -> None:
        if damage := earlier.damage():
            self._suspect(earlier)
            raise DamagedError(damage)
        self._checked.add(_written_file(earlier.sharing))

    def _suspect(self, earlier: StoredFile) -> None:
        """It is shared no more, and its other names are checked before they are used."""
        self._is_wary = True
        self._checked.discard(_written_file(earlier.sharing))
        self._known().get(_step_of(earlier), {}).pop(earlier.sharing.content, None)
        self._suspects.setdefault(earlier.sharing.content, []).append(earlier)

    def _known(self) -> dict[int, dict[str, StoredFile]]:
        """By step, in the order of saving, and then by content."""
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
    """Equal for all the names of one written file."""
    return sharing._replace(revision="", unchecked=0)


def _step_of(stored: StoredFile) -> int:
    step = names.step_of(stored.folder.name)
    assert step is not None
    return step


def _copy_live(
    file: File,
    target: Location,
    layout: FileLayout,
    plan: SavePlan,
    sources: Sequence[torch.Tensor],
) -> None:
    memory = memoryview(chunks.allocate(file.chunk_size))
    with closing(target.open_writer(file.size)) as writer:
        pairs = zip(chunks_of(layout, plan.slots, file.chunk_size), file.checksums, strict=True)
        for chunk, expected in pairs:
            chunk.put_header(memory)
            for slot, start, size, offset in chunk.stretches:
                raw.copy_to_host(chunks.address_of(memory) + offset, sources[slot], start, size)
            if checksum(memory[: chunk.size]) != expected:
                raise SaveError(
                    f"{file.name}, which it was to share, is damaged or gone, and those tensors "
                    "have changed since. Save again."
                )
            writer.write(chunk.start, memory[: aligned(chunk.size)])
        writer.finish()
