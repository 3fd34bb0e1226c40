"""Turns indices into a batch, in the training's process or in a worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from milepost.data import rng, set_epoch


class Request(NamedTuple):
    indices: list[Any]
    epoch: int
    epoch_seed: int


class Fetcher:
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], seed_samples: bool
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._seed_samples = seed_samples
        self.listeners = set_epoch.listeners(dataset)

    def tell_epoch(self, epoch: int, seed: int) -> None:
        """A worker tells its own copy of the dataset, when it gets to that epoch."""
        if set_epoch.has_news(self.listeners, epoch):
            with rng.isolated(seed):
                set_epoch.tell(self.listeners, epoch)

    def __getitem__(self, request: Request) -> Any:
        dataset, indices = self._dataset, request.indices
        if self.listeners:
            self.tell_epoch(request.epoch, request.epoch_seed)
        if not self._seed_samples:
            many = getattr(dataset, "__getitems__", None)
            return self._collate(many(indices) if many else [dataset[index] for index in indices])
        before = rng.host_state()
        try:
            samples = []
            for index in indices:
                rng.seed_host(xxhash.xxh3_64_intdigest(repr(index).encode(), request.epoch_seed))
                samples.append(dataset[index])
            return self._collate(samples)
        finally:
            rng.set_host_state(before)


def unchanged(batch: Any) -> Any:
    return batch
