"""What a reader finds in a file, besides plain values and NumPy's arrays."""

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
    """A box of a tensor."""

    file: str
    offsets: Shape
    shape: Shape
    extent: Callable[[], Extent]
    """It may cost a read, so it is asked only for the pieces that are needed."""


@dataclass(eq=False)
class FileTensor:
    """A tensor that hasn't been read. Tied ones are one object."""

    dtype: str
    shape: Shape
    pieces: list[FilePiece]
    checksum: int = 0
    """Of its storage, where that is known without a read."""

    @classmethod
    def whole(
        cls, file: str, dtype: str, shape: Shape, extent: Callable[[], Extent], checksum: int = 0
    ) -> FileTensor:
        return cls(dtype, shape, [FilePiece(file, (0,) * len(shape), shape, extent)], checksum)


@dataclass
class SparseTensor:
    indices: FileTensor
    values: FileTensor
    shape: Shape
    is_coalesced: bool


@dataclass
class LeftOut:
    """Stands for something that only its own code could rebuild."""

    name: str


class Attributes(dict[Any, Any]):
    """Those of an object whose class is never looked up."""

    name = ""


class InnerTensors(dict[str, Any]):
    """Those of a tensor subclass."""


def sizes_from(sizes: Any) -> Shape:
    """Strides, offsets or a shape. Raises ValueError or TypeError for anything else."""
    check(len(sizes) <= MAX_DIMENSIONS)
    check(all(type(size) is int and 0 <= size < _MOST_ELEMENTS for size in sizes))
    return tuple(sizes)


def shape_from(sizes: Any) -> Shape:
    shape = sizes_from(sizes)
    check(math.prod(size or 1 for size in shape) < _MOST_ELEMENTS)
    return shape


def check(condition: object) -> None:
    if not condition:
        raise ValueError
