"""Tells whether tensors have changed, by reading each once where it lies.

A save uses this to find frozen weights, to compare the ranks' copies, and to check a copy made
beside the training. On a CUDA device a fingerprint comes from arithmetic, so that little travels to
the host. Elsewhere it is a hash.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import xxhash

from milepost.device import cuda
from milepost.device.accelerator import CPU
from milepost.runtime.threads import for_each
from milepost.tensors import raw

_HOST_PIECE = 8 << 20
_DEVICE_PIECE = 32 << 20
"""The bytes that a GPU fingerprints at once. Their products briefly take twice that memory."""
_ROW = 64 << 10
_MOST_THREADS = 16
_STACKABLE = torch.float32, torch.bfloat16, torch.float16


class Fingerprints:
    """A fingerprint of each tensor as it is now, equal for equal bytes on the same kind of device.

    On a GPU the work is only queued, and `result` waits for it. Creating this may raise
    `torch.OutOfMemoryError`.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.of_host_tensors = [b""] * len(tensors)
        """The fingerprints that need no wait. That of a GPU's tensor is empty here."""
        self._queued: list[tuple[list[int], list[int], Callable[[], torch.Tensor]]] = []
        for device in {tensor.device for tensor in tensors}:
            indices = [index for index, tensor in enumerate(tensors) if tensor.device == device]
            own = [tensors[index] for index in indices]
            if device.type == "cuda":
                order, sums = _row_sums_of_all(own)
                lengths = [-(-own[place].nbytes // _ROW) for place in order]
                self._queued.append(([indices[at] for at in order], lengths, cuda.fetch(sums)))
            else:
                for index, digest in zip(indices, _by_hashing(own), strict=True):
                    self.of_host_tensors[index] = digest

    @property
    def are_queued(self) -> bool:
        """Whether any tensor is on a GPU, so that `result` may have to wait."""
        return bool(self._queued)

    def result(self) -> list[bytes]:
        """Waits for the GPUs, and returns the fingerprints in order. Any thread may ask."""
        found = list(self.of_host_tensors)
        for indices, lengths, fetched in self._queued:
            for index, sums in zip(indices, fetched().split(lengths), strict=True):
                found[index] = _digest_of(sums)
        return found


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Returns each tensor's fingerprint, and waits for any GPU to do so."""
    return Fingerprints(tensors).result()


def checked_copy(tensor: torch.Tensor, fingerprint: bytes) -> torch.Tensor | None:
    """Returns a copy of the tensor on the host, or None if the copy lacks this fingerprint."""
    copy = tensor.detach().to("cpu", copy=True)
    found = by_arithmetic(copy) if tensor.is_cuda else _by_hashing([copy])[0]
    return copy if found == fingerprint else None


def threads_for(nbytes: int, pieces: int) -> int:
    """Returns how many threads should read `nbytes` of memory that lie in this many pieces.

    Small pieces get one thread, since several would fight for the GIL.
    """
    if nbytes < pieces << 16:
        return 1
    return max(1, min(torch.get_num_threads(), _MOST_THREADS, nbytes // _HOST_PIECE))


def hash_of_memory(address: int, size: int) -> bytes:
    """Returns the 128-bit hash of `size` bytes of host memory."""
    return xxhash.xxh3_128_digest(raw.memory_at(address, size))


def hash_of_range(tensor: torch.Tensor, start: int, size: int) -> bytes:
    """Returns what `hash_of_memory` would for a copy of the tensor's `size` bytes from `start`."""
    if tensor.is_cpu and raw.is_dense(tensor):
        return hash_of_memory(raw.address_in(tensor, start, size), size)
    copy = torch.empty(size, dtype=torch.uint8, device="cpu")
    raw.copy_to_host(copy.data_ptr(), tensor, start, size)
    return hash_of_memory(copy.data_ptr(), size)


def _by_hashing(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    digests = [[b""] * -(-tensor.nbytes // _HOST_PIECE) for tensor in tensors]

    def digest(piece: tuple[int, int]) -> None:
        index, number = piece
        tensor, start = tensors[index], number * _HOST_PIECE
        size = min(_HOST_PIECE, tensor.nbytes - start)
        digests[index][number] = hash_of_range(tensor, start, size)

    pieces = [(index, number) for index, own in enumerate(digests) for number in range(len(own))]
    threads = threads_for(sum(tensor.nbytes for tensor in tensors), len(pieces))
    # Memory sets the pace, so more than half the threads would add CPU time and little speed.
    for_each(pieces, digest, max(1, threads // 2))
    return [xxhash.xxh3_128_digest(b"".join(own)) for own in digests]


def by_arithmetic(tensor: torch.Tensor) -> bytes:
    """Returns the fingerprint that a GPU takes, for a tensor on any device.

    Each 32-bit word of a 64 KiB row is multiplied by a 64-bit key for its position, and the
    products are summed modulo 2^64, so a GPU sends only 8 bytes a row. Unlike a plain sum, this
    sees moved and negated elements. It always sees a change of one word, and misses any other with
    a chance of at most 2^-32.
    """
    return _digest_of(_row_sums(tensor).cpu())


def _digest_of(sums: torch.Tensor | np.ndarray) -> bytes:
    return xxhash.xxh3_128_digest(np.asarray(sums).tobytes())


class PiecewiseFingerprint:
    """Takes `by_arithmetic` of a copy of `nbytes` that passes through host memory in pieces.

    Any threads may add them, in any order. Each uses only its own core, which torch wouldn't.
    """

    def __init__(self, nbytes: int) -> None:
        self._rows = -(-nbytes // _ROW)
        self._sums: list[tuple[int, np.ndarray]] = []

    def add(self, start: int, piece: memoryview) -> None:
        """Adds the copy's bytes from `start`."""
        data, keys = np.frombuffer(piece, np.uint8), _keys(CPU).numpy()
        while len(data):
            row, lead = divmod(start, _ROW)
            if lead or len(data) < _ROW:  # Zeros add nothing, so a row's parts sum to the whole.
                size = min(len(data), _ROW - lead)
                rows = np.zeros(_ROW, np.uint8)
                rows[lead : lead + size] = data[:size]
            else:
                rows = data[: (size := len(data) - len(data) % _ROW)]
            words = rows.view(np.int32).reshape(-1, len(keys))
            self._sums.append((row, np.einsum("ij,j->i", words, keys)))
            start, data = start + size, data[size:]

    def result(self) -> bytes:
        """Returns the fingerprint, once every piece has been added."""
        total = np.zeros(self._rows, np.int64)
        for row, sums in self._sums:
            total[row : row + len(sums)] += sums
        return _digest_of(total)


def _row_sums_of_all(tensors: Sequence[torch.Tensor]) -> tuple[list[int], torch.Tensor]:
    """Returns an order of the tensors, and their sums one after another in that order.

    Most tensors are a row or less, and a GPU takes those of one kind together.
    """
    order, sums = [], []
    alike: dict[tuple[torch.Size, torch.dtype], list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        is_one_row = 0 < tensor.nbytes <= _ROW and tensor.nbytes % 4 == 0
        is_plain = type(tensor) is torch.Tensor and tensor.dtype in _STACKABLE
        if is_one_row and is_plain and raw.is_dense(tensor):
            alike[tensor.shape, tensor.dtype].append(place)
        else:
            order.append(place)
            sums.append(_row_sums(tensor))
    for places in alike.values():
        order += places
        for first in range(0, len(places), most := _DEVICE_PIECE // _ROW):
            with torch.no_grad():
                stacked = torch.stack([tensors[place] for place in places[first : first + most]])
            sums.append(_sums_of(stacked.reshape(len(stacked), -1).view(torch.int32)))
    return order, torch.cat(sums)


def _sums_of(rows: torch.Tensor) -> torch.Tensor:
    return (rows * _keys(rows.device)[: rows.shape[1]]).sum(1)


def _row_sums(tensor: torch.Tensor) -> torch.Tensor:
    sums = list(map(_sums_of, _words(tensor)))
    return sums[0] if len(sums) == 1 else torch.cat([_keys(tensor.device)[:0], *sums])


def _words(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The bytes as matrices of `int32`. The last row is shorter, and is padded with zeros."""
    is_in_place = raw.is_dense(tensor) and tensor.storage_offset() * tensor.element_size() % 4 == 0
    whole, start = raw.flat_bytes(tensor) if is_in_place else None, 0
    while left := tensor.nbytes - start:
        size = min(_DEVICE_PIECE, left - left % _ROW) or left
        if whole is not None and size % 4 == 0:
            data = whole if size == len(whole) else whole[start : start + size]
        else:
            data = torch.zeros(size + -size % 4, dtype=torch.uint8, device=tensor.device)
            raw.copy_range(data[:size], tensor, start)
        yield data.view(torch.int32).view(max(1, size // _ROW), -1)
        start += size


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    """Returns odd keys that are the same in every process, without using torch's generators."""
    stream = bytearray(hashlib.shake_128(b"milepost").digest(2 * _ROW))
    return (torch.frombuffer(stream, dtype=torch.int64) | 1).to(device)
