"""Finds out which ranks the others are waiting for, while the training stands still.

The ranks tell each other through the process group's store, since a collective would wait for the
very rank that hangs.
"""

import json
from contextlib import suppress

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from milepost.runtime import channel
from milepost.tensors import private


class Peers:
    """One rank's connection to the others. If the store has gone, its answers are empty."""

    def __init__(self) -> None:
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        # With a connection of its own, since the main thread may be waiting on the shared one.
        self._store = PrefixStore("milepost/stalls", private.default_store().clone())
        self._store.set(str(self._rank), "{}")
        self._posted: dict[str, int] = {}
        self._compiling = 0

    def post_progress(self) -> None:
        """Tells the others how many collectives this rank has begun, in each of its groups."""
        with suppress(RuntimeError):
            counts = private.collectives_begun() | channel.collectives_begun()
            if counts != self._posted:
                self._store.set(str(self._rank), json.dumps(counts))
                self._posted = counts

    def is_any_compiling(self, is_this_one: bool) -> bool:
        """Says whether this rank is compiling, and returns whether any has since the last call."""
        before = self._compiling
        with suppress(RuntimeError):
            self._compiling = self._store.add("compiling", int(is_this_one))
        return is_this_one or self._compiling != before

    def behind(self) -> list[int]:
        """The ranks that haven't begun a collective that another has, or that can't say."""
        keys = [str(rank) for rank in range(self._size)]
        with suppress(RuntimeError):
            if self._store.check(keys):
                posts: list[dict[str, int]] = list(map(json.loads, self._store.multi_get(keys)))
                most: dict[str, int] = {}
                for post in posts:
                    most |= {group: n for group, n in post.items() if n >= most.get(group, 0)}
                return [
                    rank
                    for rank, post in enumerate(posts)
                    if not post or any(n < most[group] for group, n in post.items())
                ]
        return []
