"""Scores an experiment's stage on one split: every task of it, under its own name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

from torch import nn

from milepost.data.passes import Passes
from milepost.evaluation.scorer import TOTAL_SAMPLES, Scorer
from milepost.experiment.builders import data_builder, task_models
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.multitask import qualified
from milepost.experiment.task import Output, defines
from milepost.runtime.distributed import Ranks


class SplitScorer:
    def __init__(
        self,
        experiment: Experiment,
        split: str,
        job: Context,
        method: Literal["evaluate", "decode"] = "evaluate",
        ranks: Ranks | None = None,
        should_give_up: Callable[[], object] = lambda: False,
    ) -> None:
        self._experiment = experiment
        self._split = split
        self._job = job
        self._method = method
        self._ranks = ranks or Ranks(alone=True)
        self._options = experiment.eval if method == "evaluate" else experiment.decode
        self._should_give_up = should_give_up
        self._stage: int | None = None
        self._scorers: dict[str | None, Scorer] = {}

    def score(
        self,
        stage: int,
        model: nn.Module,
        steps: int | None = None,
        on_output: Callable[[str | None, Output, int], None] | None = None,
    ) -> dict[str, float]:
        if stage != self._stage:
            self._stage, self._scorers = stage, {}
        scores: dict[str, float] = {}
        total = 0.0
        for name, task, part in task_models(self._experiment, stage, model):
            if self._method == "decode" and not defines(task, "decode"):
                continue
            if name not in self._scorers:
                data = Passes(data_builder(task, self._split, self._job))
                function = getattr(task, self._method)
                self._scorers[name] = Scorer(
                    function, data, self._job, task.build_metrics, self._ranks, self._should_give_up
                )
            listener = functools.partial(on_output, name) if on_output else None
            limits = steps or self._options.steps, self._options.samples
            results = self._scorers[name].score(part, *limits, listener)
            scores |= {qualified(name, metric): value for metric, value in results.items()}
            total += results[TOTAL_SAMPLES]
        return scores | {TOTAL_SAMPLES: total}
