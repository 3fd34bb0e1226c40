"""Weights that are scored and exported instead of the trained ones.

Those are the moving averages of `ema_decay`, or the point to which a schedule-free optimizer's
`eval()` moves. A "stand-in" is the tensor that takes one parameter's place.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from milepost.experiment.builders import AVERAGED
from milepost.tensors import modes, private, wrappers
from milepost.tensors.backup import Backup
from milepost.tensors.dtensors import is_dtensor, local_part
from milepost.tensors.optimizers import parameters_of
from milepost.tensors.weights import ModelVariant, tie_of


class ScoredWeights(ModelVariant):
    """The model with its stand-ins, also where its `state_dict` converts some parameters.

    `hidden` is what `hidden_parameters` gives. A stand-in may be for a parameter outside the model.
    """

    def __init__(
        self,
        model: nn.Module,
        stand_ins: dict[torch.Tensor, torch.Tensor],
        hidden: set[torch.Tensor],
    ) -> None:
        super().__init__(model, stand_ins)
        self._hidden = hidden

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """Returns the model's state dict as it would be if the stand-ins were its parameters."""
        state = super().state_dict()
        if not self._hidden.isdisjoint(self.stand_ins):
            live = set(map(tie_of, (*self.model.parameters(), *self.model.buffers())))
            with _swapped(self):
                for key, value in self.model.state_dict().items():
                    if torch.is_tensor(value) and tie_of(value) not in live:
                        state[key] = value.clone()
        return state


def hidden_parameters(model: nn.Module) -> set[torch.Tensor]:
    """Returns the parameters that `state_dict` leaves out, or gives only as a copy or a view."""
    shown = {tie_of(value) for value in model.state_dict().values()}
    return {parameter for parameter in model.parameters() if tie_of(parameter) not in shown}


class MovingAverage:
    """Keeps a moving average of each parameter, from the first step at which it is trainable.

    `weights` is the model with those averages. `hidden` is what `hidden_parameters` gives.
    """

    def __init__(self, model: nn.Module, decay: float, hidden: set[torch.Tensor]) -> None:
        self.weights = ScoredWeights(model, {}, hidden)
        self._decay = decay
        self._sums: dict[torch.Tensor, torch.Tensor] = {}
        self.include()

    @property
    def parts(self) -> dict[str, Any]:
        """The state to save: the averages, and float32 copies of those in half precision."""
        wide = {"averaged_float32": [total for _, total in self._narrow]} if self._narrow else {}
        return {AVERAGED: self.weights, **wide}

    @property
    def names(self) -> list[str]:
        """The names of the parameters that are being averaged."""
        named = wrappers.named_parameters(self.weights.model)
        return [name for name, parameter in named.items() if parameter in self._sums]

    def follow_changes(self) -> None:
        """Begins to average any parameter that has been unfrozen since the last call."""
        if any(parameter.requires_grad for parameter in self._frozen):
            self.include()

    def include(self, names: Collection[str] = ()) -> None:
        """Begins to average these parameters, and all that are trainable now."""
        named, averages = wrappers.named_parameters(self.weights.model), self.weights.stand_ins
        wanted = set(names)
        for name, parameter in named.items():
            if parameter not in averages and (parameter.requires_grad or name in wanted):
                averages[parameter] = average = parameter.detach().clone()
                # In half precision a small update would round to zero, so sum in float32.
                self._sums[parameter] = average.float() if average.element_size() < 4 else average
        self._frozen = [parameter for parameter in named.values() if parameter not in averages]
        self._trained = [parameter for parameter in named.values() if parameter in averages]
        pairs = [(averages[parameter], self._sums[parameter]) for parameter in self._trained]
        self._narrow = [(average, total) for average, total in pairs if average is not total]
        self._totals = [total for _, total in pairs]

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Moves the averages towards the weights, after this step of the stage.

        The decay ramps up with the step, so that the first weights are soon forgotten.
        """
        decay = min(self._decay, (1 + step) / (10 + step))
        sums, weights = _locals(self._totals), _locals(self._trained)
        if self._narrow:
            for total, weight in zip(sums, weights, strict=True):
                total.lerp_(weight.to(total.dtype), 1 - decay)
        elif sums:
            private.lerp_each(sums, weights, 1 - decay)
        for average, total in self._narrow:
            local_part(average).copy_(local_part(total))

    @torch.no_grad()
    def restart(self, only: Collection[torch.Tensor] | None = None) -> None:
        """Sets each average, or those of these parameters, to its parameter's present value."""
        for copies in (self.weights.stand_ins, self._sums):
            for parameter, copy in copies.items():
                if only is None or parameter in only:
                    local_part(copy).copy_(local_part(parameter))


def at_evaluation_point(
    optimizers: Sequence[Any], left_out: Collection[torch.Tensor]
) -> dict[torch.Tensor, torch.Tensor]:
    """Returns copies of the parameters, but for those `left_out`, as `optimizer.eval()` sets them.

    The training's own values stay as they are.
    """
    moved = [p for optimizer in optimizers for p in parameters_of(optimizer) if p not in left_out]
    with modes.optimizers_evaluating(optimizers if moved else ()):
        return {parameter: parameter.detach().clone() for parameter in moved}


@contextmanager
def swapped_weights(model: nn.Module, weights: nn.Module, world_size: int) -> Iterator[None]:
    """Within the block, the model has the weights and buffers that a checkpoint would be scored on.

    Those are `weights`, and rank 0's buffers. Afterwards the model is as it was.
    """
    with ExitStack() as stack:
        if isinstance(weights, ModelVariant):
            stack.enter_context(_swapped(weights))
        backup = stack.enter_context(Backup())
        stack.callback(modes.reshard, model)
        for module in model.modules() if world_size > 1 else ():
            for buffer in modes.saved_buffers(module).values():
                if not is_dtensor(buffer):
                    backup.tensor(buffer)
                    dist.broadcast(buffer, src=0)
        yield


@contextmanager
def _swapped(weights: ModelVariant) -> Iterator[None]:
    _swap(weights)
    try:
        yield
    finally:
        _swap(weights)


@torch.no_grad()
def _swap(weights: ModelVariant) -> None:
    """Exchanges one tensor at a time, so that memory never holds another copy of the model."""
    for pair in weights.stand_ins.items():
        parameter, stand_in = _locals(pair)
        held = parameter.clone()
        parameter.copy_(stand_in)
        stand_in.copy_(held)


def _locals(tensors: Iterable[Any]) -> list[torch.Tensor]:
    return [local_part(tensor) for tensor in tensors]
