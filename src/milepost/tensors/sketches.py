"""A *sketch* is a number that tells one run's data or weights from another's.

Unlike a hash, it barely changes with another CPU's rounding, so sketches are compared loosely.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def sketch(data: Any) -> float:
    """Returns the sketch of nested tensors, arrays and numbers. Text counts by its length alone."""
    if isinstance(data, Mapping):
        data = [data[key] for key in sorted(data, key=str)]
    if isinstance(data, list | tuple):
        if not all(type(item) in (int, float) for item in data):
            return sum(sketch(item) * (1 + index % 7) for index, item in enumerate(data))
        data = np.array(data)  # Thousands of tokens, which would be slow one by one.
    if isinstance(data, torch.Tensor) and data.layout == torch.strided and not data.is_nested:
        data = data.detach().cpu()
        data = (data.abs() if data.is_complex() else data).float().numpy()
    if isinstance(data, numbers.Real) or hasattr(data, "__array_interface__"):
        values = np.asarray(data).reshape(-1)
        if values.dtype.kind in "biuf":
            sizes = np.abs(np.nan_to_num(values.astype(float), posinf=0, neginf=0))
            return float((np.log1p(sizes) * (1 + np.arange(values.size) % 7)).sum())
    return len(data) if isinstance(data, str | bytes) else 0


def are_alike(first: float, second: float) -> bool:
    """Whether two sketches differ by no more than rounding would explain."""
    return math.isclose(first, second, rel_tol=1e-6)


def sketch_weights(model: torch.nn.Module) -> float:
    """Returns the sketch of the first few values of each trained parameter, on this rank."""
    trained = [p.detach() for p in model.parameters() if p.requires_grad and _has_values(p)]
    local = [p.to_local() if hasattr(p, "to_local") else p for p in trained]
    return sketch([tensor.reshape(-1)[:16] for tensor in local])


def _has_values(parameter: torch.Tensor) -> bool:
    return not (parameter.is_meta or torch.nn.parameter.is_lazy(parameter))
