"""Joins the pipeline stages' trees, so that a manifest describes one model and one optimizer.

Rank 0 does this while it builds the manifest, also for an optimizer whose state the ranks divide,
as under ZeRO. The checkpoint can then be restored on any number of stages, by
`load/pipeline_stages`. Throughout, `holders` has the ranks that each of the given nodes came from.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.format.notes import Note, Noted
from milepost.checkpoint.state import optimizer_form
from milepost.errors import SaveError
from milepost.runtime.distributed import Ranks

_ADVICE = "Where it is one rank's own, set its attribute per_rank = True."


class SameAs(NamedTuple):
    """Stands in a rank's report for a tree that a lower rank sends."""

    rank: int


def without_repeats(
    trees: Mapping[str, Node], digests: dict[str, str], ranks: Ranks
) -> dict[str, Node]:
    """Returns this rank's trees, with `SameAs` for each that a lower rank has too.

    So each stage's trees travel to rank 0 only once. All ranks call it together.
    """
    by_rank = ranks.exchange(digests)
    firsts = {name: [own[name] for own in by_rank].index(digests[name]) for name in trees}
    return {n: trees[n] if first == ranks.rank else SameAs(first) for n, first in firsts.items()}


def merge_trees(part: str, trees: Sequence[Node]) -> list[Node]:
    """Merges the ranks' trees of one part. Raises SaveError where they contradict each other.

    It returns a single tree, or one for each rank if some of the part is each rank's own.
    """
    senders: dict[int, list[int]] = {}
    for rank, tree in enumerate(trees):
        first = tree.rank if type(tree) is SameAs else 0 if tree is trees[0] else rank
        senders.setdefault(first, []).append(rank)
    nodes = _merge(part, [trees[first] for first in senders], list(senders.values()))
    if all(node is nodes[0] for node in nodes):
        return nodes[:1]
    by_rank = {r: node for node, ranks in zip(nodes, senders.values(), strict=True) for r in ranks}
    return [by_rank[rank] for rank in range(len(trees))]


def _merge(
    path: str, nodes: list[Node], holders: list[list[int]], is_divided: bool = False
) -> list[Node]:
    """Returns a merged node for each of `nodes`. Those that have become equal are one object."""
    first = nodes[0]
    if len(nodes) == 1 or any(type(node) is not type(first) for node in nodes):
        return nodes
    if all(type(node) is Noted and node.note["type"] == "module" for node in nodes):
        is_own = any(node.note.get("per_rank") for node in nodes)
        return nodes if is_own else _merge_modules(path, nodes, holders)
    if type(first) is Noted:
        inner = _merge(
            path, [node.node for node in nodes], holders, bool(first.note.get("divided"))
        )
        return _reattach_notes([node.note for node in nodes], inner)
    if type(first) is dict and all(_is_optimizer(node) for node in nodes):
        contents = [node["optimizer"] for node in nodes]
        if any(content.get("per_rank") for content in contents):
            return nodes
        if not is_divided:
            _check_slots(path, contents, holders)
        return _merge_optimizers(path, contents, holders)
    if type(first) in (dict, list):
        return _merge_shard_dicts(_merge_containers(path, nodes, holders), holders)
    # They are compared by `repr`, since 1 == 1.0 == True.
    return [first] * len(nodes) if len(set(map(repr, nodes))) == 1 else nodes


def _reattach_notes(notes: list[Note], inner: list[Node]) -> list[Node]:
    if type(inner[0]) is Noted:  # They have turned out to be stages, and a node has one note.
        added = {"stages": inner[0].note["stages"]}
        if notes[0]["type"] == "state_dict":
            added["metadata"] = {k: v for note in notes for k, v in note["metadata"].items()}
        notes, inner = [note | added for note in notes], [node.node for node in inner]
    noted = list(map(Noted, notes, inner))
    is_one = all(node is inner[0] for node in inner) and all(note == notes[0] for note in notes)
    return noted[:1] * len(noted) if is_one else noted


def _is_optimizer(node: dict[str, Any]) -> bool:
    """Whether it is an optimizer's node, and not a user's dict with the key "optimizer".

    That would hold a node under the key, and no node's tag is "names".
    """
    return type(node.get("optimizer")) is dict and "names" in node["optimizer"]


def _merge_containers(path: str, nodes: list[Any], holders: list[list[int]]) -> list[Node]:
    keys = [list(node) if type(node) is dict else list(range(len(node))) for node in nodes]
    outcomes = [node.copy() for node in nodes]
    common = set(keys[0]).intersection(*keys)
    is_one = all(own == keys[0] for own in keys)
    for key in (key for key in keys[0] if key in common):
        within = path if key in ("dict", "ordered_dict", "tuple") else f"{path}.{key}"
        children = _merge(within, [node[key] for node in nodes], holders)
        is_one = is_one and all(child is children[0] for child in children)
        for outcome, child in zip(outcomes, children, strict=True):
            outcome[key] = child
    return outcomes[:1] * len(nodes) if is_one else outcomes


def _merge_shard_dicts(nodes: list[Node], holders: list[list[int]]) -> list[Node]:
    """Dicts whose DTensors have other keys on other ranks are stages too. Others stay apart."""
    tag = next(iter(nodes[0]), None) if type(nodes[0]) is dict else None
    if tag not in ("dict", "ordered_dict") or not all(
        len(node) == 1 and type(node.get(tag)) is dict for node in nodes
    ):
        return nodes
    entries = [node[tag] for node in nodes]
    common = set(entries[0]).intersection(*entries)
    if not any(_is_common(own[key]) for own in entries for key in own.keys() - common):
        return nodes
    return _union({"type": "stages"}, tag, entries, holders)


def _merge_modules(path: str, nodes: list[Noted], holders: list[list[int]]) -> list[Node]:
    entries = [node.node["dict"] for node in nodes]
    note: Note = {"type": "module", "metadata": {}}
    ids: dict[str, Node] = {}
    for node, own, ranks in zip(nodes, entries, holders, strict=True):
        note["metadata"] |= node.note["metadata"]
        if "evaluating" in node.note:
            note["evaluating"] = sorted({*note.get("evaluating", ()), *node.note["evaluating"]})
        if "buffers" in node.note:
            note["buffers"] = note.get("buffers", {}) | node.note["buffers"]
        for key, item in own.items():
            if (found := _common_id(item)) and ids.setdefault(key, found) != found:
                raise SaveError(
                    f"{path}.{key} is tied to another weight on rank {ranks[0]} than on a lower "
                    f"rank. Tie it alike on all that hold it. {_ADVICE}"
                )
    return _union(note, "dict", entries, holders)


def _union(
    note: Note, tag: str, entries: list[dict[str, Node]], holders: list[list[int]]
) -> list[Node]:
    """Gives each stage's dict the keys of all. Under its own keys, it keeps its own values."""
    whole: dict[str, Node] = {}
    for own in entries:
        whole |= {key: item for key, item in own.items() if key not in whole}
    if any(own.keys() != whole.keys() for own in entries):
        note = note | {"stages": _stages(entries, holders, {k: n for n, k in enumerate(whole)})}
    common = Noted(note, {tag: whole})
    return [
        common if repr(mine := whole | own) == repr(whole) else Noted(note, {tag: mine})
        for own in entries
    ]


def _common_id(node: Node) -> str | None:
    """A tensor's id, unless it is one rank's own."""
    if type(node) is not dict or not node:
        return None
    tag, content = next(iter(node.items()))
    found = content if tag == "tensor" else content[0] if tag == "parameter" else None
    return None if found is None or names.is_ranks_own(found) else found


def _is_common(node: Node) -> bool:
    """Whether it is a tensor that isn't one rank's own, or a dict that holds such a tensor."""
    node = node.node if type(node) is Noted else node
    inner = node.get("dict", node.get("ordered_dict")) if type(node) is dict else None
    return any(map(_is_common, inner.values())) if type(inner) is dict else bool(_common_id(node))


def _check_slots(path: str, contents: list[dict[str, Any]], holders: list[list[int]]) -> None:
    """Refuses an optimizer that divides its state in its own way, which a restore can't repeat."""
    has_state: dict[str | int, bool] = {}
    for content, ranks in zip(contents, holders, strict=True):
        numbers = {key for key, _ in content["state"]["dict"] if type(key) is int}
        for number, name in enumerate(content["names"]):
            if has_state.setdefault(name or number, number in numbers) != (number in numbers):
                raise SaveError(
                    f"{path} has state for {name or number} on only some of the ranks that train "
                    f"it, as rank {ranks[0]} shows. {_ADVICE}"
                )


def _merge_optimizers(
    path: str, contents: list[dict[str, Any]], holders: list[list[int]]
) -> list[Node]:
    if any(content["names"] != contents[0]["names"] for content in contents):
        whole = _whole_optimizer(path, contents, holders)
        numbers = {name: number for number, name in enumerate(whole["names"])}
        states = _merge_slots(contents, lambda own, number: numbers[own["names"][number]])
        contents = [whole] * len(contents)
    else:  # Under ZeRO each has the slots of some parameters. A setting may differ too.
        states = _merge_slots(contents, lambda _, number: number)
    pairs = zip(contents, states, strict=True)
    nodes = [{"optimizer": content | {"state": {"dict": slots}}} for content, slots in pairs]
    return nodes[:1] * len(nodes) if all(node == nodes[0] for node in nodes) else nodes


def _whole_optimizer(
    path: str, contents: list[dict[str, Any]], holders: list[list[int]]
) -> dict[str, Any]:
    """Returns an optimizer that trains the parameters of all stages, as yet without their state."""
    groups: list[optimizer_form.Group] = []
    group_of: dict[str, optimizer_form.Group] = {}
    shapes: dict[str, Any] = {}
    frozen = set()
    for content, ranks in zip(contents, holders, strict=True):
        trained = content["names"]
        if None in trained:
            raise SaveError(
                f"{path} trains other parameters on rank {ranks[0]} than on others, and not all of "
                f"them are in a module of the state. Put that in the state too. {_ADVICE}"
            )
        if _besides_groups(content) != _besides_groups(contents[0]):
            raise SaveError(
                f"{path} is another kind of optimizer on rank {ranks[0]} than on rank 0. {_ADVICE}"
            )
        shapes |= dict(zip(trained, content["shapes"], strict=True))
        frozen |= {trained[number] for number in content.get("frozen", ())}
        free = list(groups)
        for index, own in enumerate(optimizer_form.groups_of(content)):
            # A stage's second group belongs to the model's second, if it has the same settings.
            alike = [g for g in groups[index : index + 1] + free if g.settings == own.settings]
            group = next((g for g in alike if any(g is other for other in free)), None)
            free = [other for other in free if other is not group]
            if group is None:
                groups.append(group := optimizer_form.Group(own.settings, {}))
            for name, label in own.members.items():
                if group_of.setdefault(name, group).settings != own.settings:
                    raise SaveError(
                        f"{path} has other settings for {name} on rank {ranks[0]} than on a lower "
                        f"rank. Give it the same on all that train it. {_ADVICE}"
                    )
                group_of[name].members.setdefault(name, label)
    numbers = {name: n for n, name in enumerate(name for g in groups for name in g.members)}
    whole = optimizer_form.regrouped(contents[0], groups, shapes, frozen, [])
    return whole | {"stages": _stages([c["names"] for c in contents], holders, numbers)}


def _besides_groups(content: dict[str, Any]) -> tuple[str, dict[str, Node]]:
    rest = content["rest"]["dict"]
    return content["class"], {key: item for key, item in rest.items() if key != "param_groups"}


def _merge_slots(
    contents: list[dict[str, Any]], renumber: Callable[[dict[str, Any], int], int]
) -> list[list[Node]]:
    """Returns, for each stage, every parameter's state: its own, or else the lowest rank's."""
    whole: dict[str, list[Node]] = {}
    by_stage = []
    for content in contents:
        own = {}
        for key, slot in content["state"]["dict"]:
            # A few optimizers have other keys too.
            is_parameter = type(key) is int and 0 <= key < len(content["names"])
            pair = [renumber(content, key) if is_parameter else key, slot]
            own[repr(pair[0])] = pair
            whole.setdefault(repr(pair[0]), pair)
        by_stage.append(own)
    whole = dict(sorted(whole.items(), key=lambda e: e[1][0] if type(e[1][0]) is int else -1))
    common = list(whole.values())
    return [
        common if all(whole[k] == pair for k, pair in own.items()) else [*(whole | own).values()]
        for own in by_stage
    ]


def _stages(
    keys: Sequence[Any], holders: list[list[int]], numbers: Mapping[str, int]
) -> list[list[list[int]]]:
    """Pairs of a stage's ranks and the numbers of the keys or parameters that it held."""
    stages: dict[tuple[int, ...], list[int]] = {}
    for own, ranks in zip(keys, holders, strict=True):
        stages.setdefault(tuple(numbers[name] for name in own), []).extend(ranks)
    return [[sorted(ranks), list(held)] for held, ranks in stages.items()]
