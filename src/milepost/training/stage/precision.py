"""Mixed precision and loss scaling, around the task's own optimizers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from milepost.experiment.experiment import Experiment
from milepost.tensors.optimizers import parameters_of

_NO_AUTOCAST = nullcontext()


class Precision:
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
        return {"loss_scale": self.scaler} if self.scaler and not self._fixed else {}

    def autocast(self, *, cache: bool = True) -> AbstractContextManager[Any]:
        """Turn `cache` off if the weights change inside the block, or its casts would go stale."""
        if self._dtype is torch.float32:
            return _NO_AUTOCAST
        return torch.autocast(self._device_type, self._dtype, cache_enabled=cache)

    def backward(self, loss: torch.Tensor) -> None:
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def unscale(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        if self.scaler:
            for optimizer in filter(_has_gradients, optimizers):
                self.scaler.unscale_(optimizer)

    def step(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """With a scale, an optimizer whose gradients overflowed skips its step."""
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
