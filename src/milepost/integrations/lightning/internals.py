"""Every private member of Lightning that Milepost relies on, and the check that they are there.

Methods are replaced on one trainer's own objects, and for one call. Only `hooks_watched` and
`extend_load_from_checkpoint` change Lightning itself. It has two package names, each with classes
of its own, so nothing is imported from it by name: `host` finds a module, and `is_a` a class.
"""

from __future__ import annotations

import functools
import importlib
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from milepost.integrations.common import replaced, require_attributes, wrapping
from milepost.runtime.signals import is_main_thread

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.utilities import CombinedLoader

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_SEAMS = {
    # Our name for it: its owner and its name.
    "read": ("connector", "resume_start"),
    "restore_model": ("connector", "restore_model"),
    "restore_training": ("connector", "restore_training_state"),
    "restore_for_tuner": ("connector", "restore"),
    "train": ("fit", "run"),
    "make_loaders": ("fit", "setup_data"),
    "before_first_opening": ("fit", "_load_combined_loader_states"),
    "start_training": ("fit", "on_run_start"),
    "start_epoch": ("fit", "on_advance_start"),
    "open_epoch": ("epoch", "on_run_start"),
    "make_validation_loaders": ("validation", "setup_data"),
    "end_batch": ("epoch", "on_advance_end"),
    "end_epoch": ("fit", "on_advance_end"),
    "end_training": ("fit", "on_run_end"),
    "exists": ("saver", "file_exists"),
    "link": ("saver", "_link_checkpoint"),
    "may_remove": ("saver", "_should_remove_checkpoint"),
}
_SAVER_STATE = (
    *("_last_global_step_saved", "_last_checkpoint_saved"),
    *("_defer_save_until_validation", "current_score"),
)
"""What a ModelCheckpoint decides by, and doesn't restore."""
_ATTRIBUTES = {
    "connector": "_ckpt_path _loaded_checkpoint _parse_ckpt_path dump_checkpoint",
    "fit": "_combined_loader _data_fetcher _last_train_dl_reload_epoch",
    "epoch": "_results _should_accumulate _num_ready_batches_reached",
    "validation": "_combined_loader _last_val_dl_reload_epoch",
    "logging": "_first_loop_iter",
}
_REDUCTIONS = (torch.mean, torch.sum, torch.max, torch.min, sum, max, min)


def _owners(trainer: Any) -> dict[str, Any]:
    return {
        "connector": getattr(trainer, "_checkpoint_connector", None),
        "fit": trainer.fit_loop,
        "epoch": trainer.fit_loop.epoch_loop,
        "validation": trainer.fit_loop.epoch_loop.val_loop,
        "logging": getattr(trainer, "_logger_connector", None),
    }


def host(value: object, module: str = "") -> Any:
    """Returns a module of the package that an object is built on, such as "utilities.data"."""
    homes = (base.__module__ for base in type(value).__mro__)
    package = next(one for home in homes for one in _PACKAGES if home.startswith(f"{one}."))
    return importlib.import_module(f"{package}.{module}".rstrip("."))


def is_a(value: object, *names: str) -> bool:
    """Whether an object is an instance of one of Lightning's classes with these names."""
    return any(base.__name__ in names and is_lightnings(base) for base in type(value).__mro__)


def is_lightnings(definition: object) -> bool:
    """Whether Lightning itself defines this class or function."""
    home = str(getattr(definition, "__module__", ""))
    return home.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric."))


def check_internals(trainer: pl.Trainer) -> None:
    """Raises UsageError if this Lightning lacks one of the private members."""
    owners, tested = _owners(trainer), f"{host(trainer).__name__.partition('.')[0]} 2.6"
    for key, names in [*_ATTRIBUTES.items(), *_SEAMS.values()]:
        owner = owners.get(key, host(trainer, "callbacks").ModelCheckpoint)
        require_attributes(owner, names.split(), tested=tested)


def wrapped(
    owner: pl.Trainer | ModelCheckpoint, seam: str, wrapper: Any
) -> AbstractContextManager[None]:
    """Within the block, `wrapper` is called in a method's place, with that method first."""
    key, name = _SEAMS[seam]
    return wrapping(owner if key == "saver" else _owners(owner)[key], name, wrapper)


@contextmanager
def hooks_watched(trainer: pl.Trainer, on_callbacks: Any, on_module: Any) -> Iterator[None]:
    """Within the block, these two wrap each call of a callback's or a module's hook.

    Each gets the stock function, and then its arguments: the trainer, which may be another of this
    one's package, the hook's name and the hook's own. Unlike a callback, they come both before and
    after all others, and the trainer's list of callbacks stays the user's.
    """
    calls = host(trainer, "trainer.call")
    with (
        wrapping(calls, "_call_callback_hooks", on_callbacks),
        wrapping(calls, "_call_lightning_module_hook", on_module),
    ):
        yield


@contextmanager
def without_saving_hooks(trainer: pl.Trainer) -> Iterator[None]:
    """Within the block, a `dump` calls no `on_save_checkpoint`."""
    with (
        replaced(host(trainer, "trainer.call"), "_call_callbacks_on_save_checkpoint", _nothing),
        replaced(trainer.lightning_module, "on_save_checkpoint", _nothing),
    ):
        yield


def _nothing(*_: object) -> None:
    pass


def extend_load_from_checkpoint(
    package: str, read: Callable[..., dict[str, Any]], check: Callable[..., None]
) -> None:
    """Has `read` wrap the loading of a path, and `check` see what a module is to be built from."""
    saving: Any = importlib.import_module(f"{package}.core.saving")
    load, build = getattr(saving, "pl_load", None), getattr(saving, "_load_state", None)
    if not (load and build) or build.__module__ == __name__:
        return

    def check_and_build(cls: Any, checkpoint: dict[str, Any], *args: Any, **keywords: Any) -> Any:
        check(cls, checkpoint, keywords)
        return build(cls, checkpoint, *args, **keywords)

    saving.pl_load, saving._load_state = functools.partial(read, load), check_and_build


# Settings that Lightning doesn't show


def is_only_tuning(trainer: pl.Trainer) -> bool:
    """A Tuner calls `fit` with a callback that ends it before it trains."""
    return any(getattr(callback, "_early_exit", False) for callback in callbacks_of(trainer))


def remove_sigterm_handler(trainer: Any) -> None:
    """Puts the script's handler back. Lightning's would end the other ranks before they save."""
    handlers = getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", None)
    if handlers and is_main_thread():
        is_lightnings = getattr(handlers[-1], "__self__", None) is trainer._signal_connector
        signal.signal(signal.SIGTERM, signal.SIG_DFL if is_lightnings else handlers[-1])


def callbacks_of(trainer: Any) -> list[pl.Callback]:
    """Returns the trainer's callbacks, an attribute that Lightning's annotations leave out."""
    callbacks: list[pl.Callback] = trainer.callbacks
    return callbacks


def uploads_checkpoints(logger: object) -> bool:
    """Returns whether a logger does anything with a file that has just been saved."""
    hook = getattr(type(logger), "after_save_checkpoint", None)
    if is_lightnings(hook):
        return bool(getattr(logger, "_log_model", getattr(logger, "_log_model_checkpoints", False)))
    return hook is not None


def handles_files_itself(saver: ModelCheckpoint) -> bool:
    """Whether a subclass overrides one of the methods that save or remove, or a hook that does."""
    own = (name for base in type(saver).__mro__ if not is_lightnings(base) for name in vars(base))
    return any(name.startswith(("_save", "_remove", "_update", "_link", "on_")) for name in own)


def is_plain_io(io: object) -> bool:
    """Whether a CheckpointIO only calls `torch.save`, at once or on a thread."""
    inner = getattr(io, "checkpoint_io", io) if type(io).__name__ == "AsyncCheckpointIO" else io
    return inner is None or (
        type(inner).__name__ == "TorchCheckpointIO" and is_lightnings(type(io))
    )


def saver_state(saver: ModelCheckpoint) -> list[Any]:
    """Returns what a ModelCheckpoint decides by, and leaves out of its own `state_dict`."""
    return [getattr(saver, name, None) for name in _SAVER_STATE]


def restore_saver_state(saver: ModelCheckpoint, state: list[Any]) -> None:
    """Puts back what `saver_state` returned."""
    vars(saver).update(zip(_SAVER_STATE, state, strict=True))


# The checkpoint that Lightning builds and restores


def dump(trainer: Any) -> dict[str, Any]:
    """Returns the dict that the stock trainer would save now. This calls `on_save_checkpoint`."""
    dumped: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    return dumped


def ckpt_path_deferred(trainer: Any) -> AbstractContextManager[None]:
    """Lightning would settle `ckpt_path` before the directory is known and the ranks are up."""
    connector = trainer._checkpoint_connector
    return replaced(connector, "_parse_ckpt_path", _LaterChoice(connector))


def defer_for_evaluations(trainer: Any) -> None:
    """As `ckpt_path_deferred`, for good, so that "best" and "last" work in a new process too."""
    connector = trainer._checkpoint_connector
    connector._parse_ckpt_path = _LaterChoice(connector)


class _LaterChoice:
    def __init__(self, connector: Any) -> None:
        self._connector = connector

    def __call__(self, state_fn: Any, ckpt_path: Any, **facts: bool) -> Any:
        connector = self._connector
        is_unknown = not getattr(connector.trainer.checkpoint_callback, "best_model_path", True)
        if state_fn == "fit" or (ckpt_path in ("best", "last") and is_unknown):
            return ckpt_path
        return type(connector)._parse_ckpt_path(connector, state_fn, ckpt_path, **facts)


def stock_ckpt_path(trainer: Any, asked: Any) -> Any:
    """The file that the stock trainer would load for this `ckpt_path`."""
    connector = trainer._checkpoint_connector
    return type(connector)._parse_ckpt_path(connector, trainer.state.fn, asked, True, True)


def loaded(trainer: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the path and the dict of the checkpoint that Lightning is about to restore."""
    return trainer.ckpt_path, trainer._checkpoint_connector._loaded_checkpoint


def set_loaded(trainer: Any, path: Any, checkpoint: dict[str, Any]) -> None:
    """Makes Lightning restore this, as if it had read it from that path."""
    connector = trainer._checkpoint_connector
    connector._ckpt_path, connector._loaded_checkpoint = path, checkpoint


def as_if_not_resumed(stock: Any, trainer: Any, *arguments: Any) -> Any:
    """Calls a method that would treat the file at `ckpt_path` differently from the others."""
    with replaced(trainer._checkpoint_connector, "_ckpt_path", None):
        return stock(trainer, *arguments)


def restore_all(trainer: Any) -> None:
    """Has Lightning restore the module, data, callbacks and loops from what `set_loaded` gave."""
    connector = trainer._checkpoint_connector
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_training_state()
    connector._loaded_checkpoint = {}


# The loops


def clear_restart_flags(trainer: Any) -> None:
    """Lightning guesses at where a restored loop was, and skips or repeats steps to suit."""
    for key in ("fit", "epoch", "validation"):
        end_iteration(_owners(trainer)[key])


def end_iteration(loop: Any) -> None:
    """Tells one loop that it is no longer restarting. Lightning 2.4 has only a flag for that."""
    loop._restarting = False
    getattr(loop, "on_iteration_done", int)()


def end_stochastic_averaging(trainer: Any) -> None:
    """That callback's last hook undoes what it did in an epoch that an earlier process has run."""
    for callback in callbacks_of(trainer):
        if is_a(callback, "StochasticWeightAveraging"):
            vars(callback).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)


def is_accumulating(trainer: Any) -> bool:
    """Returns whether the last batch's gradients still wait for an optimizer's step."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return bool(is_automatic and trainer.fit_loop.epoch_loop._should_accumulate())


def has_used_all_batches(trainer: Any) -> bool:
    """Returns whether this epoch has taken all of its batches."""
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def is_in_an_epochs_last_hook(trainer: pl.Trainer) -> bool:
    """Where the stock trainer saves by default."""
    epochs = trainer.fit_loop.state_dict()["epoch_progress"]["total"]
    return trainer.is_last_batch and bool(epochs["processed"] == epochs["completed"] + 1)


def training_loaders(trainer: Any) -> CombinedLoader:
    """Returns the training loaders as Lightning combines them, or None before they are made."""
    combined: CombinedLoader = trainer.fit_loop._combined_loader
    return combined


def validation_loaders(trainer: Any) -> list[Any]:
    """Returns each validation loader, or none before they are made."""
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def has_persistent_workers(loader: Any) -> bool:
    """Returns whether a loader's persistent workers have been started."""
    is_persistent = getattr(loader, "persistent_workers", False)
    return is_persistent and getattr(loader, "_iterator", None) is not None


def loaders_epochs(trainer: Any) -> tuple[float, float]:
    """The epochs in which the training loaders and the validation loaders were last made."""
    loop = trainer.fit_loop
    return loop._last_train_dl_reload_epoch, loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def as_in_epoch(trainer: pl.Trainer, epoch: int) -> AbstractContextManager[None]:
    """Within the block, this is the `current_epoch` that the user's code sees."""
    return replaced(trainer.fit_loop.epoch_progress.current, "completed", epoch)


def remake_loaders(trainer: Any, epoch: float, *, for_validation: bool) -> None:
    """Asks the user's code for the loaders, as in that earlier epoch."""
    loop = trainer.fit_loop.epoch_loop.val_loop if for_validation else trainer.fit_loop
    loop._combined_loader, trainer.validating = None, for_validation
    with as_in_epoch(trainer, int(max(epoch, 0))):
        loop.setup_data()
    trainer.training = True
    if for_validation and math.isinf(epoch):  # They were made for the sanity check alone.
        loop._last_val_dl_reload_epoch = epoch


# What `self.log` has added up in this epoch


def logged_sums(trainer: Any) -> dict[str, Any]:
    """Returns what `self.log` has added up in this training epoch, as plain values and tensors."""
    sums = {}
    for key, entry in trainer.fit_loop.epoch_loop._results.items():
        meta, sync = dict(vars(entry.meta)), entry.meta.sync
        if entry.has_reset or sync.group is not None:
            continue
        del meta["_sync"]
        meta["reduce_fx"] = _REDUCTIONS.index(meta["reduce_fx"])
        names = ("value", "cumulated_batch_size", "_forward_cache") if entry.is_tensor else ()
        values = {name: getattr(entry, name, None) for name in names}
        sums[key] = {
            "meta": meta,
            "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
            "values": {name: v.detach() for name, v in values.items() if v is not None},
        }
    return sums


def restore_logged_sums(trainer: Any, sums: dict[str, Any]) -> None:
    """Puts back what `logged_sums` returned, so that the epoch's means cover all of it."""
    metrics = dict(trainer.lightning_module.named_modules())
    result = host(trainer, "trainer.connectors.logger_connector.result")
    for key, saved in sums.items():
        reduction = _REDUCTIONS[saved["meta"]["reduce_fx"]]
        meta = result._Metadata(**saved["meta"] | {"reduce_fx": reduction})
        meta.sync = result._Sync(fn=trainer.strategy.reduce, **saved["sync"])
        values = saved["values"] or {"value": metrics.get(meta.metric_attribute)}
        if values["value"] is not None:
            entry = result._ResultMetric(meta, is_tensor=bool(saved["values"]))
            vars(entry).update(values, _update_count=1)
            trainer.fit_loop.epoch_loop._results[key] = entry
    trainer._logger_connector._first_loop_iter = False  # Or the next `self.log` would reset them.


def count_batches_in_floats(trainer: Any) -> None:
    """Lightning averages the ranks' counts of samples as integers, which rounds them down."""
    for entry in trainer._results.values():
        if torch.is_tensor(count := getattr(entry, "cumulated_batch_size", None)):
            entry.cumulated_batch_size = count.float()


def metric_state(metric: Any) -> dict[str, Any]:
    """A torchmetrics metric leaves its running state out of its `state_dict`."""
    return {**metric.metric_state, "_update_count": metric.update_count}


def restore_metric_state(metric: Any, state: dict[str, Any]) -> None:
    """Puts back what `metric_state` returned, and drops the metric's cached result."""
    for name, value in (state | {"_computed": None}).items():
        setattr(metric, name, value)
