"""How the ranks that are alive now find each other, in a store that dead ones have used too.

torchrun keeps one store through its restarts, and each of its agents counts those differently. So
the first rank numbers the meetings itself, and keys go under that number.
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
    """Waits for all ranks, and returns a part of the store that nobody has used yet."""
    hall = _within(store, f"milepost/{purpose}/{size}")
    deadline = time.monotonic() + timeout.total_seconds()

    def wait_until(condition: Callable[[], bool]) -> None:
        pause = 0.001
        while not condition():
            if time.monotonic() > deadline:
                raise MilepostError(
                    f"Rank {rank} waited {timeout.total_seconds():g} s for the others of {size} "
                    "ranks, and not all came. See their errors, and start the job again."
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.25)

    if rank == 0:
        room = _within(hall, str(hall.add("meetings", 1)))
        for call in _ROLL_CALLS:
            room.set(f"{call}?", "")
            wait_until(lambda: room.add(call, 0) == size - 1)  # noqa: B023
        room.set("complete", "")
        return room

    joined = 0

    def attend() -> bool:
        nonlocal joined
        # A meeting that was complete before this process came to it was that of dead ranks.
        if joined and _within(hall, str(joined)).check(["complete"]):
            return True
        number = hall.add("meetings", 0)
        room = _within(hall, str(number))
        if number and not room.check(["complete"]):
            joined = number
            for call in _ROLL_CALLS:
                if room.check([f"{call}?"]) and room.add(f"{call}/{rank}", 1) == 1:
                    room.add(call, 1)
        return False

    wait_until(attend)
    return _within(hall, str(joined))


def meet_with_address(
    store: Store, purpose: str, rank: int, size: int, timeout: timedelta
) -> tuple[Store, str | None]:
    """As `meet`, with the address that this machine reaches the job's first machine from.

    Gloo would take what the host's name resolves to, which is often a loopback address.
    """
    address = address_towards(os.environ.get("MASTER_ADDR"))
    is_local = address is not None and ip_address(address).is_loopback
    if address and not is_local:
        store.set("milepost/address", address)
    room = meet(store, purpose, rank, size, timeout)
    if is_local and store.check(["milepost/address"]):  # This is the first of several machines.
        address = address_towards(store.get("milepost/address").decode()) or address
    return room, address


def address_towards(host: str | None) -> str | None:
    """Connecting a datagram socket looks up the route, and sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6) if host else ():
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return str(probe.getsockname()[0])
    return None


def _within(store: Store, prefix: str) -> Store:
    return PrefixStore(prefix, store)
