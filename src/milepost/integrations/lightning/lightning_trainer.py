"""The Trainer, and the mixin for other subclasses of Lightning's."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers.logger import DummyLogger

from milepost.integrations.common import Options
from milepost.integrations.lightning import dirpath, file_names, internals, refusals, resume_plan
from milepost.integrations.lightning.session import PluginState, Session
from milepost.integrations.lightning.state import contents, hyperparameters
from milepost.runtime.check_orders import orders


class Resumable(internals.RunWrapper):
    """Gives a Lightning Trainer Milepost's checkpoints. Put it first among the bases.

    It takes a Checkpointer's keywords `every`, `keep`, `overlap`, `memory`, `mirror`, `log`,
    `stall_timeout`, `allow_change` and `exact`.
    """

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        options = Options.take_from(keywords)
        refusals.check_package(self)
        refusals.check_strategy(keywords.get("strategy", "auto"))
        super().__init__(*args, **keywords)
        if orders() and self.loggers:
            self.loggers = [DummyLogger()]
        refusals.check_strategy(self.strategy)
        internals.check_internals(self)
        self._milepost = PluginState(options)
        self._session: Session | None = None
        internals.defer_ckpt_path(self)

    def fit(self: Any, model: pl.LightningModule, *args: Any, **keywords: Any) -> None:
        refusals.check_package(model)
        is_tuning = internals.is_only_tuning(self)
        # Both are noted here, since a strategy may run all the rest in other processes.
        fit_id = self._milepost.identity_for(model) if hasattr(model, "hparams") else None
        dirpath.marker_cleanup.is_within_fit = True
        super().fit(model, *args, **keywords)  # type: ignore[misc]
        dirpath.marker_cleanup.is_within_fit = False
        if fit_id and not is_tuning:
            dirpath.marker_cleanup.note_finished(self, fit_id)
            self._milepost.earlier_fits.append(resume_plan.limits_of(self))

    def save_checkpoint(self: Any, filepath: Any, *args: Any, **keywords: Any) -> None:
        """Writes Lightning's own file, unless it is a ModelCheckpoint that asks."""
        saving = self._session and self._session.saving
        if saving and saving.names.claim(filepath):
            return
        if self.is_global_zero and file_names.is_link(filepath):
            os.unlink(filepath)  # Or the file would land inside the folder that it leads to.
        super().save_checkpoint(filepath, *args, **keywords)  # type: ignore[misc]

    @contextmanager
    def _around_run(self: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_session", None)
            self._session = Session(self, self._milepost, stack)
            yield


class Trainer(Resumable, pl.Trainer):
    """Lightning's Trainer, with checked saves in the background and an exact resume by itself."""


def _signature() -> inspect.Signature:
    """Lightning's command line and its PL_TRAINER_* variables go by the constructor's."""
    stock = inspect.signature(pl.Trainer.__init__)
    ours = [
        inspect.Parameter(name, kind.KEYWORD_ONLY, default=kind.default, annotation=kind.annotation)
        for name, kind in inspect.signature(Options, eval_str=True).parameters.items()
    ]
    return stock.replace(parameters=[*stock.parameters.values(), *ours])


def _read_for_a_new_module(path: Any, map_location: Any) -> dict[str, Any] | None:
    checkpoint = file_names.find(path)
    return contents.read_for_a_new_module(checkpoint, map_location) if checkpoint else None


Resumable.__init__.__signature__ = _signature()  # type: ignore[attr-defined]
Resumable.fit.__signature__ = inspect.signature(pl.Trainer.fit)  # type: ignore[attr-defined]
internals.extend_load_from_checkpoint(_read_for_a_new_module, hyperparameters.require_left_out)
