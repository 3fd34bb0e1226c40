"""Builds a task's optimizers and schedules, and applies mixed precision around them.

The optimizers stay the task's own objects, and are never wrapped. `Learner` uses both classes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from milepost.checkpoint import is_stateful
from milepost.errors import require
from milepost.experiment.config import params
from milepost.experiment.experiment import Experiment
from milepost.experiment.task import Task, defines
from milepost.tensors import explicit_eval, modes, private
from milepost.tensors.optimizers import parameters_of

_NO_AUTOCAST = nullcontext()


class Precision:
    """Applies the experiment's `precision` and `loss_scale`. A stage's learners share one."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        self._device_type = device.type
        self._dtype = getattr(torch, experiment.precision)
        scale = experiment.loss_scale
        if scale is None and experiment.precision == "float16":
            scale = "dynamic"
        self._fixed = None if scale is None or scale == "dynamic" else float(scale)
        self.scaler: torch.amp.GradScaler | None = None
        if scale is not None:
            self.scaler = torch.amp.GradScaler(device.type, init_scale=self._fixed or 2.0**16)

    @property
    def parts(self) -> dict[str, Any]:
        """The state to save, which only a dynamic loss scale has."""
        return {"loss_scale": self.scaler} if self.scaler and not self._fixed else {}

    def autocast(self, *, cache: bool = True) -> AbstractContextManager[Any]:
        """Returns the context for a forward pass.

        Turn `cache` off if the weights change inside the block, since their cached casts would go
        stale.
        """
        if self._dtype is torch.float32:
            return _NO_AUTOCAST
        return torch.autocast(self._device_type, self._dtype, cache_enabled=cache)

    def backward(self, loss: torch.Tensor) -> None:
        """Runs the backward pass, with the loss scale if there is one."""
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def unscale(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Divides the gradients by the loss scale, so that they can be measured and clipped."""
        if self.scaler:
            for optimizer in filter(_has_gradients, optimizers):
                self.scaler.unscale_(optimizer)

    def step(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Steps the optimizers. With a loss scale, it skips one whose gradients overflowed."""
        if not self.scaler:
            for optimizer in optimizers:
                optimizer.step()
            return
        if stepping := list(filter(_has_gradients, optimizers)):
            for optimizer in stepping:
                self.scaler.step(optimizer)
            self.scaler.update(self._fixed)


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


class Optimization:
    """Builds and checks one task's optimizers and its schedules, for a stage of `steps` steps.

    `built` is what `build_optimizer` returned: one optimizer, or a collection of them. `optimizers`
    and `schedules` are always lists.
    """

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
        """Every parameter that the optimizers hold now, each once."""
        return list(dict.fromkeys(p for o in self.optimizers for p in parameters_of(o)))

    @property
    def part(self) -> Any:
        """The optimizers, to be saved. A collection is copied, since a restore refills it."""
        if isinstance(self.built, Mapping):
            return dict(self.built)
        return list(self.built) if isinstance(self.built, list | tuple) else self.built


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's settings, such as `lr`, as plain values that can be compared."""
    return {
        key: params.plain(value.tolist() if hasattr(value, "tolist") else value)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


def _listed(built: Any) -> list[Any]:
    if isinstance(built, Mapping):
        return list(built.values())
    return list(built) if isinstance(built, list | tuple) else [] if built is None else [built]
