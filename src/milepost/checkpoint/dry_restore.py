"""A restore that touches no disk and changes nothing, to find out early whether one would work.

It runs the real restore on the live tensors, into copies of the objects as they were built. A
module isn't copied: it gets the attributes and tensors that it was built with back for a moment.
"""

from __future__ import annotations

import copy
import gc
import time
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import StoredTensor
from milepost.checkpoint.load.matching import Matcher
from milepost.checkpoint.load.modules import ModuleRestore
from milepost.checkpoint.load.tensor_reader import InMemoryManifest, TensorReader
from milepost.checkpoint.load.tree import Tree
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.state import parts
from milepost.device.accelerator import CPU
from milepost.errors import MismatchError, first_few, require
from milepost.storage import locate
from milepost.tensors import optimizers
from milepost.tensors.backup import Backup
from milepost.tensors.dtensors import identity, is_dtensor, local_part

_COPIED_BYTES = 64 << 20
"""The most that is copied of one object, or for one restore.

Beyond it, the live tensors are used without a copy.
"""
_COPIED_OBJECTS = 100_000
_TRIED_BYTES = 1 << 30
"""A module's own loader is tried on up to this much, since the trial needs a backup."""
_NOT_COPIED = (type, types.ModuleType, types.FunctionType)


class DryRestore:
    """Keeps copies of a state that has just been built. A part that can't be copied is left out."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        found = parts.StateIndex(state)
        self._modules = list(found.modules.values())
        self._as_built = Backup()
        self._blanks = {live: optimizers.blank_copy(live) for live in found.optimizers}
        shared: dict[int, Any] = {id(live): blank for live, blank in self._blanks.items()}
        for model in self._modules:
            self._as_built.module(model, values=False)
            shared |= {id(x): x for x in (*model.modules(), *model.parameters(), *model.buffers())}
        shared |= {id(p): p for o in found.optimizers for p in optimizers.parameters_of(o)}
        self._shared = shared | {id(blank): blank for blank in self._blanks.values()}
        self._copies = {}
        self._holders: set[str] = set()
        """The parts with an object whose loader could write to a live module."""
        tensors = [t for m in self._modules for t in (*m.parameters(), *m.buffers())]
        can_back_up = sum(map(_bytes_of, tensors)) <= _TRIED_BYTES
        live = {id(x) for x in tensors} | {id(x) for m in self._modules for x in m.modules()}
        for name, part in state.items():
            reached = _reached(part, shared)
            if reached and _has_other_loader(name, part) and not live.isdisjoint(reached):
                self._holders.add(name)
            if reached is not None and (can_back_up or name not in self._holders):
                with suppress(Exception):  # It may hold a file or a lock.
                    self._copies[name] = copy.deepcopy(part, dict(shared))

    def covers(self, name: str) -> bool:
        """Whether this part could be copied, and so can be rehearsed."""
        return name in self._copies

    def run(self, state: Mapping[str, Any]) -> list[str]:
        """Restores this state into the copies, and returns the parts that come back changed.

        Those are parts with a `load_state_dict` of their own, and that don't change by themselves
        as one with a clock does.

        Raises MismatchError where a restore would, and UsageError if a loader has reached beyond
        its copy and altered the live state.
        """
        state = {name: part for name, part in state.items() if self.covers(name)}
        if not state:
            return []
        started, saved = time.monotonic(), Capture(state, "none")
        changed = self._restore_into_copies(saved, state)
        after = Capture(state, "none")
        if suspects := _changed_parts(saved, after):
            # A state may change by itself, as one with a clock does. Harm shows only in a trial.
            time.sleep(2 * (time.monotonic() - started))
            idle = Capture(state, "none")
            self._restore_into_copies(idle, state)
            harmed = set(suspects).intersection(_changed_parts(idle, Capture(state, "none")))
            harmed.difference_update(_changed_parts(after, idle))
            require(
                not harmed,
                f"Trying out a resume has changed {first_few(sorted(harmed))}. Have its "
                "load_state_dict replace what it holds, and not add to it.",
            )
        return [name for name in changed if name not in suspects]

    def _restore_into_copies(self, saved: Capture, state: Mapping[str, Any]) -> list[str]:
        copies = {name: copy.deepcopy(self._copies[name], dict(self._shared)) for name in state}
        for live, blank in self._blanks.items():
            vars(blank).update(vars(optimizers.blank_copy(live)))
        with Backup() as now:
            for model in self._modules:
                now.module(model, values=bool(self._holders & state.keys()))
            self._as_built.put_back()
            _RehearsingMatcher(Tree(_CaptureManifest(saved)), copies).restore()
        # Each part goes alone, since an array that two of them share comes back as two.
        own = (name for name, part in state.items() if _has_other_loader(name, part))
        changed = [
            name
            for name in own
            if _changed_parts(*(Capture({name: one[name]}, "none") for one in (state, copies)))
        ]
        for blank in self._blanks.values():
            vars(blank).update(vars(optimizers.blank_copy(blank)))
        return changed


class _RehearsingMatcher(Matcher):
    def _module(self, module: ModuleRestore) -> None:
        module.rehearse(_TRIED_BYTES)


class _CaptureManifest(InMemoryManifest):
    """The manifest that a capture would get. `_LiveReader` finds its tensors by their ids."""

    def __init__(self, saved: Capture) -> None:
        tensors = {s.id: StoredTensor(s.id, s.dtype, s.shape, []) for s in saved.specs}
        super().__init__(locate("checkpoint"), saved.trees, tensors)
        self._reader = _LiveReader(dict(zip(tensors, saved.sources, strict=True)))

    def open_reader(self) -> TensorReader:
        return self._reader

    def mismatch(self, reason: str) -> MismatchError:
        return MismatchError(reason)


class _LiveReader(TensorReader):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self._room = tensors, _COPIED_BYTES

    def check(self, stored: StoredTensor) -> None:
        pass

    def new(self, stored: StoredTensor, device: torch.device = CPU) -> torch.Tensor:
        tensor = self._tensors[stored.key].detach()
        self._room -= local_part(tensor).nbytes
        if self._room < 0:
            return tensor
        return tensor.clone() if is_dtensor(tensor) else tensor.to(device, copy=True)

    def like(self, model: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
        return self.new(stored, model.device)

    def request(self, stored: StoredTensor, tensor: torch.Tensor) -> None:
        local_part(tensor).detach().copy_(local_part(self._tensors[stored.key]))

    def read(self) -> None:
        pass


def _changed_parts(saved: Capture, restored: Capture) -> list[str]:
    before = dict(zip(saved.specs, saved.sources, strict=True))
    changed = {
        spec.part
        for spec, tensor in zip(restored.specs, restored.sources, strict=True)
        if spec not in before or not _is_same(before[spec], tensor)
    }
    return [
        name
        for name, tree in saved.trees.items()
        if names.escape(name) in changed or tree != restored.trees[name]
    ]


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if identity(first) == identity(second) or not local_part(first).numel():
        return True
    flat = [local_part(tensor).detach().cpu().flatten() for tensor in (first, second)]
    packed = [tensor.clone(memory_format=torch.contiguous_format) for tensor in flat]
    return torch.equal(*(tensor.view(torch.uint8) for tensor in packed))


def _has_other_loader(name: str, part: Any) -> bool:
    others = (v for _, v in parts.walk({name: part}) if not isinstance(v, nn.Module | Optimizer))
    return any(map(parts.is_stateful, others))


def _reached(part: Any, shared: Mapping[int, Any]) -> set[int] | None:
    """The ids that a deep copy would meet, or None if it is too large, as a data set is."""
    seen: set[int] = set()
    waiting, room, objects = [part], _COPIED_BYTES, _COPIED_OBJECTS
    while waiting and room >= 0 and objects:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, _NOT_COPIED):
            continue
        seen.add(id(value))
        if id(value) not in shared:
            objects -= 1
            if isinstance(value, np.ndarray | torch.Tensor):
                room -= _bytes_of(value)
            else:
                waiting += gc.get_referents(value)
    return seen if room >= 0 and not waiting else None


def _bytes_of(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    return 0 if nn.parameter.is_lazy(value) else int(value.numel() * value.itemsize)
