"""Lightning's checkpoint, which is one dict, as the parts of one of ours, and back.

The parts are the live `model` and optimizers, `lightning` for the rest of that dict, and `run` and
`position` for what Milepost adds. Where a hook has edited the weights or the optimizers' states in
the dict, the edited ones are saved in place of the live objects.
"""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_utilities.core.apply_func import apply_to_collection

import milepost as mp
from milepost.checkpoint import EvaluationPoint
from milepost.integrations.lightning import internals
from milepost.integrations.lightning.state import hyperparameters

_HERE = "{directory}"
"""Stands for the directory in saved paths, so that a run can be moved."""


def savers_of(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    """Returns the trainer's ModelCheckpoint callbacks."""
    return [c for c in internals.callbacks_of(trainer) if isinstance(c, ModelCheckpoint)]


def live_parts(trainer: pl.Trainer) -> dict[str, Any]:
    """Returns the module and the optimizers, by their names in a checkpoint."""
    names = _optimizer_names(len(trainer.optimizers))
    return {"model": trainer.lightning_module} | dict(zip(names, trainer.optimizers, strict=True))


def hookless_states(trainer: Any) -> dict[str, Any]:
    """What Lightning collects from `state_dict` methods, without calling `on_save_checkpoint`."""
    holders = {callback.state_key: callback for callback in internals.callbacks_of(trainer)}
    holders |= {f"scheduler {n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)}
    holders |= {"datamodule": trainer.datamodule} if trainer.datamodule else {}
    states = {}
    for name, holder in holders.items():
        with suppress(Exception):  # It may have no state this early, when Lightning never asks.
            states[name] = holder.state_dict()
    return states


def gather(trainer: pl.Trainer, directory: str) -> dict[str, Any]:
    """Has Lightning build its checkpoint, with the user's hooks, and divides it into parts."""
    strategy, state = trainer.strategy, live_parts(trainer)
    is_watched = has_hook(trainer, "on_save_checkpoint")
    weights = trainer.lightning_module.state_dict() if is_watched else {}
    # A ZeRO optimizer has no state_dict until all its shares are on one rank.
    slots: dict[int, Any] = {
        id(o): o.state_dict() if is_watched and not hasattr(o, "consolidate_state_dict") else {}
        for o in trainer.optimizers
    }
    before = {
        "state_dict": list(_leaves(weights)),
        "optimizer_states": list(_leaves([*slots.values()])),
    }
    # The strategy's own methods would copy and gather the tensors, which is the store's work.
    with (
        internals.replaced(strategy, "lightning_module_state_dict", lambda: weights),
        internals.replaced(strategy, "optimizer_state", lambda optimizer: slots[id(optimizer)]),
    ):
        rest = internals.dump(trainer)
    edited = {}
    for key, leaves in before.items():
        value = rest.pop(key, None)
        is_edited = value is not None and not _are_same(leaves, list(_leaves(value)))
        # For sharded models Lightning never lets a hook undo its edits, so it can't need them.
        if is_edited and not is_sharded(trainer):
            edited[key] = value
    if "state_dict" in edited:
        state["model"] = edited["state_dict"]
    if "optimizer_states" in edited:
        states = edited["optimizer_states"]
        state = {"model": state["model"]}
        state |= dict(zip(_optimizer_names(len(states)), states, strict=True))
    hyperparameters.make_storable(rest)
    for saver in savers_of(trainer):
        if saved := rest.get("callbacks", {}).get(saver.state_key):
            rest["callbacks"][saver.state_key] = with_placeholder(saved, directory)
    keys = list(edited.get("state_dict", weights or trainer.lightning_module.state_dict()))
    # The store drops what torch.compile and other wrappers add to the keys.
    is_wrapped = any(part.startswith("_") for key in keys for part in key.split("."))
    rest["milepost"] = {"is_edited": bool(edited), "keys": keys if is_wrapped else None}
    return state | {"lightning": rest}


def is_sharded(trainer: pl.Trainer) -> bool:
    """Returns whether the strategy divides the model between the ranks."""
    return isinstance(trainer.strategy, ModelParallelStrategy)


def with_placeholder(value: Any, directory: str) -> Any:
    """Returns a copy of the value whose paths in `directory` have a placeholder for that."""
    return _rebased(value, directory, _HERE)


def with_directory(value: Any, directory: str) -> Any:
    """Undoes `with_placeholder`, for a run that now lies in `directory`."""
    return _rebased(value, _HERE, directory)


def directory_of(checkpoint: mp.Checkpoint) -> str:
    """Returns the path or URL of the folder that a checkpoint lies in."""
    return str(checkpoint.path).rpartition("/")[0]


def is_ours(checkpoint: mp.Checkpoint) -> bool:
    """Returns whether this plug-in wrote the checkpoint."""
    return {"lightning", "run", "position"} <= set(checkpoint.parts)


def read(checkpoint: mp.Checkpoint, trainer: pl.Trainer | None = None) -> dict[str, Any]:
    """The dict as Lightning built it, without the weights and the optimizers' states."""
    if not is_ours(checkpoint):
        return _read_converted(checkpoint)
    hyperparameters.import_omegaconf()
    receiver = _Receiver(trainer)
    checkpoint.restore({"lightning": receiver})
    rest = receiver.received
    hyperparameters.rebuild_configs(rest)
    for key, saved in rest.get("callbacks", {}).items():
        if isinstance(saved, dict) and "best_model_path" in saved:
            rest["callbacks"][key] = with_directory(saved, directory_of(checkpoint))
    return rest


def read_weights(
    checkpoint: mp.Checkpoint, rest: dict[str, Any], *, for_fit: bool = False
) -> dict[str, Any]:
    """Returns the model's state dict, under the keys that the module gave it.

    Unless it is `for_fit`, a schedule-free run gives the weights that it is scored with.
    """
    weights: dict[str, Any] = checkpoint.load("model")["model"]
    if not for_fit:
        EvaluationPoint(checkpoint.manifest).move("model", weights)
    if keys := rest.get("milepost", {}).get("keys"):
        renamed = OrderedDict(zip(keys, weights.values(), strict=True))
        vars(renamed).update(getattr(weights, "__dict__", {}))
        return renamed
    return weights


def read_for_a_new_module(checkpoint: mp.Checkpoint, map_location: Any) -> dict[str, Any]:
    """Returns the dict that `load_from_checkpoint` builds a module from, weights included."""
    rest = read(checkpoint)
    rest["state_dict"] = weights = read_weights(checkpoint, rest)
    if isinstance(map_location, str | torch.device):
        weights.update(
            apply_to_collection(dict(weights), torch.Tensor, torch.Tensor.to, map_location)
        )
    return rest


class Restoration:
    """Gives Lightning one of our checkpoints, and restores in place what no hook needs to see."""

    def __init__(self, trainer: pl.Trainer, checkpoint: mp.Checkpoint, *, for_fit: bool) -> None:
        self.checkpoint, self._trainer, self._for_fit = checkpoint, trainer, for_fit
        self._is_in_place = False

    def load(self) -> None:
        trainer, checkpoint = self._trainer, self.checkpoint
        if (
            self._for_fit
        ):  # Lightning would continue with a fresh optimizer for one that is missing.
            checkpoint.require_parts(_optimizer_names(len(checkpoint.parts)))
        rest = read(checkpoint, trainer)
        if self._for_fit and "loops" not in rest:
            raise mp.UsageError(
                f"{checkpoint.path} isn't of a Lightning run, so fit can't resume from it. To "
                'start from its weights, call milepost.Checkpoint(path).restore({"model": module}).'
            )
        needs_dicts = (
            rest.get("milepost", {"is_edited": True})["is_edited"]
            or has_hook(trainer, "on_load_checkpoint")
            or not trainer.lightning_module.strict_loading
        )
        self._is_in_place = is_sharded(trainer) or not needs_dicts
        rest["optimizer_states"] = []
        if not self._is_in_place:
            rest["state_dict"] = read_weights(checkpoint, rest, for_fit=self._for_fit)
            rest["optimizer_states"] = self._optimizer_states() if self._for_fit else []
            if trainer.precision == "64-true":  # Lightning converts only after it has loaded.
                trainer.lightning_module.double()
        internals.set_loaded(trainer, str(checkpoint.path), rest)

    def restore_model(self, stock: Any) -> None:
        if is_sharded(self._trainer):  # It has its optimizers by now, and loads nothing itself.
            self._restore_live_parts()
        if is_sharded(self._trainer) or not self._is_in_place:
            stock()

    def restore_training(self, stock: Any) -> None:
        if self._is_in_place and not is_sharded(self._trainer):
            self._restore_live_parts()
        stock()

    def repeat(self) -> None:
        self.load()
        internals.restore_all(self._trainer)

    def _restore_live_parts(self) -> None:
        trainer = self._trainer
        self.checkpoint.restore(
            live_parts(trainer) if self._for_fit else {"model": trainer.lightning_module}
        )

    def _optimizer_states(self) -> list[Any]:
        parts = self.checkpoint.parts
        names = [name for name in _optimizer_names(len(parts)) if name in parts]
        states = list(self.checkpoint.load(*names).values()) if names else []
        return states[0] if states and isinstance(states[0], list) else states


class _Receiver:
    """Takes a part as it was saved. The live states show the store their dataclasses and enums."""

    def __init__(self, trainer: pl.Trainer | None) -> None:
        self._trainer = trainer
        self.received: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return hookless_states(self._trainer) if self._trainer else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.received = state


def _read_converted(checkpoint: mp.Checkpoint) -> dict[str, Any]:
    """`milepost convert` makes a part of each dict in a file. Of others only weights are read."""
    rest: dict[str, Any] = {"pytorch-lightning_version": pl.__version__}
    if "loops" not in checkpoint.parts:
        return rest
    rest |= checkpoint.load(*(p for p in checkpoint.parts if p not in ("model", "optimizer")))
    rest |= rest.pop("values", {})
    if schedulers := rest.pop("scheduler", None):
        rest["lr_schedulers"] = schedulers if isinstance(schedulers, list) else [schedulers]
    if scaler := rest.pop("scaler", None):
        rest["MixedPrecision"] = scaler
    return rest


def _optimizer_names(count: int) -> list[str]:
    return [f"optimizer_{number}" if number else "optimizer" for number in range(count)]


def has_hook(trainer: pl.Trainer, name: str) -> bool:
    """Whether the module or a callback overrides it, other than those that change no state."""
    harmless = ProgressBar | ModelCheckpoint
    callbacks = [c for c in internals.callbacks_of(trainer) if not isinstance(c, harmless)]
    defaults = (getattr(pl.LightningModule, name), getattr(pl.Callback, name))
    hooks = [getattr(holder, name) for holder in (trainer.lightning_module, *callbacks)]
    return any(getattr(hook, "__func__", None) not in defaults for hook in hooks)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _are_same(before: list[Any], after: list[Any]) -> bool:
    return list(map(id, before)) == list(map(id, after))


def _rebased(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_rebased(k, old, new): _rebased(v, old, new) for k, v in value.items()}
    if isinstance(value, list):
        return [_rebased(item, old, new) for item in value]
    if isinstance(value, str | os.PathLike) and f"{value}/".startswith(f"{old}/"):
        return new + str(value).removeprefix(old)
    return value
