"""Stands between Lightning's loop and the user's training loaders, to know where each one is."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng

import milepost as mp
from milepost.data.exact_loader import ExactLoader, shield_workers


class Unopened:
    """Has a loader's length and none of its batches. Lightning opens the data once to count it."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Feed(Unopened):
    """One loader. A *pass* is one iteration of it, and a short one has several in an epoch."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._exact = None if self.is_stateful else ExactLoader(loader)
        if self.is_stateful:
            shield_workers(loader)
        self._passes = self._given = 0
        self._is_exhausted = self._reads_ahead = False
        self._earlier: dict[str, Any] = {}
        """The state before the last read. Lightning reads ahead where it has no length."""
        self._resumed: dict[str, Any] = {}

    def sketch_data(self) -> list[float] | None:
        return ExactLoader(self.loader).sketch_data()

    def start_epoch(self, *, reads_ahead: bool) -> None:
        self._passes, self._reads_ahead = 0, reads_ahead

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        # An empty pass tells Lightning that this loader has ended before.
        if self._resumed.pop("has_cycled", False):
            return
        resumed, self._resumed = self._resumed, {}
        self._given, self._is_exhausted = resumed.get("done", 0), resumed.get("is_exhausted", False)
        if self._is_exhausted:
            return
        for batch in self._open(resumed):
            self._given += 1
            yield batch
            if self._reads_ahead or self._is_at_its_end():
                self._earlier = {"state": copy.deepcopy(self._state())}
        self._is_exhausted = True

    def position(self, *, mid_epoch: bool) -> dict[str, Any]:
        is_ahead = mid_epoch and self._reads_ahead and not self._is_exhausted
        # An exhausted loader would open its next pass by itself, with numbers of its own.
        is_earlier = is_ahead or (self._is_exhausted and self._is_at_its_end())
        return (self._earlier if is_earlier else {"state": self._state()}) | {
            "is_stateful": self.is_stateful,
            "done": self._given - is_ahead,
            "has_cycled": self._passes > 1,
            "is_exhausted": self._is_exhausted,
        }

    def resume(self, saved: dict[str, Any], *, mid_epoch: bool) -> None:
        self._resumed = dict(saved) if mid_epoch else {}
        self._given, self._is_exhausted = saved["done"], saved["is_exhausted"]
        is_in_a_pass = mid_epoch and not self._is_exhausted
        if self._exact is not None:
            self._exact.resume_at(saved["state"], self._given if is_in_a_pass else 0)
            return
        self.loader.load_state_dict(saved["state"])
        self._earlier = {"state": saved["state"]}
        if not is_in_a_pass:
            # The loader would go on with the pass that Lightning left, so that is left again.
            batches = iter(self.loader)
            if self._is_at_its_end():
                getattr(self.loader, "epoch", None)  # Our own Loader warns if nobody has asked.
                next(batches, None)

    def skip(self, done: int) -> None:
        """For an epoch that the stock trainer began, whose order nobody has saved."""
        if self._exact is not None and done:
            self._resumed = {"done": done % (sized_len(self.loader) or done + 1)}
            self._exact.resume_at(None, self._resumed["done"])

    def _is_at_its_end(self) -> bool:
        return self.is_stateful and self._given == sized_len(self.loader)

    def _state(self) -> Any:
        return self.loader.state_dict() if self._exact is None else self._exact.opening

    def _open(self, resumed: dict[str, Any]) -> Iterator[Any]:
        """Opening draws random numbers, and a resumed pass has had its draw."""
        if isinstance(self.loader, mp.Loader):
            getattr(self.loader, "epoch", None)  # It warns of an empty pass if nobody has asked.
            if not resumed and (state := self._state()).pop("in_last_batch", False):
                self.loader.load_state_dict(state)  # Lightning has left that pass for good.
        with isolate_rng() if resumed else nullcontext():
            if "generators" in resumed:
                mp.RNG().load_state_dict(resumed["generators"])
            if self._reads_ahead and self._passes > 1:
                state, generators = copy.deepcopy(self._state()), mp.RNG().state_dict()
                self._earlier = {"state": state, "generators": generators}
            batches = iter(self.loader if self._exact is None else self._exact)
            first = list(itertools.islice(batches, int("generators" in resumed)))
        return itertools.chain(first, batches)


def rewind(loaders: Any) -> None:
    """A Loader would go on from where a pass stopped early, as the sanity check's does."""
    combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
    for loader in combined.flattened:
        if isinstance(loader, mp.Loader):
            state = loader.state_dict()
            same = {key: state[key] for key in ("seed", "length")}
            loader.load_state_dict(same | {"epoch": 0, "position": 0})


class Feeds:
    """A feed for each of the trainer's loaders, which users still find where they were."""

    def __init__(self) -> None:
        self._feeds: list[Feed] = []

    def of(self, combined: CombinedLoader) -> list[Feed]:
        known = {(place, id(feed.loader)): feed for place, feed in enumerate(self._feeds)}
        self._feeds = [
            known[place, id(loader)] if (place, id(loader)) in known else Feed(loader)
            for place, loader in enumerate(combined.flattened)
        ]
        return self._feeds

    def open(self, combined: CombinedLoader, fetcher: Any, done: int) -> None:
        """Has Lightning's fetcher read the epoch from the feeds, with `done` batches behind it."""
        twin = copy.copy(combined)
        twin.flattened = list(self.of(combined))
        reads_ahead = sized_len(combined) is None and hasattr(fetcher, "prefetch_batches")
        for feed in self._feeds:
            feed.start_epoch(reads_ahead=reads_ahead)
        fetcher.setup(twin)
        iter(fetcher)
        fetcher.fetched += done

    def close(self) -> None:
        """Lets go of the workers that stay between epochs."""
        self._feeds = []
