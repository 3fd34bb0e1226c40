"""Turns indices into a batch, in the training process or in a worker.

`Loader` and the adapter both decide in the training process which indices make a batch and which
seed goes with them. They send that to a `Fetcher` as a `Request`. A batch's randomness is thus the
same in any worker, and whether or not the batches before it were loaded.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import xxhash
from torch.utils.data import Dataset, default_collate, get_worker_info

from milepost.data import rng, set_epoch
from milepost.data.batches import sample_fingerprint
from milepost.data.gathering import gather, is_table
from milepost.data.generators import OwnGenerators
from milepost.tensors.sketches import sketch

_LEAST_BATCH = 3
_SLOW_SAMPLE_SECONDS = 5e-4
"""With smaller batches, or slower samples, seeding each one costs nothing worth saving."""
_MOST_ITEMS = 10_000
"""A container with more holds the data itself, and isn't copied for a look."""


class Request(NamedTuple):
    """Asks a `Fetcher` for one batch."""

    indices: Any
    batch_seed: str | None = None
    """The seed under which the whole batch is loaded. The adapter sets it."""
    epoch: int | None = None
    """The epoch to tell a dataset that has `set_epoch`. `Loader` sets it, and `epoch_seed`."""
    epoch_seed: int = 0
    twice: bool = False
    """Loads the batch twice. The answer is then a sketch of the first result, and the second."""
    is_look: bool = False
    """The batch isn't trained on, so loading it mustn't advance a count in the dataset."""


class Fetcher:
    """Wraps a dataset and its collate function as a dataset whose keys are requests.

    With `seed_samples`, each sample is loaded under a seed made of its index and the epoch's seed.
    That takes longer than many a sample does, so it is left out until the dataset is seen to draw.
    Without `is_batched`, a request's `indices` is one key, as in a DataLoader with no batch size.
    The seeds also go to `own`, the generators that the dataset and the collate function hold.
    Without it, their own seeds are ignored, so that a look at the data is alike in any process.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        *,
        seed_samples: bool = False,
        is_batched: bool = True,
        own: OwnGenerators | None = None,
        restores_counts: bool = True,
    ) -> None:
        self.dataset, self._collate = dataset, collate
        self._seed_samples, self._is_batched = seed_samples, is_batched
        self._restores_counts = restores_counts
        if own is None:
            own = OwnGenerators(dataset, collate)
            own.origin = 0
        self.own = own
        self.own.forget()
        self.listeners = set_epoch.listeners(dataset)
        self._may_gather = is_batched and collate is default_collate
        # A table's transform may treat its batch as a whole, as by padding it.
        tables = (one for one in _datasets_in(dataset) if is_table(one))
        has_transform = any(table.format["type"] == "custom" for table in tables)
        self._has_many = bool(getattr(dataset, "__getitems__", None)) and not has_transform
        has_one = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
        self._has_only_many = self._has_many and has_one is Dataset.__getitem__
        self._needs_seeds: bool | None = None
        """Whether seeding each sample makes a difference. None until a first batch has shown it."""

    def tell_epoch(self, epoch: int, seed: int) -> None:
        """Calls `set_epoch` on this process's copy of the dataset, unless it has that epoch."""
        if set_epoch.is_outdated(self.listeners, epoch):
            with rng.isolated(seed):
                set_epoch.tell(self.listeners, epoch)

    def __getitem__(self, request: Request) -> Any:
        if request.twice:
            once = request._replace(twice=False)
            return sketch(self[once._replace(is_look=True)]), self[once]
        # A count that no resume could restore, as a worker's, is left to show in the batches.
        if request.is_look and self._restores_counts and not get_worker_info():
            with put_back(self.dataset, keeps_caches=True):
                return self[request._replace(is_look=False)]
        if self.listeners and request.epoch is not None:
            self.tell_epoch(request.epoch, request.epoch_seed)
        return self.own.lend(partial(self._seeded, request), request.epoch)

    def _seeded(self, request: Request) -> Any:
        if self._may_gather:
            if (batch := gather(self.dataset, request.indices)) is not None:
                return batch
            self._may_gather = False
        if request.batch_seed is not None:
            if self.own.has_any:
                self.own.seed(rng.derive(request.batch_seed))
            with rng.preserved():
                rng.seed_host_from_text(request.batch_seed)
                return self._load(request.indices)
        if not self._seed_samples:
            if self.own.has_any:
                self.own.seed(rng.derive(request.epoch_seed, request.indices[0]))
            return self._load(request.indices)
        is_quiet = self._needs_seeds is False and not self.own.has_any
        if is_quiet and self._collate is default_collate:  # Any other may draw, and needs the seed.
            samples = rng.unless_it_draws(partial(self._many, request.indices))
            if samples is not None:
                return self._collate(samples)
        with rng.preserved():
            return self._collate(self._samples(request))

    def _samples(self, request: Request) -> list[Any]:
        """Gives what seeding each sample gives, and leaves the generators as that would."""
        if self._needs_seeds or self.own.has_any or len(request.indices) < _LEAST_BATCH:
            return self._one_by_one(request)
        if self._needs_seeds is None:
            return self._try_without_seeds(request)
        self._seed_for(request, request.indices[-1])
        draws = rng.watch_host()
        samples = self._many(request.indices)
        self._needs_seeds = bool(draws())
        return self._one_by_one(request) if self._needs_seeds else samples

    def _try_without_seeds(self, request: Request) -> list[Any]:
        """Loads a first batch both ways, since a dataset may read a seed without drawing."""
        samples, seconds, self._needs_seeds = [], 0.0, True
        for index in request.indices:
            self._seed_for(request, index)
            draws, started = rng.watch_host(), time.perf_counter()
            samples.append(self._one(index))
            seconds += time.perf_counter() - started
            if draws():
                rest = request._replace(indices=request.indices[len(samples) :])
                return samples + self._one_by_one(rest)
        if self._has_many or seconds < _SLOW_SAMPLE_SECONDS * len(samples):
            with rng.preserved(), put_back(self.dataset, keeps_caches=True), suppress(Exception):
                again = self._many(request.indices)
                self._needs_seeds = sample_fingerprint(again) != sample_fingerprint(samples)
        return samples

    def _one_by_one(self, request: Request) -> list[Any]:
        samples = []
        for index in request.indices:
            self._seed_for(request, index)
            samples.append(self._one(index))
        return samples

    def _seed_for(self, request: Request, index: Any) -> None:
        seed = xxhash.xxh3_64_intdigest(repr(index).encode(), request.epoch_seed)
        rng.seed_host(seed)
        self.own.seed(seed)

    def _one(self, index: Any) -> Any:
        return self.dataset.__getitems__([index])[0] if self._has_only_many else self.dataset[index]

    def _many(self, indices: Any) -> Any:
        dataset = self.dataset
        return dataset.__getitems__(indices) if self._has_many else [dataset[i] for i in indices]

    def _load(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._is_batched:
            return self._collate(dataset[indices])
        many = getattr(dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [dataset[index] for index in indices])


@contextmanager
def put_back(dataset: Any, *, keeps_caches: bool) -> Iterator[None]:
    """Undoes what the block does to the attributes of a dataset, and of those within it.

    With `keeps_caches`, it leaves one that has got a new object, which may be slow to make again.
    """
    before = [(vars(one), dict(vars(one))) for one in _datasets_in(dataset)]
    held = (value for _, values in before for value in values.values())
    small = (one for one in held if type(one) in (list, dict, set) and len(one) <= _MOST_ITEMS)
    contents = [(one, copy.copy(one)) for one in small]
    try:
        yield
    finally:
        new = (v for now, then in before for k, v in now.items() if v is not then.get(k))
        if not keeps_caches or all(isinstance(value, int | float) for value in new):
            grown = [(now, then) for now, then in contents if len(now) != len(then)]
            for now, then in [*before, *grown]:
                now.clear()
                (now.extend if isinstance(now, list) else now.update)(then)


def numbers_of(dataset: Any) -> list[int | float]:
    """Returns the numbers among the attributes of a dataset, and of those within it."""
    values = (value for one in _datasets_in(dataset) for value in vars(one).values())
    return [value for value in values if isinstance(value, int | float)]


def _datasets_in(dataset: Any) -> Iterator[Any]:
    if isinstance(held := getattr(dataset, "__dict__", None), dict):
        yield dataset
        several = held["datasets"] if isinstance(held.get("datasets"), list | tuple) else ()
        for inner in (held.get("dataset"), *several):
            yield from _datasets_in(inner)


def unchanged(batch: Any) -> Any:
    """Returns its argument. Unlike a lambda, it can be sent to a spawned worker."""
    return batch
