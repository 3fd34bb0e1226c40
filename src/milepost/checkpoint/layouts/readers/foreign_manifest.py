"""Presents another tool's checkpoint as a manifest, so that `load/` reads it like one of ours.

The parts that a reader has found become trees of nodes, as if Milepost had saved them. One more
part, `tree.ORIGIN`, says where they came from and what was lost on the way.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import torch

from milepost.checkpoint.format.manifest import MAX_NESTING, Node, StoredTensor, checksum
from milepost.checkpoint.format.names import dotted
from milepost.checkpoint.format.notes import Noted
from milepost.checkpoint.format.tensor_file import Shape, byte_count
from milepost.checkpoint.layouts.readers import limits, part_sorting
from milepost.checkpoint.layouts.readers.file_contents import (
    Attributes,
    FileTensor,
    LeftOut,
    SparseTensor,
)
from milepost.checkpoint.layouts.readers.foreign_files import (
    CHUNK_BYTES,
    ForeignFiles,
    UnreadableError,
)
from milepost.checkpoint.layouts.readers.part_sorting import SavedState
from milepost.checkpoint.load.tensor_reader import (
    InMemoryManifest,
    InMemoryTensor,
    TensorReader,
)
from milepost.checkpoint.load.tree import ORIGIN
from milepost.checkpoint.state import values
from milepost.errors import DamagedError, MismatchError, UsageError
from milepost.runtime.threads import for_each
from milepost.storage import Location
from milepost.tensors import private, raw

_COMPARED_BYTES = 64 << 20


class ForeignManifest(InMemoryManifest):
    """The manifest that another tool's checkpoint would have. Making one reads no file."""

    def __init__(
        self, location: Location, files: ForeignFiles, saved: SavedState, step: int | None
    ) -> None:
        trees = _Trees()
        nodes = {name: trees.node(part, name) for name, part in saved.parts.items()}
        self.sources, self._left_out = files, trees.left_out | files.left_out
        facts = {"path": str(location), "left_out": self._left_out, "made_plain": trees.made_plain}
        nodes[ORIGIN] = _Trees().node(facts | saved.facts, ORIGIN)
        # Lightning writes the same weights again as last.ckpt, and those count as the same save.
        model = saved.parts.get("model")
        weights = list(model.values()) if isinstance(model, dict) else []
        sums = [getattr(value, "checksum", 0) for value in weights]
        save_id = checksum(repr([step, sums if any(sums) else files.revisions]).encode())
        self._weight_files = {p.file for t in weights if type(t) is FileTensor for p in t.pieces}
        super().__init__(location, nodes, trees.tensors, save_id, step or 0)
        self._check_size(self.nbytes)

    def require_same_weights(self, weight_sets: dict[str, Any]) -> None:
        """Reads a folder's weights in each of its formats, and raises UsageError if they differ."""
        for name in list(weight_sets)[1:]:
            first = next(iter(weight_sets))
            if difference := self._difference(weight_sets[first], weight_sets[name]):
                raise UsageError(
                    f"{self.location.parent} has weights in both {first} and {name}, and they "
                    f"differ in {difference:.200}. Name the file that you mean, or move the other "
                    "away."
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
                if tensor not in compared and (part_sorting.is_learned(tensor) or not shared):
                    return str(key)
        self._check_size(sum(byte_count(second[key].dtype, second[key].shape) for key in shared))
        reader, size = self.open_reader(), 0
        batch: dict[Any, list[torch.Tensor]] = {}
        for key in shared:
            pair = first[key], second[key]
            batch[key] = [reader.new(StoredTensor(key, t.dtype, t.shape, t.pieces)) for t in pair]
            size += batch[key][0].nbytes
            if size > _COMPARED_BYTES or key is shared[-1]:
                reader.read()
                if differing := [name for name in batch if not _are_equal(*batch[name])]:
                    return str(differing[0])
                batch, size = {}, 0
        return None

    @property
    def nbytes(self) -> int:
        """The size of its tensors, with tied ones counted once."""
        return sum(byte_count(tensor.dtype, tensor.shape) for tensor in self._tensors.values())

    def damaged(self, reason: str) -> DamagedError:
        return UnreadableError(f"{self.location.parent} can't be read: {reason}.")

    def mismatch(self, reason: str) -> MismatchError:
        left = f" Left out of it: {', '.join(list(self._left_out)[:3])}." if self._left_out else ""
        return MismatchError(f"{self.location.parent} doesn't fit this state: {reason}.{left}")

    def has_same_weights(self) -> bool:
        """Whether the files of its weights are still those whose headers it has read."""
        return self.sources.are_unchanged(self._weight_files)

    def open_reader(self) -> TensorReader:
        return _ForeignReader(self)

    def verify(self, part: str = "") -> None:
        """Locates every piece, or those of one part, and compares what checksums the files have.

        Raises DamagedError for the first fault that it finds.
        """
        for name, (tree,) in self.parts.items():
            if isinstance(tree, DamagedError) and part in ("", name):
                raise tree
        tensors = [stored for stored in self._tensors.values() if stored.key.startswith(part)]
        pieces = [(stored.key, piece) for stored in tensors for piece in stored.pieces]
        ranges = {(p.file, *seal): key for key, p in pieces if (seal := p.extent().sealed)}

        def compare(sealed: tuple[Any, ...]) -> None:
            name, start, size, checksum = sealed
            if self.sources.crc32(name, start, size) != checksum:
                raise self.sources.unreadable(name, f"{ranges[sealed]} doesn't match its checksum")

        for_each(ranges, compare, self.sources.folder.parallelism)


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
        """By path, the name of each object that only its own code could rebuild."""
        self.made_plain: dict[str, str] = {}
        """By path, the class of each object that has become a dict of its attributes."""
        self._ids: dict[FileTensor, str] = {}

    def node(self, value: Any, path: str, depth: int = 0) -> Node:
        """The node for the value at `path`. It is None for a value that is left out."""

        def child(item: Any, key: Any) -> Node:
            return self.node(item, dotted(path, key), depth + 1)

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
            self.tensors[tensor_id] = InMemoryTensor.of(
                path, values.tensor_over(values.packed(value))
            )
            return {"array": [tensor_id, value.dtype.str]}
        if self._ids.setdefault(value, tensor_id) == tensor_id:
            self.tensors[tensor_id] = StoredTensor(path, value.dtype, value.shape, value.pieces)
        return {"tensor": self._ids[value]}


def _with_versions(node: Node, state: dict[Any, Any]) -> Node:
    """Notes the modules' versions, which a state dict has in its `_metadata` attribute."""
    metadata = private.metadata_in(state)
    if not isinstance(metadata, dict):
        return node
    entries = {k: v for k, v in metadata.items() if type(k) is str and isinstance(v, dict)}
    return Noted({"type": "state_dict", "metadata": _simple(entries)}, node)


def _simple(entries: dict[Any, Any]) -> dict[str, Any]:
    """Nested dicts with only their integers and strings."""
    return {
        str(key): _simple(value) if isinstance(value, dict) else value
        for key, value in entries.items()
        if isinstance(value, dict | int | str)
    }


class _ForeignReader(TensorReader):
    """Finds each piece where the parsers said that it lies, and casts to the live dtype."""

    casts = True

    def __init__(self, manifest: ForeignManifest) -> None:
        super().__init__(manifest)
        self._files: Any = manifest.sources

    def _locate(self, stored: StoredTensor, piece: Any) -> tuple[int, Shape | None]:
        start, strides, _ = piece.extent()
        return start, strides

    def _chunk_size(self, label: str) -> int:
        return CHUNK_BYTES
