"""Lets a replay jump over a stream's batches by the stream's own state, where a host reads ahead.

The state at a save is past the saved step then. So it is noted before each batch, and the save
takes the note of the first batch that hasn't been trained on.
"""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from milepost.data.streams.datasets_library import (
    resume_one_pass_only,
    shuffle_generators,
    streams_in,
)
from milepost.tensors.sketches import are_alike, sketch

Opener = Callable[[int], Iterator[Any]]
"""Opens the stream, and gives its batches as those from this number on."""


class Jumps:
    """Notes the recent states of the stream in a DataLoader, and jumps to a saved one.

    `ratio` is how many of its batches make one of the host's, as where rank 0 reads for all.
    """

    def __init__(self, stream: Any, ratio: int) -> None:
        self._stream, self._ratio = stream, ratio
        self._notes: deque[tuple[int, Any, Any]] = deque(maxlen=2 * ratio + 1)
        """Each batch's number, the state before it, and the batch."""
        self._start: dict[str, Any] = {}
        self.target: dict[str, Any] | None = None
        """What `note_for` returned at the save. The next pass uses it up."""

    @classmethod
    def of(cls, loader: Any, ratio: int) -> Jumps | None:
        """Returns None for workers, whose states are out of reach, and for a shuffle's buffer."""
        stream = (
            loader.dataset if isinstance(loader, DataLoader) and not loader.num_workers else None
        )
        is_stateful = isinstance(stream, IterableDataset) and hasattr(stream, "load_state_dict")
        return cls(stream, ratio) if is_stateful and not shuffle_generators(stream) else None

    def note_for(self, batches_done: int) -> dict[str, Any]:
        """Returns what a checkpoint needs to open this pass, and jump over so many batches."""
        for number, state, batch in self._notes:
            if number == batches_done * self._ratio > self._ratio:
                return self._start | {"number": number, "state": state, "sketch": sketch(batch)}
        return self._start

    def batches(self, open_at: Opener) -> Iterator[Any]:
        """Gives a pass. The first batch stands in for those that it jumps over, and aren't used."""
        target, self.target, first, state = self.target or {}, None, 0, None
        self._notes.clear()
        if "start" in target:
            self._stream.load_state_dict(copy.deepcopy(target["start"]))
        if not streams_in(self._stream):  # That library's streams begin each pass afresh.
            self._start = {"start": copy.deepcopy(self._stream.state_dict())}
        if "state" in target and self._lands_right(target, open_at):
            opening = list(itertools.islice(open_at(0), self._ratio))
            yield from itertools.islice(itertools.cycle(opening), first := target["number"])
            self._stream.load_state_dict(copy.deepcopy(state := target["state"]))
        for number, batch in enumerate(open_at(first), first):
            self._notes.append((number, state, batch))
            yield batch
            state = copy.deepcopy(self._stream.state_dict())

    def _lands_right(self, target: dict[str, Any], open_at: Opener) -> bool:
        """A state may leave something out, as for a random `map` over many samples at once."""
        resume_one_pass_only(self._stream)
        start = copy.deepcopy(self._stream.state_dict())
        self._stream.load_state_dict(copy.deepcopy(target["state"]))
        found = sketch(next(open_at(target["number"]), None))
        self._stream.load_state_dict(start)
        return are_alike(found, target["sketch"])
