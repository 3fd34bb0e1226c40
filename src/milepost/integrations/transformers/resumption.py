"""Restores a Trainer from the checkpoint that it goes on from, unless that is another run's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from transformers import TrainerCallback

import milepost as mp
from milepost.integrations.transformers import progress, settings
from milepost.integrations.transformers.origin import Origin, has_gone
from milepost.integrations.transformers.progress import History, Position
from milepost.lifecycle.identity import began_otherwise, changes, listed, note_run, refuse_other_run
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.log import Logger
from milepost.tensors.sketches import is_other_data, sketch_weights

logger = Logger(__name__)

_PLAIN_PARTS = ("trainer", "history", "data", "rng")


def live_parts(trainer: Any) -> dict[str, Any]:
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

    `identity` has this run's `settings` and `data_sketch`, as each checkpoint records them.
    """

    def __init__(
        self, trainer: Any, cycle: LifeCycle, origin: Origin, identity: dict[str, Any]
    ) -> None:
        self._trainer, self._origin, self._identity = trainer, origin, identity
        self._directory = Path(cycle.writer.directory)
        self._restored: dict[str, Any] = {}
        self.saved: dict[str, Any] = {}
        """The plain parts of Milepost's checkpoint. Empty for a new run, and for a stock one."""
        self.position: Position | None = None
        """None for a new run."""
        self.is_over = False
        self.began_at = origin.as_recorded(origin.named or origin.stock_folder)
        self.first_step = 0
        """The step from which the loss has been summed."""
        weights = sketch_weights(trainer.model)
        try:
            cycle.resume(self._open_own)
        except _BeganElsewhereError:
            if origin.own_step is None:
                raise
            cycle.resume(self._open_own, origin.own_step)
        self.checkpoint = cycle.writer.resumed
        if self.checkpoint is None and origin.named and not origin.stock_folder:
            self.checkpoint = mp.Checkpoint(origin.named)
            self._read(self.checkpoint)
            self.checkpoint.restore(self._live_state(self.checkpoint))
        if self.checkpoint:
            self._take_up(self.checkpoint)
        elif origin.stock_folder:
            self._take_over(origin.stock_folder)
        elif origin.is_asked_for:
            raise mp.UsageError(
                f"No valid checkpoint found in {self._directory}. Without resume_from_checkpoint, "
                "train() resumes where it can and else starts afresh."
            )
        self._refuse_a_loop(weights)
        if self.position and trainer.is_world_process_zero():
            logger.notice(
                "%s: %s is at step %d.",
                "The run is over, so no step is taken" if self.is_over else "Resuming",
                *(self.path, trainer.state.global_step),
            )

    @property
    def path(self) -> str:
        return str(self.checkpoint.path if self.checkpoint else self._origin.stock_folder)

    def undo(self, event: str) -> None:
        """After an event that the callbacks have now had twice. They may set things up in it."""
        trainer = self._trainer
        if not (self.checkpoint and self.saved):
            if self.position:
                progress.take_callback_states(trainer, trainer.state.stateful_callbacks)
            return
        hooks = [getattr(type(callback), event) for callback in trainer.callback_handler.callbacks]
        own = [hook for hook in hooks if hook is not getattr(TrainerCallback, event)]
        if any(not hook.__module__.startswith(("transformers.", "milepost.")) for hook in own):
            self.checkpoint.restore(self._restored)
        progress.take_callback_states(trainer, self.saved["trainer"]["callbacks"])
        mp.RNG().load_state_dict(self.saved["rng"])

    def _open_own(self, checkpoint: mp.Checkpoint) -> dict[str, Any]:
        origin, began_at = self._origin, self._read(checkpoint)["origin"]
        if not origin.allows(checkpoint, began_at):
            raise _BeganElsewhereError(
                f"{self._directory} has a run at step {checkpoint.step}, which didn't begin at "
                f"{origin.named}. To begin there, use a new output_dir. To go on with this run, "
                "leave resume_from_checkpoint out."
            )
        self.began_at = origin.as_recorded(origin.named) or began_at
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
        before, now = self.saved["trainer"], self._identity
        differences = changes(before["settings"], now["settings"])
        if is_other_data(before["data_sketch"], now["data_sketch"]):
            differences.append("the training data has other samples")
        self._refuse_other_run(checkpoint.path, checkpoint.step, differences)
        is_whole = "optimizer" in checkpoint.parts
        if not is_whole and checkpoint.step < self._trainer.state.max_steps:
            checkpoint.require_parts(["optimizer"])
            raise mp.UsageError(
                f"{checkpoint.path} was saved with save_only_model, so its run can't go on. Use a "
                "new output_dir."
            )
        self._restored = live_parts(self._trainer) if is_whole else {"model": self._trainer.model}
        return self._restored

    def _take_up(self, checkpoint: mp.Checkpoint) -> None:
        trainer, saved = self._trainer, self.saved["trainer"]
        state, counters = trainer.state, saved["counters"]
        self.first_step = saved["loss"]["first_step"]
        progress.take_counters(trainer, counters, self.path.rpartition("/")[0])
        state.log_history = History.decode(self.saved["history"]["json"])
        best = state.best_model_checkpoint
        if trainer.args.load_best_model_at_end and best and has_gone(best):
            logger.failure(
                "The best checkpoint so far, %s, has gone. Unless a later one beats it, "
                "load_best_model_at_end will fail.",
                best,
            )
        self.position = position = Position(**saved["position"])
        position.has_stopped_early &= state.max_steps <= counters["max_steps"]
        self.is_over = position.has_stopped_early or checkpoint.step >= state.max_steps

    def _take_over(self, folder: str) -> None:
        """The host has restored all that the stock trainer saves."""
        trainer = self._trainer
        state, args = trainer.state, trainer.args
        step, stock = state.global_step, type(state).load_from_json(f"{folder}/trainer_state.json")
        now = self._identity["settings"] | {n: getattr(args, n) for n in settings.BATCH_ARGUMENTS}
        differences = changes(_stock_arguments(folder), now)
        has_ended = step >= stock.max_steps or progress.has_run_out_of_patience(stock)
        if has_ended and state.max_steps <= stock.max_steps:
            self.is_over = True
            # A stock script has always started afresh in such a folder.
            differences.append("that run has ended")
        self._refuse_other_run(folder, step, differences)
        if not self.is_over and not any(n.startswith("optimizer") for n in os.listdir(folder)):
            raise mp.UsageError(
                f"{folder} has no optimizer state, so its run can't go on. Use a new output_dir, "
                "and load the model from that folder if you want its weights."
            )
        per_epoch = self._identity["settings"]["the number of steps in an epoch"]
        epoch, steps = divmod(step, per_epoch) if per_epoch else (0, step)
        self.position = Position(epoch, steps, is_closed=self.is_over)
        self.first_step = step

    def _refuse_other_run(self, path: object, step: int, differences: list[str]) -> None:
        if step > (length := self._trainer.state.max_steps):
            differences.append(f"it is at step {step}, and this run has only {length}")
        if not self._origin.is_asked_for:
            remedy = (
                "For a new run, use a new output_dir. To resume all the same, call "
                "train(resume_from_checkpoint=True)."
            )
            refuse_other_run(path, differences, remedy)
        elif differences:
            logger.inexact(
                "Resuming from %s, with its optimizer's rates, though %s.",
                *(path, listed(differences)),
            )

    def _refuse_a_loop(self, weights: float) -> None:
        """A script that trains several models into one folder would get the first one each time."""
        places = [str(self._directory)]
        if not self.position:
            note_run(places, weights)
        known = None if self._identity["data_sketch"] is None else weights
        if self.is_over and not self._origin.is_asked_for and began_otherwise(places, known):
            raise mp.UsageError(
                f"This process has already finished a run in {self._directory}, and the model now "
                "has its weights. For another run, use another output_dir. To train on, raise the "
                "run's length."
            )


def _stock_arguments(folder: str) -> dict[str, Any]:
    """Those that are plain values. Reading them runs nothing."""
    file = Path(folder, "training_args.bin")
    return mp.Checkpoint(file).load("values")["values"] if file.exists() else {}
