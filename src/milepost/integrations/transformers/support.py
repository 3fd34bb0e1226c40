"""What the plug-in refuses, when the Trainer is built."""

from __future__ import annotations

import os
from typing import Any

import transformers
from transformers.utils import ENV_VARS_TRUE_VALUES

import milepost as mp
from milepost.log import Logger

logger = Logger(__name__)

_BYPASSED = (
    *("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"),
)
"""The host's methods that write or read a checkpoint's files, and are no longer called."""


def refuse_unsupported(trainer: Any) -> None:
    args, optimizer = trainer.args, trainer.args.optim.value
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    backend = trainer.accelerator.distributed_type.value
    unsupported = {
        "DeepSpeed": args.deepspeed or trainer.is_deepspeed_enabled,
        "FSDP1 (use FSDP2)": fsdp is not None and fsdp.fsdp_version == 1,
        "Megatron-LM": backend == "MEGATRON_LM",
        "SageMaker's model parallelism": args.parallel_mode.value == "sagemaker_model_parallel",
        "XLA": args.device.type == "xla",
        # These update inside the backward pass, and keep their state out of the optimizer.
        f"optim={optimizer!r}": "layerwise" in optimizer or "lomo" in optimizer,
        # These upload the folder checkpoint-N as soon as a save is asked for.
        "WANDB_LOG_MODEL=checkpoint": "wandb" in args.report_to
        and os.getenv("WANDB_LOG_MODEL") == "checkpoint",
        "HF_MLFLOW_LOG_ARTIFACTS": "mlflow" in args.report_to
        and os.getenv("HF_MLFLOW_LOG_ARTIFACTS", "").upper() in ENV_VARS_TRUE_VALUES,
        "auto_find_batch_size": args.auto_find_batch_size,
        "save_on_each_node": args.save_on_each_node,
        f"hub_strategy={args.hub_strategy.value!r}": args.push_to_hub
        and "checkpoint" in args.hub_strategy.value,
    }
    if names := [name for name, is_used in unsupported.items() if is_used]:
        raise mp.UsageError(
            f"Milepost's Trainer doesn't support {' or '.join(names)}. Train without it, or import "
            "the Trainer from transformers."
        )
    if args.push_to_hub and args.hub_strategy == "every_save":
        logger.notice(
            "Milepost's Trainer pushes to the Hub at save_model() and push_to_hub(), and not at "
            'each checkpoint. Set hub_strategy="end" to say that this is what you want.'
        )


def refuse_own_checkpointing(kind: type, mixin: type) -> None:
    """What a subclass adds to the stock checkpoints would be lost in silence."""
    order = kind.__mro__
    for place, base in enumerate(order[: order.index(transformers.Trainer)]):
        # TRL's trainers only write a model card there.
        is_behind = place > order.index(mixin) and not base.__module__.startswith("trl.")
        for name in (*_BYPASSED, *["_save_checkpoint"] * is_behind):
            if name in vars(base):
                raise mp.UsageError(
                    f"{base.__name__} overrides {name}, which Milepost's Trainer doesn't call. "
                    "Keep what it saves in the state() of an ExportableState callback instead."
                )
