"""Measures and scales gradients, whether they are dense, sparse or sharded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from milepost.tensors.sharding import is_dtensor, local_part


def total_norm(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    # A sparse gradient may list a row several times, and the parts must be added up first.
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norm: Any = nn.utils.get_total_norm(dense)
    whole: torch.Tensor = norm.full_tensor() if is_dtensor(norm) else norm
    return whole


def clip(parameters: Sequence[torch.Tensor], limit: float, norm: torch.Tensor) -> None:
    sparse = {p for p in parameters if p.grad is not None and p.grad.is_sparse}
    nn.utils.clip_grads_with_norm_([p for p in parameters if p not in sparse], limit, norm)
    for parameter in sparse:
        scale_gradient(parameter, (limit / (norm + 1e-6)).clamp(max=1.0))  # Torch's formula.


def scale_gradient(parameter: torch.Tensor, factor: Any) -> None:
    if parameter.grad is None:
        return
    if parameter.grad.is_sparse:  # Not in place, since its rows may share memory.
        parameter.grad = parameter.grad * factor
    else:
        local_part(parameter.grad).mul_(factor)
