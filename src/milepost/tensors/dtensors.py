"""Where a tensor's elements lie: in which memory, and for a DTensor on which rank.

A `Sharding` describes a DTensor's layout in plain numbers, so a save can record it and any rank can
work out every other's part.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor, with its start and its length along each axis."""

    offsets: Shape
    shape: Shape


class Sharding(NamedTuple):
    """How a tensor is split or replicated over a device mesh."""

    mesh_shape: Shape
    ranks: tuple[int, ...]
    """The mesh's ranks, in row-major order."""
    axes: tuple[int | None, ...]
    """For each dimension of the mesh, the tensor's axis that it splits; None where it copies."""
    order: tuple[int, ...] = ()
    """The mesh's dimensions in the order in which they split. Empty for first to last."""

    @classmethod
    def whole_on(cls, ranks: tuple[int, ...]) -> Sharding:
        """Returns the sharding of a tensor of which each of these ranks holds a whole copy."""
        return cls((len(ranks),), ranks, (None,))

    def repeated(self, meshes: Sequence[tuple[int, ...]]) -> Sharding:
        """Returns the sharding of a tensor that lies in this way on each of several meshes."""
        ranks = tuple(itertools.chain.from_iterable(meshes))
        order = tuple(dimension + 1 for dimension in self.order)
        return Sharding((len(meshes), *self.mesh_shape), ranks, (None, *self.axes), order)


def is_dtensor(tensor: Any) -> bool:
    """Whether a value is a DTensor. Asking doesn't import `torch.distributed.tensor`."""
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and rarely in use.
    return module is not None and isinstance(tensor, module.DTensor)


def can_be_sharded() -> bool:
    """Whether this process may hold DTensors, which it can with a single rank too."""
    return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()


def local_part(tensor: Any) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, without a copy, or any other tensor as it is."""
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def identity(tensor: torch.Tensor) -> Any:
    """Returns a key that is equal for tied tensors: the same elements, seen the same way."""
    local = local_part(tensor)
    # An empty shard has no address, yet its rank must see the same ties as the others.
    address = local.data_ptr() or (local.untyped_storage()._cdata, local.storage_offset())
    flags = local.is_conj(), local.is_neg(), local is tensor
    return address, local.dtype, local.shape, local.stride(), local.device, flags


def sharding_of(tensor: Any) -> Sharding:
    """Returns a DTensor's sharding.

    Raises ValueError, with a reason for a message, unless each rank holds one box of final values.
    """
    return _sharding(tensor.device_mesh, tuple(tensor.placements), tensor.ndim)


@functools.lru_cache(maxsize=256)
def _sharding(mesh: Any, placements: tuple[Any, ...], dimensions: int) -> Sharding:
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    axes: list[int | None] = []
    for placement in placements:
        if type(placement) not in (Shard, _StridedShard, Replicate):
            raise ValueError(
                f"its placement is {placement!r}. Redistribute it to Shard or Replicate first"
            )
        axes.append(None if type(placement) is Replicate else placement.dim % dimensions)
    factors = [int(p.split_factor) if type(p) is _StridedShard else 1 for p in placements]
    order = _order_of_splits(tuple(mesh.shape), axes, factors) if max(factors) > 1 else ()
    return Sharding(tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist()), tuple(axes), order)


def _order_of_splits(mesh_shape: Shape, axes: list[int | None], factors: list[int]) -> Shape:
    """A strided shard splits an axis that later dimensions have cut into `factor` pieces already.

    That is how FSDP2 describes its shards of what tensor parallelism has left on a rank.
    """
    by_axis: dict[int, list[int]] = {}
    for dimension, axis in reversed(list(enumerate(axes))):
        if axis is not None:
            order = by_axis.setdefault(axis, [])
            pieces = [math.prod(mesh_shape[d] for d in order[:n]) for n in range(len(order) + 1)]
            if factors[dimension] not in pieces:
                raise ValueError(
                    "its strided shards are scattered over the tensor. Redistribute it to Shard or "
                    "Replicate first"
                )
            order.insert(pieces.index(factors[dimension]), dimension)
    return tuple(itertools.chain.from_iterable(by_axis.values()))


def boxes(shape: Shape, sharding: Sharding) -> dict[int, Box]:
    """Returns the box of a tensor of this shape that each rank of the mesh holds.

    DTensor splits as `torch.chunk` does, so the last boxes may be empty.
    """
    found = {}
    coordinates = itertools.product(*map(range, sharding.mesh_shape))
    for rank, coordinate in zip(sharding.ranks, coordinates, strict=True):
        offsets, sizes = [0] * len(shape), list(shape)
        for dimension in sharding.order or range(len(coordinate)):
            if (axis := sharding.axes[dimension]) is not None:
                chunk = -(-sizes[axis] // sharding.mesh_shape[dimension])
                start = min(coordinate[dimension] * chunk, sizes[axis])
                offsets[axis] += start
                sizes[axis] = min(chunk, sizes[axis] - start)
        found[rank] = Box(tuple(offsets), tuple(sizes))
    return found


@functools.lru_cache(maxsize=256)
def box_of(shape: Shape, sharding: Sharding, rank: int) -> Box | None:
    """Returns the box that one rank holds, or None if that rank isn't in the mesh."""
    return boxes(shape, sharding).get(rank)
