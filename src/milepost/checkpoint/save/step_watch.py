"""Hooks an optimizer's step, and keeps track of whether its updates really pass the hook.

A copy may be deferred only if the next update waits for it. A replayed CUDA graph, or an update
that calls its kernels directly, would not.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from milepost.tensors.optimizers import local_optimizer
from milepost.tensors.sharding import local_part

_GLIMPSE_BYTES = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class StepWatches:
    """`before_step` is a bound method, held weakly so that an optimizer keeps nothing open."""

    def __init__(self, before_step: Callable[[], None]) -> None:
        self._before_step = weakref.WeakMethod(before_step)
        self._watches: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()

    def add(self, optimizer: Optimizer) -> None:
        # A wrapper that skips `Optimizer.__init__` takes no hooks.
        takes_hooks = "_optimizer_step_pre_hooks" in vars(optimizer)
        if takes_hooks and optimizer not in self._watches:
            self._watches[optimizer] = _Watch(optimizer, self._before_step)

    def vouch_for(self, optimizer: Optimizer) -> bool:
        """Whether it has stepped since this was last asked, and last did so through the hook."""
        self.add(optimizer)
        watch = self._watches.get(optimizer)
        return watch is not None and watch.has_seen_last_update(optimizer)

    def close(self) -> None:
        for watch in list(self._watches.values()):
            for handle in watch.handles:
                handle.remove()
        self._watches.clear()


class _Watch:
    def __init__(self, optimizer: Optimizer, before_step: weakref.WeakMethod[Any]) -> None:
        self._before_step = before_step
        self._after_last_step: list[bytes] | None = None
        self._is_in_a_graph = False
        # Or `torch.compile(optimizer.step)` would trace into the hooks.
        self.handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def has_seen_last_update(self, optimizer: Optimizer) -> bool:
        seen, self._after_last_step = self._after_last_step, None
        if self._is_in_a_graph or any(group.get("capturable") for group in optimizer.param_groups):
            return False
        return seen == _glimpse_of_state(optimizer)

    def _before(self, *_: object) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._is_in_a_graph = True
        elif before_step := self._before_step():
            before_step()

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self._after_last_step = _glimpse_of_state(optimizer)


def glimpse(tensor: torch.Tensor) -> bytes:
    """The first bytes of a tensor on the CPU, which nearly any update changes. Else nothing."""
    if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.layout is not torch.strided:
        return b""
    address, size = tensor.data_ptr(), tensor.nbytes
    if not (address and size):  # A tensor whose storage was freed keeps its shape.
        return b""
    most = _GLIMPSE_BYTES if tensor.is_contiguous() else tensor.element_size()
    return _window(address, min(size, most)).raw


@functools.lru_cache(maxsize=256)
def _window(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """Owns no memory. Reading through it costs much less than a call of `ctypes.string_at`."""
    return (ctypes.c_char * size).from_address(address)


def _glimpse_of_state(optimizer: Optimizer) -> list[bytes]:
    """A glimpse of the newest parameter's state, or of the last parameter if none has state."""
    slots = next(reversed(local_optimizer(optimizer).state.values()), None)
    seen = []
    for value in slots.values() if isinstance(slots, dict) else ():
        if type(value) is torch.Tensor:
            seen.append(glimpse(value))
        elif isinstance(value, torch.Tensor):
            seen.append(glimpse(local_part(value)))
    return seen or [glimpse(local_part(p)) for p in optimizer.param_groups[-1]["params"][-1:]]
