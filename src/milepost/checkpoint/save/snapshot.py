"""Copies a state's tensors into the buffer: at once, or behind the next forward and backward."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.plan import SavePlan
from milepost.checkpoint.save.staging import Buffer
from milepost.checkpoint.save.step_watch import glimpse
from milepost.errors import SaveError
from milepost.process.threads import WaitableThread
from milepost.tensors import private
from milepost.tensors.sharding import local_part

Copy = tuple[torch.Tensor, torch.Tensor]
"""A target and its source."""

_RUN_BYTES = 8 << 20
"""Deferred copies go in runs of about this much of the buffer. Each can be written when it ends."""
_ON_GPUS = -1
"""The key under which all copies from GPUs count as one run, since they end together."""
_GLIMPSES = 16
"""About how many deferred tensors are looked at before and after the copy."""


class Snapshot:
    def __init__(self, capture: Capture, plan: SavePlan, buffer: Buffer) -> None:
        self._waiting: deque[tuple[int, list[Copy]]] = deque()
        self._watched: list[tuple[str, torch.Tensor, int]] = []
        self._events: list[tuple[torch.device, Any]] = []
        self._changed = threading.Condition()
        self._copying = 0
        self._failure: BaseException | None = None
        at_once: list[Copy] = []
        on_gpus: dict[torch.device, tuple[list[Copy], list[Copy]]] = defaultdict(lambda: ([], []))
        for slot, target in zip(plan.slots, buffer.targets, strict=True):
            tensor, defer = capture.sources[slot.tensor], capture.deferred[slot.tensor]
            source = tensor if type(tensor) is torch.Tensor else local_part(tensor)
            if slot.first_row is not None:
                source = source.detach().narrow(0, slot.first_row, slot.shape[0])
            if source is not tensor and source.shape != target.shape:
                raise SaveError(f"{plan.specs[slot.tensor].id} isn't sharded as torch.chunk would.")
            if source.is_cuda:
                on_gpus[source.device][defer].append((target, source))
            elif defer and source.is_cpu:
                if not self._waiting or slot.offset >= self._waiting[-1][0] + _RUN_BYTES:
                    self._waiting.append((slot.offset, []))
                self._waiting[-1][1].append((target, source))
            else:
                at_once.append((target, source))
                continue
            if defer:
                self._watched.append(
                    (plan.specs[slot.tensor].id, tensor, private.version_of(tensor))
                )
        # A kernel that is called directly moves no version counter, so a few values are compared.
        sample = self._watched[:: 1 + len(self._watched) // _GLIMPSES]
        self._glimpsed = [(name, local_part(t), glimpse(local_part(t))) for name, t, _ in sample]
        self._gpu_copies = on_gpus  # Their memory mustn't be reused while the copies run.
        self._unfilled = [*([_ON_GPUS] if on_gpus else []), *(start for start, _ in self._waiting)]
        with torch.no_grad():
            for device, (now, later) in on_gpus.items():
                buffer.pin(device)
                self._events.append((device, _start_on_side_stream(device, now, later)))
            for target, source in at_once:
                target.copy_(source)

    @property
    def is_deferred(self) -> bool:
        return bool(self._watched)

    def settle(self) -> None:
        """Finishes the copy, on the loop's thread too, before the loop writes to those tensors."""
        self._copy_waiting()
        for device, event in self._events:
            torch.cuda.current_stream(device).wait_event(event)
        self._check_versions()

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Copies in the background while the writer runs the block, and waits at its end."""
        copier = WaitableThread(self.complete, "milepost-copy")
        try:
            if not (self._unfilled and copier.start()):
                self.complete()
            yield
        finally:
            copier.wait()

    def wait_for(self, end: int) -> None:
        """Returns once the buffer is filled up to `end`."""
        with self._changed:
            while self._unfilled and self._unfilled[0] < end and not self._failure:
                self._changed.wait()
        if self._failure:
            raise self._failure

    def complete(self) -> None:
        """Fills the rest of the buffer. `wait_for` and `confirm` raise its failure."""
        try:
            self._copy_waiting()
            for device, event in self._events:
                with torch.cuda.device(device):  # Or this thread would open a context on GPU 0.
                    event.synchronize()
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()
        else:
            if self._events:
                self._gpu_copies.clear()
                self._note_filled(_ON_GPUS)

    def confirm(self) -> None:
        """Raises if a tensor changed before its copy, since the buffer would mix two steps.

        A counter moves only once its write has ended, so this comes as late as it can: just before
        the manifest is published, or at the optimizer's step if that is earlier.
        """
        self._check_versions()
        if self._failure:
            raise self._failure

    def _copy_waiting(self) -> None:
        with self._changed:
            self._copying += 1
        try:
            while True:
                try:
                    start, run = self._waiting.popleft()
                except IndexError:
                    break
                for target, source in run:
                    _copy_on_one_core(target, source)
                self._note_filled(start)
        except BaseException as error:
            self._failure = SaveError(f"The copy of the state was cut short by {error!r}.")
            raise
        finally:
            with self._changed:
                self._copying -= 1
                self._changed.notify_all()
        with self._changed:
            self._changed.wait_for(lambda: not self._copying)
            glimpsed, self._glimpsed = self._glimpsed, []
            for name, tensor, before in glimpsed:
                if glimpse(tensor) != before:
                    self._failure = self._failure or _mixed_steps(name)

    def _note_filled(self, start: int) -> None:
        with self._changed:
            self._unfilled.remove(start)
            self._changed.notify_all()

    def _check_versions(self) -> None:
        with self._changed:
            watched, self._watched = self._watched, []
            for name, tensor, version in watched:
                if private.version_of(tensor) != version:
                    self._failure = _mixed_steps(name)
                    return


def _mixed_steps(name: str) -> SaveError:
    return SaveError(
        f"{name} was written outside the optimizer's step while it was being saved, so the "
        'checkpoint could have mixed two steps. Use a lower overlap ("optimizer" or "none"), or '
        "call finish_copy() before such a write."
    )


def _copy_on_one_core(target: torch.Tensor, source: torch.Tensor) -> None:
    # `copy_` would start a second OpenMP team, which fights the training's for the cores.
    if source.is_contiguous() and not source.is_conj() and not source.is_neg():
        if source.nbytes != target.nbytes:
            raise SaveError("A tensor was resized while it was being saved.")
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
    else:
        target.copy_(source.detach())


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _start_on_side_stream(device: torch.device, now: list[Copy], later: list[Copy]) -> Any:
    """Queues the copies, and returns the event of their end. The host never waits here."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for target, source in now:
            target.copy_(source, non_blocking=True)
        main.wait_event(side.record_event())
        for target, source in later:
            target.copy_(source, non_blocking=True)
        done = torch.cuda.Event(blocking=True)  # The writer sleeps on it rather than spins.
        done.record(side)
    return done
