"""What the layers above may ask of storage. Nothing here needs a rename or an append."""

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
        """Makes the contents durable."""

    def close(self) -> None:
        """Frees what is held, after `finish` or in its stead. Never raises."""


class BulkReader(Protocol):
    """Reads ranges of one file, from several threads at once."""

    size: int

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fills the aligned `buffer` from the aligned `offset`; fewer bytes only at the end."""

    def close(self) -> None: ...


class Log(Protocol):
    """A file that grows. Object stores keep it in segments."""

    def append(self, data: bytes) -> None:
        """Adds whole records. Readers see them within a few seconds."""

    def flush(self) -> None:
        """Makes what was appended visible and durable. Any thread may call it."""

    def close(self) -> None: ...


class LapsedLockError(LockedError):
    """A lock couldn't be renewed, which doesn't yet show that another writer has it."""


class Lock(Protocol):
    """Excludes other processes, and frees itself when its holder dies."""

    def acquire(self) -> bool:
        """Takes the lock, or returns False where a live process holds it."""

    def check(self) -> None:
        """Raises LockedError where the lock has been lost."""

    def release(self) -> None: ...


class Location(ABC):
    """A file or a folder. Failures are `OSError`s; `str()` gives a form without credentials."""

    parallelism: int
    """How many chunks are worth moving at once."""

    poll_seconds: float
    """How often it is reasonable to look for changes."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def path(self) -> Path | str:
        """What users get: a `Path`, or a URL without credentials."""

    @property
    @abstractmethod
    def address(self) -> str:
        """What another process passes to `locate`. It may hold credentials: never log it."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The folder's entries now, sorted; none where it is missing or is a file."""

    @abstractmethod
    def read(self, limit: int | None = None) -> bytes:
        """The whole file. One larger than `limit` raises `OSError(EFBIG)` unread."""

    @abstractmethod
    def write(self, data: bytes, *, durable: bool = True) -> None:
        """Replaces the file atomically, in a folder that `make_folder` has made."""

    @abstractmethod
    def touch(self) -> None:
        """Creates an empty file, which is durable after its folder's `sync`."""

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
        """Moves a folder. Where it can't be renamed, all of it is copied before any is deleted, so
        a kill leaves it whole in at least one of the two places."""

    @abstractmethod
    def share_as(self, target: Self) -> None:
        """Gives a new file this one's contents without sending them: a hard link, or a copy within
        the store. Either file can then be deleted alone. Raises where there are no hard links."""

    @abstractmethod
    def revision(self) -> str:
        """Changes when the file is written to. It costs one request, and reads no data."""

    @abstractmethod
    def clear_partial_writes(self) -> None:
        """Drops what killed writers left of unfinished writes in this folder."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """The room that is left, where there is a limit."""

    @abstractmethod
    def chunk_size(self, size: int) -> int:
        """That of the writer for a file of this size."""

    @abstractmethod
    def open_writer(self, size: int) -> BulkWriter: ...

    @abstractmethod
    def open_reader(self) -> BulkReader: ...

    @abstractmethod
    def open_log(self, start: bytes | Iterable[bytes] = b"") -> Log:
        """Replaces the log with one that holds `start`, and opens it for more.

        `start` may come in pieces of whole records, which may be read from the old log meanwhile.
        """

    @abstractmethod
    def log_pieces(self) -> Iterator[bytes]:
        """What `read_log` gives, a little at a time. A log that is replaced meanwhile may fail."""

    @abstractmethod
    def read_log(self) -> bytes:
        """All of a log, perhaps with a torn last record; empty where there is none."""

    @abstractmethod
    def lock(self) -> Lock: ...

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

    def write_text(self, text: str) -> None:
        self.write(escape_surrogates(text).encode())

    def write_record(self, record: dict[str, Any], *, durable: bool = True) -> None:
        data = json.dumps(record, indent=1).encode() + b"\n"
        require(
            len(data) <= _RECORD_LIMIT,
            f"{self} would have {len(data):,} bytes, and couldn't be read back above "
            f"{_RECORD_LIMIT:,}. Keep a long list in a file, and make its path the parameter.",
        )
        self.write(data, durable=durable)

    def read_record(self) -> dict[str, Any] | None:
        """A small JSON object; None where the file is missing or torn."""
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
