"""Takes a whole batch out of data that lies in arrays, without a call for each sample.

That serves tensors, NumPy arrays, a `TensorDataset`, a `datasets` table in torch's format, and a
`Subset` of any of them. Each gives what torch's default collate function makes of its samples, and
none can draw a random number. A subclass may do more, so only these very classes count.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset


def gather(dataset: Any, indices: list[Any]) -> Any:
    """Returns the collated batch of these indices, or None if the dataset is of another kind."""
    kind = type(dataset)
    if kind is Subset:
        return gather(dataset.dataset, [dataset.indices[index] for index in indices])
    if kind is TensorDataset and all(map(_is_plain, dataset.tensors)):
        return _rows(dataset.tensors, indices)
    if _is_plain(dataset):
        rows = _rows([dataset], indices)
        return rows[0] if rows else None
    if kind is np.ndarray and dataset.dtype.kind in "biuf" and dataset.dtype.isnative:
        numbers = _numbers(indices)
        return None if numbers is None else torch.from_numpy(dataset.take(numbers, 0))
    return _of_table(dataset, indices) if is_table(dataset) else None


def is_table(dataset: Any) -> bool:
    """Says whether it is a `datasets.Dataset`. This doesn't import that library."""
    return type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _numbers(indices: list[Any]) -> np.ndarray[Any, Any] | None:
    """A sampler may also give keys of other kinds, or count from the end."""
    if set(map(type, indices)) != {int} or min(indices) < 0:
        return None
    return np.array(indices)


def _rows(tensors: Any, indices: list[Any]) -> list[torch.Tensor] | None:
    if (numbers := _numbers(indices)) is None:
        return None
    index = torch.from_numpy(numbers)
    return [one.index_select(0, index.to(one.device)).contiguous() for one in tensors]


def _of_table(table: Any, indices: list[Any]) -> dict[str, Any] | None:
    """The table stacks each column whose rows have one shape."""
    if table.format["type"] != "torch" or _numbers(indices) is None:
        return None
    batch = table[indices]
    is_collated = all(_is_plain(v) or set(map(type, v)) == {str} for v in batch.values())
    return batch if is_collated else None
