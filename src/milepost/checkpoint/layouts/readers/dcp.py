"""Reads a `torch.distributed.checkpoint` directory, whichever ranks wrote it.

Its `.metadata` is a pickle that says where each piece of each value lies. A piece is a range of a
file, which holds what `torch.save` makes of it.
"""

from __future__ import annotations

import functools
import math
import re
import secrets
from collections import Counter, defaultdict
from typing import Any

from milepost.checkpoint.format.tensor_file import DTYPES, Shape
from milepost.checkpoint.layouts.readers import (
    limits,
    opcodes,
    part_sorting,
    torch_files,
    weight_files,
)
from milepost.checkpoint.layouts.readers.file_contents import (
    Extent,
    FilePiece,
    FileTensor,
    LeftOut,
    check,
    shape_from,
    sizes_from,
)
from milepost.checkpoint.layouts.readers.file_types import DCP_METADATA
from milepost.checkpoint.layouts.readers.foreign_files import ForeignFiles
from milepost.checkpoint.layouts.readers.part_sorting import SavedState

_KIND = "a part of a distributed checkpoint"
_Range = tuple[str, int, int]


def read(files: ForeignFiles, listing: list[str]) -> SavedState:
    """Reads the metadata of a folder whose entries are `listing`, and sorts it into parts."""
    content = _Directory(files).content(set(listing))
    if "meta.pt" in listing:  # Lightning's sharded checkpoints keep their plain values apart.
        content = part_sorting.joined(content, weight_files.saved_dict(files, "meta.pt"), "meta")
    return part_sorting.sort(content, files.folder)


class _Directory:
    def __init__(self, files: ForeignFiles) -> None:
        self._files = files
        self._ranges: dict[tuple[Any, ...], _Range] = {}
        """By a value's key, followed by the piece's offsets."""
        self._claimed: Counter[str] = Counter()
        self._safetensors = functools.cache(functools.partial(weight_files.read_safetensors, files))

    def content(self, present: set[str]) -> dict[Any, Any]:
        """The state dict that was saved, nested as it was. `present` names the folder's files."""
        files = self._files
        with files.parsing(DCP_METADATA, _KIND):
            # It lists every rank's pieces, so it grows with the number of their files.
            most = limits.VALUES * max(1, sum(name.endswith(".distcp") for name in present))
            with files.opened(DCP_METADATA) as window:
                metadata = opcodes.record(window.buffered(), files.budget, most_opcodes=most).state
            for index, place in metadata["storage_data"].items():
                key, offsets = index.value.state["fqn"], index.value.state.get("offset")
                check(type(key) is str and len(key) <= limits.NAME_LENGTH)
                self._ranges[key, *_sizes(offsets or ())] = self._range(place.state, present)
            paths = metadata.get("planner_data") or {}
            entries = metadata["state_dict_metadata"].items()
            leaves = [(paths.get(key, (key,)), self._value(key, entry)) for key, entry in entries]
            return _nested(leaves, files.budget)

    def _range(self, place: dict[str, Any], present: set[str]) -> _Range:
        name, start, size = place["relative_path"], place["offset"], place["length"]
        check(type(name) is str and len(name) <= limits.NAME_LENGTH and sizes_from([start, size]))
        if name not in present:
            raise self._files.unreadable(DCP_METADATA, f"it names {name!r:.200}, which isn't there")
        if place.get("transform_descriptors"):
            raise self._files.unsupported(name, "compressed or otherwise transformed")
        self._claimed[name] += size  # Or many pieces could have one costly range read again.
        if max(start + size, self._claimed[name]) > self._files.size(name):
            raise self._files.unreadable(name, "it is cut short. Copy or save it again")
        return name, start, size

    def _value(self, key: str, entry: opcodes.Call) -> Any:
        if entry.name.endswith("BytesStorageMetadata"):
            return torch_files.read(self._files, *self._ranges[key,])
        properties = entry.state["properties"].state
        kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
        dtype, shape = opcodes.name_of(kind).removeprefix("torch."), _sizes(entry.state["size"])
        if dtype not in DTYPES:
            return LeftOut(f"a tensor of {dtype}")
        self._files.budget.spend(len(entry.state["chunks"]))
        boxes = [
            (_sizes(c.state["offsets"]), _sizes(c.state["sizes"])) for c in entry.state["chunks"]
        ]
        boxes = sorted(box for box in boxes if all(box[1]))
        if not _is_tiled(shape_from(shape), boxes):
            raise self._files.unreadable(DCP_METADATA, f"its pieces of {key!r:.200} don't add up")
        pieces = []
        for offsets, sizes in boxes:
            where = self._ranges[key, *offsets]
            extent = functools.cache(functools.partial(self._extent, key, where, dtype, sizes))
            pieces.append(FilePiece(where[0], offsets, sizes, extent))
        return FileTensor(dtype, shape, pieces)

    def _extent(self, key: str, where: _Range, dtype: str, shape: Shape) -> Extent:
        name, start, _ = where
        if self._files.read(name, start, 4) == torch_files.ZIP_MAGIC:
            tensor = torch_files.read(self._files, *where)
        else:  # With SerializationFormat.SAFETENSORS, all of a file's tensors start at one place.
            tensor = self._safetensors(name, start).get(key)
        if type(tensor) is not FileTensor or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise self._files.unreadable(name, f"it and {DCP_METADATA} disagree about {key}")
        return tensor.pieces[0].extent()


def _sizes(recorded: Any) -> Shape:
    return sizes_from(recorded.arguments[0] if isinstance(recorded, opcodes.Call) else recorded)


def _is_tiled(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether the boxes hold each element exactly once.

    Comparing them in pairs would take quadratic time. So each cut along an axis gets a random
    coordinate, and the volumes are summed. With a gap or an overlap, that sum is the whole's
    volume by a chance of less than one in 2**57.
    """
    place: dict[tuple[int, int], int] = defaultdict(lambda: secrets.randbits(64))

    def volume(offsets: Shape, sizes: Shape) -> int:
        spans = zip(range(len(shape)), offsets, sizes, strict=True)
        return math.prod(place[axis, at + size] - place[axis, at] for axis, at, size in spans)

    return sum(volume(*box) for box in boxes) == volume((0,) * len(shape), shape)


class _Branch(dict[Any, Any]):
    """A dict or a list that saving has flattened. A list's keys are its indices."""


def _nested(leaves: list[tuple[Any, Any]], budget: limits.Budget) -> dict[Any, Any]:
    """Undoes the flattening of a state dict, from each value's path of keys and indices."""

    def rebuilt(node: Any) -> Any:
        if type(node) is not _Branch:
            return node
        if node and all(type(key) is int for key in node):
            budget.spend(max(node))
            # Saving drops empty dicts.
            return [rebuilt(node.get(index, {})) for index in range(max(node) + 1)]
        # It also turns a dict's keys into strings, such as a scheduler's milestones.
        are_numbers = all(re.fullmatch("0|[1-9][0-9]{0,17}", key) for key in node)
        return {int(key) if are_numbers else key: rebuilt(item) for key, item in node.items()}

    root = _Branch()
    for path, value in leaves:
        limits.at_most(len(path), limits.KEPT_DEPTH, "levels of nesting")
        check(type(path[0]) is str)
        for key in path:
            check(len(key) <= limits.NAME_LENGTH if type(key) is str else sizes_from([key]))
        budget.spend(len(path))
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
        check(type(branch) is _Branch and path[-1] not in branch)
        branch[path[-1]] = value
    content: dict[Any, Any] = rebuilt(root)
    return content
