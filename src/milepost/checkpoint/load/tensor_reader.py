"""Fills tensors from a checkpoint's pieces, however they were sharded when it was saved.

A stored tensor consists of *pieces*, which are boxes of it that each lie in one file. A live
tensor, or a rank's shard of it, needs those that overlap it. Their bytes go straight into its
memory wherever the two layouts agree, and otherwise through a bounded amount of staging memory.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.format import names
from milepost.checkpoint.format.chunks import Files, Scratch, address_of
from milepost.checkpoint.format.manifest import Manifest, Node, Piece, StoredTensor
from milepost.checkpoint.format.tensor_file import Shape
from milepost.device import cuda
from milepost.device.accelerator import CPU, synchronize
from milepost.errors import UsageError
from milepost.runtime import distributed
from milepost.storage import Location
from milepost.tensors import raw
from milepost.tensors.dtensors import Box, box_of, is_dtensor, local_part, sharding_of

META = torch.device("meta")
_STAGING_BYTES = 64 << 20
_LEAST_PINNED_BYTES = 64 << 20
"""A restore of less into GPUs would pin about as much memory as it copies."""


class PinnedScratch(Scratch):
    """Page-locked memory for the chunks on their way to a GPU.

    Where CUDA refuses to pin it, it stays pageable, which is only slower.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pins: dict[int, cuda.Pin] = {}

    def _allocate(self, size: int) -> mmap.mmap:
        memory = super()._allocate(size)
        self._pins[address_of(memory)] = cuda.Pin(memory, self._device)
        return memory

    def _free(self, memory: mmap.mmap) -> None:
        self._pins.pop(address_of(memory)).close()


class _Span(NamedTuple):
    """Bytes of a file that go, as they are, into a contiguous tensor."""

    label: str
    start: int
    target: torch.Tensor


class _StagedRead(NamedTuple):
    """Elements of a file that can't be copied as bytes, since strides or a cast apply.

    The range that they span is read into a staging tensor, and a view of that is copied.
    """

    label: str
    start: int
    dtype: torch.dtype
    strides: Shape
    target: torch.Tensor


class InMemoryTensor(StoredTensor):
    """A tensor that is in memory already, for a tree whose others lie in files."""

    values: torch.Tensor

    @classmethod
    def of(cls, key: str, values: torch.Tensor) -> InMemoryTensor:
        """Wraps `values`, so that a node can name it as it would a stored tensor."""
        tensor = cls(key, str(values.dtype).removeprefix("torch."), tuple(values.shape), [])
        tensor.values = values
        return tensor

    def __hash__(self) -> int:
        return hash(self.key)


def overlaps(stored: StoredTensor, box: Box) -> Iterator[tuple[Piece, list[tuple[int, int]]]]:
    """The pieces that a box needs, each with the global bounds of what it gives."""
    first = box.offsets[0] if box.shape else 0
    last = first + (box.shape[0] if box.shape else 0)
    for piece in stored.pieces:
        if box.shape and not first - piece.shape[0] < piece.offsets[0] < last:
            continue
        bounds = [
            (max(start, other), min(start + size, other + other_size))
            for start, size, other, other_size in zip(*box, *piece[1:3], strict=True)
        ]
        if all(low < high for low, high in bounds):
            yield piece, bounds


class TensorReader:
    """Collects requests, then reads each chunk that they need once, on several threads."""

    casts = False
    """Whether `request` takes a tensor of another dtype than the stored one."""

    def __init__(self, manifest: Manifest) -> None:
        self.allocate: Callable[[StoredTensor], torch.Tensor] = empty_for
        self._in_memory: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._manifest = manifest
        self._files = Files(manifest.location.parent, manifest.files)
        self._spans: list[_Span] = []
        self._staged: list[_StagedRead] = []

    def check(self, stored: StoredTensor) -> None:
        """Checks a tensor's size against its files, so that a forged size is never allocated."""
        for piece in stored.pieces:
            self._locate(stored, piece)

    def new(self, stored: StoredTensor, device: torch.device = CPU) -> torch.Tensor:
        """Allocates a tensor for `read` to fill. It is on the CPU if `device` can't hold it."""
        self.check(stored)
        tensor = None
        if device != CPU:
            with suppress(RuntimeError, TypeError):  # It may lack the room, or float64.
                tensor = empty_for(stored, device)
        if tensor is None:
            tensor = self.allocate(stored)
        self.request(stored, tensor)
        return tensor

    def like(self, model: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
        """A new tensor with a live one's device, sharding and memory format, which `read` fills."""
        tensor = torch.empty_like(model.detach(), dtype=getattr(torch, stored.dtype))
        self.request(stored, tensor)
        return tensor

    def request(self, stored: StoredTensor, tensor: torch.Tensor) -> None:
        """Has `read` fill a live tensor of the stored shape, or the local shard of a DTensor."""
        box = local_box(stored, tensor)
        if box is None:
            return
        local = local_part(tensor).detach()
        if isinstance(stored, InMemoryTensor):
            if local.numel():
                cuts = [slice(at, at + size) for at, size in zip(*box, strict=True)]
                self._in_memory.append((local, stored.values[tuple(cuts)]))
            return
        dtype = getattr(torch, stored.dtype)
        for piece, target, skipped in _needed(stored, box, local):
            start, strides = self._locate(stored, piece)
            is_raw = not strides and target.dtype == dtype and _takes_raw_bytes(target)
            if is_raw and not skipped:
                self._spans.append(_Span(piece.file, start, target))
                continue
            strides = strides or dense_strides(piece.shape)
            start += dtype.itemsize * sum(map(operator.mul, skipped, strides))
            if is_raw and target.shape[1:] == piece.shape[1:]:
                self._spans.append(_Span(piece.file, start, target))
                continue
            target, strides = torch.atleast_1d(target), strides or (1,)
            row_bytes = dtype.itemsize * strides[0]
            for rows in target.split(max(1, _STAGING_BYTES // max(1, row_bytes))):
                self._staged.append(_StagedRead(piece.file, start, dtype, strides, rows))
                start += len(rows) * row_bytes

    def read(self) -> None:
        """Fills every tensor that has been requested since the last call. Raises DamagedError."""
        while self._in_memory:
            torch.Tensor.copy_(*self._in_memory.pop())
        spans, self._spans = self._spans, []
        staged, self._staged = sorted(self._staged, key=lambda read: read[:2]), []
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        room = _STAGING_BYTES
        targets = [span.target for span in spans] + [read.target for read in staged]
        with closing(_scratch_for(targets)) as scratch:
            for label, start, dtype, strides, target in staged:
                size = span_of(target.shape, strides)
                # Staging on the GPU lets these bytes come from pinned memory too. A transposed
                # tensor can't be split by rows, and may be too large for that.
                is_on_gpu = target.is_cuda and size * dtype.itemsize <= _STAGING_BYTES
                flat = torch.empty(size, dtype=dtype, device=target.device if is_on_gpu else "cpu")
                spans.append(_Span(label, start, flat))
                copies.append((target, flat.as_strided(target.shape, strides)))
                room -= flat.nbytes
                if room <= 0:
                    self._flush(spans, copies, scratch)
                    spans, copies, room = [], [], _STAGING_BYTES
            self._flush(spans, copies, scratch)

    def _locate(self, stored: StoredTensor, piece: Piece) -> tuple[int, Shape | None]:
        """Where a piece starts in its file, and its strides there unless it is dense."""
        if piece.start is not None:
            return piece.start, piece.strides
        return self._files.find(piece.file, stored.key, stored.dtype, piece.shape), None

    def _chunk_size(self, label: str) -> int:
        return self._manifest.files[label].chunk_size

    def _flush(
        self, spans: list[_Span], copies: list[tuple[torch.Tensor, torch.Tensor]], scratch: Scratch
    ) -> None:
        """Reads the spans, and then copies each staged view to its target."""
        wanted: dict[str, dict[int, list[_Span]]] = defaultdict(lambda: defaultdict(list))
        for span in spans:
            size, last = self._chunk_size(span.label), span.start + span.target.nbytes - 1
            for index in range(span.start // size, last // size + 1):
                wanted[span.label][index].append(span)

        def scatter(label: str, index: int, data: memoryview) -> None:
            first, address = index * self._chunk_size(label), address_of(data)
            for _, start, target in wanted[label][index]:
                low, high = max(start, first), min(start + target.nbytes, first + len(data))
                if target.is_cpu:
                    ctypes.memmove(
                        target.data_ptr() + low - start, address + low - first, high - low
                    )
                else:
                    # This thread waits, so its chunk is free afterwards. The others read on.
                    source = torch.frombuffer(data[low - first : high - first], dtype=torch.uint8)
                    raw.flat_bytes(target)[low - start : high - start].copy_(source)

        # The readers' threads don't use the caller's stream, so its queued work must be over.
        synchronize(span.target.device for span in spans if span.target.is_cuda)
        self._files.read_chunks(wanted, scatter, scratch)
        for target, view in copies:
            target.copy_(view)


class InMemoryManifest(Manifest):
    """A manifest that was never written, for tensors that lie elsewhere than in Milepost's files.

    It is made of one tree for each part, and the tensors that those name by id. A subclass gives
    the reader that finds their values.
    """

    def __init__(
        self,
        location: Location,
        trees: dict[str, Node],
        tensors: dict[str, StoredTensor],
        save_id: str = "",
        step: int = 0,
    ) -> None:
        parts = {name: [tree] for name, tree in trees.items()}
        file = location / names.MANIFEST
        super().__init__(file, save_id, step, 0.0, 1, {}, {}, parts, 0, tensors, [])

    def tensor(self, tensor_id: Any) -> StoredTensor:
        stored: StoredTensor = self._tensors[tensor_id]
        return stored

    def open_reader(self) -> TensorReader:
        """A reader for this manifest's tensors."""
        raise NotImplementedError


def reader_of(manifest: Manifest) -> TensorReader:
    """A reader for a manifest's tensors, wherever those lie."""
    if isinstance(manifest, InMemoryManifest):
        return manifest.open_reader()
    return TensorReader(manifest)


def empty_for(stored: StoredTensor, device: torch.device = CPU) -> torch.Tensor:
    """An uninitialized tensor of a stored one's shape and dtype."""
    return torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device=device)


def _scratch_for(targets: list[torch.Tensor]) -> Scratch:
    on_gpus = [target for target in targets if target.is_cuda]
    is_worth_pinning = sum(target.nbytes for target in on_gpus) > _LEAST_PINNED_BYTES
    return PinnedScratch(on_gpus[0].device) if is_worth_pinning else Scratch()


def local_box(stored: StoredTensor, tensor: torch.Tensor) -> Box | None:
    """The box of a stored tensor that this rank's `tensor` holds. None if it holds no part.

    Raises UsageError for a DTensor whose sharding isn't supported.
    """
    if not is_dtensor(tensor):
        return Box((0,) * len(stored.shape), stored.shape)
    try:
        box = box_of(stored.shape, sharding_of(tensor), distributed.rank())
        if box and math.prod(box.shape) and box.shape != local_part(tensor).shape:
            raise ValueError("it isn't sharded as torch.chunk would")
    except ValueError as error:
        raise UsageError(f"{stored.key} can't be restored: {error}.") from None
    return box


def _takes_raw_bytes(tensor: torch.Tensor) -> bool:
    return raw.is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda)


def _needed(
    stored: StoredTensor, box: Box, local: torch.Tensor
) -> Iterator[tuple[Piece, torch.Tensor, Shape]]:
    """Each piece that `local`, which holds `box`, needs, with the view of `local` that it fills.

    The third item is the index within the piece of the first element that is wanted. It is empty
    where the whole piece is.
    """
    if len(stored.pieces) == 1 and box.shape == stored.shape:  # Most tensors need no geometry.
        if local.numel():
            yield stored.pieces[0], local, ()
        return
    for piece, bounds in overlaps(stored, box):
        if piece.shape == box.shape and piece.offsets == box.offsets:
            yield piece, local, ()
            continue
        spans = list(zip(bounds, box.offsets, piece.offsets, strict=True))
        target = local[tuple(slice(low - at, high - at) for (low, high), at, _ in spans)]
        yield piece, target, tuple(low - at for (low, _), _, at in spans)


def dense_strides(shape: Shape) -> Shape:
    """The strides, in elements, of a tensor in row-major order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span_of(shape: Shape, strides: Shape) -> int:
    """How many elements of its storage a view reaches over."""
    steps = zip(shape, strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if all(shape) else 0
