"""Decides what a `fit` starts from: its newest checkpoint, another, a stock file or nothing."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

import milepost as mp
from milepost.integrations.common import is_remote
from milepost.integrations.lightning import dirpath, file_names, internals
from milepost.integrations.lightning.state import contents, hyperparameters
from milepost.lifecycle import identity
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.log import Logger
from milepost.runtime.allowances import Allowances
from milepost.scrubbing import comparable

logger = Logger(__name__)

_FLAGS = ("accumulate_grad_batches", "gradient_clip_val", "precision", "overfit_batches")
_NEW_RUN = (
    "For a new run, give ModelCheckpoint a new dirpath, and any mirror a new place. If the script "
    "draws any of this at random, it needs seed_everything."
)


@dataclass
class ResumePlan:
    """What `choose` has decided that a fit starts from. By default that is nothing."""

    source: mp.Checkpoint | str | None = None
    """Text is a path for the stock trainer to load."""
    is_asked_for: bool = False
    """Whether the user named it. Otherwise it must be of this very run."""
    began_at: str | None = None
    """The `ckpt_path` that the run began with. The same command gives that again."""
    names: dict[str, int] = field(default_factory=dict)
    set_aside_after: int | None = None
    is_newest: bool = False
    """Whether it is the directory's newest checkpoint, so that the run simply resumes."""
    is_already_done: bool = False
    """Whether an earlier start got to a later call of `fit`, so that this one is over."""
    changes: dict[str, str] = field(default_factory=dict)
    """How the settings differ from those of the run that is resumed."""
    allowances: Allowances | None = None
    """What the resume may differ in, where those `changes` are allowed and explain more."""


def settings_of(trainer: Any) -> dict[str, str]:
    """Those that tell one run from another, and that the checkpoint would silently overrule."""
    module, savers = trainer.lightning_module, contents.savers_of(trainer)
    data = hyperparameters.describe_each(trainer.datamodule.hparams) if trainer.datamodule else {}
    data.pop("num_workers", None)
    return {
        "the module": type(module).__qualname__,
        "the digest of its layers": _digest_of_layers(module),
        **{name: str(getattr(trainer, name)) for name in _FLAGS},
        "the seed": os.environ.get("PL_GLOBAL_SEED", "not set"),
        **{f"ModelCheckpoint's filename ({n + 1})": repr(s.filename) for n, s in enumerate(savers)},
        **{f"the datamodule's {name}": text for name, text in data.items()},
        **hyperparameters.describe_each(module.hparams),
    }


def _digest_of_layers(module: pl.LightningModule) -> str:
    """It sees settings such as a dropout rate. Wrappers have layers within, so they don't count."""
    layers = [layer for layer in module.modules() if not any(True for _ in layer.children())]
    text = re.sub("0x[0-9a-f]+", "", " ".join(layer.extra_repr() for layer in layers))
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def has_finder(trainer: pl.Trainer) -> bool:
    """Returns whether a callback searches for the learning rate or the batch size."""
    finders = LearningRateFinder | BatchSizeFinder
    return any(isinstance(callback, finders) for callback in internals.callbacks_of(trainer))


def refuse_unallowed(path: object, changes: dict[str, str], allowances: Allowances) -> Allowances:
    """As `identity.refuse_unallowed`, with what to do about it in Lightning."""
    return identity.refuse_unallowed(path, changes, allowances, _NEW_RUN)


def refuse_second_model(trainer: pl.Trainer, places: list[str], weights: float) -> None:
    """Refuses a second model in one place, which would only get the first one's weights."""
    is_other = identity.began_otherwise(places, weights, limits_of(trainer))
    if trainer.strategy.reduce_boolean_decision(is_other, all=False):
        reason = "this process has finished one there, from other weights"
        identity.refuse_other_run(places[0], [reason], _NEW_RUN)


def refuse_other_stock_run(
    trainer: pl.Trainer, path: str, loaded: dict[str, Any], now: dict[str, str]
) -> None:
    """For a file that the user hasn't named. A stock script has always started afresh beside it."""
    saved = loaded.get(trainer.lightning_module.CHECKPOINT_HYPER_PARAMS_KEY, {})
    differences = [*hyperparameters.changes(hyperparameters.describe_each(saved), now).values()]
    epochs = loaded["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
    limits = (trainer.max_epochs, epochs), (trainer.max_steps, loaded["global_step"])
    if any(limit is not None and 0 <= limit <= done for limit, done in limits):
        differences.append("that run has ended")
    if dirpath.has_several_stock_runs(os.path.dirname(path)):
        differences.append("its folder has files of several runs, with -v1 in their names")
    remedy = (
        "For a new run, give ModelCheckpoint a new dirpath. To resume from a file, name it as "
        "ckpt_path."
    )
    identity.refuse_other_run(path, differences, remedy)
    logger.inexact("Resuming from %s, which the stock Trainer wrote.", path)


def limits_of(trainer: pl.Trainer) -> list[int | None]:
    """Returns the `max_epochs` and `max_steps` at which a fit ends."""
    return [trainer.max_epochs, trainer.max_steps]


def newest_intact(trainer: pl.Trainer, cycle: LifeCycle) -> mp.Checkpoint | None:
    """Lightning restores in several stages, so all of a checkpoint is checked before the first."""

    def check(checkpoint: mp.Checkpoint) -> dict[str, Any]:
        if trainer.is_global_zero:
            checkpoint.verify()
        if "loops" in checkpoint.parts:  # From `milepost convert`.
            return {"loops": {}}
        if not contents.is_ours(checkpoint):
            raise mp.UsageError(
                f"{checkpoint.path} wasn't written by a Lightning Trainer. Use another dirpath."
            )
        return {"run": {}}

    cycle.resume(check)
    return cycle.writer.resumed


def resolve_ckpt_path(
    trainer: pl.Trainer, asked: Any, directory: str | None
) -> mp.Checkpoint | str | None:
    """What a `ckpt_path` stands for. "best" and "last" also work in a new process."""
    newest = file_names.newest_in(directory) if directory and asked in ("best", "last") else None
    if newest and asked == "last":
        return newest
    savers = contents.savers_of(trainer)
    if newest and savers and not savers[0].best_model_path:
        saved = contents.read(newest).get("callbacks", {}).get(savers[0].state_key, {})
        asked = saved.get("best_model_path") or asked
    path = internals.stock_ckpt_path(trainer, asked)
    return file_names.find(path) or (path and os.fspath(path))


def choose(
    trainer: pl.Trainer,
    asked: Any,
    directory: str,
    newest: mp.Checkpoint | None,
    settings: dict[str, str],
    earlier_fits: list[Any],
) -> ResumePlan:
    """Decides what a fit starts from, given the `ckpt_path` that it was `asked` for.

    `newest` is the directory's newest intact checkpoint, and `earlier_fits` has the limits of each
    fit that this trainer has finished.
    """
    asked = _canonical(trainer, asked) if asked else None
    if newest is None or not contents.is_ours(newest):
        if newest is None and asked is None and not earlier_fits:
            file = dirpath.newest_stock_file(trainer) if trainer.is_global_zero else None
            if file := trainer.strategy.broadcast(file):
                return ResumePlan(file)
        if newest and asked is None:
            return ResumePlan(None if earlier_fits else newest)
        return _plan_as_asked(trainer, asked, directory, newest)
    record = file_names.record_of(newest)
    ours = ResumePlan(
        newest,
        is_asked_for=asked == "last",
        began_at=record["began_at"],
        names=record["names"],
        is_newest=True,
    )
    number, finished = len(earlier_fits), record["earlier_fits"]
    if number > len(finished) and asked is None:  # This trainer continues from where it is.
        return ResumePlan(names=ours.names)
    if number < len(finished) and finished[number] == limits_of(trainer):
        return ResumePlan(newest, is_already_done=True)
    ours.changes = hyperparameters.changes(record["settings"], settings)
    is_same_path = comparable(asked) == comparable(record["began_at"])
    is_same_command = is_same_path and number == len(finished) and not ours.changes
    if asked in (None, "last") or is_same_command:
        return ours
    return _plan_as_asked(trainer, asked, directory, newest)


def _canonical(trainer: pl.Trainer, path: Any) -> str:
    """One spelling for a `ckpt_path`. Our `last.ckpt` means the newest, which may have no name."""
    if path in ("best", "last", "hpc") or is_remote(path) or str(path).startswith("registry"):
        return str(path)
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
    path = os.path.join(os.path.realpath(folder), name)
    savers = contents.savers_of(trainer)
    lasts = [saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST) for saver in savers]
    # On a new machine the mirror brings back the checkpoints, and the link is made only later.
    is_ours = file_names.is_link(path) or not os.path.exists(path)
    return "last" if path in lasts and is_ours else str(path)


def _plan_as_asked(
    trainer: pl.Trainer, asked: Any, directory: str, newest: mp.Checkpoint | None
) -> ResumePlan:
    plan = ResumePlan(
        resolve_ckpt_path(trainer, asked, directory), is_asked_for=True, began_at=asked
    )
    source, step = plan.source, -1
    if isinstance(source, mp.Checkpoint) and contents.directory_of(source) == directory:
        step = source.step
        plan.names = file_names.record_of(source)["names"] if contents.is_ours(source) else {}
    elif isinstance(source, str) and not is_remote(source) and not os.path.exists(source):
        raise FileNotFoundError(f"Checkpoint file not found: {source}")
    if newest and newest.step > step:
        plan.set_aside_after = step
    return plan
