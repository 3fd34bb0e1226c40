"""This process's rank, and `Ranks`, through which all ranks exchange values and fail together.

Without a process group everything here acts as for one rank, so callers need no second path.
Importing this module doesn't import torch.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from milepost.errors import MilepostError, UsageError

if TYPE_CHECKING:
    from milepost.runtime.call_watch import CallWatch
    from milepost.runtime.channel import Channel

T = TypeVar("T")

job_share: ContextVar[tuple[int, int] | None] = ContextVar("job_share", default=None)
"""Within a job: which share of each batch this rank takes, and how many shares there are.

The ranks of one tensor-parallel group, its "peers", take the same share.
"""

_data_ranks: weakref.WeakKeyDictionary[Any, dict[int, Ranks]] = weakref.WeakKeyDictionary()


def _torch_distributed() -> Any:
    """`torch.distributed` where a process group is up, else None. Never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    """Returns this process's rank in the default process group, or 0 without one."""
    dist = _torch_distributed()
    return int(dist.get_rank()) if dist else 0


def world_size() -> int:
    """Returns the number of ranks in the default process group, or 1 without one."""
    dist = _torch_distributed()
    return int(dist.get_world_size()) if dist else 1


def share() -> tuple[int, int]:
    """Returns which share of each batch this rank takes, and how many shares there are.

    Within a job that is `job_share`. Outside one, each rank has a share of its own.
    """
    return job_share.get() or (rank(), world_size())


def launched_by_torchrun() -> bool:
    """Whether the environment describes a process group, as under torchrun."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def data_ranks() -> Ranks:
    """Returns the `Ranks` that all of a process's Loaders share. Every rank must ask for it."""
    if world_size() == 1:
        return Ranks(alone=True)
    by_shares = _data_ranks.setdefault(_torch_distributed().group.WORLD, {})
    shares = share()[1]
    if shares not in by_shares:
        by_shares[shares] = Ranks(shares=shares)
    return by_shares[shares]


class Ranks:
    """Collectives between all ranks, apart from the training's process group, for one thread.

    Every rank must create it, and call its methods, in the same order. Values must be picklable. If
    a rank dies or doesn't answer in time, a method sets `lost_touch` and raises MilepostError. With
    one rank nothing is sent, and `alone` makes it act so in any job. `shares` is the number of
    data-parallel groups, by default one for each rank. With `watched`, a call that only some ranks
    make raises UsageError as soon as that is certain.
    """

    def __init__(
        self, *, alone: bool = False, shares: int | None = None, watched: bool = False
    ) -> None:
        self.rank, self.size = (0, 1) if alone else (rank(), world_size())
        self.peers = self.size // (shares or self.size)
        """How many neighbouring ranks take the same share of each batch."""
        self.lost_touch = False
        self._channel: Channel | None = None
        self._watch: CallWatch | None = None
        if self.size > 1:
            from milepost.runtime import call_watch, channel

            self._channel = channel.open_channel()
            if watched:
                self._watch = call_watch.CallWatch(self._channel, self.rank, self.size)

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is rank 0, which does the work that is needed only once."""
        return self.rank == 0

    def exchange(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks, on every rank."""
        if self.size == 1:
            return [value]
        with self._connected() as channel:
            return list(map(pickle.loads, channel.broadcast(channel.collect(value), 0)))

    def exchange_by_share(self, value: T) -> list[T]:
        """Returns one value for each share of the batch, from the lowest rank that takes it."""
        values: list[Any] = self.exchange(None if self.rank % self.peers else value)
        return values[:: self.peers]

    def collect(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        with self._connected() as channel:
            return list(map(pickle.loads, channel.collect(value)))

    def broadcast(self, value: T, source: int) -> T:
        """Returns the value of rank `source`, on every rank."""
        if self.size == 1:
            return value
        with self._connected() as channel:
            received: T = channel.broadcast(value, source)
            return received

    def send(self, data: memoryview, to: int) -> None:
        """Sends a writable buffer, which mustn't be empty, to rank `to`, and waits for that."""
        with self._connected() as channel:
            channel.send(data, to)

    def receive(self, into: memoryview, source: int) -> None:
        """Fills the buffer with what rank `source` sends."""
        with self._connected() as channel:
            channel.receive(into, source)

    def total(self, numbers: Sequence[float]) -> list[float]:
        """Returns the sum of each number over all ranks."""
        return self.start_reducing(numbers, "SUM")()

    def largest(self, numbers: Sequence[float]) -> list[float]:
        """Returns the maximum of each number over all ranks."""
        return self.start_reducing(numbers, "MAX")()

    def start_reducing(self, numbers: Sequence[float], operation: str) -> Callable[[], list[float]]:
        """Starts an all-reduce by "SUM" or "MAX", and returns a function that waits for it."""
        if self.size == 1:
            return lambda: list(numbers)
        with self._connected() as channel:
            ticket = channel.start_reducing(numbers, operation)

        def result() -> list[float]:
            with self._connected() as channel:
                return channel.finish_reducing(ticket)

        return result

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank, and returns this rank's result.

        If it raises on one rank, all the others raise too, with that rank's number and message.
        """
        return self.comparing(action, lambda _: None)[0]

    def comparing(self, action: Callable[[], T], summary: Callable[[T], object]) -> tuple[T, bool]:
        """Runs `action` as `together` does, and also says whether the ranks' results agree.

        They agree if `summary` gives equal values for them, which costs no further exchange.
        """
        if self.size == 1:
            return action(), True
        try:
            result = action()
        except Exception as error:
            self.fail(error)
            raise
        outcomes: list[Any] = self.exchange((None, summary(result)))
        for kind, text in outcomes:
            if kind:
                raise kind(text)
        return result, all(outcome == outcomes[0] for outcome in outcomes)

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 alone, and gives its result or its failure to all ranks."""
        result: Any = self.together(action if self.is_rank_zero else lambda: None)
        shared: T = self.broadcast(result, 0)
        return shared

    def fail(self, error: Exception) -> None:
        """Makes the other ranks, which must be in `together`, raise this error too."""
        ours = isinstance(error, MilepostError)
        kind, text = (type(error), str(error)) if ours else (MilepostError, repr(error))
        self.exchange((kind, f"On rank {self.rank}: {text}"))

    def close(self, *, is_finished: bool = False) -> None:
        """Disconnects from the other ranks. It may be called more than once.

        `is_finished` tells any that still waits for this rank that it hasn't failed.
        """
        channel, self._channel = self._channel, None
        watch, self._watch = self._watch, None
        if watch:
            watch.close(is_finished=is_finished and not self.lost_touch)
        if channel:
            channel.close()

    @contextmanager
    def _connected(self) -> Iterator[Channel]:
        assert self._channel, "It is closed, or has one rank."
        started, limit = time.monotonic(), self._channel.timeout.total_seconds()
        watch = self._watch
        try:
            if watch:  # Another thread's wait wouldn't keep this rank from training on.
                watch.is_waiting = threading.current_thread() is threading.main_thread()
            yield self._channel
        except RuntimeError as error:
            self.lost_touch = True
            if watch and (cause := watch.cause()):
                raise UsageError(cause) from None
            why = "has probably died. Start the job again to resume"
            if time.monotonic() - started >= limit or "Timed out" in str(error):
                why = (
                    f"hasn't answered within the process group's time-out of {limit:g} s. It "
                    "hangs, or never made this call: none may stand under `if rank == 0:`"
                )
            raise MilepostError(
                f"Rank {self.rank} lost touch with another rank, which {why}."
            ) from error
        finally:
            if watch:
                watch.is_waiting = False
