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
from milepost.errors import require
from milepost.integrations.common import Options
from milepost.integrations.lightning import (
    dirpath,
    file_names,
    fitting,
    internals,
    refusals,
    resume_plan,
)
from milepost.integrations.lightning.fit_saving import FitSaving
from milepost.integrations.lightning.state import contents, loaders, position
from milepost.lifecycle import identity
from milepost.log import Logger
from milepost.runtime.check_orders import orders, stand_in_for
from milepost.scrubbing import without_secrets
from milepost.tensors.sketches import sketch_weights

logger = Logger(__name__)


@dataclass
class PluginState:
    """What a trainer keeps from one call to the next."""

    options: Options
    fit_id: dirpath.FitIdentity | None = None
    defaulted: list[ModelCheckpoint] = field(default_factory=list)
    """The callbacks that were given no `dirpath`."""
    earlier_fits: list[Any] = field(default_factory=list)

    def identity_for(self, module: pl.LightningModule) -> dirpath.FitIdentity:
        self.fit_id = self.fit_id or dirpath.FitIdentity(module)
        return self.fit_id


class Session(pl.Callback):
    """Wraps Lightning's methods until `stack` closes. It is a callback for a few public hooks."""

    def __init__(self, trainer: pl.Trainer, plugin: PluginState, stack: ExitStack) -> None:
        self._trainer, self._plugin, self._stack = trainer, plugin, stack
        self._is_fit = trainer.state.fn == TrainerFn.FITTING and not internals.is_only_tuning(
            trainer
        )
        self._directory: str | None = None
        self._settings: dict[str, str] = {}
        self._restoration: contents.Restoration | None = None
        self._fitting: fitting.Fitting | None = None
        self._is_tuner_restoring = False
        self.saving: FitSaving | None = None
        internals.callbacks_of(trainer).insert(0, self)
        stack.callback(self._leave)
        self._wrap("read", self._read)
        self._wrap("restore_for_tuner", self._restore_for_tuner)
        for seam in ("restore_model", "restore_training"):
            self._wrap(seam, functools.partial(self._restore, seam))
        for seam in fitting.SEAMS:
            self._wrap(seam, functools.partial(self._call_fitting, seam))

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Comes before ModelCheckpoint's, which would settle on the logger's new version."""
        savers, plugin = contents.savers_of(trainer), self._plugin
        if self._is_fit:
            refusals.check_fit(trainer, plugin.options)
        if orders():
            require(savers or not self._is_fit, "This fit saves nothing that could be resumed.")
            for saver in savers:
                saver.dirpath = str(stand_in_for(saver.dirpath))
        if unset := [saver for saver in savers if saver.dirpath is None]:
            fit_id = plugin.identity_for(pl_module)
            found = dirpath.default_directory(trainer, fit_id) if trainer.is_global_zero else ""
            found = trainer.strategy.broadcast(found)
            for saver in unset:
                saver.dirpath = found
            plugin.defaulted += unset
        if savers:
            chosen = [saver for saver in savers if saver not in plugin.defaulted]
            self._directory = trainer.strategy.broadcast(
                dirpath.normalize((chosen or savers)[0].dirpath)
            )
            warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.saving:
            self.saving.note_build()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.saving and not trainer.sanity_checking:
            self.saving.note_validation_start()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if self.saving:
            self.saving.cycle.exactness.note_batch(batch)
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
        if self.saving and not self._plugin.earlier_fits and not position.is_paused(trainer):
            identity.note_run(self._places, self._first_weights, resume_plan.limits_of(trainer))

    def _read(self, stock: Any, asked: Any = None, weights_only: bool | None = None) -> None:
        trainer = self._trainer
        if self._is_tuner_restoring:
            stock(asked, weights_only)
            return
        if self._is_fit and self._directory and not trainer.fast_dev_run:
            plan = self._open(None if orders() else asked, self._directory)
        else:
            source = (
                resume_plan.resolve_ckpt_path(trainer, asked, self._directory)
                if asked or self._is_fit
                else None
            )
            plan = resume_plan.ResumePlan(source, is_asked_for=True)
        if isinstance(plan.source, mp.Checkpoint) and not plan.is_already_done:
            for_fit = trainer.state.fn == TrainerFn.FITTING
            self._restoration = contents.Restoration(trainer, plan.source, for_fit=for_fit)
            self._restoration.load()
        elif isinstance(plan.source, mp.Checkpoint):
            self._skip_finished_fit(plan.source)
            stock(None)
        else:
            stock(plan.source, weights_only)
            self._check_stock_file(plan)
        if self.saving:
            self.saving.names.steps.update(plan.names)
            self.saving.record |= {
                "settings": self._settings,
                "began_at": without_secrets(plan.began_at),
                "earlier_fits": list(self._plugin.earlier_fits),
            }
        if self._is_fit and (self.saving or self._restoration):
            self._fitting = fitting.Fitting(trainer, plan, self._restoration, self.saving)

    def _open(self, asked: Any, directory: str) -> resume_plan.ResumePlan:
        trainer, plugin = self._trainer, self._plugin
        self.saving = FitSaving(trainer, plugin.options, directory, self._stack)
        if trainer.strategy.restore_checkpoint_after_setup:  # `on_fit_start` is over by now.
            self.saving.note_build()
        if plugin.defaulted and trainer.is_global_zero:
            fit_id = plugin.identity_for(trainer.lightning_module)
            dirpath.mark(str(plugin.defaulted[0].dirpath), fit_id)
        self._settings = resume_plan.settings_of(trainer)
        self._places = [directory, *map(dirpath.normalize, filter(None, [plugin.options.mirror]))]
        self._first_weights = sketch_weights(trainer.lightning_module)
        newest = resume_plan.newest_intact(trainer, self.saving.cycle)
        if newest and contents.is_ours(newest):
            # Followers delete by the last writer's pins, even if that one trained nothing.
            self.saving.cycle.writer.pin(file_names.record_of(newest)["names"].values())
        plan = resume_plan.choose(
            trainer, asked, directory, newest, self._settings, plugin.earlier_fits
        )
        if newest and plan.changes:
            allowances = self.saving.cycle.exactness.allowances
            plan.allowances = resume_plan.refuse_unallowed(newest.path, plan.changes, allowances)
        if newest and asked is None and not plugin.earlier_fits:
            resume_plan.refuse_second_model(trainer, self._places, self._first_weights)
        return plan

    def _check_stock_file(self, plan: resume_plan.ResumePlan) -> None:
        path, loaded = internals.loaded(self._trainer)
        if loaded and not plan.is_asked_for:
            resume_plan.refuse_other_stock_run(self._trainer, str(path), loaded, self._settings)

    def _skip_finished_fit(self, newest: mp.Checkpoint) -> None:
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
        ours, self._is_tuner_restoring = internals.loaded(self._trainer), True
        try:
            stock(*args, **keywords)
        finally:
            self._is_tuner_restoring = False
            internals.set_loaded(self._trainer, *ours)

    def _call_fitting(self, seam: str, stock: Any, *args: Any) -> None:
        # A finder runs the loops for its trials without the trainer's callbacks.
        if self._fitting and self in internals.callbacks_of(self._trainer):
            getattr(self._fitting, seam)(stock, *args)
        else:
            stock(*args)

    def _wrap(self, seam: str, wrapper: Any) -> None:
        self._stack.enter_context(internals.wrapped(self._trainer, seam, wrapper))

    def _leave(self) -> None:
        with suppress(ValueError):
            internals.callbacks_of(self._trainer).remove(self)
