"""A Loader against a plain DataLoader, over a dataset that costs next to nothing."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

import milepost as mp
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings

_BATCH = 64
_EPOCHS_PER_REPEAT = 3


def measure(settings: Settings, samples: Samples) -> None:
    """Times whole epochs for the cost of a sample, and of seeding one."""
    count = settings.size.batches * _BATCH
    dataset = TensorDataset(torch.randn(count, 32), torch.randint(10, (count,)))
    loaders: dict[str, Iterable[Any]] = {
        "DataLoader": DataLoader(dataset, _BATCH, shuffle=True),
        "Loader": mp.Loader(dataset, _BATCH, shuffle=True, seed_samples=False),
        "Loader, seeding": mp.Loader(dataset, _BATCH, shuffle=True),
    }
    for name in alternating(list(loaders), settings.size.repeats * _EPOCHS_PER_REPEAT):
        samples.add(
            "sample, µs", name, milliseconds(partial(deque, loaders[name], 0)) / count * 1e3
        )
    times = samples["sample, µs"]
    for seeded, plain in zip(times["Loader, seeding"], times["Loader"], strict=True):
        samples.add("seeding a sample, µs", "Loader", seeded - plain)
    samples.add("seeding a sample, µs", "allowance", 15)
