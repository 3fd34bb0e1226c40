"""The global random generators: seeding them, lending them to a piece of work, and saving them."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.device import accelerator
from milepost.runtime import distributed

default_seed: ContextVar[int] = ContextVar("default_seed", default=0)
"""The seed of a Loader that is given none."""

_WORD = 0xFFFFFFFF
_FRESH = 624
"""Where a Mersenne Twister stands in its state once it is seeded."""


def derive(*keys: object) -> int:
    """A 64-bit seed that depends on the keys alone."""
    return xxhash.xxh3_64_intdigest(repr(keys).encode())


def seed_host(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator, in a tenth of `torch.manual_seed`'s time."""
    random.seed(seed)
    # Both are Mersenne Twisters, which would give the same numbers from the same word.
    np.random.seed(seed & _WORD)
    torch.default_generator.manual_seed(seed >> 32)


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)  # This reaches every kind of accelerator.
    seed_host(seed)


def host_state() -> tuple[Any, Any, torch.Tensor]:
    numpy_state: Any = np.random.get_state(legacy=False)
    if "key" in numpy_state["state"]:  # NumPy takes a list back five times as fast as an array.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    return random.getstate(), numpy_state, torch.default_generator.get_state()


def watch_host() -> Callable[[], str]:
    """Call it after `seed_host`. Its result gives a digest of the draws since, or "" for none."""
    torch_state = torch.default_generator.get_state().numpy().tobytes()

    def draws() -> str:
        numpy_state: Any = np.random.get_state(legacy=False)
        words, now = random.getstate()[1], torch.default_generator.get_state().numpy().tobytes()
        place = numpy_state["state"].get("pos", _FRESH)
        if words[-1] == place == _FRESH and now == torch_state:
            return ""
        # A twister's first word changes with each round, and its place within one.
        marks = words[0], words[-1], int(numpy_state["state"].get("key", [0])[0]), place
        return xxhash.xxh3_64_hexdigest(now, derive(*marks))

    return draws


def set_host_state(state: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.default_generator.set_state(state[2])


@contextmanager
def isolated(*keys: object, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the host's generators, and a device's, from the keys for the length of a block."""
    seed, before = derive(*keys), host_state()
    with accelerator.seeded(device or accelerator.CPU, seed):
        seed_host(seed)
        try:
            yield
        finally:
            set_host_state(before)


class RNG:
    """Saves and restores Python's, NumPy's and torch's generators, an accelerator's among them."""

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        return {
            "rank": distributed.rank(),
            "python": {"version": version, "words": np.array(words, np.uint32), "gauss": gauss},
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": [],
        } | accelerator.generator_states()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["rank"] != distributed.rank():
            # There are more ranks than were saved, and no two may draw the same numbers.
            seed_all(derive(state["torch"].tolist(), distributed.rank()))
            return
        python = state["python"]
        random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        accelerator.set_generator_states(state)
