"""Notices that training has diverged."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from milepost.distributed import Ranks
from milepost.experiment.options import Divergence
from milepost.scoring.metrics import Mean
from milepost.tensors.sharding import local_part

_MEAN_STEPS = 20
"""The running mean spans about this many steps, and no spike counts before it has seen half."""


class Fault(NamedTuple):
    step: int
    draw: int
    """Which draw of data the step took. It runs ahead of the step once data is skipped."""
    reason: str


class Guard:
    def __init__(self, options: Divergence, ranks: Ranks, device: torch.device) -> None:
        self._options = options
        self._ranks = ranks
        self._reads_are_free = device.type == "cpu"
        self._unread: list[tuple[int, int, Any, Mapping[str, Mean]]] = []
        self.means: dict[Any, list[Any]] = {}
        """For each stage and task, how many losses it has seen and their running mean."""

    def observe(
        self, step: int, draw: int, series: Any, metrics: Mapping[str, Mean], *, now: bool
    ) -> Fault | None:
        """The first fault on any rank. A GPU's values are read only `now`, since that waits."""
        self._unread.append((step, draw, series, metrics))
        return self.flush() if now or self._reads_are_free else None

    def flush(self) -> Fault | None:
        unread, self._unread, fault = self._unread, [], None
        for step, draw, series, metrics in unread:
            if reason := self._judge(series, metrics):
                fault = Fault(step, draw, reason)
                break
        return self._agree(fault)

    def check_weights(self, step: int, draw: int, model: nn.Module) -> Fault | None:
        """For a checkpoint that is about to be published, and that a roll-back may rely on."""
        if not (self._options.check_weights or self._options.rollbacks):
            return None
        broken = (n for n, p in model.named_parameters() if not local_part(p).isfinite().all())
        name = next(broken, None)
        return self._agree(Fault(step, draw, f"{name} isn't finite") if name else None)

    def _agree(self, fault: Fault | None) -> Fault | None:
        if self._ranks.size == 1 or not self._ranks.largest([fault is not None])[0]:
            return fault
        return min(found for found in self._ranks.exchange(fault) if found)

    def _judge(self, series: Any, metrics: Mapping[str, Mean]) -> str | None:
        options = self._options
        if "loss" in metrics and metrics["loss"].weight:
            loss = float(metrics["loss"].value)
            if not math.isfinite(loss):
                return f"the loss is {loss}"
            if options.max_loss and loss > options.max_loss:
                return f"the loss is {loss:.4g}, above the limit of {options.max_loss:g}"
            if options.spike:
                seen, mean = self.means.get(series, (0, 0.0))
                if seen >= _MEAN_STEPS // 2 and 0 < options.spike * mean < loss:
                    return f"the loss is {loss:.4g}, against a running mean of {mean:.4g}"
                self.means[series] = [seen + 1, mean + (loss - mean) / min(seen + 1, _MEAN_STEPS)]
        norm = metrics.get("grad_norm")
        if norm and norm.weight and not math.isfinite(norm.value):
            return f"the gradients' norm is {float(norm.value)}"
        return None
