"""A rank's batches of a stream, in step with those of the other ranks."""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from milepost import distributed
from milepost.data import seeding
from milepost.data.batches import first_examples
from milepost.data.fetching import unchanged
from milepost.data.streams.dividing import Divider, Warnings
from milepost.data.streams.kinds import kind_of, require_stream
from milepost.data.streams.lanes import Place, Share
from milepost.data.streams.packing import pack, unpack
from milepost.data.streams.reading import Landmarks, Reading, move_on, next_lane, start_readers
from milepost.errors import require

_USUAL_TAIL = 20
"""More batches than this, at an epoch's end, in which a rank has no samples deserve a warning."""
_UNEVEN = (
    "Some ranks have run out of their share of the stream, so batches are smaller until the epoch "
    "ends. Give it shards of one size."
)
_DROPPING = (
    "Another rank has run out of its share of the stream, so drop_last ends the epoch while this "
    "one has many batches left. Those may never be trained on. Give it shards of one size."
)


class Drawn(NamedTuple):
    batch: Any
    examples: int
    place: Place | None
    """This rank's after the batch. None once the epoch has ended for all ranks."""
    total: int = 0
    """The examples of all ranks."""


class StreamBatches:
    def __init__(
        self,
        stream: Any,
        collate: Callable[[list[Any]], Any],
        buffer: int,
        workers: int,
        drop_last: bool,
        seed_samples: bool,
        divided: bool | None,
    ) -> None:
        require_stream(stream)
        self._kind, self._collate = kind_of(stream), collate
        self._buffer, self._workers = buffer, workers
        self._drop_last, self._seed_samples = drop_last, seed_samples
        self._divider, self._warnings = Divider(self._kind, workers, divided), Warnings()

    def confirmed(
        self, place: Place | None, epoch: int, seed: int, ranks: distributed.Ranks
    ) -> Place | None:
        """The place from which to go on. None where the epoch has to begin."""
        if not (place and place.is_taken_over):
            return place
        return self._divider.taken_over(place, self._reading(epoch, seed, 1), ranks)

    def epoch(
        self,
        epoch: int,
        seed: int,
        share: Share,
        place: Place | None,
        ranks: distributed.Ranks,
        limit: int | None,
    ) -> Iterator[Drawn]:
        """The rest of an epoch, or the first `limit` samples of that. All `ranks` must draw."""
        require(
            share.batch_size >= share.total,
            f"batch_size is that of all ranks together, so for a stream on {share.total} ranks it "
            f"can't be {share.batch_size}.",
        )
        reading = self._reading(epoch, seed, share.size)
        is_whole, place = place is None, place or self._divider.first_place(reading, share, ranks)
        seen: Landmarks = {}
        batches = self._own_batches(reading, place, seen)
        coming, tail = next(batches, None), 0
        for number in itertools.count(1):
            # The next batch is read early, since the ranks must know whether this is the last.
            drawn, coming = coming or Drawn(None, 0, place), next(batches, None)
            place = drawn.place or place
            counts, goes_on = self._agree(ranks, drawn.examples, coming is not None)
            if not (all if self._drop_last and is_whole else any)(counts):
                why = "With drop_last, the stream doesn't fill a batch on each rank and worker."
                require(not is_whole, why if self._drop_last else "A Loader's data is empty.")
                return  # What was left of the epoch is too little for these ranks.
            batch, examples, total = drawn.batch, drawn.examples, sum(counts)
            if not all(counts):
                # A rank with no sample still needs a batch, or the others would wait for it.
                giver = next(index for index, count in enumerate(counts) if count)
                stand_in = ranks.broadcast(batch, giver * ranks.peers)
                batch, tail = batch if examples else stand_in, tail + 1
                if tail > _USUAL_TAIL:
                    self._warnings.give(_UNEVEN, ranks)
            if limit is not None:
                room = max(limit - sum(counts[: ranks.rank // ranks.peers]), 0)
                if room < examples:
                    batch, examples = first_examples(batch, max(room, 1)), room
                limit -= (total := min(total, limit))
            if not goes_on and next(itertools.islice(batches, _USUAL_TAIL, None), None):
                self._warnings.give(_DROPPING, distributed.Ranks(alone=True))
            is_last = not goes_on or limit == 0
            if is_last or number.bit_count() == 1:
                self._divider.compare(seen, place, ranks)
            yield Drawn(batch, examples, None if is_last else place, total)
            if is_last:
                return

    def _agree(
        self, ranks: distributed.Ranks, examples: int, has_more: bool
    ) -> tuple[list[int], bool]:
        """Each share's examples, and whether the epoch goes on after them."""
        news = [0] * (ranks.size // ranks.peers)
        news[ranks.rank // ranks.peers] = examples
        *counts, some_have, some_lack = ranks.largest([*news, has_more, not has_more])
        return list(map(int, counts)), not some_lack if self._drop_last else bool(some_have)

    def _reading(self, epoch: int, seed: int, size: int) -> Reading:
        return Reading(self._kind, epoch, seed, self._seed_samples, size, unchanged, list)

    def _own_batches(self, reading: Reading, place: Place, seen: Landmarks) -> Iterator[Drawn]:
        """Adds the landmarks that it passes to `seen`."""
        is_buffered = bool(self._buffer or place.buffer)
        batches = (self._shuffled if is_buffered else self._in_order)(reading, place, seen)
        return (x for x in batches if x.examples == reading.size or not self._drop_last)

    def _in_order(self, reading: Reading, place: Place, seen: Landmarks) -> Iterator[Drawn]:
        lanes = dict(enumerate(place.lanes))
        reading = dataclasses.replace(reading, finish=self._collate)
        sources = start_readers(reading, lanes, self._workers)
        while lanes:
            number = next_lane(lanes)
            move_on(lanes, number, chunk := next(sources[number]))
            seen |= chunk.landmarks
            if chunk.samples:
                after = place._replace(lanes=tuple(lanes.values()))
                yield Drawn(chunk.content, chunk.samples, after)

    def _shuffled(self, reading: Reading, place: Place, seen: Landmarks) -> Iterator[Drawn]:
        lanes, buffer = dict(enumerate(place.lanes)), list(place.buffer)
        sources = start_readers(dataclasses.replace(reading, prepare=pack), lanes, self._workers)
        while True:
            while lanes and len(buffer) < self._buffer + reading.size:
                number = next_lane(lanes)
                move_on(lanes, number, chunk := next(sources[number]))
                seen |= chunk.landmarks
                buffer += chunk.content or []
            if not buffer:
                return
            # These differ for each batch of an epoch, so no generator's state has to be kept.
            keys = reading.seed, place.share, [lane.read for lane in lanes.values()], len(buffer)
            chance = random.Random(seeding.derive(*keys))
            chosen = [_draw_from(buffer, chance) for _ in range(min(reading.size, len(buffer)))]
            with seeding.isolated(*keys, "collate"):
                batch = self._collate(list(map(unpack, chosen)))
            after = place._replace(lanes=tuple(lanes.values()), buffer=tuple(buffer))
            yield Drawn(batch, len(chosen), after)


def _draw_from(buffer: list[bytes], chance: random.Random) -> bytes:
    index = int(chance.random() * len(buffer))  # Python promises to keep only this one's stream.
    buffer[index], buffer[-1] = buffer[-1], buffer[index]
    return buffer.pop()
