"""Divides a stream between ranks and workers, as far as it hasn't been divided already."""

from __future__ import annotations

import dataclasses

from milepost.data import rng
from milepost.data.batches import sample_fingerprint
from milepost.data.streams.kinds import Stream
from milepost.data.streams.reading import LAST, Cursor, Landmarks, Reading
from milepost.data.streams.sharding import Lane, Place, Share, among_workers, count_groups
from milepost.errors import require
from milepost.log import Logger
from milepost.runtime import distributed

logger = Logger(__name__)

_COMPARED = 100
"""How many of its first samples tell one stream from another."""
_PAST_HEADERS = 1000
"""Shares may begin alike, but hardly for this many samples."""


class Divider:
    def __init__(self, kind: Stream, workers: int, divided: bool | None) -> None:
        self._kind, self._workers, self._divided = kind, workers, divided
        self._is_repeatable: bool | None = None
        """Whether the stream begins alike each time. None until that has mattered."""
        self._is_first_epoch = True

    def first_place(self, reading: Reading, share: Share, ranks: distributed.Ranks) -> Place:
        """The lanes with which this rank begins an epoch."""
        is_own = self._is_divided(reading, share.total, ranks)
        is_first, self._is_first_epoch = self._is_first_epoch, False
        if is_own and self._known(share.total) is None and is_first and ranks.is_first:
            logger.notice(
                "Each rank's stream has other samples, so the Loader takes it as divided already. "
                "Say so with divided=True."
            )
        part = Share(0, 1, share.size) if is_own else share
        # A stream that the user has divided may have another number of shards on each rank.
        shards = min(ranks.exchange(self._kind.shards)) if is_own else self._kind.shards
        groups = count_groups(shards, part.total, self._workers)
        starts = self._by_worker(reading)
        lanes = [
            start._replace(
                seed=rng.derive(reading.seed, group, number, share.number if is_own else None),
                shard=(group, groups) if groups > 1 else None,
            ).cut(cut)
            for group, cut in part.of(groups)
            for number, start in enumerate(starts)
        ]
        # Workers that take turns at one lane must all read the same samples in it.
        if self._workers >= 2 * len(lanes) and self._repeats(reading):
            lanes = among_workers(lanes, self._workers, share.size)
        return Place((share.number, share.total), tuple(lanes), is_ranks_own=is_own)

    def taken_over(self, place: Place, reading: Reading, ranks: distributed.Ranks) -> Place | None:
        """A stream that was whole on one rank may divide itself on several. Then it is None."""
        if self._is_divided(reading, place.share[1], ranks):
            if ranks.is_first:
                logger.inexact(
                    "Each rank now has a stream of its own, so the epoch begins again, and repeats "
                    "the samples that it gave."
                )
            return None
        if ranks.is_first:
            logger.info("On these ranks, the stream's remaining samples come in another order.")
        return place._replace(is_taken_over=False)

    def compare(self, seen: Landmarks, place: Place, ranks: distributed.Ranks) -> None:
        """Ranks must find the same samples in one lane, but not in streams of their own."""
        if place.is_ranks_own:
            is_telling = any(number == LAST or number >= _PAST_HEADERS for _, number in seen)
            shares = ranks.exchange_by_share(tuple(seen.values()) if is_telling else None)
            told = list(filter(None, shares))
            require(
                len(told) == len(set(told)),
                "The stream counts as divided already, but several ranks get the same samples from "
                "it. Give each rank its own share, or give each the whole stream and leave divided "
                "out.",
            )
        elif self._known(place.share[1]) is None:
            found = {pair for theirs in ranks.exchange(list(seen.items())) for pair in theirs}
            require(
                len(found) == len(dict(found)),
                "The stream began alike on all ranks, so the Loader divides it, but it differs "
                "further on, where samples would be lost. If you have divided it yourself, give "
                "the Loader divided=True. If not, make it alike on all ranks, with a seed.",
            )

    def _known(self, shares: int) -> bool | None:
        """Whether the user has divided the stream. None where only its samples can tell."""
        shown = self._kind.is_divided_into(shares)
        if shown is None:
            return self._divided
        fact = "split by node" if shown else "one that the Loader always divides"
        require(self._divided in (None, shown), f"The stream is {fact}. Leave divided out.")
        return shown

    def _is_divided(self, reading: Reading, shares: int, ranks: distributed.Ranks) -> bool:
        if (known := self._known(shares)) is not None:
            return known and shares > 1
        if ranks.size == 1:
            return False
        openings = set(ranks.exchange(_opening(reading, self._whole(reading))))
        if len(openings) == 1:
            return False
        are_reordered = len(set(map(frozenset, openings))) == 1
        require(
            all(ranks.exchange(self._repeats(reading))) and not are_reordered,
            "The stream's order differs between the ranks, so the Loader can't tell whether each "
            "has its own share. If it has, give the Loader divided=True. If not, every rank would "
            "get all the samples: make the stream alike on all ranks, with a seed.",
        )
        return True

    def _repeats(self, reading: Reading) -> bool:
        if self._is_repeatable is None:
            whole = self._whole(reading)
            self._is_repeatable = _opening(reading, whole) == _opening(reading, whole)
            if not self._is_repeatable:
                logger.inexact(
                    "The stream begins differently each time, so it can't be resumed exactly, and "
                    "only one worker reads each shard. Have it draw from the global generators, or "
                    "give its own a seed."
                )
        return self._is_repeatable

    def _whole(self, reading: Reading) -> Lane:
        is_told = self._workers and self._kind.may_ask_for_its_worker and self._kind.shards == 1
        return Lane(reading.seed, worker=(0, 1) if is_told else None)

    def _by_worker(self, reading: Reading) -> list[Lane]:
        """A lane for each worker if the stream divides itself between them, and otherwise one."""
        whole, count = self._whole(reading), min(self._workers, self._kind.most_workers)
        if not whole.worker or count < 2 or not self._repeats(reading):
            return [whole]
        told = [whole._replace(worker=(number, count)) for number in range(count)]
        return [whole] if _opening(reading, told[0]) == _opening(reading, told[1]) else told


def _opening(reading: Reading, lane: Lane) -> tuple[str, ...]:
    """Fingerprints of a lane's first samples."""
    probe = dataclasses.replace(reading, size=_COMPARED, prepare=sample_fingerprint)
    return tuple(Cursor(probe, lane).take().content or ())
