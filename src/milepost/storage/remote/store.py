"""The few requests that remote locations are made of, for any fsspec file system."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

import fsspec

from milepost.errors import MilepostError, UsageError
from milepost.storage.failures import raising_storage_errors
from milepost.storage.location import BulkWriter
from milepost.storage.remote.url import Endpoint
from milepost.storage.retry import is_transient, retrying

T = TypeVar("T")

CHUNK_SIZE = 8 << 20

# Clients stay here for good: if a forked child dropped one, it would close its parent's sockets.
_file_systems: dict[Hashable, Any] = {}


class RequestError(MilepostError, OSError):
    """An object store failed or refused a request."""

    def __str__(self) -> str:
        return str(self.strerror)


class Store:
    """Each request is retried, and fails only with an `OSError` that holds no credentials."""

    def __init__(self, origin: Endpoint) -> None:
        self.origin = origin
        self._identity: Hashable = origin

    def head(self, key: str) -> int:
        """The file's size."""
        info = self.request(key, lambda fs: fs.info(self.path(key)))
        if info["type"] == "directory":
            raise self.missing(key)
        return int(info["size"])

    def revision(self, key: str) -> str:
        return str(self.request(key, lambda fs: fs.ukey(self.path(key))))

    def get(self, key: str, limit: int | None = None) -> bytes:
        if limit is not None and self.head(key) > limit:
            raise self.too_large(key, limit)
        return self.request(key, lambda fs: bytes(fs.cat_file(self.path(key))))

    def get_range(self, key: str, offset: int, buffer: memoryview) -> int:
        end = offset + len(buffer)
        data = self.request(key, lambda fs: fs.cat_file(self.path(key), start=offset, end=end))
        buffer[: len(data)] = data
        return len(data)

    def put(self, key: str, data: bytes) -> None:
        self.request(key, lambda fs: fs.pipe_file(self.path(key), data))

    def create(self, key: str, data: bytes) -> None:
        """Like `put`, but raises FileExistsError rather than replace a file."""
        self.request(key, lambda fs: fs.pipe_file(self.path(key), data, mode="create"))

    def copy(self, source: str, target: str) -> None:
        self.request(source, lambda fs: fs.cp_file(self.path(source), self.path(target)))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.request(key, lambda fs: fs.rm_file(self.path(key)))

    def entries(self, folder: str, prefix: str = "") -> dict[str, bool]:
        """Whether it is a folder, for each name in `folder` that starts with `prefix`."""
        try:
            listing = self.request(folder, lambda fs: fs.ls(self.path(folder), detail=True))
        except FileNotFoundError:
            return {}
        found = {item["name"].strip("/"): item["type"] == "directory" for item in listing}
        found.pop(self.path(folder).strip("/"), None)  # A file lists itself.
        names = {name.rpartition("/")[2]: is_folder for name, is_folder in found.items()}
        return {name: is_folder for name, is_folder in names.items() if name.startswith(prefix)}

    def make_folder(self, folder: str) -> None:
        self.request(folder, lambda fs: fs.makedirs(self.path(folder), exist_ok=True))

    def delete_empty_folder(self, folder: str) -> None:
        try:
            self.request(folder, lambda fs: fs.rmdir(self.path(folder)))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise

    def abort_uploads(self, folder: str) -> None:
        """fsspec has no common way to see unfinished uploads."""

    def chunk_size(self, size: int) -> int:
        return CHUNK_SIZE

    def open_writer(self, key: str, size: int) -> BulkWriter:
        return SpooledWriter(self, key, size)

    def request(self, key: str, action: Callable[[Any], T]) -> T:
        """Runs `action` on this process's file system."""

        def attempt() -> T:
            try:
                return action(self.file_system())
            except MilepostError:
                raise
            except Exception as error:
                failure = self._translate(error, key)
            # Raising outside `except` leaves out the original error, which could quote credentials.
            raise failure

        return retrying(attempt)

    def file_system(self) -> Any:
        identity = os.getpid(), self._identity  # Clients don't survive a fork.
        if identity not in _file_systems:
            _file_systems.setdefault(identity, self._connect())
        return _file_systems[identity]

    def path(self, key: str) -> str:
        return str(fsspec.core.strip_protocol(self.origin.shown(key)))

    def missing(self, key: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such file", self.origin.shown(key))

    def taken(self, key: str) -> FileExistsError:
        return FileExistsError(errno.EEXIST, "File exists", self.origin.shown(key))

    def too_large(self, key: str, limit: int) -> RequestError:
        return self.failure(errno.EFBIG, key, f"Larger than {limit:,} bytes")

    def failure(self, number: int, key: str, reason: str) -> RequestError:
        return RequestError(number, f"{self.origin.shown(key)}: {reason}")

    def _connect(self) -> Any:
        address = self.origin.address("").partition("?")[0]
        options = self.origin.options | {"use_listings_cache": False, "skip_instance_cache": True}
        return fsspec.core.url_to_fs(address, **options)[0]

    def _translate(self, error: Exception, key: str) -> OSError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return self.missing(key)
        if isinstance(error, FileExistsError):
            return self.taken(key)
        number = error.errno if isinstance(error, OSError) else None
        reason = self.origin.scrub(str(error) or type(error).__name__)
        return self.failure(
            errno.EIO if is_transient(error) else number or errno.EINVAL, key, reason
        )


def open_generic_store(origin: Endpoint) -> Store:
    try:
        fsspec.get_filesystem_class(origin.protocol)
    except ValueError:
        raise UsageError(
            f"{origin.protocol}:// isn't a kind of storage that fsspec knows. "
            "Use a local path, or a URL like s3://BUCKET/FOLDER."
        ) from None
    except ImportError as error:
        raise UsageError(f"{origin.protocol}:// needs another package: {error}") from None
    return Store(origin)


@raising_storage_errors
class SpooledWriter:
    """fsspec writes only in order, so the chunks meet in a temporary file first."""

    chunk_size = CHUNK_SIZE

    def __init__(self, store: Store, key: str, size: int) -> None:
        self._store = store
        self._key = key
        self._size = size
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._partly_sent = False

    def write(self, offset: int, data: memoryview) -> None:
        data = data[: self._size - offset]
        while data:
            written = os.pwrite(self._spool.fileno(), data, offset)
            data, offset = data[written:], offset + written

    def finish(self) -> None:
        def send(fs: Any) -> None:
            self._spool.seek(0)
            with fs.open(self._store.path(self._key), "wb") as file:
                shutil.copyfileobj(self._spool, file, CHUNK_SIZE)

        self._partly_sent = True
        self._store.request(self._key, send)
        self._partly_sent = False

    def close(self) -> None:
        with suppress(OSError):
            self._spool.close()
            if self._partly_sent:
                self._store.delete(self._key)
