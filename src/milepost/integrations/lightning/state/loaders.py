"""Stands between Lightning's loop and the user's training loaders, to know where each one is.

The adapter, `data.adapter`, resumes one pass over one loader. This adds what is particular to
Lightning: it combines several loaders, starts a short one again within an epoch, and reads a batch
ahead where the data has no length.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import milepost as mp
from milepost.data.adapter import ResumableLoader, length_of
from milepost.integrations.lightning import internals


class Unopened:
    """Has a loader's length and none of its batches. Lightning opens the data once to count it."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class TrackedLoader(Unopened):
    """Counts the batches and passes that Lightning takes from one loader, for its adapter."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._adapter = ResumableLoader(loader)
        self.is_stateful = self._adapter.loads_state
        self._passes = self._given = 0
        self._is_exhausted = self._reads_ahead = False
        self._earlier: dict[str, Any] = {}
        """The state before the last read, which may have been a read ahead."""
        self._resumed: dict[str, Any] = {}

    def start_epoch(self, *, reads_ahead: bool) -> None:
        """Notes that an epoch begins, and whether Lightning will stay one batch ahead in it."""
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
        """Returns the position after the last batch that was trained on, for `resume`."""
        is_ahead = mid_epoch and self._reads_ahead and not self._is_exhausted
        # An exhausted loader would open its next pass by itself, with random numbers of its own.
        is_earlier = is_ahead or (self._is_exhausted and self._is_at_its_end())
        return (self._earlier if is_earlier else {"state": self._state()}) | {
            "is_stateful": self.is_stateful,
            "done": self._given - is_ahead,
            "has_cycled": self._passes > 1,
            "is_exhausted": self._is_exhausted,
        }

    def resume(self, saved: dict[str, Any], *, mid_epoch: bool) -> None:
        """Has the next iteration continue from a saved `position`, or begin the next epoch."""
        self._resumed = dict(saved) if mid_epoch else {}
        self._given, self._is_exhausted = saved["done"], saved["is_exhausted"]
        self._earlier = {"state": saved["state"]}
        position = {"position": saved["state"]} if self.is_stateful else saved["state"]
        if mid_epoch and not self._is_exhausted:
            self._adapter.resume_at(position, self._given)
        else:
            self._adapter.resume_after(position, was_complete=self._is_at_its_end())

    def skip(self, done: int) -> None:
        """Leaves out `done` batches of an epoch that the stock trainer began, in unknown order."""
        if done and not self.is_stateful:
            self._resumed = {"done": done % (length_of(self.loader) or done + 1)}
            self._adapter.resume_at(None, self._resumed["done"])

    def _is_at_its_end(self) -> bool:
        return self.is_stateful and self._given == length_of(self.loader)

    def _state(self) -> Any:
        position = self._adapter.position()
        return position["position"] if self.is_stateful else position

    def _open(self, resumed: dict[str, Any]) -> Iterator[Any]:
        """Opens a pass. That draws random numbers, and a resumed pass has had its draw."""
        with ExitStack() as stack:
            if resumed:
                stack.callback(mp.RNG().load_state_dict, mp.RNG().state_dict())
            if "generators" in resumed:
                mp.RNG().load_state_dict(resumed["generators"])
            if self._reads_ahead and self._passes > 1:
                state, generators = copy.deepcopy(self._state()), mp.RNG().state_dict()
                self._earlier = {"state": state, "generators": generators}
            batches = iter(self._adapter)
            first = list(itertools.islice(batches, int("generators" in resumed)))
        return itertools.chain(first, batches)


def flattened(trainer: Any, loaders: Any) -> list[Any]:
    """Lists the loaders in any of the forms that Lightning takes them in."""
    combine = internals.host(trainer, "utilities").CombinedLoader
    return list((loaders if isinstance(loaders, combine) else combine(loaders)).flattened)


def rewind(loaders: list[Any]) -> None:
    """Puts each evaluation `Loader` at its beginning, since a pass may have stopped early in it."""
    for loader in loaders:
        if isinstance(loader, mp.Loader):
            state = loader.state_dict()
            same = {key: state[key] for key in ("seed", "length")}
            loader.load_state_dict(same | {"epoch": 0, "position": 0})


class TrackedLoaders:
    """Tracks each of the trainer's loaders, and leaves the loaders where users find them."""

    def __init__(self) -> None:
        self._tracked: list[TrackedLoader] = []

    def of(self, combined: Any) -> list[TrackedLoader]:
        """Returns a tracker for each loader, which is a new one if Lightning has reloaded that."""
        known = {(index, id(each.loader)): each for index, each in enumerate(self._tracked)}
        self._tracked = [
            known[index, id(loader)] if (index, id(loader)) in known else TrackedLoader(loader)
            for index, loader in enumerate(combined.flattened)
        ]
        return self._tracked

    def open(self, combined: Any, fetcher: Any, done: int) -> None:
        """Has Lightning's fetcher read the epoch through the trackers, after `done` batches."""
        twin = copy.copy(combined)
        twin.flattened = list(self.of(combined))
        reads_ahead = length_of(combined) is None and hasattr(fetcher, "prefetch_batches")
        for tracked in self._tracked:
            tracked.start_epoch(reads_ahead=reads_ahead)
        fetcher.setup(twin)
        iter(fetcher)
        fetcher.fetched += done

    def close(self) -> None:
        """Lets go of the adapters, and with them of their persistent workers."""
        self._tracked = []
