"""Lets a capture reuse what the last one made of a module's or an optimizer's tensors.

Only their names, form and ties are reused, and never their values.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.save.plan import TensorSpec
from milepost.tensors.sharding import identity

_FORM = operator.attrgetter("shape", "dtype")


class Signature(NamedTuple):
    """All that the encoding of some plain tensors depends on."""

    context: Any
    addresses: list[int]
    forms: list[Any]
    repeated: list[Any]
    """The identities of the tensors that share an address, and so may be tied."""


class Encoding(NamedTuple):
    signature: Signature
    node: Node
    specs: list[TensorSpec]
    deferred: list[bool]
    picks: list[int]
    """Which of the tensors each spec stands for."""
    ties: dict[Any, int]
    keys: set[str]


Recollection = dict[tuple[str, ...], Any]
"""By the place in the state. It holds no tensor, so it keeps no memory in use."""


def signature_of(tensors: Sequence[Any], context: Any) -> Signature | None:
    """None unless all are plain tensors with memory of their own."""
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
