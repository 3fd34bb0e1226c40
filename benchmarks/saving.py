"""Saves and restores. The contenders take turns with the same live state."""

import gc
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from benchmarks import measuring
from benchmarks.contender import Contender
from benchmarks.measuring import Samples, cpu_milliseconds, milliseconds
from benchmarks.registry import CONTENDERS
from benchmarks.settings import Settings
from benchmarks.workload import Workload


def measure(settings: Settings, samples: Samples) -> None:
    """Gives each contender a turn in each round."""
    workload = Workload(settings.size, settings.device)
    samples.add("state, MB", "saved", workload.nbytes / 1e6)
    for name in measuring.alternating(settings.contenders, settings.size.rounds):
        measuring.tell(f"  {name}")
        root = settings.folder / name
        root.mkdir()
        with closing(CONTENDERS[name](workload, root)) as contender, ThreadPoolExecutor(1) as pool:
            Turn(name, contender, pool, samples).take(settings.size.saves)
        del contender
        gc.collect()
        measuring.remove(root)


class Turn:
    """One contender's turn with the workload. `pool` has the thread that waits for its writes."""

    def __init__(
        self, name: str, contender: Contender, pool: ThreadPoolExecutor, samples: Samples
    ) -> None:
        self._name, self._contender, self._workload = name, contender, contender.workload
        self._pool, self._samples = pool, samples
        self._step = 0

    def take(self, saves: int) -> None:
        """Times a first save, and then so many idle saves, saves in a busy loop, and restores."""
        self.save_idle("first save: ")
        for _ in range(saves):
            self.save_idle("")
        self._discard()
        self._train()  # Untimed: the first step after a pause is slow.
        plain = [self._plain_step()]
        cycles = []
        for _ in range(saves):
            saved = self._workload.fingerprint()
            cycles.append(self._save_busy())
            plain.append(self._plain_step())
        for elapsed, steps in cycles:
            self._add("added to a busy loop, ms", elapsed - steps * statistics.median(plain))
        ways = {self._name: self._contender.restore, **self._contender.other_restores()}
        for name in measuring.alternating(list(ways), saves):
            self._restore(name, ways[name], saved)

    def save_idle(self, prefix: str) -> None:
        """Times a save with no training beside it, under figures that start with `prefix`.

        The wait before the optimizer's step follows at once, so overlap gains nothing here.
        """
        self._discard()
        self._workload.change()
        cpu, started = cpu_milliseconds(), time.perf_counter()
        durable = self._start_save()
        self._finish_copy()
        self._add(f"{prefix}blocked without overlap, ms", (time.perf_counter() - started) * 1e3)
        self._add(f"{prefix}durable, ms", (durable.result() - started) * 1e3)
        self._add(f"{prefix}CPU time, ms", cpu_milliseconds() - cpu)

    def _save_busy(self) -> tuple[float, int]:
        """Trains on until the save is durable. Returns the time and the steps that it took."""
        started = time.perf_counter()
        durable = self._start_save()
        blocked = (time.perf_counter() - started) * 1e3
        self._add("blocked in a busy loop, ms", blocked + self._train())
        steps = 1
        while not durable.done():
            self._train()
            steps += 1
        durable.result()
        return (time.perf_counter() - started) * 1e3, steps

    def _start_save(self) -> Future[float]:
        """The future gives the moment at which the checkpoint was durable."""
        self._step += 1
        wait, folder = self._contender.save(self._step), self._contender.folder(self._step)
        self._workload.synchronize()

        def finish() -> float:
            wait()
            measuring.make_durable(folder)
            return time.perf_counter()

        return self._pool.submit(finish)

    def _finish_copy(self) -> None:
        self._contender.finish_copy()
        self._workload.synchronize()

    def _train(self) -> float:
        """Returns the wait before the optimizer's step."""
        self._workload.forward_and_backward()
        self._workload.synchronize()
        waited = milliseconds(self._finish_copy)
        self._workload.optimizer.step()
        self._workload.synchronize()
        return waited

    def _plain_step(self) -> float:
        elapsed = milliseconds(self._train)
        self._samples.add("training step, ms", "no save", elapsed)
        return elapsed

    def _restore(self, name: str, restore: Callable[[int], None], saved: str) -> None:
        self._workload.change()
        gc.collect()  # A file that the last restore has left mapped would stay cached.
        measuring.drop_from_cache(self._contender.folder(self._step))
        started = time.perf_counter()
        restore(self._step)
        self._workload.synchronize()
        self._samples.add("cold restore, ms", name, (time.perf_counter() - started) * 1e3)
        # Training went on during that save, so this also proves that it took a true snapshot.
        if self._workload.fingerprint() != saved:
            raise RuntimeError(f"{name} didn't restore the state that it was given.")

    def _discard(self) -> None:
        if self._step:
            measuring.remove(self._contender.folder(self._step))

    def _add(self, figure: str, value: float) -> None:
        self._samples.add(figure, self._name, value)
