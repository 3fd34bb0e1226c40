"""A Loader against a plain DataLoader, with default settings, over data that costs little."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import milepost as mp
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings

_BATCH, _WINDOW = 64, 1024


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


class _Images(Dataset[Any]):
    """JPEGs in memory, which are decoded, and cropped at random."""

    def __init__(self, count: int) -> None:
        noise = torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy()
        Image.fromarray(noise).resize((96, 96)).save(file := io.BytesIO(), "JPEG")
        self.files = [file.getvalue()] * count

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        left, top = torch.randint(32, (2,)).tolist()
        image = Image.open(io.BytesIO(self.files[index])).crop((left, top, left + 64, top + 64))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, index % 10


class _Tokens(Dataset[Any]):
    """Windows of a file of tokens."""

    def __init__(self, file: Path, count: int) -> None:
        np.random.randint(50_000, size=count * _WINDOW + 1, dtype=np.uint16).tofile(file)
        self.tokens = np.memmap(file, np.uint16, "r")

    def __len__(self) -> int:
        return len(self.tokens) // _WINDOW

    def __getitem__(self, index: int) -> Any:
        window = self.tokens[index * _WINDOW : (index + 1) * _WINDOW + 1].astype(np.int64)
        return {"inputs": torch.from_numpy(window[:-1]), "labels": torch.from_numpy(window[1:])}


def measure(settings: Settings, samples: Samples) -> None:
    """Times whole epochs, for the cost of a sample of each kind of data."""
    count, file = settings.size.batches * _BATCH, settings.folder / "tokens.bin"
    for kind, (length, *pair) in _loaders(count, file).items():
        loaders = dict(zip(("Loader", "DataLoader"), pair, strict=True))
        for name in alternating(list(loaders), settings.size.repeats):
            epoch = milliseconds(partial(deque, loaders[name], 0))
            samples.add(f"a sample of {kind}, µs", name, epoch / length * 1e3)
    file.unlink()


def _loaders(count: int, file: Path) -> dict[str, tuple[int, Iterable[Any], Iterable[Any]]]:
    """For each kind of data: its samples, our loader and torch's."""

    def both(data: Any, size: int = _BATCH, workers: int = 0) -> tuple[int, Any, Any]:
        shuffle = not isinstance(data, IterableDataset)
        ours = mp.Loader(data, size, shuffle=shuffle, workers=workers)
        theirs = DataLoader(data, size, shuffle=shuffle, num_workers=workers)
        return len(data) if shuffle else count, ours, theirs

    rows, few = torch.randint(999, (count, 128)), count // 4
    found = {
        "tensors": both(TensorDataset(rows, rows[:, 0].clone())),
        "a Python dataset": both(_Rows(rows)),
        "a Python dataset, by 640": both(_Rows(rows), 10 * _BATCH),
        "a Python dataset, by 8": both(_Rows(rows), 8),
        "a token file": both(_Tokens(file, count)),
        "images": both(_Images(few)),
        "images, with two workers": both(_Images(few), workers=2),
        "a stream": both(_Stream(count)),
        "a stream, by 640": both(_Stream(count), 10 * _BATCH),
    }
    if find_spec("datasets"):
        import datasets

        table = datasets.Dataset.from_dict({"ids": rows.tolist()}).with_format("torch")
        stream = table.take(few).to_iterable_dataset(num_shards=8).with_format("torch")
        found["a datasets table"] = both(table)
        found["a shuffled datasets stream"] = (
            few,
            mp.Loader(stream, _BATCH, shuffle=True, buffer=1000),
            DataLoader(stream.shuffle(seed=0, buffer_size=1000), _BATCH),
        )
    return found
