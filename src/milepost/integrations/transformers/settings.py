"""What tells one run from another, so that no script takes up another's checkpoints unasked."""

from __future__ import annotations

import json
import os
from typing import Any

import torch

from milepost.scrubbing import without_secrets

_ARGUMENTS = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim_args"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm", "optim"),
    *("seed", "data_seed", "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"),
    *("train_sampling_strategy", "metric_for_best_model", "greater_is_better"),
)
BATCH_ARGUMENTS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_INCIDENTAL = (
    *("transformers_version", "architectures", "dtype", "use_cache", "problem_type"),
    *("peft_version", "inference_mode", "base_model_name_or_path", "_name_or_path"),
)
"""Those of a configuration that saving, training or an upgrade changes."""


def of_run(trainer: Any, steps_per_epoch: int | None) -> dict[str, Any]:
    """The run's length isn't among them, so that it can be extended."""
    values = {name: getattr(trainer.args, name) for name in _ARGUMENTS}
    values["the total batch size"] = trainer.get_total_train_batch_size(trainer.args)
    values["the number of steps in an epoch"] = steps_per_epoch
    model = trainer.model
    # Only the last part, since a job may copy its model to a new scratch folder at each start.
    name = os.path.normpath(str(getattr(model, "name_or_path", "")))
    values["the model's name"] = os.path.basename(name)
    configs = {"the model": getattr(model, "config", None)}
    configs |= {f"adapter {k}": v for k, v in getattr(model, "peft_config", {}).items()}
    for owner, config in configs.items():
        fields = config.to_dict() if config and hasattr(config, "to_dict") else {}
        values |= {
            f"{owner}'s {key}": value
            for key, value in without_secrets(fields).items()
            if key not in _INCIDENTAL and not isinstance(value, dict)
        }
    for number, group in enumerate(trainer.optimizer.param_groups, 1):
        values[f"parameter group {number}'s first rate"] = group.get("initial_lr")
    plain: dict[str, Any] = without_secrets(json.loads(json.dumps(values, default=_plain)))
    return plain


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return sorted(map(str, value)) if isinstance(value, set) else type(value).__name__
