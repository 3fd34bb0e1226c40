"""What can be told of the data that a task gives, from the outside."""

from __future__ import annotations

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from milepost.data import rng, set_epoch
from milepost.data.batches import count_examples, fingerprint, leaves
from milepost.data.loader import Loader, SavedBy
from milepost.data.streams.datasets_library import (
    dataset_of,
    is_one,
    is_unseeded,
    resume_one_pass_only,
    shuffle_generators,
)
from milepost.data.workers import shield_workers_of
from milepost.errors import MismatchError, UsageError, require
from milepost.log import Logger
from milepost.runtime import distributed

logger = Logger(__name__)


def checked_source(source: Any) -> Any:
    items = (
        source.values()
        if isinstance(source, dict)
        else source
        if isinstance(source, list | tuple)
        else ()
    )
    require(
        not any(isinstance(item, Loader | DataLoader) for item in itertools.islice(items, 1)),
        "The data must be one loader, for the split that is asked for, not a collection of them.",
    )
    require(
        isinstance(source, IterableDataset) or not isinstance(source, Dataset),
        "The data must come in batches: wrap the dataset as mp.Loader(dataset, batch_size).",
    )
    require(
        isinstance(source, Iterable) or hasattr(source, "__next__"),
        f"The data must be a Loader or an iterable of batches, not a {type(source).__name__}. "
        "Wrap a dataset as mp.Loader(dataset, batch_size).",
    )
    return source


def iterate(source: Any) -> Iterator[Any]:
    shield_workers_of(source)
    iterator: Iterator[Any] = iter(source) if isinstance(source, Iterable) else source
    return iterator


def is_plain_data_loader(source: Any) -> bool:
    """Whether an epoch of it depends only on generators that can be seen and set."""
    if type(source) is not DataLoader or isinstance(source.dataset, IterableDataset):
        return False
    samplers = [s for s in (source.sampler, source.batch_sampler) if s is not None]
    stock = all(type(s).__module__.startswith("torch.") for s in samplers)
    return stock and not source.persistent_workers


def own_generators(source: Any) -> list[torch.Generator]:
    holders = [source, source.sampler] if isinstance(source, DataLoader) else []
    found = [getattr(holder, "generator", None) for holder in holders]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def state_holder(source: Any) -> Any:
    # Workers iterate over copies of the dataset, so its state here would never move.
    inner = source.dataset if isinstance(source, DataLoader) and not source.num_workers else None
    for candidate in (source, inner if isinstance(inner, IterableDataset) else None):
        # Accelerate's loaders have the methods even where the loader in them has no state.
        own = getattr(candidate, "base_dataloader", candidate)
        if hasattr(own, "state_dict") and hasattr(own, "load_state_dict"):
            return candidate
    return None


_END = object()

Builder = Callable[..., Any]
"""Gives the data; for an iterator that has run out, given the new epoch."""


class Feed(ABC):
    @abstractmethod
    def draw(self) -> tuple[Any, int]:
        """The next batch, and how many of its examples count on this rank."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def check_state_dict(self, state: dict[str, Any]) -> None:
        """Raises MismatchError for the position in other data, and changes nothing."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def view(self) -> Any:
        """The data for a user to look into, without moving this feed."""

    @abstractmethod
    def close(self) -> None: ...


class IterableFeed(Feed):
    """Each batch is drawn under its own seed, so the data and the model don't share a stream."""

    own_key: str
    """A key that only this kind of feed has in its state."""

    def __init__(self, source: Any, build: Builder, seed: int) -> None:
        self._source = source
        self._build = build
        self._seed = rng.derive(seed, distributed.share()[0])
        self._iterator: Iterator[Any] | None = None
        self._epoch = 0
        self._position = 0
        self._opening = ""
        self._listeners: list[Any] = []
        self._told_from = 0
        """Before this epoch only the sampler is told it, as in a run of the first release."""

    def draw(self) -> tuple[Any, int]:
        batch = self._next_in_epoch()
        if batch is _END and self._position:
            self._epoch, self._position, self._iterator = self._epoch + 1, 0, None
            if hasattr(self._source, "__next__"):  # This iterator can't be started again.
                self._source = self._build(self._epoch)
            batch = self._next_in_epoch()
        if batch is _END:
            raise UsageError(
                f"The training data gave no batch in epoch {self._epoch}. build_data must give "
                "data that isn't empty, and a new iterator each time that it is called."
            )
        if not self._position and self._epoch < 2 and isinstance(self._source, Iterator):
            self._warn_if_repeating(fingerprint(batch))
        self._position += 1
        return batch, count_examples(batch)

    def view(self) -> Any:
        fresh = self._build()
        require(
            fresh is not self._source or not hasattr(fresh, "__next__"),
            "build_data gives the training's own iterator again, so a look would move it.",
        )
        return fresh

    def close(self) -> None:
        self._iterator = None

    def _warn_if_repeating(self, opening: str) -> None:
        if self._epoch and opening == self._opening:
            logger.notice(
                "The training data's second epoch starts as its first did. If it is meant to be "
                "shuffled, return a Loader or a DataLoader itself, or shuffle inside a generator."
            )
        self._opening = opening

    def _next_in_epoch(self) -> Any:
        if self._iterator is None:
            self._begin_epoch()
            with rng.isolated(self._seed, self._epoch):
                self._iterator = iterate(self._source)
        elif set_epoch.has_news(
            self._listeners, self._epoch
        ):  # An evaluation has used the dataset.
            self._tell_epoch(again=False)
        with rng.isolated(self._seed, self._epoch, self._position):
            return next(self._iterator, _END)

    def _begin_epoch(self) -> None:
        self._tell_epoch(again=not self._position)
        set_epoch.restart_workers(self._source)

    def _tell_epoch(self, *, again: bool) -> None:
        is_told = self._epoch >= self._told_from
        sampler = getattr(self._source, "sampler", None)
        self._listeners = set_epoch.listeners(*([self._source, sampler] if is_told else [sampler]))
        with rng.isolated(self._seed, self._epoch, "set_epoch"):
            set_epoch.tell(self._listeners, self._epoch, again=again)

    def _place(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "position": self._position, "told_from": self._told_from}
        return place | {"ranks": distributed.share()[1]}

    def check_state_dict(self, state: dict[str, Any]) -> None:
        if self.own_key not in state:
            raise MismatchError("The checkpoint's position is of another kind of training data.")

    def _take_up(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self._told_from = state.get("told_from", state["epoch"] + bool(state["position"]))
        if state["ranks"] != distributed.share()[1]:
            logger.inexact(
                "The data's position was saved on %d ranks. Only a Loader goes on exactly from "
                "there on %d; this data may lose or repeat samples.",
                *(state["ranks"], distributed.share()[1]),
            )


class ReplayedFeed(IterableFeed):
    """Resumes by drawing the batches again: of this epoch for a plain DataLoader, else all."""

    own_key = "drawn"

    def __init__(self, source: Any, build: Builder, seed: int) -> None:
        super().__init__(source, build, seed)
        self._drawn = 0
        self._last = ""
        self._generators: list[torch.Tensor] = []
        self._pending: dict[str, Any] | None = None

    def draw(self) -> tuple[Any, int]:
        if self._pending:
            self._replay(self._pending)
        batch, examples = super().draw()
        self._drawn += 1
        self._last = fingerprint(batch)
        return batch, examples

    def state_dict(self) -> dict[str, Any]:
        own = {"drawn": self._drawn, "last": self._last, "generators": self._generators}
        return self._pending or self._place() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._take_up(state)
        self._pending = state  # Put off, since a finished run never draws again.

    def _begin_epoch(self) -> None:
        super()._begin_epoch()
        self._generators = [generator.get_state() for generator in own_generators(self._source)]

    def _replay(self, state: dict[str, Any]) -> None:
        if self._drawn:
            self._source = self._build()
        self._pending, self._iterator = None, None
        self._epoch, self._position, count = 0, 0, state["drawn"]
        if not count:
            return
        if is_plain_data_loader(self._source):
            self._epoch, count = state["epoch"], state["position"]
            for generator, saved in zip(
                own_generators(self._source), state["generators"], strict=False
            ):
                generator.set_state(saved)
        logger.notice(
            "The training data (a %s) has no state_dict, so %d batches are drawn again to find "
            "its place. A Loader resumes at once.",
            *(type(self._source).__name__, count),
        )
        for _ in range(count):
            batch, _ = super().draw()
        self._drawn, self._last = state["drawn"], fingerprint(batch)
        if self._last != state["last"]:
            logger.inexact(
                "The replayed data differs from what was drawn before, so this resume is not exact."
                " The data has changed, or has randomness or state that no seed controls."
            )


Anchor = dict[str, Any]
"""An `epoch` and a `position`, with the source's `own` state there."""

_START: Anchor = {"epoch": 0, "position": 0, "own": None}
_COMPARED = 2
"""How many of the last batches a resume must get again."""
_LEAST_INTERVAL, _MOST_INTERVAL = 4, 1000
_BYTES_PER_DRAW, _VALUE_BYTES = 1 << 20, 1 << 16
"""A large state is copied less often. Copying any one value in it costs as much as these bytes."""


class StatefulFeed(IterableFeed):
    own_key = "own"

    def __init__(self, source: Any, build: Builder, seed: int) -> None:
        super().__init__(source, build, seed)
        self._pending: dict[str, Any] | None = None
        self._trail: dict[str, Any] = {
            "first": "",  # Fingerprints of batches.
            "last": [],
            "recent": _START,  # Far enough back for `last` to follow it.
            "newest": _START,
            "epoch_before": _START,
            "since_newest": 0,
            "interval": 1,
        }
        if any(map(is_unseeded, shuffle_generators(source))):
            logger.inexact(
                "The training data is shuffled without a seed, and its state leaves out its buffer."
                " A resume will lose samples, unless you give shuffle() a seed."
            )

    def draw(self) -> tuple[Any, int]:
        if self._pending:
            self._resume(self._pending)
        batch, examples = super().draw()
        self._extend_trail(fingerprint(batch))
        return batch, examples

    def state_dict(self) -> dict[str, Any]:
        return self._pending or self._place() | self._anchor() | {"trail": dict(self._trail)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._take_up(state)
        self._pending = state  # Put off, since a finished run never draws again.

    def _anchor(self) -> Anchor:
        # A second iterator would be started, and its randomness drawn, by asking before the first.
        own = state_holder(self._source).state_dict() if self._epoch or self._position else None
        return {"epoch": self._epoch, "position": self._position, "own": own}

    def _extend_trail(self, batch: str) -> None:
        trail = self._trail
        trail["first"] = trail["first"] or batch
        trail["last"] = [*trail["last"], batch][-_COMPARED:]
        trail["since_newest"] += 1
        if trail["newest"]["epoch"] < self._epoch:
            trail["epoch_before"] = trail["newest"]
        if trail["since_newest"] == _COMPARED:
            trail["recent"] = trail["newest"]
        if trail["since_newest"] >= trail["interval"]:
            anchor = copy.deepcopy(self._anchor())
            trail |= {"newest": anchor, "since_newest": 0, "interval": _interval(anchor["own"])}

    def _resume(self, state: dict[str, Any]) -> None:
        self._pending = None
        if state["own"] is None:
            return
        if "trail" not in state:  # The first release left nothing to compare with.
            self._go(_START if shuffle_generators(self._source) else state, state)
            return
        self._trail = trail = dict(state["trail"])
        has_buffer = bool(shuffle_generators(self._source))
        if not has_buffer and self._is_reached_from(trail["recent"], state):
            if not self._has_state(state):  # A hook has changed it, as a curriculum does.
                self._go(state, state)
            return
        if self._begins_as_before():
            logger.notice(
                "The training data's state_dict leaves something out, such as a shuffle buffer, or "
                "was changed from outside, so earlier batches are drawn again to find its place."
            )
            # A bare stream of `datasets` has nothing left of one epoch in the next.
            is_bare = has_buffer and is_one(dataset_of(self._source))
            nearer = _START | {"epoch": state["epoch"]} if is_bare else trail["epoch_before"]
            for anchor in [nearer, _START] if state["epoch"] else [_START]:
                if self._is_reached_from(anchor, state) and (is_bare or self._has_state(state)):
                    return
        logger.inexact(
            "The training data doesn't give its last batches again, so this resume may not be "
            "exact. It goes on from its own state_dict."
        )
        self._go(state, state)

    def _is_reached_from(self, anchor: Anchor, goal: dict[str, Any]) -> bool:
        try:
            last = self._go(anchor, goal)
        except Exception:  # If its newest state fails too, that error is the one to see.
            return False
        is_there = (self._epoch, self._position) == (goal["epoch"], goal["position"])
        return is_there and last == goal["trail"]["last"]

    def _has_state(self, goal: Anchor) -> bool:
        return fingerprint(self._anchor()["own"]) == fingerprint(goal["own"])

    def _begins_as_before(self) -> bool:
        """Or a replay, which may take long, would be in vain."""
        first = {"epoch": 0, "position": 1, "trail": {"last": [self._trail["first"]]}}
        return self._is_reached_from(_START, first)

    def _go(self, anchor: Anchor, goal: Anchor) -> list[str]:
        """Draws from an anchor up to the goal, and returns the last batches' fingerprints."""
        if anchor["epoch"] and hasattr(self._source, "__next__"):
            self._source = self._build(anchor["epoch"])
        elif self._epoch or self._position:
            self._source = self._build()
        self._epoch, self._position, self._iterator = anchor["epoch"], anchor["position"], None
        if anchor["own"] is not None:
            self._tell_epoch(again=True)  # First, since it may reset what is loaded next.
            resume_one_pass_only(self._source)
            state_holder(self._source).load_state_dict(copy.deepcopy(anchor["own"]))
        last: list[str] = []
        while (self._epoch, self._position) < (goal["epoch"], goal["position"]):
            last = [*last, fingerprint(super().draw()[0])][-_COMPARED:]
        return last


def _interval(own: Any) -> int:
    sizes = (_VALUE_BYTES + getattr(leaf, "nbytes", 0) for leaf in leaves(own))
    return min(max(_LEAST_INTERVAL, sum(sizes) // _BYTES_PER_DRAW), _MOST_INTERVAL)


__all__ = ["Feed", "LoaderFeed", "open_feed"]


def open_feed(build: Builder, seed: int) -> Feed:
    source = checked_source(build())
    if isinstance(source, Loader):
        return LoaderFeed(source.restarted())
    if state_holder(source) is not None:
        return StatefulFeed(source, build, seed)
    return ReplayedFeed(source, build, seed)


class LoaderFeed(Feed):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def draw(self) -> tuple[Any, int]:
        return next(self._loader), self._loader.examples

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def check_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.check_state_dict(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def fit_to_ranks(self, state: dict[str, Any], saved_by: SavedBy) -> dict[str, Any]:
        return self._loader.fit_to_ranks(state, saved_by)

    def view(self) -> Loader:
        return self._loader.copy()

    def close(self) -> None:
        self._loader.close()
