"""How the ranks that are alive now find each other, in a key-value store that dead ones used too.

torchrun keeps one store through its restarts, and each of its agents counts those differently. So
rank 0 numbers the rounds itself, and each round's keys go under its number.
"""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from milepost.errors import MilepostError

_ROLL_CALLS = ("arrived", "alive")
"""A rank may die while it waits for a slow one, so all answer again once the last has arrived."""


def meet(store: Store, purpose: str, rank: int, size: int, timeout: timedelta) -> Store:
    """Waits for all `size` ranks, and returns a part of the store that nobody has used yet.

    Only ranks that give the same `purpose` find each other. Raises MilepostError after `timeout`.
    """
    rounds = _prefixed(store, f"milepost/{purpose}/{size}")
    deadline = time.monotonic() + timeout.total_seconds()

    def wait_until(condition: Callable[[], bool]) -> None:
        pause = 0.001
        while not condition():
            if time.monotonic() > deadline:
                raise MilepostError(
                    f"Rank {rank} waited {timeout.total_seconds():g} s for the others of {size} "
                    "ranks, and not all came. See their errors. If they have none, this call "
                    "stands under a condition such as `if rank == 0:`, and all ranks must make it."
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.25)

    if rank == 0:
        round_store = _prefixed(rounds, str(rounds.add("meetings", 1)))
        for call in _ROLL_CALLS:
            round_store.set(f"{call}?", "")
            wait_until(lambda: round_store.add(call, 0) == size - 1)  # noqa: B023
        round_store.set("complete", "")
        return round_store

    joined = 0

    def answer_roll_calls() -> bool:
        nonlocal joined
        # A round that was complete before this process came to it was that of dead ranks.
        if joined and _prefixed(rounds, str(joined)).check(["complete"]):
            return True
        number = rounds.add("meetings", 0)
        round_store = _prefixed(rounds, str(number))
        if number and not round_store.check(["complete"]):
            joined = number
            for call in _ROLL_CALLS:
                if round_store.check([f"{call}?"]) and round_store.add(f"{call}/{rank}", 1) == 1:
                    round_store.add(call, 1)
        return False

    wait_until(answer_roll_calls)
    return _prefixed(rounds, str(joined))


def meet_with_address(
    store: Store, purpose: str, rank: int, size: int, timeout: timedelta
) -> tuple[Store, str | None]:
    """Returns what `meet` does, and the address at which other machines can reach this one.

    That is the address from which it reaches `MASTER_ADDR`, or None if there is no route. Gloo
    would take what the host's name resolves to, which is often a loopback address.
    """
    address = _address_towards(os.environ.get("MASTER_ADDR"))
    is_local = address is not None and ip_address(address).is_loopback
    if address and not is_local:
        store.set("milepost/address", address)
    round_store = meet(store, purpose, rank, size, timeout)
    if is_local and store.check(["milepost/address"]):  # This is the first of several machines.
        address = _address_towards(store.get("milepost/address").decode()) or address
    return round_store, address


def _address_towards(host: str | None) -> str | None:
    """Returns this machine's address on the route to `host`. Connecting over UDP sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6) if host else ():
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return str(probe.getsockname()[0])
    return None


def _prefixed(store: Store, prefix: str) -> Store:
    return PrefixStore(prefix, store)
