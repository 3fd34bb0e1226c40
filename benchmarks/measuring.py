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
    """A run's measurements, by figure and then by contender. A figure's name ends in its unit."""

    is_live = False
    """Whether each is printed as it comes."""

    def add(self, figure: str, contender: str, value: float) -> None:
        """Records one measurement."""
        if self.is_live:
            tell(f"  {figure}: {contender}: {value:,.2f}")
        self.setdefault(figure, {}).setdefault(contender, []).append(round(value, 3))

    def median(self, figure: str, contender: str) -> float | None:
        """Returns the median of a contender's samples, or None where it has none."""
        values = self.get(figure, {}).get(contender)
        return statistics.median(values) if values else None


def tell(progress: str) -> None:
    """Prints a line of progress to stderr, apart from the results."""
    print(progress, file=sys.stderr, flush=True)


def synchronize() -> None:
    """Waits for all the work on the GPU, if one is in use."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def milliseconds(action: Callable[[], object]) -> float:
    """Runs the action, and returns its wall time."""
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1e3


def alternating(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Yields the contenders in rounds, every other one backwards, so that drift favours none."""
    for number in range(rounds):
        yield from reversed(contenders) if number % 2 else contenders


def cpu_milliseconds() -> float:
    """Returns this process's CPU time, with that of the children which a contender has started."""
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
    """Syncs a folder, all that is in it, and its parent."""
    _each_open([*folder.rglob("*"), folder, folder.parent], os.fsync)


def drop_from_cache(folder: Path) -> None:
    """Drops a folder's files from the page cache. Only clean pages go, so sync them first."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    _each_open(files, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))


def remove(folder: Path) -> None:
    """Deletes a folder and syncs that, which the next contender's fsync would otherwise pay for."""
    shutil.rmtree(folder)
    _each_open([folder.parent], os.fsync)
