"""S3 and the stores that imitate it: their requests, their uploads and their errors.

Each request goes straight to the botocore client that s3fs sets up, so no cache is in the way. In
an upload, each chunk is sent by the thread that writes it, and is copied only for that long.
"""

from __future__ import annotations

import asyncio
import base64
import errno
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import fsspec
from fsspec.asyn import sync
from fsspec.exceptions import FSTimeoutError

from milepost.errors import UsageError, import_extra, require
from milepost.log import Logger
from milepost.storage.location import ALIGNMENT, CHUNK_SIZE, BulkWriter
from milepost.storage.remote import diagnosis
from milepost.storage.remote.diagnosis import Diagnosis
from milepost.storage.remote.object_store import RequestError, Store
from milepost.storage.remote.url import Endpoint, malformed

logger = Logger(__name__)

_BUCKET = re.compile(r"[A-Za-z0-9._-]{1,255}")
_OPTIONS = ("anon", "endpoint_url", "key", "profile", "region", "secret", "token")
# This is well above the number of parallel chunks, so a heartbeat never queues behind them.
_CONNECTIONS = 32
_SLOW_METHODS = ("complete_multipart_upload", "copy_object")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_LEAST_BOTOCORE = (1, 36)

_MOST_PARTS = 10_000
COPIED_PART = 64 << 20
_COPIES_AT_ONCE = 8

_PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",  # Completing an upload or a copy reports this with status 200.
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
_OUTDATED_CREDENTIALS = {
    "400",  # The answer to a HEAD has no body, so its code is just its status.
    "403",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_SET_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class S3Store(Store):
    """One S3 bucket. Raises UsageError for a wrong URL, or a missing or outdated library."""

    def __init__(self, endpoint: Endpoint) -> None:
        if not _BUCKET.fullmatch(endpoint.host):
            raise malformed(endpoint.protocol)
        if not set(endpoint.options) <= set(_OPTIONS):
            raise UsageError(f"An S3 URL takes only these options: {', '.join(_OPTIONS)}.")
        import_extra("s3fs", "s3")
        _require_recent_botocore()
        super().__init__(endpoint)
        # A client reads the environment once, so corrected settings need a new one.
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self.identity = endpoint.login, endpoint.query, settings

    def call(self, method: str, key: str, **arguments: Any) -> Any:
        """Calls the botocore client's `method` for one object, and returns the response."""
        # A bucket with Object Lock refuses an upload without a digest. S3 Express takes no MD5.
        if "Body" in arguments and not self.endpoint.host.endswith(_DIRECTORY_BUCKETS):
            digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
            arguments["ContentMD5"] = base64.b64encode(digest).decode()
        return self._call_bucket(method, key, Key=key, **arguments)

    def call_each(self, method: str, key: str, each: list[dict[str, Any]]) -> list[Any]:
        """Calls `method` for one object with `each` set of arguments, all at the same time."""

        async def send(fs: Any) -> list[Any]:
            return await asyncio.gather(*(self._send(fs, method, Key=key, **one) for one in each))

        return list(self.request(key, send, CHUNK_SIZE))

    def revision(self, key: str) -> str:
        return str(self.call("head_object", key)["ETag"])

    def head(self, key: str) -> int:
        return int(self.call("head_object", key)["ContentLength"])

    def get(self, key: str, limit: int | None = None) -> bytes:
        async def fetch(fs: Any) -> bytes:
            response = await self._send(fs, "get_object", Key=key)
            try:
                if limit is not None and response["ContentLength"] > limit:
                    raise self.too_large(key, limit)
                return bytes(await response["Body"].read())
            finally:
                response["Body"].close()

        return bytes(self.request(key, fetch, CHUNK_SIZE))

    def get_range(self, key: str, offset: int, buffer: memoryview) -> int:
        async def fetch(fs: Any) -> int:
            span = f"bytes={offset}-{offset + len(buffer) - 1}"
            response = await self._send(fs, "get_object", Key=key, Range=span)
            try:
                done = 0
                while piece := await response["Body"].read(1 << 20):
                    view[done : done + len(piece)] = piece
                    done += len(piece)
                return done
            finally:
                response["Body"].close()

        with memoryview(buffer) as view:  # Once released, it takes nothing from an overdue answer.
            return int(self.request(key, fetch, len(buffer)))

    def put(self, key: str, data: bytes) -> None:
        self.call("put_object", key, Body=data)

    def create(self, key: str, data: bytes) -> None:
        self.call("put_object", key, Body=data, IfNoneMatch="*")

    def copy(self, source: str, target: str) -> None:
        """Copies a large file's parts side by side, since one by one is slower than an upload."""
        size, original = self.head(source), {"Bucket": self.endpoint.host, "Key": source}
        if size <= COPIED_PART:
            self.call("copy_object", target, CopySource=original)
            return
        with closing(MultipartWriter(self, target, size, least_part=COPIED_PART)) as upload:
            upload.copy_from(original)
            upload.finish()

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.call("delete_object", key)

    def has_entries(self, folder: str) -> bool:
        page = self._call_bucket("list_objects_v2", folder, Prefix=_prefix_of(folder), MaxKeys=2)
        return any(item["Key"] != _prefix_of(folder) for item in page.get("Contents", ()))

    def entries(self, folder: str) -> dict[str, bool]:
        base = _prefix_of(folder)
        found: dict[str, bool] = {}
        arguments = {"Prefix": base, "Delimiter": "/"}  # S3 Express lists only whole folders.
        while True:
            page = self._call_bucket("list_objects_v2", folder, **arguments)
            keys = [item["Key"] for item in page.get("Contents", ())]
            keys += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
            found |= {key.removeprefix(base).rstrip("/"): key.endswith("/") for key in keys}
            if not page.get("IsTruncated"):
                found.pop("", None)  # The folder's own marker is not an entry.
                return found
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def make_folder(self, folder: str) -> None:
        # Without a marker, nobody would find a folder that holds only a killed writer's uploads.
        marker = _prefix_of(folder)
        # List before writing, because some stores create a mistyped bucket when it is written to.
        page = self._call_bucket("list_objects_v2", folder, Prefix=marker, MaxKeys=1)
        if marker and marker not in (item["Key"] for item in page.get("Contents", ())):
            self.put(marker, b"")

    def delete_empty_folder(self, folder: str) -> None:
        self.delete(_prefix_of(folder))

    def abort_uploads(self, folder: str) -> None:
        try:
            for key, upload in self._uploads(folder):
                with suppress(FileNotFoundError):
                    self.call("abort_multipart_upload", key, UploadId=upload)
        except RequestError as error:
            if error.errno not in (errno.EACCES, errno.ENOSYS):
                raise
            logger.trouble("Unfinished uploads can't be cleared, and may take up room. %s", error)

    def chunk_size(self, size: int) -> int:
        return part_size(size)

    def open_writer(self, key: str, size: int) -> BulkWriter:
        if size <= CHUNK_SIZE:
            return SingleWriter(self, key, size)
        return MultipartWriter(self, key, size)

    def _uploads(self, folder: str) -> list[tuple[str, str]]:
        base = _prefix_of(folder)
        found: list[tuple[str, str]] = []
        arguments = {"Prefix": base}
        while True:
            page = self._call_bucket("list_multipart_uploads", folder, **arguments)
            found += [(item["Key"], item["UploadId"]) for item in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                return [item for item in found if item[0].rpartition("/")[0] == folder]
            arguments["KeyMarker"] = page.get("NextKeyMarker", "")
            arguments["UploadIdMarker"] = page.get("NextUploadIdMarker")

    def _call_bucket(self, method: str, about: str, **arguments: Any) -> Any:
        """One request about the bucket. If it fails, the error names the key `about`."""
        size = CHUNK_SIZE if method in _SLOW_METHODS else len(arguments.get("Body", b""))
        return self.request(about, lambda fs: self._send(fs, method, **arguments), size)

    def _run(self, key: str, action: Callable[[Any], Any], fs: Any, seconds: float) -> Any:
        # The client's own time-out starts only once a body is sent, which may never be.
        try:
            return sync(fs.loop, action, fs, timeout=seconds)
        except FSTimeoutError as error:
            raise TimeoutError(str(error.__cause__ or "") or "No answer in time") from None

    async def _send(self, fs: Any, method: str, **arguments: Any) -> Any:
        await fs.set_session()
        client = await fs.get_s3(self.endpoint.host)
        # Users can ask for encryption or requester-pays in fsspec's configuration. The client
        # doesn't know those settings, and refuses any that the operation doesn't take.
        operation = client.meta.method_to_api_mapping[method]
        accepted = client.meta.service_model.operation_model(operation).input_shape.members
        given = fs.s3_additional_kwargs | fs.req_kw | arguments | {"Bucket": self.endpoint.host}
        sent = {name: given[name] for name in accepted if given.get(name) is not None}
        return await getattr(client, method)(**sent)

    def _connect(self) -> Any:
        options: dict[str, Any] = dict(self.endpoint.options)
        if self.endpoint.login:
            options["key"], options["secret"] = self.endpoint.credentials
        if "anon" in options:
            options["anon"] = options["anon"].lower() in ("1", "true")
        # What is passed here replaces fsspec's own configuration, so that is merged in.
        configured = fsspec.config.conf.get("s3", {})
        config: dict[str, Any] = {"max_pool_connections": _CONNECTIONS}
        config |= _checksum_defaults(options.get("profile") or configured.get("profile"))
        config |= configured.get("config_kwargs", {})
        if "region" in options:
            config["region_name"] = options.pop("region")
        # `Store.request` retries, so botocore and s3fs must not, or the attempts would multiply.
        config["retries"] = {"total_max_attempts": 1}
        file_system = import_extra("s3fs", "s3").S3FileSystem(
            config_kwargs=config, use_listings_cache=False, skip_instance_cache=True, **options
        )
        file_system.retries = 1
        return file_system

    def _credential_files(self) -> list[str]:
        return [
            os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        ]

    def _diagnose(self, error: Exception) -> Diagnosis:
        return _diagnose_botocore(error)


def _require_recent_botocore() -> None:
    import botocore

    require(
        tuple(map(int, botocore.__version__.split(".")[:2])) >= _LEAST_BOTOCORE,
        f"S3 needs botocore {'.'.join(map(str, _LEAST_BOTOCORE))} or later, and this is "
        f"{botocore.__version__}, with which the lock may admit two writers. "
        "Run: pip install --upgrade aiobotocore",
    )


def _checksum_defaults(profile: str | None) -> dict[str, str]:
    """botocore's own default sends a checksum in a trailer, which many stores refuse."""
    from botocore.session import Session

    in_file = Session(profile=profile).get_scoped_config()
    return {
        name: "when_required"
        for name in _CHECKSUM_SETTINGS
        if name not in in_file and f"AWS_{name.upper()}" not in os.environ
    }


def _prefix_of(folder: str) -> str:
    return f"{folder}/" if folder else ""


def part_size(size: int) -> int:
    """Returns an aligned part size at which a file of `size` bytes needs few enough parts."""
    return max(CHUNK_SIZE, -(-size // (_MOST_PARTS * ALIGNMENT)) * ALIGNMENT)


class SingleWriter:
    """A `BulkWriter` for a file of at most one chunk, which takes one request."""

    chunk_size = CHUNK_SIZE

    def __init__(self, store: S3Store, key: str, size: int) -> None:
        self._store = store
        self._key = key
        self._size = size
        self._unfinished = False

    def write(self, offset: int, data: memoryview) -> None:
        self._unfinished = True
        self._store.put(self._key, bytes(data[: self._size]))

    def finish(self) -> None:
        if not self._size:
            self._store.put(self._key, b"")
        self._unfinished = False

    def close(self) -> None:
        if self._unfinished:
            self._unfinished = False
            with suppress(OSError):
                self._store.delete(self._key)


class MultipartWriter:
    """A `BulkWriter` that uploads each chunk as a part. The file appears, whole, on `finish`."""

    def __init__(self, store: S3Store, key: str, size: int, least_part: int = 0) -> None:
        self.chunk_size = max(part_size(size), least_part)
        self._store = store
        self._key = key
        self._size = size
        self._tags: dict[int, str] = {}
        self._upload = store.call("create_multipart_upload", key)["UploadId"]
        self._unfinished = True

    def write(self, offset: int, data: memoryview) -> None:
        number = offset // self.chunk_size + 1
        body = bytes(data[: self._size - offset])
        answer = self._store.call(
            "upload_part", self._key, UploadId=self._upload, PartNumber=number, Body=body
        )
        self._tags[number] = answer["ETag"]

    def copy_from(self, original: dict[str, str]) -> None:
        """Takes every part from an object of the same size, given by `Bucket` and `Key`."""
        parts = [
            {
                "UploadId": self._upload,
                "PartNumber": start // self.chunk_size + 1,
                "CopySource": original,
                "CopySourceRange": f"bytes={start}-{min(start + self.chunk_size, self._size) - 1}",
            }
            for start in range(0, self._size, self.chunk_size)
        ]
        for first in range(0, len(parts), _COPIES_AT_ONCE):
            batch = parts[first : first + _COPIES_AT_ONCE]
            answers = self._store.call_each("upload_part_copy", self._key, batch)
            for number, answer in enumerate(answers, first + 1):
                self._tags[number] = answer["CopyPartResult"]["ETag"]

    def finish(self) -> None:
        # S3 would join the parts without the missing one, and report no error.
        if len(self._tags) * self.chunk_size < self._size:
            raise self._store.failure(errno.EINVAL, self._key, "Some chunks weren't written.")
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        try:
            self._store.call(
                "complete_multipart_upload",
                self._key,
                UploadId=self._upload,
                MultipartUpload={"Parts": parts},
            )
        except FileNotFoundError:
            # The upload is gone also where an attempt succeeded and only its answer was lost.
            if self._store.head(self._key) != self._size:
                raise
        self._unfinished = False

    def close(self) -> None:
        if self._unfinished:
            self._unfinished = False
            with suppress(OSError):
                self._store.call("abort_multipart_upload", self._key, UploadId=self._upload)


def _diagnose_botocore(error: Exception) -> Diagnosis:
    """Sorts S3's failures into those that pass and those that the user has to put right."""
    from botocore import exceptions, parsers

    # A credentials file gives each of these while it is being rewritten.
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return Diagnosis(errno.EACCES, "No complete credentials were found", _SET_CREDENTIALS, True)
    if isinstance(error, exceptions.ConfigParseError | exceptions.ProfileNotFound):
        return Diagnosis(errno.EINVAL, str(error), needs_credentials=True)
    found = diagnosis.diagnose(error)
    if found.needs_credentials:
        return found
    # s3fs wraps the server's answer in an OSError that no longer tells a bucket from a key.
    answer = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
    if isinstance(answer, exceptions.ClientError):
        details = answer.response.get("Error", {})
        status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return _diagnose_answer(status, details.get("Code", ""), details.get("Message", ""))
    if isinstance(error, exceptions.ConnectionError):
        return Diagnosis(errno.EIO, found.reason, "Check the network, and AWS_ENDPOINT_URL.")
    broken_transfers = (
        exceptions.FlexibleChecksumError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    )
    return Diagnosis(errno.EIO, found.reason) if isinstance(error, broken_transfers) else found


def _diagnose_answer(status: int, code: str, message: str) -> Diagnosis:
    reason = f"{message or 'The request failed'} ({code or status})"
    if code == "NoSuchBucket":
        return diagnosis.NO_BUCKET._replace(advice="Create it, or check AWS_ENDPOINT_URL.")
    if code in _OUTDATED_CREDENTIALS:
        return Diagnosis(errno.EACCES, reason, diagnosis.CHECK_CREDENTIALS, needs_credentials=True)
    if code in _PASSING_CODES:
        return Diagnosis(errno.EIO, reason)
    return diagnosis.diagnose_status(status, reason)
