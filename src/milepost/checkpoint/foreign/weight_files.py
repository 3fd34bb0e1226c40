"""Reads weights that Milepost didn't write: single files, and `save_pretrained` folders."""

import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from milepost.checkpoint.foreign import pretrained
from milepost.errors import UsageError, require
from milepost.storage import Location
from milepost.tensors import private, wrappers
from milepost.tensors.weights import Weights

_INDEX = ".index.json"
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", _INDEX)
_IN_FOLDERS = [
    f"{stem}{index}"
    for stem in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
        *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
    )
    for index in ("", _INDEX)
]


def is_weight_file(location: Location) -> bool:
    return location.name.endswith(_SUFFIXES) and not location.names()


def weight_file_in(folder: Location) -> Location | None:
    """The weights that `save_pretrained` has left in a folder, or the index of their shards."""
    present = folder.names()
    return next((folder / name for name in _IN_FOLDERS if name in present), None)


def read_weights(file: Location, model: nn.Module | None = None) -> Weights:
    """With a `model`, the names that its library uses on disk become those that it has."""
    require(file.exists(), f"{file} doesn't exist.")
    weights = _read_shards(file) if file.name.endswith(_INDEX) else _read_file(file)
    if model is not None and file.name in _IN_FOLDERS:
        weights.values = pretrained.in_models_terms(weights.values, file, wrappers.unwrap(model))
    return weights


def _read_shards(index: Location) -> Weights:
    try:
        shard_of = dict(json.loads(index.read())["weight_map"])
        shards = sorted(set(shard_of.values()))
        is_usable = all(Path(shard).name == shard for shard in shards)
    except (ValueError, TypeError, LookupError):
        is_usable = False
    require(is_usable, f"{index} isn't an index whose weight_map names files in its own folder.")
    values: dict[str, Any] = {}
    for shard in shards:
        require((index.parent / shard).exists(), f"{index} names {shard}, which isn't there.")
        values |= _read_file(index.parent / shard).values
    for key, shard in shard_of.items():
        require(key in values, f"{index} says that {key} is in {shard}, but it isn't.")
    return Weights({key: values[key] for key in shard_of})


def _read_file(location: Location) -> Weights:
    path = location.path
    try:
        if not location.name.endswith(".safetensors"):
            source = path if isinstance(path, Path) else io.BytesIO(location.read())
            return _state_dict_in(torch.load(source, map_location="cpu", weights_only=True))
        if isinstance(path, Path):
            return Weights(safetensors.torch.load_file(path))
        return Weights(safetensors.torch.load(location.read()))
    except pickle.UnpicklingError:
        raise UsageError(
            f"{location} isn't a weights-only file, and Milepost runs no pickles. Save the model's "
            "state_dict() alone, or as .safetensors."
        ) from None
    except (safetensors.SafetensorError, RuntimeError, EOFError, LookupError) as error:
        raise UsageError(f"{location} can't be read as weights: {error!s:.200}") from None


def _state_dict_in(content: Any) -> Weights:
    if not isinstance(content, Mapping):
        return Weights({})
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(wrapper), Mapping):
            return _state_dict_in(content[wrapper])
    values = {
        str(key): value
        for key, value in content.items()
        if isinstance(value, torch.Tensor) or str(key).endswith("_extra_state")
    }
    return Weights(values, private.metadata_in(content))
