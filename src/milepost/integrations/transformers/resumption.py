"""Restores a Trainer from the checkpoint that it resumes from, unless that is another run's."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import TrainerCallback

import milepost as mp
from milepost.checkpoint import HuggingFaceLayout, step_of
from milepost.integrations.common import is_remote
from milepost.integrations.transformers import trainer_state
from milepost.integrations.transformers.trainer_state import LogHistory, Position
from milepost.lifecycle.identity import (
    began_otherwise,
    changes,
    note_run,
    refuse_other_run,
    refuse_unallowed,
)
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.log import Logger
from milepost.scrubbing import comparable, without_secrets
from milepost.storage import Location, locate
from milepost.tensors.sketches import sketch_weights

logger = Logger(__name__)

_ARGUMENTS = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim_args"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm", "optim"),
    *("seed", "data_seed", "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"),
    *("train_sampling_strategy", "metric_for_best_model", "greater_is_better"),
)
_BATCH_ARGUMENTS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_INCIDENTAL = (
    *("transformers_version", "architectures", "dtype", "use_cache", "problem_type"),
    *("peft_version", "inference_mode", "base_model_name_or_path", "_name_or_path"),
)
"""Those of a configuration that saving, training or an upgrade changes."""
_NEW_RUN = "For a new run, use a new output_dir."
_PLAIN_PARTS = ("trainer", "history", "data", "rng")
"""The parts of a checkpoint that are read as values, and not restored into live objects."""


def is_stock_checkpoint(path: str | Path) -> bool:
    """Whether the stock trainer saved this folder. It reads only local ones."""
    return not is_remote(path) and HuggingFaceLayout.has_trainer_state(locate(path))


def is_missing(checkpoint: str) -> bool:
    """Returns whether the folder at this path or URL is gone or empty."""
    return not locate(checkpoint).names()


class StartingPoint:
    """A named checkpoint is where a run *begins*. Once the run has its own, those come first."""

    def __init__(self, directory: Path, request: Any) -> None:
        self._directory = directory
        self.is_asked_for = bool(request)
        self.named: str | None = None
        if request and request is not True:
            self.named = os.fspath(request) if is_remote(request) else os.path.realpath(request)
        self.stock_folder: str | None = None
        own = mp.checkpoints(directory)
        stock = HuggingFaceLayout.resumable_saves(locate(directory))
        if own and (n := max(stock, default=0)) > own[-1].step:
            logger.notice("%s is passed over, since Milepost's checkpoints come first.", stock[n])
        elif not own and self.named:
            self.stock_folder = self.named if is_stock_checkpoint(self.named) else None
        elif not own:
            self.stock_folder = next(map(str, filter(_is_intact, reversed(stock.values()))), None)
        if request is False and (own or stock):
            raise mp.UsageError(
                f"{directory} has checkpoints, and resume_from_checkpoint is False. Use a new "
                "output_dir for a new run, or leave that argument out to resume this one."
            )

    @property
    def own_step(self) -> int | None:
        """The step of the named checkpoint, if that is one of this directory's."""
        named = Path(str(self.named))
        return step_of(named.name) if named.parent == self._directory else None

    def as_recorded(self, path: str | None) -> str | None:
        """By name alone where it is in the directory, which can then be moved."""
        return path and without_secrets(path.removeprefix(f"{self._directory}/"))

    def allows(self, checkpoint: mp.Checkpoint, began_at: str | None) -> bool:
        """Whether the user's request permits a resume from this checkpoint of the run's own."""
        if comparable(self.as_recorded(self.named)) in (None, comparable(began_at)):
            return True
        # The named one is this one, or a later one that has turned out to be damaged.
        return self.own_step is not None and self.own_step >= checkpoint.step


def _is_intact(folder: Location) -> bool:
    try:
        mp.Checkpoint(folder).verify()
    except mp.DamagedError as error:
        logger.trouble("%s It is passed over.", error)
        return False
    except mp.UsageError:  # It is of a kind that only the stock trainer reads.
        pass
    return True


def run_settings(trainer: Any, steps_per_epoch: int | None) -> dict[str, Any]:
    """Returns the settings that identify a run. Its length isn't one, since it may be extended."""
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
    plain: dict[str, Any] = without_secrets(json.loads(json.dumps(values, default=_as_json)))
    return plain


def _as_json(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return sorted(map(str, value)) if isinstance(value, set) else type(value).__name__


def live_parts(trainer: Any) -> dict[str, Any]:
    """Returns the trainer's objects that are restored in place, by their names in a checkpoint."""
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    is_reference_trained = getattr(trainer.args, "sync_ref_model", False)  # TRL's.
    parts = {
        "model": trainer.model,
        "optimizer": optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": getattr(trainer.accelerator, "scaler", None),
        "reference_model": trainer.ref_model if is_reference_trained else None,
    }
    return {name: part for name, part in parts.items() if part is not None}


class _BeganElsewhereError(mp.UsageError):
    """The directory's newest checkpoint doesn't descend from the one that the user has named."""


class Resumption:
    """Restores the trainer when it is made, and then knows where the loop is to resume.

    `settings` identify this run, as each checkpoint records them.
    """

    def __init__(
        self, trainer: Any, cycle: LifeCycle, start: StartingPoint, settings: dict[str, Any]
    ) -> None:
        self._trainer, self._start, self._settings = trainer, start, settings
        self._exactness, self._allowances = cycle.exactness, cycle.exactness.allowances
        self._has_changes = False
        """Whether any setting differs from the checkpoint's, as is allowed."""
        self._directory = Path(cycle.writer.directory)
        self._restored: dict[str, Any] = {}
        self.saved: dict[str, Any] = {}
        """The plain parts of Milepost's checkpoint. Empty for a new run, and for a stock one."""
        self.position: Position | None = None
        """None for a new run."""
        self.is_over = False
        self.began_at = start.as_recorded(start.named or start.stock_folder)
        self.first_step = 0
        """The step from which the loss has been summed."""
        weights = sketch_weights(trainer.model)
        try:
            cycle.resume(self._state_for_own)
        except _BeganElsewhereError:
            if start.own_step is None:
                raise
            cycle.resume(self._state_for_own, start.own_step)
        self.checkpoint = cycle.writer.resumed
        if self.checkpoint is None and start.named and not start.stock_folder:
            self.checkpoint = mp.Checkpoint(start.named)
            self._read(self.checkpoint)
            self.checkpoint.restore(self._live_state(self.checkpoint))
        if self.checkpoint:
            self._restore_progress(self.checkpoint)
        elif start.stock_folder:
            self._adopt_stock_checkpoint(start.stock_folder)
        elif start.is_asked_for:
            raise mp.UsageError(
                f"No valid checkpoint found in {self._directory}. Without resume_from_checkpoint, "
                "train() resumes where it can and else starts afresh."
            )
        self._refuse_second_model(weights)
        if self._has_changes:
            cycle.resources.enter_context(self._allowances.in_force())
        if self.position and trainer.is_world_process_zero():
            logger.notice(
                "%s: %s is at step %d.",
                "The run is over, so no step is taken" if self.is_over else "Resuming",
                *(self.path, trainer.state.global_step),
            )

    @property
    def path(self) -> str:
        return str(self.checkpoint.path if self.checkpoint else self._start.stock_folder)

    @property
    def is_inexact(self) -> bool:
        """Whether the user has asked for steps that differ from the ones that are redone."""
        return self._has_changes or bool(self._trainer.args.ignore_data_skip)

    def revert_event(self, event: str) -> None:
        """After an event that the callbacks have now had twice. They may set things up in it."""
        trainer = self._trainer
        if not (self.checkpoint and self.saved):
            if self.position:
                trainer_state.restore_callback_states(trainer, trainer.state.stateful_callbacks)
            return
        hooks = [getattr(type(callback), event) for callback in trainer.callback_handler.callbacks]
        own = [hook for hook in hooks if hook is not getattr(TrainerCallback, event)]
        has_hook = any(not one.__module__.startswith(("transformers.", "milepost.")) for one in own)
        if has_hook or event == "on_train_begin":
            checkpoint, parts = self.checkpoint, self._restored if has_hook else {}
            if state := self._exactness.state_to_restore(checkpoint, parts, self._allowances):
                checkpoint.restore(state)
            self._exactness.finish_resume(checkpoint, rebuilds=self._has_changes)
        trainer_state.restore_callback_states(trainer, self.saved["trainer"]["callbacks"])
        mp.RNG().load_state_dict(self.saved["rng"])

    def _state_for_own(self, checkpoint: mp.Checkpoint) -> dict[str, Any]:
        start, began_at = self._start, self._read(checkpoint)["origin"]
        if not start.allows(checkpoint, began_at):
            raise _BeganElsewhereError(
                f"{self._directory} has a run at step {checkpoint.step}, which didn't begin at "
                f"{start.named}. To begin there, use a new output_dir. To resume this run, "
                "leave resume_from_checkpoint out."
            )
        self.began_at = start.as_recorded(start.named) or began_at
        return self._live_state(checkpoint)

    def _read(self, checkpoint: mp.Checkpoint) -> Any:
        """Reads the plain parts into `saved`, and returns the trainer's own."""
        if not set(_PLAIN_PARTS) <= set(checkpoint.parts):
            raise mp.UsageError(
                f"{checkpoint.path} wasn't written by this Trainer. Use another output_dir."
            )
        self.saved = checkpoint.load(*_PLAIN_PARTS)
        return self.saved["trainer"]

    def _live_state(self, checkpoint: mp.Checkpoint) -> dict[str, Any]:
        """Checks the parts that were read, and returns the state that is restored in place."""
        differences = changes(self.saved["trainer"]["settings"], self._settings)
        self._refuse_other_run(checkpoint.path, checkpoint.step, differences)
        is_whole = "optimizer" in checkpoint.parts
        if not is_whole and checkpoint.step < self._trainer.state.max_steps:
            checkpoint.require_parts(["optimizer"])
            raise mp.UsageError(
                f"{checkpoint.path} was saved with save_only_model, so its run can't resume. Use a "
                "new output_dir."
            )
        self._restored = live_parts(self._trainer) if is_whole else {"model": self._trainer.model}
        return self._exactness.state_to_restore(checkpoint, self._restored, self._allowances)

    def _restore_progress(self, checkpoint: mp.Checkpoint) -> None:
        trainer, saved = self._trainer, self.saved["trainer"]
        state, counters = trainer.state, saved["counters"]
        self.first_step = saved["loss"]["first_step"]
        trainer_state.restore_counters(trainer, counters, self.path.rpartition("/")[0])
        state.log_history = LogHistory.decode(self.saved["history"]["json"])
        best = state.best_model_checkpoint
        if trainer.args.load_best_model_at_end and best and is_missing(best):
            logger.failure(
                "The best checkpoint so far, %s, has gone. Unless a later one beats it, "
                "load_best_model_at_end will fail.",
                best,
            )
        self.position = position = Position(**saved["position"])
        position.has_stopped_early &= state.max_steps <= counters["max_steps"]
        self.is_over = position.has_stopped_early or checkpoint.step >= state.max_steps

    def _adopt_stock_checkpoint(self, folder: str) -> None:
        """The host has restored all that the stock trainer saves."""
        trainer = self._trainer
        state, args = trainer.state, trainer.args
        step, stock = state.global_step, type(state).load_from_json(f"{folder}/trainer_state.json")
        now = self._settings | {n: getattr(args, n) for n in _BATCH_ARGUMENTS}
        differences = changes(_stock_arguments(folder), now)
        has_ended = step >= stock.max_steps or trainer_state.has_run_out_of_patience(stock)
        if has_ended and state.max_steps <= stock.max_steps:
            self.is_over = True
        if self.is_over and not self._start.is_asked_for:
            # A stock script has always started afresh in such a folder.
            remedy = f"{_NEW_RUN} To take that one up, call train(resume_from_checkpoint=True)."
            refuse_other_run(folder, [*differences.values(), "that run has ended"], remedy)
        self._refuse_other_run(folder, step, differences)
        if differences:
            logger.inexact("%s is the stock trainer's, so its optimizer's rates apply.", folder)
        if not self.is_over and not any(n.startswith("optimizer") for n in os.listdir(folder)):
            raise mp.UsageError(
                f"{folder} has no optimizer state, so its run can't resume. Use a new output_dir, "
                "and load the model from that folder if you want its weights."
            )
        per_epoch = self._settings["the number of steps in an epoch"]
        epoch, steps = divmod(step, per_epoch) if per_epoch else (0, step)
        self.position = Position(epoch, steps, is_closed=self.is_over)
        self.first_step = step

    def _refuse_other_run(self, path: object, step: int, differences: dict[str, str]) -> None:
        if step > (length := self._trainer.state.max_steps) and not self._start.is_asked_for:
            too_far = f"it is at step {step}, and this run has only {length}"
            refuse_other_run(path, [*differences.values(), too_far], _NEW_RUN)
        self._allowances = refuse_unallowed(path, differences, self._exactness.allowances, _NEW_RUN)
        self._has_changes = bool(differences)

    def _refuse_second_model(self, weights: float) -> None:
        """A script that trains several models into one folder would get the first one each time."""
        places = [str(self._directory)]
        if not self.position:
            note_run(places, weights)
        known = weights if self._settings["the number of steps in an epoch"] else None
        if self.is_over and not self._start.is_asked_for and began_otherwise(places, known):
            raise mp.UsageError(
                f"This process has already finished a run in {self._directory}, and the model now "
                "has its weights. For another run, use another output_dir. To train further, "
                "raise the run's length."
            )


def _stock_arguments(folder: str) -> dict[str, Any]:
    """Those that are plain values. Reading them runs nothing."""
    file = Path(folder, "training_args.bin")
    return mp.Checkpoint(file).load("values")["values"] if file.exists() else {}
