"""Seeds, lends and saves the global random generators of Python, NumPy and torch.

Data is loaded under seeds of its own, inside `isolated` or `preserved`. The model's random numbers
then don't depend on which batches were loaded in this process, and a resume may skip batches or
load them again. `RNG` is the part of a checkpoint that holds the generators themselves.

The *host* generators are those three on the CPU, as opposed to an accelerator's.
"""

import _random
import array
import base64
import functools
import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from milepost.device import accelerator
from milepost.runtime import distributed
from milepost.tensors.raw import memory_at

T = TypeVar("T")

default_seed: ContextVar[int | None] = ContextVar("default_seed", default=None)
"""Within an experiment, the seed of a Loader that is given none."""

HostState = tuple[Any, Any, torch.Tensor]
"""The states of Python's, NumPy's and torch's CPU generator."""

_WORD = 0xFFFFFFFF
_FRESH = 624
"""The index at which a Mersenne Twister stands in its state once it is seeded."""
_numpy_states: dict[object, Any] = {}
"""At most one entry: the state that `_numpy_state` read last, by its twister's words."""
_python: Any = random.random.__self__  # type: ignore[attr-defined]
_python_twister = memory_at(id(_python), _random.Random.__basicsize__)[object.__basicsize__ :]


def derive(*keys: object) -> int:
    """Returns a 64-bit seed that depends on the `repr` of the keys alone."""
    return xxhash.xxh3_64_intdigest(repr(keys).encode())


def seed_host(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator, in a tenth of `torch.manual_seed`'s time."""
    random.seed(seed)
    # Both are Mersenne Twisters, which would give the same numbers from the same word.
    np.random.seed(seed & _WORD)
    torch.default_generator.manual_seed(seed >> 32)


def seed_host_from_text(text: str) -> None:
    """Seeds the same generators as `seed_host`, with the numbers that the adapter's batches get.

    The two can't be one, since saved runs depend on the numbers of each.
    """
    random.seed(text)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


def seed_all(seed: int) -> None:
    """Seeds the host's generators and those of every accelerator."""
    torch.manual_seed(seed)
    seed_host(seed)


def host_state() -> HostState:
    """Returns a copy of the host generators' state, which a checkpoint can hold."""
    return random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()


def set_host_state(state: HostState) -> None:
    """Puts the host generators into a state that `host_state` returned."""
    if not isinstance(state[1], dict) or state[1].get("has_gauss"):  # Other tools save a tuple.
        _numpy_states.clear()
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.default_generator.set_state(state[2])


@contextmanager
def preserved() -> Iterator[None]:
    """Lends the host generators to a block, and undoes whatever it seeds or draws."""
    before = _shared_host_state()
    try:
        yield
    finally:
        set_host_state(before)


def unless_it_draws(action: Callable[[], T]) -> T | None:
    """Returns the action's result, or None if it has used a host generator, which is undone.

    That takes half the time of `preserved` and a seed.
    """
    before, has_drawn = _shared_host_state(), True
    try:
        result = action()
        now = _shared_host_state()
        has_drawn = now[0] is not before[0] or _as_bytes(now[2]) != _as_bytes(before[2])
        has_drawn |= now[1] is not before[1] and repr(now[1]) != repr(before[1])
        return None if has_drawn else result
    finally:
        if has_drawn:
            set_host_state(before)


@contextmanager
def isolated(*keys: object, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the host generators, and the device's, from the keys for the length of a block."""
    seed = derive(*keys)
    with preserved(), accelerator.seeded(device or accelerator.CPU, seed):
        seed_host(seed)
        yield


def watch_host() -> Callable[[], str]:
    """Starts to watch the host generators, which must just have been seeded by `seed_host`.

    The function that it returns gives a digest of what was drawn since, or "" if nothing was.
    """
    python_words, others = _python_words(), _other_words()

    def draws() -> str:
        if (now := _other_words()) == others and _python_words() == python_words:
            return ""
        if (words := random.getstate()[1])[-1] == _FRESH and now == others:  # It was only seeded.
            return ""
        numpy_state: Any = np.random.get_state(legacy=False)
        index = numpy_state["state"].get("pos", _FRESH)
        # A twister's first word changes with each round, and its index within a round.
        marks = words[0], words[-1], int(numpy_state["state"].get("key", [0])[0]), index
        return xxhash.xxh3_64_hexdigest(now[0], derive(*marks))

    return draws


def _shared_host_state() -> HostState:
    """As `host_state`, but a generator that hasn't moved gives the same object as last time."""
    python = _python_state(_python_words(), _python.gauss_next)
    return python, _numpy_state(), torch.default_generator.get_state()


@functools.lru_cache(maxsize=1)
def _python_state(_words: bytes, _spare: float | None) -> Any:
    return random.getstate()


def _python_words() -> bytes:
    """Reads the twister in Python's generator as it lies, since `getstate` makes 625 numbers."""
    return bytes(_python_twister)


def _other_words() -> tuple[bytes, object]:
    return _as_bytes(torch.default_generator.get_state()), _numpy_words()


def _as_bytes(state: torch.Tensor) -> bytes:
    return bytes(memory_at(state.data_ptr(), state.nbytes))


def _numpy_state() -> Any:
    """Most trainings never draw from NumPy, so the state that was read last usually serves again.

    One that holds a spare normal value isn't kept, since that can be used up with no other change.
    """
    if (state := _numpy_states.get(words := _numpy_words())) is None:
        state = np.random.get_state(legacy=False)
        if "key" in state["state"]:  # NumPy loads a list five times as fast.
            state["state"]["key"] = state["state"]["key"].tolist()
        _numpy_states.clear()
        _numpy_states.update({} if state["has_gauss"] else {words: state})
    return state


def _numpy_words() -> object:
    """Reads NumPy's global twister through its C interface, since `get_state` is far slower."""
    bits = np.random.mtrand.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return repr(bits.state)
    return bytes(_memory_of(bits))


@functools.lru_cache(maxsize=1)
def _memory_of(twister: np.random.MT19937) -> memoryview:
    return memory_at(twister.ctypes.state_address, 4 * (_FRESH + 1))


def numpy_position() -> bytes:
    """Returns how far NumPy's global twister is in its block, which shows how much it has drawn."""
    words = _numpy_words()
    return words[-4:] if isinstance(words, bytes) else b""


def state_as_text() -> str:
    """Returns the state of all the global generators as JSON, for a manifest or a record."""

    def encode(given: Any) -> dict[str, Any]:
        values = np.asarray(given)
        text = base64.b64encode(values.tobytes()).decode()
        return {"array": text, "is_tensor": isinstance(given, torch.Tensor), "of": values.dtype.str}

    return json.dumps(RNG().state_dict(), default=encode)


def set_state_from_text(text: str) -> None:
    """Restores what `state_as_text` returned."""

    def decode(fields: dict[str, Any]) -> Any:
        if "array" not in fields:
            return fields
        values = np.frombuffer(bytearray(base64.b64decode(fields["array"])), fields["of"])
        return torch.from_numpy(values) if fields["is_tensor"] else values

    RNG().load_state_dict(json.loads(text, object_hook=decode))


class RNG:
    """A part of a state that stands for the global random generators.

    It saves and restores Python's, NumPy's and torch's, with those of the accelerator in use. It
    holds nothing itself, so any instance will do. Each rank saves its own.
    """

    def state_dict(self) -> dict[str, Any]:
        """Reads the generators, without drawing from them.

        Returns:
            A copy of each generator's state, and the number of this rank.
        """
        version, words, gauss = random.getstate()
        return {
            "rank": distributed.rank(),
            "python": {
                "version": version,
                "words": np.frombuffer(array.array("I", words), np.uint32),
                "gauss": gauss,
            },
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": [],
        } | accelerator.generator_states()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Sets the generators.

        Args:
            state: What `state_dict` returned. Another rank's state, which a rank gets when there
                are more ranks than were saved, only seeds the generators, together with this
                rank's number. No two ranks then draw the same numbers.
        """
        if state["rank"] != distributed.rank():
            seed_all(derive(state["torch"].tolist(), distributed.rank()))
            return
        python = state["python"]
        python_state = python["version"], tuple(python["words"].tolist()), python["gauss"]
        set_host_state((python_state, state["numpy"], state["torch"]))
        accelerator.set_generator_states(state)
