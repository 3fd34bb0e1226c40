"""The Trainer, the mixin for other subclasses of Lightning's, and the same overrides for `patch`.

Each override takes the host's own method first, bound to the trainer.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import milepost as mp
from milepost.integrations.common import Options, import_host, replaced, wrapping
from milepost.integrations.lightning import dirpath, host_files, internals, resume_plan
from milepost.integrations.lightning.session import PluginState, Session
from milepost.integrations.lightning.state import contents, hyperparameters
from milepost.runtime.check_orders import orders

Stock = Callable[..., Any]


def _init(stock: Stock, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    plugin = PluginState(Options.take_from(keywords), is_patched=not isinstance(trainer, Resumable))
    vars(trainer).setdefault("_milepost", plugin)
    stock(*arguments, **keywords)
    if orders() and trainer.loggers:
        trainer.loggers = [internals.host(trainer, "loggers.logger").DummyLogger()]
    _extend_loading(internals.host(trainer).__name__)


def _fit(stock: Stock, trainer: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
    plugin = _plugin_of(trainer)
    if "_milepost_is_fitting" in vars(trainer):  # It is both patched and `Resumable`.
        stock(model, *arguments, **keywords)
        return
    is_tuning = internals.is_only_tuning(trainer)
    # Both are noted here, since a strategy may run all the rest in other processes.
    fit_id = plugin.identity_for(model) if hasattr(model, "hparams") else None
    dirpath.marker_cleanup.is_within_fit = True
    with replaced(trainer, "_milepost_is_fitting", True), internals.ckpt_path_deferred(trainer):
        stock(model, *arguments, **keywords)
    dirpath.marker_cleanup.is_within_fit = False
    if fit_id and not (is_tuning or trainer.fast_dev_run):
        dirpath.marker_cleanup.note_finished(trainer, fit_id)
        plugin.earlier_fits.append(resume_plan.limits_of(trainer))


def _run(stock: Stock, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """The method in which `fit`, `test` and the others do their work, in each rank's process."""
    if Session.of(trainer):
        return stock(*arguments, **keywords)
    with ExitStack() as stack:
        Session(trainer, _plugin_of(trainer), stack)
        return stock(*arguments, **keywords)


def _save_checkpoint(stock: Stock, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    """A file that a script saves by itself is the likeliest to be published, with its secrets."""

    def write(write: Stock, checkpoint: dict[str, Any], *rest: Any, **options: Any) -> None:
        write(hyperparameters.without_their_secrets(checkpoint), *rest, **options)

    is_taken = "save_checkpoint" in vars(trainer.strategy)  # `host_files` sees to that there.
    with nullcontext() if is_taken else wrapping(trainer.strategy, "save_checkpoint", write):
        stock(*arguments, **keywords)


def _plugin_of(trainer: Any) -> PluginState:
    plugin: PluginState = vars(trainer).setdefault("_milepost", PluginState(Options(), True))
    return plugin


OVERRIDES: dict[str, Stock] = {
    "__init__": _init,
    "fit": _fit,
    "_run": _run,
    "save_checkpoint": _save_checkpoint,
}


class Resumable:
    """Makes any subclass of Lightning's Trainer resumable. Put it first among the bases.

    It takes a Checkpointer's keywords `every`, `keep`, `overlap`, `memory`, `mirror`, `log`,
    `stall_timeout`, `allow_change` and `exact`.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        _init(super().__init__, self, *arguments, **keywords)
        internals.defer_for_evaluations(self)

    def fit(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        """Trains, from the newest intact checkpoint in `dirpath` if there is one."""
        _fit(super().fit, self, model, *arguments, **keywords)  # type: ignore[misc]

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """Writes the host's own file at once, in which each credential is None."""
        _save_checkpoint(super().save_checkpoint, self, *arguments, **keywords)  # type: ignore[misc]

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        return _run(super()._run, self, *arguments, **keywords)  # type: ignore[misc]


def trainer_on(package: str, module: str) -> Any:
    """Makes the Trainer for one of the host's package names, for the `module` that holds it."""
    stock = import_host(package).Trainer
    # Lightning's command line and its PL_TRAINER_* variables go by the signatures.
    signature = inspect.signature(stock.__init__)
    ours = [
        inspect.Parameter(name, kind.KEYWORD_ONLY, default=kind.default, annotation=kind.annotation)
        for name, kind in inspect.signature(Options, eval_str=True).parameters.items()
    ]

    class Trainer(Resumable, stock):  # type: ignore[valid-type, misc]
        """Lightning's Trainer, which saves in the background and resumes by itself, bit for bit."""

        __module__, __qualname__ = module, "Trainer"

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)

        def fit(self, model: Any, *arguments: Any, **keywords: Any) -> None:
            """Trains, from the newest intact checkpoint in `dirpath` if there is one."""
            super().fit(model, *arguments, **keywords)

    whole = signature.replace(parameters=[*signature.parameters.values(), *ours])
    # The mixin serves both packages, and keeps the annotations of the first that is imported.
    for kind in (Trainer,) if hasattr(Resumable.fit, "__signature__") else (Trainer, Resumable):
        vars(kind.__init__)["__signature__"] = whole
        vars(kind.fit)["__signature__"] = inspect.signature(stock.fit)
    _extend_loading(package)
    return Trainer


def _extend_loading(package: str) -> None:
    def read(stock: Stock, path: Any, map_location: Any = None, **options: Any) -> Any:
        found = host_files.find_unless_a_file(path) or host_files.read_or_find(
            path, lambda path: stock(path, map_location=map_location, **options)
        )
        is_ours = isinstance(found, mp.Checkpoint)
        return contents.read_for_a_new_module(found, map_location, package) if is_ours else found

    internals.extend_load_from_checkpoint(package, read, hyperparameters.require_left_out)
