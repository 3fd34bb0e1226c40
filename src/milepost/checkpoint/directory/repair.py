"""Repairs a damaged file from an intact *twin*, which is another file with the same checksums.

Tensors that don't change lie in files that many checkpoints share, so one flipped bit damages them
all: at once where they are hard links, and from copy to copy in a bucket. Saves alternate between
two such files, so there is nearly always a twin. A repair changes no manifest, and a kill in the
middle of one harms no checkpoint that was intact.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, newest_first
from milepost.checkpoint.directory.keep_rules import KnownSave
from milepost.checkpoint.directory.leases import leasing
from milepost.checkpoint.format import chunks, names
from milepost.checkpoint.format.manifest import File, Manifest, Sharing
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.layouts.native import find_manifest
from milepost.errors import DamagedError, MilepostError, VanishedError, first_few
from milepost.log import Logger
from milepost.runtime.threads import for_each
from milepost.storage import Location

logger = Logger(__name__)

CHECK_EVERY = 10
"""A file is read whole and checked at every tenth time that it is shared, and whenever it is shared
with a checkpoint that is kept for good."""

_PROBED_CHUNKS = 4
"""How many of a file's damaged chunks are read in the others, to find those that share them."""

ForEach = Callable[[Iterable[int], Callable[[int], object]], None]
"""Runs an action on each of some numbers, perhaps on several threads."""


class StoredFile(NamedTuple):
    """A tensor file in a checkpoint's folder, with its entry in the manifest."""

    folder: Location
    file: File

    @property
    def location(self) -> Location:
        """Where the file lies."""
        return self.folder / self.file.name

    @property
    def sharing(self) -> Sharing:
        """What the manifest records for sharing it. Only a steady file has that."""
        assert self.file.sharing is not None
        return self.file.sharing

    @property
    def origin(self) -> str:
        """An id that is equal for all the links to, and copies of, a file that a save wrote."""
        return self.file.sharing.origin if self.file.sharing else self.file.name

    def is_untouched(self) -> bool:
        """Whether a shared file still has the revision that was recorded. Rot doesn't change it."""
        with suppress(OSError):
            return self.location.revision() == self.sharing.revision
        return False

    def damage(self, indices: Iterable[int] | None = None) -> str | None:
        """Reads the chunks with these indices, or all. Returns what is wrong, or None."""
        wanted = range(len(self.file.checksums)) if indices is None else indices
        try:
            self._reader().read_chunks({"": wanted}, lambda *_: None)
        except DamagedError as error:
            return str(error)
        return None

    def link_to(
        self,
        target: Location,
        check: Callable[[], object] = lambda: None,
        *,
        must_check: bool = False,
    ) -> Sharing:
        """Shares this steady file under a new name, and returns the manifest's entry for that.

        `check` reads the contents, and raises DamagedError if they are wrong. It is called if
        `must_check`, and otherwise when `CHECK_EVERY` makes it due. After that error or an
        `OSError`, `target` is gone, so that the caller can get the bytes in another way.
        """
        unchecked = self.sharing.unchecked + 1
        try:
            self.location.share_as(target)
            if must_check or unchecked >= CHECK_EVERY:
                check()
                unchecked = 0
            return self.sharing._replace(revision=target.revision(), unchecked=unchecked)
        except (OSError, DamagedError):
            target.remove()
            raise

    def copy_to(self, target: Location, in_parallel: ForEach | None = None) -> None:
        """Copies the bytes to a new file. Raises DamagedError if a chunk fails its checksum."""
        file, reader, scratch = self.file, self._reader(), chunks.Scratch()

        def copy(start: int) -> None:
            # The target's chunks needn't be the source's: S3's grow with a very large file.
            stop = min(start + writer.chunk_size, file.size)
            with scratch.lent(stop - start) as memory:

                def take(_: str, index: int, data: memoryview) -> None:
                    first = index * file.chunk_size
                    piece = data[max(0, start - first) : stop - first]
                    offset = max(0, first - start)
                    memory[offset : offset + len(piece)] = piece

                for index in range(start // file.chunk_size, -(-stop // file.chunk_size)):
                    reader.read_chunks({"": [index]}, take, scratch)
                writer.write(start, memoryview(memory)[: aligned(stop - start)])

        in_parallel = in_parallel or functools.partial(for_each, threads=target.parallelism)
        with closing(target.open_writer(file.size)) as writer:
            in_parallel(range(0, file.size, writer.chunk_size), copy)
            writer.finish()

    def _reader(self) -> chunks.Files:
        return chunks.Files(self.folder, {"": self.file})


def repair(checkpoint: Checkpoint, spare: Checkpoint | None = None) -> bool:
    """Reads a checkpoint's shared files, and repairs those that are damaged.

    `spare` is another checkpoint that may hold twins. Returns True if there was damage and all of
    it is repaired, so that it is worth reading the checkpoint again.
    """
    damaged = [stored for stored in shared_files(checkpoint) if stored.damage()]
    repaired = [repair_file(stored, shared_files(spare)) for stored in damaged]
    return bool(repaired) and all(repaired)


def repair_file(suspect: StoredFile, spares: Iterable[StoredFile] = ()) -> bool:
    """Reads a file. If it is damaged, so may others in its directory be, and all are repaired.

    The twin is the first intact one among `spares`, which may lie anywhere, or else one of the
    directory's. Returns whether the file is intact now. Failures are logged, and not raised.
    """
    try:
        with _lock_for(str(suspect.folder.parent.path)):
            if damage := suspect.damage():
                with leasing(_checkpoint_of(suspect)):
                    _repair(suspect, damage, spares)
    except VanishedError:
        return False
    except (OSError, MilepostError) as error:
        logger.trouble("%s couldn't be checked or repaired: %s", suspect.location, error)
        return False
    return True


class SharedFileChecker:
    """Checks the files that a save shared without reading them, once that save comes to matter.

    That is when it is among the best, is pinned, or is one of a run's last.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._checked: set[str] = set()
        self._unrepaired: list[StoredFile] = []

    def check(self, saves: Iterable[KnownSave]) -> None:
        """Reads these saves' unchecked files, and repairs what it can. No save is read twice.

        It raises nothing, since a later save may yet supply a twin from the live tensors.
        """
        for save in saves:
            if save.save_id in self._checked or save.own_bytes == save.nbytes:
                continue
            with suppress(OSError):
                for stored in shared_files(checkpoint_at(self._root, save.step)):
                    is_unread = stored.sharing.unchecked or not stored.is_untouched()
                    if is_unread and not repair_file(stored):
                        self._unrepaired.append(stored)
                self._checked.add(save.save_id)

    def finish(self, saves: Iterable[KnownSave]) -> None:
        """Checks these saves at a run's end. Raises DamagedError for all that can't be repaired."""
        left, self._unrepaired = [s for s in self._unrepaired if not repair_file(s)], []
        self.check(saves)
        problems = []
        for stored in left + self._unrepaired:
            with suppress(OSError, VanishedError):
                _checkpoint_of(stored)
                problems.append(stored.damage())
        if any(problems):
            raise DamagedError("\n".join(dict.fromkeys(filter(None, problems))))


@functools.cache
def _lock_for(directory: str) -> threading.RLock:
    """A lock on repairs, since the writer's thread and the mirror's may find the same damage."""
    return threading.RLock()


def _repair(suspect: StoredFile, damage: str, spares: Iterable[StoredFile]) -> None:
    """Writes one new file, and shares it with each checkpoint that has the suspect's damage."""
    if suspect.folder.is_link():
        raise DamagedError("it belongs to another directory.")
    held = (s for found in newest_first(suspect.folder.parent) for s in shared_files(found))
    twins = [s for s in held if s.file.checksums == suspect.file.checksums]
    spares = [s for s in spares if s.file.checksums == suspect.file.checksums]
    probes = _damaged_chunks(suspect)
    # Under the name of a save that doesn't exist, the next writer clears what a kill leaves.
    fresh = suspect.folder / names.tensor_file("repair.0", names.new_id())
    try:
        twin, also_damaged = _copy_intact([*spares, *twins], probes, fresh)
        related = [s for s in twins if s.origin == suspect.origin and not s.folder.is_link()]
        others = [s for s in related if s.folder.path != suspect.folder.path and s.damage(probes)]
        # The suspect comes last, so that whoever found it finds it again after a kill.
        for damaged in [*reversed(others), suspect]:
            with suppress(VanishedError), leasing(_checkpoint_of(damaged)):
                _replace(damaged, fresh, twin)
    finally:
        fresh.remove()
    repaired = first_few([damaged.folder.name for damaged in [suspect, *others]])
    logger.trouble("%s It is repaired from %s, in %s.", damage, twin.location, repaired)
    for other in also_damaged:
        if other in twins:
            repair_file(other, [twin])


def _copy_intact(
    twins: list[StoredFile], probes: list[int], target: Location
) -> tuple[StoredFile, list[StoredFile]]:
    """Copies the first that is intact. Returns it, and those that showed damage of their own."""
    damaged: list[StoredFile] = []
    for twin in twins:
        if not twin.damage(probes):
            try:
                twin.copy_to(target)
                return twin, damaged
            except DamagedError:
                target.remove()
                damaged.append(twin)
                probes = probes + _damaged_chunks(twin)  # Its other names then fail quickly.
    raise DamagedError("it is damaged, and no checkpoint has an intact copy of it.")


def _replace(damaged: StoredFile, fresh: Location, twin: StoredFile) -> None:
    damaged.location.remove()
    try:
        fresh.share_as(damaged.location)
    except OSError:  # Some file systems have no links.
        twin.copy_to(damaged.location)
    damaged.folder.sync()


def _damaged_chunks(stored: StoredFile) -> list[int]:
    found = (index for index in range(len(stored.file.checksums)) if stored.damage([index]))
    return list(itertools.islice(found, _PROBED_CHUNKS))


def shared_files(checkpoint: Checkpoint | None) -> list[StoredFile]:
    """Returns a checkpoint's steady files, which saves can share. A damaged manifest gives none."""
    if not checkpoint or not checkpoint.save_id:
        return []
    files = checkpoint.manifest.files.values()
    return [StoredFile(checkpoint.location, file) for file in files if file.sharing]


def _checkpoint_of(stored: StoredFile) -> Checkpoint:
    found = find_manifest(stored.folder)
    if isinstance(found, Manifest) and stored.file.name in (f.name for f in found.files.values()):
        return Checkpoint.of(stored.folder, found)
    raise VanishedError(f"{stored.location} is no longer a checkpoint's.")
