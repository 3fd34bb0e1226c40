"""The interface of storage: `Location`, and the writers, readers, logs and locks that it opens.

It asks only for what a disk and an object store can both do. A file is replaced whole, a folder may
have to be copied in order to be moved, and a log may lie in several objects.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, Self

from milepost.errors import LockedError, require
from milepost.scrubbing import escape_surrogates

ALIGNMENT = 4096
"""Direct I/O needs addresses, offsets and lengths that are multiples of this."""

CHUNK_SIZE = 8 << 20
"""How much of a large file is written at a time, unless a store needs larger parts."""

LOG_PIECE_BYTES = 1 << 20
"""The most that `Location.log_pieces` gives at a time."""

_RECORD_LIMIT = 256 << 20


class BulkWriter(Protocol):
    """Writes one large new file, in chunks, from several threads at once."""

    chunk_size: int

    def write(self, offset: int, data: memoryview) -> None:
        """Writes the chunk at `offset`, a multiple of `chunk_size`.

        `data` is aligned, so the last chunk's padding reaches past the file's size and is dropped.
        """

    def finish(self) -> None:
        """Makes the contents durable, once every chunk has been written."""

    def close(self) -> None:
        """Frees what is held, after `finish` or instead of it. It never raises."""


class BulkReader(Protocol):
    """Reads ranges of one file, from several threads at once."""

    size: int

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fills `buffer` from `offset`, and returns the count, which is short only at the end.

        The offset, and the buffer's address and length, must be multiples of `ALIGNMENT`.
        """

    def close(self) -> None:
        """Frees what is held, once no thread is reading."""


class Log(Protocol):
    """A file that is open for appending. Object stores keep it in segments."""

    def append(self, data: bytes) -> None:
        """Adds whole records. Readers see them within a few seconds."""

    def flush(self) -> None:
        """Makes what was appended visible and durable. Any thread may call it."""

    def close(self) -> None:
        """Frees what is held. Readers see all that was appended, but only `flush` syncs it."""


class LapsedLockError(LockedError):
    """A lock couldn't be renewed in time, which doesn't yet show that another writer has it."""


class Lock(Protocol):
    """A lock that excludes other processes, and frees itself when its holder dies."""

    def acquire(self) -> bool:
        """Takes the lock and returns True, or returns False if a live process holds it.

        Telling a live holder from a dead one may take until its next heartbeat, or until it
        expires.
        """

    def check(self) -> None:
        """Raises LockedError if the lock has been lost. Call it before a commit or a deletion."""

    def release(self) -> None:
        """Frees the lock, if this process holds it."""


class Location(ABC):
    """A file or a folder, on a disk or in an object store, which needn't exist yet.

    `location / name` is an entry of a folder, and `str()` gives a form without credentials.
    Failures are `OSError`s, and those that tend to pass have been retried already.
    """

    parallelism: int
    """How many chunks are worth moving at once."""

    poll_seconds: float
    """How often it is reasonable to look for changes."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def parent(self) -> Self:
        """The folder that holds this location."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The last part of the path."""

    @property
    @abstractmethod
    def path(self) -> Path | str:
        """The form that users get: a `Path`, or a URL without credentials."""

    @property
    @abstractmethod
    def address(self) -> str:
        """What another process passes to `locate`. It may hold credentials: never log it."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether there is a file, a folder or a log here now."""

    @abstractmethod
    def names(self) -> list[str]:
        """Lists the folder's entries, sorted. A missing folder and a file have none."""

    @abstractmethod
    def read(self, limit: int | None = None) -> bytes:
        """Returns the whole file, or raises `OSError(EFBIG)` if it has over `limit` bytes."""

    @abstractmethod
    def write(self, data: bytes, *, durable: bool = True) -> None:
        """Replaces the file atomically, in a folder that `make_folder` has made.

        Without `durable` it isn't synced, so a power loss may undo the write or tear the file.
        """

    @abstractmethod
    def touch(self) -> None:
        """Creates an empty file if there is none. It is durable after its folder's `sync`."""

    @abstractmethod
    def make_folder(self) -> None:
        """Creates the folder and its parents, durably."""

    @abstractmethod
    def sync(self) -> None:
        """Makes the folder's entries durable."""

    @abstractmethod
    def remove(self) -> None:
        """Removes the file, if it is there."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Removes the folder, if it is there and empty."""

    @abstractmethod
    def move_to(self, target: Self) -> None:
        """Moves a folder or a file to `target`, in the same file system or store.

        Where it can't be renamed, all of it is copied before any is deleted, so a kill leaves it
        whole in at least one of the two places.
        """

    @abstractmethod
    def share_as(self, target: Self) -> None:
        """Gives the new file `target` this one's contents, without sending them.

        That is a hard link on a disk, and a copy within the store elsewhere. Either file can then
        be deleted alone. On a disk without hard links, the error is one of
        `failures.lacks_hard_links`.
        """

    @abstractmethod
    def revision(self) -> str:
        """Returns a text that changes when the file is written to, for one request and no data."""

    @abstractmethod
    def clear_partial_writes(self) -> None:
        """Drops what killed writers left of unfinished writes in this folder."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Returns the room that is left on this folder's disk, or None for an object store."""

    @abstractmethod
    def chunk_size(self, size: int) -> int:
        """Returns the `chunk_size` that `open_writer` would use for a file of `size` bytes."""

    @abstractmethod
    def open_writer(self, size: int) -> BulkWriter:
        """Starts a new file of exactly `size` bytes. The name must not be in use."""

    @abstractmethod
    def open_reader(self) -> BulkReader:
        """Opens the file for reading in ranges. Raises FileNotFoundError if it is missing."""

    @abstractmethod
    def open_log(self, start: bytes | Iterable[bytes] = b"") -> Log:
        """Replaces the log with one that holds `start`, and opens it for more.

        `start` may come in pieces of whole records, which may be read from the old log meanwhile.
        """

    @abstractmethod
    def log_pieces(self) -> Iterator[bytes]:
        """Yields what `read_log` returns, in pieces. A log that is replaced meanwhile may fail."""

    @abstractmethod
    def read_log(self) -> bytes:
        """Returns all of a log, whose last record may be torn. A missing log is empty."""

    @abstractmethod
    def lock(self) -> Lock:
        """Returns the lock of this name, which has yet to be acquired."""

    def is_link(self) -> bool:
        """Whether this is a symbolic link, which `remove` removes without touching its target."""
        return False

    def sync_ancestors(self) -> None:
        """Makes the whole path to this folder durable, whoever made it."""
        return

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def files(self) -> list[str]:
        """Lists the files in this folder and in those below it, by their paths from here."""
        return [
            f"{name}/{inner}" if is_folder else name
            for name, is_folder in self._entries().items()
            for inner in ((self / name).files() if is_folder else [""])
        ]

    def sync_file(self) -> None:
        """Makes durable a file that another library has written."""
        return

    def copy_to(self, target: Self) -> None:
        """Replaces `target`, which may be this file, with a copy, atomically and durably."""
        target.parent.make_folder()
        try:
            self._copy_file(target)
        except FileNotFoundError:  # Another run that shares the folder may have cleared its litter.
            self._copy_file(target)
        target.parent.sync()

    def remove_tree(self) -> None:
        """Removes whatever is here: a file, a link but not its target, or a whole folder."""
        if not self.is_link():
            self._remove_tree()
        self.remove()

    def write_text(self, text: str) -> None:
        """Replaces the file with UTF-8 text, atomically and durably."""
        self.write(escape_surrogates(text).encode())

    def write_record(self, record: dict[str, Any], *, durable: bool = True) -> None:
        """Replaces the file with a JSON object. One too large to read back is a UsageError."""
        data = json.dumps(record, indent=1).encode() + b"\n"
        require(
            len(data) <= _RECORD_LIMIT,
            f"{self} would have {len(data):,} bytes, and couldn't be read back above "
            f"{_RECORD_LIMIT:,}. Keep a long list in a file, and make its path the parameter.",
        )
        self.write(data, durable=durable)

    def read_record(self) -> dict[str, Any] | None:
        """Returns the file's JSON object, or None if the file is missing or holds anything else."""
        try:
            record = json.loads(self.read(_RECORD_LIMIT))
        except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            return None
        return record if isinstance(record, dict) else None

    @abstractmethod
    def _entries(self) -> dict[str, bool]:
        """Whether it is a folder, for each of the folder's `names`."""

    @abstractmethod
    def _copy_file(self, target: Self) -> None:
        """Copies this file durably, and without a hard link."""

    def _move_by_copying(self, target: Self) -> None:
        # Moving the files one by one would let a kill split a checkpoint between two folders.
        self._copy_tree(target)
        self._remove_tree()

    def _copy_tree(self, target: Self) -> None:
        target.make_folder()
        for name, is_folder in self._entries().items():
            if is_folder:
                (self / name)._copy_tree(target / name)
            else:
                (self / name)._copy_file(target / name)
        target.sync()

    def _remove_tree(self) -> None:
        for name, is_folder in self._entries().items():
            if is_folder and not (self / name).is_link():
                (self / name)._remove_tree()
            else:
                (self / name).remove()
        self.clear_partial_writes()
        self.remove_if_empty()
