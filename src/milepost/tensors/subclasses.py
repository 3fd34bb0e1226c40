"""Tensor subclasses that keep their data in other tensors, as torchao's quantized ones do.

Such a *wrapper* is saved as its inner tensors and a `description`, and is restored into a live one,
so a checkpoint never names a class to import.
"""

import dataclasses
import enum
from typing import Any

import torch

from milepost.tensors.dtensors import is_dtensor, local_part


def is_wrapper(value: Any) -> bool:
    """Whether a value is a tensor subclass with inner tensors.

    DTensors don't count, since checkpoints handle their shards, and neither do nested tensors.
    """
    return (
        type(value) is not torch.Tensor
        and isinstance(value, torch.Tensor)
        and hasattr(value, "__tensor_flatten__")
        and not is_dtensor(value)
        and not value.is_nested
    )


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors that a wrapper holds, by attribute. They may be wrappers too."""
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def flattened(key: str, value: Any) -> dict[str, Any]:
    """Returns a wrapper's plain tensors under dotted keys, or any other value under `key`."""
    if not is_wrapper(value):
        return {key: value}
    return {
        inner_key: inner
        for name, tensor in inner_tensors(value).items()
        for inner_key, inner in flattened(f"{key}.{name}", tensor).items()
    }


def local_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the plain tensors that hold this rank's data, through any wrappers and DTensors."""
    inner = [local_part(part) for part in flattened("", tensor).values()]
    return [plain for part in inner for plain in flattened("", part).values()]


def description(wrapper: Any) -> dict[str, Any]:
    """Returns all that two wrappers must share for the inner tensors of one to fit the other."""
    return {
        "class": type(wrapper).__name__,
        "shape": list(wrapper.shape),
        "settings": _as_text(wrapper.__tensor_flatten__()[1]),
    }


def _as_text(value: Any) -> str:
    """Unlike `repr`, this shows no address and no device, which differ between processes."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        value = sorted(f"{key}={_as_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    is_plain = isinstance(value, str | int | float | enum.Enum | torch.dtype | None)
    return str(value) if is_plain else type(value).__name__
