"""Uploads to S3. Each chunk is sent by the thread that writes it, and copied only for that long."""

from __future__ import annotations

import errno
from contextlib import suppress
from typing import Any, Protocol

from milepost.storage.location import ALIGNMENT
from milepost.storage.remote.store import CHUNK_SIZE

MOST_PARTS = 10_000
COPIED_PART = 64 << 20
_COPIES_AT_ONCE = 8


def part_size(size: int) -> int:
    return max(CHUNK_SIZE, -(-size // (MOST_PARTS * ALIGNMENT)) * ALIGNMENT)


class Bucket(Protocol):
    """What an upload needs of its store."""

    def call(self, method: str, key: str, **arguments: Any) -> Any: ...
    def call_each(self, method: str, key: str, each: list[dict[str, Any]]) -> list[Any]: ...
    def head(self, key: str) -> int: ...
    def put(self, key: str, data: bytes) -> None: ...
    def delete(self, key: str) -> None: ...
    def failure(self, code: int, key: str, reason: str, /) -> OSError: ...


class SingleWriter:
    """A file of at most one chunk, in one request."""

    chunk_size = CHUNK_SIZE

    def __init__(self, store: Bucket, key: str, size: int) -> None:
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
    """One part for each chunk. The file appears, whole, on `finish`."""

    def __init__(self, store: Bucket, key: str, size: int, least_part: int = 0) -> None:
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
        """Takes every part from an object of the same size, within the store."""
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
