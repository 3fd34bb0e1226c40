"""The overrides of Transformers' Trainer. No other module touches its private members."""

from __future__ import annotations

import copy
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers.utils import ENV_VARS_TRUE_VALUES

import milepost as mp
from milepost.data.workers import shield_workers
from milepost.errors import require
from milepost.integrations.common import Options, require_attributes, require_methods
from milepost.integrations.transformers.resumption import is_missing, is_stock_checkpoint
from milepost.integrations.transformers.training import Training
from milepost.log import Logger
from milepost.runtime.check_orders import stand_in_for
from milepost.scrubbing import is_secret

logger = Logger(__name__)

TESTED = "transformers 5.27"
_PRIVATE_METHODS = {
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs "
    "resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
    "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
    "steps_trained_in_current_epoch",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval "
    "start_time learning_rate",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_load_best_model": "",
    "_finalize_training": "trial num_train_samples start_time",
}
_LOSS_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
_NOT_FOR_THE_HUB = ("ckpt-*/", "damaged-*/", "abandoned-*/", ".milepost/")
_BYPASSED = (
    *("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"),
)
"""The host's methods that write or read a checkpoint's files, and are no longer called."""

if TYPE_CHECKING:
    from transformers import Trainer as _Host
else:
    _Host = object


class Resumable(_Host):
    """Gives any subclass of the Trainer Milepost's checkpoints: `class T(Resumable, SFTTrainer)`.

    It takes a Checkpointer's keywords `every`, `keep`, `overlap`, `memory`, `mirror`, `log`,
    `stall_timeout`, `allow_change` and `exact`.
    """

    args: Any
    _milepost_training: Training | None = None
    """None outside `train`, and in one that saves nothing. The host's own methods then apply."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(Resumable)]:
            raise mp.UsageError(
                f"Resumable must come first among the bases of {cls.__name__}, as in "
                f"`class {cls.__name__}(Resumable, SFTTrainer)`."
            )

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        require_methods(transformers.Trainer, _PRIVATE_METHODS, tested=TESTED)
        self._milepost_options = Options.take_from(keywords)
        _refuse_own_checkpointing(type(self))
        given = [*arguments, *keywords.values()]
        args = next((v for v in given if isinstance(v, transformers.TrainingArguments)), None)
        if args and (stand_in := stand_in_for(args.output_dir)):
            args.output_dir, args.report_to, args.push_to_hub = str(stand_in), [], False
        # The host can't save the optimizer of a model that was sharded as it was loaded, so it
        # insists on this setting. Milepost can.
        is_sharded = any(getattr(v, "is_distributed_loading_by_transformers", False) for v in given)
        if args and is_sharded and not args.save_only_model:
            args.save_only_model = True
            super().__init__(*arguments, **keywords)
            args.save_only_model = self.args.save_only_model = False
        else:
            super().__init__(*arguments, **keywords)
        _refuse_unsupported(self)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **keywords: Any
    ) -> Any:
        """Trains, from the newest intact checkpoint in `output_dir` if there is one."""
        options = self._milepost_options
        saves = self.args.save_strategy != "no" or options.every or self.args.enable_jit_checkpoint
        if stand_in := stand_in_for(self.args.output_dir):
            require(saves and trial is None, "This training saves nothing that could be resumed.")
            self.args.output_dir, resume_from_checkpoint = str(stand_in), None
        if trial is not None or not (saves or resume_from_checkpoint):
            return super().train(resume_from_checkpoint, trial, *rest, **keywords)
        with ExitStack() as stack:
            training = Training(self, options, resume_from_checkpoint, stack)
            stack.callback(setattr, self, "_milepost_training", None)
            self._milepost_training = training
            return super().train(training.starting_point.stock_folder, trial, *rest, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if training := self._milepost_training:
            training.wrap_loader(dataloader)
        return values

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._milepost_training:  # Its loader has been told where to resume.
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *arguments: Any, **keywords: Any) -> Any:
        batches, items = super().get_batch_samples(*arguments, **keywords)
        if training := self._milepost_training:
            training.note_batches(batches)
        return batches, items

    def get_eval_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        loader = super().get_eval_dataloader(*arguments, **keywords)
        if self._milepost_training:
            inner = getattr(loader, "base_dataloader", loader)
            shield_workers(inner)
            # Workers that stay are seeded at their first evaluation, which a resume would move.
            if getattr(inner, "persistent_workers", False):
                vars(inner)["persistent_workers"] = False
        return loader

    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        """Keeps our checkpoints off the Hub, by a `.gitignore` that the host's upload respects."""
        if self.args.should_save:
            rules = Path(self.args.output_dir, ".gitignore")
            present = rules.read_bytes().splitlines() if rules.exists() else []
            missing = [rule.encode() for rule in _NOT_FOR_THE_HUB if rule.encode() not in present]
            rules.write_bytes(b"".join(line + b"\n" for line in present + missing))
        return super().push_to_hub(*arguments, **keywords)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, stock_folder: Any, trial: Any
    ) -> Any:
        place = super()._init_training_state(
            max_steps, steps_per_epoch, epochs, stock_folder, trial
        )
        if not (training := self._milepost_training):
            return place
        # The host wants the position before it builds the optimizer. Which checkpoint is intact
        # shows only once that is restored too, so the next stage is brought forward.
        self._milepost_prepared = super()._prepare_for_training(
            max_steps, training.loader, stock_folder
        )
        return training.resume(steps_per_epoch)

    def _prepare_for_training(self, *arguments: Any, **keywords: Any) -> Any:
        if self._milepost_training:
            prepared, self._milepost_prepared = self._milepost_prepared, None
            return prepared
        return super()._prepare_for_training(*arguments, **keywords)

    def _run_epoch(self, **keywords: Any) -> None:
        if training := self._milepost_training:
            skipped = training.begin_epoch(keywords["epoch"])
            keywords["steps_trained_in_current_epoch"] = skipped
            # The host skips batches only where it has a checkpoint's name.
            if skipped and not keywords["resume_from_checkpoint"]:
                keywords["resume_from_checkpoint"] = training.resumption.path
        super()._run_epoch(**keywords)

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        with self._milepost_training.saving_after() if self._milepost_training else ExitStack():
            super()._maybe_log_save_evaluate(*arguments, **keywords)

    def _save(self, *arguments: Any, **keywords: Any) -> None:
        """The host pickles its arguments beside the weights, and would publish `hub_token` so."""
        live, public = self.args, copy.copy(self.args)
        vars(public).update({name: None for name, v in vars(live).items() if is_secret(name, v)})
        self.args = public
        try:
            super()._save(*arguments, **keywords)
        finally:
            self.args = live

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if training := self._milepost_training:
            training.request_save()
            return
        if trial is None:
            logger.notice(
                "This is a stock checkpoint, which isn't resumed by itself. Milepost saves only "
                'within train(), with every=… or a save_strategy other than "no".'
            )
        super()._save_checkpoint(model, trial)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if is_missing(best):
            raise mp.MilepostError(
                f"The training has ended, but its best checkpoint, {best}, has gone. Put it back, "
                "or set load_best_model_at_end=False to get the last weights."
            )
        if is_stock_checkpoint(best):
            super()._load_best_model()
        else:
            mp.Checkpoint(best).restore({"model": self.model})

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        if not (training := self._milepost_training):
            return super()._finalize_training(*arguments, **keywords)
        training.finish()
        # The host divides the loss by this call's steps, and ours has been summed over all.
        step, first = self.state.global_step, training.resumption.first_step
        mean = (self._total_loss_scalar + self._tr_loss.item()) / max(step - first, 1)
        self._total_loss_scalar: float = mean * max(step - self._initial_global_step, 0.001)
        self._tr_loss.zero_()
        output = super()._finalize_training(*arguments, **keywords)
        training.apply_total_limit()
        return output

    def _milepost_loss_totals(self) -> dict[str, Any]:
        return {
            "unlogged": self._tr_loss.item(),
            "logged": self._total_loss_scalar,
            "last_logged_step": self._globalstep_last_logged,
        }

    def _milepost_start_loss_totals(self, saved: dict[str, Any] | None) -> None:
        """The host makes these just before it trains, so only then can they be checked."""
        require_attributes(self, _LOSS_TOTALS, tested=TESTED)
        if saved:
            self._tr_loss.fill_(saved["unlogged"])
            self._total_loss_scalar = saved["logged"]
            self._globalstep_last_logged: int = saved["last_logged_step"]


class Trainer(Resumable, transformers.Trainer):
    """`transformers.Trainer`, which saves in the background and resumes by itself, bit for bit."""


def _refuse_unsupported(trainer: Any) -> None:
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


def _refuse_own_checkpointing(kind: type) -> None:
    """What a subclass adds to the stock checkpoints would be lost in silence."""
    order = kind.__mro__
    for place, base in enumerate(order[: order.index(transformers.Trainer)]):
        # TRL's trainers only write a model card there.
        is_behind = place > order.index(Resumable) and not base.__module__.startswith("trl.")
        for name in (*_BYPASSED, *["_save_checkpoint"] * is_behind):
            if name in vars(base):
                raise mp.UsageError(
                    f"{base.__name__} overrides {name}, which Milepost's Trainer doesn't call. "
                    "Keep what it saves in the state() of an ExportableState callback instead."
                )
