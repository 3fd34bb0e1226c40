"""Milepost's part in one call of `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

import functools
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

import milepost as mp
from milepost.integrations.hosting import Options
from milepost.integrations.lightning import directory, fitting, names, origin, private, refusals
from milepost.integrations.lightning.saving import Saving
from milepost.integrations.lightning.state import contents, loaders, position
from milepost.lifecycle import identity
from milepost.log import Logger
from milepost.scrubbing import without_secrets
from milepost.tensors.sketches import sketch_weights

logger = Logger(__name__)


@dataclass
class Memory:
    """What a trainer keeps from one call to the next."""

    options: Options
    command: directory.Command | None = None
    defaulted: list[ModelCheckpoint] = field(default_factory=list)
    """The callbacks that were given no `dirpath`."""
    earlier_fits: list[Any] = field(default_factory=list)

    def command_for(self, module: pl.LightningModule) -> directory.Command:
        self.command = self.command or directory.Command(module)
        return self.command


class Session(pl.Callback):
    """Wraps Lightning's methods until `stack` closes. It is a callback for a few public hooks."""

    def __init__(self, trainer: pl.Trainer, memory: Memory, stack: ExitStack) -> None:
        self._trainer, self._memory, self._stack = trainer, memory, stack
        self._is_fit = trainer.state.fn == TrainerFn.FITTING and not private.is_only_tuning(trainer)
        self._home: str | None = None
        self._settings: dict[str, str] = {}
        self._restoration: contents.Restoration | None = None
        self._fitting: fitting.Fitting | None = None
        self._is_tuner_restoring = False
        self.saving: Saving | None = None
        private.callbacks_of(trainer).insert(0, self)
        stack.callback(self._leave)
        self._wrap("read", self._read)
        self._wrap("restore_for_tuner", self._restore_for_tuner)
        for seam in ("restore_model", "restore_training"):
            self._wrap(seam, functools.partial(self._restore, seam))
        for seam in fitting.SEAMS:
            self._wrap(seam, functools.partial(self._follow, seam))

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Comes before ModelCheckpoint's, which would settle on the logger's new version."""
        savers, memory = contents.savers_of(trainer), self._memory
        if self._is_fit:
            refusals.check_fit(trainer, memory.options)
        if unset := [saver for saver in savers if saver.dirpath is None]:
            command = memory.command_for(pl_module)
            found = directory.default_directory(trainer, command) if trainer.is_global_zero else ""
            found = trainer.strategy.broadcast(found)
            for saver in unset:
                saver.dirpath = found
            memory.defaulted += unset
        if savers:
            chosen = [saver for saver in savers if saver not in memory.defaulted]
            self._home = trainer.strategy.broadcast(directory.normal((chosen or savers)[0].dirpath))
            warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.saving and not trainer.sanity_checking:
            self.saving.note_validation_start()

    def on_train_batch_start(self, *_: Any) -> None:
        if self.saving:
            self.saving.cycle.stopwatch.switch("steps")

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self.saving:
            self.saving.cycle.stopwatch.note_progress()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders.rewind(trainer.val_dataloaders)
        if self.saving and not trainer.sanity_checking:
            self.saving.note_validation_end()

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders.rewind(trainer.test_dataloaders)

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders.rewind(trainer.predict_dataloaders)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.saving and not self._memory.earlier_fits and not position.is_paused(trainer):
            identity.note_run(self._places, self._first_weights, origin.limits_of(trainer))

    def _read(self, stock: Any, asked: Any = None, weights_only: bool | None = None) -> None:
        trainer = self._trainer
        if self._is_tuner_restoring:
            stock(asked, weights_only)
            return
        if self._is_fit and self._home and not trainer.fast_dev_run:
            start = self._open(asked, self._home)
        else:
            source = origin.locate(trainer, asked, self._home) if asked or self._is_fit else None
            start = origin.Origin(source, is_asked_for=True)
        if isinstance(start.source, mp.Checkpoint) and not start.is_past:
            for_fit = trainer.state.fn == TrainerFn.FITTING
            self._restoration = contents.Restoration(trainer, start.source, for_fit=for_fit)
            self._restoration.hand_over()
        elif isinstance(start.source, mp.Checkpoint):
            self._pass_over(start.source)
            stock(None)
        else:
            stock(start.source, weights_only)
            self._check_stock_file(start)
        if self.saving:
            self.saving.names.steps.update(start.names)
            self.saving.record |= {
                "settings": self._settings,
                "began_at": without_secrets(start.began_at),
                "earlier_fits": list(self._memory.earlier_fits),
            }
        if self._is_fit and (self.saving or self._restoration):
            self._fitting = fitting.Fitting(trainer, start, self._restoration, self.saving)

    def _open(self, asked: Any, home: str) -> origin.Origin:
        trainer, memory = self._trainer, self._memory
        self.saving = Saving(trainer, memory.options, home, self._stack)
        if memory.defaulted and trainer.is_global_zero:
            command = memory.command_for(trainer.lightning_module)
            directory.mark(str(memory.defaulted[0].dirpath), command)
        self._settings = origin.settings_of(trainer)
        self._places = [home, *map(directory.normal, filter(None, [memory.options.mirror]))]
        self._first_weights = sketch_weights(trainer.lightning_module)
        newest = origin.newest_intact(trainer, self.saving.cycle)
        if newest and contents.is_ours(newest):
            # Followers delete by the last writer's pins, even if that one trained nothing.
            self.saving.cycle.writer.pin(names.record_of(newest)["names"].values())
        start = origin.choose(trainer, asked, home, newest, self._settings, memory.earlier_fits)
        if newest and asked is None and not memory.earlier_fits:
            origin.refuse_a_loop(trainer, self._places, self._first_weights)
        return start

    def _check_stock_file(self, start: origin.Origin) -> None:
        path, loaded = private.loaded(self._trainer)
        if loaded and not start.is_asked_for:
            origin.refuse_other_stock_run(self._trainer, str(path), loaded, self._settings)

    def _pass_over(self, newest: mp.Checkpoint) -> None:
        logger.inexact(
            "An earlier start finished this call of fit and began another, so this one trains "
            "nothing. Until that later call, the model has the weights of %s, if they fit it.",
            newest.path,
        )
        with suppress(mp.MismatchError):
            newest.restore({"model": self._trainer.lightning_module})

    def _restore(self, seam: str, stock: Any) -> None:
        if self._restoration and not self._is_tuner_restoring:
            getattr(self._restoration, seam)(stock)
        else:
            stock()

    def _restore_for_tuner(self, stock: Any, *args: Any, **keywords: Any) -> None:
        """A finder among the callbacks undoes its trials so, halfway through our own restore."""
        ours, self._is_tuner_restoring = private.loaded(self._trainer), True
        try:
            stock(*args, **keywords)
        finally:
            self._is_tuner_restoring = False
            private.hand_over(self._trainer, *ours)

    def _follow(self, seam: str, stock: Any, *args: Any) -> None:
        # A finder runs the loops for its trials without the trainer's callbacks.
        if self._fitting and self in private.callbacks_of(self._trainer):
            getattr(self._fitting, seam)(stock, *args)
        else:
            stock(*args)

    def _wrap(self, seam: str, wrapper: Any) -> None:
        self._stack.enter_context(private.wrapped(self._trainer, seam, wrapper))

    def _leave(self) -> None:
        with suppress(ValueError):
            private.callbacks_of(self._trainer).remove(self)
