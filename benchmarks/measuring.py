"""Clocks, the page cache, and the samples that a run collects."""

import multiprocessing
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")


class Samples(dict[str, dict[str, list[float]]]):
    """By figure, then by contender. A figure's name ends in its unit."""

    is_live = False
    """Whether each is printed as it comes."""

    def add(self, figure: str, contender: str, value: float) -> None:
        if self.is_live:
            tell(f"  {figure}: {contender}: {value:,.2f}")
        self.setdefault(figure, {}).setdefault(contender, []).append(round(value, 3))

    def median(self, figure: str, contender: str) -> float | None:
        values = self.get(figure, {}).get(contender)
        return statistics.median(values) if values else None


def tell(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1e3


def alternating(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Every other round runs backwards, so that a drift of the machine favours nobody."""
    for number in range(rounds):
        yield from reversed(contenders) if number % 2 else contenders


def cpu_milliseconds() -> float:
    """This process's, with that of the processes which a contender has started."""
    ticks = 0
    for child in multiprocessing.active_children():
        fields = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()
        ticks += int(fields[11]) + int(fields[12])
    return (time.process_time() + ticks / os.sysconf("SC_CLK_TCK")) * 1e3


def _each_open(paths: list[Path], action: Callable[[int], None]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            action(descriptor)
        finally:
            os.close(descriptor)


def make_durable(folder: Path) -> None:
    _each_open([*folder.rglob("*"), folder, folder.parent], os.fsync)


def drop_from_cache(folder: Path) -> None:
    """Only clean pages go, so the files must be durable."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    _each_open(files, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))


def remove(folder: Path) -> None:
    """Commits the deletion too, or the next contender's fsync would pay for it."""
    shutil.rmtree(folder)
    _each_open([folder.parent], os.fsync)
