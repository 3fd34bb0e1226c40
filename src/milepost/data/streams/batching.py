"""A rank's batches of a stream, in step with those of the other ranks."""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from milepost.data import rng
from milepost.data.batches import first_examples
from milepost.data.fetching import unchanged
from milepost.data.streams.dividing import Divider
from milepost.data.streams.kinds import kind_of, require_stream
from milepost.data.streams.packing import pack, unpack
from milepost.data.streams.reading import Landmarks, Reading, move_on, next_lane, start_readers
from milepost.data.streams.sharding import Place, Share
from milepost.errors import require
from milepost.log import Logger
from milepost.runtime import distributed

logger = Logger(__name__)

_USUAL_TAIL = 20
"""More batches than this, at an epoch's end, in which a rank has no samples deserve a notice."""


class Drawn(NamedTuple):
    batch: Any
    examples: int
    place: Place | None
    """This rank's after the batch. None once the epoch has ended for all ranks."""
    total: int = 0
    """The examples of all ranks."""


class _Supply:
    """A rank's own batches, some of which it may hand to ranks that have run out."""

    def __init__(self, batches: Iterator[Drawn], ranks: distributed.Ranks) -> None:
        self._batches, self._ranks = batches, ranks
        self._ahead: deque[Drawn] = deque()

    def take(self) -> Drawn | None:
        return self._ahead.popleft() if self._ahead else next(self._batches, None)

    def even_out(self, coming: Drawn | None, place: Place) -> Drawn | None:
        """A real batch for every rank, or None for all. `coming` is the one last taken.

        Without this, `drop_last` would drop all that is left once the shortest share has ended.
        A giver keeps the batch after those that it gives, so its place covers them too.
        """
        ranks, ahead = self._ranks, self._ahead
        own, has_one = ranks.rank // ranks.peers, ranks.exchange_by_share(coming is not None)
        takers = [share for share, has in enumerate(has_one) if not has]
        if not takers:
            return coming
        if coming:
            ahead.appendleft(coming)
            ahead.extend(itertools.islice(self._batches, max(0, len(takers) + 1 - len(ahead))))
        counts = ranks.exchange_by_share(min(len(ahead), len(takers) + 1))
        givers = [share for share, count in enumerate(counts) for _ in range(count - 1)]
        if len(givers) < len(takers):
            return None
        given = [ahead.popleft()[:2] for share in givers[: len(takers)] if share == own]
        gifts = list(itertools.chain(*ranks.exchange_by_share(given)))
        if coming:
            return self.take()
        batch, examples = gifts[takers.index(own)]
        return Drawn(batch, examples, place)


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
        self._divider = Divider(self._kind, workers, divided)
        self._has_told_of_tail = False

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
        batches = _Supply(self._own_batches(reading, place, seen), ranks)
        coming, tail = batches.take(), 0
        if self._drop_last:
            coming = batches.even_out(coming, place)
        for number in itertools.count(1):
            # The next batch is read early, since the ranks must know whether this is the last.
            drawn, coming = coming or Drawn(None, 0, place), batches.take()
            place = drawn.place or place
            counts, goes_on, some_lack = self._agree(ranks, drawn.examples, coming is not None)
            if self._drop_last and goes_on and some_lack:
                coming = batches.even_out(coming, place)
                goes_on = coming is not None
            if not any(counts):
                why = "With drop_last, the stream doesn't fill a batch on each rank and worker."
                require(not is_whole, why if self._drop_last else "A Loader's data is empty.")
                return  # What was left of the epoch is too little for these ranks.
            batch, examples, total = drawn.batch, drawn.examples, sum(counts)
            if not all(counts):
                # A rank with no sample still needs a batch, or the others would wait for it.
                giver = next(index for index, count in enumerate(counts) if count)
                stand_in = ranks.broadcast(batch, giver * ranks.peers)
                batch, tail = batch if examples else stand_in, tail + 1
                if tail > _USUAL_TAIL and ranks.is_first and not self._has_told_of_tail:
                    self._has_told_of_tail = True
                    logger.notice(
                        "Some ranks have run out of their share of the stream, so batches are "
                        "smaller until the epoch ends. Give it shards of one size."
                    )
            if limit is not None:
                room = max(limit - sum(counts[: ranks.rank // ranks.peers]), 0)
                if room < examples:
                    batch, examples = first_examples(batch, max(room, 1)), room
                limit -= (total := min(total, limit))
            is_last = not goes_on or limit == 0
            if is_last or number.bit_count() == 1:
                self._divider.compare(seen, place, ranks)
            yield Drawn(batch, examples, None if is_last else place, total)
            if is_last:
                return

    def _agree(
        self, ranks: distributed.Ranks, examples: int, has_more: bool
    ) -> tuple[list[int], bool, bool]:
        """Each share's examples, and whether some have, and some lack, a batch after them."""
        news = [0] * (ranks.size // ranks.peers)
        news[ranks.rank // ranks.peers] = examples
        *counts, some_have, some_lack = ranks.largest([*news, has_more, not has_more])
        return list(map(int, counts)), bool(some_have), bool(some_lack)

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
            chance = random.Random(rng.derive(*keys))
            chosen = [_draw_from(buffer, chance) for _ in range(min(reading.size, len(buffer)))]
            with rng.isolated(*keys, "collate"):
                batch = self._collate(list(map(unpack, chosen)))
            after = place._replace(lanes=tuple(lanes.values()), buffer=tuple(buffer))
            yield Drawn(batch, len(chosen), after)


def _draw_from(buffer: list[bytes], chance: random.Random) -> bytes:
    index = int(chance.random() * len(buffer))  # Python promises to keep only this one's stream.
    buffer[index], buffer[-1] = buffer[-1], buffer[index]
    return buffer.pop()
