"""The training data of `mp.Trainer`: batches without end, and a position that a resume restores.

A `Loader` is that already. Anything else that `build_data` returns goes into an `EndlessLoader`,
which reads it through the `adapter`, one pass for each epoch. Since it can build the data again,
it can do more than the adapter alone: it checks that a resume gets the last batches again, and if
not, goes further back and reads its way to the position.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from milepost.data import rng, set_epoch
from milepost.data.adapter import (
    Method,
    ResumableLoader,
    has_stock_samplers,
    length_of,
    torch_generators,
)
from milepost.data.batches import count_examples, fingerprint, leaves
from milepost.data.fetching import numbers_of, put_back
from milepost.data.loader import Loader
from milepost.data.streams import datasets_library
from milepost.errors import MismatchError, UsageError, require
from milepost.log import Logger
from milepost.runtime import distributed
from milepost.runtime.allowances import DATA, allows, refuse_inexact

logger = Logger(__name__)

Builder = Callable[..., Any]
"""Builds the data. For an iterator that has run out, it is given the new epoch."""
Anchor = dict[str, Any]
"""A point to resume from: an `epoch` and a `position` in it, with the data's `own` state there."""

_END = object()
_START: Anchor = {"epoch": 0, "position": 0, "own": None}
_COMPARED = 2
"""How many of the last batches a resume by the data's own state must get again."""
_LEAST_INTERVAL, _MOST_INTERVAL = 4, 1000
"""The bounds on the number of batches between two anchors."""
_BYTES_PER_DRAW, _VALUE_BYTES = 1 << 20, 1 << 16
"""A large state is copied less often. Copying any one value in it costs as much as these bytes."""


def checked_source(source: Any) -> Any:
    """Returns what `build_data` gave, or raises UsageError if that isn't one source of batches."""
    items = source.values() if isinstance(source, dict) else source
    first = next(iter(items), None) if isinstance(source, dict | list | tuple) else None
    require(
        not isinstance(first, Loader | DataLoader),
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


class EndlessLoader:
    """Gives any other loader what the Trainer uses of a `Loader`: `next`, `examples` and a state.

    `source` is the result of `build()`, which is called again to go back, and for each epoch of an
    iterator. The data's randomness depends on `seed`, the rank's share, the epoch and the batch.
    """

    def __init__(self, source: Any, build: Builder, seed: int) -> None:
        self._build = build
        self._seed = rng.derive(seed, distributed.share()[0])
        self._may_skip = True
        self._origin: dict[str, int] = {}
        """Where the dataset's own generators began, which holds for each later build of it."""
        self._adapt(source)
        self._origin = self._adapter.own_generators.state()
        self.examples = 0
        """The number of examples in the last batch."""
        self._batches: Iterator[Any] | None = None
        self._epoch = self._position = self._drawn = 0
        self._listeners: list[Any] = []
        self._told_from = 0
        """Before this epoch only the sampler gets `set_epoch`, as in a run of the first release."""
        self._pending: dict[str, Any] | None = None
        """A loaded state. It is applied at the next draw, since a finished run never draws."""
        self._epochs_first = self._last = ""
        """The fingerprints of an epoch's first batch, and of the last batch that was drawn."""
        self._generators: list[torch.Tensor] = []
        """The states of a DataLoader's own generators at the start of this epoch."""
        self._start = _START
        """The earliest point to go back to. It moves when the run takes up other data."""
        self._trail = _new_trail(_START)
        """For data with a state of its own: the anchors, and what to compare a resume with."""
        self._is_checked = False
        self._numbers_as_built = numbers_of(getattr(source, "dataset", None))

    def __next__(self) -> Any:
        if self._pending or not self._is_checked:
            distributed.data_ranks().together(self._prepare)
        return self._note(self._draw())

    def _prepare(self) -> None:
        if self._adapter.loads_state and not self._is_checked:
            self._adapter.check_shuffles()
        self._is_checked = True
        if state := self._pending:
            self._pending = None
            self._resume(state)

    def _note(self, batch: Any) -> Any:
        self._drawn, self._last = self._drawn + 1, fingerprint(batch)
        if self._adapter.loads_state:
            self._extend_trail()
        self.examples = count_examples(batch)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Returns the position, with what a resume needs to find it and to check the batches."""
        if self._pending:
            return self._pending
        state: dict[str, Any] = {
            "epoch": self._epoch,
            "position": self._position,
            "told_from": self._told_from,
            "since": self._start["epoch"],
            "batches": length_of(self._source),
            "ranks": distributed.share()[1],
            "division": self._adapter.division(),
        }
        if self._adapter.loads_state:
            return state | self._anchor() | {"trail": dict(self._trail)}
        skips = {"skips": True} if self._adapter.method is Method.SKIP else {}
        counted = {"drawn": self._drawn, "last": self._last, "generators": self._generators}
        return state | counted | skips | self._origin

    def check_state_dict(self, state: dict[str, Any]) -> None:
        """Raises MismatchError for a position in another kind of data, unless that is allowed."""
        if not (self._fits(state) or allows(DATA)):
            raise MismatchError(
                "The checkpoint's position is of another kind of training data. If the change is "
                'meant, give allow_change=["data"].'
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Has the next batch be the one after a saved position. Nothing is read until then."""
        self.check_state_dict(state)
        self._told_from = state.get("told_from", state["epoch"] + bool(state["position"]))
        self._pending = state

    @property
    def source(self) -> Any:
        """What `build` has returned last."""
        return self._source

    def copy(self) -> Any:
        """Builds the data afresh, so that a user can look into it without moving the training."""
        fresh = self._build()
        require(
            fresh is not self._source or not hasattr(fresh, "__next__"),
            "build_data gives the training's own iterator again, so a look would move it.",
        )
        return fresh

    def close(self) -> None:
        """Ends the current pass, and with it the workers that aren't persistent."""
        self._batches = None

    def _fits(self, state: dict[str, Any]) -> bool:
        return ("own" if self._adapter.loads_state else "drawn") in state

    def _adapt(self, source: Any) -> None:
        methods = {*Method} if self._may_skip else {*Method} - {Method.SKIP}
        self._source, self._adapter = source, ResumableLoader(source, methods)
        self._adapter.own_generators.restore(self._origin)

    def _draw(self) -> Any:
        batch = self._next_in_epoch()
        if batch is _END and self._position:
            self._epoch, self._position, self._batches = self._epoch + 1, 0, None
            if hasattr(self._source, "__next__"):  # An iterator can't be started again.
                self._adapt(self._build(self._epoch))
            batch = self._next_in_epoch()
        if batch is _END:
            raise UsageError(
                f"The training data gave no batch in epoch {self._epoch}. build_data must give "
                "data that isn't empty, and a new iterator each time that it is called."
            )
        if not self._position and self._epoch < 2 and isinstance(self._source, Iterator):
            self._warn_if_repeating(fingerprint(batch))
        self._position += 1
        return batch

    def _warn_if_repeating(self, first: str) -> None:
        if self._epoch and first == self._epochs_first:
            logger.notice(
                "The training data's second epoch starts as its first did. If it is meant to be "
                "shuffled, return a Loader or a DataLoader itself, or shuffle inside a generator."
            )
        self._epochs_first = first

    def _next_in_epoch(self) -> Any:
        if self._batches is None:
            # Calling set_epoch again might reset a state that has just been loaded.
            self._tell_epoch(again=not (self._position and self._adapter.loads_state))
            self._generators = [own.get_state() for own in torch_generators(self._source)]
            self._batches = self._adapter.seeded_pass(self._seed, self._epoch, self._position)
        elif set_epoch.is_outdated(self._listeners, self._epoch):
            self._tell_epoch(again=False)  # An evaluation has used the same dataset.
        return next(self._batches, _END)

    def _tell_epoch(self, *, again: bool) -> None:
        is_told = self._epoch >= self._told_from
        sampler = getattr(self._source, "sampler", None)
        self._listeners = set_epoch.listeners(*([self._source, sampler] if is_told else [sampler]))
        with rng.isolated(self._seed, self._epoch, "set_epoch"):
            set_epoch.tell(self._listeners, self._epoch, again=again)

    def _go_back_to(self, anchor: Anchor) -> None:
        """Stands at an anchor, with data that nothing has been drawn from."""
        if anchor["epoch"] and hasattr(self._source, "__next__"):
            self._adapt(self._build(anchor["epoch"]))
        else:
            self._adapt(self._build() if self._epoch or self._position else self._source)
        self._epoch, self._position, self._batches = anchor["epoch"], anchor["position"], None
        if anchor["own"] is not None:
            self._tell_epoch(again=True)  # This comes first, since it may reset the state.
            self._adapter.resume_at({"position": copy.deepcopy(anchor["own"])}, self._position)

    def _resume(self, goal: dict[str, Any]) -> None:
        self._start = _START | {"epoch": goal.get("since", 0)}
        epoch, done = goal["epoch"], goal["position"]
        is_at_end = done == goal.get("batches")
        if "length" in goal:  # A Loader counts samples.
            size = (getattr(self._source, "batch_size", None) or 1) * distributed.share()[1]
            self._take_up(epoch, goal.get("batch", done // size))
        elif not self._fits(goal):
            self._take_up(epoch, done)
        elif self._adapter.check_ranks(goal, 0 if is_at_end else done):
            if is_at_end:
                self._take_up(epoch + 1, 0)
            elif goal.get("own") is None:
                self._take_up(epoch, done, goal.get("generators", ()))
            else:
                self._trail = _new_trail(anchor := {key: goal[key] for key in _START})
                self._go_back_to(copy.deepcopy(anchor))
        else:
            (self._resume_by_state if self._adapter.loads_state else self._resume_by_count)(goal)

    def _take_up(self, epoch: int, batches: int, generators: Iterable[torch.Tensor] = ()) -> None:
        """Stands that many batches into an epoch, or at its end, with nothing to compare with."""
        self._start = _START | {"epoch": epoch}
        self._trail, self._drawn = _new_trail(self._start), 0
        self._go_back_to(self._start)
        self._set_generators(generators)
        if self._adapter.method is Method.SKIP:
            self._position = self._drawn = batches
        while self._position < batches and (batch := self._next_in_epoch()) is not _END:
            self._position += 1
            self._note(batch)

    def _resume_by_count(self, goal: dict[str, Any]) -> None:
        """Resumes data that has no state: by skipping if that works, and else by replaying."""
        # Skipping seeds the batches differently, so a run that began without it does without.
        self._may_skip = goal.get("skips", False)
        self._drawn, self._last = goal["drawn"], goal["last"]
        self._adapter.own_generators.restore(goal)
        self._origin = self._adapter.own_generators.state()
        is_stock = has_stock_samplers(self._source)
        if self._may_skip and self._adapter.method is Method.SKIP and goal["drawn"]:
            self._rewind(goal, within_epoch=is_stock)
            with put_back(self._source.dataset, keeps_caches=True):
                is_same = self._skip_to(goal) == goal["last"]
            # A dataset's attributes may have changed its samples since, and are restored here.
            if is_same or (is_stock and self._is_steered_dataset()):
                self._last = goal["last"]
                return
        within_epoch = is_stock and not self._source.persistent_workers
        self._rewind(goal, within_epoch=within_epoch)
        if not (count := goal["position"] if within_epoch else goal["drawn"]):
            return
        logger.notice(
            "The training data (a %s) has no state_dict, so %d batches are drawn again to find "
            "its position. A Loader resumes at once.",
            *(type(self._source).__name__, count),
        )
        for _ in range(count):
            batch = self._draw()
        if fingerprint(batch) != goal["last"]:
            refuse_inexact(
                "The replayed data differs from what was drawn before the resume. It has changed, "
                "or has randomness or state that no seed controls.",
                DATA,
            )
            if (self._epoch, self._position) != (goal["epoch"], goal["position"]):
                self._take_up(goal["epoch"], goal["position"])

    def _is_steered_dataset(self) -> bool:
        source = self._source
        return not source.num_workers and numbers_of(source.dataset) != self._numbers_as_built

    def _rewind(self, goal: dict[str, Any], *, within_epoch: bool) -> None:
        """Goes back to the start of the goal's epoch, or else to that of the run."""
        self._go_back_to(_START | {"epoch": goal["epoch"]} if within_epoch else self._start)
        self._set_generators(goal["generators"] if within_epoch else ())

    def _set_generators(self, states: Iterable[torch.Tensor]) -> None:
        for own, saved in zip(torch_generators(self._source), states, strict=False):
            own.set_state(saved)

    def _skip_to(self, goal: dict[str, Any]) -> str:
        """Loads only the batch before the goal, and returns its fingerprint."""
        # A user's sampler may carry anything between epochs, so each is gone through.
        for epoch in range(self._epoch, goal["epoch"]):
            self._epoch, self._position, self._batches = epoch, goal["drawn"], None
            self._next_in_epoch()
        self._epoch, self._position, self._batches = goal["epoch"], goal["position"] - 1, None
        return fingerprint(self._draw())

    def _resume_by_state(self, goal: dict[str, Any]) -> None:
        """Resumes data that has a state, from the nearest anchor that leads to the same batches."""
        self._trail = trail = dict(goal.get("trail", self._trail))
        if goal["own"] is None:
            self._go_back_to(self._start)
            return
        has_buffer = bool(datasets_library.shuffle_generators(self._source))
        if "trail" not in goal:  # The first release left nothing to compare with.
            self._read_to(goal, _START if has_buffer else goal)
            return
        if not has_buffer and self._is_reached(goal, trail["recent"]):
            if not self._has_state_of(goal):  # A hook has changed it, as a curriculum does.
                self._go_back_to(goal)
            return
        # A replay may take long, and is in vain if not even the first batch comes again.
        first = self._start | {"position": 1, "trail": {"last": [trail["first"]]}}
        if begins_alike := self._is_reached(first, self._start):
            logger.notice(
                "The training data's state_dict leaves something out, such as a shuffle buffer, or "
                "was changed from outside, so earlier batches are drawn again to find its position."
            )
            # A bare stream of `datasets` carries nothing from one epoch into the next.
            dataset = datasets_library.dataset_of(self._source)
            is_bare = has_buffer and datasets_library.is_iterable_dataset(dataset)
            nearer = _START | {"epoch": goal["epoch"]} if is_bare else trail["epoch_before"]
            for anchor in [nearer, self._start] if goal["epoch"] else [self._start]:
                if self._is_reached(goal, anchor) and (is_bare or self._has_state_of(goal)):
                    return
        if not (begins_alike and not has_buffer and self._was_steered(goal)):
            refuse_inexact(
                "The training data doesn't give its last batches again. It has changed, or has "
                "randomness or state that is neither seeded nor in its state_dict.",
                DATA,
            )
        self._go_back_to(goal)

    def _was_steered(self, goal: dict[str, Any]) -> bool:
        """Says whether a change from outside, as by a curriculum, explains other last batches.

        The data's state must show that change, and otherwise be enough to resume from.
        """
        self._is_reached(goal, goal["trail"]["recent"])
        if self._has_state_of(goal):
            return False
        self._read_to(self._start | {"position": 1}, self._start)
        anchor = copy.deepcopy(self._anchor())
        last = [fingerprint(self._draw()) for _ in range(_COMPARED)]
        return self._is_reached(self._anchor() | {"trail": {"last": last}}, anchor)

    def _read_to(self, goal: Anchor, anchor: Anchor) -> list[str]:
        """Draws from an anchor up to the goal, and returns the last batches' fingerprints."""
        self._go_back_to(anchor)
        last: list[str] = []
        while (self._epoch, self._position) < (goal["epoch"], goal["position"]):
            last = [*last, fingerprint(self._draw())][-_COMPARED:]
        return last

    def _is_reached(self, goal: dict[str, Any], anchor: Anchor) -> bool:
        try:
            last = self._read_to(goal, anchor)
        except Exception:  # If its newest state fails too, that error is the one to see.
            return False
        is_there = (self._epoch, self._position) == (goal["epoch"], goal["position"])
        return is_there and last == goal["trail"]["last"]

    def _has_state_of(self, goal: Anchor) -> bool:
        return fingerprint(self._anchor()["own"]) == fingerprint(goal["own"])

    def _anchor(self) -> Anchor:
        # Asked before its first batch, a loader would open a second pass and draw random numbers.
        own = self._adapter.position()["position"] if self._epoch or self._position else None
        return {"epoch": self._epoch, "position": self._position, "own": own}

    def _extend_trail(self) -> None:
        """Notes the last batch, and copies the data's state as a new anchor if one is due."""
        trail = self._trail
        trail["first"] = trail["first"] or self._last
        trail["last"] = [*trail["last"], self._last][-_COMPARED:]
        trail["since_newest"] += 1
        if trail["newest"]["epoch"] < self._epoch:
            trail["epoch_before"] = trail["newest"]
        if trail["since_newest"] == _COMPARED:
            trail["recent"] = trail["newest"]
        if trail["since_newest"] >= trail["interval"]:
            anchor = copy.deepcopy(self._anchor())
            cost = sum(_VALUE_BYTES + getattr(leaf, "nbytes", 0) for leaf in leaves(anchor["own"]))
            interval = min(max(_LEAST_INTERVAL, cost // _BYTES_PER_DRAW), _MOST_INTERVAL)
            trail |= {"newest": anchor, "since_newest": 0, "interval": interval}


def _new_trail(start: Anchor) -> dict[str, Any]:
    return {
        "first": "",  # The fingerprint of the first batch after the start.
        "last": [],  # Those of the last few.
        "recent": start,  # The newest anchor that lies before those last batches.
        "newest": start,
        "epoch_before": start,  # The last anchor of an earlier epoch.
        "since_newest": 0,
        "interval": 1,
    }


TrainingData = Loader | EndlessLoader
"""What the Trainer draws its batches from, and saves as the part "data"."""


def open_training_data(build: Builder, seed: int) -> TrainingData:
    """Builds a task's training data, and returns it at its beginning, ready for `next`.

    Raises UsageError if `build` gives no source of batches.
    """
    source = checked_source(build())
    if not isinstance(source, Loader):
        return EndlessLoader(source, build, seed)
    loader = source.restarted(seed=seed)
    loader.must_resume = True
    return loader
