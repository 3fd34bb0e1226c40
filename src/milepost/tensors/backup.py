"""Remembers tensors, modules and containers, to put them back exactly as they were.

This undoes a trial load, a restore that fails half-way, or what an evaluation does to a model.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from milepost.tensors.subclasses import local_tensors

_CONTAINERS = {dict, OrderedDict, defaultdict, Counter, list, deque, set, tuple}
_ON_DEVICE_BYTES = 1 << 20
"""Copies of larger tensors go to the host, since a GPU may have no room for them."""


class Backup:
    """A list of things to undo. As a context manager, it puts everything back on leaving."""

    def __init__(self) -> None:
        self._undoing: list[Callable[[], object]] = []
        self._copied: dict[int, torch.Tensor] = {}

    def call(self, undo: Callable[[], object]) -> None:
        """Adds a function for `put_back` to call."""
        self._undoing.append(undo)

    def contents(self, container: Any) -> None:
        """Remembers which items a dict, a set, a list or a deque holds, but not their state."""
        items = list(container.items() if isinstance(container, dict) else container)
        self.call(partial(_refill, container, items))

    def tensor(self, tensor: torch.Tensor, *, values: bool = True) -> None:
        """Remembers a tensor's shape, memory and `requires_grad`, and with `values` its values.

        Lazy and inference tensors are left out.
        """
        if id(tensor) in self._copied or nn.parameter.is_lazy(tensor) or tensor.is_inference():
            return
        if values:
            self._copied[id(tensor)] = tensor
        self.call(partial(_set_trainable, tensor, tensor.requires_grad))
        for part in local_tensors(tensor):
            if part.is_sparse and values:
                self.call(partial(torch.no_grad()(part.copy_), part.detach().clone()))
            elif part.layout is torch.strided and not part.is_meta and not part.is_nested:
                data = part.data
                device = "cpu" if data.nbytes > _ON_DEVICE_BYTES else data.device
                held = data.to(device, copy=True) if values and not is_expanded(data) else None
                self.call(partial(_put_back, part, data, held))
        # bitsandbytes keeps a weight's scales in an attribute, and rewrites them for inference.
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            for attribute in vars(tensor).values():
                if type(attribute).__name__ == "QuantState":
                    self.contents(vars(attribute))

    def module(self, model: nn.Module, *, values: bool = True) -> None:
        """Remembers the attributes, parameters and buffers of a module and its submodules."""
        for module in model.modules():
            self._nested(vars(module), values, set())
            if isinstance(module, torch.jit.ScriptModule):  # Its members aren't in dicts.
                for tensor in (*module.parameters(False), *module.buffers(False)):
                    self.tensor(tensor, values=values)

    def _nested(self, value: Any, values: bool, seen: set[int]) -> None:
        """Plain containers at any depth, with the tensors in them."""
        if isinstance(value, torch.Tensor):
            self.tensor(value, values=values)
        elif type(value) in _CONTAINERS and id(value) not in seen:
            seen.add(id(value))
            if not isinstance(value, tuple):
                self.contents(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._nested(item, values, seen)

    def put_back(self) -> None:
        """Undoes all changes to what was remembered, starting with the last thing added."""
        for undo in reversed(self._undoing):
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.put_back()


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements share memory, so that it can't be written to."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in pairs)


def _put_back(tensor: torch.Tensor, data: torch.Tensor, held: torch.Tensor | None) -> None:
    tensor.data = data
    if held is not None:
        data.copy_(held)


def _set_trainable(tensor: torch.Tensor, is_trainable: bool) -> None:
    if tensor.requires_grad != is_trainable:
        tensor.requires_grad_(is_trainable)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(items)
    else:
        container.update(dict(items) if isinstance(container, dict) else items)
