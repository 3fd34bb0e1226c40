"""Lets a capture reuse what the last one made of a module's or an optimizer's tensors.

Only their names, shapes and ties are reused, and never their values. Encoding tensors one by one
holds the training loop, and with thousands of small ones this halves the CPU time of `save`.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.save.plan import Role, TensorSpec
from milepost.checkpoint.state.parts import StateIndex
from milepost.tensors.dtensors import identity

_FORM = operator.attrgetter("shape", "dtype")


@dataclass
class FoundTensors:
    """The tensors that a capture has found so far. `Capture` describes the first three lists."""

    specs: list[TensorSpec] = field(default_factory=list)
    sources: list[torch.Tensor] = field(default_factory=list)
    deferred: list[bool] = field(default_factory=list)
    ties: dict[Any, int] = field(default_factory=dict)
    """Each tensor's index among the specs, by the key that tied tensors have in common."""
    first_at: dict[int, torch.Tensor] = field(default_factory=dict)
    """The first tensor that was found at each address."""
    keys: set[str] = field(default_factory=set)
    """The names within a file that are taken in the current part."""


class TreePosition(NamedTuple):
    """Where a module or an optimizer stands in the state, which is its key in the cache."""

    part: str
    path: str
    role: Role
    depth: int


class Signature(NamedTuple):
    """All that the encoding of some plain tensors depends on. While it is equal, so is that."""

    context: Any
    addresses: list[int]
    forms: list[Any]
    """Each tensor's shape and dtype."""
    repeated: list[Any]
    """The identities of the tensors that share an address, and so may be tied."""


class Encoding(NamedTuple):
    """One cached result: the encoded node, and what encoding it added to `FoundTensors`."""

    signature: Signature
    node: Node
    specs: list[TensorSpec]
    deferred: list[bool]
    picks: list[int]
    """Which of the tensors each spec stands for."""
    ties: dict[Any, int]
    keys: set[str]


CacheEntries = dict[tuple[TreePosition, str], Any]
"""What one capture leaves for the next. It holds no tensor, so it keeps no memory in use."""


class PlanCache:
    """Skips the encoding of tensors that have the same signature as at the last capture.

    Each capture has its own. It looks in `earlier`, the last one's entries, and collects the next
    one's in `cached`. Where `earlier` is None, no tensors are cached.
    """

    def __init__(
        self, earlier: CacheEntries | None, found: FoundTensors, index: StateIndex
    ) -> None:
        self.cached: CacheEntries = {}
        self._earlier, self._found, self._index = earlier, found, index
        self._reused_modules = 0

    def module(
        self, position: TreePosition, tensors: list[Any], context: Any, encode: Callable[[], Node]
    ) -> Node:
        """Returns the node of a module's state dict, from the cache or else from `encode`.

        `encode` adds `tensors` to the capture's `FoundTensors`. It may depend on nothing but them,
        `position` and `context`.
        """
        node, is_reused = self._node(position, tensors, context, encode)
        self._reused_modules += is_reused
        return node

    def slots(
        self, position: TreePosition, tensors: list[Any], context: Any, encode: Callable[[], Node]
    ) -> Node:
        """Returns the node of an optimizer's state for each parameter, in the way of `module`."""
        return self._node(position, tensors, context, encode)[0]

    def labels(
        self, position: TreePosition, parameters: list[torch.Tensor], addresses: list[int]
    ) -> list[str | None]:
        """Returns the name in the state of each of an optimizer's parameters, or None for none.

        The last names are reused if all modules came from the cache, and the parameters are the
        same objects at the same addresses.
        """
        index = self._index
        context = list(index.modules), list(map(id, parameters)), addresses
        before, labels = (self._earlier or {}).get((position, "labels"), (None, []))
        are_modules_same = self._reused_modules == len(index.modules)
        if before != context or not are_modules_same or index.loose or None in labels:
            labels = [index.name_of(parameter) for parameter in parameters]
        self.cached[position, "labels"] = context, labels
        return list(labels)

    def _node(
        self, position: TreePosition, tensors: list[Any], context: Any, encode: Callable[[], Node]
    ) -> tuple[Node, bool]:
        if self._earlier is None:
            return encode(), False
        found, first = self._found, len(self._found.specs)
        signature = _signature_of(tensors, (context, first, len(found.keys)))
        if not signature or not found.first_at.keys().isdisjoint(signature.addresses):
            return encode(), False
        known: Encoding | None = self._earlier.get((position, "tensors"))
        if known and known.signature == signature and found.keys.isdisjoint(known.keys):
            found.specs += known.specs
            found.sources += map(tensors.__getitem__, known.picks)
            found.deferred += known.deferred
            found.ties |= known.ties
            found.keys |= known.keys
            found.first_at.update(zip(signature.addresses[::-1], tensors[::-1], strict=True))
            self.cached[position, "tensors"] = known
            return known.node, True
        tie_count, keys = len(found.ties), set(found.keys)
        node = encode()
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.cached[position, "tensors"] = Encoding(
            signature,
            node,
            found.specs[first:],
            found.deferred[first:],
            [indices[id(source)] for source in found.sources[first:]],
            dict(itertools.islice(found.ties.items(), tie_count, None)),
            found.keys - keys,
        )
        return node, False


def _signature_of(tensors: Sequence[Any], context: Any) -> Signature | None:
    """Returns None unless all are plain tensors with memory of their own."""
    if set(map(type, tensors)) != {torch.Tensor}:
        return None
    try:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        forms = list(map(_FORM, tensors))
    except RuntimeError:  # A sparse or a nested tensor.
        return None
    distinct, repeated = set(addresses), []
    if 0 in distinct:
        return None
    if len(distinct) < len(addresses):
        counts = Counter(addresses)
        repeated = [identity(t) for t, at in zip(tensors, addresses, strict=True) if counts[at] > 1]
    return Signature(context, addresses, forms, repeated)
