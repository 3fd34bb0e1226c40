"""Disks that fail, stall or count, behind real files."""

import errno
import os
import threading
from collections import Counter

from milepost.storage.disk import Disk
from milepost.storage.local import LocalLocation
from tests.waiting import PATIENCE

OPERATIONS = [name for name in vars(Disk) if not name.startswith("_")]


class WatchedDisk(Disk):
    """Calls `before` ahead of every operation. It skips real syncs, which only cost time here."""

    def __init__(self, before=None):
        self.paths = {}
        if before:
            self.before = before
        for name in OPERATIONS:
            setattr(self, name, self._watched(name, getattr(self, name)))

    def at(self, path):
        return LocalLocation(str(path), self)

    def before(self, operation, path, *arguments):
        pass

    def open(self, path, flags):
        descriptor = super().open(path, flags)
        self.paths[descriptor] = path
        return descriptor

    def fsync(self, descriptor):
        pass

    def _watched(self, name, operation):
        def watched(target, *arguments):
            try:
                self.before(name, self.paths.get(target, target), *arguments)
            except OSError:
                if name == "close":  # The kernel frees a descriptor even where it reports an error.
                    os.close(target)
                raise
            return operation(target, *arguments)

        return watched


def quick(path):
    return WatchedDisk().at(path)


def error(code):
    return OSError(code, os.strerror(code))


class FailingDisk(WatchedDisk):
    """Fails its n-th operation on a path that has `within`, and perhaps all later ones."""

    def __init__(self, n, *, for_good, within=""):
        super().__init__()
        self.left, self.for_good, self.failed = n, for_good, []
        self._within, self._counting = within, threading.Lock()

    def before(self, operation, path, *arguments):
        if threading.current_thread().name == "milepost-heartbeat":
            return
        if self._within not in path and not self.failed:
            return
        with self._counting:
            self.left -= 1
            if self.left == -1 or (self.for_good and self.left < 0):
                self.failed.append((operation, path))
                raise error(errno.EIO)


class FillingDisk(WatchedDisk):
    """Takes no more data while `full` is set."""

    full = False

    def before(self, operation, path, *arguments):
        if self.full and operation in ("allocate", "write"):
            raise error(errno.ENOSPC)


class StallingDisk(WatchedDisk):
    """Holds the operations that `matches` picks, from `stall` until `release`."""

    def __init__(self, matches=lambda operation, path: path.endswith(".safetensors")):
        super().__init__()
        self._matches = matches
        self._reached, self._open = threading.Event(), threading.Event()
        self._open.set()

    def stall(self):
        self._reached.clear()
        self._open.clear()

    def wait_until_stalled(self):
        assert self._reached.wait(PATIENCE)

    def release(self):
        self._open.set()

    def before(self, operation, path, *arguments):
        if not self._open.is_set() and self._matches(operation, path):
            self._reached.set()
            assert self._open.wait(PATIENCE)


class CountingDisk(WatchedDisk):
    """Counts the bytes read from each part's files."""

    def __init__(self):
        super().__init__()
        self.bytes_read = Counter()
        self._counting = threading.Lock()

    def read(self, descriptor, buffer, offset):
        count = super().read(descriptor, buffer, offset)
        with self._counting:
            self.bytes_read[os.path.basename(self.paths[descriptor]).partition(".")[0]] += count
        return count
