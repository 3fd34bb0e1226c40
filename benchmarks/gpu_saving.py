"""Saves and restores of a 1.3B GPT with AdamW, in a loop that reads its loss at each step."""

import gc
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import torch

from benchmarks import measuring
from benchmarks.contender import Contender
from benchmarks.measuring import Samples, milliseconds, tell
from benchmarks.registry import CONTENDERS
from benchmarks.settings import Settings
from benchmarks.workload import Workload
from milepost.device.cuda import SPARE_MEMORY_VARIABLE

_OURS = {"milepost": "1", "milepost, no spare memory": "0"}
"""Each with its value of the variable, and with the Trainer's default overlap."""
_PEERS = (
    "torch-checkpointing",
    "dcp-overlapped",
    "safetensors",
    "torch.save",
    "dcp-reused",
    "orbax",
    "dcp",
)
"""The likeliest to be the best come first, in case the time runs out."""
_KEEP_NO_BUFFERS = ("safetensors", "torch.save", "dcp")


def measure(settings: Settings, samples: Samples) -> None:
    """Gives each contender a turn. A peer that fails is left out, and our own failure raises."""
    size = settings.size
    large = replace(size, layers=size.large_layers, width=size.large_width)
    workload = Workload(large, settings.device, batch=size.gpu_batch, bfloat16=True)
    samples.add("GPU: state, MB", "saved", workload.nbytes / 1e6)
    samples.add("GPU: added by a save, ms", "allowance on an H100", 50)
    failed = []
    for name in _turns_in_time(settings):
        try:
            with patch.dict(os.environ, {SPARE_MEMORY_VARIABLE: _OURS.get(name, "0")}):
                _take_turn(name, workload, settings, samples)
        except Exception:  # A GPU is too scarce to lose the other turns as well.
            tell(f"{traceback.format_exc()}Left out, since it failed: {name}")
            failed.append(name)
            for contenders in samples.values():
                contenders.pop(name, None)
    if ours := [name for name in failed if name in _OURS]:
        raise RuntimeError(f"These turns failed: {'; '.join(ours)}.")


def _turns_in_time(settings: Settings) -> Iterator[str]:
    """A peer comes second, so that a run on a slow disk still ends with one ratio."""
    default, on_a_full_card = _OURS
    peers = [name for name in _PEERS if name in settings.contenders]
    yield from (default, *peers[:1], on_a_full_card)
    longest = 0.0
    for name in peers[1:]:
        started = time.monotonic()
        if started + longest > settings.deadline:
            tell(f"Left out, for lack of time: {name}")
            continue
        yield name
        longest = max(longest, time.monotonic() - started)


def _take_turn(name: str, workload: Workload, settings: Settings, samples: Samples) -> None:
    gc.collect()
    if workload.device.type == "cuda":  # What the last contender took isn't the training's peak.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    root = settings.folder / name
    root.mkdir()
    build = CONTENDERS["milepost-optimizer" if name in _OURS else name]
    try:
        with closing(build(workload, root)) as contender:
            turn = _Turn(contender, settings.size.gpu_steps)
            if name not in _KEEP_NO_BUFFERS:
                turn.warm_up()
            # Ours is the figure that is small beside the noise. The first of these saves also
            # allocates the spare memory.
            for _ in range(settings.size.saves + 1 if name in _OURS else 1):
                for figure, value in turn.save().items():
                    samples.add(f"GPU: {figure}, ms", name, value)
            for way, restore in {name: contender.restore, **contender.other_restores()}.items():
                samples.add("GPU: cold restore, ms", way, turn.restore(restore))
    finally:
        measuring.remove(root)


class _Turn:
    """Keeps one checkpoint on the disk at a time."""

    def __init__(self, contender: Contender, plain_steps: int) -> None:
        self._contender, self._workload = contender, contender.workload
        self._plain_steps = plain_steps
        self._step = 0
        self._saved: list[int] = []

    def warm_up(self) -> None:
        self._train()
        self._step += 1
        wait = self._contender.save(self._step)
        self._contender.finish_copy()
        wait()

    def save(self) -> dict[str, float]:
        """Trains on until the save is durable. The plain steps lie on both sides of it."""
        if self._step:
            measuring.remove(self._contender.folder(self._step))
        self._step += 1
        self._train()  # Untimed: the first step after a pause is slow.
        plain = self._time_plain_steps()
        self._saved = self._sums()
        with ThreadPoolExecutor(1) as pool:
            started = time.perf_counter()
            wait = self._contender.save(self._step)
            returned = time.perf_counter()
            durable = pool.submit(self._make_durable, wait)
            steps = 0
            while not (steps and durable.done()):
                self._train()
                steps += 1
            elapsed = (time.perf_counter() - started) * 1e3
        later = self._time_plain_steps()
        usual = statistics.mean(plain + later)
        drift = statistics.mean(later) - statistics.mean(plain)
        return {
            "a plain step": usual,
            "the call": (returned - started) * 1e3,
            "added by a save": elapsed - steps * usual,
            # By how much that would differ if only one side's plain steps counted.
            "its uncertainty": steps * abs(drift) / 2,
            "durable": (durable.result() - started) * 1e3,
        }

    def restore(self, restore: Callable[[int], None]) -> float:
        self._workload.change()
        gc.collect()  # A file that the last restore has left mapped would stay cached.
        measuring.drop_from_cache(self._contender.folder(self._step))
        started = time.perf_counter()
        restore(self._step)
        measuring.synchronize()
        elapsed = (time.perf_counter() - started) * 1e3
        # Training went on during that save, so this also proves that it took a true snapshot.
        if self._sums() != self._saved:
            raise RuntimeError("The restored state isn't the one that was saved.")
        return elapsed

    def _train(self) -> None:
        loss = self._workload.forward_and_backward()
        self._contender.finish_copy()
        self._workload.optimizer.step()
        loss.item()

    def _time_plain_steps(self) -> list[float]:
        return [milliseconds(self._train) for _ in range(-(-self._plain_steps // 2))]

    def _make_durable(self, wait: Callable[[], object]) -> float:
        wait()
        measuring.make_durable(self._contender.folder(self._step))
        return time.perf_counter()

    def _sums(self) -> list[int]:
        """Of each tensor's bits, on its device. Hashing on the host takes as long as a save."""
        tensors = self._workload.tensors().values()
        return [int(tensor.view(torch.int32).sum()) for tensor in tensors]
