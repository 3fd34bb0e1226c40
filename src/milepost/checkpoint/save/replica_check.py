"""Checks that the tensors which several ranks hold under one key are replicas of each other.

Shapes can't tell data-parallel ranks from two pipeline stages that number their layers alike, and
nothing enforces a DTensor's `Replicate`. The ranks divide the writing of such a tensor, so replicas
that differed would be saved as a mixture. Each save therefore compares every element.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import xxhash

from milepost.checkpoint.save.plan import TensorSpec
from milepost.errors import SaveError, first_few
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.tensors.dtensors import Sharding, local_part
from milepost.tensors.fingerprints import Fingerprints

logger = Logger(__name__)

_EXACT_BITS = 53
_ADVICE = (
    "Keep copies equal, and give a pipeline stage's layers the names that they have in the whole "
    "model. Where a module or an optimizer is one rank's own, set its attribute per_rank = True."
)


class Replica(NamedTuple):
    """How one rank takes part in comparing a tensor."""

    first_holders: tuple[int, ...]
    """The ranks that hold its first piece, which for a tensor that isn't split is all of it."""
    weight: int
    """The factor of this rank's hash. Those of ranks that should hold the same add up to zero."""
    piece: int
    """The number of the piece that this rank holds."""
    spans_stages: bool
    """Whether the ranks that hold it differ in what else they hold."""
    meshes: int
    """On how many meshes it lies, which is none for a plain tensor."""

    @classmethod
    def among(cls, sharding: Sharding, rank: int, *, spans_stages: bool, meshes: int) -> Replica:
        """Works out the part of `rank` in comparing a tensor that has this sharding."""
        holders: dict[tuple[int, ...], list[int]] = defaultdict(list)
        coordinates = itertools.product(*map(range, sharding.mesh_shape))
        for holder, coordinate in zip(sharding.ranks, coordinates, strict=True):
            pairs = zip(coordinate, sharding.axes, strict=True)
            holders[tuple(at for at, axis in pairs if axis is not None)].append(holder)
        pieces, weight, piece = list(holders.values()), 0, 0
        for number, same in enumerate(pieces):
            if rank in same:
                weight, piece = 1 if rank != same[0] else 1 - len(same), number
        return cls(tuple(pieces[0]), weight, piece, spans_stages, meshes)


class ReplicaCheck:
    """Compares the replicas of all tensors with one small all-reduce.

    Each rank adds up weighted hashes of its tensors, and equal replicas cancel in the ranks' total.
    The numbers stay small enough to be exact as floats.
    """

    def __init__(
        self, specs: Sequence[TensorSpec], replicas: list[Replica], world_size: int
    ) -> None:
        self._specs, self._replicas = specs, replicas
        self._indices = [
            index
            for index, spec in enumerate(specs)
            if len(replicas[index].first_holders) > 1 and spec.role != "each" and all(spec.shape)
        ]
        self._modulus = 1 << (_EXACT_BITS - world_size.bit_length())

    def start(self, sources: Sequence[torch.Tensor]) -> Callable[[], int]:
        """Starts to fingerprint the tensors, and returns a function that gives this rank's term.

        Only that function waits for a GPU. The sum of all ranks' terms is for `are_equal`.
        """
        terms = self._terms(sources)
        return lambda: sum(terms()) % self._modulus

    def are_equal(self, total: float) -> bool:
        """Whether the sum of the ranks' terms shows that all replicas are equal."""
        return not total % self._modulus

    def differing(self, sources: Sequence[torch.Tensor], ranks: Ranks) -> dict[int, Replica]:
        """Returns the tensors whose replicas differ, by index. They are compared no more.

        All ranks call it together. It raises SaveError on all where they can't each save their own.
        """
        sums = ranks.total(ranks.together(lambda: self._terms(sources)()))
        differing = [index for index, total in zip(self._indices, sums, strict=True) if total]
        surprises = []
        for index in differing:
            spec, replica = self._specs[index], self._replicas[index]
            is_buffer = spec.role == "first"
            is_split = spec.sharding and any(axis is not None for axis in spec.sharding.axes)
            if not is_buffer and (replica.spans_stages or replica.meshes > 1 or is_split):
                members = replica.first_holders
                holders = ", ".join(map(str, members[:4])) + ", …" * (len(members) > 4)
                raise key_conflict(f"{name_of(spec)} isn't the same on the ranks {holders}")
            if not is_buffer or replica.spans_stages:
                surprises.append(name_of(spec))
        if surprises and ranks.is_rank_zero:
            logger.notice(
                "Ranks have other values under the same key: %s. Each saves its own and gets it "
                "back on the same ranks, but one process gets only rank 0's. %s",
                *(first_few(surprises), _ADVICE),
            )
        self._indices = sorted(set(self._indices).difference(differing))
        return {index: self._replicas[index] for index in differing}

    def _terms(self, sources: Sequence[torch.Tensor]) -> Callable[[], list[int]]:
        held = [index for index in self._indices if self._replicas[index].weight]
        found = Fingerprints([local_part(sources[index]).detach() for index in held])

        def result() -> list[int]:
            terms = dict.fromkeys(self._indices, 0)
            for index, fingerprint in zip(held, found.result(), strict=True):
                replica = self._replicas[index]
                digest = xxhash.xxh3_64_intdigest(fingerprint, index << 32 | replica.piece)
                terms[index] = digest % self._modulus * replica.weight
            return list(terms.values())

        return result


def name_of(spec: TensorSpec) -> str:
    """Returns a tensor's dotted path in the state, for a message."""
    return spec.id.replace("/", ".", 1)[:300]


def key_conflict(difference: str) -> SaveError:
    """Returns the error for ranks that hold different tensors under one key."""
    return SaveError(f"{difference}, and one key can hold only one tensor. {_ADVICE}")
