"""S3, as single requests on the botocore client that s3fs sets up, so no cache is in the way."""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import re
from contextlib import closing, suppress
from typing import Any

import fsspec
from fsspec.asyn import sync

from milepost.errors import UsageError, import_extra
from milepost.storage.location import BulkWriter
from milepost.storage.remote.s3_errors import diagnose
from milepost.storage.remote.s3_upload import COPIED_PART, MultipartWriter, SingleWriter, part_size
from milepost.storage.remote.store import CHUNK_SIZE, RequestError, Store
from milepost.storage.remote.url import Endpoint, malformed

logger = logging.getLogger(__name__)

_BUCKET = re.compile(r"[A-Za-z0-9._-]{1,255}")
_OPTIONS = ("anon", "endpoint_url", "key", "profile", "region", "secret", "token")
# This is well above the number of parallel chunks, so a heartbeat never queues behind them.
_CONNECTIONS = 32


class S3Store(Store):
    def __init__(self, origin: Endpoint) -> None:
        if not _BUCKET.fullmatch(origin.host):
            raise malformed(origin.protocol)
        if not set(origin.options) <= set(_OPTIONS):
            raise UsageError(f"An S3 URL takes only these options: {', '.join(_OPTIONS)}.")
        import_extra("s3fs", "s3")
        super().__init__(origin)
        # A client reads the environment once, so corrected settings need a new one.
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self._identity = origin.login, origin.query, settings

    def call(self, method: str, key: str, **arguments: Any) -> Any:
        """One request about one object."""
        return self._call_bucket(method, key, Key=key, **arguments)

    def call_each(self, method: str, key: str, each: list[dict[str, Any]]) -> list[Any]:
        """Several requests about one object, at the same time."""

        async def send(fs: Any) -> list[Any]:
            return await asyncio.gather(*(self._send(fs, method, Key=key, **one) for one in each))

        return self.request(key, lambda fs: list(sync(fs.loop, send, fs)))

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

        return self.request(key, lambda fs: bytes(sync(fs.loop, fetch, fs)))

    def get_range(self, key: str, offset: int, buffer: memoryview) -> int:
        async def fetch(fs: Any) -> int:
            span = f"bytes={offset}-{offset + len(buffer) - 1}"
            response = await self._send(fs, "get_object", Key=key, Range=span)
            try:
                done = 0
                while piece := await response["Body"].read(1 << 20):
                    buffer[done : done + len(piece)] = piece
                    done += len(piece)
                return done
            finally:
                response["Body"].close()

        return self.request(key, lambda fs: int(sync(fs.loop, fetch, fs)))

    def put(self, key: str, data: bytes) -> None:
        self.call("put_object", key, Body=data)

    def create(self, key: str, data: bytes) -> None:
        self.call("put_object", key, Body=data, IfNoneMatch="*")

    def copy(self, source: str, target: str) -> None:
        """s3fs would copy a large file's parts one by one, which is slower than an upload."""
        size, original = self.head(source), {"Bucket": self.origin.host, "Key": source}
        if size <= COPIED_PART:
            self.call("copy_object", target, CopySource=original)
            return
        with closing(MultipartWriter(self, target, size, least_part=COPIED_PART)) as upload:
            upload.copy_from(original)
            upload.finish()

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.call("delete_object", key)

    def entries(self, folder: str, prefix: str = "") -> dict[str, bool]:
        base = _below(folder)
        found: dict[str, bool] = {}
        arguments = {"Prefix": base + prefix, "Delimiter": "/"}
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
        marker = _below(folder)
        # List before writing, because some stores create a mistyped bucket when it is written to.
        page = self._call_bucket("list_objects_v2", folder, Prefix=marker, MaxKeys=1)
        if marker and marker not in (item["Key"] for item in page.get("Contents", ())):
            self.put(marker, b"")

    def delete_empty_folder(self, folder: str) -> None:
        self.delete(_below(folder))

    def abort_uploads(self, folder: str) -> None:
        try:
            for key, upload in self._uploads(folder):
                with suppress(FileNotFoundError):
                    self.call("abort_multipart_upload", key, UploadId=upload)
        except RequestError as error:
            if error.errno not in (errno.EACCES, errno.ENOSYS):
                raise
            logger.warning("Unfinished uploads can't be cleared, and may take up room. %s", error)

    def chunk_size(self, size: int) -> int:
        return part_size(size)

    def open_writer(self, key: str, size: int) -> BulkWriter:
        if size <= CHUNK_SIZE:
            return SingleWriter(self, key, size)
        return MultipartWriter(self, key, size)

    def _uploads(self, folder: str) -> list[tuple[str, str]]:
        base = _below(folder)
        found: list[tuple[str, str]] = []
        arguments = {"Prefix": base}
        while True:
            page = self._call_bucket("list_multipart_uploads", folder, **arguments)
            found += [(item["Key"], item["UploadId"]) for item in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                return [item for item in found if item[0].rpartition("/")[0] == folder]
            arguments["KeyMarker"] = page.get("NextKeyMarker", "")
            arguments["UploadIdMarker"] = page["NextUploadIdMarker"]

    def _call_bucket(self, method: str, about: str, **arguments: Any) -> Any:
        """One request about the bucket. If it fails, the error names the key `about`."""
        return self.request(about, lambda fs: sync(fs.loop, self._send, fs, method, **arguments))

    async def _send(self, fs: Any, method: str, **arguments: Any) -> Any:
        await fs.set_session()
        client = await fs.get_s3(self.origin.host)
        # Users can ask for encryption or requester-pays in fsspec's configuration. The client
        # doesn't know those settings, and refuses any that the operation doesn't take.
        operation = client.meta.method_to_api_mapping[method]
        accepted = client.meta.service_model.operation_model(operation).input_shape.members
        given = fs.s3_additional_kwargs | fs.req_kw | arguments | {"Bucket": self.origin.host}
        sent = {name: given[name] for name in accepted if given.get(name) is not None}
        return await getattr(client, method)(**sent)

    def _connect(self) -> Any:
        options: dict[str, Any] = dict(self.origin.options)
        if self.origin.login:
            options["key"], options["secret"] = self.origin.credentials
        if "anon" in options:
            options["anon"] = options["anon"].lower() in ("1", "true")
        # What is passed here replaces fsspec's own configuration, so that is merged in.
        configured = fsspec.config.conf.get("s3", {})
        config = {"max_pool_connections": _CONNECTIONS, **configured.get("config_kwargs", {})}
        if "region" in options:
            config["region_name"] = options.pop("region")
        # `Store.request` retries, so botocore and s3fs must not, or the attempts would multiply.
        config["retries"] = {"total_max_attempts": 1}
        file_system = import_extra("s3fs", "s3").S3FileSystem(
            config_kwargs=config, use_listings_cache=False, skip_instance_cache=True, **options
        )
        file_system.retries = 1
        return file_system

    def _translate(self, error: Exception, key: str) -> OSError:
        number, reason, advice = diagnose(error)
        if number == errno.ENOENT:
            return self.missing(key)
        if number == errno.EEXIST:
            return self.taken(key)
        return self.failure(
            number, key, f"{self.origin.scrub(reason).rstrip('.')}. {advice}".strip()
        )


def _below(folder: str) -> str:
    return f"{folder}/" if folder else ""
