"""Records how a state was built, so that a resume doesn't undo an edit of the script in silence.

A restore overwrites the optimizers' settings, the schedules and the plain values of a state, and
takes a position in the data for granted. So they are noted before it, and each checkpoint records
them. One that a later start builds otherwise is refused by name. If `allow_change` names it, the
new value applies instead.
"""

from __future__ import annotations

import copy
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from milepost.checkpoint import (
    StateIndex,
    attributes_of,
    is_clock,
    is_stateful,
    kind_of,
    set_attribute,
)
from milepost.data import description
from milepost.errors import OtherRunError, first_few
from milepost.runtime.allowances import DATA, OPTIMIZER, SCHEDULE, Allowances
from milepost.scrubbing import without_secrets
from milepost.tensors.optimizers import inner_optimizer

Settings = dict[str, Any]

_HARMLESS = frozenset(["params", "param_names", "foreach", "fused", "capturable", "verbose"])
_FROM_THE_OPTIMIZER = frozenset(["base_lrs", "_last_lr", "last_epoch", "_step_count"])
_OF_THE_RUN = re.compile("seed|(?<![a-z])(p?id|uuid|job|run|name|tag|date)(?![a-z])")
"""Such a value may be made anew at each start, and is saved to stay what it first was."""
_OF_ONE_START = re.compile(
    "resum|restart|world|worker|thread|node|gpu|device|dtype|backend|host|verbose|debug|wandb|track"
    "|(?<![a-z])(?<!lora_)(rank|port|epochs|iters|(max|total|train)_(time)?steps)(?![a-z])"
    "|(log|print|save|eval|val|checkpoint|ckpt).*(every|freq|interval|steps|level)"
)
"""Such a value has no bearing on what a step learns, so each start keeps its own."""
_WORD = re.compile(r"[A-Za-z][A-Za-z_+-]*[0-9]{0,3}[A-Za-z_]*")
_MOST_VALUES = 200
"""Of a container or an object. One that has more is data, and not settings."""
_RECORDED_OTHERWISE = torch.nn.Module, Optimizer, LRScheduler, Iterable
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
    With `is_rebuilt`, the caller looks after the optimizers, and applies any new schedule.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        length: object,
        *,
        is_as_built: bool,
        is_rebuilt: bool,
    ) -> None:
        self._allowed, index = Allowances(), StateIndex(state, with_tensors=False)
        optimizers = {k: v for k, v in index.others.items() if isinstance(v, Optimizer)}
        self._optimizers, self._is_training = {} if is_rebuilt else optimizers, bool(optimizers)
        self._schedulers = index.schedulers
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
        is_as_built &= not any(one in _built for one in index.optimizers)
        _built.update(index.optimizers)
        self.settings: Settings | None = self._list_settings(length) if is_as_built else None
        self._changed: dict[str, list[str]] = {}
        self.has_changes = False
        """Whether the checkpoint that was checked last differs, in ways that are allowed."""

    def add_data(self, data: Mapping[str, Any]) -> None:
        """Describes these loaders, by name, as they are built."""
        if self.settings:
            self.settings[DATA] = {path: description.describe(one) for path, one in data.items()}

    def check(self, source: object, saved: Settings | None, allowed: Allowances) -> None:
        """Raises MismatchError if an optimizer, a schedule or the data differs from `saved`."""
        self._changed, self._allowed, self.has_changes = {}, allowed, False
        if self.settings is None or saved is None:
            return
        refused: dict[str, str] = {}
        self.has_changes = is_extended = saved["length"] != self.settings["length"]
        for kind in (OPTIMIZER, SCHEDULE, DATA):
            for path in sorted(saved.get(kind, {}).keys() & self.settings[kind].keys()):
                then, now = saved[kind][path], self.settings[kind][path]
                if kind == DATA:
                    texts = description.differences(then, now)
                else:
                    keys = [key for key in now if then.get(key, now[key]) != now[key]]
                    self._changed |= {path: keys} if keys else {}
                    texts = [_describe(key, then[key], now[key]) for key in keys]
                self.has_changes |= bool(texts)
                is_allowed = kind in allowed or path.partition(".")[0] in allowed
                is_allowed |= {SCHEDULE: is_extended, DATA: not allowed.is_exact}.get(kind, False)
                if not is_allowed:
                    refused |= {f"{path}'s {text}": kind for text in texts}
        self._refuse(source, refused)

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

    def apply(self, source: object, saved: Settings | None, *, rebuilds: bool) -> None:
        """Puts back what the restore has overwritten, and the script may change or has added.

        With `rebuilds`, it runs the schedules again even where no setting differs. Raises
        MismatchError for a plain value that training never changes, and the script has.
        """
        if self.settings is None:
            self.settings = saved
            return
        for path, optimizer in self._optimizers.items():
            own = [k for k, v in self._schedulers.items() if _drives(v, optimizer)]
            if rebuilds or self._changed.keys() & {path, *own}:
                self._rebuild(path, own)
        then, refused = saved["values"] if saved else {}, {}
        for path, value in self._values.items():
            restored = value.now()
            if restored is _MISSING and path not in then:
                value.set(value.built)
            elif path in then and then[path] == _plain(restored) != self.settings["values"][path]:
                if self._allowed.names & {path, path.partition(".")[0]}:
                    self.has_changes = True
                    value.set(value.built)
                elif _is_of_this_start(value):
                    value.set(value.built)
                elif self._is_training and _is_setting(value):
                    refused[_describe(path, restored, value.built)] = path
                else:
                    self.settings["values"][path] = then[path]
        self._refuse(source, refused)
        self._values, self._changed = {}, {}

    def _refuse(self, source: object, differences: Mapping[str, str]) -> None:
        """`differences` has, for each, the name that would allow it."""
        if differences:
            seed = " Data that is drawn at random needs a seed." * (DATA in differences.values())
            raise OtherRunError(
                f"{source} is of a run that was built otherwise: {first_few(list(differences))}. "
                f"To resume with that, give {self._allowed.how_to_allow(differences.values())}. "
                f"For a new run, use another directory.{seed}"
            )

    def _list_settings(self, length: object) -> Settings:
        return {
            "length": repr(length),
            DATA: {},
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


def is_resumed(optimizer: Optimizer) -> bool:
    """Whether any resume in this process has had this optimizer in its state."""
    return optimizer in _built


def _drives(scheduler: Any, optimizer: Any) -> bool:
    return inner_optimizer(scheduler.optimizer) is inner_optimizer(optimizer)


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
    is_object = kind_of(holder) in ("object", "dataclass", "namespace", "simple_namespace")
    if is_stateful(holder):  # Its own numbers count, such as an average's decay.
        is_object, depth = is_object and not isinstance(holder, _RECORDED_OTHERWISE), max(depth, 3)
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


def _is_of_this_start(value: _Value) -> bool:
    """Whether the script's own value stays: a harmless setting, or an object's path or clock."""
    key, built = str(value.key), value.built
    if _OF_THE_RUN.search(key) and isinstance(value.holder, dict):
        return False
    is_place = isinstance(built, str | PurePath) and not _is_setting(value)
    is_passing = (is_place or is_clock(key, built)) and not isinstance(value.holder, dict)
    return is_passing or bool(_OF_ONE_START.search(f"{key} {built if built == 'resume' else ''}"))


def _is_setting(value: _Value) -> bool:
    """False for what a script may well make anew at each start: a name, a time or a seed."""
    key, built = str(value.key), value.built
    if _OF_THE_RUN.search(key) or is_clock(key, built):
        return False
    if isinstance(built, str):
        return bool(_WORD.fullmatch(built)) and not re.search("dir|path|file|folder|out", key)
    return not isinstance(built, PurePath | torch.Tensor) and _plain(built) is not None


def _describe(name: str, then: Any, now: Any) -> str:
    return f"{name} was {then!r:.60} and is {now!r:.60}"
