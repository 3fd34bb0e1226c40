"""What has to be known of a stream of the `datasets` library, which keeps all of it private."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any

from torch.utils.data import DataLoader

_MOST_ITEMS = 1000
"""A longer list or dict holds samples, and no streams."""


def is_one(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def streams_in(source: Any) -> list[Any]:
    """Itself if it is one, and else those among its attributes, however deep."""
    found, seen = [], set[int]()
    waiting = [source] if "datasets" in sys.modules else []
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if is_one(value):
            found.append(value)
        elif not isinstance(value, dict | list | tuple):
            waiting += getattr(value, "__dict__", {}).values()
        elif len(value) <= _MOST_ITEMS:
            waiting += value.values() if isinstance(value, dict) else value
    return found


def renumbers(stream: Any) -> bool:
    """Whether a step counts samples, which it does anew in each part of a divided stream."""
    return bool(_counting_steps(stream))


def is_renumbered_by_node(stream: Any) -> bool:
    """Whether a split by node changes what a step counts, by giving each node its own files.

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
    """Between how many `split_dataset_by_node` has divided it."""
    split = getattr(stream, "_distributed", None)
    return int(split.world_size) if split else 1


def dataset_of(source: Any) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source


def shuffle_generators(source: Any) -> list[Any]:
    """The bit generator of each shuffle buffer in the streams that it is, holds or loads."""
    found = [step for stream in streams_in(dataset_of(source)) for step in _steps(stream)]
    buffers = [one for one in found if type(one).__name__ == "BufferShuffledExamplesIterable"]
    return [buffer.generator.bit_generator for buffer in buffers]


def is_unseeded(generator: Any) -> bool:
    """NumPy takes 128 bits from the system for a generator that has no seed."""
    seed = getattr(generator.seed_seq, "entropy", 0)
    return isinstance(seed, int) and bool(seed >> 64)


def resume_one_pass_only(source: Any) -> None:
    """Left alone, a stream begins each later pass too where a loaded state says."""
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
    """A stream is a tree of iterables, each of which holds those that it reads."""
    if not (is_one(stream) or type(stream).__module__.startswith("datasets.")):
        return []
    inner = [getattr(stream, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(stream, "ex_iterables", ())
    return [stream, *(found for held in inner for found in _steps(held))]
