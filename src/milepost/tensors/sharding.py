"""Where a tensor's elements lie: in which memory, and for a DTensor on which rank."""

from __future__ import annotations

import functools
import itertools
import sys
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]


class Box(NamedTuple):
    offsets: Shape
    shape: Shape


class Sharding(NamedTuple):
    mesh_shape: Shape
    ranks: tuple[int, ...]
    """The mesh's ranks, in row-major order."""
    axes: tuple[int | None, ...]
    """For each dimension of the mesh, the tensor's axis that it splits; None where it copies."""


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and rarely in use.
    return module is not None and isinstance(tensor, module.DTensor)


def can_be_sharded() -> bool:
    """Whether this process may hold DTensors, which it can with a single rank too."""
    return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def identity(tensor: torch.Tensor) -> Any:
    """Equal for tied tensors, which are the same elements seen the same way."""
    local = local_part(tensor)
    # An empty shard has no address, yet its rank must see the same ties as the others.
    address = local.data_ptr() or (local.untyped_storage()._cdata, local.storage_offset())
    flags = local.is_conj(), local.is_neg(), local is tensor
    return address, local.dtype, local.shape, local.stride(), local.device, flags


def sharding_of(tensor: Any) -> Sharding:
    """Raises ValueError for placements other than Shard and Replicate."""
    return _sharding(tensor.device_mesh, tuple(tensor.placements), tensor.ndim)


@functools.lru_cache(maxsize=256)
def _sharding(mesh: Any, placements: tuple[Any, ...], dimensions: int) -> Sharding:
    from torch.distributed.tensor import Replicate, Shard

    for placement in placements:
        if type(placement) not in (Shard, Replicate):
            raise ValueError(f"its placement is {placement!r}, not Shard or Replicate")
    axes = tuple(p.dim % dimensions if type(p) is Shard else None for p in placements)
    return Sharding(tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist()), axes)


def boxes(shape: Shape, sharding: Sharding) -> dict[int, Box]:
    """Each rank's box. DTensor splits as `torch.chunk` does, so the last ones may be empty."""
    found = {}
    coordinates = itertools.product(*map(range, sharding.mesh_shape))
    for rank, coordinate in zip(sharding.ranks, coordinates, strict=True):
        offsets, sizes = [0] * len(shape), list(shape)
        for axis, index, count in zip(sharding.axes, coordinate, sharding.mesh_shape, strict=True):
            if axis is not None:
                chunk = -(-sizes[axis] // count)
                start = min(index * chunk, sizes[axis])
                offsets[axis] += start
                sizes[axis] = min(chunk, sizes[axis] - start)
        found[rank] = Box(tuple(offsets), tuple(sizes))
    return found


@functools.lru_cache(maxsize=256)
def box_of(shape: Shape, sharding: Sharding, rank: int) -> Box | None:
    return boxes(shape, sharding).get(rank)
