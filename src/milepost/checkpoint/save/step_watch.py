"""Hooks an optimizer's step, and keeps track of whether its updates really pass the hook.

A copy may be deferred only if the next update waits for it. A replayed CUDA graph, or an update
that calls its kernels directly, would not. Where this guesses wrong, `write_check` drops the save.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from milepost.device import cuda
from milepost.tensors.optimizers import parameters_of


class StepWatches:
    """Has each optimizer that is added call `before_step` at the start of its steps.

    That is a bound method, held weakly so that an optimizer keeps nothing open. With
    `only_on_gpus`, an optimizer that has no parameter on a GPU is spared the hook's cost.
    """

    def __init__(self, before_step: Callable[[], None], *, only_on_gpus: bool = False) -> None:
        self._only_on_gpus = only_on_gpus
        self._before_step = weakref.WeakMethod(before_step)
        self._watches: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()

    def add(self, optimizer: Optimizer) -> None:
        # A wrapper that skips `Optimizer.__init__` takes no hooks.
        takes_hooks = "_optimizer_step_pre_hooks" in vars(optimizer)
        if not takes_hooks or optimizer in self._watches:
            return
        if not self._only_on_gpus or any(p.is_cuda for p in parameters_of(optimizer)):
            self._watches[optimizer] = _Watch(optimizer, self._before_step)

    def vouch_for(self, optimizer: Optimizer) -> bool:
        """Whether it has stepped through the hook since this was last asked, and not in a graph."""
        self.add(optimizer)
        watch = self._watches.get(optimizer)
        return watch is not None and watch.has_seen_a_step()

    def close(self) -> None:
        for watch in list(self._watches.values()):
            watch.handle.remove()
        self._watches.clear()


class _Watch:
    def __init__(self, optimizer: Optimizer, before_step: weakref.WeakMethod[Any]) -> None:
        self._before_step = before_step
        self._has_stepped = self._is_in_a_graph = False
        # Or `torch.compile(optimizer.step)` would trace into the hook.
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
