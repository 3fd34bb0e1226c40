"""Records a disk's changes, and shows what a power loss after any one of them may leave.

A file's data is safe once the file is synced, and a name once its folder is. Of the rest, any
subset may have reached the disk. That is all that POSIX promises, and less than ext4 or XFS give.
"""

import itertools
import os
import threading
from collections import defaultdict
from typing import Any, NamedTuple

from tests.checkpoint.disks import WatchedDisk

ROOT = ("folder", 0)


class Change(NamedTuple):
    kind: str
    node: tuple[str, int]
    detail: Any = None


class RecordingDisk(WatchedDisk):
    """For what happens below `root`, an empty folder. It ignores the syncs that `omit` picks."""

    def __init__(self, root, omit=lambda path: False):
        super().__init__()
        self.changes = []
        self._omit = omit
        self._nodes = {str(root): ROOT}
        self._opened = {}
        self._numbers = itertools.count(1)
        self._recording = threading.Lock()

    def open(self, path, flags):
        with self._recording:
            descriptor = super().open(path, flags)
            if flags & os.O_CREAT and path not in self._nodes:
                self._link({path: ("file", next(self._numbers))})
            self._opened[descriptor] = self._nodes.get(path)
        return descriptor

    def mkdir(self, path):
        super().mkdir(path)
        self._link({path: ("folder", next(self._numbers))})

    def rename(self, source, target):
        super().rename(source, target)
        self._link({target: self._nodes[source], source: None})

    def link(self, source, target):
        super().link(source, target)
        self._link({target: self._nodes[source]})

    def unlink(self, path):
        super().unlink(path)
        self._link({path: None})

    def rmdir(self, path):
        super().rmdir(path)
        self._link({path: None})

    def write(self, descriptor, data, offset):
        count = super().write(descriptor, data, offset)
        for start, stop in ((0, count // 2), (count // 2, count)):  # A write can be torn.
            piece = offset + start, bytes(data[start:stop])
            self.changes.append(Change("write", self._opened[descriptor], piece))
        return count

    def allocate(self, descriptor, size):
        self.truncate(descriptor, size)

    def truncate(self, descriptor, size):
        super().truncate(descriptor, size)
        self.changes.append(Change("resize", self._opened[descriptor], size))

    def fsync(self, descriptor):
        if self._opened[descriptor] and not self._omit(self.paths[descriptor]):
            self.changes.append(Change("sync", self._opened[descriptor]))

    def _link(self, entries):
        """Changes names in one folder, atomically."""
        (folder,) = {os.path.dirname(path) for path in entries}
        named = {os.path.basename(path): node for path, node in entries.items()}
        self.changes.append(Change("link", self._nodes[folder], named))
        for path, node in entries.items():
            if node:
                self._nodes[path] = node
            else:
                del self._nodes[path]


def unsynced(changes):
    """The indices of the changes that a power loss may undo."""
    last_sync = {c.node: index for index, c in enumerate(changes) if c.kind == "sync"}
    return [index for index, c in enumerate(changes) if index > last_sync.get(c.node, -1)]


def image(changes, lost):
    """The disk without the `lost` changes: sorted (path, bytes, or None for a folder) pairs."""
    folders, files = defaultdict(dict), defaultdict(bytes)
    for index, (kind, node, detail) in enumerate(changes):
        if index in lost:
            continue
        if kind == "link":
            folders[node].update(detail)
        elif kind == "resize":
            files[node] = files[node].ljust(detail, b"\0")[:detail]
        elif kind == "write":
            (offset, data), old = detail, files[node]
            files[node] = old.ljust(offset, b"\0")[:offset] + data + old[offset + len(data) :]

    def contents(folder, prefix):
        for name, node in sorted(folders[folder].items()):
            if node and node[0] == "file":
                yield prefix + name, files[node]
            elif node:
                yield prefix + name, None
                yield from contents(node, f"{prefix}{name}/")

    return tuple(contents(ROOT, ""))


def images(changes, random):
    """With all of the unsynced changes lost, none, each alone, all but each, and a few subsets."""
    at_risk = set(unsynced(changes))
    losses = [at_risk, set()]
    for index in sorted(at_risk):
        losses += [{index}, at_risk - {index}]
    losses += [{index for index in sorted(at_risk) if random.random() < 0.5} for _ in range(4)]
    return [image(changes, lost) for lost in losses]


def unpack(contents, folder):
    folder.mkdir()
    for path, data in contents:
        if data is None:
            (folder / path).mkdir()
        else:
            (folder / path).write_bytes(data)
