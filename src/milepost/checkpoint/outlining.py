"""Lists what a checkpoint holds, for `milepost inspect`. One of Milepost's needs no torch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.format.chunks import Files
from milepost.checkpoint.format.manifest import Manifest
from milepost.checkpoint.format.names import dotted
from milepost.checkpoint.format.notes import Noted
from milepost.checkpoint.format.tensor_file import byte_count
from milepost.checkpoint.load.plain_tree import PlainTree
from milepost.checkpoint.state import tags
from milepost.scrubbing import without_secrets


class Item(NamedTuple):
    """One value of a checkpoint's outline, at a dotted path such as `model.fc.weight`."""

    path: str
    text: str
    """A tensor's dtype and shape, or a plain value."""
    nbytes: int | None = None
    """None for a plain value, and for a tensor that is tied to an earlier one."""


def outline(checkpoint: Checkpoint) -> dict[str, list[Item]]:
    """Lists the values of each part, with secrets masked. No tensor's data is needed.

    Where ranks saved values of their own, these are the calling rank's, or rank 0's outside a job.
    """
    with checkpoint.reading():
        values = _ShapeTree(checkpoint.manifest).part_values(checkpoint.parts)
    paths: dict[object, str] = {}
    return {name: list(_items(name, value, paths)) for name, value in values.items()}


def as_text(value: Any) -> str:
    """As `repr`, which refuses a huge integer."""
    return hex(value) if type(value) is int and value.bit_length() > 256 else repr(value)


@dataclass(frozen=True)
class _Shape:
    """Stands for a tensor or an array. Those with the same `source` are tied."""

    dtype: str
    text: str
    nbytes: int | None = None
    source: object = None


class _ShapeTree(PlainTree):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._files = Files(self.source, manifest.files)

    def _noted(self, node: Noted, plain: Callable[[], Any]) -> Any:
        value = plain()
        if node.note["type"] != "sparse":
            return value
        with self.checked():
            dtype = value["values"].dtype
            return _Shape(dtype, f"{dtype} {list(map(int, node.note['shape']))}, sparse")

    def _leaf(self, tag: str, content: Any) -> _Shape:
        if tag == "lazy":
            return _Shape("", "lazy, with no shape yet")
        tensor_id = content if tag == "tensor" else content[0]
        stored = self._entry(tensor_id)
        if self.manifest.files:  # Another tool's manifest lists none.
            self._files.find_all(stored)
        dtype, shape = stored.dtype, stored.shape
        if tag == "array":
            dtype = str(tags.numpy_dtype(content[1]))
            # One of a type that torch lacks is stored as its elements' bytes.
            shape = shape if dtype == stored.dtype else shape[:-1]
        nbytes = byte_count(stored.dtype, stored.shape)
        return _Shape(dtype, f"{dtype} {list(shape)}", nbytes, (tag, tensor_id))


def _items(path: str, value: Any, paths: dict[object, str]) -> Iterator[Item]:
    if isinstance(value, _Shape):
        first = paths.setdefault(value.source, path) if value.source else path
        if first == path:
            yield Item(path, value.text, value.nbytes)
        else:
            yield Item(path, f"{value.text}, tied to {first}")
    elif isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from _items(dotted(path, key), item, paths)
    elif isinstance(value, list | tuple | deque) and _has_structure(value):
        for index, item in enumerate(value):
            yield from _items(dotted(path, index), item, paths)
    else:
        yield Item(path, as_text(without_secrets(value, path)))


def _has_structure(value: Any) -> bool:
    if isinstance(value, list | tuple | deque):
        return any(map(_has_structure, value))
    return isinstance(value, Mapping | _Shape)
