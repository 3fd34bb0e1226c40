"""The system calls behind local storage, in one place, so that tests can fail or record each."""

import ctypes
import errno
import functools
import os
import shutil
import sys
from collections.abc import Callable

from milepost.storage.failures import is_unsupported


class Disk:
    """The operating system's file calls, with no retries. Each raises `OSError` as `os` does."""

    def open(self, path: str, flags: int) -> int:
        """Opens a file with `os.O_*` flags, and returns a descriptor that `exec` closes."""
        return os.open(path, flags | os.O_CLOEXEC, 0o666)

    def close(self, descriptor: int) -> None:
        """Closes a descriptor, which is freed even if this raises."""
        os.close(descriptor)

    def stat(self, target: str | int) -> os.stat_result:
        """Returns the status of a descriptor or a path, following symbolic links."""
        return os.stat(target)

    def lstat(self, path: str) -> os.stat_result:
        """Returns the status of a path, or of the symbolic link that it is."""
        return os.lstat(path)

    def read(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        """Reads into `buffer` from `offset`, and returns the count, which may be short."""
        return os.preadv(descriptor, [buffer], offset)

    def write(self, descriptor: int, data: memoryview, offset: int) -> int:
        """Writes `data` at `offset`, and returns the count, which may be short."""
        return os.pwrite(descriptor, data, offset)

    def allocate(self, descriptor: int, size: int) -> None:
        """Reserves the file's first `size` bytes on Linux, and does nothing elsewhere."""
        # `posix_fallocate` would write to every block where the file system can't allocate.
        while sys.platform == "linux" and _fallocate()(descriptor, 0, 0, size):
            if (number := ctypes.get_errno()) != errno.EINTR:
                raise OSError(number, os.strerror(number))

    def truncate(self, descriptor: int, size: int) -> None:
        """Sets the file's size."""
        os.ftruncate(descriptor, size)

    def fsync(self, descriptor: int) -> None:
        """Makes a file's contents, or a folder's entries, durable."""
        if sys.platform == "darwin":  # On macOS, fsync doesn't flush the drive's own cache.
            import fcntl

            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if not is_unsupported(error, errno.ENOTTY):  # SMB answers with ENOTTY.
                    raise
        os.fsync(descriptor)

    def rename(self, source: str, target: str) -> None:
        """Renames a file or a folder atomically, replacing any file at `target`."""
        os.replace(source, target)

    def link(self, source: str, target: str) -> None:
        """Makes `target` a hard link to `source`."""
        os.link(source, target)

    def unlink(self, path: str) -> None:
        """Removes a file or a symbolic link."""
        os.unlink(path)

    def mkdir(self, path: str) -> None:
        """Creates one folder, whose parent must exist."""
        os.mkdir(path)

    def rmdir(self, path: str) -> None:
        """Removes an empty folder."""
        os.rmdir(path)

    def listdir(self, path: str) -> list[str]:
        """Lists a folder's entries, in no particular order."""
        return os.listdir(path)

    def free_bytes(self, path: str) -> int:
        """Returns the room that an ordinary user has left on the path's file system."""
        return shutil.disk_usage(path).free


@functools.cache
def _fallocate() -> Callable[[int, int, int, int], int]:
    call = ctypes.CDLL(None, use_errno=True).fallocate
    call.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return call
