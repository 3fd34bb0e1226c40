"""The few requests that remote locations are made of, for any fsspec file system.

`Store` keeps one client in each process, and times, retries and diagnoses each request.
`AzureStore` corrects one request for Azure, and `s3` replaces most of them for S3.
"""

from __future__ import annotations

import errno
import os
import tempfile
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import fsspec
from fsspec.asyn import sync

from milepost.errors import MilepostError, UsageError
from milepost.storage import deadlines
from milepost.storage.disk import Disk
from milepost.storage.failures import is_transient, raising_storage_errors
from milepost.storage.local_files import write_all
from milepost.storage.location import CHUNK_SIZE, BulkWriter
from milepost.storage.remote import diagnosis
from milepost.storage.remote.diagnosis import Diagnosis
from milepost.storage.remote.url import Endpoint
from milepost.storage.retry import retrying

AZURE_PROTOCOLS = ("abfs", "abfss", "az")
_WITHOUT_FOLDERS = (*AZURE_PROTOCOLS, "gcs", "gs")
_POLL_SECONDS = 0.2


class _Client(NamedTuple):
    file_system: Any
    credential_files: Hashable
    """The state that those files had when the client was made."""


# A forked child keeps its parent's clients: dropping one would close the parent's sockets.
_clients: dict[Hashable, _Client] = {}
_authenticated: set[Hashable] = set()
"""The stores that have accepted this program's credentials at least once."""


class RequestError(MilepostError, OSError):
    """An object store failed or refused a request. Its message holds no credentials."""

    is_retryable = False
    """Whether it is worth another try, whatever its errno."""

    def __str__(self) -> str:
        return str(self.strerror)


class Store:
    """One bucket or server. A *key* is a path within it, with no slash at either end.

    Each request is timed and retried, and fails only with an `OSError` without credentials. A
    missing key raises FileNotFoundError, unless a method says otherwise.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.identity: Hashable = endpoint

    def head(self, key: str) -> int:
        """Returns the file's size. A folder counts as missing."""
        info = self.request(key, lambda fs: fs.info(self.path(key)))
        if info["type"] == "directory":
            raise self.missing(key)
        return int(info["size"])

    def revision(self, key: str) -> str:
        """Returns a text that changes when the file is written to."""
        return str(self.request(key, lambda fs: fs.ukey(self.path(key))))

    def get(self, key: str, limit: int | None = None) -> bytes:
        """Returns the whole file, or raises `OSError(EFBIG)` if it has over `limit` bytes."""
        size = self.head(key)
        if limit is not None and size > limit:
            raise self.too_large(key, limit)
        return bytes(self.request(key, lambda fs: fs.cat_file(self.path(key)), size))

    def get_range(self, key: str, offset: int, buffer: memoryview) -> int:
        """Fills `buffer` with the file's bytes from `offset`, and returns how many there were."""
        span = {"start": offset, "end": offset + len(buffer)}
        data = self.request(key, lambda fs: fs.cat_file(self.path(key), **span), len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def put(self, key: str, data: bytes) -> None:
        """Creates or replaces the file."""
        self.send(key, lambda fs: fs.pipe_file(self.path(key), data), len(data))

    def create(self, key: str, data: bytes) -> None:
        """Creates the file with a conditional write, and raises FileExistsError if there is one."""
        self.send(key, lambda fs: fs.pipe_file(self.path(key), data, mode="create"), len(data))

    def copy(self, source: str, target: str) -> None:
        """Copies a file within the store, and returns once the copy is whole."""
        paths = self.path(source), self.path(target)
        self.request(target, lambda fs: fs.cp_file(*paths), self.head(source))

    def delete(self, key: str) -> None:
        """Deletes the file, if it is there."""
        with suppress(FileNotFoundError):
            self.request(key, lambda fs: fs.rm_file(self.path(key)))

    def has_entries(self, folder: str) -> bool:
        """Whether the folder holds anything."""
        return bool(self.entries(folder))

    def entries(self, folder: str) -> dict[str, bool]:
        """Lists a folder, with whether each name is itself a folder. A missing folder is empty."""
        try:
            listing = self.request(folder, lambda fs: fs.ls(self.path(folder), detail=True))
        except FileNotFoundError:
            return {}
        found = {item["name"].strip("/"): item["type"] == "directory" for item in listing}
        found.pop(self.path(folder).strip("/"), None)  # A file lists itself.
        return {name.rpartition("/")[2]: is_folder for name, is_folder in found.items()}

    def make_folder(self, folder: str) -> None:
        """Creates the folder and its parents, as far as the store has folders."""
        self.send(folder, lambda fs: fs.makedirs(self.path(folder), exist_ok=True))

    def delete_empty_folder(self, folder: str) -> None:
        """Deletes the folder, unless it is missing or has been filled meanwhile."""
        try:
            self.request(folder, lambda fs: fs.rmdir(self.path(folder)))
        except OSError as error:
            # gcsfs gives no errno for a folder that has been filled meanwhile.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY) and not self.has_entries(folder):
                raise

    def abort_uploads(self, folder: str) -> None:
        """Drops the folder's unfinished uploads. fsspec can't see them, so only S3's store does."""

    def chunk_size(self, size: int) -> int:
        """Returns the size of the chunks in which a file of `size` bytes is written."""
        return CHUNK_SIZE

    def open_writer(self, key: str, size: int) -> BulkWriter:
        """Starts a file of `size` bytes, which is whole once the writer has finished."""
        return SpooledWriter(self, key, size)

    def request(self, key: str, action: Callable[[Any], Any], size: int = 0) -> Any:
        """Returns what `action` does with this process's fsspec file system.

        Each attempt has time enough to move `size` bytes, and an error names `key`. The action must
        be safe to repeat.
        """

        def attempt() -> Any:
            client = _clients.get(self._client_key())
            try:
                client = client or self._new_client()
                result = self._run(key, action, client.file_system, deadlines.allowance(size))
            except MilepostError:
                raise
            except Exception as error:
                found = self._diagnose(error)
            else:
                _authenticated.add(self.identity)
                return result
            # Raising outside `except` leaves out the original error, which could quote credentials.
            raise self._error(found, key, self._refresh_credentials(client, found))

        return retrying(attempt, is_retryable=_is_retryable, seconds=deadlines.RETRY_SECONDS)

    def send(self, key: str, action: Callable[[Any], Any], size: int = 0) -> None:
        """Makes a `request` that creates `key`.

        In a store without real folders only the bucket can be missing, so the error then says that.
        """
        try:
            self.request(key, action, size)
        except FileNotFoundError:
            if self.endpoint.protocol not in _WITHOUT_FOLDERS:
                raise
            raise self._error(diagnosis.NO_BUCKET, key) from None

    def path(self, key: str) -> str:
        """Returns the key as fsspec's file system wants it: with the bucket, and no protocol."""
        return str(fsspec.core.strip_protocol(self.endpoint.shown(key)))

    def missing(self, key: str) -> FileNotFoundError:
        """Returns the error for a key that doesn't exist."""
        return FileNotFoundError(errno.ENOENT, "No such file", self.endpoint.shown(key))

    def already_exists(self, key: str) -> FileExistsError:
        """Returns the error for a key that a conditional write has found in use."""
        return FileExistsError(errno.EEXIST, "File exists", self.endpoint.shown(key))

    def too_large(self, key: str, limit: int) -> RequestError:
        """Returns the error for a file of more than `limit` bytes."""
        return self.failure(errno.EFBIG, key, f"Larger than {limit:,} bytes")

    def failure(self, number: int, key: str, reason: str) -> RequestError:
        """Returns an error with the errno `number`, whose message names the key's URL."""
        return RequestError(number, f"{self.endpoint.shown(key)}: {reason}")

    def _run(self, key: str, action: Callable[[Any], Any], fs: Any, seconds: float) -> Any:
        return deadlines.within(seconds, (self.identity, key), lambda: action(fs))

    def _client_key(self) -> Hashable:
        return os.getpid(), self.identity  # Clients don't survive a fork.

    def _new_client(self) -> _Client:
        files = _state_of(self._credential_files())
        file_system = deadlines.within(deadlines.allowance(0), self.identity, self._connect)
        return _clients.setdefault(self._client_key(), _Client(file_system, files))

    def _refresh_credentials(self, client: _Client | None, found: Diagnosis) -> bool:
        """Drops a client whose credentials may be out of date. Returns whether to try a new one.

        Credentials that have never worked are more likely wrong than late.
        """
        is_outdated = found.needs_credentials
        if client and found.number == errno.EACCES:
            is_outdated |= client.credential_files != _state_of(self._credential_files())
        if not is_outdated:
            return False
        if _clients.get(self._client_key()) is client:
            _clients.pop(self._client_key(), None)
        return self.identity in _authenticated

    def _credential_files(self) -> list[str]:
        """Returns the files of credentials that a client may read, which it does only when new."""
        return [
            self.endpoint.options.get("token", ""),
            os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", ""),
        ]

    def _connect(self) -> Any:
        address = self.endpoint.address("").partition("?")[0]
        options = self.endpoint.options | {"use_listings_cache": False, "skip_instance_cache": True}
        return fsspec.core.url_to_fs(address, **options)[0]

    def _diagnose(self, error: Exception) -> Diagnosis:
        return diagnosis.diagnose(error)

    def _error(self, found: Diagnosis, key: str, is_retryable: bool = False) -> OSError:
        if found.number == errno.ENOENT:
            return self.missing(key)
        if found.number == errno.EEXIST:
            return self.already_exists(key)
        reason = " ".join(self.endpoint.scrub(found.reason).split()).rstrip(".")
        error = self.failure(found.number, key, f"{reason}. {found.advice}".strip())
        error.is_retryable = is_retryable
        return error


def _is_retryable(error: OSError) -> bool:
    return is_transient(error) or (isinstance(error, RequestError) and error.is_retryable)


def _state_of(paths: list[str]) -> Hashable:
    states = []
    for path in paths:
        with suppress(OSError, ValueError):
            status = os.stat(os.path.expanduser(path))
            states.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(states)


def require_file_system(endpoint: Endpoint) -> None:
    """Raises UsageError unless fsspec knows the URL's protocol, and its package is installed."""
    try:
        fsspec.get_filesystem_class(endpoint.protocol)
    except ValueError:
        raise UsageError(
            f"{endpoint.protocol}:// isn't a kind of storage that fsspec knows. "
            "Use a local path, or a URL like s3://BUCKET/FOLDER."
        ) from None
    except ImportError as error:
        raise UsageError(f"{endpoint.protocol}:// needs another package: {error}") from None


@raising_storage_errors
class SpooledWriter:
    """A `BulkWriter` that gathers the chunks in a temporary file, since fsspec writes in order."""

    chunk_size = CHUNK_SIZE

    def __init__(self, store: Store, key: str, size: int) -> None:
        self._store = store
        self._key = key
        self._size = size
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._partly_sent = False

    def write(self, offset: int, data: memoryview) -> None:
        write_all(Disk(), self._spool.fileno(), data[: self._size - offset], offset)

    def finish(self) -> None:
        def send(fs: Any) -> None:
            self._spool.seek(0)
            with fs.open(self._store.path(self._key), "wb", block_size=CHUNK_SIZE) as file:
                while chunk := self._spool.read(CHUNK_SIZE):
                    file.write(chunk)
                    deadlines.note_progress()

        self._partly_sent = True
        self._store.send(self._key, send, min(self._size, CHUNK_SIZE))
        self._partly_sent = False

    def close(self) -> None:
        with suppress(OSError):
            self._spool.close()
            if self._partly_sent:
                self._store.delete(self._key)


class AzureStore(Store):
    """Azure's Blob Storage, through adlfs."""

    def copy(self, source: str, target: str) -> None:
        """Also waits for the copy, which adlfs only starts. Until then the target lacks data."""
        super().copy(source, target)
        progress, deadline = None, time.monotonic() + deadlines.allowance(0)
        while (state := self._copy_state(target)).status == "pending":
            if state.progress != progress:
                progress, deadline = state.progress, time.monotonic() + deadlines.allowance(0)
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        if state.status not in ("success", None):
            with suppress(OSError):
                self.delete(target)
            reason = state.status_description or state.status
            raise self.failure(errno.EIO, target, f"Copying to it didn't finish ({reason}).")

    def _copy_state(self, key: str) -> Any:
        async def ask(fs: Any) -> Any:
            container, name, _ = fs.split_path(self.path(key))
            async with fs.service_client.get_blob_client(container, name) as blob:
                return (await blob.get_blob_properties()).copy

        return self.request(key, lambda fs: sync(fs.loop, ask, fs))
