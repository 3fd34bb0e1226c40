"""Loads bitsandbytes' layers, whose state dicts hold more than their own loaders take back.

A 4-bit weight is saved with its scales, under keys like `weight.absmax`, and is loaded without
them. An 8-bit layer refuses its scales, `SCB`, once it has run. Both cast their bias to the dtype
of their first input. `weights` calls this module to make up for all three.
"""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from milepost.errors import MismatchError
from milepost.tensors import wrappers

Layers = Mapping[str, Any]
"""Quantized layers, by the prefix that their keys have in the state dict."""


def layers(model: nn.Module) -> Layers:
    """Returns the model's quantized layers, without importing bitsandbytes."""
    library = sys.modules.get("bitsandbytes.nn")
    if library is None:
        return {}
    kinds = library.Linear4bit, library.Embedding4bit, library.Linear8bitLt
    named = wrappers.named_modules(model)
    return {f"{name}.".lstrip("."): layer for name, layer in named if isinstance(layer, kinds)}


def is_scale(found: Layers, key: str) -> bool:
    """Whether a state dict's key is that of a scale of one of the layers `found`."""
    prefix, scale, _ = key.rpartition("weight.")
    return prefix in found if scale else key.removesuffix("SCB") in found


def replaces(found: Layers, key: str) -> bool:
    """Whether `load` takes this key's tensor as it is, in the live one's place."""
    is_four_bit_scale = is_scale(found, key) and not key.endswith("SCB")
    return is_four_bit_scale or key.removesuffix("bias") in found


def load(found: Layers, values: Mapping[str, Any]) -> list[str]:
    """Gives the layers their scales and their biases' dtypes. Returns the scales' keys."""
    by_layer: dict[str, dict[str, Any]] = {prefix: {} for prefix in found}
    for key in values if found else ():
        prefix, scale, _ = key.rpartition("weight.")
        if scale and prefix in found:
            by_layer[prefix][key] = values[key].clone()
    taken = []
    for prefix, layer in found.items():
        if (bias := values.get(f"{prefix}bias")) is not None:
            layer.bias.data = layer.bias.data.to(bias.dtype)
        if (scales := values.get(f"{prefix}SCB")) is not None:
            (layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB).copy_(scales)
            taken.append(f"{prefix}SCB")
        if by_layer[prefix]:
            taken += by_layer[prefix]
            _load_four_bit_scales(layer, by_layer[prefix], prefix)
    return taken


def _load_four_bit_scales(layer: Any, saved: dict[str, Any], prefix: str) -> None:
    live = layer.weight.quant_state
    state = type(live).from_dict(saved, layer.weight.device)
    if state.shape != live.shape:  # Packed, a weight and its transpose look alike.
        raise MismatchError(
            f"{prefix}weight is {list(state.shape)} there and {list(live.shape)} here."
        )
    vars(live).update(vars(state))  # The layer and its weight both hold this object.
