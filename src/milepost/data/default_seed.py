"""Chooses the seed of a `Loader` that has none, outside an experiment: torch's, as on rank 0.

The ranks must agree on it, and may have called `torch.manual_seed(seed + rank)`. A collective would
hang a Loader that only some ranks use. So rank 0 writes its seed into the process group's store and
never waits, and the others read it there.
"""

from __future__ import annotations

import time
from typing import Any

import torch
from torch.utils.data import get_worker_info

from milepost.runtime import distributed
from milepost.tensors import private

WAIT_SECONDS = 30.0
"""If rank 0 has no such Loader by then, the first rank that has stopped waiting chooses for all."""


class DefaultSeed:
    """The seed for a Loader that is being built.

    On several ranks, all Loaders of one `kind` get the first one's. Nothing else could pair them,
    since a rank may build more of them, or be seeded more often, than another.
    """

    def __init__(self, kind: str) -> None:
        self._kind, self._own = kind, _of_torch()
        if self._own is not None and not distributed.rank():
            self.choose()

    def choose(self) -> int:
        """Returns the seed, which is the same on all ranks."""
        if self._own is None:  # A script may seed torch only after it has built its data.
            self._own = _of_torch() or 0
        if distributed.world_size() == 1 or get_worker_info():
            return self._own
        key = f"milepost/seeds/{self._kind}"
        world: Any = torch.distributed.group.WORLD
        store, deadline = world.get_group_store(), time.monotonic() + WAIT_SECONDS
        while distributed.rank() and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return int(store.compare_set(key, "", str(self._own)))


def _of_torch() -> int | None:
    """Returns the seed that the script has given torch, or None if it has given none."""
    seed = torch.initial_seed()
    # The seed that torch takes from the system has 64 bits, so a shorter one is always a choice.
    return seed if seed < 1 << 32 or private.has_manual_seed() else None
