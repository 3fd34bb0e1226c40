"""A gloo group of our own, in which a rank has sockets to only a few others.

`new_group` connects every pair of ranks, and has torch's time-out and address. This group connects
a pair on first use, and its collectives need only ranks that are a power of two apart. It is made
through gloo's options, which torch keeps private. Check those when torch is upgraded.
"""

from __future__ import annotations

import itertools
import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, constants  # type: ignore[attr-defined]

from milepost.errors import MilepostError
from milepost.runtime.rendezvous import meet_with_address

_UNUSED_TAG = 1
_Rendezvous = tuple[Store, str | None, Iterator[int]]
_rendezvous: weakref.WeakKeyDictionary[Any, _Rendezvous] = weakref.WeakKeyDictionary()
"""For each default process group: where its ranks have met, and a count of their channels."""
_channels: weakref.WeakValueDictionary[int, Channel] = weakref.WeakValueDictionary()


def open_channel() -> Channel:
    """Connects the ranks of the default process group, all of which must call this.

    Raises MilepostError if they don't all arrive in time, or can't reach each other.
    """
    world: Any = dist.group.WORLD
    rank, size, timeout = world.rank(), world.size(), _timeout_of(world)
    if world not in _rendezvous:
        joined = meet_with_address(world.get_group_store(), "channels", rank, size, timeout)
        _rendezvous[world] = (*joined, itertools.count())
    shared, address, numbers = _rendezvous[world]
    store = PrefixStore(str(number := next(numbers)), shared)
    try:
        channel = _channels[number] = Channel(store, rank, size, timeout, address)
    except RuntimeError as error:
        raise MilepostError(
            f"Rank {rank} can't connect to the other ranks: {error!s:.300}. If they are all "
            "running, set GLOO_SOCKET_IFNAME to the network interface that joins the machines."
        ) from error
    return channel


def collectives_begun() -> dict[str, int]:
    """Returns how many collectives each of this rank's channels has begun. Any thread may ask."""
    return {f"milepost/{number}": channel.begun for number, channel in _channels.copy().items()}


def _timeout_of(world: Any) -> timedelta:
    """Returns the time-out that the user set. NCCL's short default isn't taken for a choice."""
    for device in world._device_types:
        with suppress(AttributeError):  # Not every backend has options.
            timeout: timedelta = world._get_backend(device).options._timeout
            if device.type == "cpu" or timeout != constants.default_pg_nccl_timeout:
                return timeout
    return constants.default_pg_timeout


class Channel:
    """One rank's end of a gloo group, which `distributed.Ranks` wraps.

    It listens on `GLOO_SOCKET_IFNAME` if that is set, and otherwise on `address`. Its methods raise
    RuntimeError once another rank has gone, or after the time-out.
    """

    def __init__(
        self, store: Store, rank: int, size: int, timeout: timedelta, address: str | None
    ) -> None:
        gloo: Any = dist.ProcessGroupGloo
        if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
            device = gloo.create_device(interface=interface, lazy_init=True)
        elif address:
            device = gloo.create_device(hostname=address, lazy_init=True)
        else:
            device = gloo.create_default_device(lazy_init=True)
        options = gloo._Options()
        options._devices, options._timeout = [device], timeout
        self.store, self.timeout, self.begun = store, timeout, 0
        self.latest: deque[tuple[int, str]] = deque(maxlen=8)
        """The number and the kind of each of the last collectives that this rank has begun."""
        self._rank, self._size = rank, size
        self._group = gloo(store, rank, size, options)
        self._reductions: dict[torch.Tensor, Any] = {}
        distances = [1 << power for power in range((size - 1).bit_length())]
        self._peers = {(rank + way * distance) % size for distance in distances for way in (1, -1)}
        """The ranks to which this one has a socket."""
        # This connects all that the collectives need, so a rank's death shows at once from now on.
        self._group.barrier().wait()
        self._disconnect = weakref.finalize(
            self, _disconnect, self._group, self._peers, os.getpid()
        )
        self._disconnect.atexit = False  # Other exit handlers may still save.

    def start_reducing(self, numbers: Sequence[float], operation: str) -> torch.Tensor:
        """Starts an all-reduce, and returns a ticket for `finish_reducing`.

        `operation` names a member of `dist.ReduceOp`, such as "SUM".
        """
        self._begin("reduce")
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        self._reductions[values] = self._group.allreduce(values, getattr(dist.ReduceOp, operation))
        return values

    def finish_reducing(self, ticket: torch.Tensor) -> list[float]:
        """Waits for the all-reduce of this ticket, and returns its result."""
        if ticket in self._reductions:
            self._reductions.pop(ticket).wait()
        return ticket.tolist()

    def collect(self, value: Any) -> list[bytes]:
        """Returns every rank's pickled value on rank 0, and an empty list on the others.

        The values travel up a binomial tree.
        """
        self._begin("collect")
        rank, held, distance = self._rank, [pickle.dumps(value)], 1
        while distance < self._size:
            length = torch.zeros(1, dtype=torch.int64, device="cpu")
            if rank & distance:
                data = bytearray(pickle.dumps(held))
                self._group.send([length + len(data)], rank - distance, 0).wait()
                self.send(memoryview(data), rank - distance)
                return []
            if rank + distance < self._size:
                self._group.recv([length], rank + distance, 0).wait()
                data = bytearray(int(length))
                self.receive(memoryview(data), rank + distance)
                held += pickle.loads(data)
            distance *= 2
        return held

    def broadcast(self, value: Any, source: int) -> Any:
        """Returns the `value` of rank `source`, which must be picklable, on every rank."""
        self._begin("broadcast")
        is_source = self._rank == source
        data = bytearray(pickle.dumps(value) if is_source else b"")
        length = torch.tensor([len(data)], device="cpu")
        self._group.broadcast(length, source).wait()
        data = data or bytearray(int(length))
        self._group.broadcast(_tensor_over(data), source).wait()
        return value if is_source else pickle.loads(data)

    def send(self, data: memoryview, to: int) -> None:
        """Sends the bytes to rank `to`, and returns once that rank has received them."""
        self._group.send([_tensor_over(data)], to, 0).wait()
        self._peers.add(to)

    def receive(self, into: memoryview, source: int) -> None:
        """Fills the buffer with what rank `source` sends."""
        self._group.recv([_tensor_over(into)], source, 0).wait()
        self._peers.add(source)

    def abort(self) -> None:
        """Makes any wait on this channel raise, here and on the other ranks. For any thread."""
        self._disconnect()

    def close(self) -> None:
        """Disconnects, once the reductions under way have ended.

        A slow rank may still need those, but a hung one may never join them. So this waits a second
        at most, and leaves the rest to a daemon thread.
        """
        unfinished = [work for work in self._reductions.values() if not work.is_completed()]
        self._reductions.clear()
        self._group = None
        if not unfinished:
            self._disconnect()
            return
        last = threading.Thread(target=self._finish_and_disconnect, args=[unfinished], daemon=True)
        last.start()
        last.join(1.0)

    def _begin(self, kind: str) -> None:
        self.begun += 1
        self.latest.append((self.begun, kind))

    def _finish_and_disconnect(self, reductions: list[Any]) -> None:
        for work in reductions:
            with suppress(RuntimeError):
                work.wait()
        self._disconnect()


def _disconnect(group: Any, peers: set[int], process: int) -> None:
    """Closes a group's sockets before it is dropped, which gloo does only after a time-out.

    While it drops a group, gloo closes a socket whose peer has left, but keeps polling it. If a
    forked data worker has inherited that socket, its next event aborts this process.
    """
    if os.getpid() != process:
        return
    for peer in peers:
        with suppress(RuntimeError):
            nothing = torch.empty(1, device="cpu")
            group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _tensor_over(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
