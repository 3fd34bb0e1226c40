"""What an exact resume needs and Lightning's checkpoint lacks. Each rank has its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

import milepost as mp
from milepost.integrations.lightning import internals
from milepost.integrations.lightning.state.loaders import TrackedLoaders
from milepost.log import Logger

if TYPE_CHECKING:
    import lightning.pytorch as pl

logger = Logger(__name__)


class Position:
    """Follows one `fit`. It is read between two batches, or between two epochs."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self.loaders = TrackedLoaders()
        self.generators: dict[str, Any] = {}
        """As they were when the epoch started, and when its loaders were made."""
        self._first_flags: dict[str, bool] = {}

    def note_start(self) -> None:
        self._first_flags = self._flags()

    def read(self, *, mid_epoch: bool) -> dict[str, Any]:
        trainer = self._trainer
        loop = trainer.fit_loop.state_dict()
        loop["state_dict"].pop("combined_loader", None)
        tracked = self.loaders.of(internals.training_loaders(trainer))
        return {
            "mid_epoch": mid_epoch,
            "loop": loop,
            "size": (trainer.world_size, trainer.num_training_batches),
            "accumulation": trainer.accumulate_grad_batches,
            "generators": self.generators | {"now": mp.RNG().state_dict()},
            "feeds": [loader.position(mid_epoch=mid_epoch) for loader in tracked],
            "loaders_epochs": internals.loaders_epochs(trainer) if reloads(trainer) else (0, 0),
            "validation_workers": [
                internals.has_persistent_workers(loader)
                for loader in internals.validation_loaders(trainer)
            ],
            "flags": dict(self._flags().items() - self._first_flags.items()),
            "metrics": metric_states(trainer.lightning_module),
            "logged": internals.logged_sums(trainer) if mid_epoch else {},
        } | self.latest_metrics()

    def latest_metrics(self) -> dict[str, Any]:
        return {"callback_metrics": _copied(dict(self._trainer.callback_metrics))}

    def remake_loaders(self, saved: dict[str, Any]) -> None:
        """Brings the loaders to what they were, since making and opening them draws numbers."""
        trainer, (training, validation) = self._trainer, saved["loaders_epochs"]
        if reloads(trainer) and "loaders" in saved["generators"]:
            mp.RNG().load_state_dict(saved["generators"]["loaders"])
            internals.remake_loaders(trainer, training, for_validation=False)
        is_stale = reloads(trainer) or trainer.val_dataloaders is None
        if saved["validation_workers"] and trainer.enable_validation and is_stale:
            internals.remake_loaders(trainer, validation, for_validation=True)

    def restore(self, saved: dict[str, Any]) -> None:
        trainer, mid_epoch = self._trainer, saved["mid_epoch"]
        trainer.fit_loop.load_state_dict(saved["loop"])
        internals.clear_restart_flags(trainer)
        self._restore_data(saved)
        self._restore_flags(saved["flags"])
        device = trainer.strategy.root_device
        restore_metric_states(trainer.lightning_module, saved["metrics"], device)
        trainer.callback_metrics.update(_copied(saved["callback_metrics"], device))
        if mid_epoch:
            trainer.accumulate_grad_batches = saved["accumulation"]
            internals.restore_logged_sums(trainer, _copied(saved["logged"], device))
        self.generators = dict(saved["generators"])
        mp.RNG().load_state_dict(self.generators.pop("now"))

    def _restore_data(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        staying = zip(
            internals.validation_loaders(trainer), saved["validation_workers"], strict=False
        )
        for loader, had_workers in staying:
            if had_workers and not internals.has_persistent_workers(loader):
                iter(loader)
        tracked = self.loaders.of(internals.training_loaders(trainer))
        kinds = [loader.is_stateful for loader in tracked]
        if is_alike := kinds == [position["is_stateful"] for position in saved["feeds"]]:
            for loader, position in zip(tracked, saved["feeds"], strict=True):
                loader.resume(position, mid_epoch=saved["mid_epoch"])
        size = (trainer.world_size, trainer.num_training_batches)
        if saved["mid_epoch"] and not (is_alike and size == saved["size"]):
            logger.inexact(
                "The training loaders or the number of ranks have changed, so the rest of this "
                "epoch may repeat or miss samples."
            )

    def _flags(self) -> dict[str, bool]:
        """Hooks freeze and thaw parts of a model as the epochs go by, which no checkpoint has."""
        module = self._trainer.lightning_module
        modes = {f"{name}.training": part.training for name, part in module.named_modules()}
        return modes | {f"{n}.requires_grad": p.requires_grad for n, p in module.named_parameters()}

    def _restore_flags(self, flags: dict[str, bool]) -> None:
        module = self._trainer.lightning_module
        holders = dict(module.named_modules()) | dict(module.named_parameters())
        for key, value in flags.items():
            name, _, flag = key.rpartition(".")
            if name in holders:
                setattr(holders[name], flag, value)


def metric_states(model: torch.nn.Module) -> dict[str, Any]:
    """Returns a copy of the running state of each of torchmetrics' metrics in a model."""
    metrics = ((name, one) for name, one in model.named_modules() if isinstance(one, Metric))
    return {name: _copied(internals.metric_state(metric)) for name, metric in metrics}


def restore_metric_states(model: torch.nn.Module, saved: dict[str, Any], device: Any) -> None:
    """Puts back what `metric_states` returned."""
    for name, module in model.named_modules():
        if isinstance(module, Metric) and name in saved:
            # Tensors that were saved as one would now be added to twice.
            internals.restore_metric_state(module, _copied(saved[name], device))


def reloads(trainer: Any) -> bool:
    """Returns whether the trainer asks for new loaders as the epochs go by."""
    return bool(trainer.reload_dataloaders_every_n_epochs)


def has_stopped_early(trainer: pl.Trainer) -> bool:
    """Other reasons to stop, such as a time limit or a preemption, needn't outlast the process."""
    stoppers = [c for c in internals.callbacks_of(trainer) if internals.is_a(c, "EarlyStopping")]
    return trainer.should_stop and any(map(_has_stopped, stoppers))


def _has_stopped(stopper: Any) -> bool:
    if reason := getattr(stopper, "stopping_reason", None):  # Lightning 2.6 and later.
        return bool(reason.value)
    return bool(stopper.stopped_epoch or stopper.wait_count >= max(stopper.patience, 1))


def is_paused(trainer: pl.Trainer) -> bool:
    """Returns whether the fit was told to stop for a reason that a new start needn't respect."""
    return trainer.should_stop and not has_stopped_early(trainer)


def gradients_of(module: pl.LightningModule) -> dict[str, torch.Tensor]:
    """Returns the gradients that the module has now, by their parameters' names."""
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


def restore_gradients(
    module: pl.LightningModule, checkpoint: mp.Checkpoint, names: list[str]
) -> None:
    """Gives the named parameters the gradients that were pending at the checkpoint."""
    parameters = dict(module.named_parameters())
    # A sharded gradient is restored into a tensor that is placed like it.
    gradients = {name: torch.zeros_like(parameters[name]) for name in names}
    checkpoint.restore({"gradients": gradients})
    for name, gradient in gradients.items():
        parameters[name].grad = gradient.to(parameters[name].device)


def _copied(data: Any, device: torch.device | None = None) -> Any:
    return apply_to_collection(data, torch.Tensor, lambda t: t.detach().to(device, copy=True))
