"""Makes a rank's batches of a stream, in step with those of the other ranks.

The shuffle buffer is here, in the training process, so a save needs nothing from the workers. The
ranks agree at each batch on whether the epoch continues, since their shares may end unevenly.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from milepost.data import rng
from milepost.data.batches import first_examples, is_for_training
from milepost.data.fetching import unchanged
from milepost.data.generators import OwnGenerators
from milepost.data.streams.dividing import Divider
from milepost.data.streams.kinds import kind_of, require_stream
from milepost.data.streams.packing import pack, unpack
from milepost.data.streams.reading import (
    Chunk,
    Landmarks,
    ReadSettings,
    next_partition,
    note_progress,
    start_readers,
)
from milepost.data.streams.sharding import Share, StreamPosition
from milepost.errors import require
from milepost.log import Logger
from milepost.runtime import distributed
from milepost.runtime.allowances import DATA, refuse_inexact

logger = Logger(__name__)

_USUAL_TAIL = 20
"""More batches than this, at an epoch's end, in which a rank has no samples deserve a notice."""


class StreamBatch(NamedTuple):
    """A batch, the number of this rank's examples in it, and the position after it."""

    batch: Any
    examples: int
    position: StreamPosition | None
    """It is None once the epoch has ended for all ranks."""
    total: int = 0
    """The examples of all ranks."""


@dataclasses.dataclass
class _Findings:
    """What this rank's chunks have shown in one epoch."""

    landmarks: Landmarks = dataclasses.field(default_factory=dict)
    fault: str = ""
    """Why a resume can't be exact, until all ranks have heard of it."""

    def add(self, chunk: Chunk) -> None:
        self.landmarks |= chunk.landmarks
        if chunk.is_astray:
            self.fault = (
                "The stream gives other samples than before the resume. It has changed, or has "
                "randomness or state that no seed controls."
            )


class _BatchQueue:
    """Holds a rank's own batches, some of which it may hand to ranks that have run out."""

    def __init__(self, batches: Iterator[StreamBatch], ranks: distributed.Ranks) -> None:
        self._batches, self._ranks = batches, ranks
        self._ahead: deque[StreamBatch] = deque()

    def take(self) -> StreamBatch | None:
        return self._ahead.popleft() if self._ahead else next(self._batches, None)

    def even_out(self, coming: StreamBatch | None, position: StreamPosition) -> StreamBatch | None:
        """Returns a real batch on every rank, or None on all. `coming` is the one last taken.

        Without this, `drop_last` would drop all that is left once the shortest share has ended. A
        giver keeps the batch after those that it gives, so its position covers them too.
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
        return StreamBatch(batch, examples, position)


class StreamBatches:
    """Gives a stream's batches one epoch at a time. It keeps no position: `epoch` is given one.

    The arguments are the Loader's, with a `buffer` of 0 for no shuffling.
    """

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
        self._kind, self._own = kind_of(stream), OwnGenerators(collate)
        self._collate = functools.partial(_collated, collate, self._own)
        self._may_draw = collate is not default_collate
        self._buffer, self._workers = buffer, workers
        self._drop_last, self._seed_samples = drop_last, seed_samples
        self._divider = Divider(self._kind, workers, divided)
        self._has_reported_tail = self._has_reported_chance = False

    def generator_origins(self) -> dict[str, Any]:
        """Returns where the stream's and the collate function's own generators began, if any."""
        starts = {"share": distributed.share(), "states": self._kind.starts}
        return self._own.state() | ({"starts": starts} if self._kind.starts else {})

    def restore_origins(self, state: dict[str, Any]) -> None:
        """Takes over what `generator_origins` added to a Loader's state."""
        self._own.restore(state)
        # The user may have seeded the stream by its rank, so another rank's states aren't taken.
        if (starts := state.get("starts")) and tuple(starts["share"]) == distributed.share():
            saved, own = (
                list(map(type, states)) for states in (starts["states"], self._kind.starts)
            )
            if saved == own:
                self._kind.starts = starts["states"]

    def confirm_position(
        self, position: StreamPosition | None, epoch: int, seed: int, ranks: distributed.Ranks
    ) -> StreamPosition | None:
        """Returns the position to resume from, or None where the epoch has to begin.

        A position that was made from another number of ranks is first checked against how the
        stream divides itself now. All ranks must call this.
        """
        if not (position and position.is_taken_over):
            return position
        return self._divider.taken_over(position, self._settings(epoch, seed, 1), ranks)

    def epoch(
        self,
        epoch: int,
        seed: int,
        share: Share,
        position: StreamPosition | None,
        ranks: distributed.Ranks,
        limit: int | None,
        *,
        must_resume: bool,
    ) -> Iterator[StreamBatch]:
        """Yields an epoch's batches after `position`, or all of them if that is None.

        With a `limit`, it ends after that many samples. All `ranks` must draw in step. A rank that
        has run out gets another's batch as a stand-in, with 0 examples. With `must_resume`, all
        ranks raise MismatchError if one finds that a resume isn't exact, or couldn't be.
        """
        require(
            share.batch_size >= share.total,
            f"batch_size is that of all ranks together, so for a stream on {share.total} ranks it "
            f"can't be {share.batch_size}.",
        )
        settings = self._settings(epoch, seed, share.size)
        is_whole, position = (
            position is None,
            position or self._divider.first_position(settings, share, ranks),
        )
        seen = _Findings()
        is_chancy = self._divider.is_repeatable is False and not self._has_reported_chance
        if is_chancy and must_resume and is_for_training():
            seen.fault = (
                "The stream begins differently each time, so it can't be resumed exactly. Have it "
                "draw from the global generators, or give its own a seed."
            )
        batches = _BatchQueue(self._own_batches(settings, position, seen), ranks)
        coming, tail = batches.take(), 0
        if self._drop_last:
            coming = batches.even_out(coming, position)
        for number in itertools.count(1):
            # The next batch is read early, since the ranks must know whether this is the last.
            drawn, coming = coming or StreamBatch(None, 0, position), batches.take()
            position = drawn.position or position
            counts, continues, some_lack, has_fault = self._agree(
                ranks, drawn.examples, coming is not None, must_resume and bool(seen.fault)
            )
            if has_fault:
                refuse_inexact(max(ranks.exchange(seen.fault)), DATA)
                seen.fault, self._has_reported_chance = "", True
            if self._drop_last and continues and some_lack:
                coming = batches.even_out(coming, position)
                continues = coming is not None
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
                if tail > _USUAL_TAIL and ranks.is_rank_zero and not self._has_reported_tail:
                    self._has_reported_tail = True
                    logger.notice(
                        "Some ranks have run out of their share of the stream, so batches are "
                        "smaller until the epoch ends. Give it shards of one size."
                    )
            if limit is not None:
                room = max(limit - sum(counts[: ranks.rank // ranks.peers]), 0)
                if room < examples:
                    batch, examples = first_examples(batch, max(room, 1)), room
                limit -= (total := min(total, limit))
            is_last = not continues or limit == 0
            if is_last or number.bit_count() == 1:
                self._divider.compare(seen.landmarks, position, ranks)
            yield StreamBatch(batch, examples, None if is_last else position, total)
            if is_last:
                return

    def _agree(
        self, ranks: distributed.Ranks, examples: int, has_more: bool, has_fault: bool
    ) -> tuple[list[int], bool, bool, bool]:
        """Returns each share's examples, and whether any has a next batch, none, or a fault."""
        if ranks.size == 1:
            return [examples], has_more, not has_more, has_fault
        news = [0] * (ranks.size // ranks.peers)
        news[ranks.rank // ranks.peers] = examples
        *counts, have, lack, fault = ranks.largest([*news, has_more, not has_more, has_fault])
        return list(map(int, counts)), bool(have), bool(lack), bool(fault)

    def _settings(self, epoch: int, seed: int, size: int) -> ReadSettings:
        return ReadSettings(self._kind, epoch, seed, self._seed_samples, size, unchanged)

    def _own_batches(
        self, settings: ReadSettings, position: StreamPosition, seen: _Findings
    ) -> Iterator[StreamBatch]:
        """Yields this rank's batches, and adds what their chunks show to `seen`."""
        is_buffered = bool(self._buffer or position.buffer or position.is_merged)
        batches = (self._shuffled if is_buffered else self._in_order)(settings, position, seen)
        return (x for x in batches if x.examples == settings.size or not self._drop_last)

    def _in_order(
        self, settings: ReadSettings, position: StreamPosition, seen: _Findings
    ) -> Iterator[StreamBatch]:
        partitions = dict(enumerate(position.partitions))
        finish = functools.partial(_seeded, self._collate) if self._may_draw else self._collate
        settings = dataclasses.replace(settings, finish=finish)
        sources = start_readers(settings, partitions, self._workers)
        while partitions:
            number = next_partition(partitions)
            note_progress(partitions, number, chunk := next(sources[number]))
            seen.add(chunk)
            if chunk.samples:
                after = position._replace(partitions=tuple(partitions.values()))
                yield StreamBatch(chunk.content, chunk.samples, after)

    def _shuffled(
        self, settings: ReadSettings, position: StreamPosition, seen: _Findings
    ) -> Iterator[StreamBatch]:
        partitions, buffer = dict(enumerate(position.partitions)), list(position.buffer)
        sources = start_readers(
            dataclasses.replace(settings, prepare=pack), partitions, self._workers
        )
        while True:
            while partitions and len(buffer) < self._buffer + settings.size:
                number = next_partition(partitions)
                note_progress(partitions, number, chunk := next(sources[number]))
                seen.add(chunk)
                buffer += chunk.content or []
            if not buffer:
                return
            # These differ for each batch of an epoch, so no generator's state has to be kept.
            keys = (
                settings.seed,
                position.share,
                [partition.read for partition in partitions.values()],
                len(buffer),
            )
            chance = random.Random(rng.derive(*keys))
            count = min(settings.size, len(buffer))
            if position.is_merged and not self._buffer:
                chosen, buffer = buffer[:count], buffer[count:]
            else:
                chosen = [_draw_from(buffer, chance) for _ in range(count)]
            with rng.isolated(*keys, "collate") if self._may_draw else nullcontext():
                batch = self._collate(list(map(unpack, chosen)), rng.derive(*keys))
            after = position._replace(partitions=tuple(partitions.values()), buffer=tuple(buffer))
            yield StreamBatch(batch, len(chosen), after)


def _collated(
    collate: Callable[[list[Any]], Any], own: OwnGenerators, samples: list[Any], seed: int
) -> Any:
    def seeded() -> Any:
        own.seed(seed)
        return collate(samples)

    return own.lend(seeded, may_repeat=False)


def _seeded(collate: Callable[[list[Any], int], Any], samples: list[Any], seed: int) -> Any:
    rng.seed_host(seed)
    return collate(samples, seed)


def _draw_from(buffer: list[bytes], chance: random.Random) -> bytes:
    index = int(chance.random() * len(buffer))  # Python promises to keep only this one's stream.
    buffer[index], buffer[-1] = buffer[-1], buffer[index]
    return buffer.pop()
