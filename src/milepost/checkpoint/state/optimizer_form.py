"""How an optimizer is stored: with its parameters' names and shapes, for a restore to match.

torch's state dict only numbers the parameters. With their names, the state still finds them when
their order or their pipeline stage has changed. `content` is what lies under the tag "optimizer".
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.format.notes import Noted
from milepost.tensors import optimizers


def is_usual(state: Mapping[str, Any], parameters: list[torch.Tensor]) -> bool:
    """Whether a state dict numbers the parameters as torch does. Any other is stored as it is."""
    numbers = [n for group in state.get("param_groups", ()) for n in group["params"]]
    return "state" in state and numbers == list(range(len(parameters)))


def node_of(
    optimizer: torch.optim.Optimizer,
    parameters: list[torch.Tensor],
    labels: list[str | None],
    slots: Node,
    rest: Node,
) -> Node:
    """Returns an optimizer's node in the tree.

    `labels` has each parameter's name in the state, `slots` the encoded state of each, and `rest`
    all else in the state dict, encoded too.
    """
    shapes = [
        [*p.shape] if type(p) is nn.Parameter or not nn.parameter.is_lazy(p) else None
        for p in parameters
    ]
    content = {
        "class": type(optimizers.local_optimizer(optimizer)).__name__,
        "names": labels,
        "shapes": shapes,
        "state": {"dict": slots},
        "rest": rest,
    }
    if frozen := [number for number, p in enumerate(parameters) if not p.requires_grad]:
        content["frozen"] = frozen
    if getattr(optimizer, "per_rank", False):
        content["per_rank"] = True
    is_divided = optimizers.is_zero_sharded(optimizer)
    is_training = any(group.get("train_mode") for group in optimizer.param_groups)
    note = {"type": "optimizer", "divided": is_divided, "training": is_training}
    node = {"optimizer": content}
    return Noted(note, node) if is_divided or is_training else node


class Group(NamedTuple):
    """A stored parameter group, whose `settings`, such as the learning rate, are still encoded."""

    settings: dict[str, Node]
    members: dict[str, str | None]
    """By each parameter's name in the state, its entry in the group's own `param_names`."""


def groups_of(content: Mapping[str, Any]) -> list[Group]:
    """Returns the parameter groups of a stored optimizer."""
    groups = []
    for node in content["rest"]["dict"]["param_groups"]:
        settings = dict(node["dict"])
        names = [content["names"][number] for number in settings.pop("params")]
        labels = settings.pop("param_names", None) or [None] * len(names)
        groups.append(Group(settings, dict(zip(names, labels, strict=True))))
    return groups


def regrouped(
    content: Mapping[str, Any],
    groups: list[Group],
    shapes: Mapping[str, Any],
    frozen: Collection[str],
    slots: list[Node],
) -> dict[str, Any]:
    """Returns an optimizer like `content`, whose parameters are numbered through these groups.

    `shapes` and `frozen` go by the parameters' names, while `slots` has their new numbers already.
    """
    names: list[str] = []
    nodes = []
    has_labels = any(label for group in groups for label in group.members.values())
    for settings, members in groups:
        labels = {"param_names": list(members.values())} if has_labels else {}
        numbers = list(range(len(names), len(names) + len(members)))
        nodes.append({"dict": settings | labels | {"params": numbers}})
        names += members
    still = [number for number, name in enumerate(names) if name in frozen]
    return {
        "class": content["class"],
        "names": names,
        "shapes": [shapes[name] for name in names],
        "state": {"dict": slots},
        "rest": {"dict": content["rest"]["dict"] | {"param_groups": nodes}},
    } | ({"frozen": still} if still else {})
