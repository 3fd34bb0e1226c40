"""Follows the buffers that a model gains, loses or reshapes while it trains.

The code that changed them, such as a hook that registers a mask, doesn't run again on a resume or
in a sidecar. So a save notes which buffers differ from the model as it was built, and a restore
makes the same changes before it loads the weights. Any other difference remains a misfit.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeGuard

import torch
from torch import nn

from milepost.tensors import wrappers
from milepost.tensors.backup import Backup

Changes = dict[str, bool]
"""The changed buffers' keys, each with whether it is still registered, if only as None."""
Form = tuple[tuple[int, ...], torch.dtype]


class _ModuleBuffers(NamedTuple):
    """One submodule's buffers. The submodule isn't held, since that could keep the model alive."""

    prefix: str
    buffers: dict[str, torch.Tensor | None]
    unsaved: set[str]
    built: dict[str, Form | None]
    resizes_itself: bool
    """Whether it has a loader of its own, as a quantization observer does."""


@dataclass
class _Record:
    owners: list[_ModuleBuffers]
    changed: set[str] = field(default_factory=set)
    """The keys that a save or a restore has noted, and that an older checkpoint must undo."""


_records: weakref.WeakKeyDictionary[nn.Module, _Record] = weakref.WeakKeyDictionary()


def note_as_built(model: nn.Module) -> None:
    """Remembers the model's buffers as they are now. Only the first call for a model counts."""
    _record_of(model)


def changed_buffers(model: nn.Module) -> Changes:
    """Returns the persistent buffers that came, went, or changed form since `note_as_built`.

    A buffer's *form* is its shape and dtype. Changes that a restore can't make, or that the
    module's own loader makes, are left out.
    """
    record, found = _record_of(model), {}
    for prefix, buffers, unsaved, built, resizes_itself in record.owners:
        if (buffers or built) and (now := _forms(buffers, unsaved)) != built:
            for name in sorted(now.keys() | built.keys()):
                is_left_to_loader = resizes_itself and now.get(name) and built.get(name)
                can_be_made = buffers.get(name) is None or _is_plain(buffers[name])
                if now.get(name) != built.get(name) and can_be_made and not is_left_to_loader:
                    found[prefix + name] = name in now
    record.changed.update(found)
    return found


def to_restore(model: nn.Module, saved: Changes) -> Changes:
    """Returns the buffers whose form a restore must set, given a checkpoint's `saved` changes.

    These include the changes that the model has from a later step or another run, to be undone.
    """
    record = _record_of(model)
    record.changed.update(saved)
    owners = record.owners if record.changed else ()
    built = {owner.prefix + name for owner in owners for name in owner.built}
    return {key: saved.get(key, key in built) for key in record.changed}


class BufferRefit:
    """Gives a model's buffers the forms that they have in a checkpoint, though not the values.

    `stored` has the id and the form of each of the `wanted` keys that the checkpoint holds.
    Keys with one id are tied. The object is false if there is nothing to change.
    """

    def __init__(
        self, model: nn.Module, wanted: Changes, stored: Mapping[str, tuple[str, Form]]
    ) -> None:
        self._changes: list[tuple[nn.Module, str, torch.Tensor | None, bool]] = []
        modules = dict(wrappers.named_modules(model)) if wanted else {}
        made: dict[str, torch.Tensor] = {}
        for key, is_registered in wanted.items():
            path, _, name = key.rpartition(".")
            owner = modules.get(path)
            if owner is None or not _can_hold(owner, name):
                continue
            if key not in stored:
                if name in owner._buffers.keys() - owner._non_persistent_buffers_set:
                    self._changes.append((owner, name, None, is_registered))
                continue
            tensor_id, (shape, dtype) = stored[key]
            forms = _forms(owner._buffers, owner._non_persistent_buffers_set)
            if forms.get(name) != (shape, dtype):
                if tensor_id not in made:
                    device = _device_of(owner, model)
                    made[tensor_id] = torch.zeros(shape, dtype=dtype, device=device)
                self._changes.append((owner, name, made[tensor_id], True))

    def __bool__(self) -> bool:
        return bool(self._changes)

    def apply(self, backup: Backup) -> None:
        """Makes the changes, and adds their undoing to the backup."""
        for owner, name, tensor, is_registered in self._changes:
            for container in (vars(owner), owner._buffers, owner._non_persistent_buffers_set):
                backup.contents(container)
            vars(owner).pop(name, None)  # A placeholder would hide the buffer.
            if is_registered:
                owner.register_buffer(name, tensor)
            else:
                owner._buffers.pop(name, None)


def _record_of(model: nn.Module) -> _Record:
    model = wrappers.unwrap(model)
    if model not in _records:
        _records[model] = _Record(
            [
                _ModuleBuffers(
                    f"{name}." if name else "",
                    module._buffers,
                    module._non_persistent_buffers_set,
                    _forms(module._buffers, module._non_persistent_buffers_set),
                    _resizes_itself(module),
                )
                for name, module in wrappers.named_modules(model)
                if isinstance(module._buffers, dict)  # TorchScript's can't change.
            ]
        )
    return _records[model]


def _forms(buffers: Mapping[str, torch.Tensor | None], unsaved: set[str]) -> dict[str, Form | None]:
    return {
        name: (tuple(buffer.shape), buffer.dtype) if _is_plain(buffer) else None
        for name, buffer in buffers.items()
        if name not in unsaved
    }


def _is_plain(value: object) -> TypeGuard[torch.Tensor]:
    """A restore can't create any other tensor, such as a DTensor or a sparse one."""
    return type(value) is torch.Tensor and value.layout is torch.strided


def _resizes_itself(module: nn.Module) -> bool:
    loader = type(module)._load_from_state_dict
    return loader is not nn.Module._load_from_state_dict or bool(module._load_state_dict_pre_hooks)


def _can_hold(owner: nn.Module, name: str) -> bool:
    """A parameter, a submodule or a method of that name is never replaced."""
    present = getattr(owner, name, None)
    return name not in owner._parameters and (present is None or _is_plain(present))


def _device_of(owner: nn.Module, model: nn.Module) -> torch.device:
    tensors = (t for module in (owner, model) for t in (*module.buffers(), *module.parameters()))
    return next((tensor.device for tensor in tensors), torch.device("cpu"))
