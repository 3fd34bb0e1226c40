"""One pass of a model over a data set, with fixed randomness, so that scores compare."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from milepost.data.batches import require_same_for_peers, to_device, transform
from milepost.data.passes import Passes
from milepost.errors import require
from milepost.evaluation.aggregation import Tally, as_output, read_metrics
from milepost.experiment.builders import building
from milepost.experiment.context import Context
from milepost.experiment.task import Output
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.tensors.modes import evaluating

logger = Logger(__name__)

TOTAL_SAMPLES = "total_samples"

_LONG_SECONDS = 60.0


class GivenUp(Exception):
    """A pass was cut short, on all ranks, since the process is to end."""


@dataclass
class Scorer:
    """Runs `function(model, batch)` over the data. With `ranks`, every rank must call `score`."""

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
        """A sharded model needs every rank in every pass, so one that runs out repeats a batch."""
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
    """Metrics such as AUC, which can't be averaged over batches."""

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
    """A result with a value for each class is no value per example, and isn't averaged."""
    if isinstance(result, Mapping):
        return {name: _by_class(value) for name, value in result.items()}
    values = result.tolist() if hasattr(result, "tolist") else result
    return _by_class(dict(enumerate(values))) if isinstance(values, list | tuple) else values
