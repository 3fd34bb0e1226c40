"""Watches a script's way from `resume` back into its loop over the data.

A step is saved inside two loops, and the script enters them again from the top. So it redoes what
opens an epoch, and after a save at an epoch's last batch it may pass over what ends one. A stop by
a signal leaves no redone step that would show either.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from milepost.checkpoint import StateIndex
from milepost.data import rng
from milepost.data.drawing import Draws
from milepost.lifecycle.exactness import Exactness, State
from milepost.runtime.allowances import CODE, OPTIMIZER, refuse_inexact

_REPORTING = re.compile("print|log|save|write|append|close|flush|time|^(len|sum|float|min|max)$")
_EPOCHS_WORK = re.compile(r"^for$|\.step$|eval|test|valid|sampl|generat|adjust|sched|(\b|_)lr")


class Reentry:
    """Undoes the work that a resumed script repeats, and refuses one that would leave work out."""

    def __init__(self, exactness: Exactness) -> None:
        self._exactness, self._index = exactness, StateIndex({})
        self._draws: Mapping[str, Draws] = {}
        self._generators = ""
        """The global generators as a resume has left them, until a step has ended."""
        self._saved_rates: list[str] = []
        self._schedules: list[tuple[Any, dict[str, Any], list[Any]]] = []
        """Likewise each scheduler, with its state and its rates."""
        self._changed_rates: list[str] = []
        """The rates, if the script has changed them on its way back into the saved epoch."""
        self._drew_last = ""
        self._at_last_batch: dict[str, tuple[object, ...]] = {}
        """The rates and the generators as the last step of a loader's epoch has left them."""
        self.works_between_epochs: bool | None = None
        """Whether those have changed between two epochs. None until the second has begun."""

    def follow(self, state: State, draws: Mapping[str, Draws]) -> None:
        """Takes the state, and listens to the loops over its loaders, which go by their paths."""
        self._index = StateIndex(state, with_tensors=False)
        self._draws, self._schedules = draws, []
        for path, one in draws.items():
            one.before_draw = self._exactness.before_draw
            one.after_draw = partial(self._after_draw, path)
            one.before_loop = partial(self._before_loop, path)
            one.before_rest, one.before_skipping = self._before_rest, self._before_skipping

    def begin(self, *, is_resumed: bool, works_between_epochs: bool | None) -> None:
        """Notes the state as `resume` leaves it."""
        self.works_between_epochs, self._at_last_batch = works_between_epochs, {}
        self._generators = rng.state_as_text() if is_resumed else ""
        self._saved_rates = self._rates()
        self._schedules = [
            (one, copy.deepcopy(one.state_dict()), [g["lr"] for g in one.optimizer.param_groups])
            for one in self._index.schedulers.values()
            if is_resumed
        ]

    def end_step(self) -> None:
        """Raises MismatchError at a first step whose rate was changed once too often."""
        if self._generators:
            self._generators, self._schedules = "", []
            changed, self._changed_rates = self._changed_rates, []
            if changed and changed == self._rates():  # A loop may set its rates in each step.
                refuse_inexact(
                    "The script has changed the learning rate between resume and the rest of the "
                    "saved epoch. Work the rate out from the epoch, and not from the rate before.",
                    OPTIMIZER,
                )
        if path := self._drew_last:
            self._drew_last = ""
            if self._draws[path].batches_left() == 0:
                self._at_last_batch[path] = self._rates_and_generators()

    def _before_rest(self) -> None:
        """What the script has done on its way back into the loop, it had done before the save."""
        if not self._generators:
            return
        rng.set_state_from_text(self._generators)
        for scheduler, state, rates in self._schedules:
            if getattr(scheduler, "last_epoch", None) != state.get("last_epoch"):
                scheduler.load_state_dict(state)
                for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
                    group["lr"] = rate
        if self._rates() != self._saved_rates:
            self._changed_rates = self._rates()

    def _after_draw(self, path: str, batch: Any) -> None:
        self._drew_last = path
        self._exactness.note_batch(batch)

    def _before_loop(self, path: str) -> None:
        self._changed_rates = self._changed_rates and self._rates()
        if before := self._at_last_batch.pop(path, None):
            has_changed = before != self._rates_and_generators()
            self.works_between_epochs = self.works_between_epochs or has_changed

    def _before_skipping(self, calls: list[str]) -> None:
        """Earlier epochs show whether those calls matter. In the first, only their names can."""
        work = [call for call in calls if not _REPORTING.search(call)]
        does_matter = self.works_between_epochs
        if does_matter is None:
            does_matter = any(map(_EPOCHS_WORK.search, work))
        if work and does_matter and not self._exactness.has_traces:
            refuse_inexact(
                "The checkpoint is of an epoch's last batch, and the script has gone on to the "
                "next epoch without the work that follows its loop over the data. Begin the epochs "
                "at max(step - 1, 0) // len(loader). That loop is then empty, and the rest runs.",
                CODE,
            )

    def _rates(self) -> list[str]:
        groups = (group for one in self._index.optimizers for group in one.param_groups)
        return [repr(group.get("lr")) for group in groups]

    def _rates_and_generators(self) -> tuple[object, ...]:
        counts = (getattr(one, "last_epoch", None) for one in self._index.others.values())
        return *self._rates(), *counts, torch.get_rng_state().numpy().tobytes()
