"""Reads partitions of a stream a chunk at a time, in the training process or in workers.

Each chunk arrives with its partition's new position, so the training process always knows where
every reader stands. A resume seeks by the stream's own state, or else reads up to the position.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from milepost.data import generators, rng, set_epoch
from milepost.data.batches import sample_fingerprint
from milepost.data.fetching import unchanged
from milepost.data.streams.identity import posing
from milepost.data.streams.kinds import Stream, generator_states
from milepost.data.streams.sharding import Partition
from milepost.data.workers import in_workers
from milepost.log import Logger
from milepost.tensors import private

logger = Logger(__name__)

_END = object()

Landmarks = dict[tuple[int, int], str]
"""Fingerprints that the ranks compare, by a partition's seed and a sample's number.

They are of the samples at powers of two, and of the last one under `LAST`.
"""
LAST = -1
_EARLY = 128
"""A partition keeps the last of its landmarks up to this number."""
_BLOCK = 64
_IN_MID_BLOCK = "within a block"
"""Stands for the digest of draws that only reading the stream again can repeat."""


def _as_they_are(samples: list[Any], seed: int) -> list[Any]:
    return samples


def _once_through(samples: Iterator[Any]) -> Iterator[Any]:
    """A user's iterator may begin again if it is asked for an iterator, or after its end."""
    return chain(map(next, repeat(samples)))  # Unlike `map`, `chain` stays ended.


@dataclass(frozen=True)
class ReadSettings:
    """The settings that all of an epoch's partitions are read with."""

    kind: Stream
    epoch: int
    seed: int
    """The seed for opening the stream. All ranks have the same, to shuffle its files alike."""
    seed_samples: bool
    size: int
    prepare: Callable[[Any], Any]
    """It is applied to each sample before the next is read, which may reuse its memory."""
    finish: Callable[[list[Any], int], Any] = _as_they_are
    """It makes a chunk's content of its prepared samples, under the seed that it is told."""


class Chunk(NamedTuple):
    """Up to `size` samples of one partition: what `finish` made of them, and their number."""

    content: Any
    samples: int
    partition: Partition | None
    """The partition after these samples, or None at its end."""
    landmarks: Landmarks
    is_astray: bool = False
    """Set in the first chunk after a resume that hasn't found the saved position again."""


class Cursor:
    """Reads one partition through its own copy of the stream, from where the partition stands.

    It is always one sample ahead, whose fingerprint lets a resume check that it is at the same
    position. The stream's randomness comes from the partition's seed, and not from the caller.

    Seeding each sample takes longer than most streams take to give one. So after a first block of
    samples without a draw, the cursor *rests*: the generators stay in one fixed state, and are only
    looked at now and then. After a block with a draw, each sample is seeded again. Neither depends
    on where the chunks end, so the samples are the same with any workers and ranks.
    """

    def __init__(self, settings: ReadSettings, partition: Partition) -> None:
        self._settings, self._kind, self._partition = settings, settings.kind, partition
        self._stream: Any = None
        self._sample: Any = _END
        self._samples: Iterator[Any] = iter(())
        self._read = self._drew_at = 0
        self._draws, self._is_astray = "", False
        self._drawn_at_rest: Callable[[], str] | None = None
        self._carried: rng.HostState | None = None
        """The generators between two chunks, if this block has drawn from them while at rest."""
        self._shared = self._kind.shared()
        self._states = list(map(generators.state_of, self._shared))
        """This cursor's states of the generators that other cursors, and the loop, may use too."""
        with self._apart():
            if partition.read:
                self._find_position()
            else:
                self._open()
                self._partition = partition._replace(first=self._upcoming(), may_rest=True)

    def take(self) -> Chunk:
        """Reads the next chunk, which at the end of the partition may be short or empty."""
        settings, own = self._settings, None
        samples: list[Any] = []
        landmarks: Landmarks = {}
        partition, size, prepare = self._partition, settings.size, settings.prepare
        is_plain = prepare is unchanged and not partition.cuts
        with self._apart(is_seeded_anew=settings.seed_samples and self._is_resting):
            self._take_up_rest()
            while (sample := self._sample) is not _END and len(samples) < size:
                if self._read.bit_count() == 1:
                    landmarks[partition.seed, self._read] = sample_fingerprint(sample)
                if not partition.cuts or partition.keeps(self._read):
                    samples.append(prepare(sample))
                    if is_plain and self._is_resting:  # Nothing is due before the block's end.
                        count = min(size - len(samples), _BLOCK - 1 - self._read % _BLOCK)
                        samples += (run := list(islice(self._samples, count)))
                        self._read, sample = self._read + len(run), samples[-1]
                    if len(samples) == size and self._kind.has_state:
                        own = self._kind.state_of(self._stream)
                self._advance()
                if self._sample is _END:
                    landmarks[partition.seed, LAST] = sample_fingerprint([self._read, sample])
            self._carry_rest()
            held, upcoming = self._held(), self._upcoming()
            seed = rng.derive(self._partition.seed, self._partition.cuts, self._read)
            content = settings.finish(samples, seed) if samples else None
        is_astray, self._is_astray = self._is_astray, False
        if self._sample is _END:
            return Chunk(content, len(samples), None, landmarks, is_astray)
        early = [(number, mark) for (_, number), mark in landmarks.items() if number <= _EARLY]
        self._partition = self._partition._replace(
            early=max(early, default=self._partition.early),
            read=self._read,
            own=own,
            upcoming=upcoming,
            held=held,
            drew_at=self._drew_at,
            draws=self._draws,
        )
        return Chunk(content, len(samples), self._partition, landmarks, is_astray)

    def _find_position(self) -> None:
        """Seeks by the stream's state if that leads to the right sample, and else reads again."""
        partition, name = self._partition, type(self._kind.stream).__name__
        why = "has no state_dict that says where it is"
        if self._kind.has_state and partition.draws != _IN_MID_BLOCK:
            with suppress(Exception):  # If reading it again fails too, that is the error to see.
                self._open(at_saved_state=True)
                is_alike = self._draws in ("", partition.draws) and partition.held in (
                    (),
                    self._held(),
                )
                if is_alike and self._upcoming() == partition.upcoming:
                    self._draws = partition.draws
                    return
            why = "has a state_dict that leaves something out, or draws random numbers in batches"
        self._open()
        if self._upcoming() != partition.first and self._kind.has_state:
            self._open(at_saved_state=True)
        else:
            logger.notice(
                "The stream (a %s) %s, so %d samples are read again to find its position.",
                *(name, why, partition.read),
            )
            while self._sample is not _END and self._read < partition.read:
                self._advance()
            self._carry_rest()
        self._is_astray = self._upcoming() != partition.upcoming

    def _open(self, *, at_saved_state: bool = False) -> None:
        partition = self._partition
        self._seed_for(0)
        self._stream = self._kind.open(partition.shard, partition.posed)
        self._generators = self._kind.start_generators(self._stream, self._settings.seed)
        self._tell_worker()
        set_epoch.tell(set_epoch.listeners(self._stream), self._settings.epoch, again=True)
        self._read, self._drew_at = (
            (partition.read, partition.drew_at) if at_saved_state else (0, 0)
        )
        if at_saved_state:
            self._kind.seek(self._stream, partition.own, partition.read)
        # A stream that works in batches makes its current one again, and needs that one's seed.
        self._seed_for(self._drew_at)
        draws = rng.watch_host()
        self._samples = _once_through(iter(self._stream))
        self._sample = next(self._samples, _END)
        self._draws = draws()

    def _advance(self) -> None:
        self._read += 1
        if not self._read % _BLOCK and self._is_resting:
            self._begin_block()
        if self._is_resting or not self._settings.seed_samples:
            self._sample = next(self._samples, _END)
            return
        self._seed_for(self._read)
        draws = rng.watch_host()
        self._sample = next(self._samples, _END)
        if digest := draws():
            self._drew_at, self._draws = self._read, digest

    @property
    def _is_resting(self) -> bool:
        return self._read >= _BLOCK and not self._drew_at and self._partition.may_rest

    def _begin_block(self) -> None:
        if self._read == _BLOCK:
            self._take_up_rest()
        elif self._drawn_at_rest and (digest := self._drawn_at_rest()):
            self._drew_at, self._draws, self._carried = self._read, digest, None

    def _take_up_rest(self) -> None:
        if self._settings.seed_samples and self._is_resting:
            rng.seed_host(rng.derive(self._partition.seed, "at rest"))
            self._drawn_at_rest = self._drawn_at_rest or rng.watch_host()
            if self._carried:
                rng.set_host_state(self._carried)

    def _carry_rest(self) -> None:
        if self._is_resting and self._drawn_at_rest and self._drawn_at_rest():
            self._carried, self._draws = rng.host_state(), _IN_MID_BLOCK

    def _seed_for(self, index: int) -> None:
        rng.seed_host(rng.derive(self._partition.seed, index) if index else self._settings.seed)

    def _upcoming(self) -> str:
        """Hashes the next sample and the stream's generators, whose effect may show later."""
        if self._sample is _END:
            return ""
        return sample_fingerprint([self._sample, generator_states(self._stream)])

    def _held(self) -> tuple[int, ...]:
        return tuple(map(generators.digest_of, self._generators if self._kind.has_state else ()))

    def _tell_worker(self) -> None:
        """Has `get_worker_info` give the partition's worker, whichever process reads it."""
        base_seed = self._settings.seed >> 33  # NumPy takes no more than 32 bits.
        private.pose_as_worker(self._partition.worker, base_seed, self._stream)

    @contextmanager
    def _apart(self, *, is_seeded_anew: bool = False) -> Iterator[None]:
        keys = self._partition.seed, self._partition.read
        posed = self._partition.posed
        with (
            rng.preserved() if is_seeded_anew else rng.isolated(*keys),
            private.keeping_worker_info(),
            posing(posed) if posed else nullcontext(),
        ):
            self._tell_worker()
            self._swap_states()
            try:
                yield
            finally:
                self._swap_states()

    def _swap_states(self) -> None:
        for number, generator in enumerate(self._shared):
            own, self._states[number] = self._states[number], generators.state_of(generator)
            generators.set_state(generator, own)


def next_partition(partitions: Mapping[int, Partition]) -> int:
    """Returns the number of the partition that is furthest behind, which is read next.

    A worker applies the same rule to its own partitions, so its chunks come in the order wanted.
    """
    return min(partitions, key=lambda number: (partitions[number].read, number))


def note_progress(partitions: dict[int, Partition], number: int, chunk: Chunk) -> None:
    """Moves a partition past a chunk that was read from it, or removes it at its end."""
    if chunk.partition is None:
        del partitions[number]
    else:
        partitions[number] = chunk.partition


class _Reader(IterableDataset[Chunk]):
    def __init__(self, settings: ReadSettings, partitions: dict[int, Partition]) -> None:
        self._settings, self._partitions = settings, partitions

    def __iter__(self) -> Iterator[Chunk]:
        partitions, cursors = dict(self._partitions), {}
        while partitions:
            number = next_partition(partitions)
            if number not in cursors:
                cursors[number] = Cursor(self._settings, partitions[number])
            chunk = cursors[number].take()
            note_progress(partitions, number, chunk)
            if chunk.partition is None:
                del cursors[number]
            yield chunk


def start_readers(
    settings: ReadSettings, partitions: dict[int, Partition], workers: int
) -> dict[int, Iterator[Chunk]]:
    """Deals the partitions out to workers, and returns for each the iterator of its chunks.

    Partitions with one reader share an iterator, so take from them as `next_partition` says.
    """
    count = min(max(workers, 1), len(partitions))
    sources: dict[int, Iterator[Chunk]] = {}
    for worker in range(count):
        own = dict(list(partitions.items())[worker::count])
        reader = _Reader(settings, own)
        chunks = (
            in_workers(reader, 1, settings.seed, prefetch_factor=4) if workers else iter(reader)
        )
        sources |= dict.fromkeys(own, chunks)
    return sources
