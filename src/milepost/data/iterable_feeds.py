"""What a feed is, and the feeds for data that can only be iterated."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch

from milepost import distributed
from milepost.data import epochs, seeding
from milepost.data.batches import count_examples, fingerprint
from milepost.data.sources import is_plain_data_loader, iterate, own_generators
from milepost.errors import MismatchError, UsageError, require
from milepost.log import Logger

logger = Logger(__name__)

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
        self._seed = seeding.derive(seed, distributed.share()[0])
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
            with seeding.isolated(self._seed, self._epoch):
                self._iterator = iterate(self._source)
        elif epochs.has_news(self._listeners, self._epoch):  # An evaluation has used the dataset.
            self._tell_epoch(again=False)
        with seeding.isolated(self._seed, self._epoch, self._position):
            return next(self._iterator, _END)

    def _begin_epoch(self) -> None:
        self._tell_epoch(again=not self._position)
        epochs.restart_workers(self._source)

    def _tell_epoch(self, *, again: bool) -> None:
        is_told = self._epoch >= self._told_from
        sampler = getattr(self._source, "sampler", None)
        self._listeners = epochs.listeners(*([self._source, sampler] if is_told else [sampler]))
        with seeding.isolated(self._seed, self._epoch, "set_epoch"):
            epochs.tell(self._listeners, self._epoch, again=again)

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
