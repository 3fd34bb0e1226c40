"""Hides what differs between streams: how one is copied and divided, and how it seeks.

`Stream` serves any iterable, and its subclasses serve the libraries `datasets` and litdata.
"""

from __future__ import annotations

import copy
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from milepost.data import generators, rng
from milepost.data.batches import leaves
from milepost.data.streams import datasets_library, identity
from milepost.errors import UsageError, require
from milepost.log import Logger

logger = Logger(__name__)

_SHUFFLE_HERE = "Leave its shuffle() out, and give the Loader shuffle=True and a buffer."


def is_stream(dataset: Any) -> bool:
    """Says whether a dataset is a stream: an IterableDataset, or anything without indices."""
    has_indices = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, IterableDataset) or not has_indices


def require_stream(stream: Any) -> None:
    """Raises UsageError unless a Loader can iterate over this again in each epoch."""
    name = type(stream).__name__
    require(
        isinstance(stream, Iterable) and not isinstance(stream, DataLoader | set | frozenset),
        f"A Loader needs a dataset with a length and indices, or a stream, not a {name}.",
    )
    require(
        isinstance(stream, IterableDataset) or not isinstance(stream, Iterator),
        f"A Loader reads its stream anew in each epoch, and a {name} can be read only once. "
        "Make it the __iter__ of an IterableDataset.",
    )


def kind_of(stream: Any) -> Stream:
    """Wraps a user's stream in the `Stream` class that knows its library."""
    litdata = sys.modules.get("litdata")
    if litdata and isinstance(stream, litdata.StreamingDataset):
        return LitDataStream(stream)
    return (
        DatasetsStream(stream) if datasets_library.is_iterable_dataset(stream) else Stream(stream)
    )


class Stream:
    """Wraps any iterable, and says what it can do.

    `shards` is its `num_shards` if it has `shard`, as in `datasets`, and else 1. `has_state` says
    whether it has a `state_dict` that a resume can seek by.
    """

    may_ask_for_its_worker = True
    """Whether it may divide itself by torch's `get_worker_info`."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        # Ask its type, since a wrapper may pass unknown names on to the stream that it changes.
        can_shard = callable(getattr(type(stream), "shard", None))
        self.shards: int = getattr(stream, "num_shards", 1) if can_shard else 1
        self.has_state = hasattr(stream, "load_state_dict") and _needs_no_argument(
            getattr(stream, "state_dict", None)
        )
        self.reads_datasets = False
        """Whether it is, or is known to read, a stream of the `datasets` library."""
        for inner in datasets_library.streams_in(stream):
            self.allow_for(inner)
        self.starts = list(map(generators.state_of, _own_generators(stream)))
        """The states in which the stream's own generators begin. A resume replaces them."""

    def is_divided_into(self, shares: int) -> bool | None:
        """Says whether it is already one of that many ranks' shares, or None if it can't tell."""
        return None

    def open(self, shard: tuple[int, int] | None, posed: bytes) -> Any:
        """Returns a copy to read, so that the user's own object is never moved.

        With a `shard`, which is an index and a count, the copy has only that part. It takes on the
        identity `posed`, unless that is empty. Raises UsageError if the stream can't be copied.
        """
        # A deep copy would read a mapped file into memory.
        held = leaves(getattr(self.stream, "__dict__", {}))
        mapped: dict[int, Any] = {id(value): value for value in held if type(value) is np.memmap}
        try:
            twin = copy.deepcopy(self.stream, mapped)
        except TypeError as error:
            raise UsageError(
                f"A Loader reads copies of its stream, and this {type(self.stream).__name__} can't "
                f"be copied: {error}. Open files and connections in its __iter__."
            ) from error
        if posed:
            identity.take_on(twin, posed)
        return self._shard(twin, *shard) if shard else twin

    def start_generators(self, twin: Any, seed: int) -> list[Any]:
        """Sets a new copy's own generators for the start of a pass, and returns them.

        Those that were copied begin as in the user's stream, since they may choose a split. The
        `shared` ones would have run on from the last pass, so they get the epoch's seed.
        """
        found = _own_generators(twin) if self.starts else []
        shared = {*map(id, self.shared())}
        for generator, state in zip(found, self.starts, strict=False):
            generators.set_state(generator, state)
            if id(generator) in shared:
                generators.seed_one(generator, rng.derive(seed, generators.digest_of(generator)))
        return found

    def shared(self) -> list[Any]:
        """Lists the user's generators. Copies share those in closures and global variables."""
        return _own_generators(self.stream) if self.starts else []

    def state_of(self, twin: Any) -> Any:
        """Returns the state of a copy that `open` made, for `seek`."""
        return copy.deepcopy(twin.state_dict())

    def seek(self, twin: Any, state: Any, read: int) -> None:
        """Moves a new copy to a saved state, at which `read` samples had come out of it."""
        datasets_library.resume_one_pass_only(twin)
        twin.load_state_dict(copy.deepcopy(state))

    def _shard(self, twin: Any, index: int, count: int) -> Any:
        return twin.shard(num_shards=count, index=index)

    def allow_for(self, inner: Any) -> None:
        """Applies the limits of a `datasets` stream that this one is, holds or reads."""
        self.reads_datasets = True
        if datasets_library.renumbers(inner):
            self.shards = 1
        require(
            not datasets_library.is_renumbered_by_node(inner),
            "The stream is split by node after skip, take or with_indices, which would then count "
            "within each node's files, so held-out samples would be trained on. Leave "
            "split_dataset_by_node out, and the Loader divides it safely.",
        )
        if shuffles := datasets_library.shuffle_generators(inner):
            require(
                not any(map(datasets_library.is_unseeded, shuffles)),
                f"The stream is shuffled without a seed, so it can't be resumed. {_SHUFFLE_HERE}",
            )
            if self.has_state:
                logger.notice(
                    "The stream's state leaves out its shuffle buffer, so a resume will read the "
                    "epoch again up to its position. %s",
                    _SHUFFLE_HERE,
                )
            self.has_state = False


class DatasetsStream(Stream):
    """An IterableDataset of the `datasets` library, which knows whether it is split by node."""

    may_ask_for_its_worker = False

    def is_divided_into(self, shares: int) -> bool | None:
        return True if datasets_library.nodes_of(self.stream) == shares > 1 else None


class LitDataStream(Stream):
    """litdata's StreamingDataset, which has any number of shards and seeks by a count."""

    may_ask_for_its_worker = False

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self.shards, self.has_state = sys.maxsize, True

    def is_divided_into(self, shares: int) -> bool:
        return False

    def open(self, shard: tuple[int, int] | None, posed: bytes) -> Any:
        return super().open(shard or (0, 1), posed)

    def state_of(self, twin: Any) -> Any:
        return None

    def seek(self, twin: Any, state: Any, read: int) -> None:
        twin.load_state_dict(twin.state_dict(read, num_workers=1, batch_size=1))

    def _shard(self, twin: Any, index: int, count: int) -> Any:
        ranks = type(twin.distributed_env)
        twin.distributed_env = ranks(world_size=count, global_rank=index, num_nodes=1)
        twin.set_batch_size(1)
        twin.drop_last = False  # It would drop samples to make the shares equal.
        return twin


def generator_states(stream: Any) -> list[Any]:
    """Returns the states of the random generators among a stream's attributes."""
    states: list[Any] = []
    for value in getattr(stream, "__dict__", {}).values():
        if type(value) is random.Random:
            states.append(np.array(value.getstate()[1], np.uint32))
        elif isinstance(value, np.random.Generator):
            states.append(value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            states.append(value.get_state(legacy=False))
        elif isinstance(value, torch.Generator):
            states.append(value.get_state())
    return states


def _own_generators(stream: Any) -> list[Any]:
    return generators.find(stream, besides=datasets_library.library_generators(stream))


def _needs_no_argument(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True
