"""Decides which rank writes which bytes, and where they lie in which file.

Every rank works the same plan out of the same specs, so planning needs no communication. A *slot*
is a piece of a tensor that this rank writes, and the later stages refer to slots by their index.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import checksum
from milepost.checkpoint.format.tensor_file import (
    MAX_HEADER_BYTES,
    Shape,
    build_header,
    byte_count,
    item_size,
)
from milepost.errors import require
from milepost.tensors.dtensors import Box, Sharding, boxes

_LEAST_SHARE = 8 << 20

Role = Literal["shared", "first", "each", "own"]
"""Who writes a tensor.

- `shared`: the ranks that hold it divide the work.
- `first`: the lowest rank that holds it, as for a buffer.
- `each`: every rank that holds it, as for a buffer or a replicated DTensor that differs by rank.
- `own`: this rank, and the others know nothing of it.
"""


class TensorSpec(NamedTuple):
    """All that planning needs to know of a tensor. `shape` is the whole's, and not a shard's."""

    id: str
    """Its key in the manifest: `PART/KEY`, or `PART@RANK/KEY` for a rank's own."""
    part: str
    dtype: str
    shape: Shape
    role: Role = "shared"
    sharding: Sharding | None = None
    """None where every rank has all of it."""


class Slot(NamedTuple):
    """A piece of a tensor that this rank writes. `offset` and `size` are in bytes."""

    tensor: int
    """The tensor's index among the specs."""
    shape: Shape
    first_row: int | None
    """Where the piece starts in a replicated tensor that the ranks divide."""
    offset: int = 0
    """Where it lies in its file."""
    size: int = 0


class FileLayout(NamedTuple):
    """One of this rank's safetensors files, with its finished header."""

    label: str
    size: int
    header: bytes
    slots: range
    """Which of the plan's slots follow the header."""
    is_steady: bool


class SavePlan:
    """This rank's files and slots for a save, and the manifest's entries for the tensors.

    `groups` has a number for each spec, from `Grouping`, and a part has a file for each number on
    each rank. `first_part` names the empty file that rank 0 writes if it has no tensor, and the
    replicated tensors of `whole_part` each go into one file. A plan holds no tensor, so it serves
    for as long as its arguments stay the same.
    """

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        first_part: str,
        rank: int = 0,
        world_size: int = 1,
        groups: Sequence[int] = (),
        whole_part: str | None = None,
    ) -> None:
        self.specs = specs
        self.first_part, self.whole_part = first_part, whole_part
        self.groups = list(groups) or [0] * len(specs)
        self.shared_entries: dict[str, dict[str, Any]] = {}
        """The manifest's entries for the ranks' common tensors, which are alike on all ranks."""
        self.own_entries: dict[str, dict[str, Any]] = {}
        self.layouts: list[list[Any]] = []
        """The manifest's `layouts`: the pieces into which tensors are split."""
        self.copies: list[list[str]] = []
        """Lists of the files in which ranks keep their own values of a buffer."""
        self.is_staged = False
        """Whether some of the tensors that ranks have in common lie on only a few of them."""
        self.slots: list[Slot] = []
        self.files: list[FileLayout] = []
        self._rank, self._world_size = rank, world_size
        self._layout_index: dict[Any, tuple[int, Box | None]] = {}
        self._copies_index: dict[Any, int] = {}
        self._pieces: dict[tuple[str, int], list[Slot]] = defaultdict(list)
        kinds = {
            (spec.part, spec.role, group) for spec, group in zip(specs, self.groups, strict=True)
        }
        counts = Counter(part for part, _, _ in kinds)
        self._undivided = {part for part, role, _ in kinds if role == "own" and counts[part] == 1}
        self._assign()
        if rank == 0 and not self._pieces:
            # Without a file, a lost manifest would leave no trace.
            self._pieces[first_part, 0] = []
        for (part, group), slots in self._pieces.items():
            self._lay_out(part, group, slots)
        self.order = [slot.tensor for slot in self.slots]
        """Each slot's index among the specs."""
        self.ids = [specs[index].id for index in self.order]
        self.nbytes = sum(file.size for file in self.files)
        shared = [self.shared_entries, self.layouts, self.copies] if world_size > 1 else []
        self.fingerprint = checksum(repr(shared).encode())
        """Equal on all ranks, if their plans fit together."""

    def dtype_of(self, slot: int) -> str:
        """Returns the dtype of a slot's tensor."""
        return self.specs[self.order[slot]].dtype

    def _assign(self) -> None:
        # Each steady group is dealt out alone, so that its files stay as they are.
        replicated: dict[Any, list[tuple[int, int]]] = defaultdict(list)
        everyone = range(self._world_size)
        for index, spec in enumerate(self.specs):
            if self._world_size == 1 or spec.role == "own":
                self._whole(index, self._rank)
                continue
            is_partly_held = spec.sharding and len(spec.sharding.ranks) < self._world_size
            holders = spec.sharding.ranks if spec.sharding and is_partly_held else everyone
            self.is_staged |= bool(is_partly_held)
            if spec.role == "first" or not math.prod(spec.shape):
                self._whole(index, holders[0])
            elif spec.role == "each":
                self._by_each(index, holders)
            elif spec.sharding and any(axis is not None for axis in spec.sharding.axes):
                self._split(index, spec.sharding)
            else:
                batch = (spec.part, self.groups[index]) if self.groups[index] else None
                replicated[batch, holders].append((byte_count(spec.dtype, spec.shape), index))
        has_shards = bool(self.layouts)
        for (_, holders), pairs in replicated.items():
            self._divide(pairs, holders, has_shards)

    def _divide(
        self, replicated: list[tuple[int, int]], holders: Sequence[int], has_shards: bool
    ) -> None:
        """Deals out (size, index) pairs evenly."""
        total, writers = sum(size for size, _ in replicated), len(holders)
        if has_shards:
            # Every rank reads all of these back, in whole chunks, so they go into few files.
            writers = max(1, min(writers, total // _LEAST_SHARE))
        by_rows = Sharding((writers,), tuple(holders[:writers]), (0,))
        loads = sorted((0, rank) for rank in by_rows.ranks)
        for size, index in sorted(replicated, reverse=True):
            shape = self.specs[index].shape
            is_large = size > total / writers / 4 and self.specs[index].part != self.whole_part
            if is_large and shape and shape[0] >= writers > 1:
                self._split(index, by_rows, from_whole=True)
            else:
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + size, rank))
                self._whole(index, rank)

    def _by_each(self, index: int, holders: Sequence[int]) -> None:
        spec = self.specs[index]
        key = (spec.part, self.groups[index], holders)
        if key not in self._copies_index:
            self._copies_index[key] = len(self.copies)
            self.copies.append([self._label(index, rank) for rank in holders])
        self._enter(spec, file=self._label(index, holders[0]), copies=self._copies_index[key])
        if self._rank in holders:
            self._pieces[spec.part, self.groups[index]].append(Slot(index, spec.shape, None))

    def _whole(self, index: int, rank: int) -> None:
        spec = self.specs[index]
        self._enter(spec, file=self._label(index, rank))
        if rank == self._rank:
            self._pieces[spec.part, self.groups[index]].append(Slot(index, spec.shape, None))

    def _split(self, index: int, sharding: Sharding, *, from_whole: bool = False) -> None:
        spec = self.specs[index]
        copies = zip(sharding.mesh_shape, sharding.axes, strict=True)
        # Replicas take turns to write. `index` can't give the turn, since it differs by rank.
        turn = len(self.shared_entries) % math.prod(size for size, axis in copies if axis is None)
        key = (spec.part, self.groups[index], spec.shape, sharding, turn)
        if key not in self._layout_index:
            holders: dict[Box, list[int]] = defaultdict(list)
            for rank, box in boxes(spec.shape, sharding).items():
                if math.prod(box.shape):
                    holders[box].append(rank)
            writers = {ranks[turn]: box for box, ranks in holders.items()}
            self._layout_index[key] = len(self.layouts), writers.get(self._rank)
            self.layouts.append([[self._label(index, r), *box] for r, box in writers.items()])
        layout, own = self._layout_index[key]
        self._enter(spec, layout=layout)
        if own:
            first_row = own.offsets[0] if from_whole else None
            self._pieces[spec.part, self.groups[index]].append(Slot(index, own.shape, first_row))

    def _label(self, index: int, rank: int) -> str:
        part = self.specs[index].part
        return names.label(part, self._number(part, self.groups[index]), rank, self._world_size)

    def _number(self, part: str, group: int) -> int:
        """Plain data that lies in a single file has the usual name, steady or not."""
        return 0 if part in self._undivided else group

    def _enter(self, spec: TensorSpec, **where: Any) -> None:
        entries = self.own_entries if spec.role == "own" else self.shared_entries
        entries[spec.id] = {"dtype": spec.dtype, "shape": spec.shape, **where}

    def _lay_out(self, part: str, group: int, slots: list[Slot]) -> None:
        # Safetensors allows no gaps, so wide items go first to keep every tensor aligned.
        # Then shards go last, so that what every rank reads lies in few chunks.
        def order(slot: Slot) -> tuple[int, bool, int]:
            spec = self.specs[slot.tensor]
            is_shard = slot.first_row is None and slot.shape != spec.shape
            return -item_size(spec.dtype), is_shard, slot.tensor

        slots.sort(key=order)
        specs = [self.specs[slot.tensor] for slot in slots]
        header = build_header(
            (spec.id.partition("/")[2], spec.dtype, slot.shape)
            for spec, slot in zip(specs, slots, strict=True)
        )
        require(
            len(header) <= MAX_HEADER_BYTES,
            f"Part {part} has {len(slots):,} tensors, too many for one file. Divide it into parts.",
        )
        first, end = len(self.slots), len(header)
        for spec, slot in zip(specs, slots, strict=True):
            size = byte_count(spec.dtype, slot.shape)
            self.slots.append(Slot(slot.tensor, slot.shape, slot.first_row, end, size))
            end += size
        label = names.label(part, self._number(part, group), self._rank, self._world_size)
        self.files.append(FileLayout(label, end, header, range(first, len(self.slots)), group > 0))
