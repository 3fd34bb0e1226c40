"""A restore that touches no disk and changes nothing, to find out early whether one would work.

It runs the real restore on the live tensors, into copies of the objects as they were built. A
module isn't copied: it gets the attributes and tensors that it was built with back for a moment.
"""

from __future__ import annotations

import copy
import gc
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from milepost.checkpoint import names, optimizers, parts
from milepost.checkpoint.backup import Backup
from milepost.checkpoint.capture import Capture
from milepost.checkpoint.manifest import Manifest, StoredTensor
from milepost.checkpoint.restore import Matcher
from milepost.checkpoint.restore_module import ModuleRestore
from milepost.checkpoint.sharding import local_part
from milepost.checkpoint.tensor_reader import TensorReader
from milepost.checkpoint.tree import Tree
from milepost.errors import MismatchError
from milepost.storage import locate

_COPIED_BYTES = 64 << 20
"""The most that is copied of one object, and in all for a restore. Beyond, tensors are lent."""
_COPIED_OBJECTS = 100_000
_TRIED_BYTES = 1 << 30
"""A module's own loader is tried on up to this much, since the trial needs a backup."""
_NOT_COPIED = (type, types.ModuleType, types.FunctionType)


class Rehearsal:
    """Is made from a state that has just been built. A part that can't be copied is left out."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        found = parts.Objects(state)
        self._modules = list(found.modules.values())
        self._as_built = Backup()
        self._blanks = {live: optimizers.blank_copy(live) for live in found.optimizers}
        shared: dict[int, Any] = {id(live): blank for live, blank in self._blanks.items()}
        for model in self._modules:
            self._as_built.module(model, values=False)
            shared |= {id(x): x for x in (*model.modules(), *model.parameters(), *model.buffers())}
        shared |= {id(p): p for o in found.optimizers for p in optimizers.parameters_of(o)}
        self._copies = {}
        for name, part in state.items():
            if _is_small(part, shared):
                with suppress(Exception):  # It may hold a file or a lock.
                    self._copies[name] = copy.deepcopy(part, dict(shared))

    def run(self, state: Mapping[str, Any]) -> list[str]:
        """Raises MismatchError where a restore would. Returns the parts that come back changed.

        Only modules and optimizers can be rehearsed more than once.
        """
        state = {name: part for name, part in state.items() if name in self._copies}
        copies = {name: self._copies[name] for name in state}
        saved = Capture(state, "none")
        for live, blank in self._blanks.items():
            vars(blank).update(vars(optimizers.blank_copy(live)))
        with Backup() as now:
            for model in self._modules:
                now.module(model, values=False)
            self._as_built.put_back()
            _Rehearsing(_tree_over(saved), copies).restore()
        changed = _changed_parts(saved, Capture(copies, "none"))
        for blank in self._blanks.values():
            vars(blank).update(vars(optimizers.blank_copy(blank)))
        return changed


class _Rehearsing(Matcher):
    def _module(self, module: ModuleRestore) -> None:
        module.rehearse(_TRIED_BYTES)


class _Unwritten(Manifest):
    """A tensor's key is its id, under which the reader has it."""

    def tensor(self, tensor_id: Any) -> StoredTensor:
        spec = self._tensors[tensor_id]
        return StoredTensor(tensor_id, spec.dtype, spec.shape, [])

    def mismatch(self, reason: str) -> MismatchError:
        return MismatchError(reason)


class _LiveReader(TensorReader):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self._room = tensors, _COPIED_BYTES

    def check(self, stored: StoredTensor) -> None:
        pass

    def new(self, stored: StoredTensor) -> torch.Tensor:
        tensor = self._tensors[stored.key].detach()
        self._room -= local_part(tensor).nbytes
        return tensor.clone() if self._room >= 0 else tensor

    def like(self, model: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
        return self.new(stored)

    def request(self, stored: StoredTensor, tensor: torch.Tensor) -> None:
        local_part(tensor).detach().copy_(local_part(self._tensors[stored.key]))

    def read(self) -> None:
        pass


def _tree_over(saved: Capture) -> Tree:
    specs = {spec.id: spec for spec in saved.specs}
    trees = {name: [tree] for name, tree in saved.trees.items()}
    location = locate("checkpoint") / names.MANIFEST
    manifest = _Unwritten(location, "", 0, 0.0, 1, {}, {}, trees, 0, specs, [])
    reader = _LiveReader(dict(zip(specs, saved.sources, strict=True)))
    return Tree(manifest, lambda _: reader)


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
    if parts.identity(first) == parts.identity(second) or not local_part(first).numel():
        return True
    flat = [local_part(tensor).detach().cpu().flatten() for tensor in (first, second)]
    packed = [tensor.clone(memory_format=torch.contiguous_format) for tensor in flat]
    return torch.equal(*(tensor.view(torch.uint8) for tensor in packed))


def _is_small(part: Any, shared: Mapping[int, Any]) -> bool:
    """Whether a deep copy would be cheap. An object may hold a whole data set."""
    seen, waiting, room = set(shared), [part], _COPIED_BYTES
    while waiting and room >= 0 and len(seen) < len(shared) + _COPIED_OBJECTS:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, _NOT_COPIED):
            seen.add(id(value))
            if isinstance(value, np.ndarray):
                room -= value.nbytes
            elif isinstance(value, torch.Tensor):
                room -= 0 if nn.parameter.is_lazy(value) else value.numel() * value.itemsize
            else:
                waiting += gc.get_referents(value)
    return room >= 0 and not waiting
