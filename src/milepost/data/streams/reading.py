"""Reads lanes a batch's worth at a time, in the training's process or in workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from milepost.data import rng, set_epoch
from milepost.data.batches import sample_fingerprint
from milepost.data.streams.kinds import Stream, generator_states
from milepost.data.streams.sharding import Lane
from milepost.data.workers import in_workers
from milepost.log import Logger
from milepost.tensors import private

logger = Logger(__name__)

_END = object()

Landmarks = dict[tuple[int, int], str]
"""By a lane's seed and a sample's number, fingerprints of ever fewer samples, and of the last."""
LAST = -1


@dataclass(frozen=True)
class Reading:
    """What all of an epoch's lanes have in common."""

    kind: Stream
    epoch: int
    seed: int
    """For opening the stream. It is alike on all ranks, which must shuffle its files alike."""
    seed_samples: bool
    size: int
    prepare: Callable[[Any], Any]
    """For each sample, before the stream goes on."""
    finish: Callable[[list[Any]], Any]


class Chunk(NamedTuple):
    content: Any
    samples: int
    lane: Lane | None
    """The lane after these samples, or None at its end."""
    landmarks: Landmarks


class Cursor:
    """One lane's copy of the stream, which has always given one sample more than is used."""

    def __init__(self, reading: Reading, lane: Lane) -> None:
        self._reading, self._kind, self._lane = reading, reading.kind, lane
        self._stream: Any = None
        self._draws = ""
        with self._apart():
            if lane.read:
                self._find_place()
            else:
                self._open()
                self._lane = lane._replace(first=self._upcoming())

    def take(self) -> Chunk:
        reading, own = self._reading, None
        samples: list[Any] = []
        landmarks: Landmarks = {}
        with self._apart():
            while (sample := self._sample) is not _END and len(samples) < reading.size:
                if self._read.bit_count() == 1:
                    landmarks[self._lane.seed, self._read] = sample_fingerprint(sample)
                if self._lane.keeps(self._read):
                    samples.append(reading.prepare(sample))
                    if len(samples) == reading.size and self._kind.has_state:
                        own = self._kind.state_of(self._stream)
                self._advance()
                if self._sample is _END:
                    landmarks[self._lane.seed, LAST] = sample_fingerprint([self._read, sample])
            rng.seed_host(rng.derive(self._lane.seed, self._lane.cuts, self._read))
            content = reading.finish(samples) if samples else None
        if self._sample is _END:
            return Chunk(content, len(samples), None, landmarks)
        self._lane = self._lane._replace(
            read=self._read,
            own=own,
            upcoming=self._upcoming(),
            drew_at=self._drew_at,
            draws=self._draws,
        )
        return Chunk(content, len(samples), self._lane, landmarks)

    def _find_place(self) -> None:
        """The stream's own state is trusted only if it leads to the sample that came next."""
        lane, name = self._lane, type(self._kind.stream).__name__
        why = "has no state_dict that says where it is"
        if self._kind.has_state:
            with suppress(Exception):  # If reading it again fails too, that is the error to see.
                self._open(at_its_place=True)
                if self._upcoming() == lane.upcoming and self._draws in ("", lane.draws):
                    self._draws = lane.draws
                    return
            why = "has a state_dict that leaves something out, or draws random numbers in batches"
        self._open()
        if self._upcoming() != lane.first and self._kind.has_state:
            self._open(at_its_place=True)
        else:
            logger.notice(
                "The stream (a %s) %s, so %d samples are read again to find its place.",
                *(name, why, lane.read),
            )
            while self._sample is not _END and self._read < lane.read:
                self._advance()
        if self._upcoming() != lane.upcoming:
            logger.inexact(
                "The stream (a %s) gives other samples than before, so this resume is not exact. "
                "It has changed, or has randomness or state that no seed controls.",
                name,
            )

    def _open(self, *, at_its_place: bool = False) -> None:
        lane = self._lane
        self._seed_for(0)
        self._stream = self._kind.open(lane.shard)
        self._tell_worker()
        set_epoch.tell(set_epoch.listeners(self._stream), self._reading.epoch, again=True)
        self._read, self._drew_at = (lane.read, lane.drew_at) if at_its_place else (0, 0)
        if at_its_place:
            self._kind.seek(self._stream, lane.own, lane.read)
        # A stream that works in batches makes its current one again, and needs that one's seed.
        self._seed_for(self._drew_at)
        draws = rng.watch_host()
        self._samples = iter(self._stream)
        self._sample = next(self._samples, _END)
        self._draws = draws()

    def _advance(self) -> None:
        self._read += 1
        if not self._reading.seed_samples:
            self._sample = next(self._samples, _END)
            return
        self._seed_for(self._read)
        draws = rng.watch_host()
        self._sample = next(self._samples, _END)
        if digest := draws():
            self._drew_at, self._draws = self._read, digest

    def _seed_for(self, index: int) -> None:
        rng.seed_host(rng.derive(self._lane.seed, index) if index else self._reading.seed)

    def _upcoming(self) -> str:
        """The stream's own generators count too, since their effect may not show in one sample."""
        if self._sample is _END:
            return ""
        return sample_fingerprint([self._sample, generator_states(self._stream)])

    def _tell_worker(self) -> None:
        """The lane decides what the stream learns, whichever process reads it."""
        base_seed = self._reading.seed >> 33  # NumPy takes no more than 32 bits.
        private.pose_as_worker(self._lane.worker, base_seed, self._stream)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        with rng.isolated(self._lane.seed, self._lane.read), private.keeping_worker_info():
            self._tell_worker()
            yield


def next_lane(lanes: Mapping[int, Lane]) -> int:
    """The one that is furthest behind. A worker's own lanes come in the same order by this."""
    return min(lanes, key=lambda number: (lanes[number].read, number))


def move_on(lanes: dict[int, Lane], number: int, chunk: Chunk) -> None:
    if chunk.lane is None:
        del lanes[number]
    else:
        lanes[number] = chunk.lane


class _Reader(IterableDataset[Chunk]):
    def __init__(self, reading: Reading, lanes: dict[int, Lane]) -> None:
        self._reading, self._lanes = reading, lanes

    def __iter__(self) -> Iterator[Chunk]:
        lanes, cursors = dict(self._lanes), {}
        while lanes:
            number = next_lane(lanes)
            if number not in cursors:
                cursors[number] = Cursor(self._reading, lanes[number])
            chunk = cursors[number].take()
            move_on(lanes, number, chunk)
            if chunk.lane is None:
                del cursors[number]
            yield chunk


def start_readers(
    reading: Reading, lanes: dict[int, Lane], workers: int
) -> dict[int, Iterator[Chunk]]:
    """For each lane, where its chunks come from."""
    count = min(max(workers, 1), len(lanes))
    sources: dict[int, Iterator[Chunk]] = {}
    for worker in range(count):
        own = dict(list(lanes.items())[worker::count])
        reader = _Reader(reading, own)
        chunks = in_workers(reader, 1, reading.seed, prefetch_factor=4) if workers else iter(reader)
        sources |= dict.fromkeys(own, chunks)
    return sources
