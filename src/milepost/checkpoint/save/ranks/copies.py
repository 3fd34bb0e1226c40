"""Checks that the tensors which several ranks hold under one key are copies of each other.

Shapes can't tell data-parallel ranks from two pipeline stages that number their layers alike. Only
a DTensor's `Replicate` says that ranks hold the same, so all else is compared.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import xxhash

from milepost.checkpoint.save.plan import TensorSpec
from milepost.distributed import Ranks
from milepost.errors import SaveError, first_few
from milepost.log import Logger
from milepost.tensors.fingerprints import fingerprints
from milepost.tensors.sharding import local_part

logger = Logger(__name__)

SAMPLED = 64
"""A save compares at least this many of a tensor's elements, and all of a buffer's."""
_MOST_SAMPLED = 1 << 18
"""A tensor with more rows is fingerprinted, which takes nothing off its device."""
_EXACT_BITS = 53
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ADVICE = (
    "Keep copies equal, and give a pipeline stage's layers the names that they have in the whole "
    "model. Where a module or an optimizer is one rank's own, set its attribute per_rank = True."
)


class Copy(NamedTuple):
    """How one rank takes part in comparing a tensor."""

    firsts: tuple[int, ...]
    """The first rank of each mesh that holds it. A plain tensor's mesh is one rank."""
    weight: int
    """The weights of ranks that should hold the same piece add up to zero."""
    piece: int
    spans_stages: bool
    """Whether the ranks that hold it differ in what else they hold."""
    is_on_meshes: bool

    @classmethod
    def among(
        cls, meshes: Sequence[tuple[int, ...]], rank: int, *, spans_stages: bool, is_on_meshes: bool
    ) -> Copy:
        firsts, weight, piece = tuple(mesh[0] for mesh in meshes), 0, 0
        for number, mesh in enumerate(meshes):
            if rank in mesh:
                weight, piece = 1 if number else 1 - len(meshes), mesh.index(rank)
        return cls(firsts, weight, piece, spans_stages, is_on_meshes)


class Copies:
    """Equal hashes cancel in a weighted sum, so one small all-reduce compares all the tensors."""

    def __init__(self, specs: Sequence[TensorSpec], copies: list[Copy], world_size: int) -> None:
        self._specs, self._copies = specs, copies
        self._places = [
            place
            for place, spec in enumerate(specs)
            if len(copies[place].firsts) > 1 and spec.role != "each" and all(spec.shape)
        ]
        self._modulus = 1 << (_EXACT_BITS - world_size.bit_length())
        self._turn = 0

    def term(self, sources: Sequence[torch.Tensor], *, in_full: bool) -> int:
        """This rank's share of the sum for `cancel`."""
        return sum(self._terms(sources, in_full=in_full)) % self._modulus

    def cancel(self, total: float) -> bool:
        """Whether all that the ranks have looked at is equal. They look elsewhere next time."""
        self._turn += 1
        return not total % self._modulus

    def differing(self, sources: Sequence[torch.Tensor], ranks: Ranks) -> list[int]:
        """Compares every element. What it returns is compared no more.

        It raises on every rank where they can't each keep their own.
        """
        sums = ranks.total(ranks.together(lambda: self._terms(sources, in_full=True)))
        differing = [place for place, total in zip(self._places, sums, strict=True) if total]
        surprises = []
        for place in differing:
            spec, copy = self._specs[place], self._copies[place]
            is_buffer = spec.role == "first"
            if not is_buffer and (copy.spans_stages or copy.is_on_meshes):
                holders = ", ".join(map(str, copy.firsts[:4])) + ", …" * (len(copy.firsts) > 4)
                raise two_tensors(f"{name_of(spec)} isn't the same on the ranks {holders}")
            if not is_buffer or copy.spans_stages:
                surprises.append(name_of(spec))
        if surprises and ranks.is_first:
            logger.warning(
                "Ranks have other values under the same key: %s. Each saves its own and gets it "
                "back on the same ranks, but one process gets only the first rank's. %s",
                *(first_few(surprises), _ADVICE),
            )
        self._places = sorted(set(self._places).difference(differing))
        return differing

    def _terms(self, sources: Sequence[torch.Tensor], *, in_full: bool) -> list[int]:
        held = {p: local_part(sources[p]) for p in self._places if self._copies[p].weight}
        # A buffer's few changed elements matter, and its writer reads all of it at once anyway.
        whole = [
            place
            for place, tensor in held.items()
            if in_full
            or self._specs[place].role == "first"
            or tensor.numel() > _MOST_SAMPLED * _stride_in(tensor)
        ]
        found = fingerprints([held.pop(place).detach() for place in whole])
        looks = dict(zip(whole, found, strict=True)) | _samples(held, self._turn)
        terms = dict.fromkeys(self._places, 0)
        for place, look in looks.items():
            copy = self._copies[place]
            digest = xxhash.xxh3_64_intdigest(look, place << 32 | copy.piece)
            terms[place] = digest % self._modulus * copy.weight
        return list(terms.values())


def _stride_in(tensor: torch.Tensor) -> int:
    """It skips no row, since an embedding's copies may differ in only a few. It is odd, so that it
    moves through the columns too."""
    most = min(tensor.numel() // SAMPLED, math.prod(tensor.shape[1:]))
    return max(0, most - 1) | 1


def _samples(tensors: dict[int, torch.Tensor], turn: int) -> dict[int, bytes]:
    """Evenly spaced elements, and other ones at each turn. They leave a device in few copies."""
    batches: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
    for place, tensor in tensors.items():
        count, stride = tensor.numel(), _stride_in(tensor)
        if tensor.is_contiguous():
            first = turn % stride
            size = (count - first + stride - 1) // stride
            sample = tensor.as_strided((size,), (stride,), tensor.storage_offset() + first)
        else:
            at = torch.arange(turn % stride, count, stride, device=tensor.device)
            # Not every dtype can be indexed.
            words = tensor.detach().resolve_conj().resolve_neg()
            words = words.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
            sample = words[torch.unravel_index(at, tensor.shape)].view(tensor.dtype)
        batches[tensor.device, tensor.dtype][place] = sample
    found = {}
    for samples in batches.values():
        joined = torch.cat(list(samples.values())).detach().cpu()
        data, start = joined.view(torch.uint8).numpy().tobytes(), 0
        for place, sample in samples.items():
            found[place] = data[start : (start := start + sample.nbytes)]
    return found


def name_of(spec: TensorSpec) -> str:
    return spec.id.replace("/", ".", 1)[:300]


def two_tensors(difference: str) -> SaveError:
    return SaveError(f"{difference}, and one key can hold only one tensor. {_ADVICE}")
