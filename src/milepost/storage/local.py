"""`Location` for a local or network file system.

A file is replaced by writing a temporary one beside it and renaming that. Operations that start
from a path are retried when a network file system stumbles. Open files are in `local_files`, and
the lock is in `local_lock`.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from milepost.storage.disk import Disk
from milepost.storage.failures import (
    is_unsupported,
    raising_storage_errors,
    refusing_without_renames,
)
from milepost.storage.local_files import (
    LocalLog,
    LocalReader,
    LocalWriter,
    open_for_reading,
    read_all,
    write_all,
)
from milepost.storage.local_lock import LocalLock
from milepost.storage.location import LOG_PIECE_BYTES, Location
from milepost.storage.retry import repeatable, retrying_on_disk

_PARTIAL = re.compile(r"\.milepost-[0-9a-f]{16}\.partial")
_NO_FOLDER_RENAME = (errno.EMFILE, errno.ENOTEMPTY, errno.EPERM, errno.EXDEV)
"""How a file system refuses to rename a full folder. gcsfuse says EMFILE, and overlayfs EXDEV."""
_DISK = Disk()


@raising_storage_errors
class LocalLocation(Location):
    """A file or a folder at an absolute `path`, whose system calls go through `disk`."""

    parallelism = 4
    poll_seconds = 0.1

    def __init__(self, path: str, disk: Disk = _DISK) -> None:
        self._path = path
        self._disk = disk

    def __truediv__(self, name: str) -> Self:
        return type(self)(os.path.join(self._path, name), self._disk)

    def __str__(self) -> str:
        """The path as its user would type it: relative, where it is below the working directory."""
        with suppress(OSError):
            return self._path.removeprefix(os.getcwd() + os.sep)
        return self._path

    @property
    def parent(self) -> Self:
        return type(self)(os.path.dirname(self._path), self._disk)

    @property
    def name(self) -> str:
        return os.path.basename(self._path)

    @property
    def path(self) -> Path:
        return Path(self._path)

    @property
    def address(self) -> str:
        return self._path

    @repeatable
    def exists(self) -> bool:
        try:
            self._disk.stat(self._path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @repeatable
    def is_link(self) -> bool:
        try:
            return stat.S_ISLNK(self._disk.lstat(self._path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return False

    @repeatable
    def names(self) -> list[str]:
        try:
            entries = self._disk.listdir(self._path)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(name for name in entries if not _PARTIAL.fullmatch(name))

    @repeatable
    def read(self, limit: int | None = None) -> bytes:
        descriptor, size = open_for_reading(self._disk, self._path)
        try:
            if limit is not None and size > limit:
                raise OSError(errno.EFBIG, f"Larger than {limit:,} bytes", self._path)
            data = memoryview(bytearray(size))
            return bytes(data[: read_all(self._disk, descriptor, data, 0, size)])
        finally:
            self._disk.close(descriptor)

    def write(self, data: bytes, *, durable: bool = True) -> None:
        try:
            self._replace(data, durable)
        except FileNotFoundError:  # The directory's writer may have taken our file for litter.
            self._replace(data, durable)
        if durable:
            self.parent.sync()

    @repeatable
    def _replace(self, data: bytes, durable: bool) -> None:
        self._replace_once([data], durable)

    def _replace_once(self, pieces: Iterable[bytes], durable: bool) -> int:
        """Writes the pieces to a temporary file, renames that into place, and returns its size."""
        size = 0
        partial = (self.parent / f".milepost-{os.urandom(8).hex()}.partial")._path
        descriptor = self._disk.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            try:
                for data in pieces:
                    write_all(self._disk, descriptor, memoryview(data), size)
                    size += len(data)
                if durable:
                    self._disk.fsync(descriptor)
            finally:
                self._disk.close(descriptor)
            with refusing_without_renames(str(self.parent), "files"):
                self._disk.rename(partial, self._path)
        except BaseException:
            with suppress(OSError):
                self._disk.unlink(partial)
            raise
        return size

    @repeatable
    def touch(self) -> None:
        self._disk.close(self._disk.open(self._path, os.O_WRONLY | os.O_CREAT))

    def make_folder(self) -> None:
        try:
            self._create()
        except FileNotFoundError:
            self.parent.make_folder()
            self._create()
        # Sync even if the folder was there, since its maker may have been killed before its sync.
        with suppress(PermissionError):
            self.parent.sync()

    @repeatable
    def _create(self) -> None:
        try:
            self._disk.mkdir(self._path)
        except FileExistsError:
            if not stat.S_ISDIR(self._disk.stat(self._path).st_mode):
                raise NotADirectoryError(errno.ENOTDIR, "Not a directory", self._path) from None

    @repeatable
    def sync(self) -> None:
        descriptor = self._disk.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._disk.fsync(descriptor)
        except OSError as error:
            if not is_unsupported(error):  # Some file systems can't sync a folder.
                raise
        finally:
            self._disk.close(descriptor)

    @repeatable
    def sync_file(self) -> None:
        descriptor, _ = open_for_reading(self._disk, self._path)
        try:
            self._disk.fsync(descriptor)
        finally:
            self._disk.close(descriptor)

    @repeatable
    def sync_ancestors(self) -> None:
        device = self._disk.stat(self._path).st_dev
        for ancestor in map(str, Path(os.path.realpath(self._path)).parents):
            with suppress(PermissionError):
                if self._disk.stat(ancestor).st_dev != device:  # Beyond the mount point.
                    return
                type(self)(ancestor, self._disk).sync()

    @repeatable
    def remove(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self._disk.unlink(self._path)

    @repeatable
    def remove_if_empty(self) -> None:
        try:
            self._disk.rmdir(self._path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise

    def move_to(self, target: Self) -> None:
        try:
            retrying_on_disk(lambda: self._disk.rename(self._path, target._path))
        except OSError as error:
            if not is_unsupported(error, *_NO_FOLDER_RENAME) or self.is_link() or target.exists():
                raise
            self._move_by_copying(target)
        target.parent.sync()

    def _entries(self) -> dict[str, bool]:
        return {name: os.path.isdir((self / name)._path) for name in self.names()}

    def _copy_file(self, target: Self) -> None:
        target._replace_once(self.log_pieces(), durable=True)

    @repeatable
    def share_as(self, target: Self) -> None:
        self._disk.link(self._path, target._path)

    @repeatable
    def revision(self) -> str:
        status = self._disk.stat(self._path)
        return f"{status.st_size}:{status.st_mtime_ns}"

    @repeatable
    def clear_partial_writes(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in self._disk.listdir(self._path):
                if _PARTIAL.fullmatch(name):
                    (self / name).remove()

    @repeatable
    def free_bytes(self) -> int:
        return self._disk.free_bytes(self._path)

    def chunk_size(self, size: int) -> int:
        return LocalWriter.chunk_size

    def open_writer(self, size: int) -> LocalWriter:
        return LocalWriter(self._disk, self._path, size)

    @repeatable
    def open_reader(self) -> LocalReader:
        return LocalReader(self._disk, self._path)

    def open_log(self, start: bytes | Iterable[bytes] = b"") -> LocalLog:
        if isinstance(start, bytes):
            self.write(start)
            return LocalLog(self._disk, self._path, len(start))
        size = self._replace_once(start, durable=True)
        self.parent.sync()
        return LocalLog(self._disk, self._path, size)

    def log_pieces(self) -> Iterator[bytes]:
        try:
            descriptor, size = retrying_on_disk(lambda: open_for_reading(self._disk, self._path))
        except FileNotFoundError:
            return
        try:
            buffer, done = memoryview(bytearray(min(size, LOG_PIECE_BYTES))), 0
            read = repeatable(self._disk.read)
            while done < size and (count := read(descriptor, buffer, done)):
                done += count
                yield bytes(buffer[:count])
        finally:
            self._disk.close(descriptor)

    def read_log(self) -> bytes:
        try:
            return self.read()
        except FileNotFoundError:
            return b""

    def lock(self) -> LocalLock:
        return LocalLock(self._path)
