"""Writes a model's state dict as one ordinary `.safetensors` file, which needs no Milepost."""

from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from milepost.errors import first_few
from milepost.export.verification import VerificationError
from milepost.tensors import modes, subclasses


def write_weights(model: nn.Module, path: Path, step: int | None) -> None:
    """Saves the model's weights, with `step` in the metadata, and checks that they read back.

    A tied weight is stored under each of its names, so a strict `load_state_dict` takes it. The
    weights are those of training mode, which is the one that a new model is in. Raises
    VerificationError if the state dict holds anything but tensors.
    """
    with modes.switched(model, modes.modes_for_weights(model, ())):
        _write(model.state_dict(), path, step)


def _write(whole: dict[str, Any], path: Path, step: int | None) -> None:
    state = {k: v for key in whole for k, v in subclasses.flattened(key, whole[key]).items()}
    tensors, storages = {}, set()
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage().data_ptr()
            tensors[key] = (value.clone() if storage in storages else value).contiguous()
            storages.add(storage)
    if others := [key for key in state if key not in tensors and state[key] is not None]:
        raise VerificationError(f"it holds only tensors, so it would lose {first_few(others)}")
    # Transformers asks for the format.
    metadata = {"format": "pt"} | ({} if step is None else {"step": str(step)})
    safetensors.torch.save_file(tensors, path, metadata)
    with safetensors.safe_open(path, "pt") as saved:
        for key, tensor in tensors.items():
            if not torch.equal(_bytes(saved.get_tensor(key)), _bytes(tensor)):
                raise VerificationError(f"{key} doesn't read back as it was written")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
