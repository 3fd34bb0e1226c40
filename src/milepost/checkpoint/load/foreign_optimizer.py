"""Works out which parameters another tool's optimizer state is for.

Such a state dict names no class, and usually only numbers its parameters. torch pairs those by
position without looking. Here the pairing must agree with all that the file does tell.
"""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.load.tree import Tree
from milepost.checkpoint.state.parts import StateIndex
from milepost.errors import MismatchError
from milepost.tensors import optimizers, wrappers

_LIKE_PARAMETER = (
    *("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev", "z"),
    "state1",
)
_LATER_SETTINGS = {
    *("maximize", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
}
"""Older versions of torch don't save these."""
_TELLING_SETTINGS = {"amsgrad", "nesterov", "centered", "momentum_decay", "ns_steps"}
"""Each is particular to one kind of optimizer."""


def as_native_node(
    tree: Tree, node: Node, optimizer: Optimizer, path: str, objects: StateIndex
) -> Node:
    """Turns another tool's optimizer state into the node that Milepost would have saved for it.

    Raises MismatchError if it may be for another kind of optimizer, or for other parameters.
    """

    def refusal(reason: str) -> MismatchError:
        return MismatchError(f"{tree.source}'s {path} {reason}.")

    items = tree.items(node) or {}
    if "param_groups" not in items:
        raise refusal("isn't the state dict of one optimizer")
    with tree.checked():
        groups = [dict(tree.required_items(g)) for g in tree.elements(items["param_groups"]) or ()]
        members = [list(tree.value(group["params"])) for group in groups]
        labels = [label for group in groups for label in tree.value(group.get("param_names", []))]
        keys = [key for group in members for key in group]
        slots = tree.required_items(items["state"]) if "state" in items else {}
        numbers = {key: number for number, key in enumerate(keys)}
        shapes = [_shape_for(tree, slots[key]) if key in slots else None for key in keys]
        if len(numbers) != len(keys):
            raise ValueError
    if strays := [key for key in slots if type(key) is int and key not in numbers]:
        raise refusal(f"has state for a parameter {strays[0]}, which is in none of its groups")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sorted(sizes) != sorted(map(len, members)):
        raise refusal(
            f"has groups of {list(map(len, members))} parameters, and this one has {sizes}. "
            "Build it with the groups that it had"
        )
    if difference := _other_kind(tree, groups, optimizer):
        raise refusal(f"is of another kind than this {type(optimizer).__name__}: {difference}")
    is_by_name = all(type(key) is str for key in keys)
    names = _live_names(keys if is_by_name else labels, optimizer, objects)
    if names is None and is_by_name:
        raise refusal(f"trains other parameters than this one, or than its model has: {keys[:3]}")
    if names is None and (doubt := _doubtful_order(tree, optimizer, objects)):
        raise refusal(
            f"doesn't name its parameters, and {doubt}, so their states could be swapped. If this "
            "optimizer lists them exactly as that one did, say so with milepost convert "
            "--same-order. Don't reorder them only to get past this check"
        )
    for group, held in zip(groups, members, strict=True):
        group["params"] = [numbers[key] for key in held]
    rest = {key: item for key, item in items.items() if key != "state"}
    rest["param_groups"] = [{"dict": group} for group in groups]
    content: dict[str, Any] = {
        "class": type(optimizers.local_optimizer(optimizer)).__name__,
        "names": names or [None for _ in keys],
        "shapes": shapes,
        "state": {"dict": [[numbers.get(key, key), slot] for key, slot in slots.items()]},
        "rest": {"dict": rest},
    }
    return {"optimizer": content}


def _shape_for(tree: Tree, slot: Node) -> list[int] | None:
    """A parameter's shape, as far as its state shows it."""
    items = tree.items(slot) or {}
    shapes = {key: [*found[1].shape] for key, item in items.items() if (found := tree.stored(item))}
    if "exp_avg_sq_row" in shapes:  # Adafactor, in Transformers and in torch.
        return shapes["exp_avg_sq_row"] + shapes["exp_avg_sq_col"][-1:]
    if "row_var" in shapes:
        return shapes["row_var"][:-1] + shapes["col_var"][-1:]
    return next((shapes[key] for key in _LIKE_PARAMETER if key in shapes), None)


def _other_kind(tree: Tree, groups: list[dict[str, Node]], optimizer: Optimizer) -> str | None:
    """A setting that shows the saved optimizer to be of another kind than the live one."""
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        if lacking := optimizer.defaults.keys() - group.keys() - _LATER_SETTINGS:
            return f"it has no setting {min(lacking)}"
        if extra := _TELLING_SETTINGS & group.keys() - live.keys():
            return f"it has the setting {min(extra)}"
        key = "decoupled_weight_decay"
        decays = key in group and key in live and tree.value(group.get("weight_decay"))
        if decays and tree.value(group[key]) != live[key]:
            return f"its {key} is {not live[key]}"
    return None


def _live_names(saved: list[Any], optimizer: Optimizer, objects: StateIndex) -> list[str] | None:
    """The live state's name for each saved one; None unless they are the same parameters."""
    live = [objects.name_of(parameter) for parameter in optimizers.parameters_of(optimizer)]
    if len(saved) != len(live) or None in live or not all(type(name) is str for name in saved):
        return None
    own = [label for group in optimizer.param_groups for label in group.get("param_names", ())]
    choices = [own] * (len(own) == len(live)) + [
        [str(name).removeprefix(f"{path}.") for name in live] for path in objects.modules
    ]
    for labels in choices:
        by_label = dict(zip(map(wrappers.plain_name, labels), map(str, live), strict=True))
        plain = wrappers.without_wrapper_prefixes(saved, by_label)
        if sorted(plain) == sorted(by_label):
            return [by_label[name] for name in plain]
    return None


def _doubtful_order(tree: Tree, optimizer: Optimizer, objects: StateIndex) -> str | None:
    """Says why pairing the parameters by position may be wrong, if it may.

    Shapes can't tell alike parameters apart, so those must come in the model's order.
    """
    if tree.origin.get("has_same_order"):
        return None
    places = _places(tree, objects)
    alike: dict[Any, list[torch.Tensor]] = defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        shapes = [None if torch.nn.parameter.is_lazy(p) else p.shape for p in group["params"]]
        for parameter, shape in zip(group["params"], shapes, strict=True):
            alike[number, shape].append(parameter)
        alike["groups", *shapes] += group["params"][:1]
    for parameters in alike.values():
        names = [objects.name_of(parameter) or "" for parameter in parameters]
        for first, second in itertools.pairwise(names):
            if first not in places or second not in places:
                return "some of one shape aren't in a model that is restored with it"
            if places[first] > places[second]:
                return f"here {first} comes before {second} of the same shape, unlike in the model"
    return None


def _places(tree: Tree, objects: StateIndex) -> dict[str, int]:
    """The parameters' order in the model that was saved, or where the file lost it, in this one."""
    order: list[str] = []
    for path, module in objects.modules.items():
        keys = list(wrappers.named_parameters(module))
        if tree.origin.get("is_ordered") and path in tree.manifest.parts:
            saved = list(map(str, tree.items(tree.manifest.parts[path][0]) or ()))
            keys = wrappers.without_wrapper_prefixes(saved, set(keys)) + keys
        order += [f"{path}.{key}" for key in keys]
    return {name: place for place, name in enumerate(dict.fromkeys(order))}
