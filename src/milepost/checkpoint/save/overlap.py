"""Makes it safe to copy tensors in the background, during the next forward and backward pass.

A copy may be deferred only if the optimizer's next update waits for it. `StepHooks` hooks the step
for that, and tracks whether updates really pass the hook, which those of a replayed CUDA graph
don't. `WriteCheck` catches any write that gets past it, so that the save is dropped rather than
mixing two steps.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from milepost.checkpoint.format.chunks import address_of
from milepost.checkpoint.save.staging import CopySchedule, Segment
from milepost.device import cuda
from milepost.device.cuda import CopyStream
from milepost.runtime.threads import for_each
from milepost.tensors import private
from milepost.tensors.fingerprints import (
    Fingerprints,
    PiecewiseFingerprint,
    hash_of_memory,
    hash_of_range,
    threads_for,
)
from milepost.tensors.optimizers import parameters_of


class StepHooks:
    """Has each optimizer that is added call `before_step` at the start of its steps.

    That is a bound method, held weakly so that an optimizer keeps nothing open. With
    `only_on_gpus`, an optimizer that has no parameter on a GPU is spared the hook's cost.
    """

    def __init__(self, before_step: Callable[[], None], *, only_on_gpus: bool = False) -> None:
        self._only_on_gpus = only_on_gpus
        self._before_step = weakref.WeakMethod(before_step)
        self._hooks: weakref.WeakKeyDictionary[Optimizer, _StepHook] = weakref.WeakKeyDictionary()

    def add(self, optimizer: Optimizer) -> None:
        """Hooks an optimizer's step, unless it has the hook already or can't take one."""
        if not private.takes_hooks(optimizer) or optimizer in self._hooks:
            return
        if not self._only_on_gpus or any(p.is_cuda for p in parameters_of(optimizer)):
            self._hooks[optimizer] = _StepHook(optimizer, self._before_step)

    def will_wait(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's next step can be trusted to call `before_step`.

        That is so if it has stepped through the hook since this was last asked, and never in a CUDA
        graph. One that has no hook yet is given it.
        """
        self.add(optimizer)
        hook = self._hooks.get(optimizer)
        return hook is not None and hook.has_seen_a_step()

    def close(self) -> None:
        """Removes the hooks from all the optimizers."""
        for hook in list(self._hooks.values()):
            hook.handle.remove()
        self._hooks.clear()


class _StepHook:
    def __init__(self, optimizer: Optimizer, before_step: weakref.WeakMethod[Any]) -> None:
        self._before_step = before_step
        self._has_stepped = self._is_in_a_graph = False
        # `torch.compile(optimizer.step)` mustn't trace into the hook.
        self.handle = optimizer.register_step_pre_hook(torch.compiler.disable(self._before))

    def has_seen_a_step(self) -> bool:
        has_stepped, self._has_stepped = self._has_stepped, False
        return has_stepped and not self._is_in_a_graph

    def _before(self, *_: object) -> None:
        if cuda.is_capturing():
            self._is_in_a_graph = True
        elif before_step := self._before_step():
            before_step()
            self._has_stepped = True


class WriteCheck:
    """Proves that the `deferred` slots of one save were copied as they were at the save.

    Creating it fingerprints them, and may raise `torch.OutOfMemoryError`. A GPU only queues that
    work. On a CPU the caller waits, about as long as for the copy itself. The copies are read in
    host memory, since a kernel between two of them would wait for the training's.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        streams: Sequence[CopyStream | None],
        deferred: Collection[int],
        schedule: CopySchedule,
    ) -> None:
        self._copies = {s: PiecewiseFingerprint(tensors[s].nbytes) for s in deferred if streams[s]}
        self._on_gpus = Fingerprints([tensors[slot] for slot in self._copies])
        self._hashes: dict[Segment, bytes] = {}
        self._changed: list[int] = []

        def note(segment: Segment) -> None:
            slot, start, size, _ = segment
            self._hashes[segment] = hash_of_range(tensors[slot], start, size)

        segments = (segment for _, job in schedule.later for segment in job)
        on_host = [s for s in segments if s.slot in deferred and not streams[s.slot]]
        for_each(on_host, note, threads_for(sum(s.size for s in on_host), len(on_host)))

    def add_chunk(self, segments: Sequence[Segment], chunk: memoryview) -> None:
        """Takes in a chunk that has arrived whole. Any thread may call it."""
        if not (self._copies or self._hashes):
            return
        for segment in segments:
            slot, start, size, offset = segment
            if slot in self._copies:
                self._copies[slot].add(start, chunk[offset : offset + size])
            expected = self._hashes.get(segment)
            if expected and hash_of_memory(address_of(chunk) + offset, size) != expected:
                self._changed.append(slot)

    def changed_slots(self) -> list[int]:
        """Returns the slots whose copy differs from their fingerprint. Ask once all are added."""
        pairs = zip(self._copies.items(), self._on_gpus.result(), strict=True)
        return self._changed + [slot for (slot, copy), then in pairs if copy.result() != then]
