"""What saving and restoring have cost, and what they have protected.

A writer fills in its `CheckpointMetrics`, which users read as `saver.metrics`. The trainer logs
them, and they can be exported to Prometheus.
"""

from __future__ import annotations

import itertools
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from milepost.errors import import_extra

EDGES = tuple(0.001 * 1.5**power for power in range(41))
"""The upper edges of a histogram's buckets, in seconds: from 1 ms to about 3 hours."""


_PREFIX = "milepost_checkpoint"
_HISTOGRAMS = {
    "blocked": "How long each save held the training loop.",
    "written": "How long each save took to become durable.",
    "read": "How long each resume took.",
}


class Histogram:
    """The distribution of some durations, in seconds.

    Attributes:
        edges: The buckets' upper edges.
        counts: `counts[i]` is how many were above `edges[i - 1]`, up to `edges[i]`. The last is how
            many were above all the edges.
        count: The number of durations.
        sum: Their total.
        last: The newest of them.
    """

    edges = EDGES

    def __init__(self) -> None:
        self.counts = [0] * (len(EDGES) + 1)
        self.count = 0
        self.sum = 0.0
        self.last = 0.0

    def observe(self, seconds: float) -> None:
        """Adds a duration."""
        self.counts[bisect_left(EDGES, seconds)] += 1
        self.count += 1
        self.sum += seconds
        self.last = seconds

    def extend_last(self, seconds: float) -> None:
        """Adds a later wait to the newest duration."""
        self.counts[bisect_left(EDGES, self.last)] -= 1
        self.last += seconds
        self.counts[bisect_left(EDGES, self.last)] += 1
        self.sum += seconds

    def __repr__(self) -> str:
        return f"Histogram(count={self.count}, sum={self.sum:.6g})"


@dataclass
class CheckpointMetrics:
    """The costs of one Checkpointer's saves and resumes. All start at zero."""

    label: str
    """The Checkpointer's label, under which they are logged and exported."""
    blocked: Histogram = field(default_factory=Histogram)
    """How long each save held the loop, at the optimizer's step too."""
    written: Histogram = field(default_factory=Histogram)
    """How long each save took from its snapshot to being durable."""
    read: Histogram = field(default_factory=Histogram)
    """How long each resume took."""
    sizes: Counter[int] = field(default_factory=Counter)
    """The number of saves of each size, by `Checkpoint.nbytes`."""
    training_time_saved: float = 0.0
    """The seconds of wall time that checkpoints have protected from a crash."""

    def scalars(self) -> dict[str, float]:
        """Sums the metrics up as plain numbers, for a log.

        Returns:
            The totals and the latest durations, under names such as `checkpoint/blocked_seconds`,
            which start with the label.
        """
        values = {
            "saves": float(self.written.count),
            "blocked_seconds": self.blocked.sum,
            "written_seconds": self.written.sum,
            "read_seconds": self.read.sum,
            "last_blocked_seconds": self.blocked.last,
            "last_written_seconds": self.written.last,
            "bytes": float(sum(size * count for size, count in list(self.sizes.items()))),
            "training_time_saved": self.training_time_saved,
        }
        return {f"{self.label}/{name}": value for name, value in values.items()}

    def export_to_prometheus(self, registry: Any = None) -> None:
        """Publishes these metrics under their label. Each scrape then reads their present values.

        It needs the `prometheus` extra.

        Args:
            registry: A `prometheus_client` registry. By default it is the global one.
        """
        core = import_extra("prometheus_client.core", "prometheus")
        registry = core.REGISTRY if registry is None else registry
        if registry not in _collectors:
            _collectors[registry] = _Collector(core)
            registry.register(_collectors[registry])
        _collectors[registry].by_label[self.label] = self


class _Collector:
    """Shows metrics to Prometheus. One for each registry, since it takes each name only once."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self.by_label: dict[str, CheckpointMetrics] = {}

    def collect(self) -> Iterator[Any]:
        sources = list(self.by_label.values())
        for name, meaning in _HISTOGRAMS.items():
            family = self._core.HistogramMetricFamily(
                f"{_PREFIX}_{name}_seconds", meaning, labels=["label"]
            )
            for metrics in sources:
                histogram = getattr(metrics, name)
                edges = [*map(repr, histogram.edges), "+Inf"]
                buckets = list(zip(edges, itertools.accumulate(histogram.counts), strict=True))
                family.add_metric([metrics.label], buckets, histogram.sum)
            yield family
        protected = self._core.CounterMetricFamily(
            f"{_PREFIX}_training_time_saved_seconds", "Time protected.", labels=["label"]
        )
        written = self._core.CounterMetricFamily(
            f"{_PREFIX}_bytes", "Bytes saved.", labels=["label"]
        )
        for metrics in sources:
            protected.add_metric([metrics.label], metrics.training_time_saved)
            written.add_metric([metrics.label], metrics.scalars()[f"{metrics.label}/bytes"])
        yield from (protected, written)


_collectors: weakref.WeakKeyDictionary[Any, _Collector] = weakref.WeakKeyDictionary()
