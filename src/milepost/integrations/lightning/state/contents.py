"""Lightning's checkpoint, which is one dict, as the parts of one of ours, and back.

The parts are the live `model` and optimizers, `lightning` for the rest of that dict, and `run` and
`position` for what Milepost adds. Where a hook has edited the weights or the optimizers' states in
the dict, the edited ones are saved in place of the live objects. The tensors lie in the host's own
file wherever that has them, and what only a pickle can hold is left to that file.
"""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

import milepost as mp
from milepost.checkpoint import EvaluationPoint, above_shelf, can_be_stored, place_of
from milepost.integrations.common import replaced
from milepost.integrations.lightning import internals
from milepost.integrations.lightning.state import hyperparameters

if TYPE_CHECKING:
    import lightning.pytorch as pl

_HERE = "{directory}"
"""Stands for the directory in saved paths, so that a run can be moved."""
_BASES = ("Callback", "LightningModule", "ModelHooks", "DataHooks", "CheckpointHooks")
_HARMLESS = ("ProgressBar", "ModelCheckpoint", "ModelSummary", "LearningRateMonitor")
_LARGE = ("state_dict", "optimizer_states")


def savers_of(trainer: pl.Trainer) -> list[Any]:
    """Returns the trainer's ModelCheckpoint callbacks."""
    return [c for c in internals.callbacks_of(trainer) if internals.is_a(c, "ModelCheckpoint")]


def is_left_to_the_host(trainer: pl.Trainer) -> bool:
    """Whether only the strategy can save and load this model, as with DeepSpeed or FSDP1."""
    owner = type(trainer.strategy).save_checkpoint.__qualname__.partition(".")[0]
    is_known = internals.is_lightnings(type(trainer.strategy).save_checkpoint)
    return not (is_known and owner in ("Strategy", "ModelParallelStrategy"))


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


class Dump:
    """A checkpoint that Lightning has just built, and the tensors that a hook has edited in it."""

    def __init__(self, trainer: pl.Trainer, checkpoint: dict[str, Any]) -> None:
        self.rest = {key: value for key, value in checkpoint.items() if key not in _LARGE}
        self.edited: dict[str, Any] = {}
        # For sharded models Lightning never lets a hook undo its edits, so it can't need them.
        if has_hook(trainer, "on_save_checkpoint") and not is_sharded(trainer):
            live: dict[str, Any] = {"state_dict": trainer.lightning_module.state_dict()}
            # A ZeRO optimizer has no state_dict until all its shares are on one rank.
            if not any(hasattr(one, "consolidate_state_dict") for one in trainer.optimizers):
                live["optimizer_states"] = [one.state_dict() for one in trainer.optimizers]
            given = {key: checkpoint[key] for key in live if checkpoint.get(key) is not None}
            self.edited = {k: v for k, v in given.items() if [*_marks(v)] != [*_marks(live[k])]}


@contextmanager
def without_a_gather(trainer: pl.Trainer, *, is_empty: bool = False) -> Iterator[None]:
    """Within the block, Lightning dumps the live tensors, or none. Its strategy would copy them."""

    def state_of(holder: Any) -> Any:
        return {} if is_empty or hasattr(holder, "consolidate_state_dict") else holder.state_dict()

    module, strategy = trainer.lightning_module, trainer.strategy
    with (
        replaced(strategy, "lightning_module_state_dict", lambda: state_of(module)),
        replaced(strategy, "optimizer_state", state_of),
    ):
        yield


def gather(
    trainer: pl.Trainer, directory: str, dumped: Dump | None, file: str | None
) -> dict[str, Any]:
    """Has Lightning build its checkpoint at a step's end, and divides it into parts.

    `dumped` is the one in the host's `file`, if no user's code has run since. The hooks then
    aren't called again, and only what Lightning itself has changed is taken anew.
    """
    if dumped or not has_hook(trainer, "on_save_checkpoint"):
        with without_a_gather(trainer, is_empty=True), internals.without_saving_hooks(trainer):
            now = Dump(
                trainer, {k: v for k, v in internals.dump(trainer).items() if k not in _LARGE}
            )
    else:
        with without_a_gather(trainer):
            now = Dump(trainer, internals.dump(trainer))
    rest, edited = dict((dumped or now).rest), (dumped or now).edited
    rest |= {key: now.rest[key] for key in ("loops", "lr_schedulers") if key in now.rest}
    if "callbacks" in rest:
        rest["callbacks"] = rest["callbacks"] | now.rest.get("callbacks", {})
    state = {} if is_left_to_the_host(trainer) else live_parts(trainer)
    if state and "state_dict" in edited:
        state["model"] = edited["state_dict"]
    if state and "optimizer_states" in edited:
        states = edited["optimizer_states"]
        state = {"model": state["model"]}
        state |= dict(zip(_optimizer_names(len(states)), states, strict=True))
    hyperparameters.make_storable(rest)
    for saver in savers_of(trainer):
        if saved := rest.get("callbacks", {}).get(saver.state_key):
            rest["callbacks"][saver.state_key] = with_placeholder(saved, directory)
    in_the_file = [] if state else list(_LARGE)
    if file and not can_be_stored(rest):
        in_the_file += [key for key in rest if not can_be_stored(rest[key])]
        rest = {key: value for key, value in rest.items() if key not in in_the_file}
    keys = list(
        edited.get("state_dict") or (trainer.lightning_module.state_dict() if state else ())
    )
    # The store drops what torch.compile and other wrappers add to the keys.
    is_wrapped = any(part.startswith("_") for key in keys for part in key.split("."))
    rest["milepost"] = {"is_edited": bool(edited), "keys": keys if is_wrapped else None}
    rest["milepost"] |= {"file": file, "in_the_file": in_the_file} if in_the_file else {}
    return state | {"lightning": rest}


def is_sharded(trainer: pl.Trainer) -> bool:
    """Returns whether the strategy divides the model between the ranks, with DTensors."""
    return internals.is_a(trainer.strategy, "ModelParallelStrategy")


def with_placeholder(value: Any, directory: str) -> Any:
    """Returns a copy of the value whose paths in `directory` have a placeholder for that."""
    return _rebased(value, directory, _HERE)


def with_directory(value: Any, directory: str) -> Any:
    """Undoes `with_placeholder`, for a run that now lies in `directory`."""
    return _rebased(value, _HERE, directory)


def directory_of(checkpoint: mp.Checkpoint) -> str:
    """Returns the path or URL of the `dirpath` that a checkpoint belongs to."""
    return str(above_shelf(checkpoint.location.parent).path)


def is_ours(checkpoint: mp.Checkpoint) -> bool:
    """Returns whether this plug-in wrote the checkpoint."""
    return {"lightning", "run", "position"} <= set(checkpoint.parts)


def read(
    checkpoint: mp.Checkpoint, version: str, trainer: pl.Trainer | None = None
) -> dict[str, Any]:
    """The dict as Lightning built it, without the weights and the optimizers' states."""
    if not is_ours(checkpoint):
        return _read_converted(checkpoint, version)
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


def read_for_a_new_module(
    checkpoint: mp.Checkpoint, map_location: Any, package: str
) -> dict[str, Any]:
    """Returns the dict that `load_from_checkpoint` builds a module from, weights included."""
    rest = read(checkpoint, sys.modules[package].__version__)
    rest["state_dict"] = weights = read_weights(checkpoint, rest)
    if isinstance(map_location, str | torch.device):
        weights.update(
            apply_to_collection(dict(weights), torch.Tensor, torch.Tensor.to, map_location)
        )
    return rest


class Restoration:
    """Gives Lightning one of our checkpoints, and restores in place what no hook needs to see.

    `path` is what it is known by, and `read_file` has Lightning load a file in its own way.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        checkpoint: mp.Checkpoint,
        path: str,
        read_file: Callable[[str], object],
        *,
        for_fit: bool,
    ) -> None:
        self.checkpoint, self._trainer, self._for_fit = checkpoint, trainer, for_fit
        self._path, self._read_file, self._is_in_place = path, read_file, False

    def load(self) -> None:
        trainer, checkpoint = self._trainer, self.checkpoint
        if self._for_fit:  # Lightning would continue with a fresh optimizer for a missing one.
            checkpoint.require_parts(_optimizer_names(len(checkpoint.parts)))
        rest = read(checkpoint, internals.host(trainer).__version__, trainer)
        notes = rest["milepost"]
        if in_the_file := notes.get("in_the_file", ()):
            self._read_file(str(place_of(checkpoint.manifest, notes["file"]).path))
            hosts = internals.loaded(trainer)[1]
            rest |= {key: hosts[key] for key in in_the_file if key in hosts}
        if self._for_fit and "loops" not in rest:
            raise mp.UsageError(
                f"{checkpoint.path} isn't of a Lightning run, so fit can't resume from it. To "
                'start from its weights, call milepost.Checkpoint(path).restore({"model": module}).'
            )
        is_lenient = (
            has_hook(trainer, "on_load_checkpoint") or not trainer.lightning_module.strict_loading
        )
        is_the_hosts = "state_dict" in in_the_file
        self._is_in_place = (
            is_sharded(trainer) or not (notes["is_edited"] or is_lenient)
        ) and not is_the_hosts
        rest.setdefault("optimizer_states", [])
        if not (self._is_in_place or is_the_hosts):
            rest["state_dict"] = read_weights(checkpoint, rest, for_fit=self._for_fit)
            rest["optimizer_states"] = self._optimizer_states() if self._for_fit else []
            if trainer.precision == "64-true":  # Lightning converts only after it has loaded.
                trainer.lightning_module.double()
        del rest["milepost"]
        internals.set_loaded(trainer, self._path, rest)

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


def _read_converted(checkpoint: mp.Checkpoint, version: str) -> dict[str, Any]:
    """`milepost convert` makes a part of each dict in a file. Of others only weights are read."""
    rest: dict[str, Any] = {"pytorch-lightning_version": version, "milepost": {"is_edited": True}}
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
    return has_own(trainer.lightning_module, name) or has_callback_hook(trainer, name)


def has_callback_hook(trainer: pl.Trainer, name: str) -> bool:
    """As `has_hook`, for the callbacks alone."""
    return any(
        not (
            internals.is_a(callback, *_HARMLESS)
            and internals.is_lightnings(getattr(callback, name))
        )
        for callback in internals.callbacks_of(trainer)
        if has_own(callback, name)
    )


def has_own(holder: object, name: str) -> bool:
    """Whether a module or a callback has another version of a hook than Lightning's empty one."""
    hook = getattr(holder, name, None)
    owner = str(getattr(hook, "__qualname__", "")).partition(".")[0]
    return hook is not None and not (owner in _BASES and internals.is_lightnings(hook))


def _marks(value: Any) -> Iterator[Any]:
    """Yields what is equal for two state dicts of one object, unless one has been edited."""
    if isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for item in value.values() if isinstance(value, dict) else value:
            yield from _marks(item)
    elif type(value) is torch.Tensor and value.layout is torch.strided:
        yield value.data_ptr(), value.shape, value.dtype
    else:
        yield type(value) if isinstance(value, torch.Tensor) else repr(value)


def _rebased(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_rebased(k, old, new): _rebased(v, old, new) for k, v in value.items()}
    if isinstance(value, list):
        return [_rebased(item, old, new) for item in value]
    if isinstance(value, str | os.PathLike) and f"{value}/".startswith(f"{old}/"):
        return new + str(value).removeprefix(old)
    return value
