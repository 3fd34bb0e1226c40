"""Watches a training from within, for `milepost check`.

The first way in to begin its steps under the check's `Orders` gets a `Probe`, which writes a line
of hashes for each step, and ends the process where it is told to.
"""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from milepost.checkpoint import (
    Attributes,
    StateIndex,
    attributes_of,
    digest_of,
    is_stateful,
    kind_of,
    walk,
)
from milepost.data import rng
from milepost.data.batches import sample_fingerprint
from milepost.runtime.callers import users_frames
from milepost.runtime.check_orders import Orders
from milepost.runtime.distributed import Ranks
from milepost.tensors.optimizers import parameters_of

WayIn = Literal["Checkpointer", "Trainer", "plug-in"]

_MOST_ITEMS = 1 << 22
"""A variable with more elements is taken for data, and isn't hashed."""


class Probe:
    """Hashes each step of a loop, whose parts `state` returns. Create it after the resume."""

    current: Probe | None = None

    def __init__(
        self, given: Orders, ranks: Ranks, way_in: WayIn, state: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._orders, self._ranks, self._way_in, self._state = given, ranks, way_in, state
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
            self._until = max(self._until, 2 * batches_left + 4)
        parts = {name: part for name, part in self._state().items() if not _is_data(part)}
        index = StateIndex(parts)
        trained = (p for one in index.optimizers for p in parameters_of(one))
        gradients = [parameter.grad for parameter in trained if parameter.grad is not None]
        generators = zip(("Python", "NumPy", "torch"), rng.host_state(), strict=True)
        line = {
            "number": self._number,
            "step": step,
            "way_in": self._way_in,
            "ends_epoch": batches_left == 0,
            "has_epochs": batches_left is not None,
            "has_gradients": has_gradients,
            "data": " ".join(self._batches),
            "gradients": digest_of(gradients) if gradients else None,
            "weights": {f'["{name}"]': digest_of(one) for name, one in index.modules.items()},
            "parts": dict(item for name, part in parts.items() for item in _digests(name, part)),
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
        state = self._state()
        saved = [state, *state.values(), *(value for _, value in walk(state))]
        return dict(_hashed_variables(set(map(id, saved))))


def _digests(name: str, part: Any) -> Iterator[tuple[str, str]]:
    """An object's attributes are hashed one by one, so that a clock among them hides no other."""
    if kind_of(part) != "object" or is_stateful(part):
        yield f'["{name}"]', digest_of(part)
        return
    for key, value in attributes_of(part).items():
        if not _is_data(value):
            vars(holder := Attributes())[key] = value  # Within an object, a handle is left out.
            yield f'["{name}"].{key}', digest_of(holder)


def _is_data(value: Any) -> bool:
    return isinstance(value, DataLoader | Dataset | rng.RNG) or hasattr(value, "draws")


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
