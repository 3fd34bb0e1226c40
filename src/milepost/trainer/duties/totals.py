"""Adds up each `Sum` metric over the whole run, such as the tokens seen."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from milepost.evaluation.aggregation import Total
from milepost.experiment.multitask import qualified
from milepost.runtime.distributed import Ranks
from milepost.trainer.duties.duty import Step

Shares = list[dict[str, float]]
"""The totals of each share of the batch. Kept apart, they don't depend on when a save came."""


class Totals:
    """All ranks must call `of_all_ranks` and `shares` together."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.restore([])

    def restore(self, saved: Shares | None) -> None:
        """None where the steps so far weren't counted, so that no total can be right."""
        self._is_known = saved is not None
        self._own: dict[str, Any] = defaultdict(float)
        share, count = (n // self._ranks.peers for n in (self._ranks.rank, self._ranks.size))
        for totals in (saved or [])[share::count]:
            for name, total in totals.items():
                self._own[name] += total

    def after_step(self, step: Step) -> None:
        for name, metric in step.outcome.metrics.items():
            if type(metric) is Total:
                value = metric.value
                wide = value.double() if isinstance(value, torch.Tensor) else value
                self._own[qualified(step.task, name)] += wide

    def shares(self) -> Shares | None:
        if not self._is_known:
            return None
        own = {name: float(total) for name, total in self._own.items()}
        shares = self._ranks.exchange_by_share(own)
        return shares if any(shares) else []

    def of_all_ranks(self) -> dict[str, float]:
        """Under the names that they are logged by."""
        sums: dict[str, float] = defaultdict(float)
        for totals in self.shares() or ():
            for name, total in totals.items():
                sums[f"total/{name}"] += total
        return dict(sums)
