"""`Location` for object stores, and for whatever else fsspec reaches.

Every write is durable once it is acknowledged, so there is nothing to sync. Nothing is renamed.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Self

from milepost.storage.failures import raising_storage_errors
from milepost.storage.location import BulkWriter, Location
from milepost.storage.remote.object_store import (
    AZURE_PROTOCOLS,
    AzureStore,
    Store,
    require_file_system,
)
from milepost.storage.remote.remote_lock import RemoteLock
from milepost.storage.remote.s3 import S3Store
from milepost.storage.remote.segmented_log import (
    SegmentedLog,
    is_segment_of,
    read_pieces,
    read_segments,
)
from milepost.storage.remote.url import parse_url


def open_url(url: str) -> Location:
    """Returns the location of a URL, or raises UsageError. The store isn't contacted yet."""
    endpoint, key = parse_url(url)
    if endpoint.protocol in ("s3", "s3a"):
        return RemoteLocation(S3Store(endpoint), key)
    require_file_system(endpoint)
    return RemoteLocation(
        (AzureStore if endpoint.protocol in AZURE_PROTOCOLS else Store)(endpoint), key
    )


@raising_storage_errors
class RemoteLocation(Location):
    """A file or a folder, at `key` within a store."""

    parallelism = 8
    poll_seconds = 1.0

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._store, posixpath.join(self._key, name).strip("/"))

    @property
    def parent(self) -> Self:
        return type(self)(self._store, posixpath.dirname(self._key))

    @property
    def name(self) -> str:
        return posixpath.basename(self._key) or self._store.endpoint.host

    @property
    def path(self) -> str:
        return self._store.endpoint.shown(self._key)

    @property
    def address(self) -> str:
        return self._store.endpoint.address(self._key)

    def exists(self) -> bool:
        if not self._key:
            return bool(self.names())
        with suppress(FileNotFoundError):
            self._store.head(self._key)
            return True
        if self._store.has_entries(self._key):
            return True
        # An empty folder and a log show only in the parent's listing, which may be long.
        names = self._store.entries(self.parent._key)
        return any(name == self.name or is_segment_of(self.name, name) for name in names)

    def names(self) -> list[str]:
        return sorted(self._store.entries(self._key))

    def read(self, limit: int | None = None) -> bytes:
        return self._store.get(self._key, limit)

    def write(self, data: bytes, *, durable: bool = True) -> None:
        self._store.put(self._key, data)

    def touch(self) -> None:
        try:
            self._store.head(self._key)
        except FileNotFoundError:
            self.write(b"")

    def make_folder(self) -> None:
        self._store.make_folder(self._key)

    def sync(self) -> None:
        """An object is durable once its upload is acknowledged."""

    def remove(self) -> None:
        self._store.delete(self._key)

    def remove_if_empty(self) -> None:
        if self._key and not self.names():  # Never the bucket itself.
            self._store.delete_empty_folder(self._key)

    def move_to(self, target: Self) -> None:
        if not self.exists():
            raise self._store.missing(self._key)
        try:
            self._store.head(self._key)
        except FileNotFoundError:
            self._move_by_copying(target)
        else:
            self.share_as(target)
            self.remove()

    def _entries(self) -> dict[str, bool]:
        return dict(sorted(self._store.entries(self._key).items()))

    def _copy_file(self, target: Self) -> None:
        self.share_as(target)

    def share_as(self, target: Self) -> None:
        self._store.copy(self._key, target._key)

    def revision(self) -> str:
        return self._store.revision(self._key)

    def clear_partial_writes(self) -> None:
        self._store.abort_uploads(self._key)

    def free_bytes(self) -> None:
        return None

    def chunk_size(self, size: int) -> int:
        return self._store.chunk_size(size)

    def open_writer(self, size: int) -> BulkWriter:
        return self._store.open_writer(self._key, size)

    def open_reader(self) -> RemoteReader:
        return RemoteReader(self._store, self._key)

    def open_log(self, start: bytes | Iterable[bytes] = b"") -> SegmentedLog:
        return SegmentedLog(self._store, self._key, [start] if isinstance(start, bytes) else start)

    def log_pieces(self) -> Iterator[bytes]:
        return read_pieces(self._store, self._key)

    def read_log(self) -> bytes:
        return read_segments(self._store, self._key)

    def lock(self) -> RemoteLock:
        return RemoteLock(self._store, self._key)


@raising_storage_errors
class RemoteReader:
    """A `BulkReader` that makes one request for each range.

    Unlike an open local file, it fails with FileNotFoundError once the file is deleted.
    """

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self.size = store.head(key)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = min(len(buffer), self.size - offset)
        return self._store.get_range(self._key, offset, buffer[:wanted]) if wanted > 0 else 0

    def close(self) -> None:
        """Nothing stays open between reads."""
