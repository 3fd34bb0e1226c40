"""Lets the ranks of a sharded model fill one file together, so that none has to gather it.

Rank 0 makes the file's image from *stand-ins*: tensors of the whole shape whose memory is never
touched, and so takes no room. A shard along the first axis is one range of its stand-in's bytes,
so each rank can work out where in the file its own bytes go.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from milepost.checkpoint.save.file_images import Image, Span
from milepost.runtime import distributed
from milepost.tensors import raw
from milepost.tensors.dtensors import boxes, identity, is_dtensor, local_part, sharding_of


class Hole(NamedTuple):
    """Bytes of a sharded tensor that belong at `offset` in a file."""

    offset: int
    tensor: int
    """The tensor's number, which is the same on every rank."""
    start: int
    size: int


class Shards:
    """The sharded tensors of one save. Every rank shows it the same ones, in the same order."""

    def __init__(self) -> None:
        self._sharded: list[torch.Tensor] = []
        self._stand_ins: dict[Any, torch.Tensor] = {}
        self._numbers: dict[int, int] = {}
        """By a stand-in's address."""

    def __bool__(self) -> bool:
        return bool(self._sharded)

    @staticmethod
    def can_fill(tensor: torch.Tensor) -> bool:
        """Whether each rank's part of this tensor is one range of the whole's bytes."""
        if not is_dtensor(tensor):
            return True
        try:
            axes = sharding_of(tensor).axes
        except ValueError:
            return False
        local = local_part(tensor)
        return set(axes) <= {0, None} and type(local) is torch.Tensor and raw.is_dense(local)

    def with_stand_ins(self, value: Any) -> Any:
        """Returns a copy of nested containers that has a stand-in for each DTensor."""
        return tree_map_only(is_dtensor, self._stand_in, value)

    def stand_in_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns the stand-in of a DTensor that has been given one."""
        return self._stand_ins.get(identity(tensor))

    def holes_in(self, image: Image) -> tuple[list[Span], list[Hole]]:
        """Divides an image into the spans that have their bytes, and those of stand-ins."""
        spans, holes, addresses = [], [], sorted(self._numbers)
        for span in image:
            address = span.tensor.data_ptr()
            index = bisect_right(addresses, address) - 1 if span.tensor.is_cpu else -1
            number = self._numbers[addresses[index]] if index >= 0 else 0
            if index >= 0 and address < addresses[index] + self._sharded[number].nbytes:
                start = address - addresses[index]
                holes.append(Hole(span.offset, number, start, span.tensor.nbytes))
            else:
                spans.append(span)
        return spans, holes

    def fillings(self, holes: Sequence[Hole]) -> list[Span]:
        """Returns what this rank writes into the holes. Of replicas, the lowest rank writes."""
        spans, rank = [], distributed.rank()
        for offset, number, start, size in holes:
            whole = self._sharded[number]
            held = boxes(tuple(whole.shape), sharding_of(whole))
            if rank not in held or rank != min(r for r, box in held.items() if box == held[rank]):
                continue
            local = raw.flat_bytes(local_part(whole))
            first = held[rank].offsets[0] * whole.nbytes // len(whole) if whole.ndim else 0
            low, high = max(start, first), min(start + size, first + len(local))
            if low < high:
                spans.append(Span(offset + low - start, local[low - first : high - first]))
        return spans

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if (key := identity(tensor)) not in self._stand_ins:
            # Deterministic algorithms would have `torch.empty` fill the memory.
            memory = torch.UntypedStorage(tensor.nbytes, device="cpu")
            empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
            self._stand_ins[key] = empty.set_(memory).view(tensor.shape)
            self._numbers[memory.data_ptr()] = len(self._sharded)
            self._sharded.append(tensor)
        return self._stand_ins[key]
