"""Logs on stores that can't append.

`NAME` is kept as `NAME.segment-GENERATION-NUMBER`. The last segment is uploaded again as it grows,
so a long run makes few of them. Only the newest generation that has its first segment counts, so
writing that segment replaces the log in one step. Names sort in the order of the records, and no
record spans two segments, which is all that TensorBoard needs to read them as event files.
"""

import errno
import os
import posixpath
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator

from milepost.log import Logger
from milepost.storage.heartbeat import HeartbeatLoop
from milepost.storage.location import LOG_PIECE_BYTES
from milepost.storage.remote.object_store import Store

logger = Logger(__name__)

FLUSH_SECONDS = 2.0
SEGMENT_BYTES = 512 << 10

_SEGMENT = re.compile(r"(.+)\.segment-(\d{6})-\d{8}")
_READ_ATTEMPTS = 10


def is_segment_of(log_name: str, name: str) -> bool:
    """Whether a folder's entry `name` is one of the segments of the log `log_name`."""
    match = _SEGMENT.fullmatch(name)
    return match is not None and match[1] == log_name


def read_segments(store: Store, key: str) -> bytes:
    """Returns the whole log, and starts again if it is replaced meanwhile."""
    for _ in range(_READ_ATTEMPTS):
        segments = _current_segments(store, key)
        try:
            return b"".join(map(store.get, segments))
        except FileNotFoundError:
            continue  # Replaced since it was listed.
    raise store.failure(errno.EBUSY, key, "The log keeps being replaced while it is read.")


def read_pieces(store: Store, key: str) -> Iterator[bytes]:
    """Yields the log in ranges, since one that was copied from a disk is one large segment."""
    for segment in _current_segments(store, key):
        try:
            size = store.head(segment)
            for offset in range(0, size, LOG_PIECE_BYTES):
                buffer = memoryview(bytearray(min(size - offset, LOG_PIECE_BYTES)))
                yield bytes(buffer[: store.get_range(segment, offset, buffer)])
        except FileNotFoundError:
            raise store.failure(errno.EBUSY, key, "The log was replaced as it was read.") from None


def _current_segments(store: Store, key: str) -> list[str]:
    generations = _generations(store, key)
    begun = [n for n, keys in generations.items() if not n or keys[0].endswith("-00000000")]
    # Where a first segment has been lost, the others are better than nothing.
    return generations.get(max(begun or generations, default=0), [])


def _generations(store: Store, key: str) -> dict[int, list[str]]:
    """The keys of each generation, in order. A plain file, as copied from a disk, is the 0th."""
    folder, log_name = posixpath.split(key)
    generations: dict[int, list[str]] = {}
    for name, is_folder in sorted(store.entries(folder).items()):
        match = _SEGMENT.fullmatch(name)
        if name == log_name and not is_folder:
            generations[0] = [key]
        elif match and match[1] == log_name:
            generations.setdefault(int(match[2]), []).append(posixpath.join(folder, name))
    return generations


class SegmentedLog:
    """A `Log` that begins a new generation with `start`, and deletes the older ones.

    Appended records wait in memory, and a thread uploads them every `FLUSH_SECONDS`.
    """

    def __init__(self, store: Store, key: str, start: Iterable[bytes]) -> None:
        replaced = _generations(store, key)
        self._store = store
        self._stem = f"{key}.segment-{max(replaced, default=0) + 1:06d}"
        self._number = 0
        self._segment = bytearray()
        self._unsent = False
        self._appended: deque[bytes] = deque()
        self._flushing = threading.Lock()
        self._is_closed = self._is_failing = False
        self._pid = os.getpid()
        self._begin(start)
        for segments in replaced.values():
            for segment in segments:
                store.delete(segment)
        self._loop = HeartbeatLoop(self._flush_or_warn, FLUSH_SECONDS, key)

    def append(self, data: bytes) -> None:
        if self._is_closed:
            raise self._store.failure(errno.EBADF, self._stem, "The log is closed.")
        self._appended.append(data)

    def flush(self) -> None:
        if os.getpid() != self._pid:  # A forked child's copy would undo its parent's uploads.
            return
        with self._flushing:
            for _ in range(len(self._appended)):
                self._segment += self._appended.popleft()
                self._unsent = True
            if not self._unsent:
                return
            self._put(self._number, bytes(self._segment))
            self._unsent = False
            if len(self._segment) >= SEGMENT_BYTES:
                self._number += 1
                self._segment.clear()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._is_closed = True
            self._loop.stop()
            self.flush()

    def _begin(self, start: Iterable[bytes]) -> None:
        """The first segment goes last, since it makes the others count."""
        first = None
        for piece in start:
            self._segment += piece
            if len(self._segment) >= SEGMENT_BYTES:
                if first is None:
                    first = bytes(self._segment)
                else:
                    self._put(self._number, bytes(self._segment))
                self._number += 1
                self._segment.clear()
        if first is not None and self._segment:
            self._put(self._number, bytes(self._segment))
        self._put(0, bytes(self._segment) if first is None else first)

    def _put(self, number: int, data: bytes) -> None:
        self._store.put(f"{self._stem}-{number:08d}", data)

    def _flush_or_warn(self) -> None:
        try:
            self.flush()
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                logger.trouble("A log is held in memory until it can be written. %s", error)
            self._is_failing = True
