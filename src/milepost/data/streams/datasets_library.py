"""Looks into the streams of Hugging Face's `datasets` library, through its private attributes.

Such a stream may hold a shuffle buffer that its state leaves out, or count samples in a way that
dividing would change. Nothing here imports the library.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from torch.utils.data import DataLoader

_MOST_ITEMS = 1000
"""A longer list or dict holds samples, and no streams."""


def is_iterable_dataset(value: Any) -> bool:
    """Says whether the value is a `datasets.IterableDataset`."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def streams_in(source: Any) -> list[Any]:
    """Finds the `datasets` streams that the source is, or holds at any depth."""
    found, seen = [], set[int]()
    waiting = [source] if "datasets" in sys.modules else []
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if is_iterable_dataset(value):
            found.append(value)
        elif not isinstance(value, dict | list | tuple):
            waiting += getattr(value, "__dict__", {}).values()
        elif len(value) <= _MOST_ITEMS:
            waiting += value.values() if isinstance(value, dict) else value
    return found


def renumbers(stream: Any) -> bool:
    """Says whether a step counts samples, which it does anew in each part of a divided stream."""
    return bool(_counting_steps(stream))


def is_renumbered_by_node(stream: Any) -> bool:
    """Says whether a split by node changes what a step counts, by giving each node its own files.

    A `skip` or a `take` that comes after the split is meant to count on each node.
    """
    nodes = nodes_of(stream)
    if nodes == 1:
        return False
    strategy = getattr(stream._distributed, "strategy", "auto")
    is_even = not stream._ex_iterable.num_shards % nodes
    is_by_files = strategy == "shards" or (strategy == "auto" and is_even)
    steps = _counting_steps(stream)
    return is_by_files and any(getattr(step, "split_when_sharding", True) for step in steps)


def nodes_of(stream: Any) -> int:
    """Returns between how many nodes `split_dataset_by_node` has divided the stream, or 1."""
    split = getattr(stream, "_distributed", None)
    return int(split.world_size) if split else 1


def split_of(stream: Any) -> tuple[Any, ...]:
    """Returns the arguments with which the stream was split by node, or none."""
    return dataclasses.astuple(stream._distributed) if stream._distributed else ()


def set_split(stream: Any, split: tuple[Any, ...]) -> None:
    """Splits a stream in place as `split_of` says, whichever way it was split before."""
    settings = sys.modules["datasets.iterable_dataset"].DistributedConfig
    stream._distributed = settings(*split) if split else None


@contextmanager
def noting_passes() -> Iterator[list[Any]]:
    """Lists the streams that this thread begins to read in a block, wherever they were built."""
    opened: list[Any] = []
    kind: Any = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if kind is None:
        yield opened
        return
    original, thread = kind._prepare_ex_iterable_for_iteration, threading.get_ident()

    def prepare(stream: Any, *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() == thread:
            opened.append(stream)
        return original(stream, *arguments, **keywords)

    kind._prepare_ex_iterable_for_iteration = prepare
    try:
        yield opened
    finally:
        kind._prepare_ex_iterable_for_iteration = original


def dataset_of(source: Any) -> Any:
    """Returns a DataLoader's dataset, and anything else as it is."""
    return source.dataset if isinstance(source, DataLoader) else source


def shuffle_generators(source: Any) -> list[Any]:
    """Returns the bit generator of each shuffle buffer in a source, or in its dataset."""
    found = [step for stream in streams_in(dataset_of(source)) for step in _steps(stream)]
    buffers = [one for one in found if type(one).__name__ == "BufferShuffledExamplesIterable"]
    return [buffer.generator.bit_generator for buffer in buffers]


def library_generators(source: Any) -> list[Any]:
    """Returns the generators of the library's own steps, which a stream's seeds and state cover."""
    steps = (step for stream in streams_in(source) for step in _steps(stream))
    return [getattr(step, "generator", None) for step in steps]


def is_unseeded(generator: Any) -> bool:
    """Says whether a bit generator got no seed, which shows in its 128 bits from the system."""
    seed = getattr(generator.seed_seq, "entropy", 0)
    return isinstance(seed, int) and bool(seed >> 64)


def resume_one_pass_only(source: Any) -> None:
    """Has a state that is loaded into the source's streams apply to the next pass alone.

    Left alone, a stream also begins each later pass where that state says.
    """
    for stream in streams_in(source):
        stream._prepare_ex_iterable_for_iteration = _PassPreparer(stream)


class _PassPreparer:
    """Drops a loaded state once a pass has used it. A closure couldn't be sent to a worker."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._used = stream, None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        stream = self._stream
        if stream._starting_state_dict is self._used:
            stream._starting_state_dict = None
        self._used = stream._starting_state_dict
        return type(stream)._prepare_ex_iterable_for_iteration(stream, *arguments, **keywords)


def _counting_steps(stream: Any) -> list[Any]:
    return [
        step
        for step in _steps(stream)
        if type(step).__name__ in ("SkipExamplesIterable", "TakeExamplesIterable")
        or getattr(step, "with_indices", False)
    ]


def _steps(stream: Any) -> list[Any]:
    """Lists the iterables of a stream, which form a tree: each holds those that it reads."""
    if not (is_iterable_dataset(stream) or type(stream).__module__.startswith("datasets.")):
        return []
    inner = [getattr(stream, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(stream, "ex_iterables", ())
    return [stream, *(found for held in inner for found in _steps(held))]
