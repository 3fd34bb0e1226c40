"""Reads the metrics that a task returns for a batch, and averages them by their weights.

Training and evaluation both use it. It runs at every training step, so it never waits for a GPU
until `Tally.results` is called.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.errors import UsageError
from milepost.experiment.task import Output, Sum
from milepost.runtime.distributed import Ranks

Sums = dict[str, tuple[float, float, bool]]
"""For each metric: its weighted sum, its weight, and whether it is a `Total`."""


class Mean(NamedTuple):
    """A value and its weight. On CUDA they stay tensors, since reading them would wait for it."""

    value: Any
    weight: Any


class Total(Mean):
    """A metric whose values are added up over batches, and not averaged."""


def as_output(result: Any) -> Output:
    """Returns what a task's `loss`, `evaluate` or `decode` gave as an `Output`.

    A mapping holds metrics, perhaps with a `loss` among them. Anything else is the loss. Raises
    UsageError for a `(loss, metrics)` tuple.
    """
    if isinstance(result, Output):
        return result
    if type(result) is not torch.Tensor and isinstance(result, Mapping):
        if hasattr(result, "to_tuple"):  # A Transformers output, whose other fields aren't metrics.
            return Output(result.get("loss"))
        return Output(result.get("loss"), {k: v for k, v in result.items() if k != "loss"})
    if type(result) is tuple and len(result) == 2 and isinstance(result[1], Mapping):
        raise UsageError("Return a loss with metrics as mp.Output(loss, metrics), not as a tuple.")
    return Output(result)


def read_metrics(output: Output, examples: int, skip: Collection[str] = ()) -> dict[str, Mean]:
    """Returns one batch's loss and metrics, each with its weight, less those named in `skip`.

    A plain number weighs as much as the batch has `examples`. A nested dict is flattened to names
    like `outer/inner`. Raises UsageError for a value that is no metric.
    """
    metrics: dict[str, Mean] = {}
    if output.loss is not None:
        _read("loss", output.loss, examples, metrics)
    for name, value in output.metrics.items():
        if name not in skip:
            _read(str(name), value, examples, metrics)
    return metrics


def _read(name: str, value: Any, examples: int, into: dict[str, Mean]) -> None:
    # A fast path for the usual loss, which is read at every step.
    if type(value) is torch.Tensor and not value.ndim and value.is_cpu:
        into[name] = Mean(float(value.item()), float(examples))
    elif isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        values = torch.as_tensor(value).detach()
        wide = values.float() if values.is_cuda else values.cpu().double()
        into[name] = Mean(_number(name, wide.mean()), float(len(values)))
    elif isinstance(value, Sum):
        is_array = isinstance(value.value, torch.Tensor | np.ndarray)
        into[name] = Total(_number(name, value.value.sum() if is_array else value.value), 1.0)
    elif isinstance(value, tuple) and len(value) == 2:
        into[name] = Mean(_number(name, value[0]), _number(name, value[1]))
    elif not isinstance(value, torch.Tensor) and isinstance(value, Mapping):
        for key, item in value.items():
            _read(f"{name}/{key}", item, examples, into)
    else:
        into[name] = Mean(_number(name, value), float(examples))


def scalar_of(tensor: torch.Tensor) -> Any:
    """Returns a tensor's one value as a float, or on CUDA as a copy, since reading it would wait.

    It is copied because the tensor may be reused, as a CUDA graph's output is. Other accelerators
    give a float, since they may lack the float64 in which values are added up.
    """
    if tensor.is_cuda:
        return tensor.detach().reshape(()).to(torch.float32, copy=True)
    return float(tensor.item())


def _number(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        if hasattr(value, "full_tensor"):
            value = value.full_tensor()
        return scalar_of(value)
    if isinstance(value, numbers.Real | np.bool_) or (
        isinstance(value, np.ndarray) and not value.ndim
    ):
        return float(value)
    raise UsageError(
        f"The metric {name} is {value!r:.80}. A metric is a number, a (value, weight) pair, a "
        "Sum, a tensor with a value per example, or a dict of these. One with update and compute "
        "comes from build_metrics."
    )


class Tally:
    """Accumulates weighted means and sums over batches. It is false while it is empty."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, metrics: Mapping[str, Mean], prefix: str = "") -> None:
        """Adds one batch's metrics, each under its name with `prefix` before it."""
        for name, metric in metrics.items():
            value, weight = metric
            entry = self._sums.get(prefix + name)
            if entry is None:
                entry = self._sums[prefix + name] = [0.0, 0.0, type(metric) is Total]
            # A mean over nothing is NaN, and must not spoil the others.
            if type(weight) is not float and isinstance(weight, torch.Tensor):
                entry[0] = entry[0] + torch.where(weight == 0, 0.0, weight.double() * value)
            elif weight:
                is_number = type(value) in (float, int) or not isinstance(value, torch.Tensor)
                entry[0] = entry[0] + (value if is_number else value.double()) * weight
            entry[1] = entry[1] + weight

    def combined(self) -> dict[str, Mean]:
        """Returns all that was added as one batch's metrics, without waiting for a GPU."""
        return {
            name: Total(total, 1.0) if adds_up else Mean(_divide(total, weight), weight)
            for name, (total, weight, adds_up) in self._sums.items()
        }

    def sums(self) -> Sums:
        """Returns what has been added so far as plain numbers, which waits for a GPU."""
        return {name: (float(t), float(w), adds_up) for name, (t, w, adds_up) in self._sums.items()}

    def merge(self, sums: Sums) -> None:
        """Adds what another tally's `sums` returned."""
        for name, (total, weight, adds_up) in sums.items():
            before = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = [before[0] + total, before[1] + weight, adds_up]

    def results(self, ranks: Ranks | None = None) -> dict[str, float]:
        """Returns each metric's mean or sum as a float. A mean with no weight is NaN.

        With `ranks` the results are over all ranks, and each of them must call this.
        """
        merged = Tally()
        for sums in ranks.exchange_by_share(self.sums()) if ranks else [self.sums()]:
            merged.merge(sums)
        return {name: metric.value for name, metric in merged.combined().items()}


def _divide(total: Any, weight: Any) -> Any:
    return total / weight if isinstance(weight, torch.Tensor) or weight else math.nan
