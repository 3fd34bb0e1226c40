"""Every private member of Lightning that Milepost relies on, and the check that they are there.

Methods are replaced on one trainer's own objects. Only `extend_load_from_checkpoint` changes
Lightning itself.
"""

from __future__ import annotations

import functools
import inspect
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core import saving
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities import CombinedLoader

from milepost.integrations.common import require_attributes, require_methods
from milepost.runtime.signals import is_main_thread

TESTED = "lightning 2.6.6"

_CHOICE = "state_fn ckpt_path model_provided model_connected"
_SEAMS = {
    # Our name for it: its owner, its name and its parameters.
    "choose_path": ("connector", "_parse_ckpt_path", _CHOICE),
    "read": ("connector", "resume_start", "checkpoint_path weights_only"),
    "restore_model": ("connector", "restore_model", ""),
    "restore_training": ("connector", "restore_training_state", ""),
    "restore_for_tuner": ("connector", "restore", "checkpoint_path weights_only"),
    "train": ("fit", "run", ""),
    "make_loaders": ("fit", "setup_data", ""),
    "before_first_opening": ("fit", "_load_combined_loader_states", ""),
    "start_training": ("fit", "on_run_start", ""),
    "start_epoch": ("fit", "on_advance_start", ""),
    "open_epoch": ("epoch", "on_run_start", "data_fetcher"),
    "make_validation_loaders": ("validation", "setup_data", ""),
    "end_batch": ("epoch", "on_advance_end", "data_fetcher"),
    "end_epoch": ("fit", "on_advance_end", ""),
    "end_training": ("fit", "on_run_end", ""),
    "exists": ("saver", "file_exists", "filepath trainer"),
    "link": ("saver", "_link_checkpoint", "trainer filepath linkpath"),
    "remove": ("saver", "_remove_checkpoint", "trainer filepath"),
}
_SAVER_STATE = (
    *("_last_global_step_saved", "_last_checkpoint_saved"),
    *("_defer_save_until_validation", "current_score"),
)
"""What a ModelCheckpoint decides by, and doesn't restore."""
_ATTRIBUTES = {
    "connector": "_ckpt_path _loaded_checkpoint dump_checkpoint",
    "fit": "_combined_loader _data_fetcher _last_train_dl_reload_epoch on_iteration_done",
    "epoch": "_results _should_accumulate _num_ready_batches_reached",
    "validation": "_combined_loader _last_val_dl_reload_epoch",
    "logging": "_first_loop_iter",
    "saver": " ".join(_SAVER_STATE),
    "saving": "pl_load _load_state",
    "result": "_Metadata _Sync _ResultMetric",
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


def check_internals(trainer: pl.Trainer) -> None:
    """Raises UsageError if this Lightning lacks one of the private members, or has changed it."""
    require_methods(pl.Trainer, {"_run": "model ckpt_path weights_only"}, tested=TESTED)
    owners = _owners(trainer) | {"saver": ModelCheckpoint(), "saving": saving, "result": result}
    for key, names in _ATTRIBUTES.items():
        require_attributes(owners[key], names.split(), tested=TESTED)
    for key, name, parameters in _SEAMS.values():
        owner = type(owners[key])
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        require_methods(owner, {name: parameters.split(" ", is_static)[-1]}, tested=TESTED)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Within the block, `owner` has this attribute of its own, in place of any that it had."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextmanager
def wrapped(host: pl.Trainer | ModelCheckpoint, seam: str, wrapper: Any) -> Iterator[None]:
    """Within the block, `wrapper` is called in a method's place, with that method first."""
    key, name, _ = _SEAMS[seam]
    owner = host if key == "saver" else _owners(host)[key]
    with replaced(owner, name, functools.partial(wrapper, getattr(owner, name))):
        yield


class RunWrapper:
    """Calls `_around_run` around the method in which `fit`, `test` and the others do their work."""

    _around_run: Any

    def _run(self, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        with self._around_run():
            return super()._run(model, ckpt_path=ckpt_path, weights_only=weights_only)  # type: ignore[misc]


def extend_load_from_checkpoint(
    read: Callable[..., dict[str, Any] | None], check: Callable[..., None]
) -> None:
    """Has `read` try each path first, and `check` see what a module is about to be built from."""
    host: Any = saving
    if not all(hasattr(host, name) for name in _ATTRIBUTES["saving"].split()):
        return  # The Trainer will say so.
    load, build = host.pl_load, host._load_state

    def load_either(path: Any, map_location: Any = None, **options: Any) -> Any:
        return read(path, map_location) or load(path, map_location=map_location, **options)

    def check_and_build(cls: Any, checkpoint: dict[str, Any], *args: Any, **keywords: Any) -> Any:
        check(cls, checkpoint, keywords)
        return build(cls, checkpoint, *args, **keywords)

    host.pl_load, host._load_state = load_either, check_and_build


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
    """Returns whether a logger was made with `log_model`."""
    return bool(getattr(logger, "_log_model", False))


def own_file_handling(saver: ModelCheckpoint) -> list[str]:
    """The methods in which a subclass expects a checkpoint to be a file."""
    names = ("_save_checkpoint", "_remove_checkpoint")
    return [n for n in names if getattr(type(saver), n) is not getattr(ModelCheckpoint, n)]


def saver_state(saver: ModelCheckpoint) -> list[Any]:
    """Returns what a ModelCheckpoint decides by, and leaves out of its own `state_dict`."""
    return [getattr(saver, name) for name in _SAVER_STATE]


def restore_saver_state(saver: ModelCheckpoint, state: list[Any]) -> None:
    """Puts back what `saver_state` returned."""
    vars(saver).update(zip(_SAVER_STATE, state, strict=True))


# The checkpoint that Lightning builds and restores


def dump(trainer: Any) -> dict[str, Any]:
    """Returns the dict that the stock trainer would save now. This calls `on_save_checkpoint`."""
    dumped: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    return dumped


def defer_ckpt_path(trainer: Any) -> None:
    """Lightning would settle `ckpt_path` before the directory is known and the ranks are up."""
    connector = trainer._checkpoint_connector
    connector._parse_ckpt_path = functools.partial(_choose_later, connector)


def _choose_later(connector: Any, state_fn: Any, ckpt_path: Any, **facts: bool) -> Any:
    if state_fn == "fit" or ckpt_path in ("best", "last"):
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
        _owners(trainer)[key].on_iteration_done()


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


def metric_state(metric: Any) -> dict[str, Any]:
    """A torchmetrics metric leaves its running state out of its `state_dict`."""
    return {**metric.metric_state, "_update_count": metric.update_count}


def restore_metric_state(metric: Any, state: dict[str, Any]) -> None:
    """Puts back what `metric_state` returned, and drops the metric's cached result."""
    for name, value in (state | {"_computed": None}).items():
        setattr(metric, name, value)
