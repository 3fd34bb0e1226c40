"""Chooses the checkpoint that a Trainer resumes from, and restores it if it is this run's."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback, TrainingArguments
from transformers.trainer import Trainer as StockTrainer

import milepost as mp
from milepost.checkpoint import (
    Files,
    HuggingFaceLayout,
    above_shelf,
    is_attached_item,
    locate_file,
    part_of,
)
from milepost.integrations.common import is_remote, set_aside_after, unsealed_step
from milepost.integrations.transformers import trainer_state
from milepost.integrations.transformers.live_state import (
    OTHER_PARTS,
    FrozenBase,
    SubclassAttributes,
    is_left_to_the_host,
    live_parts,
    steps_within_backward,
)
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
from milepost.runtime.allowances import refuse_inexact
from milepost.scrubbing import comparable, without_secrets
from milepost.storage import Location, locate
from milepost.tensors.sketches import sketch_weights

logger = Logger(__name__)

LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler")
"""The host's methods that read a checkpoint's folder, apart from the generators' one."""

_ARGUMENTS = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim_args"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm", "optim"),
    *("seed", "data_seed", "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"),
    *("train_sampling_strategy", "metric_for_best_model", "greater_is_better"),
    *("warmup_ratio", "group_by_length"),
)
_BATCH_ARGUMENTS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_HARMLESS = re.compile(
    "(^|_)(log|logs|logging|eval|predict|print|save|dir|path|url|host|port|proc|workers|cache|ray"
    "|timeout|vllm|server|verbose|wandb|hub|resume|overwrite|offload|offloading|kernel)(_|$)"
)
"""A subclass's argument with such a name has no bearing on what a step learns."""
_INCIDENTAL = (
    *("transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "problem_type"),
    *("peft_version", "inference_mode", "base_model_name_or_path", "_name_or_path"),
)
"""Those of a configuration that saving, training or an upgrade changes."""
_NEW_RUN = "For a new run, use a new output_dir."
_PLAIN_PARTS = ("trainer", "history", "data", "rng")
"""The parts of a checkpoint that are read as values. Not every checkpoint has the last two."""


def is_missing(checkpoint: str) -> bool:
    """Returns whether the folder at this path or URL is gone or empty."""
    return not locate(checkpoint).names()


def open_own(path: str) -> mp.Checkpoint | None:
    """Opens a folder that this plug-in has saved. The result is None for the stock Trainer's."""
    folder = locate(path)
    is_stock = HuggingFaceLayout.has_trainer_state(folder) and not is_attached_item(folder)
    return None if is_stock else mp.Checkpoint(path)


def is_overridden(trainer: Any, name: str) -> bool:
    """Whether a subclass has its own version of one of the host's methods."""
    return getattr(type(trainer), name, None) is not getattr(StockTrainer, name, None)


def run_settings(trainer: Any, steps_per_epoch: int | None) -> dict[str, Any]:
    """Returns the settings that identify a run. Its length isn't one, since it may be extended."""
    args, model = trainer.args, trainer.model
    values = {name: vars(args)[name] for name in _ARGUMENTS if name in vars(args)}
    added = {
        f.name for f in dataclasses.fields(args)
    } - TrainingArguments.__dataclass_fields__.keys()
    for name in sorted(name for name in added if not _HARMLESS.search(name)):
        if "/" not in str(value := vars(args).get(name)):
            values[name] = value
    if not args.auto_find_batch_size:
        values["the total batch size"] = trainer.get_total_train_batch_size(args)
        values["the number of steps in an epoch"] = steps_per_epoch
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


class Resumption:
    """Chooses where a training starts when it is made, and `restore`s once all is built.

    `request` is the caller's `resume_from_checkpoint`. A named checkpoint is where a run *begins*.
    Once the run has its own, those come first.
    """

    def __init__(self, trainer: Any, cycle: LifeCycle, request: Any, *, is_retry: bool) -> None:
        self._trainer, self._cycle, self._is_asked_for = trainer, cycle, bool(request) or is_retry
        self._directory = Path(cycle.run.root.path)
        self._exactness, self._allowances = cycle.exactness, cycle.exactness.allowances
        self._first_weights = sketch_weights(trainer.model)
        self._has_changes = False
        """Whether any setting differs from the checkpoint's, as is allowed."""
        self._restored: dict[str, Any] = {}
        self.checkpoint: mp.Checkpoint | None = None
        self.stock_folder: str | None = None
        """Is set in place of `checkpoint`, where the stock Trainer's run is taken over."""
        self.began_at: str | None = None
        self._goes_back = self._lacks_optimizer = False
        self._choose(request)
        self.saved: dict[str, Any] = {}
        """The plain parts of Milepost's checkpoint. Empty for a new run, and for a stock one."""
        self.position: Position | None = None
        """None for a new run."""
        self.step = self.first_step = 0
        """The step that it resumes at, and the one from which the loss has been summed."""
        self.is_over = False
        if self.checkpoint:
            self.saved = self.checkpoint.load(*set(_PLAIN_PARTS) & set(self.checkpoint.parts))
            self.step, self.first_step = (
                self.checkpoint.step,
                self.saved["trainer"]["loss"]["first_step"],
            )
        elif self.stock_folder:
            self._stock_state: Any = trainer.state.load_from_json(
                f"{self.stock_folder}/trainer_state.json"
            )
            self.step = self.first_step = self._stock_state.global_step

    @property
    def path(self) -> str:
        """The folder that it resumes from."""
        return str(self.checkpoint.path if self.checkpoint else self.stock_folder)

    @property
    def is_loaded_by_the_host(self) -> bool:
        """Whether the host reads the model and the optimizer from `path`."""
        return bool(self.stock_folder or (self.checkpoint and "model" not in self.checkpoint.parts))

    @property
    def is_inexact(self) -> bool:
        """Whether the user has asked for steps that differ from the ones that are redone."""
        return self._has_changes or bool(self._trainer.args.ignore_data_skip)

    def locate(self, steps_per_epoch: int | None, max_steps: int) -> None:
        """Sets `position` and `is_over`, once the run's length is known."""
        if self.checkpoint:
            saved = self.saved["trainer"]
            self.position = position = Position(**saved["position"])
            position.has_stopped_early &= max_steps <= saved["counters"]["max_steps"]
            self.is_over = position.has_stopped_early or self.step >= max_steps
        elif self.stock_folder:
            stock = self._stock_state
            has_ended = self.step >= stock.max_steps or trainer_state.has_run_out_of_patience(stock)
            self.is_over = has_ended and max_steps <= stock.max_steps
            epoch, steps = divmod(self.step, steps_per_epoch) if steps_per_epoch else (0, self.step)
            self.position = Position(epoch, steps, is_closed=self.is_over)

    def restore(self, settings: dict[str, Any], base: FrozenBase, has_length: bool) -> None:
        """Restores the trainer, or raises if these `settings` or this `base` are another run's."""
        trainer, cycle = self._trainer, self._cycle
        if self.checkpoint:
            cycle.ranks.together(lambda: self._check(settings, base))
            self._restore_own()
        elif self.stock_folder:
            self._adopt_stock_checkpoint(self.stock_folder, settings)
        self._refuse_second_model(self._first_weights if has_length else None)
        if self._has_changes:
            cycle.resources.enter_context(self._allowances.in_force())
        if self._goes_back:  # Only now is it known to fit.
            set_aside_after(cycle, self.step)
        if self.position and trainer.is_world_process_zero():
            logger.notice(
                "%s: %s is at step %d.",
                "The run is over, so no step is taken" if self.is_over else "Resuming",
                *(self.path, self.step),
            )

    def revert_event(self, event: str, attributes: SubclassAttributes) -> None:
        """After an event that the callbacks have now had twice. They may set things up in it."""
        trainer = self._trainer
        if not (checkpoint := self.checkpoint):
            if self.position:
                trainer_state.restore_callback_states(trainer, self._stock_state.stateful_callbacks)
            return
        hooks = [getattr(type(callback), event) for callback in trainer.callback_handler.callbacks]
        own = [hook for hook in hooks if hook is not getattr(TrainerCallback, event)]
        has_hook = any(not one.__module__.startswith("transformers.") for one in own)
        parts = self._restored if has_hook else {}
        state = self._exactness.state_to_restore(checkpoint, parts, self._allowances)
        if names := self.saved["trainer"].get("attributes"):
            state["attributes"] = dict.fromkeys(names)
        if state:
            checkpoint.restore(state)
        attributes.restore(state.get("attributes", {}))
        self._exactness.finish_resume(checkpoint, rebuilds=self._has_changes)
        trainer_state.restore_callback_states(trainer, self.saved["trainer"]["callbacks"])
        if "rng" in self.saved:
            mp.RNG().load_state_dict(self.saved["rng"])

    def _choose(self, request: Any) -> None:
        cycle, named = self._cycle, None
        if request and request is not True:
            named = os.fspath(request) if is_remote(request) else os.path.realpath(request)
        named_step = step_of_folder(named, self._directory)
        cycle.resume(self._verified)
        own = self.checkpoint = cycle.writer.resumed
        stock = cycle.ranks.on_rank_zero(lambda: self._newest_stock_folder(own.step if own else -1))
        if request is False and (own or stock):
            raise mp.UsageError(
                f"{self._directory} has checkpoints, and resume_from_checkpoint is False. Use a "
                "new output_dir for a new run, or leave that argument out to resume this one."
            )
        began_at = own.load("trainer")["trainer"]["origin"] if own else None
        self.began_at = self._as_recorded(named) or began_at
        # A script may name the newest folder that it finds, even one that is damaged or unsealed.
        is_newest = named_step is not None and named_step >= max(own.step if own else -1, 0)
        is_same_command = bool(own) and comparable(self.began_at) == comparable(began_at)
        if named and not (
            is_same_command or (is_newest and (own or self._is_unsealed(named_step)))
        ):
            if own and named_step is None:
                raise mp.UsageError(
                    f"{self._directory} has a run at step {own.step}, which didn't begin at "
                    f"{named}. To begin there, use a new output_dir. To resume this run, leave "
                    "resume_from_checkpoint out."
                )
            self.checkpoint, self._goes_back = open_own(named), bool(own)
            self.stock_folder = None if self.checkpoint else named
            if self.checkpoint:
                cycle.ranks.together(lambda: self._verified(self.checkpoint))
        elif stock:
            self.checkpoint, self.stock_folder = None, stock
            self.began_at = self.began_at or self._as_recorded(stock)
        elif request is True and not own:
            raise mp.UsageError(
                f"No valid checkpoint found in {self._directory}. Without resume_from_checkpoint, "
                "train() resumes where it can and else starts afresh."
            )

    def _verified(self, checkpoint: Any) -> dict[str, Any]:
        """Checks all that a resume will read. It is restored only later, once all is built."""
        if not {"trainer", "history"} <= set(checkpoint.parts):
            raise mp.UsageError(
                f"{checkpoint.path} wasn't written by this Trainer. Use another output_dir."
            )
        manifest = checkpoint.manifest
        hosts_loaders = any(is_overridden(self._trainer, name) for name in LOADERS)
        reads_all = hosts_loaders or "model" not in checkpoint.parts
        labels = sorted(manifest.files if reads_all else manifest.labels_with_tensors())
        ranks = self._cycle.ranks
        # Users delete optimizer.pt to save room, and a run that is over doesn't need it.
        self._lacks_optimizer = _has_ended_and_lost_its_optimizer(checkpoint)
        if self._lacks_optimizer:
            labels = [label for label in labels if _is_there(checkpoint, label)]
        Files(checkpoint.location, manifest.files).verify(labels[ranks.rank :: ranks.size])
        return {"trainer": {}}

    def _is_unsealed(self, step: int | None) -> bool:
        return step == unsealed_step(self._cycle)

    def _newest_stock_folder(self, after: int) -> str | None:
        saves = HuggingFaceLayout.resumable_saves(locate(self._directory))
        later = [
            save for step, save in saves.items() if step > after and not self._is_unsealed(step)
        ]
        stock = (save for save in reversed(later) if not is_attached_item(save))
        return next((save.address for save in stock if _is_intact(save)), None)

    def _as_recorded(self, path: str | None) -> str | None:
        """By name alone where it is in the directory, which can then be moved."""
        return path and without_secrets(path.removeprefix(f"{self._directory}/"))

    def _check(self, settings: dict[str, Any], base: FrozenBase) -> None:
        checkpoint, saved = self.checkpoint, self.saved["trainer"]
        assert checkpoint
        differences = changes(saved["settings"], settings)
        if base.differs_from(saved.get("base", {})):
            differences["the frozen weights"] = "its adapter was trained on other frozen weights"
        self._refuse_other_run(differences)
        if self._lacks_optimizer and not self.is_over:
            raise mp.UsageError(
                f"{checkpoint.path} has lost its optimizer's file, so its run can't be extended. "
                "Put that back, or use a new output_dir and load the model from that folder."
            )
        is_whole = "data" in checkpoint.parts and checkpoint.is_resumable
        is_whole &= "optimizer" in checkpoint.parts or self.is_loaded_by_the_host
        if not is_whole and self.step < self._trainer.state.max_steps:
            checkpoint.require_parts(["optimizer"])
            raise mp.UsageError(
                f"{checkpoint.path} was saved with save_only_model, so its run can't resume. Use a "
                "new output_dir."
            )
        if steps_within_backward(self._trainer) and not self.is_over:
            refuse_inexact(
                f"No checkpoint has the state of optim={self._trainer.args.optim.value}."
            )
        parts = live_parts(self._trainer)
        optional = {*OTHER_PARTS} if is_whole and not self.is_loaded_by_the_host else {*parts}
        self._restored = {
            k: v for k, v in parts.items() if k in checkpoint.parts or k not in optional
        }
        if self._lacks_optimizer:
            self._restored = {"model": parts["model"]}
        self._exactness.state_to_restore(checkpoint, self._restored, self._allowances)

    def _restore_own(self) -> None:
        trainer, checkpoint = self._trainer, self.checkpoint
        assert checkpoint
        # A subclass may have put more into the folder, which only it can read.
        for name in (*LOADERS * (not self.is_loaded_by_the_host), "_load_rng_state"):
            if checkpoint.manifest.is_hosted and is_overridden(trainer, name):
                getattr(type(trainer), name)(trainer, self.path)
        if state := self._exactness.state_to_restore(checkpoint, self._restored, self._allowances):
            checkpoint.restore(state, collective=True)
        home = str(above_shelf(checkpoint.location.parent).path)
        is_here = home == str(self._directory)
        counters = self.saved["trainer"]["counters"]
        trainer_state.restore_counters(
            trainer, counters, trainer.args.output_dir if is_here else home
        )
        trainer.state.log_history = LogHistory.decode(self.saved["history"]["json"])
        best = trainer.state.best_model_checkpoint
        if trainer.args.load_best_model_at_end and best and is_missing(best):
            logger.failure(
                "The best checkpoint so far, %s, has gone. Unless a later one beats it, "
                "load_best_model_at_end will fail.",
                best,
            )

    def _adopt_stock_checkpoint(self, folder: str, settings: dict[str, Any]) -> None:
        """The host has restored all that the stock trainer saves."""
        trainer = self._trainer
        trainer.state.global_step = self.step
        now = settings | {name: getattr(trainer.args, name) for name in _BATCH_ARGUMENTS}
        differences = changes(_stock_arguments(folder), now)
        if self.is_over and not self._is_asked_for:
            # A stock script has always started afresh in such a folder.
            remedy = f"{_NEW_RUN} To take that one up, call train(resume_from_checkpoint=True)."
            refuse_other_run(folder, [*differences.values(), "that run has ended"], remedy)
        self._refuse_other_run(differences)
        if differences:
            logger.inexact("%s is the stock trainer's, so its optimizer's rates apply.", folder)
        if not (
            self.is_over or any(n.startswith(("optim", "global_step")) for n in os.listdir(folder))
        ):
            raise mp.UsageError(
                f"{folder} has no optimizer state, so its run can't resume. Use a new output_dir, "
                "and load the model from that folder if you want its weights."
            )
        load_as_pretrained(trainer, folder)

    def _refuse_other_run(self, differences: dict[str, str]) -> None:
        if self.step > (length := self._trainer.state.max_steps) and not self._is_asked_for:
            too_far = f"it is at step {self.step}, and this run has only {length}"
            refuse_other_run(self.path, [*differences.values(), too_far], _NEW_RUN)
        allowances = self._exactness.allowances
        self._allowances = refuse_unallowed(self.path, differences, allowances, _NEW_RUN)
        self._has_changes = bool(differences)

    def _refuse_second_model(self, weights: float | None) -> None:
        """A script that trains several models into one folder would get the first one each time."""
        places = [str(self._directory)]
        if not self.position:
            note_run(places, self._first_weights)
        if self.is_over and not self._is_asked_for and began_otherwise(places, weights):
            raise mp.UsageError(
                f"This process has already finished a run in {self._directory}, and the model now "
                "has its weights. For another run, use another output_dir. To train further, "
                "raise the run's length."
            )


def load_as_pretrained(trainer: Any, folder: str) -> None:
    """After the host's own load, which passes over what the Hub has under other names: experts."""
    model = trainer.model
    if isinstance(model, PreTrainedModel) and not (
        is_left_to_the_host(trainer) or trainer.is_fsdp_enabled
    ):
        with suppress(mp.UsageError):  # It is of a kind that only the stock trainer reads.
            mp.Checkpoint(folder).restore({"model": model})


def step_of_folder(path: str | Path | None, directory: Path) -> int | None:
    """Returns the step of a checkpoint's folder, if that lies in `directory`."""
    folder = Path(os.path.realpath(path or os.sep))
    match = re.fullmatch("(?:checkpoint|ckpt)-([0-9]+)", folder.name)
    return int(match[1]) if match and folder.parent == directory else None


def _has_ended_and_lost_its_optimizer(checkpoint: mp.Checkpoint) -> bool:
    labels = checkpoint.manifest.files
    gone = {part_of(label) for label in labels if not _is_there(checkpoint, label)}
    if "optimizer" not in gone or "model" in gone:
        return False
    saved = checkpoint.load("trainer")["trainer"]
    has_stopped_early = Position(**saved["position"]).has_stopped_early
    return bool(has_stopped_early or checkpoint.step >= saved["counters"]["max_steps"])


def _is_there(checkpoint: mp.Checkpoint, label: str) -> bool:
    file = checkpoint.manifest.files[label]
    return not file.is_attached or locate_file(checkpoint.location, file).exists()


def _is_intact(folder: Location) -> bool:
    try:
        mp.Checkpoint(folder).verify()
    except mp.DamagedError as error:
        logger.trouble("%s It is passed over.", error)
        return False
    except mp.UsageError:  # It is of a kind that only the stock trainer reads.
        pass
    return True


def _stock_arguments(folder: str) -> dict[str, Any]:
    """Those that are plain values. Reading them runs nothing."""
    file = Path(folder, "training_args.bin")
    return mp.Checkpoint(file).load("values")["values"] if file.exists() else {}
