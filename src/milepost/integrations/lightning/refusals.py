"""What Milepost can't save or resume under Lightning, said before the first step."""

from __future__ import annotations

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

import milepost as mp
from milepost.integrations.common import Options
from milepost.integrations.lightning import internals
from milepost.integrations.lightning.state import contents

_STOCK = "or use Lightning's own Trainer"
_REFUSED = {
    "deepspeed": ("DeepSpeed", strategies.DeepSpeedStrategy),
    "fsdp": ("FSDP1", strategies.FSDPStrategy),
    "xla": ("XLA", strategies.XLAStrategy | strategies.SingleDeviceXLAStrategy),
}
_SUPPORTED = (
    strategies.SingleDeviceStrategy | strategies.DDPStrategy | strategies.ModelParallelStrategy
)


def check_package(value: object) -> None:
    """Raises UsageError if the object's class comes from the package `pytorch_lightning`."""
    if any(base.__module__.startswith("pytorch_lightning.") for base in type(value).__mro__):
        raise mp.UsageError(
            f"{type(value).__name__} is built on the separate package pytorch_lightning, which "
            "Milepost doesn't support. Write `import lightning.pytorch as pl` in its place."
        )


def check_strategy(strategy: Any) -> None:
    """Takes a name too, since Lightning would first ask for the library that it needs."""
    check_package(strategy)
    is_name = isinstance(strategy, str)
    refused = [
        title
        for word, (title, kind) in _REFUSED.items()
        if (word in strategy.lower() if is_name else isinstance(strategy, kind))
    ]
    if refused or not (is_name or isinstance(strategy, _SUPPORTED)):
        raise mp.UsageError(
            f"Milepost doesn't support {refused[0] if refused else type(strategy).__name__}. Use "
            f"one device, DDP or FSDP2 (ModelParallelStrategy), {_STOCK}."
        )


def check_fit(trainer: pl.Trainer, options: Options) -> None:
    """Raises UsageError for a plug-in, callback or logger with which a fit couldn't be resumed."""
    savers = contents.savers_of(trainer)
    if not savers:
        given = [name for name in ("every", "keep", "mirror") if getattr(options, name)]
        if given and not trainer.fast_dev_run:
            raise mp.UsageError(
                f"{given[0]}= needs a ModelCheckpoint, for its dirpath. Add one, or drop "
                "enable_checkpointing=False. With save_top_k=0 it saves nothing of its own."
            )
        return
    if type(io := trainer.strategy.checkpoint_io) not in (TorchCheckpointIO, AsyncCheckpointIO):
        raise mp.UsageError(
            f"Milepost writes checkpoints itself, and wouldn't call {type(io).__name__}. Drop that "
            f"plug-in, {_STOCK}. dirpath and mirror= may be URLs."
        )
    for saver in savers:
        if methods := internals.own_file_handling(saver):
            raise mp.UsageError(
                f"{type(saver).__name__} overrides {methods[0]}, which expects a file that "
                f"Milepost doesn't write. Move that work to on_save_checkpoint, {_STOCK}."
            )
    layers = trainer.lightning_module.modules()
    has_batch_norm = any("BatchNorm" in type(layer).__name__ for layer in layers)
    for callback in internals.callbacks_of(trainer):
        if isinstance(callback, ModelPruning):
            raise mp.UsageError(
                "ModelPruning leaves its masks out of a checkpoint, so a resume would lose them. "
                f"Prune with torch.nn.utils.prune as the module is built, {_STOCK}."
            )
        if isinstance(callback, StochasticWeightAveraging) and has_batch_norm:
            raise mp.UsageError(
                "StochasticWeightAveraging can't resume in the epoch that it adds for batch norm. "
                f"Use the callback WeightAveraging, {_STOCK}."
            )
    for logger in trainer.loggers:
        if internals.uploads_checkpoints(logger):
            raise mp.UsageError(
                f"{type(logger).__name__}'s log_model uploads only files, and Milepost's "
                "checkpoints are folders. Turn it off, and upload a file from "
                "trainer.save_checkpoint(path), or keep a copy with mirror=."
            )
