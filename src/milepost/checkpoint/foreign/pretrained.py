"""Transformers and peft store weights under other names than their models have.

Transformers splits fused experts and keeps old prefixes, and peft leaves out an adapter's name.
Only the library knows how to undo that, so it is asked.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from milepost.storage import Location
from milepost.tensors.weights import tie_of


def in_models_terms(values: dict[str, Any], file: Location, model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    if values.keys() <= state.keys():
        return values
    if file.name.startswith("adapter_model") and hasattr(model, "peft_config"):
        return _adapter(values, model, state)
    folder = file.parent.path
    is_transformer = hasattr(type(model), "base_model_prefix")
    if is_transformer and isinstance(folder, Path) and (folder / "config.json").exists():
        return _transformer(values, folder, model)
    return values


def _adapter(values: dict[str, Any], model: Any, state: dict[str, Any]) -> dict[str, Any]:
    key_of = {tie_of(value): key for key, value in state.items()}
    stored = sys.modules["peft"].get_peft_model_state_dict(
        model, state, next(iter(model.peft_config)), save_embedding_layers=False
    )
    renamed = {name: key_of.get(tie_of(value), name) for name, value in stored.items()}
    return {renamed.get(name, name): value for name, value in values.items()}


def _transformer(values: dict[str, Any], folder: Path, model: Any) -> dict[str, Any]:
    """The weights that a second model of the same configuration takes from the folder."""
    with torch.random.fork_rng(devices=[]):
        twin, report = type(model).from_pretrained(
            folder,
            config=copy.deepcopy(model.config),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    unfit = {entry[0] for entry in report["mismatched_keys"]}
    state = twin.state_dict()
    made_up = {tie_of(state[key]) for key in unfit.union(report["missing_keys"]) if key in state}
    taken = {key: value for key, value in state.items() if tie_of(value) not in made_up}
    left = unfit.union(report["unexpected_keys"])
    return taken | {key: value for key, value in values.items() if key in left}
