"""Finds where two checkpoints of any layout differ, for `milepost diff`.

`digest_of` hashes a live part, so that it can be compared without a save.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from milepost.checkpoint import unused_generators
from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.format.manifest import MAX_NESTING, Node
from milepost.checkpoint.format.names import RECORD
from milepost.checkpoint.format.tensor_file import byte_count
from milepost.checkpoint.load.tree import Tree
from milepost.checkpoint.outlining import as_text
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.twins import verified_twins
from milepost.data.batches import fingerprint
from milepost.scrubbing import without_secrets

_BATCH_BYTES = 128 << 20
_UNLOGGED = "progress.unlogged."
"""Where a Trainer keeps the sums for its log's next row. No training depends on them."""


class Difference(NamedTuple):
    """One value in which two checkpoints differ: its part, its path, and how it differs."""

    part: str
    path: str
    description: str

    def __str__(self) -> str:
        return f"{self.path}: {self.description}"


def compare(first: Checkpoint, second: Checkpoint) -> list[Difference]:
    """Lists the values in which two checkpoints differ, reading a batch of tensors at a time.

    Tensors are equal only bit for bit, so NaN equals NaN, and 0.0 differs from -0.0. It leaves out
    what says nothing of the training: the sums for a log's next row, and a global generator that
    neither run has seeded or drawn from.
    """
    with first.reading(), second.reading():
        left, right = (dict(_all_leaves(Tree(c.manifest))) for c in (first, second))
        differences = [
            Difference(*key, f"only in the {name}")
            for name, here, there in (("first", left, right), ("second", right, left))
            for key in here
            if key not in there
        ]
        common = {key: (left[key], right[key]) for key in left if key in right}
        differences += _unequal(first, second, _without_twins(first, second, common))
        for rank, buffers in _own_buffers(first, second, common).items():
            differences += _unequal(first, second, buffers, rank)
        return [
            found
            for found in differences
            if not found.path.startswith(_UNLOGGED)
            and not (_is_unused(first, left, found) and _is_unused(second, right, found))
        ]


_Key = tuple[str, str]
_Pairs = dict[_Key, tuple[Node, Node]]


def _is_unused(checkpoint: Checkpoint, leaves: dict[_Key, Node], found: Difference) -> bool:
    """Whether this value is the state of a global generator that is as its process began."""

    def value(path: str) -> Any:
        key = found.part, path
        return _read(checkpoint, {key: leaves[key]}, None)[key] if key in leaves else None

    if found.path.endswith(".python.words"):
        return unused_generators.is_pythons(value(found.path))
    if found.path.endswith(".numpy.state.key"):
        position = value(found.path.removesuffix("key") + "pos")
        return unused_generators.is_numpys(value(found.path), position)
    return False


def _unequal(
    first: Checkpoint, second: Checkpoint, pairs: _Pairs, rank: int | None = None
) -> Iterator[Difference]:
    for batch in _batches(Tree(first.manifest), {key: pair[0] for key, pair in pairs.items()}):
        values = _read(first, batch, rank), _read(second, {k: pairs[k][1] for k in batch}, rank)
        for key in batch:
            if description := _describe(values[0][key], values[1][key], key[1]):
                yield Difference(*key, description + ("" if rank is None else f", on rank {rank}"))


def _without_twins(first: Checkpoint, second: Checkpoint, pairs: _Pairs) -> _Pairs:
    """Leaves out the tensors that lie alike in files with the same bytes."""
    twins, trees = verified_twins(first, second), (Tree(first.manifest), Tree(second.manifest))

    def is_twin(one: Node, other: Node) -> bool:
        found = trees[0].stored(one) if twins and one == other else None
        if found is None or found != trees[1].stored(other):
            return False
        return twins >= {piece.file for piece in found[1].pieces}

    return {key: pair for key, pair in pairs.items() if not is_twin(*pair)}


def _own_buffers(first: Checkpoint, second: Checkpoint, pairs: _Pairs) -> dict[int, _Pairs]:
    """By rank, the buffers of which it saved other values than the lowest rank that held them."""
    by_rank: dict[int, _Pairs] = defaultdict(dict)
    trees = Tree(first.manifest), Tree(second.manifest)
    if first.manifest.world_size == second.manifest.world_size > 1:
        for key, pair in pairs.items():
            for tree, node in zip(trees, pair, strict=True):
                found = tree.stored(node)
                for rank in sorted(tree.manifest.copies(found[0]))[1:] if found else ():
                    by_rank[rank][key] = pair
    return by_rank


def _all_leaves(tree: Tree) -> Iterator[tuple[_Key, Node]]:
    for part, nodes in tree.manifest.parts.items():
        for rank, node in enumerate(() if part == RECORD else nodes):
            seen = set()
            for path, leaf in _leaves(tree, node, f"{part}@{rank}" if len(nodes) > 1 else part, 0):
                while path in seen:
                    path += "~"
                seen.add(path)
                yield (part, path), leaf


def _leaves(tree: Tree, node: Node, path: str, depth: int) -> Iterator[tuple[str, Node]]:
    if depth > MAX_NESTING + 4:
        raise tree.manifest.damaged(f"it nests deeper than {MAX_NESTING} levels")
    tag, content = tree.split(node)
    children = tree.children(node)
    if tag == "optimizer":
        with tree.checked():
            names = dict(enumerate(content["names"]))
            slots = tree.required_items(children.pop("state"))
            children |= {names.get(key) or key: slot for key, slot in slots.items()}
            yield f"{path} (class)", str(content["class"])
    elif not children:
        yield path, node
    elif tag not in ("dict", "ordered_dict"):
        yield f"{path} (type)", tag
    for key, child in children.items():
        label = f".{key}" if isinstance(key, str) else f"[{key!r}]"
        yield from _leaves(tree, child, path + label, depth + 1)


def _batches(tree: Tree, leaves: dict[_Key, Node]) -> Iterator[dict[_Key, Node]]:
    batch, size = {}, 0
    for key, node in leaves.items():
        batch[key] = node
        if found := tree.stored(node):
            size += byte_count(found[1].dtype, found[1].shape)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    yield batch


def _read(checkpoint: Checkpoint, nodes: dict[_Key, Node], rank: int | None) -> dict[_Key, Any]:
    tree = Tree(checkpoint.manifest, rank)
    values = {key: tree.value(node) for key, node in nodes.items()}
    tree.reader.read()
    return values


def _describe(first: Any, second: Any, path: str) -> str | None:
    if type(first) is not type(second):
        return f"type {type(first).__name__} against {type(second).__name__}"
    if torch.nn.parameter.is_lazy(first):
        return None
    if not isinstance(first, torch.Tensor | np.ndarray):
        if as_text(first) == as_text(second):
            return None
        return " against ".join(f"{as_text(without_secrets(v, path)):.80}" for v in (first, second))
    if first.shape != second.shape or first.dtype != second.dtype:
        return f"{first.dtype} {list(first.shape)} against {second.dtype} {list(second.shape)}"
    count = int(np.prod(first.shape))
    if not count or np.array_equal(_bytes(first), _bytes(second)):
        return None
    changed = int((_bytes(first) != _bytes(second)).reshape(count, -1).any(axis=1).sum())
    return f"{changed:,} of {count:,} elements differ{_distance(first, second)}"


def _bytes(value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, torch.Tensor):
        return value.detach().reshape(-1).view(torch.uint8).numpy()
    return np.asarray(value).reshape(-1).view(np.uint8)


def _distance(first: Any, second: Any) -> str:
    if isinstance(first, np.ndarray):
        if first.dtype.kind not in "biufc":
            return ""
        first, second = (torch.from_numpy(v.astype(np.complex128)) for v in (first, second))
    wide = torch.complex128 if first.is_complex() else torch.float64
    distance = (first.detach().to(wide) - second.detach().to(wide)).abs().max()
    return f", by up to {distance.item():.3g}"


def digest_of(part: Any) -> str:
    """A hash of all that a save would take from a live part."""
    capture = Capture({"part": part}, "none")
    digest = xxhash.xxh3_64(json.dumps(capture.trees, sort_keys=True).encode())
    for tensor in capture.sources:
        digest.update(fingerprint(tensor.cpu()).encode())
    return digest.hexdigest()
