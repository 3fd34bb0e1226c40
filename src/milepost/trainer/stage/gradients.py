"""Measures, clips, scales and averages gradients, whether they are dense, sparse or sharded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from milepost.tensors.dtensors import is_dtensor, local_part
from milepost.tensors.optimizers import parameters_of


def total_norm(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns the 2-norm of all these parameters' gradients, over all shards."""
    norms = []
    for group in _by_mesh(parameters) or [[]]:
        gradients: list[Any] = [parameter.grad for parameter in group]
        # A sparse gradient may list a row several times, and the parts must be added up first.
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        norm: Any = nn.utils.get_total_norm(dense)
        norms.append(norm.full_tensor() if is_dtensor(norm) else norm)
    return norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)


def clip(parameters: Sequence[torch.Tensor], limit: float, norm: torch.Tensor) -> None:
    """Scales the gradients, whose `total_norm` is `norm`, so that it is at most `limit`."""
    sparse = {p for p in parameters if p.grad is not None and p.grad.is_sparse}
    for group in _by_mesh([p for p in parameters if p not in sparse]):
        nn.utils.clip_grads_with_norm_(group, limit, norm)
    for parameter in sparse:
        scale(parameter, (limit / (norm + 1e-6)).clamp(max=1.0))  # Torch's formula.


def _by_mesh(parameters: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Groups the parameters that have a gradient by mesh, since no operation can span several."""
    groups: dict[object, list[torch.Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


def scale(parameter: torch.Tensor, factor: Any) -> None:
    """Multiplies a parameter's gradient by `factor`, if it has one."""
    if parameter.grad is None:
        return
    if parameter.grad.is_sparse:  # Not in place, since its rows may share memory.
        parameter.grad = parameter.grad * factor
    else:
        local_part(parameter.grad).mul_(factor)


def all_reduce(parameters: Iterable[torch.Tensor], share: float) -> None:
    """Replaces each unsharded gradient by the ranks' sum, with this rank's weighted by `share`."""
    for parameter in parameters:
        if parameter.grad is not None and not is_dtensor(parameter):
            scale(parameter, share)
            dist.all_reduce(parameter.grad)


def average_at_each_step(
    optimizers: Iterable[torch.optim.Optimizer], share: Callable[[], float]
) -> None:
    """Makes each optimizer average its gradients over the ranks just before it steps.

    This does DDP's work for a `train_step`, which may call any submodule and step at any time.
    `share` returns this rank's share of the step's examples.
    """

    def average(optimizer: torch.optim.Optimizer, arguments: Any, keywords: Any) -> Any:
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)

        def averaged_closure() -> torch.Tensor:
            # The loss is averaged too, so that the ranks' line searches agree.
            loss: torch.Tensor = closure().detach() * share()
            all_reduce(parameters_of(optimizer), share())
            dist.all_reduce(loss)
            return loss

        if closure:
            return arguments[:1], keywords | {"closure": averaged_closure}
        return all_reduce(parameters_of(optimizer), share())

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(average)
