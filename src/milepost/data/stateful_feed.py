"""The feed for data with a `state_dict` of its own, which a resume tests before it trusts it.

Such a state often leaves something out, as a `datasets` stream does its shuffle buffer. So a
checkpoint also has the state of a few batches earlier. A resume starts from there, and must get the
batches that the training got. Where it doesn't, it starts from further back.
"""

from __future__ import annotations

import copy
from typing import Any

from milepost.data.batches import fingerprint, leaves
from milepost.data.iterable_feeds import Builder, IterableFeed
from milepost.data.sources import state_holder
from milepost.data.streams.datasets_library import (
    dataset_of,
    is_one,
    is_unseeded,
    resume_one_pass_only,
    shuffle_generators,
)
from milepost.log import Logger

logger = Logger(__name__)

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
