"""The open files of a `LocalLocation`: writers and readers of large files, and logs.

Large files use direct I/O where the file system accepts it, and the page cache elsewhere.
"""

import errno
import os
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from milepost.storage.disk import Disk
from milepost.storage.failures import is_unsupported, raising_storage_errors
from milepost.storage.location import ALIGNMENT, CHUNK_SIZE
from milepost.storage.retry import retrying_on_disk

_DIRECT = getattr(os, "O_DIRECT", 0)


def write_all(disk: Disk, descriptor: int, data: memoryview, offset: int) -> None:
    """Writes all of `data` at `offset`, however many system calls that takes."""
    while data:
        written = disk.write(descriptor, data, offset)
        data, offset = data[written:], offset + written


def read_all(disk: Disk, descriptor: int, buffer: memoryview, offset: int, wanted: int) -> int:
    """Reads into `buffer` until it has `wanted` bytes or the file ends, and returns the count.

    `buffer` may be longer than that, since direct I/O needs a length that is aligned.
    """
    done = 0
    while done < wanted and (count := disk.read(descriptor, buffer[done:], offset + done)):
        done += count
    return done


def reserve(descriptor: int, size: int, disk: Disk | None = None) -> bool:
    """Allocates `size` bytes for a file. Returns False if the system can't without writing them."""
    try:
        (disk or Disk()).allocate(descriptor, size)
    except OSError as error:
        if not is_unsupported(error):
            raise
        return False
    return sys.platform == "linux"


def open_for_reading(disk: Disk, path: str) -> tuple[int, int]:
    """Opens a regular file, and returns its descriptor and its size.

    A folder, a pipe or a device in its place raises FileNotFoundError, and is never waited on.
    """
    descriptor = disk.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = disk.stat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    except BaseException:
        disk.close(descriptor)
        raise
    return descriptor, status.st_size


class _DirectFile:
    """A buffered descriptor, and a direct one for as long as the file system accepts it.

    Direct I/O spares the copy into the page cache, and keeps the training data cached there.
    """

    def __init__(self, disk: Disk, path: str, buffered: int) -> None:
        self._disk = disk
        self._path = path
        self._buffered = buffered
        self._direct: int | None = None
        self._refused = not _DIRECT
        self._opening = threading.Lock()

    def _transfer(self, access: int, move: Callable[[int], int]) -> int:
        if not self._refused:
            try:
                with self._opening:
                    if self._direct is None:
                        self._direct = self._open_again(access | _DIRECT)
                return move(self._direct)
            except OSError as error:
                # A deleted file can't be opened again, but the first descriptor still works.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOENT):
                    raise
                self._refused = True
        return move(self._buffered)

    def _open_again(self, flags: int) -> int:
        descriptor = self._disk.open(self._path, flags)
        if os.fstat(descriptor).st_ino != os.fstat(self._buffered).st_ino:
            self._disk.close(descriptor)
            raise FileNotFoundError(errno.ENOENT, "Another file has its name by now", self._path)
        return descriptor

    def close(self) -> None:
        for descriptor in (self._direct, self._buffered):
            if descriptor is not None and descriptor >= 0:
                with suppress(OSError):
                    self._disk.close(descriptor)
        self._direct, self._buffered = None, -1


@raising_storage_errors
class LocalWriter(_DirectFile):
    """A `BulkWriter` that creates a local file of `size` bytes, and reserves its room at once."""

    chunk_size = CHUNK_SIZE

    def __init__(self, disk: Disk, path: str, size: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        super().__init__(disk, path, retrying_on_disk(lambda: disk.open(path, flags)))
        self._size = size
        try:
            # Writes into allocated space run side by side, and a full disk shows at once.
            reserve(self._buffered, size + -size % ALIGNMENT, disk)
        except OSError:
            self.close()
            raise

    def write(self, offset: int, data: memoryview) -> None:
        def move(descriptor: int) -> int:
            write_all(self._disk, descriptor, data, offset)
            return len(data)

        # Never tried again: the kernel may be reporting, just once, that earlier data was lost.
        self._transfer(os.O_WRONLY, move)

    def finish(self) -> None:
        self._disk.truncate(self._buffered, self._size)
        self._disk.fsync(self._buffered)


@raising_storage_errors
class LocalReader(_DirectFile):
    """A `BulkReader` of a local file, which opens it again if NFS says that its handle is stale."""

    def __init__(self, disk: Disk, path: str) -> None:
        descriptor, self.size = open_for_reading(disk, path)
        super().__init__(disk, path, descriptor)
        self._is_stale = False

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = min(len(buffer), self.size - offset)

        def move(descriptor: int) -> int:
            return read_all(self._disk, descriptor, buffer, offset, wanted)

        def attempt() -> int:
            if not self._is_stale:
                try:
                    return self._transfer(os.O_RDONLY, move)
                except OSError as error:
                    if error.errno == errno.ESTALE:
                        self._is_stale = True
                    raise
            # A stale descriptor stays so, and other threads may be using it.
            descriptor, _ = open_for_reading(self._disk, self._path)
            try:
                return move(descriptor)
            finally:
                self._disk.close(descriptor)

        return retrying_on_disk(attempt)


@raising_storage_errors
class LocalLog:
    """A `Log` that appends to an existing local file of `size` bytes."""

    def __init__(self, disk: Disk, path: str, size: int) -> None:
        self._disk = disk
        self._path = path
        self._descriptor = retrying_on_disk(lambda: disk.open(path, os.O_WRONLY))
        self._size = self._durable_size = size

    def append(self, data: bytes) -> None:
        # After a failure, the next record overwrites whatever part of this one was written.
        write_all(self._disk, self._descriptor, memoryview(data), self._size)
        self._size += len(data)

    def flush(self) -> None:
        if (size := self._size) > self._durable_size and self._descriptor >= 0:
            self._disk.fsync(self._descriptor)
            self._durable_size = size

    def close(self) -> None:
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            self._disk.close(descriptor)
