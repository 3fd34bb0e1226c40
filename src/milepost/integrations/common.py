"""What the plug-ins share: their keywords, and the checks that their host is one that they know.

A *host* is the library whose loop runs, such as Transformers or Lightning.
"""

from __future__ import annotations

import functools
import glob
import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

import milepost as mp
from milepost.checkpoint import (
    CheckpointWriter,
    Overlap,
    ScoreName,
    StateIndex,
    has_been_emptied,
    make_hosted,
)
from milepost.errors import require, suggest
from milepost.lifecycle.life_cycle import LifeCycle, State
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.runtime.allowances import Allowances
from milepost.runtime.callers import is_users_module
from milepost.runtime.check_orders import orders
from milepost.storage import locate

logger = Logger(__name__)

_UNSEALED = "unsealed.json"


def import_host(name: str) -> ModuleType:
    """Imports a host, or names the extra that installs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which isn't installed. In your clone of Milepost, run: "
            f'pip install ".[{name.partition(".")[0].removeprefix("pytorch_")}]"',
            name=error.name,
        ) from None


def require_attributes(owner: object, names: Iterable[str], *, tested: str) -> None:
    """Raises UsageError if a host's object lacks one of these. See `unknown_host`."""
    for name in names:
        if not hasattr(owner, name):
            raise unknown_host(f"the attribute {name}", "gone", tested)


def unknown_host(member: str, fate: str, tested: str) -> mp.UsageError:
    """Returns the error for a host that isn't as expected. `tested` is like "lightning 2.6"."""
    package = tested.split()[0]
    return mp.UsageError(
        f"Milepost relies on {member}, which has {fate} in {package} "
        f"{sys.modules[package].__version__}. Install {tested}, which is tested, or a newer "
        "Milepost."
    )


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Within the block, `owner` has this attribute of its own, in place of any that it had."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, `wrapper` is called in a function's place, with that function first."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))


def is_remote(path: object) -> bool:
    """Whether this is a URL, as opposed to a path on a local disk."""
    return "://" in str(path)


@dataclass(frozen=True)
class Options:
    """The keywords that Milepost adds to a host's trainer, which are a Checkpointer's."""

    every: mp.Every | None = None
    keep: mp.Keep | None = None
    overlap: Overlap = "auto"
    memory: int | None = None
    mirror: str | Path | None = None
    log: mp.Logging | None = None
    stall_timeout: float | None = None
    allow_change: list[str] | tuple[str, ...] = ()
    exact: bool = True

    def __post_init__(self) -> None:
        Allowances.of(self.allow_change, self.exact)
        if getattr(self.every, "epochs", None):
            raise mp.UsageError(
                "every can't count epochs here, since the trainer has its own setting for that: "
                'save_strategy="epoch" in transformers, and ModelCheckpoint(every_n_epochs=…) in '
                "Lightning. Use that, or give every in steps or seconds."
            )

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> Self:
        """Removes ours from a constructor's keywords, and leaves the host's."""
        ours = {f.name: keywords.pop(f.name) for f in fields(cls) if f.name in keywords}
        mirror = ours.get("mirror")
        # The script may change its working directory before it trains, or between two fits.
        if mirror and isinstance(mirror, str | os.PathLike) and ":/" not in str(mirror):
            ours["mirror"] = os.path.abspath(os.path.expanduser(mirror))
        if orders():
            ours |= {"mirror": None, "log": None}
        return cls(**ours)

    @property
    def metric(self) -> str | None:
        """The score by which `keep` ranks the checkpoints, if it does."""
        return self.keep.metric if self.keep and self.keep.best else None

    def open(
        self,
        owner: object,
        directory: str | Path,
        hosts_keep: mp.Keep,
        listeners: Iterable[object],
        may_start_over: Callable[[], bool],
    ) -> LifeCycle:
        """Takes the directory for one training of `owner`. Use the result in a `with` block.

        Where the host's files have all gone, `may_start_over` tells a removal from a renaming.
        """
        make_hosted(locate(directory))
        # Opening the directory clears the signs of this. A mirror brings the files back.
        is_emptied = not self.mirror and has_been_emptied(locate(directory)) and may_start_over()
        cycle = LifeCycle(RunDirectory(directory, is_plain=True), "plug-in", self.stall_timeout)
        cycle.watch_for_stalls()
        with ExitStack() as on_failure:
            on_failure.callback(cycle.watch.close)
            cycle.open(
                owner,
                every=self.every,
                log=self.log or mp.Logging(),
                allowances=Allowances.of(self.allow_change, self.exact),
                listeners=listeners,
                keep=hosts_keep if self.keep is None else self.keep,
                overlap=self.overlap,
                memory=self.memory,
                mirror=self.mirror or None,
            )
            on_failure.pop_all()
        cycle.watch.meet_ranks()
        with ExitStack() as on_failure:
            on_failure.push(cycle)
            if cycle.ranks.broadcast(is_emptied, 0):
                logger.notice("The checkpoints in %s are gone, so this is a new run.", directory)
                set_aside_after(cycle, -1)
            on_failure.pop_all()
        return cycle

    def check_metric(self, writer: CheckpointWriter, logged: Collection[str]) -> None:
        """Refuses a `Keep.metric` that the host doesn't log, and that can't be a sidecar's.

        The store is left to judge a name like a sidecar's, such as `validation/loss`.
        """
        metric = self.metric
        writer.checks_metric = bool(metric and metric not in logged)
        prefixes = {"", *(ScoreName.parse(name).scorer for name in logged)}
        if metric and ScoreName.parse(metric).scorer in prefixes:
            require_logged("Keep ranks by", metric, logged)


def has_files_like(folder: object, pattern: str) -> bool:
    """Whether a local folder has such a file at any depth, outside its hidden folders."""
    return any(glob.iglob(f"**/{pattern}", root_dir=str(folder), recursive=True))


def users_own(objects: Iterable[object]) -> dict[str, object]:
    """Names those of these objects, such as callbacks, whose classes are the user's."""
    named, counts = {}, Counter[str]()
    for one in objects:
        if is_users_module(type(one).__module__):
            counts[name := type(one).__name__] += 1
            named[f"{name}.{counts[name]}"] = one
    return named


def warm(cycle: LifeCycle, parts: State, *, with_frozen: bool = True) -> None:
    """Prepares the ring for a host's files, which will hold these models and optimizers."""
    index = StateIndex(parts)
    weights = (p for module in index.modules.values() for p in module.parameters())
    slots = (slot for optimizer in index.optimizers for slot in optimizer.state.values())
    tensors: list[torch.Tensor] = [p for p in weights if with_frozen or p.requires_grad]
    tensors += [
        t for slot in slots if isinstance(slot, dict) for t in slot.values() if torch.is_tensor(t)
    ]
    with cycle.saving():
        cycle.writer.warm_attachments(tensors if cycle.ranks.is_rank_zero else [])
        cycle.adopt(parts)


def note_unsealed(cycle: LifeCycle, step: int) -> None:
    """Records that the host's files of this step are about to be visible, before their save.

    After a kill, they mustn't be taken for some with which the stock trainer has continued the run.
    """
    record = cycle.run.own / _UNSEALED
    cycle.ranks.on_rank_zero(lambda: record.write_record({"step": max(step, unsealed_step(cycle))}))


def unsealed_step(cycle: LifeCycle) -> int:
    """Returns the highest step that `note_unsealed` was given, or -1."""
    step = ((cycle.run.own / _UNSEALED).read_record() or {}).get("step")
    return step if isinstance(step, int) else -1


def set_aside_after(cycle: LifeCycle, step: int) -> None:
    """Goes back to a step, where no later file of the host's stays in sight."""
    cycle.go_back(step)
    cycle.ranks.on_rank_zero((cycle.run.own / _UNSEALED).remove)


def move_newest_out(writer: CheckpointWriter) -> None:
    """Gives the newest checkpoint's items their names, in case a kill came just before that."""
    if (owner := writer.owner) and (manifest := owner.manifest_with_items(owner.newest_step or 0)):
        owner.move_out(manifest, manifest.items)


def pin_and_save(
    cycle: LifeCycle,
    pinned: Iterable[int],
    step: int,
    state: State,
    scores: Mapping[str, float],
    host_seconds: float,
) -> None:
    """Starts a save, and keeps the `pinned` steps, which the host refers to, in place of others.

    `host_seconds` is how long the host's own part of it has held the loop.
    """
    # The last save's retention may be yet to run. With the new pins, it would delete a checkpoint
    # before the one that replaces it exists.
    with cycle.saving():
        cycle.writer.wait_unless_dropped()
        cycle.writer.pin(pinned)
        whole = cycle.exactness.state_to_save(state)
        cycle.save(step, whole, scores)
        cycle.writer.metrics.blocked.extend_last(host_seconds)


def require_logged(who: str, metric: str, logged: Collection[str]) -> None:
    """Refuses a metric to rank checkpoints by that isn't logged. `who` begins the message."""
    require(
        metric in logged,
        f"{who} {metric!r}, which this run doesn't log, so its best checkpoint wouldn't be kept."
        f"{suggest(metric, logged)} It logs: {', '.join(sorted(logged)) or 'nothing'}.",
    )
