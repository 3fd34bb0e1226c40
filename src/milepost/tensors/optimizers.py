"""Reads, loads and copies optimizers, including those that wrap others or shard their state.

`load_state_dict` alone doesn't resume exactly: it casts the state, and replaces tensors that others
still refer to. The functions here make up for that.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.device import accelerator


def inner_optimizer(optimizer: Any) -> Any:
    """Returns torch's optimizer within Accelerate's wrapper, and any other as it is."""
    return getattr(optimizer, "optimizer", optimizer)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """Returns the optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def add_group(
    optimizer: Optimizer, parameters: list[torch.Tensor], names: list[str], **settings: Any
) -> None:
    """Adds a parameter group with these settings.

    The `names` are passed on only if the first group has names, since torch wants all or none.
    """
    named = {"param_names": names} if "param_names" in optimizer.param_groups[0] else {}
    optimizer.add_param_group({"params": parameters} | named | settings)


def is_zero_sharded(optimizer: Any) -> bool:
    """Whether each rank has the state of only some parameters, as under ZeRO."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def local_optimizer(optimizer: Any) -> Optimizer:
    """Returns the optimizer that holds this rank's state: ZeRO's inner one, or the one given."""
    local: Optimizer = optimizer.optim if is_zero_sharded(optimizer) else optimizer
    return local


def state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    """Returns the tensors in this rank's per-parameter state, such as Adam's moments."""
    slots = [s for s in local_optimizer(optimizer).state.values() if isinstance(s, dict)]
    return [value for slot in slots for value in slot.values() if isinstance(value, torch.Tensor)]


def local_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Returns `state_dict()`. Under ZeRO it has this rank's state alone, and sends nothing."""
    if not is_zero_sharded(optimizer):
        return optimizer.state_dict()
    local = local_optimizer(optimizer)
    numbers = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
    own = [numbers[parameter] for parameter in parameters_of(local)]
    slots = {own[number]: slot for number, slot in local.state_dict()["state"].items()}
    return Optimizer.state_dict(optimizer) | {"state": slots}


def load_local_state_dict(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Loads what `local_state_dict` returned, and keeps the dtype of each of its tensors."""
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    number_of = dict(zip(parameters_of(optimizer), numbers, strict=True))
    local = local_optimizer(optimizer)
    if local is not optimizer:
        Optimizer.load_state_dict(optimizer, state | {"state": {}})
        groups = [
            saved | {"params": [number_of[parameter] for parameter in live["params"]]}
            for saved, live in zip(state["param_groups"], local.param_groups, strict=True)
        ]
        own = {number for group in groups for number in group["params"]}
        slots = {number: slot for number, slot in state["state"].items() if number in own}
        state = state | {"state": slots, "param_groups": groups}
    local.load_state_dict(state)
    # torch casts state to its parameter's dtype, which would round float32 moments of bfloat16
    # weights, and it garbles strings.
    for parameter, number in number_of.items():
        saved, loaded = state["state"].get(number), local.state.get(parameter)
        if isinstance(saved, dict) and isinstance(loaded, dict):
            for key, value in saved.items():
                now = loaded.get(key)
                if isinstance(value, str):
                    loaded[key] = value
                elif isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor):
                    loaded[key] = now if now.dtype == value.dtype else value.to(now.device)


def scalar_tensors(optimizer: Optimizer) -> dict[Any, torch.Tensor]:
    """Returns the step counts and settings that are one-element tensors, each by where it lies."""
    found: dict[Any, torch.Tensor] = {}
    _replace_scalars(optimizer, found.setdefault)
    return found


@contextmanager
def keeping_scalar_tensors(optimizer: Optimizer) -> Iterator[None]:
    """Keeps the `scalar_tensors` the same objects across a load within the block.

    A load replaces them, but a CUDA graph, or a loop that fills the rate in place, would keep using
    the old ones. So those take the loaded values and are put back.
    """
    before, filled = scalar_tensors(optimizer), set[int]()

    def refilled(path: Any, loaded: torch.Tensor) -> torch.Tensor:
        live = before.get(path)
        if live is None or (live.shape, live.dtype) != (loaded.shape, loaded.dtype):
            return loaded
        if path[0] == "step" and live.device != loaded.device:  # The loaded settings decide that.
            return loaded
        loaded = loaded.to(live.device)
        if id(live) in filled:  # Groups share a tensor here, and may not have when they were saved.
            return live if torch.equal(live, loaded) else loaded
        filled.add(id(live))
        live.detach().copy_(loaded.detach())
        return live

    yield
    _replace_scalars(optimizer, refilled)


def _replace_scalars(
    optimizer: Optimizer, replace: Callable[[Any, torch.Tensor], torch.Tensor]
) -> None:
    def visit(path: tuple[Any, ...], value: Any) -> Any:
        if type(value) is tuple:  # Adam's betas are a tuple, for one.
            return tuple(visit((*path, index), item) for index, item in enumerate(value))
        is_scalar = type(value) is torch.Tensor and value.numel() == 1
        return replace(path, value) if is_scalar else value

    for number, group in enumerate(optimizer.param_groups):
        group.update({key: visit((number, key), value) for key, value in group.items()})
    for parameter, slots in local_optimizer(optimizer).state.items():
        if isinstance(slots, dict) and "step" in slots:
            slots["step"] = visit(("step", id(parameter)), slots["step"])


def blank_copy(optimizer: Optimizer) -> Optimizer:
    """Returns an optimizer of the same parameters and settings, with no state and no step hooks."""
    clone = object.__new__(type(optimizer))
    attributes = vars(clone)
    for name, value in vars(optimizer).items():
        if name == "state":
            attributes[name] = defaultdict(dict)
        elif name == "param_groups":
            attributes[name] = [_copy_of_group(group) for group in value]
        elif name.startswith("_optimizer_step_"):
            attributes[name] = type(value)()
        elif name != "step":  # A scheduler puts one there that steps the original.
            attributes[name] = _with_blank_copies(value)
    return clone


def first_state(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    """Returns a parameter's state as the optimizer creates it, found by a step on a copy of both.

    A checkpoint names no class to build, so this is where a tensor subclass has to come from.
    """
    # Accelerate keeps the real optimizer in this attribute of its wrapper.
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        optimizer = inner
    clone = blank_copy(local_optimizer(optimizer))
    stand_in = nn.Parameter(parameter.detach().clone())
    stand_in.grad = torch.zeros_like(stand_in)
    own = [group for group in clone.param_groups if any(p is parameter for p in group["params"])]
    clone.param_groups = [(own or clone.param_groups)[0] | {"params": [stand_in]}]
    with torch.random.fork_rng(devices=[]), accelerator.seeded(parameter.device):
        clone.step()
    state: dict[str, Any] = clone.state[stand_in]
    return state


def _copy_of_group(group: dict[str, Any]) -> dict[str, Any]:
    """Copies a parameter group. Tensors are cloned, since a rate may be changed in place."""
    return {
        key: value.clone() if isinstance(value, torch.Tensor) else _with_blank_copies(value)
        for key, value in group.items()
    }


def _with_blank_copies(value: Any) -> Any:
    """Copies an attribute of an optimizer, with a `blank_copy` of each optimizer that it wraps."""
    if isinstance(value, Optimizer):
        return blank_copy(value)
    if type(value) in (list, tuple):
        return type(value)(map(_with_blank_copies, value))
    if isinstance(value, dict):
        clone = copy.copy(value)
        clone.update({k: blank_copy(v) for k, v in value.items() if isinstance(v, Optimizer)})
        return clone
    return copy.copy(value) if isinstance(value, deque | set) else value
