"""The least that a checked save can cost: a warm copy, XXH3 and direct I/O, with no format."""

import errno
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import xxhash

from benchmarks.contender import Contender, Wait
from benchmarks.workload import Workload

_CHUNK = 16 << 20
_THREADS = 4


class Floor(Contender):
    """Copies the tensors into one reused buffer, and writes that as one raw file."""

    def __init__(self, workload: Workload, root: Path) -> None:
        super().__init__(workload, root)
        self._live = list(workload.tensors().values())
        size = workload.nbytes + -workload.nbytes % mmap.PAGESIZE
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        flat = torch.frombuffer(self._memory, dtype=torch.float32, count=workload.nbytes // 4)
        pieces = flat.split([tensor.numel() for tensor in self._live])
        self._copies = [piece.view_as(x) for piece, x in zip(pieces, self._live, strict=True)]
        self._checksums: dict[int, int] = {}
        self._address = flat.data_ptr()
        if workload.device.type == "cuda":
            torch.cuda.cudart().cudaHostRegister(self._address, size, 0)

    def save(self, step: int) -> Wait:
        for copy, live in zip(self._copies, self._live, strict=True):
            copy.copy_(live, non_blocking=True)
        self.workload.synchronize()
        writer = threading.Thread(target=self._write, args=[step])
        writer.start()
        return writer.join

    def restore(self, step: int) -> None:
        file = _open_direct(self.folder(step) / "state", os.O_RDONLY)

        def read(start: int) -> None:
            chunk = memoryview(self._memory)[start : start + _CHUNK]
            os.preadv(file, [chunk], start)
            if xxhash.xxh3_64_intdigest(chunk) != self._checksums[start]:
                raise OSError(f"The chunk at {start} is damaged.")

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read, range(0, len(self._memory), _CHUNK)))
        os.close(file)
        for copy, live in zip(self._copies, self._live, strict=True):
            live.copy_(copy, non_blocking=True)

    def close(self) -> None:
        if self.workload.device.type == "cuda":
            torch.cuda.cudart().cudaHostUnregister(self._address)

    def _write(self, step: int) -> None:
        self.folder(step).mkdir()
        file = _open_direct(self.folder(step) / "state", os.O_WRONLY | os.O_CREAT)
        os.posix_fallocate(file, 0, len(self._memory))

        def write(start: int) -> None:
            chunk = memoryview(self._memory)[start : start + _CHUNK]
            self._checksums[start] = xxhash.xxh3_64_intdigest(chunk)
            os.pwrite(file, chunk, start)

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(write, range(0, len(self._memory), _CHUNK)))
        os.close(file)


def _open_direct(path: Path, flags: int) -> int:
    try:
        return os.open(path, flags | os.O_DIRECT, 0o666)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, flags, 0o666)
