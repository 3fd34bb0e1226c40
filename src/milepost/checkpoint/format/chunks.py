"""Reads a checkpoint's tensor files, and hands on no byte before its checksum has matched.

The manifest has a checksum for each *chunk* of a file, so a reader needs only the chunks that hold
its tensors. Restores, `verify`, repairs and mirrors all read through here.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress

from milepost.checkpoint.format.manifest import File, StoredTensor, checksum
from milepost.checkpoint.format.tensor_file import Header, aligned
from milepost.errors import DamagedError
from milepost.runtime.threads import for_each
from milepost.storage import BulkReader, Location

_OPEN_FILES = 64
_HUGE_PAGE = 2 << 20


def allocate(size: int) -> mmap.mmap:
    """Returns memory that is aligned for direct I/O, in huge pages where the kernel has them."""
    memory = mmap.mmap(-1, aligned(max(size, 1)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGE:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def address_of(memory: mmap.mmap | memoryview) -> int:
    """Returns the address of a writable buffer's first byte."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Scratch:
    """The memory that chunks are read into. It grows to one chunk for each reading thread."""

    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []

    @contextmanager
    def lent(self, size: int) -> Iterator[mmap.mmap]:
        """Lends memory of at least `size` bytes for the block. Any thread may borrow."""
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = self._allocate(size)
        if len(memory) < size:
            self._free(memory)
            memory = self._allocate(size)
        try:
            yield memory
        finally:
            self._idle.append(memory)

    def close(self) -> None:
        """Frees the memory that isn't lent at present."""
        while self._idle:
            self._free(self._idle.pop())

    def _allocate(self, size: int) -> mmap.mmap:
        return allocate(size)

    def _free(self, memory: mmap.mmap) -> None:
        """Plain memory is unmapped with its last reference."""


def for_each_chunk(
    wanted: Mapping[str, Iterable[int]],
    open_one: Callable[[str], BulkReader],
    read: Callable[[str, BulkReader, int], object],
    threads: int,
) -> None:
    """Calls `read(file, reader, index)` for the `wanted` chunks of each file, on several threads.

    Only a few dozen files are open at a time, since a checkpoint may have thousands.
    """
    files = list(wanted)
    for first in range(0, len(files), _OPEN_FILES):
        with ExitStack() as stack:
            chunks = []
            for file in files[first : first + _OPEN_FILES]:
                reader = stack.enter_context(closing(open_one(file)))
                chunks += [(file, reader, index) for index in sorted(wanted[file])]
            for_each(chunks, lambda chunk: read(*chunk), threads)


def locate_file(folder: Location, file: File) -> Location:
    """Returns where a file of the checkpoint in `folder` lies now, or should."""
    if not file.places:
        return folder / file.name
    home, out = file.places
    return home if home.exists() else out


def open_file(folder: Location, file: File) -> BulkReader:
    """Opens a checkpoint's file, which its writer may be moving. Raises FileNotFoundError."""
    for _ in range(2 * bool(file.places)):
        with suppress(FileNotFoundError):
            reader = (place := locate_file(folder, file)).open_reader()
            # Once it has gone home, a later save's file may have its name.
            if place is locate_file(folder, file):
                return reader
            reader.close()
    return locate_file(folder, file).open_reader()


class Files:
    """The files of the checkpoint in `folder`, given their manifest's entries by label.

    Whatever doesn't match those entries, a missing file included, raises DamagedError.
    """

    def __init__(self, folder: Location, files: Mapping[str, File]) -> None:
        self._folder = folder
        self._files = files
        self._headers: dict[str, Header] = {}

    def find(self, label: str, key: str, dtype: str, shape: tuple[int, ...]) -> int:
        """Returns a tensor's offset in a file, whose header must agree on its dtype and shape."""
        try:
            return self.header(label).find(key, dtype, shape)
        except ValueError as error:
            raise self._damaged(self._files[label], str(error)) from None

    def find_all(self, stored: StoredTensor) -> None:
        """Checks that each piece of a tensor is in its file's header, as `find` does."""
        for piece in (piece for piece in stored.pieces if piece.start is None):
            self.find(piece.file, stored.key, stored.dtype, piece.shape)

    def header(self, label: str) -> Header:
        """Returns a file's header, which is read and checked only once."""
        if label not in self._headers:
            file = self._files[label]
            with closing(self._open(file)) as reader:
                data = self._read(file, reader, 0, file.header_size, allocate(file.header_size))
            if checksum(data) != file.header_checksum:
                raise self._damaged(file, "its header doesn't match its checksum")
            try:
                self._headers[label] = Header(bytes(data), file.size)
            except ValueError as error:
                raise self._damaged(file, str(error)) from None
        return self._headers[label]

    def read_chunks(
        self,
        wanted: Mapping[str, Iterable[int]],
        use: Callable[[str, int, memoryview], object],
        scratch: Scratch | None = None,
    ) -> None:
        """Reads and checks the `wanted` chunks, which are given as indices by the file's label.

        It calls `use(label, index, data)` for each, from several threads. `data` is valid only
        until that returns.
        """
        files, buffers = self._files, scratch or Scratch()
        room = max((min(files[label].chunk_size, files[label].size) for label in wanted), default=0)

        def read(label: str, reader: BulkReader, index: int) -> None:
            file = files[label]
            start = index * file.chunk_size
            stop = min(start + file.chunk_size, file.size)
            with buffers.lent(room) as memory:
                data = self._read(file, reader, start, stop - start, memory)
                if checksum(data) != file.checksums[index]:
                    reason = f"bytes {start:,} to {stop:,} don't match their checksum"
                    raise self._damaged(file, reason)
                use(label, index, data)

        for_each_chunk(wanted, lambda key: self._open(files[key]), read, self._folder.parallelism)

    def verify(self, labels: Iterable[str]) -> None:
        """Reads these files whole, and checks each chunk."""
        wanted = {label: range(len(self._files[label].checksums)) for label in labels}
        self.read_chunks(wanted, lambda *_: None)

    def problems(self) -> list[str]:
        """Reads every file whole, and returns a sentence on each damaged one."""
        found = []
        for label, file in self._files.items():
            try:
                if not file.is_attached:
                    self.header(label)
                self.verify([label])
            except DamagedError as error:
                found.append(str(error))
        return found

    def _open(self, file: File) -> BulkReader:
        try:
            reader = open_file(self._folder, file)
        except FileNotFoundError:
            raise self._damaged(file, "it is missing") from None
        if reader.size != file.size:
            reader.close()
            raise self._damaged(file, f"it has {reader.size:,} bytes, not {file.size:,}")
        return reader

    def _read(
        self, file: File, reader: BulkReader, start: int, size: int, memory: mmap.mmap
    ) -> memoryview:
        view = memoryview(memory)
        try:
            count = reader.read_into(start, view[: aligned(size)])
        except FileNotFoundError:
            raise self._damaged(file, "it is missing") from None
        if count < size:
            raise self._damaged(file, "it ends early")
        return view[:size]

    def _damaged(self, file: File, reason: str) -> DamagedError:
        return DamagedError(f"{locate_file(self._folder, file)} is damaged: {reason}.")
