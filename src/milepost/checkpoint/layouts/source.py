"""Another tool's checkpoint behind a manifest, so that the store's own loader reads it."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np
import torch

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import MAX_NESTING, Manifest, Node, StoredTensor, checksum
from milepost.checkpoint.format.notes import Noted
from milepost.checkpoint.format.tensor_file import byte_count
from milepost.checkpoint.layouts import limits, tool_parts
from milepost.checkpoint.layouts.contents import (
    Attributes,
    Extent,
    FileTensor,
    LeftOut,
    SparseTensor,
    span_of,
)
from milepost.checkpoint.layouts.files import CHUNK_BYTES, UnreadableError
from milepost.checkpoint.load.tensor_reader import (
    Given,
    TensorReader,
    local_box,
    overlaps,
    slices_of,
)
from milepost.checkpoint.load.tree import ORIGIN
from milepost.checkpoint.state import parts, values
from milepost.errors import DamagedError, MismatchError, UsageError
from milepost.runtime import memory
from milepost.storage import Location
from milepost.tensors import private, raw
from milepost.tensors.dtensors import local_part

_ASIDE_BYTES = 64 << 20


class ForeignManifest(Manifest):
    """The manifest that another tool's checkpoint would have. It exists only in memory.

    Making one reads the files' headers. It reads tensors only to compare the weights of a folder
    that has them in several formats.
    """

    def __init__(self, location: Location) -> None:
        with memory.gc_paused():
            layout, trees = tool_parts.read(location), _Trees()
            nodes = {name: [trees.node(part, name)] for name, part in layout.parts.items()}
        self.sources, self.known_step = layout.files, layout.step
        self.left_out, self.made_plain = trees.left_out | layout.files.left_out, trees.made_plain
        facts = {"path": str(location), "left_out": self.left_out, "made_plain": self.made_plain}
        nodes[ORIGIN] = [_Trees().node(facts | layout.facts, ORIGIN)]
        # Lightning writes the same weights again as last.ckpt, and those count as the same save.
        model = layout.parts.get("model")
        weights = list(model.values()) if isinstance(model, dict) else []
        sums = [getattr(value, "checksum", 0) for value in weights]
        save_id = checksum(
            repr([layout.step, sums if any(sums) else self.sources.revisions]).encode()
        )
        self._weight_files = {p.file for t in weights if type(t) is FileTensor for p in t.pieces}
        super().__init__(
            *(location / names.MANIFEST, save_id, layout.step or 0, 0.0, 1, {}, {}),
            *(nodes, 0, trees.tensors, []),
        )
        self._check_size(self.nbytes)
        for name, other in list(layout.weight_sets.items())[1:]:
            if difference := self._difference(model, other):
                raise UsageError(
                    f"{location} has weights in both {next(iter(layout.weight_sets))} and {name}, "
                    f"and they differ in {difference:.200}. Name the file that you mean, or move "
                    "the other away."
                )

    def _check_size(self, nbytes: int) -> None:
        if nbytes > (most := limits.tensor_bytes(sum(self.sources.sizes.values()))):
            raise self.damaged(
                f"its tensors expand to more than {most:,} bytes, which is Milepost's limit for "
                "files of this size. If you trust it, save clones of them"
            )

    def _difference(self, first: Any, second: Any) -> str | None:
        """The key of a weight that two formats of one model disagree about."""
        if not (isinstance(first, dict) and isinstance(second, dict)):
            return "what they hold"
        sides = [{k: v for k, v in s.items() if type(v) is FileTensor} for s in (first, second)]
        shared = [key for key in sides[0] if key in sides[1]]
        for side in sides:
            # Only safetensors drops a tied weight's other names, and older files have constants.
            compared = {side[key] for key in shared}
            for key, tensor in side.items():
                if tensor not in compared and (tool_parts.is_learned(tensor) or not shared):
                    return str(key)
        self._check_size(sum(byte_count(second[key].dtype, second[key].shape) for key in shared))
        reader, size = self.open_reader(), 0
        batch: dict[Any, list[torch.Tensor]] = {}
        for key in shared:
            pair = first[key], second[key]
            batch[key] = [reader.new(StoredTensor(key, t.dtype, t.shape, t.pieces)) for t in pair]
            size += batch[key][0].nbytes
            if size > _ASIDE_BYTES or key is shared[-1]:
                reader.read()
                if differing := [name for name in batch if not _are_equal(*batch[name])]:
                    return str(differing[0])
                batch, size = {}, 0
        return None

    @property
    def nbytes(self) -> int:
        return sum(byte_count(tensor.dtype, tensor.shape) for tensor in self._tensors.values())

    def tensor(self, tensor_id: Any) -> StoredTensor:
        stored: StoredTensor = self._tensors[tensor_id]
        return stored

    def damaged(self, reason: str) -> DamagedError:
        return UnreadableError(f"{self.location.parent} can't be read: {reason}.")

    def mismatch(self, reason: str) -> MismatchError:
        left = f" Left out of it: {', '.join(list(self.left_out)[:3])}." if self.left_out else ""
        return MismatchError(f"{self.location.parent} doesn't fit this state: {reason}.{left}")

    def has_same_weights(self) -> bool:
        """Whether the files of its weights are still those whose headers it has read."""
        return self.sources.are_unchanged(self._weight_files)

    def open_reader(self) -> TensorReader:
        return _ForeignReader(self)

    def verify(self, part: str = "") -> None:
        """Finds every piece, or those of one part, and compares what checksums the files have."""
        for name, (tree,) in self.parts.items():
            if isinstance(tree, DamagedError) and part in ("", name):
                raise tree
        tensors = [stored for stored in self._tensors.values() if stored.key.startswith(part)]
        pieces = [(stored.key, piece) for stored in tensors for piece in stored.pieces]
        for (name, sealed), key in {(p.file, p.extent().sealed): key for key, p in pieces}.items():
            if sealed and self.sources.crc32(name, *sealed[:2]) != sealed[2]:
                raise self.sources.unreadable(name, f"{key} doesn't match its checksum")


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they have the same bits, once the more precise one is rounded as the other is."""
    if first.is_floating_point() and second.is_floating_point():
        dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        first, second = first.to(dtype), second.to(dtype)
    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and torch.equal(raw.flat_bytes(first), raw.flat_bytes(second))


class _Trees:
    """Makes a manifest's nodes of what a reader has found."""

    def __init__(self) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.left_out: dict[str, str] = {}
        self.made_plain: dict[str, str] = {}
        """By path, the name of what was there; and so is `left_out`."""
        self._ids: dict[FileTensor, str] = {}

    def node(self, value: Any, path: str, depth: int = 0) -> Node:
        def child(item: Any, key: Any) -> Node:
            return self.node(item, parts.join(path, key), depth + 1)

        if encode := values.ENCODERS.get(type(value)):
            return encode(value)
        if isinstance(value, DamagedError):
            return value
        if isinstance(value, FileTensor | np.ndarray):
            return self._tensor(value, path)
        if isinstance(value, np.generic):
            return values.encode_numpy_scalar(value)
        if isinstance(value, SparseTensor):
            note = {"type": "sparse", "shape": [*value.shape], "coalesced": value.is_coalesced}
            return Noted(note, child({"indices": value.indices, "values": value.values}, ""))
        if isinstance(value, LeftOut) or depth > MAX_NESTING - 4:
            self.left_out[path] = getattr(value, "name", "a value that nests too deeply")
            return None
        if isinstance(value, dict):
            if isinstance(value, Attributes):
                self.made_plain[path] = value.name
            items = [(key, item, child(item, key)) for key, item in value.items()]
            pairs = [[child(k, k), node] for k, item, node in items if type(item) is not LeftOut]
            return _with_versions({values.mapping_tag(value) or "dict": pairs}, value)
        elements = [child(item, index) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [elements, value.maxlen]}
        return elements if type(value) is list else {values.COLLECTION_TAGS[type(value)]: elements}

    def _tensor(self, value: Any, path: str) -> Node:
        tensor_id = f"{len(self.tensors)}/{path}"
        if isinstance(value, np.ndarray):
            self.tensors[tensor_id] = Given.of(path, values.tensor_over(values.packed(value)))
            return {"array": [tensor_id, value.dtype.str]}
        if self._ids.setdefault(value, tensor_id) == tensor_id:
            self.tensors[tensor_id] = StoredTensor(path, value.dtype, value.shape, value.pieces)
        return {"tensor": self._ids[value]}


def _with_versions(node: Node, state: dict[Any, Any]) -> Node:
    metadata = private.metadata_in(state)
    if not isinstance(metadata, dict):
        return node
    entries = {k: v for k, v in metadata.items() if type(k) is str and isinstance(v, dict)}
    return Noted({"type": "state_dict", "metadata": _simple(entries)}, node)


def _simple(entries: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(key): _simple(value) if isinstance(value, dict) else value
        for key, value in entries.items()
        if isinstance(value, dict | int | str)
    }


class _ForeignReader(TensorReader):
    """Also takes tensors that lie in their files with strides, or that are to be cast.

    Those are read aside, a few at a time.
    """

    casts = True

    def __init__(self, manifest: ForeignManifest) -> None:
        super().__init__(manifest)
        self._files: Any = manifest.sources
        self._aside: list[tuple[str, Any, torch.Tensor, tuple[slice, ...]]] = []

    def check(self, stored: StoredTensor) -> None:
        for piece in stored.pieces:
            self._start(stored, piece)

    def request(self, stored: StoredTensor, tensor: torch.Tensor) -> None:
        box = local_box(stored, tensor)
        needed: Any = list(overlaps(stored, box)) if box else []
        is_cast = tensor.dtype != getattr(torch, stored.dtype)
        if not box or not needed or not (is_cast or any(p.extent().strides for p, _ in needed)):
            return super().request(stored, tensor)
        for piece, bounds in needed:
            target = local_part(tensor).detach()[slices_of(bounds, box.offsets)]
            self._aside.append((stored.dtype, piece, target, slices_of(bounds, piece.offsets)))
        return None

    def read(self) -> None:
        aside, self._aside = self._aside, []
        copies, room = [], _ASIDE_BYTES
        for dtype, piece, target, wanted in aside:
            view = self._view(dtype, piece, wanted)
            copies.append((target, view))
            room -= view.untyped_storage().nbytes()
            if room <= 0:
                self._read_and_copy(copies)
                copies, room = [], _ASIDE_BYTES
        self._read_and_copy(copies)

    def _view(self, dtype: str, piece: Any, wanted: tuple[slice, ...]) -> torch.Tensor:
        """The wanted box of a piece, over only as much of its storage as that reaches."""
        start, strides, _ = piece.extent()
        strides = strides or tuple(math.prod(piece.shape[n + 1 :]) for n in range(len(wanted)))
        shape = tuple(cut.stop - cut.start for cut in wanted)
        skipped = sum(cut.start * stride for cut, stride in zip(wanted, strides, strict=True))
        extent = Extent(start + byte_count(dtype, [skipped]))
        flat: Any = FileTensor.whole(piece.file, dtype, (span_of(shape, strides),), lambda: extent)
        storage = torch.empty(flat.shape, dtype=getattr(torch, dtype), device="cpu")
        super().request(StoredTensor("", dtype, flat.shape, flat.pieces), storage)
        return storage.as_strided(shape, strides)

    def _read_and_copy(self, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().read()
        for target, view in copies:
            target.copy_(view)

    def _start(self, stored: StoredTensor, piece: Any) -> int:
        return int(piece.extent().start)

    def _chunk_size(self, label: str) -> int:
        return CHUNK_BYTES
