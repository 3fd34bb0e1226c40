"""The Trainer, and the mixin for other subclasses of Lightning's."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl

from milepost.integrations.hosting import Options
from milepost.integrations.lightning import directory, names, origin, private, refusals
from milepost.integrations.lightning.session import Memory, Session
from milepost.integrations.lightning.state import contents, hyperparameters


class Resumable(private.Running):
    """Gives a Lightning Trainer Milepost's checkpoints. Put it first among the bases.

    It takes a Checkpointer's keywords `every`, `keep`, `overlap`, `memory`, `mirror`, `log` and
    `stall_timeout`.
    """

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        options = Options.take_from(keywords)
        refusals.check_package(self)
        refusals.check_strategy(keywords.get("strategy", "auto"))
        super().__init__(*args, **keywords)
        refusals.check_strategy(self.strategy)
        private.check_host(self)
        self._milepost = Memory(options)
        self._session: Session | None = None
        private.leave_paths_to_us(self)

    def fit(self: Any, model: pl.LightningModule, *args: Any, **keywords: Any) -> None:
        refusals.check_package(model)
        is_tuning = private.is_only_tuning(self)
        # Both are noted here, since a strategy may run all the rest in other processes.
        command = self._milepost.command_for(model) if hasattr(model, "hparams") else None
        directory.script.is_within_fit = True
        super().fit(model, *args, **keywords)  # type: ignore[misc]
        directory.script.is_within_fit = False
        if command and not is_tuning:
            directory.script.note_finished(self, command)
            self._milepost.earlier_fits.append(origin.limits_of(self))

    def save_checkpoint(self: Any, filepath: Any, *args: Any, **keywords: Any) -> None:
        """Writes Lightning's own file, unless it is a ModelCheckpoint that asks."""
        saving = self._session and self._session.saving
        if saving and saving.names.claim(filepath):
            return
        if self.is_global_zero and names.is_link(filepath):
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
    checkpoint = names.find(path)
    return contents.read_for_a_new_module(checkpoint, map_location) if checkpoint else None


Resumable.__init__.__signature__ = _signature()  # type: ignore[attr-defined]
Resumable.fit.__signature__ = inspect.signature(pl.Trainer.fit)  # type: ignore[attr-defined]
private.extend_load_from_checkpoint(_read_for_a_new_module, hyperparameters.require_given)
