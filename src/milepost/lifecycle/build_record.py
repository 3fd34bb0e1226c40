"""Records how a state was built, so that a resume doesn't undo an edit of the script in silence.

A restore overwrites the optimizers' settings, the schedules and the plain values of a state. So
they are noted before it, and each checkpoint records them. One that a later start builds otherwise
is refused by name. If `allow_change` names it, the new value applies instead.
"""

from __future__ import annotations

import copy
import re
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from milepost.checkpoint import (
    GENERATORS,
    StateIndex,
    attributes_of,
    is_record,
    kind_of,
    set_attribute,
)
from milepost.errors import MismatchError, first_few
from milepost.lifecycle.attributes import is_clock
from milepost.scrubbing import without_secrets

OPTIMIZER, SCHEDULE = "optimizer", "schedule"
"""The names that `allow_change` has for all the optimizers and all the schedulers."""

Settings = dict[str, Any]

_HARMLESS = frozenset(["params", "param_names", "foreach", "fused", "capturable", "verbose"])
_FROM_THE_OPTIMIZER = frozenset(["base_lrs", "_last_lr", "last_epoch", "_step_count"])
_OF_ONE_START = re.compile(
    "seed|rank|resume|restart|world|worker|thread|node|gpu|device|verbose|debug|wandb|track"
    "|(?<![a-z])(p?id|port|job|log)(?![a-z])"
)
_MOST_VALUES = 200
"""Of a container or an object. One that has more is data, and not settings."""
_MISSING: Any = object()

_built: weakref.WeakSet[Optimizer] = weakref.WeakSet()
"""The optimizers that have been resumed in this process, and so aren't as they were built."""


class _Value(NamedTuple):
    holder: Any
    key: Any
    built: Any

    def now(self) -> Any:
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else None
        held = self.holder if isinstance(self.holder, dict) else attributes_of(self.holder)
        return held.get(self.key, _MISSING)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        else:
            set_attribute(self.holder, self.key, value)


class BuildRecord:
    """Notes a state as it is built. Call `check` before a restore, and `apply` after it.

    `settings` is what to record. It is None for a state that has been trained or resumed already.
    """

    def __init__(self, state: Mapping[str, Any], allowed: Collection[str]) -> None:
        self._allowed, index = allowed, StateIndex(state)
        self._optimizers = {k: v for k, v in index.others.items() if isinstance(v, Optimizer)}
        inner = {path: getattr(other, "scheduler", other) for path, other in index.others.items()}
        self._schedulers = {k: v for k, v in inner.items() if isinstance(v, LRScheduler)}
        self._values = {
            path: value for name, part in state.items() for path, value in _values(part, name)
        }
        self._arrays = {
            k: weakref.ref(v.built) for k, v in self._values.items() if _is_array(v.built)
        }
        self._schedules = {k: copy.deepcopy(v.state_dict()) for k, v in self._schedulers.items()}
        self._groups = {
            path: [_numbers(group) for group in optimizer.param_groups]
            for path, optimizer in self._optimizers.items()
        }
        is_used = any(one in _built for one in index.optimizers)
        _built.update(index.optimizers)
        self.settings: Settings | None = None if is_used else self._list_settings()
        self._changed: dict[str, list[str]] = {}
        self.has_changes = False
        """Whether the last restore has applied a change that was allowed."""

    def check(self, source: object, saved: Settings | None) -> None:
        """Raises MismatchError if an optimizer or a schedule differs from the `saved` settings."""
        self._changed = {}
        if self.settings is None or saved is None:
            return
        refused: dict[str, str] = {}
        for kind in (OPTIMIZER, SCHEDULE):
            for path in saved[kind].keys() & self.settings[kind].keys():
                then, now = saved[kind][path], self.settings[kind][path]
                if keys := [key for key in now if then.get(key, now[key]) != now[key]]:
                    self._changed[path] = keys
                    if not {kind, path.partition(".")[0]}.intersection(self._allowed):
                        refused |= {_describe(f"{path}'s {k}", then[k], now[k]): kind for k in keys}
        _refuse(source, refused)

    def rebound(self, state: Mapping[str, Any]) -> list[str]:
        """Returns the paths at which a state has other tensors or arrays than it was built with."""
        now = (item for name, part in state.items() for item in _values(part, name))
        found = dict(now) if self._arrays else {}
        return [k for k, ref in self._arrays.items() if k in found and found[k].built is not ref()]

    def detach(self, rebound: Iterable[str]) -> None:
        """Replaces these tensors by copies, before a restore fills them.

        The training had replaced them too, so the ones that they were built as, such as a slice of
        the dataset or the model's own weights, mustn't change.
        """
        for value in filter(None, map(self._values.get, rebound)):
            if _is_array(array := value.now()):
                value.set(array.copy() if isinstance(array, np.ndarray) else array.clone())

    def apply(self, source: object, saved: Settings | None) -> None:
        """Puts back what the restore has overwritten, and the script may change or has added.

        Raises MismatchError for a plain value that training never changes, and the script has.
        """
        if self.settings is None:
            self.settings = saved
            return
        self.has_changes = bool(self._changed)
        for path, optimizer in self._optimizers.items():
            own = [k for k, v in self._schedulers.items() if _drives(v, optimizer)]
            if self._changed.keys() & {path, *own}:
                self._rebuild(path, own)
        then, refused = saved["values"] if saved else {}, {}
        for path, value in self._values.items():
            restored = value.now()
            if restored is _MISSING and path not in then:
                value.set(value.built)
            elif path in then and then[path] == _plain(restored) != self.settings["values"][path]:
                part = path.partition(".")[0]
                if part in self._allowed or (
                    _is_place(value) and kind_of(value.holder) == "object"
                ):
                    self.has_changes |= part in self._allowed
                    value.set(value.built)
                elif self._optimizers and _is_setting(value):
                    refused[_describe(path, restored, value.built)] = part
                else:  # It is made anew at each start, as a run's id is, and is saved for that.
                    self.settings["values"][path] = then[path]
        _refuse(source, refused)
        self._values, self._changed = {}, {}

    def _list_settings(self) -> Settings:
        return {
            OPTIMIZER: {
                path: {
                    f"{key} (group {number})" if number else key: value
                    for number, group in enumerate(groups)
                    for key, value in group.items()
                }
                for path, groups in self._groups.items()
            },
            SCHEDULE: {path: _schedule_settings(each) for path, each in self._schedules.items()},
            "values": {path: _plain(value.built) for path, value in self._values.items()},
        }

    def _rebuild(self, path: str, schedulers: list[str]) -> None:
        """Gives an optimizer its new settings, and runs its schedules up to where they were."""
        optimizer, changed = self._optimizers[path], self._changed.get(path, [])
        live = {name: self._schedulers[name] for name in schedulers}
        plateaus = {k: v for k, v in live.items() if isinstance(v, ReduceLROnPlateau)}
        steps = {name: _steps_of(each) for name, each in live.items() if name not in plateaus}
        for name, plateau in plateaus.items():
            edited = self._changed.get(name, [])
            vars(plateau).update({k: v for k, v in self._schedules[name].items() if k in edited})
        for name in steps:
            live[name].load_state_dict(copy.deepcopy(self._schedules[name]))
        for number, (group, built) in enumerate(
            zip(optimizer.param_groups, self._groups[path], strict=False)
        ):
            label = f" (group {number})" if number else ""
            for key, value in built.items():
                if f"{key}{label}" in changed or (key == "lr" and steps):
                    _set(group, key, value)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects an optimizer's step before each.
            for step in range(max(steps.values(), default=0)):
                for name in steps:
                    if _steps_of(live[name]) == step < steps[name]:
                        live[name].step()


def _drives(scheduler: Any, optimizer: Any) -> bool:
    return scheduler.optimizer in (optimizer, getattr(optimizer, "optimizer", optimizer))


def _steps_of(scheduler: Any) -> int:
    """A ChainedScheduler leaves the counting to those that it chains."""
    counting = vars(scheduler).get("_schedulers", [scheduler])[0]
    return int(getattr(scheduler, "last_epoch", None) or counting.last_epoch)


def _schedule_settings(state: Mapping[str, Any]) -> Settings:
    own = {k: v for k, v in _numbers(state).items() if k not in _FROM_THE_OPTIMIZER}
    own |= {key: sorted(v.elements()) for key, v in state.items() if hasattr(v, "elements")}
    for number, inner in enumerate(state.get("_schedulers", ())):
        own |= {f"{key} (part {number})": v for key, v in _schedule_settings(inner).items()}
    return own


def _numbers(settings: Mapping[str, Any]) -> Settings:
    found = {key: _plain(value) for key, value in settings.items() if key not in _HARMLESS}
    return {key: value for key, value in found.items() if value is not None}


def _plain(value: Any) -> Any:
    """Returns a number, some text or a short list of numbers as a record has it, and else None."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.ndim == 0 and not value.is_meta else None
    if type(value) in (list, tuple) and 0 < len(value) <= 16:
        return list(value) if all(type(item) in (int, float) for item in value) else None
    if isinstance(value, PurePath):
        return str(value)
    return value if type(value) in (bool, int, float, str) and value == value else None


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = tuple(value) if isinstance(value, list) else value


def _values(holder: Any, path: str, depth: int = 0) -> Iterator[tuple[str, _Value]]:
    """Yields the values within dicts and plain objects, by their paths."""
    if type(holder) is list and len(holder) <= _MOST_VALUES:
        arrays = ((number, item) for number, item in enumerate(holder) if _is_array(item))
        yield from ((f"{path}.{number}", _Value(holder, number, item)) for number, item in arrays)
    is_object = is_record(holder) and kind_of(holder) not in (*GENERATORS, "omegaconf")
    items = holder if isinstance(holder, dict) else attributes_of(holder) if is_object else {}
    for key, value in items.items() if len(items) <= _MOST_VALUES and depth < 4 else ():
        if type(key) is str:
            yield from _values(value, f"{path}.{key}", depth + 1)
            if not (isinstance(value, str) and without_secrets(value, key) != value):
                yield f"{path}.{key}", _Value(holder, key, _unshared(value))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        type(value) is torch.Tensor and not value.requires_grad
    )


def _unshared(value: Any) -> Any:
    """A restore fills a list in place, so a list of settings is noted as a copy."""
    return list(value) if type(value) is list and _plain(value) else value


def _is_setting(value: _Value) -> bool:
    """False for what a script may well make anew at each start: a name, a time or a seed."""
    is_number = not isinstance(value.built, str | PurePath | torch.Tensor | None)
    is_drawn = is_clock(key := str(value.key), value.built) or _OF_ONE_START.search(key)
    return is_number and not is_drawn and _plain(value.built) is not None


def _is_place(value: _Value) -> bool:
    return isinstance(value.built, str | PurePath) or is_clock(str(value.key), value.built)


def _describe(name: str, then: Any, now: Any) -> str:
    return f"{name} was {then!r:.60} and is {now!r:.60}"


def _refuse(source: object, differences: Mapping[str, str]) -> None:
    """`differences` has, for each, the name that would allow it."""
    if differences:
        names = ", ".join(f'"{name}"' for name in dict.fromkeys(differences.values()))
        raise MismatchError(
            f"{source} is of a run that was built otherwise: {first_few(list(differences))}. To "
            f"resume with the new values, give allow_change=[{names}]. For a new run, use another "
            "directory."
        )
