"""Says which rank reads which samples of a stream, and how that changes with the ranks' number.

These are plain values, which a checkpoint holds. `dividing` makes an epoch's first partitions, and
`reading` advances them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.errors import MismatchError
from milepost.runtime.allowances import DATA, refuse_inexact

_EVEN_ENOUGH = 8
"""With this many shards for each reader, one shard more or less makes little difference."""


class Cut(NamedTuple):
    """A filter that keeps, of every `period` samples, those from `low` up to `high`.

    Its `repr` is part of a seed, so other names would change the random numbers of saved runs.
    """

    period: int
    low: int
    high: int


class Partition(NamedTuple):
    """A subset of an epoch's samples, and how far it has been read.

    `seed` is for the randomness of its samples. The fields' names are keys in checkpoints.
    """

    seed: int
    shard: tuple[int, int] | None = None
    """Which of how many parts of the stream, for one that can be divided."""
    worker: tuple[int, int] | None = None
    """The worker's id and the number of workers that the stream is told."""
    cuts: tuple[Cut, ...] = ()
    """Each cut applies to what the one before it has kept."""
    read: int = 0
    """How many samples have come out of the stream, kept or not."""
    own: Any = None
    """The stream's `state_dict` at that point."""
    first: str = ""
    """The fingerprints of the first sample and of the next, which a resume must get again."""
    upcoming: str = ""
    drew_at: int = 0
    """The last sample, up to the next one, for which the stream drew random numbers."""
    draws: str = ""
    """A digest of those numbers."""
    held: tuple[int, ...] = ()
    """Digests of the stream's own generators, which its `state_dict` may leave out."""
    posed: bytes = b""
    """The identity that the stream takes on, if this was another rank's own share."""
    early: tuple[int, str] | None = None
    """The number and the fingerprint of an early sample, which show that it has that identity."""

    may_rest: bool = False
    """Whether seeding may pause while the stream draws nothing. It didn't in earlier versions."""

    def keeps(self, index: int) -> bool:
        """Says whether the sample with that index in the shard belongs to this partition."""
        for period, low, high in self.cuts:
            rounds, rest = divmod(index, period)
            if not low <= rest < high:
                return False
            index = rounds * (high - low) + rest - low
        return True

    def posing(self, identity: bytes) -> Partition:
        """Returns the partition that is read under this identity, unless it has one already."""
        return self._replace(posed=self.posed or identity)

    def cut(self, cut: Cut) -> Partition:
        """Returns the partition that has only those of these samples that pass the cut."""
        return self if cut.high - cut.low == cut.period else self._replace(cuts=(*self.cuts, cut))


class Share(NamedTuple):
    """A rank's part of each batch: part `number` of `total`, of `batch_size` samples in all."""

    number: int
    total: int
    batch_size: int

    @property
    def size(self) -> int:
        """The number of samples that this rank takes of each batch."""
        low, high = self._bounds
        return high - low

    def of(self, groups: int) -> Iterator[tuple[int, Cut]]:
        """Lays that many equal groups of samples end to end, and takes this share of the whole.

        Yields the number of each group that it overlaps, and the cut that keeps its part of that.
        """
        low, high = (groups * bound for bound in self._bounds)
        period = self.batch_size
        for group in range(low // period, -(-high // period)):
            start = group * period
            yield group, Cut(period, max(low - start, 0), min(high - start, period))

    @property
    def _bounds(self) -> tuple[int, int]:
        size, number = self.batch_size, self.number
        return size * number // self.total, size * (number + 1) // self.total


class StreamPosition(NamedTuple):
    """The position of one rank within an epoch of a stream.

    `share` is the rank's number and total, as in `Share`. `buffer` has the packed samples that wait
    in its shuffle buffer.
    """

    share: tuple[int, int]
    partitions: tuple[Partition, ...]
    """The partitions that have samples left."""
    buffer: tuple[bytes, ...] = ()
    is_ranks_own: bool = False
    """The user has divided the stream, so other ranks need `identity` to read these partitions."""
    is_taken_over: bool = False
    """It was made from another number of ranks, and nothing has been drawn since."""
    identity: bytes = b""
    """What made the stream this rank's when the epoch began. See the module of that name."""
    is_merged: bool = False
    """The partitions' samples pass through the buffer, so that none ends in a short batch."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the position as plain values and two tensors."""
        # One tensor for the whole buffer keeps a save's cost apart from its number of samples.
        data = np.frombuffer(bytearray().join(self.buffer), np.uint8)
        return {
            "share": self.share,
            "is_ranks_own": self.is_ranks_own,
            "is_taken_over": self.is_taken_over,
            "identity": self.identity,
            "is_merged": self.is_merged,
            "lanes": [x._asdict() | {"cuts": list(map(tuple, x.cuts))} for x in self.partitions],
            "buffer": torch.from_numpy(data),
            "sizes": torch.tensor(list(map(len, self.buffer)), dtype=torch.int64),
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> StreamPosition:
        """Makes the position that `state_dict` was called on."""
        data, ends = state["buffer"].cpu().numpy(), [0, *state["sizes"].cumsum(0).tolist()]
        partitions = [x | {"cuts": tuple(Cut(*cut) for cut in x["cuts"])} for x in state["lanes"]]
        return cls(
            tuple(state["share"]),
            tuple(Partition(**partition) for partition in partitions),
            tuple(data[start:end].tobytes() for start, end in itertools.pairwise(ends)),
            state["is_ranks_own"],
            state["is_taken_over"],
            state.get("identity", b""),
            state.get("is_merged", False),
        )


def count_groups(shards: int, ranks: int, workers: int) -> int:
    """Returns into how many groups to divide a stream's shards, so that the ranks get as much."""
    readers = ranks * max(workers, 1)
    if ranks == 1 or shards % readers == 0 or shards >= _EVEN_ENOUGH * readers:
        return min(shards, readers)
    return shards


def among_workers(partitions: Sequence[Partition], workers: int, size: int) -> list[Partition]:
    """Cuts the partitions finer where there are fewer of them than workers.

    Several workers then take turns at one partition, `size` samples at a time.
    """
    count = max(workers // len(partitions), 1)
    turns = [Cut(count * size, turn * size, (turn + 1) * size) for turn in range(count)]
    return [partition.cut(turn) for partition in partitions for turn in turns]


def position_on_rank(
    own: dict[str, Any], saved_by: Callable[[int], dict[str, Any]] | None, share: Share
) -> StreamPosition | None:
    """Works out this rank's position from the saved ones, which may be of other ranks.

    `own` is the saved position that this rank was given. `saved_by` returns that of any share, and
    is None where only `own` can be had. Where the epoch has to begin again, the result is None if
    that is allowed. Raises MismatchError if it isn't, or if `own` is another rank's and the right
    one can't be had.
    """
    before, now = tuple(own["share"]), (share.number, share.total)
    if before == now:
        return StreamPosition.from_state_dict(own)
    change = f"The stream's position was saved on {before[1]} ranks, and there are {now[1]} now."
    if before[1] == now[1]:
        if saved_by is None:
            raise MismatchError(
                f"This position in the stream is rank {before[0]}'s, and not rank {now[0]}'s. Each "
                "rank has to save and load its own, as it does through a Checkpointer."
            )
        return StreamPosition.from_state_dict(saved_by(share.number))
    if (own["is_ranks_own"] and not own.get("identity")) or (saved_by is None and before[1] > 1):
        why = "Each rank had a stream of its own"
        if saved_by is None:
            why = "Each rank has loaded just one of the saved positions"
        refuse_inexact(
            f"{change} {why}, so the epoch has to begin again, and repeat its samples.",
            DATA,
        )
        return None
    partitions: list[Partition] = []
    buffer: list[bytes] = []
    for number, cut in share.of(before[1]):
        theirs = StreamPosition.from_state_dict(saved_by(number) if saved_by else own)
        posed = theirs.identity if theirs.is_ranks_own else b""
        partitions += [partition.posing(posed).cut(cut) for partition in theirs.partitions]
        low, high = (len(theirs.buffer) * bound // cut.period for bound in cut[1:])
        buffer += theirs.buffer[low:high]
    return StreamPosition(
        now, tuple(partitions), tuple(buffer), is_taken_over=True, identity=own.get("identity", b"")
    )
