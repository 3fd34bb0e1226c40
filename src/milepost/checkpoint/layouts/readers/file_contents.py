"""The values that a reader makes of another tool's file, besides plain ones and NumPy's arrays.

A tensor is only described, by where its elements lie, so that a load reads just what it needs. The
functions here check the numbers that a file gives for those descriptions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.checkpoint.format.manifest import MAX_DIMENSIONS
from milepost.checkpoint.format.tensor_file import Shape

_MOST_ELEMENTS = 1 << 56


class Extent(NamedTuple):
    """Where the elements of a piece lie in its file."""

    start: int
    strides: Shape | None = None
    """None where they are in row-major order, without gaps."""
    sealed: tuple[int, int, int] | None = None
    """The start, size and CRC-32 of a range around them, where the file has one."""


class FilePiece(NamedTuple):
    """A box of a tensor that lies in one file, at `offsets` within the whole tensor."""

    file: str
    offsets: Shape
    shape: Shape
    extent: Callable[[], Extent]
    """Finds where it lies. That may cost a read, so it is put off until the piece is needed."""


@dataclass(eq=False)
class FileTensor:
    """A tensor that hasn't been read. Tied ones are one object."""

    dtype: str
    shape: Shape
    pieces: list[FilePiece]
    checksum: int = 0
    """The CRC-32 of its storage, or 0 if the file's directory doesn't give one."""

    @classmethod
    def whole(
        cls, file: str, dtype: str, shape: Shape, extent: Callable[[], Extent], checksum: int = 0
    ) -> FileTensor:
        """A tensor that lies in one piece."""
        return cls(dtype, shape, [FilePiece(file, (0,) * len(shape), shape, extent)], checksum)


@dataclass
class SparseTensor:
    """A sparse tensor in COO form, whose indices and values haven't been read."""

    indices: FileTensor
    values: FileTensor
    shape: Shape
    is_coalesced: bool


@dataclass
class LeftOut:
    """Stands for something that only its own code could rebuild. `name` says what it was."""

    name: str


class Attributes(dict[Any, Any]):
    """An object's attributes, which stand for it. `name` is its class, which is never imported."""

    name = ""


class InnerTensors(dict[str, Any]):
    """The plain tensors within a tensor subclass, by attribute, which stand for it."""


def sizes_from(sizes: Any) -> Shape:
    """Checks a file's strides, offsets or shape. Raises ValueError or TypeError if malformed."""
    check(len(sizes) <= MAX_DIMENSIONS)
    check(all(type(size) is int and 0 <= size < _MOST_ELEMENTS for size in sizes))
    return tuple(sizes)


def shape_from(sizes: Any) -> Shape:
    """Checks a shape as `sizes_from` does, and also limits its number of elements."""
    shape = sizes_from(sizes)
    check(math.prod(size or 1 for size in shape) < _MOST_ELEMENTS)
    return shape


def check(condition: object) -> None:
    """Raises ValueError unless `condition` holds. `ForeignFiles.parsing` words the error."""
    if not condition:
        raise ValueError
