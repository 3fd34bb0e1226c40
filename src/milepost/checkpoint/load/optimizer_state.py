"""Restores an optimizer, matching its parameters by name wherever both sides know the names.

torch pairs saved state with parameters by position alone. Here the saved state dict is renumbered
to the live order, each tensor is read with its parameter's device and sharding, and groups that
were added during the run are added again.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.load.modules import overwrite_subclass
from milepost.checkpoint.load.restoration import Restoration, describe_difference
from milepost.checkpoint.state import parts
from milepost.log import Logger
from milepost.tensors import optimizers, subclasses, wrappers
from milepost.tensors.backup import Backup

logger = Logger(__name__)

Groups = list[list[torch.Tensor]]


def restore_optimizer(
    restoration: Restoration, node: Node, optimizer: Optimizer, path: str, objects: parts.StateIndex
) -> None:
    """Adds an optimizer's misfits to the restoration, or else plans its restore from `node`.

    `path` is its place in the state, and `objects` gives the live parameters' names.
    """
    tree = restoration.tree
    content = restoration.stages.optimizer(tree.split(node)[1], optimizer, path, objects)
    if isinstance(content, str):
        return restoration.misfit(f"{path} {content}")
    with tree.checked():
        names = [name and wrappers.plain_name(name) for name in content["names"]]
        saved = list(zip(names, content["shapes"], strict=True))
        tree.required_items(content["rest"])
        state = tree.value(content["rest"])
        slots = tree.required_items(content["state"])
        groups = [list(group["params"]) for group in state["param_groups"]]
        numbers = [number for group in groups for number in group]
        if any(type(number) is not int for number in numbers) or numbers != [*range(len(saved))]:
            raise ValueError
        added = _groups_added_later([[names[n] for n in g] for g in groups], optimizer, objects)
        members = [group["params"] for group in optimizer.param_groups] + added
        parameters = [parameter for group in members for parameter in group]
        kind, order = content["class"], _saved_order(saved, parameters, objects)
        frozen = set(content.get("frozen", ()))
    own_kind = type(optimizers.local_optimizer(optimizer)).__name__
    if kind not in (own_kind, type(optimizer).__name__):
        return restoration.misfit(f"{path} is {kind} there and {own_kind} here")
    if isinstance(order, str):
        return restoration.misfit(f"{path} {order}")
    owners = dict(zip(order, parameters, strict=True))
    for number, parameter in owners.items():
        name, shape = saved[number]
        if not nn.parameter.is_lazy(parameter) and shape not in (None, list(parameter.shape)):
            where = f"{path}'s parameter {name or number}"
            restoration.misfit(f"{where} is {shape} there and {list(parameter.shape)} here")
    regrouped = _regroup(state["param_groups"], members, order)
    if regrouped is None:
        return restoration.misfit(f"{path} groups its parameters differently here")
    state["param_groups"] = regrouped
    # Which rank gets an added group's state is only known once it has been added.
    others = set(optimizers.parameters_of(optimizer))
    others -= set(optimizers.parameters_of(optimizers.local_optimizer(optimizer)))
    state["state"] = {
        key: _slots(restoration, item, optimizer, owners[key], path)
        if key in owners
        else tree.value(item)
        for key, item in slots.items()
        if owners.get(key) not in others
    }

    def load() -> None:
        for group in regrouped[len(optimizer.param_groups) :]:
            new = [owners[n].requires_grad_(n not in frozen) for n in group["params"]]
            optimizers.add_group(optimizer, new, [str(names[n]) for n in group["params"]])
        with optimizers.keeping_scalar_tensors(optimizer):
            optimizers.load_local_state_dict(optimizer, state)
        if added:
            logger.notice(
                "%s had %d more parameter groups when it was saved. They are added and trained "
                "again, starting with %s.",
                *(path, len(added), objects.name_of(added[0][0])),
            )

    if not type(optimizer).load_state_dict.__module__.startswith("torch."):
        restoration.may_be_refused(by_foreign_code=True)
    return restoration.then(path, load, lambda backup: _back_up(optimizer, added, backup))


def _groups_added_later(
    saved: list[list[str | None]], optimizer: Optimizer, objects: parts.StateIndex
) -> Groups:
    """The saved groups beyond the live ones, where the state has all of their parameters."""
    trained = set(optimizers.parameters_of(optimizer))
    later = [list(map(objects.named, names)) for names in saved[len(optimizer.param_groups) :]]
    groups = [[p for p in group if p is not None and p not in trained] for group in later]
    is_whole = all(0 < len(group) == len(named) for group, named in zip(groups, later, strict=True))
    return groups if is_whole else []


def _saved_order(
    saved: list[tuple[str | None, Any]], parameters: list[torch.Tensor], objects: parts.StateIndex
) -> list[int] | str:
    """For each live parameter, its number in the checkpoint; or what stands in the way."""
    if len(saved) != len(parameters):
        return f"has {len(saved)} parameters there and {len(parameters)} here"
    numbers = {name: number for number, (name, _) in enumerate(saved) if name is not None}
    names = [objects.name_of(parameter) for parameter in parameters]
    taken = {numbers[name] for name in names if name in numbers}
    rest = iter([number for number in range(len(saved)) if number not in taken])
    order = []
    for name in names:
        number = numbers[name] if name in numbers else next(rest)
        if name is not None and saved[number][0] not in (None, name):
            return f"trains {saved[number][0]} there and {name} here"
        order.append(number)
    return order


def _regroup(
    saved: list[dict[str, Any]], live: Groups, order: list[int]
) -> list[dict[str, Any]] | None:
    """The saved groups, in the live groups' order, each with its numbers in the live order."""
    unused = list(saved)
    groups, numbers = [], iter(order)
    for parameters in live:
        members = [next(numbers) for _ in parameters]
        matches = [i for i, group in enumerate(unused) if group["params"] == sorted(members)]
        if not matches:
            return None
        group = unused.pop(matches[0]) | {"params": members}
        # The live names are kept, since they are already in the live order.
        group.pop("param_names", None)
        groups.append(group)
    return None if unused else groups


def _slots(
    restoration: Restoration, node: Node, optimizer: Optimizer, parameter: torch.Tensor, path: str
) -> Any:
    """One parameter's state, such as Adam's moments, in the live tensors where there are any."""
    tree = restoration.tree
    live = optimizers.local_optimizer(optimizer).state.get(parameter)
    live = live if isinstance(live, dict) else {}
    if not live and any(tree.note(n, "tensor_subclass") for n in (tree.items(node) or {}).values()):
        live = optimizers.first_state(optimizer, parameter)

    def slot(child: Node, key: Any) -> Any:
        current: Any = live.get(key)
        if overwrite_subclass(restoration, child, current, f"{path}.{key}"):
            return current
        found = tree.stored(child)
        if not found or key == "step" or nn.parameter.is_lazy(parameter):
            return tree.value(child)
        is_plain = isinstance(current, torch.Tensor) and not subclasses.is_wrapper(current)
        if is_plain and not describe_difference(found[1], current):
            restoration.overwrite(current, found, f"{path}.{found[1].key}")
            return current
        if found[1].shape == parameter.shape and not subclasses.is_wrapper(parameter):
            return tree.reader.like(parameter, found[1])
        return tree.value(child)

    return tree.build(node, slot)


def _back_up(optimizer: Optimizer, added: Groups, backup: Backup) -> None:
    """Loading replaces an optimizer's containers, and not what they hold, so those are kept."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    for holder in (optimizer, *inner):
        backup.contents(vars(holder))
        backup.contents(holder.param_groups)
    for tensor in optimizers.scalar_tensors(optimizer).values():
        backup.tensor(tensor)
    for parameter in (parameter for group in added for parameter in group):
        backup.call(partial(parameter.requires_grad_, parameter.requires_grad))
