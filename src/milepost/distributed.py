"""Ranks, and agreement between them, on PyTorch's own collectives."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from milepost.errors import MilepostError

T = TypeVar("T")


def _torch_distributed() -> Any:
    """`torch.distributed` where a process group is up, else None. Never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    dist = _torch_distributed()
    return int(dist.get_rank()) if dist else 0


def world_size() -> int:
    dist = _torch_distributed()
    return int(dist.get_world_size()) if dist else 1


def launched_by_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


class Ranks:
    """A channel between all ranks, apart from the training's process group, for one thread.

    Every rank must create it, and call its methods, in the same order. With one rank it is free.
    """

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else (rank(), world_size())
        self._dist = _torch_distributed()
        self._group = self._dist.new_group(backend="gloo") if self.size > 1 else None
        self.lost_touch = False

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        self._call(self._dist.all_gather_object, values, value)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on the first rank; nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        self._call(self._dist.gather_object, value, values or None, dst=0)
        return values

    def total(self, numbers: Sequence[float]) -> list[float]:
        return self._reduce(numbers, "SUM")

    def largest(self, numbers: Sequence[float]) -> list[float]:
        return self._reduce(numbers, "MAX")

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank. If it fails on one, it fails on all."""
        return self.comparing(action, lambda _: None)[0]

    def comparing(self, action: Callable[[], T], summary: Callable[[T], object]) -> tuple[T, bool]:
        """As `together`, and says at no extra cost whether all the results have one summary."""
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

    def on_first(self, action: Callable[[], T]) -> T:
        """Runs `action` on the first rank, and gives its result or its failure to all."""
        shared: list[Any] = [self.together(action if self.is_first else lambda: None)]
        if self.size > 1:  # An exchange would pad every rank's message to the size of this one.
            self._call(self._dist.broadcast_object_list, shared, src=0)
        result: T = shared[0]
        return result

    def fail(self, error: Exception) -> None:
        """Takes this rank's turn in a `together`, to make it fail on the others."""
        ours = isinstance(error, MilepostError)
        kind, text = (type(error), str(error)) if ours else (MilepostError, repr(error))
        self.exchange((kind, f"On rank {self.rank}: {text}"))

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and _torch_distributed():
            self._dist.destroy_process_group(group)

    def _reduce(self, numbers: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(numbers)
        import torch

        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        self._call(self._dist.all_reduce, values, op=getattr(self._dist.ReduceOp, operation))
        return values.tolist()

    def _call(self, collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, group=self._group, **kwargs)
        except RuntimeError as error:
            self.lost_touch = True
            raise MilepostError(
                f"Rank {self.rank} lost touch with another rank, which has probably died. "
                "Start the job again to resume."
            ) from error
