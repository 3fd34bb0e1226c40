"""Divides a stream between ranks and workers, as far as it hasn't been divided already.

A user may have given each rank its own stream, and a stream may divide itself by its worker's id.
Where nothing says so, the first samples are compared to find out.
"""

from __future__ import annotations

import dataclasses
import sys

from milepost.data import rng
from milepost.data.batches import sample_fingerprint
from milepost.data.streams import datasets_library
from milepost.data.streams.identity import identity_of
from milepost.data.streams.kinds import Stream
from milepost.data.streams.packing import pack, unpack
from milepost.data.streams.reading import LAST, Cursor, Landmarks, ReadSettings
from milepost.data.streams.sharding import (
    Partition,
    Share,
    StreamPosition,
    among_workers,
    count_groups,
)
from milepost.errors import UsageError, require
from milepost.log import Logger
from milepost.runtime import distributed
from milepost.runtime.allowances import DATA, refuse_inexact

logger = Logger(__name__)

_COMPARED = 100
"""How many of its first samples tell one stream from another."""
_PAST_HEADERS = 1000
"""Shares may begin alike, but hardly for this many samples."""


class Divider:
    """Chooses each epoch's partitions, and checks that no samples are lost or repeated by them.

    `divided` is the Loader's argument. All ranks must call each method together.
    """

    def __init__(self, kind: Stream, workers: int, divided: bool | None) -> None:
        self._kind, self._workers, self._divided = kind, workers, divided
        self.is_repeatable: bool | None = None
        """Whether the stream begins alike each time. None until that has mattered."""
        self._is_first_epoch, self._has_advised = True, False

    def first_position(
        self, settings: ReadSettings, share: Share, ranks: distributed.Ranks
    ) -> StreamPosition:
        """Returns the position, and with it the partitions, at which this rank begins an epoch."""
        may_build_one = self._kind.may_ask_for_its_worker and "datasets" in sys.modules
        if may_build_one and (self._workers > 1 or share.total > 1):
            self._repeats(settings)  # Reading it also shows the streams that its __iter__ builds.
        is_own = self._is_divided(settings, share.total, ranks)
        is_first, self._is_first_epoch = self._is_first_epoch, False
        if is_own and self._known(share.total) is None and is_first and ranks.is_rank_zero:
            logger.notice(
                "Each rank's stream has other samples, so the Loader takes it as divided already. "
                "Say so with divided=True."
            )
        part = Share(0, 1, share.size) if is_own else share
        # A stream that the user has divided may have another number of shards on each rank.
        shards = min(ranks.exchange(self._kind.shards)) if is_own else self._kind.shards
        groups = count_groups(shards, part.total, self._workers)
        starts = self._by_worker(settings)
        partitions = [
            start._replace(
                seed=rng.derive(settings.seed, group, number, share.number if is_own else None),
                shard=(group, groups) if groups > 1 else None,
            ).cut(cut)
            for group, cut in part.of(groups)
            for number, start in enumerate(starts)
        ]
        # Workers that take turns at one partition must all read the same samples in it.
        if self._workers >= 2 * len(partitions) and self._repeats(settings):
            partitions = among_workers(partitions, self._workers, share.size)
        return StreamPosition(
            (share.number, share.total),
            tuple(partitions),
            is_ranks_own=is_own,
            identity=identity_of(self._kind.stream),
        )

    def taken_over(
        self, position: StreamPosition, settings: ReadSettings, ranks: distributed.Ranks
    ) -> StreamPosition | None:
        """Confirms a position that was made from another number of ranks.

        Where the user divides the stream, now or then, each partition is read under the identity
        that it began with. If that doesn't give its samples again, the epoch has to begin again.
        The result is then None if that is allowed, and else MismatchError is raised.
        """
        is_found = True
        if self._is_divided(settings, position.share[1], ranks):
            partitions = tuple(each.posing(position.identity) for each in position.partitions)
            position, is_found = position._replace(partitions=partitions), bool(position.identity)
        posed = (each for each in position.partitions if each.posed)
        if not all(ranks.exchange(is_found and all(_is_found(settings, each) for each in posed))):
            refuse_inexact(
                "The stream divides itself between the ranks in a way that others can't take over, "
                "so the epoch has to begin again, and repeat the samples that it gave. Resume on "
                "as many ranks as before, and in a new run give the Loader the whole stream.",
                DATA,
            )
            return None
        if ranks.is_rank_zero:
            logger.info("On these ranks, the stream's remaining samples come in another order.")
        is_merged = len(position.partitions) > 1 and _can_be_packed(
            settings, position.partitions[0]
        )
        return position._replace(is_taken_over=False, is_merged=is_merged)

    def compare(self, seen: Landmarks, position: StreamPosition, ranks: distributed.Ranks) -> None:
        """Raises UsageError if the samples so far show that the stream was divided wrongly.

        Ranks must find the same samples in a shard that they share, and different ones in streams
        of their own.
        """
        if position.is_ranks_own:
            is_telling = any(number == LAST or number >= _PAST_HEADERS for _, number in seen)
            shares = ranks.exchange_by_share(tuple(seen.values()) if is_telling else None)
            told = list(filter(None, shares))
            require(
                len(told) == len(set(told)),
                "The stream counts as divided already, but several ranks get the same samples from "
                "it. Give each rank its own share, or give each the whole stream and leave divided "
                "out.",
            )
        elif self._known(position.share[1]) is None:
            found = {pair for theirs in ranks.exchange(list(seen.items())) for pair in theirs}
            require(
                len(found) == len(dict(found)),
                "The stream began alike on all ranks, so the Loader divides it, but it differs "
                "further on, where samples would be lost. If you have divided it yourself, give "
                "the Loader divided=True. If not, make it alike on all ranks, with a seed.",
            )

    def _known(self, shares: int) -> bool | None:
        """Says whether the user has divided the stream, or None if only its samples can tell."""
        shown = self._kind.is_divided_into(shares)
        if shown is None:
            return self._divided
        fact = "split by node" if shown else "one that the Loader always divides"
        require(self._divided in (None, shown), f"The stream is {fact}. Leave divided out.")
        return shown

    def _is_divided(self, settings: ReadSettings, shares: int, ranks: distributed.Ranks) -> bool:
        if (known := self._known(shares)) is not None:
            return known and shares > 1
        if ranks.size == 1:
            return False
        openings = set(ranks.exchange(_opening(settings, self._whole(settings))))
        if len(openings) == 1:
            return False
        are_reordered = len(set(map(frozenset, openings))) == 1
        require(
            all(ranks.exchange(self._repeats(settings))) and not are_reordered,
            "The stream's order differs between the ranks, so the Loader can't tell whether each "
            "has its own share. If it has, give the Loader divided=True. If not, every rank would "
            "get all the samples: make the stream alike on all ranks, with a seed.",
        )
        return True

    def _repeats(self, settings: ReadSettings) -> bool:
        if self.is_repeatable is None:
            whole = self._whole(settings)
            first = _opening(settings, whole)
            # By now the library has been imported, even if the stream's __iter__ does that.
            with datasets_library.noting_passes() as opened:
                self.is_repeatable = first == _opening(settings, whole)
            for inner in opened if self._kind.may_ask_for_its_worker else ():
                self._kind.allow_for(inner)
            if not self.is_repeatable:
                logger.notice(
                    "The stream begins differently each time, so only one worker reads each shard."
                )
        return self.is_repeatable

    def _whole(self, settings: ReadSettings) -> Partition:
        is_told = self._workers and self._kind.may_ask_for_its_worker and self._kind.shards == 1
        return Partition(settings.seed, worker=(0, 1) if is_told else None)

    def _by_worker(self, settings: ReadSettings) -> list[Partition]:
        """Returns a partition for each worker if the stream divides itself, and else one."""
        whole, count = self._whole(settings), self._workers
        if not whole.worker or count < 2 or not self._repeats(settings):
            return [whole]
        # The library would give each worker other files, and whatever the user's class counts, as
        # in holding out the first samples, it would then count anew in each worker.
        if self._kind.reads_datasets:
            if not self._has_advised:
                self._has_advised = True
                logger.notice(
                    "The stream (a %s) reads one of the datasets library, and doesn't say how it "
                    "may be divided, so each worker reads all of it. For speed, give it num_shards "
                    "and shard(num_shards, index), and hold out samples by file.",
                    type(self._kind.stream).__name__,
                )
            return [whole]
        told = [whole._replace(worker=(number, count)) for number in range(count)]
        return [whole] if _opening(settings, told[0]) == _opening(settings, told[1]) else told


def _is_found(settings: ReadSettings, partition: Partition) -> bool:
    """Says whether a partition begins under its identity as it did on the rank that had it."""
    if partition.early is None:
        return True
    number, mark = partition.early
    probe = dataclasses.replace(settings, size=number + 1, prepare=type)
    try:
        chunk = Cursor(probe, partition._replace(read=0, cuts=())).take()
    except Exception:  # Its files may have moved. Any other error comes again in the new epoch.
        return False
    return chunk.landmarks.get((partition.seed, number)) == mark


def _can_be_packed(settings: ReadSettings, partition: Partition) -> bool:
    """Says whether a partition's first sample would come out of a buffer with its own class."""
    probe = dataclasses.replace(
        settings, size=1, prepare=lambda x: type(unpack(pack(x))) is type(x)
    )
    try:
        return all(Cursor(probe, partition._replace(read=0, cuts=())).take().content or ())
    except UsageError:
        return False


def _opening(settings: ReadSettings, partition: Partition) -> tuple[str, ...]:
    """Returns the fingerprints of a partition's first samples."""
    probe = dataclasses.replace(settings, size=_COMPARED, prepare=sample_fingerprint)
    return tuple(Cursor(probe, partition).take().content or ())
