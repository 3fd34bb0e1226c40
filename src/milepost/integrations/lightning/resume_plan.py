"""Decides what a `fit` starts from: its newest checkpoint, another, a stock file or nothing."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import milepost as mp
from milepost.integrations.common import is_remote
from milepost.integrations.lightning import dirpath, host_files, internals
from milepost.integrations.lightning.state import contents, hyperparameters
from milepost.lifecycle import identity
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.log import Logger
from milepost.runtime.allowances import Allowances
from milepost.scrubbing import comparable

if TYPE_CHECKING:
    import lightning.pytorch as pl

logger = Logger(__name__)

_FLAGS = ("accumulate_grad_batches", "gradient_clip_val", "precision", "overfit_batches")
_NEW_RUN = (
    "For a new run, give ModelCheckpoint a new dirpath, and any mirror a new place. If the script "
    "draws any of this at random, it needs seed_everything."
)


@dataclass
class ResumePlan:
    """What `choose` has decided that a fit starts from. By default that is nothing."""

    source: Any = None
    """A checkpoint, or a path for the stock trainer to load."""
    is_asked_for: bool = False
    """Whether the user named it. Otherwise it must be of this very run."""
    began_at: str | None = None
    """The `ckpt_path` that the run began with. The same command gives that again."""
    path: Any = None
    """The name by which a checkpoint was asked for."""
    names: dict[str, int] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    earlier_steps: list[int] = field(default_factory=list)
    """The step at which each earlier call of `fit` ended."""
    set_aside_after: int | None = None
    is_newest: bool = False
    """Whether it is the directory's newest checkpoint, so that the run simply resumes."""
    is_already_done: bool = False
    """Whether an earlier start got to a later call of `fit`, so that this one is over."""
    changes: dict[str, str] = field(default_factory=dict)
    """How the settings differ from those of the run that is resumed."""
    may_change_data: bool = False
    """Whether this starts a further training, which no undisturbed run would have had."""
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
    finders = "LearningRateFinder", "BatchSizeFinder"
    return any(internals.is_a(callback, *finders) for callback in internals.callbacks_of(trainer))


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
    if has_ended(trainer, epochs, loaded["global_step"]):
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


def has_ended(trainer: pl.Trainer, epochs: int, steps: int) -> bool:
    """Returns whether a fit that has done so many has reached one of its limits."""
    pairs = zip(limits_of(trainer), (epochs, steps), strict=True)
    return any(limit is not None and 0 <= limit <= done for limit, done in pairs)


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


def resolve_ckpt_path(trainer: pl.Trainer, asked: Any, directory: str | None) -> ResumePlan:
    """What a `ckpt_path` stands for. "best" and "last" also work in a new process.

    Only a fit needs more than a `.ckpt` file holds, so for all else the host reads that itself.
    """
    is_word = isinstance(asked, str) and asked in ("best", "last")
    newest = host_files.newest_in(directory) if directory and is_word else None
    is_fit, savers = trainer.state.fn == "fit", contents.savers_of(trainer)
    if newest and asked == "last" and (is_fit or not any(s.save_last for s in savers)):
        return ResumePlan(newest, is_asked_for=True)
    if newest and asked == "best" and savers and not savers[0].best_model_path:
        saved = contents.read(newest, "").get("callbacks", {}).get(savers[0].state_key, {})
        asked = saved.get("best_model_path") or asked
    path = internals.stock_ckpt_path(trainer, asked) if is_word or is_fit else asked
    found = (host_files.find if is_fit else host_files.find_unless_a_file)(path)
    is_named = not found or not os.path.isdir(path)
    return ResumePlan(found or path, is_asked_for=True, path=path if is_named else None)


def choose(
    trainer: pl.Trainer,
    asked: Any,
    directory: str,
    newest: mp.Checkpoint | None,
    settings: dict[str, str],
    earlier_fits: list[Any],
    unsealed: int,
) -> ResumePlan:
    """Decides what a fit starts from, given the `ckpt_path` that it was `asked` for.

    `newest` is the directory's newest intact checkpoint, and `earlier_fits` has the limits of each
    fit that this trainer has finished. Files up to the step `unsealed` aren't the stock trainer's.
    """
    given, asked = asked, _canonical(trainer, asked) if asked else None
    record = host_files.record_of(newest) if newest and contents.is_ours(newest) else {}
    if (asked is None or (newest and asked == "last")) and not earlier_fits:
        # The stock trainer may have begun the run, or have continued it since.
        after = max(newest.step if newest else -1, unsealed)
        named = (name for name, step in record.get("names", {}).items() if step < after)
        file = dirpath.newest_stock_file(trainer, after, named) if trainer.is_global_zero else None
        if file := trainer.strategy.broadcast(file):
            return ResumePlan(file, is_asked_for=bool(asked))
    if newest is None or not record:
        if newest and asked is None:
            return ResumePlan(None if earlier_fits else newest)
        return _plan_as_asked(trainer, given, asked, directory, newest)
    ours = ResumePlan(
        newest,
        is_asked_for=asked == "last",
        began_at=record["began_at"],
        path=given if asked == "last" != given else None,
        names=record["names"],
        links=record["links"],
        earlier_steps=record["earlier_steps"],
        is_newest=True,
    )
    number, finished = len(earlier_fits), record["earlier_fits"]
    if number > len(finished) and asked is None:  # This trainer continues from where it is.
        ended = [*ours.earlier_steps, newest.step]
        return ResumePlan(names=ours.names, links=ours.links, earlier_steps=ended)
    if number < len(finished) and finished[number] == limits_of(trainer):
        steps = ours.earlier_steps[number : number + 1]
        last = next((one for one in mp.checkpoints(directory) if [one.step] == steps), newest)
        return ResumePlan(last, is_already_done=True, is_newest=last is newest)
    ours.changes = hyperparameters.changes(record["settings"], settings)
    is_same_path = comparable(asked) == comparable(record["began_at"])
    is_same_command = is_same_path and number == len(finished) and not ours.changes
    # A script that names the file of a run that has ended trains it further, often on other data.
    ours.may_change_data = bool(ours.path and record.get("has_ended"))
    if asked in (None, "last") or is_same_command:
        return ours
    return _plan_as_asked(trainer, given, asked, directory, newest)


def _canonical(trainer: pl.Trainer, path: Any) -> str:
    """One spelling for a `ckpt_path`. Our `last.ckpt` means the newest, which may have no name."""
    if path in ("best", "last", "hpc") or is_remote(path) or str(path).startswith("registry"):
        return str(path)
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
    path = os.path.join(os.path.realpath(folder), name)
    savers = contents.savers_of(trainer)
    lasts = [saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST) for saver in savers]
    # On a new machine the mirror brings back the checkpoints, and a link is made only later.
    is_ours = not os.path.exists(path) or (path in lasts and host_files.find(path))
    return "last" if path in lasts and is_ours else str(path)


def _plan_as_asked(
    trainer: pl.Trainer, given: Any, asked: Any, directory: str, newest: mp.Checkpoint | None
) -> ResumePlan:
    plan = resolve_ckpt_path(trainer, "last" if asked == "last" and newest else given, directory)
    plan.began_at, plan.may_change_data = asked, asked != "last"
    source, step = plan.source, -1
    if isinstance(source, mp.Checkpoint) and contents.directory_of(source) == directory:
        step = source.step
        if contents.is_ours(source):
            record = host_files.record_of(source)
            plan.names, plan.links = record["names"], record["links"]
    if newest and newest.step > step:
        plan.set_aside_after = step
    return plan
