"""Checks that a peft adapter's weights mean the same in the live model as where they were saved.

peft's own loader builds the adapter from the saved `adapter_config.json`. Milepost loads into one
that is built already, so the settings must agree. peft has dozens of methods and keeps adding
settings, so each one counts unless it is known not to.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from milepost.errors import MismatchError

_HARMLESS = {
    # Where the adapter came from, and how it is run.
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "runtime_config", "megatron_core"),
    # Which weights there are. Their keys show that, and peft sets `fan_in_fan_out` by the layer.
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # How the weights that are loaded were first made.
    *("init_weights", "init_ia3_weights", "eva_config", "prompt_tuning_init"),
    *("prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"),
    # AdaLoRA's schedule.
    *("target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step"),
}
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other values of `init_lora_weights`, such as PiSSA, rewrite the base's weights too."""


def significant_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an adapter's settings that may change what its weights compute."""
    settings = {k: v for k, v in config.items() if k not in _HARMLESS and "dropout" not in k}
    if settings.get("init_lora_weights") in _LEAVE_THE_BASE:
        settings["init_lora_weights"] = True
    return settings


def receiving_adapter(model: Any, origin: Mapping[str, Any], source: object) -> str:
    """Names the model's adapter that takes the weights of `source`, which `origin` describes.

    Raises MismatchError if they wouldn't compute there what they do under peft's own loader.
    """
    active = model.active_adapters  # It is a method in Transformers, and a property in peft.
    name: str = next(iter((active() if callable(active) else active) or model.peft_config))
    if obstacle := _obstacle(model, name, origin):
        raise MismatchError(f"{source} doesn't fit this model: {obstacle}.")
    return name


def require_fitting_adapter(model: nn.Module, origin: Mapping[str, Any], source: object) -> None:
    """Raises MismatchError if `source` is an adapter that fits none of the model's.

    It is for weights that the user renames, which may be meant for any of those.
    """
    holders: list[Any] = [module for module in model.modules() if hasattr(module, "peft_config")]
    obstacles = [_obstacle(held, name, origin) for held in holders for name in held.peft_config]
    if origin.get("names") == "peft" and obstacles and all(obstacles):
        raise MismatchError(f"{source} doesn't fit this model: {obstacles[0]}.")


def _obstacle(model: Any, name: str, origin: Mapping[str, Any]) -> str | None:
    config = model.peft_config[name]
    here = _as_saved(config.to_dict())
    saved = origin.get("adapter", {})  # Earlier conversions recorded only a few settings.
    if "adapter_config" in origin:
        # A setting that is newer than the file has its default, as when peft loads it.
        fields = dataclasses.fields(config)
        defaults = {f.name: None if f.default is dataclasses.MISSING else f.default for f in fields}
        saved = defaults | origin["adapter_config"]
    for setting, there in _as_saved(saved).items():
        if setting in here and (there or None) != (here[setting] or None):
            return (
                f"the adapter's {setting} is {there!s:.200} there and {here[setting]} here. Build "
                "the adapter with the settings in its adapter_config.json"
            )
    if any(name in getattr(module, "merged_adapters", ()) for module in model.modules()):
        return "its adapter is merged into the base. Call unmerge_adapter() first"
    encoder = getattr(model, "prompt_encoder", {})
    if name in encoder and len(list(encoder[name].parameters())) > 1:
        return (
            "peft saves a prompt encoder's output, and not its weights. For P-tuning or prefix "
            "tuning, build the adapter with inference_mode=True"
        )
    return None


def _as_saved(config: Mapping[str, Any]) -> dict[str, Any]:
    """The significant settings as JSON gives them back: lists for tuples, and text for enums."""
    settings = significant_settings(config)
    for key, value in settings.items():
        if key.endswith("modules") and isinstance(value, set | list):
            settings[key] = sorted(map(str, value))  # peft saves a set in any order.
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return plain
