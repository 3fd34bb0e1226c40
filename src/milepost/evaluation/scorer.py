"""Makes one pass of a model over a data set, with fixed randomness so that scores compare.

`Scorer` takes any function and data. `SplitScorer` builds one for each task of an experiment.
Sidecars and the trainer's own evaluation use the same two, so they give the same scores.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from milepost.data.batches import require_same_for_peers, to_device, transform
from milepost.data.passes import Passes
from milepost.errors import require
from milepost.evaluation.aggregation import Tally, as_output, read_metrics
from milepost.experiment.builders import building, data_builder, task_models
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.multitask import qualified
from milepost.experiment.task import Output, can_evaluate, defines
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.tensors.modes import evaluating

logger = Logger(__name__)

TOTAL_SAMPLES = "total_samples"

_LONG_SECONDS = 60.0


class GivenUp(Exception):
    """Raised on all ranks when a pass is cut short, because the process is to end."""


@dataclass
class Scorer:
    """Runs `function(model, batch)` over the data, and averages the metrics that it returns.

    `build_metrics` makes new objects with `update` and `compute` for each pass. `should_give_up` is
    asked between batches. With `ranks`, every rank must call `score`.
    """

    function: Callable[[Any, Any], Any]
    data: Passes
    job: Context
    build_metrics: Callable[[], Mapping[str, Any]] = dict
    ranks: Ranks = field(default_factory=lambda: Ranks(alone=True))
    should_give_up: Callable[[], object] = lambda: False
    _has_spoken: bool = False

    def score(
        self,
        model: nn.Module,
        steps: int | None = None,
        samples: int | None = None,
        on_output: Callable[[Output, int], None] | None = None,
    ) -> dict[str, float]:
        """Returns the metrics of one pass in evaluation mode, with the count as `total_samples`.

        `steps` and `samples` limit the batches and the examples. `on_output` gets each batch's
        output and its number of examples. Raises GivenUp if the pass is cut short, and UsageError
        if the data is empty.
        """
        tally, count = Tally(), 0
        with building(self.job, "evaluation"), evaluating(model):
            whole_set = _WholeSet(self.build_metrics(), self.ranks, self.job.device)
            batches = self.data.start(steps, samples, together=self.ranks.size > 1)
            for batch, examples in self._in_step(batches):
                output = as_output(self.function(model, to_device(batch, self.job.device)))
                whole_set.update(output.metrics if examples else {})
                if examples:
                    tally.add(read_metrics(output, examples, skip=whole_set.objects))
                    count += examples
                    if on_output:
                        on_output(output, examples)
            total = sum(self.ranks.exchange_by_share(count))
            require(total, "The data to score gave no examples.")
            return tally.results(self.ranks) | whole_set.compute() | {TOTAL_SAMPLES: float(total)}

    def _in_step(self, batches: Iterator[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
        """Yields each batch with its number of examples, until all ranks have run out.

        A sharded model needs every rank in every forward pass, so a rank that runs out early
        repeats its last batch, with a count of 0.
        """
        last, started = None, time.monotonic()
        while True:
            item = next(batches, None)
            news = [item is not None, not (item or last), bool(self.should_give_up())]
            has_more, has_nothing, gives_up = self.ranks.largest(news)
            if gives_up and has_more:
                raise GivenUp
            if not self._has_spoken and time.monotonic() - started > _LONG_SECONDS:
                self._has_spoken = True
                logger.info("Still scoring. If the data is endless, limit it with --eval.steps.")
            if not has_more:
                return
            require(not has_nothing, "One rank's data to score is empty. A Loader never is.")
            if last is None:
                require_same_for_peers(item, self.ranks)
            last = item or last
            assert last is not None
            yield item or (last[0], 0)


class _WholeSet:
    """Feeds and computes the metrics, such as AUC, that can't be averaged over batches."""

    def __init__(self, objects: Mapping[str, Any], ranks: Ranks, device: torch.device) -> None:
        self.objects = objects
        self._ranks = ranks
        self._device = device
        self._fed: set[str] = set()
        for name, metric in objects.items():
            require(
                hasattr(metric, "update") and hasattr(metric, "compute"),
                f"The whole-set metric {name} needs update and compute methods.",
            )
            if isinstance(metric, nn.Module):
                metric.to(device)
            # Each rank has the whole set already, so torchmetrics mustn't gather it again.
            if hasattr(metric, "_to_sync"):
                metric._to_sync = metric.sync_on_compute = False

    def update(self, metrics: Mapping[str, Any]) -> None:
        if not self.objects:
            return
        own = {name: metrics[name] for name in self.objects if name in metrics}
        if self._ranks.size > 1:
            own = transform(own, lambda x: x.cpu() if isinstance(x, torch.Tensor) else x)
        for given in self._ranks.exchange_by_share(own):
            for name, arguments in given.items():
                self._fed.add(name)
                if self._ranks.size > 1:
                    arguments = to_device(arguments, self._device)
                self.objects[name].update(*arguments if type(arguments) is tuple else (arguments,))

    def compute(self) -> dict[str, float]:
        results = {name: self.objects[name].compute() for name in self.objects if name in self._fed}
        tally = Tally()
        tally.add(read_metrics(Output(metrics=_by_class(results)), 1))
        return tally.results()


def _by_class(result: Any) -> Any:
    """Turns a result with a value for each class into a dict, so that it isn't averaged."""
    if isinstance(result, Mapping):
        return {name: _by_class(value) for name, value in result.items()}
    values = result.tolist() if hasattr(result, "tolist") else result
    return _by_class(dict(enumerate(values))) if isinstance(values, list | tuple) else values


class SplitScorer:
    """Scores an experiment's model on one split, with each task's `evaluate` or `decode`.

    It keeps a stage's data from one pass to the next. The other arguments are as for `Scorer`.
    """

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
        """Returns the metrics of a stage's model, in a `MultiTask` each after its task's name.

        `steps` replaces the experiment's limit on batches. `on_output` gets the task's name, or
        None, with each batch's output and its number of examples.
        """
        if stage != self._stage:
            self._stage, self._scorers = stage, {}
        scores: dict[str, float] = {}
        total = 0.0
        for name, task, part in task_models(self._experiment, stage, model):
            if not (defines(task, "decode") if self._method == "decode" else can_evaluate(task)):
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
