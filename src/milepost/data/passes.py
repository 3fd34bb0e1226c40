"""Reads evaluation data in passes, each of which starts at the beginning.

Scoring and export use this, so that every checkpoint sees the same examples. Training data goes
through `endless` instead.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from milepost.data import set_epoch
from milepost.data.adapter import has_stock_samplers, iterate, torch_generators
from milepost.data.batches import count_examples, first_examples
from milepost.data.endless import checked_source
from milepost.data.loader import Loader


class Passes:
    """Starts any number of passes over the data that `build` returns.

    A Loader or a stock DataLoader is built once and rewound. Other data is built for each pass.
    """

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._kept: Any = None

    def start(
        self, steps: int | None = None, samples: int | None = None, *, together: bool = False
    ) -> Iterator[tuple[Any, int]]:
        """Begins a pass, which yields each batch and how many of its examples count on this rank.

        The pass ends after `steps` batches or `samples` examples, if either is given. `together`
        says that all the ranks make this pass.
        """
        source = checked_source(self._build()) if self._kept is None else self._kept
        is_rewindable = has_stock_samplers(source) and not source.persistent_workers
        if is_rewindable or isinstance(source, Loader):
            self._kept = source
        if isinstance(source, Loader):
            loader = source.restarted(samples, together=together, seed=0)
            return ((batch, loader.examples) for batch in itertools.islice(loader, steps))
        set_epoch.rewind(source)
        for generator in torch_generators(source):
            generator.manual_seed(generator.initial_seed())
        return itertools.islice(_counted(iterate(source), samples), steps)


def rewindable(data: Any) -> Callable[[], Any]:
    """Makes a builder for `Passes` of data that a user hands over only once.

    `data` is a function, an iterator or a collection. An iterator without a state keeps its batches
    in memory, for later passes.
    """
    if callable(data) and not hasattr(data, "__iter__"):
        return data  # type: ignore[no-any-return]
    if isinstance(checked_source(data), Loader):
        return lambda: data
    if hasattr(data, "state_dict") and hasattr(data, "load_state_dict"):
        beginning = copy.deepcopy(data.state_dict())

        def rewind() -> Any:
            data.load_state_dict(copy.deepcopy(beginning))
            return data

        return rewind
    if isinstance(data, Iterator):
        (unread,) = itertools.tee(data, 1)  # Remembers the batches that any pass has taken.
        return unread.__copy__  # type: ignore[attr-defined, no-any-return]
    return lambda: data


def _counted(batches: Iterator[Any], samples: int | None) -> Iterator[tuple[Any, int]]:
    while samples is None or samples > 0:
        try:
            batch = next(batches)
        except StopIteration:
            return
        examples = count_examples(batch)
        if samples is not None:
            if examples > samples:
                batch, examples = first_examples(batch, samples), samples
            samples -= examples
        yield batch, examples
