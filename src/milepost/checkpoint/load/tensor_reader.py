"""Fills tensors from a checkpoint's pieces, however they were sharded when it was saved."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import torch

from milepost.checkpoint.format.chunks import Files, Scratch, address_of
from milepost.checkpoint.format.manifest import Manifest, Piece, StoredTensor
from milepost.checkpoint.format.tensor_file import item_size
from milepost.device import cuda
from milepost.device.accelerator import CPU, synchronize
from milepost.errors import UsageError
from milepost.runtime import distributed
from milepost.tensors import raw
from milepost.tensors.dtensors import Box, box_of, is_dtensor, local_part, sharding_of


class PinnedScratch(Scratch):
    """Where CUDA refuses, the memory stays pageable, which is only slower."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pinned: set[int] = set()

    def _allocate(self, size: int) -> mmap.mmap:
        memory = super()._allocate(size)
        if cuda.pin(address_of(memory), len(memory), self._device):
            self._pinned.add(address_of(memory))
        return memory

    def _free(self, memory: mmap.mmap) -> None:
        if (address := address_of(memory)) in self._pinned:
            self._pinned.remove(address)
            cuda.unpin(address, self._device)


_STAGING_BYTES = 64 << 20
_LEAST_PINNED_BYTES = 64 << 20
"""A restore of less into GPUs would pin about as much memory as it copies."""


class _Span(NamedTuple):
    """Bytes of a file that go, as they are, into a contiguous tensor."""

    label: str
    start: int
    target: torch.Tensor


class _Detour(NamedTuple):
    """Whole rows of a piece that are read aside, since only some columns, or a stride, apply."""

    label: str
    start: int
    shape: tuple[int, ...]
    columns: tuple[slice, ...]
    target: torch.Tensor


class Given(StoredTensor):
    """A tensor that is in memory already, for a tree whose others lie in files."""

    values: torch.Tensor

    @classmethod
    def of(cls, key: str, values: torch.Tensor) -> Given:
        given = cls(key, str(values.dtype).removeprefix("torch."), tuple(values.shape), [])
        given.values = values
        return given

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
        self.allocate: Callable[[StoredTensor], torch.Tensor] = _empty
        self._given: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._manifest = manifest
        self._files = Files(manifest.location.parent, manifest.files)
        self._spans: list[_Span] = []
        self._detours: list[_Detour] = []

    def check(self, stored: StoredTensor) -> None:
        """Checks a tensor's size against its files, so that a forged size is never allocated."""
        for piece in stored.pieces:
            self._start(stored, piece)

    def new(self, stored: StoredTensor, device: torch.device = CPU) -> torch.Tensor:
        """A whole tensor, which `read` fills. It is on the CPU if the device can't hold it."""
        self.check(stored)
        tensor = None
        if device != CPU:
            with suppress(RuntimeError, TypeError):  # It may lack the room, or float64.
                tensor = _empty(stored, device)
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
        """Has `read` fill a tensor of the stored shape and dtype; a DTensor's local part alone."""
        box = local_box(stored, tensor)
        if box is None:
            return
        local = local_part(tensor).detach()
        if isinstance(stored, Given):
            if local.numel():
                cuts = [slice(at, at + size) for at, size in zip(*box, strict=True)]
                self._given.append((local, stored.values[tuple(cuts)]))
            return
        if len(stored.pieces) == 1 and box.shape == stored.shape and _takes_raw_bytes(local):
            (piece,) = stored.pieces  # Most tensors, which need no geometry.
            if local.numel():
                start = self._start(stored, piece)
                self._spans.append(_Span(piece.file, start, local))
            return
        for piece, bounds in overlaps(stored, box):
            start = self._start(stored, piece)
            whole = piece.shape == box.shape and piece.offsets == box.offsets
            target = local if whole else local[slices_of(bounds, box.offsets)]
            row_bytes = item_size(stored.dtype) * math.prod(piece.shape[1:])
            start += (bounds[0][0] - piece.offsets[0]) * row_bytes if bounds else 0
            if target.shape[1:] == piece.shape[1:] and _takes_raw_bytes(target):
                self._spans.append(_Span(piece.file, start, target))
                continue
            target = torch.atleast_1d(target)
            columns = (slice(None), *slices_of(bounds, piece.offsets)[1:])
            for rows in target.split(max(1, _STAGING_BYTES // row_bytes)):
                shape = (len(rows), *piece.shape[1:])
                self._detours.append(_Detour(piece.file, start, shape, columns, rows))
                start += len(rows) * row_bytes

    def read(self) -> None:
        while self._given:
            torch.Tensor.copy_(*self._given.pop())
        spans, self._spans = self._spans, []
        detours, self._detours = sorted(self._detours, key=lambda detour: detour[:2]), []
        staged: list[tuple[_Detour, torch.Tensor]] = []
        room = _STAGING_BYTES
        targets = [span.target for span in spans] + [detour.target for detour in detours]
        with closing(_scratch_for(targets)) as scratch:
            for detour in detours:
                # On a GPU the rows are set aside there, so that they too come from pinned memory.
                device = detour.target.device if detour.target.is_cuda else "cpu"
                rows = torch.empty(detour.shape, dtype=detour.target.dtype, device=device)
                spans.append(_Span(detour.label, detour.start, rows))
                staged.append((detour, rows))
                room -= rows.nbytes
                if room <= 0:
                    self._flush(spans, staged, scratch)
                    spans, staged, room = [], [], _STAGING_BYTES
            self._flush(spans, staged, scratch)

    def _start(self, stored: StoredTensor, piece: Piece) -> int:
        return self._files.find(piece.file, stored.key, stored.dtype, piece.shape)

    def _chunk_size(self, label: str) -> int:
        return self._manifest.files[label].chunk_size

    def _flush(
        self, spans: list[_Span], staged: list[tuple[_Detour, torch.Tensor]], scratch: Scratch
    ) -> None:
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
        for detour, rows in staged:
            detour.target.copy_(rows[detour.columns])


def reader_of(manifest: Manifest) -> TensorReader:
    """The manifest of another tool's files brings a reader of its own."""
    own: Callable[[], TensorReader] | None = getattr(manifest, "open_reader", None)
    return own() if own else TensorReader(manifest)


def _empty(stored: StoredTensor, device: torch.device = CPU) -> torch.Tensor:
    return torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device=device)


def _scratch_for(targets: list[torch.Tensor]) -> Scratch:
    on_gpus = [target for target in targets if target.is_cuda]
    is_worth_pinning = sum(target.nbytes for target in on_gpus) > _LEAST_PINNED_BYTES
    return PinnedScratch(on_gpus[0].device) if is_worth_pinning else Scratch()


def local_box(stored: StoredTensor, tensor: torch.Tensor) -> Box | None:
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


def slices_of(bounds: list[tuple[int, int]], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(low - at, high - at) for (low, high), at in zip(bounds, origin, strict=True))
