"""A Loader against a plain DataLoader, with default settings, over data that costs little."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import milepost as mp
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings

_BATCH = 64


class _Rows(Dataset[Any]):
    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index], index % 10


class _Stream(IterableDataset[Any]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (torch.full((128,), number) for number in range(self.count))


def measure(settings: Settings, samples: Samples) -> None:
    """Times whole epochs, for the cost of a sample of each kind of data."""
    count = settings.size.batches * _BATCH
    for kind, pair in _loaders(count).items():
        loaders = dict(zip(("Loader", "DataLoader"), pair, strict=True))
        for name in alternating(list(loaders), settings.size.repeats):
            epoch = milliseconds(partial(deque, loaders[name], 0))
            samples.add(f"a sample of {kind}, µs", name, epoch / count * 1e3)


def _loaders(count: int) -> dict[str, tuple[Iterable[Any], Iterable[Any]]]:
    def both(data: Any, *, shuffle: bool = True) -> tuple[Iterable[Any], Iterable[Any]]:
        return mp.Loader(data, _BATCH, shuffle=shuffle), DataLoader(data, _BATCH, shuffle=shuffle)

    rows = torch.randint(999, (count, 128))
    found = {
        "tensors": both(TensorDataset(rows, rows[:, 0].clone())),
        "a Python dataset": both(_Rows(rows)),
        "a stream": both(_Stream(count), shuffle=False),
    }
    if find_spec("datasets"):
        import datasets

        table = datasets.Dataset.from_dict({"ids": rows.tolist()}).with_format("torch")
        stream = table.to_iterable_dataset(num_shards=8).with_format("torch")
        found["a datasets table"] = both(table)
        found["a shuffled datasets stream"] = (
            mp.Loader(stream, _BATCH, shuffle=True, buffer=1000),
            DataLoader(stream.shuffle(seed=0, buffer_size=1000), _BATCH),
        )
    return found
