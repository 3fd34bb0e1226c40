"""Walks, moves, counts and hashes batches, in whatever structure users give them.

A batch is a tree of dicts, tuples, lists and dataclasses. Its *leaves* are everything else, mostly
tensors. A list of plain values, one for each example, is a *column* and counts as one leaf.
"""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn.utils.rnn import PackedSequence

from milepost.device import accelerator
from milepost.errors import require
from milepost.runtime.distributed import Ranks
from milepost.tensors import raw


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_column(value: Any) -> bool:
    """Says whether a list has one plain value for each example, as collating gives for strings."""
    return bool(value) and all(isinstance(item, str | bytes | int | float) for item in value)


def leaves(batch: Any) -> Iterator[Any]:
    """Yields a batch's leaves, depth first."""
    if type(batch) is torch.Tensor:  # The commonest leaf is spared the slower questions.
        yield batch
        return
    if isinstance(batch, Mapping):
        children: Any = batch.values()
    elif isinstance(batch, list | tuple) and not _is_column(batch):
        children = batch
    elif _is_dataclass(batch):
        children = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    else:
        yield batch
        return
    for child in children:
        yield from leaves(child)


def transform(batch: Any, change: Callable[[Any], Any], whole: tuple[type, ...] = ()) -> Any:
    """Returns a batch of the same structure, with `change` applied to each leaf.

    Instances of the types in `whole` count as leaves, even if they are containers.
    """
    if isinstance(batch, whole):
        return change(batch)
    if isinstance(batch, Mapping):
        changed = {key: transform(value, change, whole) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping) or type(batch) is dict:
            return changed
        twin = copy.copy(batch)
        for key, value in changed.items():
            twin[key] = value
        return twin
    if isinstance(batch, list | tuple) and not _is_column(batch):
        items = [transform(item, change, whole) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if _is_dataclass(batch):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = transform(getattr(batch, field.name), change, whole)
            object.__setattr__(twin, field.name, value)
        return twin
    return change(batch)


def stand_in(batch: Any) -> Any:
    """Returns a batch of the same structure and shapes, with none of this one's values."""

    def blank(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.zeros_like(leaf)
        if isinstance(leaf, np.ndarray):
            return np.zeros_like(leaf)
        if isinstance(leaf, list | tuple):
            return type(leaf)(map(blank, leaf))
        if isinstance(leaf, str | bytes):
            return leaf[:0]
        return type(leaf)(1) if type(leaf) in (int, float) else leaf  # It may be a divisor.

    return transform(batch, blank)


def to_device(batch: Any, device: torch.device) -> Any:
    """Returns the batch with its tensors, and all else that has a `to` method, on the device.

    For the CPU, the batch is returned as it is.
    """
    if device.type == "cpu":
        return batch

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return accelerator.moved(leaf, device)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return transform(batch, move, whole=(PackedSequence,))  # Its sizes must stay on the host.


class Pinnable:
    """Wraps a batch, so that a DataLoader's pinning thread pins it through `pin_memory` here.

    torch's own way fails at an expanded tensor, and turns tuples into lists.
    """

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def pin_memory(self) -> Any:
        """Returns the bare batch, with its tensors in pinned memory."""

        def pin(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return accelerator.pinned(leaf)
            return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf

        return transform(self._batch, pin)


def _length(leaf: Any) -> int | None:
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return leaf.shape[0] if leaf.ndim else None
    return len(leaf) if isinstance(leaf, list | tuple) else None


def count_examples(batch: Any) -> int:
    """Returns the length of the first tensor, array or column, or 1 where there is none."""
    for leaf in leaves(batch):
        if (length := _length(leaf)) is not None:
            return length
    return 1


def first_examples(batch: Any, count: int) -> Any:
    """Cuts a batch to `count` examples. Leaves of another length than the batch stay whole."""
    total = count_examples(batch)
    return transform(batch, lambda leaf: leaf[:count] if _length(leaf) == total else leaf)


def fingerprint(batch: Any) -> str:
    """Hashes the values that are on the CPU, to tell whether a batch came out the same again."""
    digest = xxhash.xxh3_64()
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout is torch.strided:
            if type(leaf) is torch.Tensor and leaf.numel() > 1 and raw.is_dense(leaf):
                digest.update(raw.memory_at(leaf.data_ptr(), leaf.nbytes))
                continue
            flat = leaf.detach().resolve_conj().reshape(-1).contiguous()
            digest.update(flat.view(torch.uint8).numpy().data if flat.stride(0) == 1 else b"")
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | list | tuple):
            digest.update(ascii(leaf).encode())
    return digest.hexdigest()


def sample_fingerprint(sample: Any) -> str:
    """Hashes like `fingerprint`, and also looks into images and objects not yet collated."""

    def opened(leaf: Any, depth: int = 3) -> Any:
        if isinstance(leaf, torch.Tensor | np.ndarray | str | bytes | list | tuple):
            return leaf
        if hasattr(leaf, "tobytes"):  # An image, or a NumPy scalar.
            return np.frombuffer(leaf.tobytes(), np.uint8)
        if depth and hasattr(leaf, "__dict__"):
            return [opened(inner, depth - 1) for inner in leaves(dict(vars(leaf)))]
        return str(leaf) if isinstance(leaf, os.PathLike) else leaf

    return fingerprint(list(map(opened, leaves(sample))))


def require_same_for_peers(batch: Any, ranks: Ranks) -> None:
    """Raises UsageError if the ranks of a tensor-parallel group have different batches.

    Tensor parallelism would mix them without an error. All ranks must call this.
    """
    if ranks.peers == 1:
        return
    prints = ranks.exchange(fingerprint(batch))
    for rank, own in enumerate(prints):
        first = rank - rank % ranks.peers
        require(
            own == prints[first],
            f"Ranks {first} and {rank} are in one tensor-parallel group, and got different "
            "batches. Use a Loader, or divide the data by mp.context().rank and .world_size: a "
            "DistributedSampler needs those as its rank and num_replicas.",
        )


def is_for_training() -> bool:
    """Says whether a batch that is drawn now may be trained on. An evaluation needn't resume."""
    return torch.is_grad_enabled()
