"""Serves ranks that don't see rank 0's directory, since their nodes have disks of their own.

Such a rank is *apart*. It writes its files to a folder of its own, and sends them to rank 0 before
the manifest is written. So rank 0 has an ordinary, whole directory, and the other nodes hold
nothing that a resume needs. Taking a rank for apart by mistake costs only time.
"""

import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from milepost.checkpoint.checkpoint import checkpoint_at
from milepost.checkpoint.directory.keep_rules import Donors
from milepost.checkpoint.directory.recovery import patience
from milepost.checkpoint.directory.repair import repair_file, shared_files
from milepost.checkpoint.directory.view import DirectoryView
from milepost.checkpoint.format import chunks, names
from milepost.checkpoint.format.manifest import File, Manifest, checksum
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.layouts.native import find_manifest
from milepost.checkpoint.save.dedup import REMEMBERED_SAVES
from milepost.errors import SaveError, first_few, require
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.storage import Location

logger = Logger(__name__)

_PREFIX = "rank."
_VISIBILITY_SECONDS = 1.0


class Nodes:
    """One rank's view of which ranks share a disk, and the means to move files between disks.

    All ranks call the methods that take `ranks` together.
    """

    def __init__(self, root: Location) -> None:
        self._root, self._pid = root, os.getpid()
        self.writing_root = self.reading_root = root
        """Where this rank writes its files, and where it finds a checkpoint to resume."""
        self.is_apart = False
        """Whether this rank can't see rank 0's directory."""
        self._leaders: list[int] = []
        """The lowest rank of each node that is apart."""
        self._apart: list[int] = []
        self._own: Location | None = None
        self._is_leader = False
        self._opening = ""
        self._steady: deque[set[str]] = deque(maxlen=REMEMBERED_SAVES)
        """For each recent save, the names of this rank's files that a later one may share."""

    def find_disks(self, ranks: Ranks, opening: str) -> None:
        """Finds out which ranks share a disk, by which of the others' folders each can see.

        `opening` is the writer's id, which tells these folders from those of an earlier start.
        """
        if ranks.size == 1 or not isinstance(self._root.path, Path):
            return
        self._opening = opening
        ranks.on_rank_zero(lambda: self._make_own_folder(0))
        self.is_apart = not ranks.together(lambda: self._sees_rank_zero(_VISIBILITY_SECONDS))
        self._apart = [rank for rank, apart in enumerate(ranks.exchange(self.is_apart)) if apart]
        if not self._apart:
            self.close()
            return
        ranks.together(lambda: self._make_own_folder(ranks.rank) if self.is_apart else None)
        leader = None
        if self.is_apart:
            leader = next(rank for rank in self._apart if self._folder_of(rank).exists())
            self.writing_root = self._folder_of(ranks.rank)
            self.reading_root = self._folder_of(leader) / "resumed"
        self._is_leader = leader == ranks.rank
        self._leaders = sorted({rank for rank in ranks.exchange(leader) if rank is not None})

    @property
    def share_a_disk(self) -> bool:
        """Whether all ranks see rank 0's directory, on a disk."""
        return not self._apart and isinstance(self._root.path, Path)

    def require_shared_directory(self, ranks: Ranks) -> None:
        """Raises UsageError if a rank can't see rank 0's directory, even after a wait.

        Without a mirror, a disk for each node is more likely a mistake than a plan.
        """
        if self._apart:
            views = ranks.exchange(self._sees_rank_zero(patience()))
            blind = [str(rank) for rank, sees in enumerate(views) if not sees]
            require(
                not blind,
                f"The ranks see different directories at {self._root}: what rank 0 writes "
                f"there doesn't show on rank {first_few(blind)}. Use a file system that all nodes "
                "share, or give a mirror, with which each node can have a disk of its own.",
            )

    def warn_of_later_step(self, resumed: int | None) -> None:
        """Warns if this node's own disk has a later step than the one that was resumed."""
        with suppress(OSError):
            held = DirectoryView(self._root).newest_step() if self._is_leader else None
            if held is not None and (resumed is None or held > resumed):
                logger.trouble(
                    "%s has step %d on this node, but the run resumes from step %d, since only "
                    "rank 0's directory and the mirror count. Did rank 0 run on this node before? "
                    "Starting in that order again uses its steps, until the next save.",
                    *(self._root, held, resumed or 0),
                )

    @contextmanager
    def staging(self, step: int) -> Iterator[None]:
        """Wraps one save. Of an apart rank's files, it keeps those that a later save may share."""
        if not self.is_apart:
            yield
            return
        if self._is_leader:
            _remove_tree(self.reading_root)
        with suppress(OSError):  # The writing then fails, at a point where all ranks hear of it.
            (self.writing_root / names.folder_name(step)).make_folder()
        try:
            yield
        finally:
            kept = set[str]().union(*self._steady)
            with suppress(OSError):
                for other in names.steps_in(self.writing_root.names()):
                    folder = self.writing_root / names.folder_name(other)
                    for name in set(folder.names()) - kept:
                        (folder / name).remove()
                    folder.remove_if_empty()

    def gather(
        self, ranks: Ranks, folder: Location, files: Mapping[str, File], donors: Donors
    ) -> None:
        """Puts every rank's files in rank 0's folder, checked and durable."""
        if not self._apart:
            return
        offers = ranks.collect(list(files.values()) if self.is_apart else [])
        wanted = ranks.on_rank_zero(lambda: self._link_unchanged(folder, offers, donors))

        def move() -> None:
            with _Relay(ranks, folder) as relay:
                for rank, name in wanted:
                    if ranks.is_rank_zero:
                        [file] = (file for file in offers[rank] if file.name == name)
                        relay.move(name, file.size, rank, None, file.checksums)
                    elif ranks.rank == rank:
                        [file] = (file for file in files.values() if file.name == name)
                        relay.move(name, file.size, None, 0)

        ranks.together(move)
        self._steady.append({file.name for file in files.values() if file.sharing})

    def distribute(self, ranks: Ranks, step: int) -> None:
        """Copies a step's folder to `reading_root` on every node, each passing it to the next."""
        if not self._apart:
            return
        folder, chain = self.reading_root / names.folder_name(step), [0, *self._leaders]

        def prepare() -> None:
            if self._is_leader:
                _remove_tree(self.reading_root)
                folder.make_folder()

        def move() -> None:
            if ranks.rank in chain:
                place = chain.index(ranks.rank)
                source, target = [None, *chain][place], [*chain, None][place + 1]
                with _Relay(ranks, folder, _attached_in(folder)) as relay:
                    for name, size in sizes.items():
                        relay.move(name, size, source, target)

        ranks.together(prepare)
        sizes = ranks.on_rank_zero(lambda: _sizes_in(folder))
        ranks.together(move)

    def close(self) -> None:
        """Removes this rank's own folder."""
        own, self._own = self._own, None
        if own and os.getpid() == self._pid:
            _remove_tree(own)

    def _folder_of(self, rank: int) -> Location:
        return names.store_of(self._root) / f"{_PREFIX}{self._opening}.{rank}"

    def _make_own_folder(self, rank: int) -> None:
        own = self._own = self._folder_of(rank)
        try:
            for name in own.parent.names():
                if name.startswith(_PREFIX) and not name.startswith(f"{_PREFIX}{self._opening}"):
                    _remove_tree(own.parent / name)
            own.make_folder()
        except OSError as error:
            raise SaveError(f"{self._root} can't be opened for saving: {error}") from error

    def _sees_rank_zero(self, seconds: float) -> bool:
        first, deadline = self._folder_of(0), time.monotonic() + seconds
        while not first.exists():
            if time.monotonic() > deadline:
                return False
            with suppress(OSError):  # This makes an NFS client forget that a parent was missing.
                first.parent.make_folder()
            time.sleep(self._root.poll_seconds)
        return True

    def _link_unchanged(
        self, folder: Location, offers: Sequence[list[File]], donors: Donors
    ) -> list[tuple[int, str]]:
        """Shares what the rank has shared. Returns the files whose bytes must come, by rank."""
        held = {
            (earlier.sharing.content, earlier.sharing.origin): earlier
            for step in donors.steps
            for earlier in shared_files(checkpoint_at(self._root, step))
        }

        def link(file: File) -> bool:
            sharing = file.sharing
            if not sharing or not (earlier := held.get((sharing.content, sharing.origin))):
                return False
            with suppress(OSError):
                # Whenever the rank has checked its copy, this one is due too.
                if sharing.unchecked or repair_file(earlier):
                    earlier.link_to(folder / file.name)
                    return True
            return False

        return [(rank, f.name) for rank, files in enumerate(offers) for f in files if not link(f)]


class _Relay:
    """Moves files from rank to rank.

    A disk's failure is raised only at the end of the `with` block, since the other side waits for
    every chunk. `elsewhere` has the files that don't lie in `folder`, by their names there.
    """

    def __init__(
        self, ranks: Ranks, folder: Location, elsewhere: Mapping[str, Location] | None = None
    ) -> None:
        self._ranks, self._folder, self._elsewhere = ranks, folder, elsewhere or {}
        self._scratch = chunks.Scratch()
        self._failure: OSError | None = None

    def __enter__(self) -> "_Relay":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._failure and not error:
            raise SaveError(
                f"The files of {self._folder} couldn't pass between the nodes: {self._failure}"
            ) from self._failure

    def move(
        self,
        name: str,
        size: int,
        source: int | None,
        target: int | None,
        checksums: Sequence[str] = (),
    ) -> None:
        """Reads the file, or else writes what `source` sends. Then sends it on to any `target`."""
        file, step = self._elsewhere.get(name, self._folder / name), self._folder.chunk_size(size)
        with ExitStack() as stack, self._scratch.lent(min(size, step)) as memory:
            reader = writer = None
            with self._deferring():
                if source is not None and "/" in name:
                    file.parent.make_folder()
                if source is None:
                    reader = stack.enter_context(closing(file.open_reader()))
                elif size:
                    writer = stack.enter_context(closing(file.open_writer(size)))
                else:
                    file.touch()
            for index, start in enumerate(range(0, size, step)):
                count = min(step, size - start)
                padded = memoryview(memory)[: aligned(count)]
                if reader:
                    self._attempt(reader.read_into, start, padded)
                if source is not None:
                    self._ranks.receive(padded[:count], source)
                if target is not None:
                    self._ranks.send(padded[:count], target)
                if checksums and checksum(padded[:count]) != checksums[index]:
                    self._failure = self._failure or OSError(f"{name} didn't arrive intact")
                if writer:
                    self._attempt(writer.write, start, padded)
            if writer:
                self._attempt(writer.finish)

    def _attempt(self, action: Callable[..., object], *arguments: object) -> None:
        if not self._failure:
            with self._deferring():
                action(*arguments)

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error


def _sizes_in(folder: Location) -> dict[str, int]:
    """The sizes of the files that say whether a save is in this folder, and what it holds."""
    listing, sizes = folder.names(), {}
    wanted = [m.name for m in names.members(listing) if m.kind in ("tensors", "unfinished")]
    files = _attached_in(folder) | {name: folder / name for name in (*wanted, names.MANIFEST)}
    for name, file in files.items():
        with suppress(FileNotFoundError), closing(file.open_reader()) as reader:
            sizes[name] = reader.size
    return sizes


def _attached_in(folder: Location) -> dict[str, Location]:
    """Where a checkpoint's attached files lie, by their paths at home."""
    if not isinstance(found := find_manifest(folder), Manifest):
        return {}
    files = (file for file in found.files.values() if file.is_attached)
    return {f"{found.home.name}/{file.name}": chunks.locate_file(folder, file) for file in files}


def _remove_tree(folder: Location) -> None:
    shutil.rmtree(folder.path, ignore_errors=True)
