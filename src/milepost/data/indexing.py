"""Gives a `Loader` its batches of a dataset with indices: which samples, and in which order.

Every rank works out the same order for an epoch, from the seed, and takes its own slice of each
batch. A position is thus a count of samples, which holds on any number of ranks.
"""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.data import rng, set_epoch
from milepost.data.batches import fingerprint
from milepost.data.fetching import Fetcher, Request
from milepost.data.streams import StreamPosition
from milepost.data.workers import in_workers
from milepost.device import accelerator
from milepost.errors import require
from milepost.runtime import distributed
from milepost.runtime.allowances import DATA, refuse_inexact

Order = Sequence[Any] | np.ndarray[Any, Any]

_KEPT_EPOCHS = 2
"""Two orders are kept, since workers may be in the next epoch when this one is needed again."""


class BatchPosition(NamedTuple):
    """The position of a Loader once a batch is handed out, with this rank's examples in it."""

    epoch: int
    position: int
    examples: int
    in_stream: StreamPosition | None = None
    """The rest of the position, for a Loader over a stream."""
    order: str = ""
    """A digest of what the user's sampler gave for this epoch, once that is under way."""


@dataclass(frozen=True)
class IndexedBatches:
    """Plans and loads this rank's batches. It keeps no position: `start` is given one."""

    dataset: Any
    fetcher: Fetcher
    batch_size: int | None
    """It is None where the sampler gives whole batches."""
    sampler: Iterable[Any] | None
    shuffle: bool
    drop_last: bool
    workers: int
    recent: dict[int, dict[int, Order]] = field(default_factory=dict)
    """By seed, the last epochs of a sampler that may not give them again. Copies share it."""

    def __post_init__(self) -> None:
        if self.sampler is None:
            self._require_a_batch(len(self.dataset))

    def generator_origins(self) -> dict[str, Any]:
        """Returns where the dataset's and the collate function's own generators began, if any."""
        return self.fetcher.own.state()

    def restore_origins(self, state: dict[str, Any]) -> None:
        """Takes over what `generator_origins` added to a Loader's state."""
        self.fetcher.own.restore(state)

    def count(self) -> int:
        """Returns the number of batches in an epoch. Raises TypeError for an unsized sampler."""
        sized: Any = self.dataset if self.sampler is None else self.sampler
        count, size = len(sized), self.batch_size or 1
        return count // size if self.drop_last else -(-count // size)

    def batches_from(self, seed: int, epoch: int, position: int) -> Sequence[int]:
        """Returns the position at which each of an epoch's batches begins, from `position` on."""
        if self._is_regular:
            return range(position, self._end(len(self.dataset)), self.batch_size or 1)
        order, starts = self._epoch(seed, epoch, position, is_begun=True)
        return starts[: bisect.bisect_left(starts, self._end(len(order)))]

    def skip(self, seed: int, epoch: int, position: int, batches: int) -> tuple[int, int]:
        """Returns the epoch and the position that lie this many batches further on."""
        while batches >= len(starts := self.batches_from(seed, epoch, position)):
            epoch, position, batches = epoch + 1, 0, batches - len(starts)
            if self._is_regular:
                epochs, batches = divmod(batches, self.count())
                epoch += epochs
            if not batches:
                return epoch, 0
        return epoch, starts[batches]

    def start(
        self, seed: int, here: BatchPosition, limit: int | None
    ) -> Iterator[tuple[BatchPosition, Any]]:
        """Yields the batches from `here` on, without end, each with the position after it.

        With a `limit`, each epoch ends after that many samples.
        """
        plan = self._plan(seed, here, limit)
        if not self.workers:
            return ((position, self.fetcher[request]) for position, request in plan)
        positions: deque[BatchPosition] = deque()

        def requests() -> Iterator[Request]:
            for position, request in plan:
                positions.append(position)
                yield request

        seed = rng.derive(seed, here.epoch, here.position, distributed.share()[0])
        pins = accelerator.in_use() == "cuda"
        batches = in_workers(self.fetcher, self.workers, seed, sampler=requests(), pins=pins)
        return ((positions.popleft(), batch) for batch in batches)

    def _plan(
        self, seed: int, here: BatchPosition, limit: int | None
    ) -> Iterator[tuple[BatchPosition, Request]]:
        rank, ranks = distributed.share()
        epoch, start = here.epoch, here.position
        while True:
            epoch_seed = rng.derive(seed, epoch)
            order, starts = self._epoch(seed, epoch, start, is_begun=bool(start))
            digest = fingerprint([order]) if self._has_own_sampler else ""
            if start and here.order and digest != here.order:
                refuse_inexact(
                    f"The sampler gives epoch {epoch} in another order than before, so samples "
                    "would be lost and repeated. Its order must follow from a seed and the epoch.",
                    DATA,
                )
            available = min(len(order), limit or len(order))
            end = min(self._end(len(order)), available)
            for first, after in itertools.pairwise(starts):
                if first >= end:
                    break
                count = min(after, available) - first
                low, high = first + count * rank // ranks, first + count * (rank + 1) // ranks
                # A rank with no sample still needs a batch, or the others would wait for it.
                chosen = order[low : max(high, low + 1)]
                indices = chosen.tolist() if isinstance(chosen, np.ndarray) else list(chosen)
                if after < end:
                    position = BatchPosition(epoch, after, high - low, None, digest)
                else:
                    position = BatchPosition(epoch + 1, 0, high - low)
                yield position, Request(indices, None, epoch, epoch_seed)
            epoch, start = epoch + 1, 0

    def _end(self, samples: int) -> int:
        """Returns the position from which on an epoch of this length begins no batch."""
        return samples - ((self.batch_size or 1) - 1 if self.drop_last else 0)

    @property
    def _is_regular(self) -> bool:
        """Says whether all epochs have the same number of batches, of the same sizes."""
        return self.sampler is None and not self.fetcher.listeners

    @property
    def _has_own_sampler(self) -> bool:
        """Says whether the sampler is the user's. Others give an epoch alike each time."""
        samplers = self.sampler, getattr(self.sampler, "sampler", None)
        homes = {type(sampler).__module__.partition(".")[0] for sampler in samplers}
        return not homes <= {"builtins", "numpy", "torch"}

    def _in_turn(self, seed: int, epoch: int, is_begun: bool) -> Order:
        """Returns an epoch's order, after asking the sampler for any earlier epochs it missed.

        A sampler may continue from its last order, as one that shuffles a list in place does. So
        unless it has `set_epoch`, it is asked for each epoch once, and for all in turn. An epoch
        that `is_begun` keeps the order that it has had in this process.
        """
        if not self._has_own_sampler:
            return self._order(epoch, rng.derive(seed, epoch))
        recent = self.recent.setdefault(seed, {})
        if hasattr(self.sampler, "set_epoch"):
            if not (is_begun and epoch in recent):
                recent[epoch] = self._order(epoch, rng.derive(seed, epoch))
                recent.pop(epoch - _KEPT_EPOCHS, None)
            return recent[epoch]
        for due in range(max(recent, default=-1) + 1, epoch + 1):
            recent[due] = self._order(due, rng.derive(seed, due))
            recent.pop(due - _KEPT_EPOCHS, None)
        return recent.get(epoch) or self._order(epoch, rng.derive(seed, epoch))

    def _epoch(
        self, seed: int, epoch: int, start: int = 0, *, is_begun: bool = False
    ) -> tuple[Order, Sequence[int]]:
        """Returns an epoch's indices, and the bounds of its batches from `start` on."""
        order = self._in_turn(seed, epoch, is_begun)
        if size := self.batch_size:
            return order, range(start, len(order) + size, size)
        require(
            all(isinstance(batch, Iterable) and not isinstance(batch, str) for batch in order),
            "A batch_sampler must give lists of indices. For single ones, make it the sampler.",
        )
        batches = [indices for batch in order if (indices := list(map(_plain, batch)))]
        self._require_a_batch(len(batches))
        ends = list(itertools.accumulate(map(len, batches)))
        return [*itertools.chain(*batches)], [start, *ends[bisect.bisect(ends, start) :]]

    def _order(self, epoch: int, seed: int) -> Order:
        self.fetcher.tell_epoch(epoch, seed)
        if self.sampler is None:
            if not self.shuffle:
                return range(len(self.dataset))
            # RandomState's stream is frozen, so the order outlasts an upgrade of NumPy.
            return np.random.RandomState(divmod(seed, 1 << 32)).permutation(len(self.dataset))
        samplers = set_epoch.listeners(self.sampler)
        of_dataset = set(map(id, self.fetcher.listeners))
        set_epoch.tell([s for s in samplers if id(s) not in of_dataset], epoch, again=True)
        inner = [] if self.batch_size else [getattr(self.sampler, "sampler", None)]
        for sampler in (self.sampler, *inner):
            if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
                own.manual_seed(seed)
        with rng.isolated(seed):
            # A batch is copied at once, since some samplers fill the same list again.
            order = list(map(_plain if self.batch_size else _copied, self.sampler))
        self._require_a_batch(len(order))
        return order

    def _require_a_batch(self, samples: int) -> None:
        require(samples, "A Loader's data is empty.")
        require(
            samples >= (self.batch_size or 1) or not self.drop_last,
            f"With drop_last, {samples} samples don't fill one batch of {self.batch_size}.",
        )


def _plain(index: Any) -> Any:
    return int(index) if isinstance(index, np.integer | torch.Tensor) else index


def _copied(batch: Any) -> Any:
    return batch.copy() if isinstance(batch, list) else batch
