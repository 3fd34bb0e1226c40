"""Milepost's part in one call of `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

import functools
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

import milepost as mp
from milepost.checkpoint import DirectoryView
from milepost.errors import require
from milepost.integrations.common import Options, unsealed_step, wrapping
from milepost.integrations.lightning import dirpath, fitting, host_files, internals, resume_plan
from milepost.integrations.lightning.fit_saving import FitSaving
from milepost.integrations.lightning.state import contents, loaders, position
from milepost.integrations.patching import patch
from milepost.lifecycle import identity
from milepost.log import Logger
from milepost.runtime.allowances import DATA
from milepost.runtime.check_orders import orders, stand_in_for
from milepost.scrubbing import without_secrets
from milepost.storage import locate
from milepost.tensors.sketches import sketch_weights

if TYPE_CHECKING:
    import lightning.pytorch as pl

logger = Logger(__name__)

_sessions: dict[int, Session] = {}
"""By the id of their trainers, which are to stay fit to be copied and pickled."""


@dataclass
class PluginState:
    """What a trainer keeps from one call to the next."""

    options: Options
    is_patched: bool = False
    fit_id: dirpath.FitIdentity | None = None
    defaulted: list[Any] = field(default_factory=list)
    """The callbacks that were given no `dirpath`."""
    earlier_fits: list[Any] = field(default_factory=list)

    def identity_for(self, module: pl.LightningModule) -> dirpath.FitIdentity:
        self.fit_id = self.fit_id or dirpath.FitIdentity(module)
        return self.fit_id

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.is_patched:  # A strategy has spawned this process, which may not have called it.
            patch()


class Session:
    """Wraps Lightning's methods until `stack` closes.

    A method that has a hook's name is called before the trainer's callbacks are.
    """

    def __init__(self, trainer: pl.Trainer, plugin: PluginState, stack: ExitStack) -> None:
        internals.check_internals(trainer)
        self._trainer, self._plugin, self._stack = trainer, plugin, stack
        self._is_fit = trainer.state.fn == "fit" and not internals.is_only_tuning(trainer)
        self._directory: str | None = None
        self._settings: dict[str, str] = {}
        self._restoration: contents.Restoration | None = None
        self._fitting: fitting.Fitting | None = None
        self._callbacks: list[Any] | None = None
        self._is_tuner_restoring = False
        self._within_a_stand_in = stack.enter_context(ExitStack())
        self.saving: FitSaving | None = None
        _sessions[id(trainer)] = self
        stack.callback(_sessions.pop, id(trainer))
        stack.enter_context(
            internals.hooks_watched(trainer, self._call_callbacks, self._call_module)
        )
        self._wrap("read", self._read)
        if self._is_fit:
            self._wrap("restore_for_tuner", self._restore_for_tuner)
            for seam in fitting.SEAMS:
                self._wrap(seam, functools.partial(self._call_fitting, seam))

    @staticmethod
    def of(trainer: pl.Trainer) -> Session | None:
        """Returns the session that a trainer is in, if any."""
        return _sessions.get(id(trainer))

    def _call_callbacks(self, stock: Any, trainer: Any, /, *given: Any, **named: Any) -> Any:
        hook = given[0] if given and trainer is self._trainer else ""
        if hook == "setup":
            self._callbacks = internals.callbacks_of(trainer)
        if not hook or self._is_in_a_trial:
            return stock(trainer, *given, **named)
        if own := getattr(self, hook, None):
            own(trainer, trainer.lightning_module, *given[1:])
        files = self.saving.files if self.saving else None
        if files and files.awaits_its_save:
            is_users = hook == "on_validation_start"  # `validation_step` follows.
            if is_users or contents.has_callback_hook(trainer, hook):
                files.note_users_code()
        result = stock(trainer, *given, **named)
        if files:
            files.flush()
        return result

    def _call_module(self, stock: Any, trainer: Any, /, *given: Any, **named: Any) -> Any:
        if self.saving and self.saving.files.awaits_its_save and trainer is self._trainer and given:
            hook = given[0]
            if hook != "on_save_checkpoint" and contents.has_own(trainer.lightning_module, hook):
                self.saving.files.note_users_code()
        return stock(trainer, *given, **named)

    @property
    def _is_in_a_trial(self) -> bool:
        """A finder runs the loops for its trials with another list of callbacks."""
        return internals.callbacks_of(self._trainer) is not self._callbacks

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        """Comes before ModelCheckpoint's, which would settle on the logger's new version."""
        savers, plugin = contents.savers_of(trainer), self._plugin
        if trainer.fast_dev_run:
            return
        for name in ("every", "keep", "mirror") if self._is_fit and not savers else ():
            require(
                not getattr(plugin.options, name),
                f"{name}= needs a ModelCheckpoint, for its dirpath. Add one, or drop "
                "enable_checkpointing=False. With save_top_k=0 it saves nothing of its own.",
            )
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
            if DirectoryView(locate(self._directory)).has_been_written():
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

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *batch: Any) -> None:
        """A rank that a `Loader` has no samples for gets a stand-in, which mustn't be scored."""
        if trainer.world_size == 1:
            return
        given = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loader = loaders.flattened(trainer, given)[batch[2] if batch[2:] else 0]
        if isinstance(loader, mp.Loader):
            self._within_a_stand_in.callback(internals.count_batches_in_floats, trainer)
        if isinstance(loader, mp.Loader) and not loader.examples:
            states, stack = position.metric_states(pl_module), self._within_a_stand_in
            stack.callback(position.restore_metric_states, pl_module, states, pl_module.device)
            stack.enter_context(wrapping(pl_module, "log", _log_without_weight))

    def on_validation_batch_end(self, *_: Any) -> None:
        self._within_a_stand_in.close()
        if self.saving:
            self.saving.cycle.stopwatch.note_progress()

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders.rewind(loaders.flattened(trainer, trainer.val_dataloaders))
        if self.saving and not trainer.sanity_checking:
            self.saving.note_validation_end()

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders.rewind(loaders.flattened(trainer, trainer.test_dataloaders))

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders.rewind(loaders.flattened(trainer, trainer.predict_dataloaders))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.saving and not self._plugin.earlier_fits and not position.is_paused(trainer):
            identity.note_run(self._places, self._first_weights, resume_plan.limits_of(trainer))

    def _read(self, stock: Any, asked: Any = None, *rest: Any, **keywords: Any) -> None:
        trainer = self._trainer

        def read_file(path: Any) -> None:
            stock(path, *rest, **keywords)

        if self._is_tuner_restoring:
            return read_file(asked)
        if self._is_fit and self._directory:
            plan = self._open(None if orders() else asked, self._directory)
        elif asked or trainer.state.fn == "fit":
            plan = resume_plan.resolve_ckpt_path(trainer, asked, self._directory)
        else:
            plan = resume_plan.ResumePlan(is_asked_for=True)
        if not isinstance(source := plan.source, mp.Checkpoint):
            source = host_files.read_or_find(source, read_file)
        if not isinstance(source, mp.Checkpoint):
            self._check_stock_file(plan)
        elif plan.is_already_done:
            self._skip_finished_fit(source, is_its_own=not plan.is_newest)
            read_file(None)
        else:
            path, for_fit = plan.path or str(source.path), trainer.state.fn == "fit"
            self._restoration = contents.Restoration(
                trainer, source, path, read_file, for_fit=for_fit
            )
            self._restoration.load()
            for seam in ("restore_model", "restore_training"):
                self._wrap(seam, functools.partial(self._restore, seam))
            # Lightning spares the file that a user has named, and an undisturbed run spares none.
            for saver in () if plan.path else contents.savers_of(trainer):
                spared = internals.wrapped(saver, "may_remove", internals.as_if_not_resumed)
                self._stack.enter_context(spared)
        if self.saving:
            self.saving.files.steps.update(plan.names)
            self.saving.files.links.update(plan.links)
            self.saving.record |= {
                "settings": self._settings,
                "began_at": without_secrets(plan.began_at),
                "earlier_fits": list(self._plugin.earlier_fits),
                "earlier_steps": plan.earlier_steps,
            }
        if self._is_fit and (self.saving or self._restoration):
            self._fitting = fitting.Fitting(trainer, plan, self._restoration, self.saving)
        return None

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
            record = host_files.record_of(newest)
            self.saving.cycle.writer.pin({*record["names"].values(), *record["earlier_steps"]})
        unsealed = unsealed_step(self.saving.cycle)
        plan = resume_plan.choose(
            trainer, asked, directory, newest, self._settings, plugin.earlier_fits, unsealed
        )
        if newest and plan.changes:
            allowances = self.saving.cycle.exactness.allowances
            plan.allowances = resume_plan.refuse_unallowed(newest.path, plan.changes, allowances)
        if plan.may_change_data:
            given = plan.allowances or self.saving.cycle.exactness.allowances
            plan.allowances = replace(given, names=given.names | {DATA})
        if newest and asked is None and not plugin.earlier_fits:
            resume_plan.refuse_second_model(trainer, self._places, self._first_weights)
        return plan

    def _check_stock_file(self, plan: resume_plan.ResumePlan) -> None:
        path, loaded = internals.loaded(self._trainer)
        if loaded and not plan.is_asked_for:
            resume_plan.refuse_other_stock_run(self._trainer, str(path), loaded, self._settings)

    def _skip_finished_fit(self, last: mp.Checkpoint, *, is_its_own: bool) -> None:
        """An earlier start has finished this call of `fit`, and begun another."""
        if not is_its_own:
            logger.inexact(
                "An earlier start finished this call of fit and began another, so this one trains "
                "nothing. Until that later call, the model has the weights of %s, if they fit it.",
                last.path,
            )
        with suppress(mp.MismatchError):
            last.restore({"model": self._trainer.lightning_module})
        saved = contents.read(last, "").get("callbacks", {})
        for saver in contents.savers_of(self._trainer):
            if saver.state_key in saved:
                saver.load_state_dict(saved[saver.state_key])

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
        if self._fitting and not self._is_in_a_trial:
            getattr(self._fitting, seam)(stock, *args)
        else:
            stock(*args)

    def _wrap(self, seam: str, wrapper: Any) -> None:
        self._stack.enter_context(internals.wrapped(self._trainer, seam, wrapper))


def _log_without_weight(log: Any, name: str, value: Any, *rest: Any, **keywords: Any) -> None:
    """The call is still made, since the ranks reduce each name together."""
    is_sum = keywords.get("reduce_fx") in ("sum", sum, torch.sum) and not hasattr(value, "compute")
    log(name, value * 0 if is_sum else value, *rest, **keywords | {"batch_size": 0})
