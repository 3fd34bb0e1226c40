"""Checks a state, and finds what it holds.

A *state* is a dict of named *parts*, such as a model and an optimizer. A resume restores them in
place, so each is an object with a state dict, a tensor or another mutable object, or a container.
"""

import functools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import MAX_NESTING
from milepost.checkpoint.format.names import dotted
from milepost.checkpoint.state import objects
from milepost.checkpoint.state.values import SEQUENCES
from milepost.data.adoption import adopted
from milepost.device import accelerator
from milepost.errors import UsageError, require
from milepost.tensors import wrappers

_LONGEST_NAME = 150
CONTAINERS = (dict, list, deque, set)
"""The containers that a restore fills in place."""

LOADER_ADVICE = "Give it to a Checkpointer's resume before the loop, or use an mp.Loader"


def is_stateful(value: Any) -> bool:
    """Whether it is an object, and not a class, with `state_dict` and `load_state_dict`."""
    if isinstance(value, type):
        return False
    value = adopted(value)
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def check_state(state: Mapping[str, Any]) -> None:
    """Raises UsageError unless the state is a dict of named parts that can be restored in place."""
    if not isinstance(state, Mapping) or not state:
        raise UsageError(
            f'A state is a dict of named parts, such as {{"model": model}}, not {state!r:.80}.'
        )
    for name, part in state.items():
        require(
            isinstance(name, str) and 0 < len(names.escape(name)) <= _LONGEST_NAME,
            f"A part's name must be a short string, not {name!r:.80}.",
        )
        if is_restored_in_place(part) or isinstance(part, CONTAINERS):
            continue
        advice = LOADER_ADVICE if isinstance(part, DataLoader) else "Put plain values into a dict"
        raise UsageError(
            f"state[{name!r}] is {describe_type(part)}, which can't be restored in place. A part "
            "has state_dict and load_state_dict, or is a tensor, a container or a plain object. "
            f"{advice}."
        )


def is_record(value: Any) -> bool:
    """Whether it is an object without a `state_dict` that a restore fills in, as a dataclass is."""
    return objects.kind_of(value) in objects.MUTABLE and not is_stateful(value)


def is_restored_in_place(value: Any) -> bool:
    """Whether a restore changes this value, rather than replaces it. Containers don't count."""
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return is_array or is_stateful(value) or objects.kind_of(value) in objects.MUTABLE


def describe_type(value: Any) -> str:
    """Returns words for a value's type in a message, such as "a DataLoader"."""
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"


def walk(
    value: Any, path: str = "", *, with_keys: bool = False, with_tensors: bool = True
) -> Iterator[tuple[str, Any]]:
    """Yields the dotted path and the value of all that dicts and sequences nest.

    It doesn't enter an object with a state dict, and skips the numbers and strings in a sequence.
    An everyday object that holds values, such as a dataclass, is followed by those, the first time
    that it is met. `with_keys` adds dicts' keys and sets' items. Without `with_tensors` it leaves
    out the plain tensors in dicts, of which a state may have many thousands.
    """
    entered: set[int] = set()

    def visit(value: Any, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        inside = (*within, id(value))
        is_leaf = type(value) is torch.Tensor
        if is_leaf or len(within) > MAX_NESTING or id(value) in within or is_stateful(value):
            yield path, value
        elif (kind := objects.kind_of(value)) in (*objects.RECORDS, "omegaconf", "named_tuple"):
            yield path, value
            if id(value) not in entered:
                entered.update([id(value)] if kind in objects.RECORDS else ())
                yield from visit(objects.plain_data(value, kind), path, inside)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                if with_keys:
                    yield from visit(key, path, inside)
                if type(item) is not torch.Tensor:
                    yield from visit(item, dotted(path, key), inside)
                elif with_tensors:
                    yield dotted(path, key), item
        elif isinstance(value, SEQUENCES) or (with_keys and isinstance(value, set | frozenset)):
            for index, item in enumerate(value):
                if type(item) not in (int, float, str):
                    yield from visit(item, dotted(path, index), inside)
        else:
            yield path, value

    return visit(value, path, ())


class StateIndex:
    """The modules and optimizers of a state, wherever it nests them, and its parameters' names.

    The dicts go by the dotted path in the state. Without `with_tensors`, loose ones are left out.
    """

    def __init__(self, state: Mapping[str, Any], *, with_tensors: bool = True) -> None:
        self.optimizers: list[torch.optim.Optimizer] = []
        self.modules: dict[str, nn.Module] = {}
        self.others: dict[str, Any] = {}
        """All that has a state dict and isn't a module, the optimizers included."""
        self.loose: dict[str, torch.Tensor] = {}
        """The leaf tensors that stand in the state itself, and not within a module."""
        for path, value in walk(state, with_tensors=with_tensors):
            if isinstance(value, nn.Module):
                self.modules[path] = value
            elif isinstance(value, torch.Tensor):
                if value.is_leaf:
                    self.loose[path] = value
            elif is_stateful(value):
                self.others[path] = adopted(value)
                if isinstance(value, torch.optim.Optimizer):
                    self.optimizers.append(value)

    @property
    def schedulers(self) -> dict[str, LRScheduler]:
        """torch's schedulers among the `others`, without any wrapper of Accelerate's."""
        inner = {path: getattr(other, "scheduler", other) for path, other in self.others.items()}
        return {path: one for path, one in inner.items() if isinstance(one, LRScheduler)}

    def name_of(self, parameter: torch.Tensor) -> str | None:
        """Returns a parameter's dotted name in the state, or None if the state doesn't hold it."""
        return self._names.get(id(parameter))

    def named(self, name: str | None) -> torch.Tensor | None:
        """Returns the parameter or the loose tensor with this name, if there is one."""
        return self._parameters.get(name or "")

    @functools.cached_property
    def device(self) -> torch.device | None:
        """The running job's device, or else the one that the models are on. None without either."""
        if device := accelerator.job_device.get():
            return device
        for parameter in (p for module in self.modules.values() for p in module.parameters()):
            if not (parameter.is_cpu or parameter.is_meta):
                return parameter.device
            device = accelerator.CPU
        return device

    @functools.cached_property
    def _parameters(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        # Sorted, so that a parameter of two modules has one name whatever the state's order.
        for path in sorted(self.modules):
            named = wrappers.named_parameters(self.modules[path])
            found |= {f"{path}.{name}": parameter for name, parameter in named.items()}
        for path in sorted(self.loose):
            found.setdefault(path, self.loose[path])
        return found

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in reversed(self._parameters.items())}
