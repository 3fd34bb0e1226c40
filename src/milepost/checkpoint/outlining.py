"""Lists what a checkpoint holds, without reading its tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.load.matching import tree_of
from milepost.checkpoint.load.tree import Tree
from milepost.checkpoint.state.parts import join
from milepost.scrubbing import without_secrets


class Item(NamedTuple):
    path: str
    text: str
    """A tensor's dtype and shape, or a plain value."""
    nbytes: int | None = None
    """None for a plain value, and for a tensor that is tied to an earlier one."""


def outline(checkpoint: Checkpoint) -> dict[str, list[Item]]:
    """By part. Where ranks saved values of their own, these are the first rank's."""
    with checkpoint.reading():
        tree = Tree(checkpoint.manifest)
        tree.reader.allocate = lambda stored: torch.empty(
            stored.shape, dtype=getattr(torch, stored.dtype), device="meta"
        )
        values = {name: tree.value(tree_of(tree, name)) for name in checkpoint.parts}
    paths: dict[int, str] = {}
    return {name: list(_items(name, value, paths)) for name, value in values.items()}


def _items(path: str, value: Any, paths: dict[int, str]) -> Iterator[Item]:
    if isinstance(value, torch.nn.UninitializedParameter):
        yield Item(path, "lazy, with no shape yet")
    elif isinstance(value, torch.Tensor | np.ndarray):
        text = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
        if (first := paths.setdefault(id(value), path)) != path:
            yield Item(path, f"{text}, tied to {first}")
        elif isinstance(value, torch.Tensor) and value.is_sparse:
            yield Item(path, f"{text}, sparse")
        else:
            yield Item(path, text, value.nbytes)
    elif isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from _items(join(path, key), item, paths)
    elif isinstance(value, list | tuple) and _has_structure(value):
        for index, item in enumerate(value):
            yield from _items(join(path, index), item, paths)
    elif isinstance(value, int) and value.bit_length() > 256:  # Python won't print a huge one.
        yield Item(path, hex(value))
    else:
        yield Item(path, repr(without_secrets(value, path)))


def _has_structure(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_structure, value))
    return isinstance(value, Mapping | torch.Tensor | np.ndarray)
