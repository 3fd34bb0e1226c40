"""Builds a task's optimizers and schedules, and refuses those that can't be trained with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from milepost.checkpoint import is_stateful
from milepost.config import params
from milepost.errors import require
from milepost.experiment.task import Task, defines
from milepost.tensors import explicit_eval, modes, private
from milepost.tensors.optimizers import parameters_of


class Optimization:
    """`built` is what `build_optimizer` returned: one optimizer, or a collection of them."""

    def __init__(self, task: Task, model: nn.Module, steps: int) -> None:
        with explicit_eval.recording():
            self.built = task.build_optimizer(model)
        self.optimizers: list[Optimizer] = _listed(self.built)
        require(
            self.optimizers and all(isinstance(o, Optimizer) for o in self.optimizers),
            f"build_optimizer must return optimizers, not {self.built!r:.80}.",
        )
        inside = set(model.parameters())
        require(
            not inside or not inside.isdisjoint(self.trained) or defines(task, "extra_state"),
            "build_optimizer trains none of the parameters of the model that it is given.",
        )
        require(
            defines(task, "train_step") or not any(isinstance(o, LBFGS) for o in self.optimizers),
            "LBFGS needs a closure, so it needs a train_step method.",
        )
        self.first_settings = [[*map(settings_of, o.param_groups)] for o in self.optimizers]
        """Each optimizer's groups' settings, before any schedule has changed them."""
        self.schedules = _listed(task.build_schedule(self.built, steps))
        for schedule in self.schedules:
            require(
                is_stateful(schedule),
                f"build_schedule must return schedulers, so not a {type(schedule).__name__}.",
            )
        for optimizer in self.optimizers:
            # Schedules advance even when their optimizer skips a step, and torch would warn.
            private.mark_as_stepped(optimizer)
        modes.train_optimizers(self.optimizers)

    @property
    def trained(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(p for o in self.optimizers for p in parameters_of(o)))

    @property
    def part(self) -> Any:
        """The optimizers, to be saved. A collection is copied, since a restore refills it."""
        if isinstance(self.built, Mapping):
            return dict(self.built)
        return list(self.built) if isinstance(self.built, list | tuple) else self.built


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: params.plain(value.tolist() if hasattr(value, "tolist") else value)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


def _listed(built: Any) -> list[Any]:
    if isinstance(built, Mapping):
        return list(built.values())
    return list(built) if isinstance(built, list | tuple) else [] if built is None else [built]
