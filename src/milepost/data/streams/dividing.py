"""Divides a stream between ranks and workers, as far as it hasn't been divided already."""

from __future__ import annotations

import dataclasses

from milepost import distributed
from milepost.data import seeding
from milepost.data.batches import sample_fingerprint
from milepost.data.streams.kinds import Stream
from milepost.data.streams.lanes import (
    BEGINS_AGAIN,
    Lane,
    Place,
    Share,
    among_workers,
    count_groups,
)
from milepost.data.streams.reading import LAST, Cursor, Landmarks, Reading
from milepost.errors import require
from milepost.log import Logger

logger = Logger(__name__)

_COMPARED = 100
"""How many of its first samples tell one stream from another."""
_PAST_HEADERS = 1000
"""Shares may begin alike, but hardly for this many samples."""
_DIVIDED_ALREADY = (
    "The stream begins differently on each rank, so the Loader takes it as divided already. If it "
    "is, say so with divided=True. If it isn't, every rank gets all its samples: make it alike on "
    "all ranks, with a seed."
)
_DIVIDED_TWICE = (
    "The stream began alike on all ranks, so the Loader divides it, but it differs further on. If "
    "you have divided it yourself, samples are being lost: give the Loader divided=True. If not, "
    "make it alike on all ranks, with a seed."
)
_NOT_DIVIDED = (
    "The stream counts as divided already, but several ranks get the same samples from it. Give "
    "each rank its own share, or give each the whole stream and leave divided out."
)
_UNREPEATABLE = (
    "The stream begins differently each time, so the Loader can't divide it between its workers, "
    "or resume it exactly. Unless it uses get_worker_info, each worker gives all its samples. "
    "Have it draw from the global generators, or give its own a seed."
)


class Warnings:
    """Gives each warning once, on the first rank, though its cause returns with each epoch."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, message: str, ranks: distributed.Ranks) -> None:
        if ranks.is_first and message not in self._given:
            self._given.add(message)
            logger.warning(message)


class Divider:
    def __init__(self, kind: Stream, workers: int, divided: bool | None) -> None:
        self._kind, self._workers, self._divided = kind, workers, divided
        self._warnings = Warnings()

    def first_place(self, reading: Reading, share: Share, ranks: distributed.Ranks) -> Place:
        """The lanes with which this rank begins an epoch."""
        is_own = self._is_divided(reading, share.total, ranks)
        if is_own and self._known(share.total) is None:
            self._warnings.give(_DIVIDED_ALREADY, ranks)
        part = Share(0, 1, share.size) if is_own else share
        # A stream that the user has divided may have another number of shards on each rank.
        shards = min(ranks.exchange(self._kind.shards)) if is_own else self._kind.shards
        groups = count_groups(shards, part.total, self._workers)
        starts = self._by_worker(reading, ranks)
        lanes = [
            start._replace(
                seed=seeding.derive(reading.seed, group, number, share.number if is_own else None),
                shard=(group, groups) if groups > 1 else None,
            ).cut(cut)
            for group, cut in part.of(groups)
            for number, start in enumerate(starts)
        ]
        lanes = among_workers(lanes, self._workers, share.size)
        return Place((share.number, share.total), tuple(lanes), is_ranks_own=is_own)

    def taken_over(self, place: Place, reading: Reading, ranks: distributed.Ranks) -> Place | None:
        """A stream that was whole on one rank may divide itself on several. Then it is None."""
        if self._is_divided(reading, place.share[1], ranks):
            self._warnings.give(f"Each rank now has a stream of its own, so {BEGINS_AGAIN}", ranks)
            return None
        if ranks.is_first:
            logger.info("On these ranks, the stream's remaining samples come in another order.")
        return place._replace(is_taken_over=False)

    def compare(self, seen: Landmarks, place: Place, ranks: distributed.Ranks) -> None:
        """Ranks must find the same samples in one lane, but not in streams of their own."""
        if place.is_ranks_own:
            is_telling = any(number == LAST or number >= _PAST_HEADERS for _, number in seen)
            shares = ranks.exchange_by_share(tuple(seen.values()) if is_telling else None)
            if len(told := list(filter(None, shares))) > len(set(told)):
                self._warnings.give(_NOT_DIVIDED, ranks)
        elif self._known(place.share[1]) is None:
            found = {pair for theirs in ranks.exchange(list(seen.items())) for pair in theirs}
            if len(found) > len(dict(found)):
                self._warnings.give(_DIVIDED_TWICE, ranks)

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
        return len(set(ranks.exchange(_opening(reading, self._whole(reading))))) > 1

    def _whole(self, reading: Reading) -> Lane:
        is_told = self._workers and self._kind.may_ask_for_its_worker and self._kind.shards == 1
        return Lane(reading.seed, worker=(0, 1) if is_told else None)

    def _by_worker(self, reading: Reading, ranks: distributed.Ranks) -> list[Lane]:
        """A lane for each worker if the stream divides itself between them, and otherwise one."""
        whole, count = self._whole(reading), min(self._workers, self._kind.most_workers)
        if not whole.worker or count < 2:
            return [whole]
        told = [whole._replace(worker=(number, count)) for number in range(count)]
        first = _opening(reading, told[0])
        if first == _opening(reading, told[1]):
            return [whole]
        if first != _opening(reading, told[0]):
            self._warnings.give(_UNREPEATABLE, ranks)
        return told


def _opening(reading: Reading, lane: Lane) -> tuple[str, ...]:
    """Fingerprints of a lane's first samples."""
    probe = dataclasses.replace(reading, size=_COMPARED, prepare=sample_fingerprint)
    return tuple(Cursor(probe, lane).take().content or ())
