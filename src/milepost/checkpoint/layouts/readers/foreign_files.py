"""All reading of another tool's checkpoint files, and the errors for those that can't be read.

Such files have no manifest to be compared with, and their trainer may rewrite or delete them at any
time. So each file's revision is noted when it is first opened, and a read fails if that has
changed.
"""

from __future__ import annotations

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from milepost.checkpoint.format.chunks import Scratch, allocate, for_each_chunk
from milepost.checkpoint.format.manifest import MALFORMED
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.layouts.readers import file_types, limits
from milepost.checkpoint.layouts.readers.file_contents import check
from milepost.errors import DamagedError, MilepostError, UsageError
from milepost.storage import ALIGNMENT, BulkReader, Location

CHUNK_BYTES = 8 << 20
_ODD = (*MALFORMED, EOFError, struct.error, zipfile.BadZipFile, NotImplementedError)


class UnreadableError(DamagedError, UsageError):
    """Another tool's file is cut short, or is in some other format. One can't tell which."""


class AbsentError(UnreadableError):
    """A folder only points to its weights, as after a download of one of a model's formats."""


class UnsupportedError(UsageError):
    """A file is in a format that Milepost doesn't read. It may well be intact."""


class ForeignFiles:
    """Reads the files of one checkpoint, by their names in `folder`.

    `sizes` and `revisions` have each file that has been opened so far. `budget` limits the values
    that all of them together may hold. Every read raises UnreadableError for a file that is
    missing, cut short or changed.
    """

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.sizes: dict[str, int] = {}
        self.revisions: dict[str, str] = {}
        self.budget = limits.Budget()
        self.left_out: dict[str, str] = {}
        """The tensors that have no place in the state: the reason for each, by where it lies."""

    def unsupported(self, name: str, kind: str) -> UnsupportedError:
        """The error for a file of a format that isn't read. `kind` is such as "an ONNX model"."""
        return UnsupportedError(
            f"{self.folder / name} is {kind}, and that format is unsupported. Load it with the "
            "tool that wrote it, and save the weights as a state dict, with torch.save or as "
            "safetensors."
        )

    def unreadable(self, name: str, reason: str) -> UnreadableError:
        """The error for a file that can't be read, with `reason` as the end of its sentence."""
        return UnreadableError(f"{self.folder / name} can't be read: {reason}.")

    @contextmanager
    def parsing(self, name: str, kind: str) -> Iterator[None]:
        """Turns whatever malformed input makes a parser raise into an UnreadableError.

        `kind` says what the file should have been, such as "a safetensors file".
        """
        try:
            yield
        except MilepostError:
            raise
        except limits.LimitError as error:
            reason = (
                f"{error}, which is Milepost's limit. If the file is intact and you trust it, "
                "load it with its own tool and save the weights alone"
            )
            raise self.unreadable(name, reason) from None
        except MemoryError:
            raise self.unreadable(name, "there isn't enough memory for what it holds") from None
        except _ODD:
            reason = f"it is cut short or damaged, or isn't {kind}. Copy or save it again"
            raise self.unreadable(name, reason) from None

    def size(self, name: str) -> int:
        """A file's size in bytes, when it was first opened."""
        if name not in self.sizes:
            self._open(name).close()
        return self.sizes[name]

    @contextmanager
    def opened(self, name: str, start: int = 0, size: int | None = None) -> Iterator[Window]:
        """Opens `size` bytes of a file from `start`, or all the rest, as a file object."""
        with closing(self._open(name)) as reader:
            size = reader.size - start if size is None else size
            if not 0 <= start <= start + size <= reader.size:
                raise self.unreadable(name, "it is cut short. Copy or save it again")
            yield Window(lambda at, count: self._read(name, reader, start + at, count), size)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Reads `size` bytes of a file from `start`, or all the rest."""
        with self.opened(name, start, size) as window:
            return window.read()

    def read_json(self, name: str, start: int = 0, size: int | None = None) -> dict[str, Any]:
        """Reads the JSON object in a file, or in a range of one. Call it within `parsing`."""
        size = self.size(name) if size is None else size
        limits.at_most(size, limits.JSON_BYTES, "bytes of JSON")
        data = self.read(name, start, size)
        limits.at_most(sum(map(data.count, b",[{")), limits.VALUES, "values of JSON")
        self.budget.allow_for(size)
        try:
            content: dict[str, Any] = json.loads(data)
        except RecursionError:
            raise limits.LimitError("it has more levels of nesting than Python parses") from None
        check(isinstance(content, dict))
        return content

    def crc32(self, name: str, start: int, size: int) -> int:
        """Computes the CRC-32 of a range of a file, a chunk at a time."""
        checksum = 0
        with self.opened(name, start, size) as window:
            while data := window.read(CHUNK_BYTES):
                checksum = zlib.crc32(data, checksum)
        return checksum

    def read_chunks(
        self,
        wanted: Mapping[str, Iterable[int]],
        use: Callable[[str, int, memoryview], object],
        scratch: Scratch,
    ) -> None:
        """Calls `use(name, index, data)` for each wanted chunk of each file, from several threads.

        This is `format.chunks.Files.read_chunks` for files without checksums. A chunk has
        `CHUNK_BYTES`, and `data` is valid only until `use` returns.
        """

        def read(name: str, reader: BulkReader, index: int) -> None:
            size = min(CHUNK_BYTES, self.sizes[name] - index * CHUNK_BYTES)
            with scratch.lent(min(CHUNK_BYTES, self.sizes[name])) as memory:
                view = memoryview(memory)
                self._fill(name, reader, index * CHUNK_BYTES, size, view)
                use(name, index, view[:size])

        for_each_chunk(wanted, self._open, read, self.folder.parallelism)
        for name in wanted:
            with suppress(FileNotFoundError):  # One that is deleted while open stays whole.
                self._note_revision(name)

    def note_unread(self, listing: list[str]) -> None:
        """Adds to `left_out` the folder's other files of tensors, such as a second model's."""
        for name in listing:
            is_known = name in self.sizes or name == "training_args.bin"
            if is_known or file_types.NUMBERED.fullmatch(name):
                continue
            inner = [] if "." in name else (self.folder / name).names()
            if any(file.endswith(file_types.SUFFIXES) for file in (name, *inner)):
                self.left_out[f"what is in {self.folder / name}"] = "not part of this checkpoint"

    def are_unchanged(self, names: Iterable[str]) -> bool:
        """Whether these files are still there, as they were when they were first opened."""
        try:
            return all((self.folder / name).revision() == self.revisions[name] for name in names)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _open(self, name: str) -> BulkReader:
        try:
            self._note_revision(name)
            reader = (self.folder / name).open_reader()
        except (FileNotFoundError, NotADirectoryError):
            raise self.unreadable(name, "it is missing") from None
        self.sizes.setdefault(name, reader.size)
        return reader

    def _note_revision(self, name: str) -> None:
        revision = (self.folder / name).revision()
        if self.revisions.setdefault(name, revision) != revision:
            raise self.unreadable(name, "it was written to while it was being read")

    def _read(self, name: str, reader: BulkReader, start: int, size: int) -> bytes:
        ahead = start % ALIGNMENT
        view = memoryview(allocate(ahead + size))
        self._fill(name, reader, start - ahead, ahead + size, view)
        return bytes(view[ahead : ahead + size])

    def _fill(self, name: str, reader: BulkReader, start: int, size: int, view: memoryview) -> None:
        try:
            count = reader.read_into(start, view[: aligned(size)])
        except FileNotFoundError:
            raise self.unreadable(name, "it is missing") from None
        if count < size:
            raise self.unreadable(name, "it is cut short. Copy or save it again")


class Window(io.BufferedIOBase):
    """A range of a file, as a read-only file object.

    However much is asked for, it reads no more than is there, so a forged length allocates nothing.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self.size = size
        self.check_read: Callable[[int], None] = lambda size: None
        """Is given the size of each read beforehand, and may refuse it."""
        self._read, self._at = read, 0
        self._held_at, self._held = 0, b""

    def buffered(self) -> io.BufferedReader:
        """Rewinds it, and returns a buffered reader over it for many small reads."""
        self._at = 0
        return io.BufferedReader(self, 1 << 20)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        at = offset + (0, self._at, self.size)[whence]
        if at < 0:
            raise ValueError(at)
        self._at = at
        return at

    def read(self, size: Any = -1) -> bytes:
        left = max(0, self.size - self._at)
        size = left if size is None or size < 0 else min(size, left)
        self.check_read(size)
        if size and not 0 <= self._at - self._held_at <= len(self._held) - size:
            self._held_at = self._at
            self._held = self._read(self._at, min(left, max(size, ALIGNMENT)))
        first = self._at - self._held_at
        self._at += size
        return self._held[first : first + size]
