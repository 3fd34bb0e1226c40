"""Watches a script's loop from within, for `milepost check -- COMMAND`.

The check gives its orders in an environment variable. Every Checkpointer then writes to a folder of
the check's, with no mirror and no trackers. The first one to resume gets a `Probe`, which writes a
line of hashes for each step, and ends the process where it is told to.
"""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from milepost.checkpoint import StateIndex, digest_of, walk
from milepost.data import rng
from milepost.data.batches import sample_fingerprint
from milepost.errors import require
from milepost.runtime.callers import users_frames
from milepost.runtime.distributed import Ranks
from milepost.storage import Place

VARIABLE = "MILEPOST_CHECK"

_MOST_ITEMS = 1 << 22
"""A variable with more elements is taken for data, and isn't hashed."""


class Orders(NamedTuple):
    """What one start of the command is to do. Steps are counted from the run's first."""

    folder: str | None = None
    """Takes the checkpoints and the hashes. None forbids any training."""
    done: int = 0
    """The steps that earlier starts have taken."""
    until: int = 0
    saves: bool = False
    """Whether step `until` is saved before the process is killed."""
    longest_epoch: int = 0
    """It continues past the end of the first epoch, if that has no more batches than this."""


def orders() -> Orders | None:
    """Returns the orders of the check that has started this process, if one has."""
    return Orders(*json.loads(text)) if (text := os.environ.get(VARIABLE)) else None


def refuse_unless_served(*, is_own_loop: bool) -> None:
    """Raises UsageError if a check has started this training, and can't keep it from harm."""
    if given := orders():
        require(
            given.folder,
            "This is a training script, and not an experiment. Check it as a command: "
            "milepost check -- python SCRIPT",
        )
        require(
            is_own_loop,
            "milepost check runs only commands whose own loop has a Checkpointer. Check an "
            "experiment by its file: milepost check EXPERIMENT",
        )


def directory_for(given: Orders, directory: Place) -> Path:
    """Returns the folder that stands in for a script's directory.

    Directories go by the order in which they are opened, since a name may have the time in it.
    """
    return Path(str(given.folder), f"directory-{_opened.setdefault(str(directory), len(_opened))}")


_opened: dict[str, int] = {}


class Probe:
    """Hashes each step of one loop. Create it once that has resumed."""

    current: Probe | None = None

    def __init__(self, given: Orders, state: Mapping[str, Any], ranks: Ranks) -> None:
        self._orders, self._state, self._ranks = given, state, ranks
        self._number, self._until = given.done, given.until
        self._file = Path(str(given.folder), f"steps-{ranks.rank}.jsonl")
        self._batches: list[str] = []
        self._variables, self._has_forwarded = self._read_variables(), False
        nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        Probe.current = self

    @property
    def is_at_end(self) -> bool:
        """Whether the step that has ended is this process's last."""
        return self._number >= self._until

    @property
    def wants_save(self) -> bool:
        """Whether the step that has ended is to be saved, after which `kill` is to be called."""
        return self.is_at_end and self._orders.saves

    def note_batch(self, batch: Any) -> None:
        """Hashes a batch that the script has drawn from a loader in its state."""
        self._batches.append(sample_fingerprint(batch))

    def end_step(self, step: int, batches_left: int | None, *, has_gradients: bool) -> None:
        """Writes the step's line. `batches_left` are those of the epoch, where that is known."""
        self._number += 1
        if self._number == 1 and batches_left and batches_left < self._orders.longest_epoch:
            self._until = max(self._until, batches_left + 3)
        parts = {name: part for name, part in self._state.items() if not _is_data(part)}
        index = StateIndex(parts)
        generators = zip(("Python", "NumPy", "torch"), rng.host_state(), strict=True)
        line = {
            "number": self._number,
            "step": step,
            "ends_epoch": batches_left == 0,
            "has_epochs": batches_left is not None,
            "has_gradients": has_gradients,
            "data": " ".join(self._batches),
            "weights": {name: digest_of(module) for name, module in index.modules.items()},
            "parts": {name: digest_of(part) for name, part in parts.items()},
            "generators": {name: digest_of([one]) for name, one in generators},
            "variables": self._variables,
        }
        with self._file.open("a") as file:
            print(json.dumps(line), file=file)
        self._batches, self._variables, self._has_forwarded = [], self._read_variables(), False
        if self.is_at_end and not self._orders.saves:
            self.kill()

    def kill(self) -> None:
        """Ends this process with SIGKILL, once every rank has come as far."""
        self._file.with_name("killed").touch()
        self._ranks.largest([0])
        os.kill(os.getpid(), signal.SIGKILL)

    def _before_forward(self, *_: object) -> None:
        """At a step's first forward pass, a variable holds what this step takes from the last."""
        if not (torch.compiler.is_compiling() or self._has_forwarded):
            self._variables, self._has_forwarded = self._read_variables(), True

    def _read_variables(self) -> dict[str, str]:
        saved = [self._state, *self._state.values(), *(value for _, value in walk(self._state))]
        return dict(_hashed_variables(set(map(id, saved))))


def _is_data(value: Any) -> bool:
    return isinstance(value, DataLoader | Dataset) or hasattr(value, "draws")


def _hashed_variables(saved: set[int]) -> Iterator[tuple[str, str]]:
    """Yields the variables of the script's running functions, but for the objects in the state."""
    for frame in reversed(list(users_frames())):
        for name, value in (frame.f_globals | frame.f_locals).items():
            is_number = isinstance(value, int | float | str | None)
            if name != "_" and not name.startswith("__") and (is_number or id(value) not in saved):
                with suppress(Exception):  # Most of what can't be saved is functions and modules.
                    if not (_is_data(value) or _size(value) > _MOST_ITEMS):
                        yield name, digest_of([value])


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(np.prod(value.shape))
    return 100 * len(value) if isinstance(value, Sized) else 0
