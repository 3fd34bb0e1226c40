"""Restores a model of which each rank holds only a part, as pipeline stages do.

A rank may leave a saved key only where it is known that another rank takes it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from milepost.checkpoint.format.manifest import MAX_NESTING, Node, checksum
from milepost.checkpoint.format.names import dotted, is_ranks_own
from milepost.checkpoint.format.notes import Noted
from milepost.checkpoint.load.tree import Tree
from milepost.checkpoint.state import optimizer_form, parts, tags
from milepost.checkpoint.state.optimizer_form import Group
from milepost.runtime import distributed
from milepost.tensors import optimizers, wrappers
from milepost.tensors.dtensors import can_be_sharded, is_dtensor
from milepost.tensors.weights import ModelVariant, WeightReceiver

State = Mapping[str, Any]


def held_by_all(
    get_state: Callable[[], State], ranks: distributed.Ranks
) -> tuple[State, set[str] | None]:
    """Gets this rank's state, and the names of all that any rank holds. Every rank must call it.

    The names are those of `_names_in`. The set is empty if all ranks hold the same, and None if
    there is only one rank.
    """
    if ranks.size == 1:
        return get_state(), None

    def look() -> tuple[State, list[str], str]:
        parts.check_state(state := get_state())
        own = sorted(_names_in(state))
        return state, own, checksum(repr(own).encode())

    (state, own, digest), agree = ranks.comparing(look, lambda seen: seen[2])
    digests = [] if agree else ranks.exchange(digest)
    sources = map(digests.index, dict.fromkeys(digests))
    return state, {name for source in sources for name in ranks.broadcast(own, source)}


def _names_in(state: State) -> Iterator[str]:
    """`path.key` for a key of a module or a dict of shards, and `path:name` for what is trained."""
    index = parts.StateIndex(state)
    for path, value in parts.walk(state):
        if isinstance(value, Optimizer):
            yield from (f"{path}:{index.name_of(p)}" for p in optimizers.parameters_of(value))
        elif isinstance(value, nn.Module) and not isinstance(value, ModelVariant):
            receiver = WeightReceiver(value)
            yield from (f"{path}.{key}" for key in (*receiver.live, *receiver.wrapped))
    if can_be_sharded():
        for name, part in state.items():
            yield from _keys_beside_shards(part, name, 0) or ()


def _keys_beside_shards(value: Any, path: str, depth: int) -> list[str] | None:
    """The paths of all the items of dicts that hold a DTensor. None where there is no DTensor."""
    if depth > MAX_NESTING or isinstance(value, nn.Module | Optimizer | DataLoader):
        return None
    if parts.is_stateful(value):
        return _keys_beside_shards(value.state_dict(), path, depth + 1)
    if not isinstance(value, Mapping):
        return [] if is_dtensor(value) else None
    items = {dotted(path, key): item for key, item in value.items()}
    inner = [_keys_beside_shards(item, within, depth + 1) for within, item in items.items()]
    if all(keys is None for keys in inner):
        return None
    return [*items, *(key for keys in inner for key in keys or ())]


class PipelineStages:
    """Decides which of the saved keys and parameters this rank leaves to other ranks.

    `held` is from `held_by_all`. Without it, the ranks are taken to hold what they saved.
    """

    def __init__(self, tree: Tree, held: set[str] | None = None) -> None:
        self._tree, self._held = tree, held
        self._regrouped: dict[Optimizer | None, list[Group]] = {}

    def keys_elsewhere(self, node: Node, saved: Mapping[str, Node], path: str) -> set[str]:
        """Of a module's or a dict's saved keys, those that this rank needn't take."""
        is_staged = type(node) is Noted and "stages" in node.note
        if self._held is None:
            keys = list(self._tree.required_items(node)) if is_staged else []
            own = self._own_stage(node.note, keys) if is_staged else None
            return set() if own is None else set(keys) - own
        held = {key for key in saved if f"{path}.{key}" in self._held} if self._held else set()
        return held if is_staged else {key for key in held if not self._is_ranks_own(saved[key])}

    def own_items(self, node: Node, live: Any, path: str) -> Node:
        """A dict's node without the keys that `live` leaves to other ranks."""
        tag, saved = self._tree.split(node)
        if not isinstance(live, Mapping) or tag not in tags.MAPPINGS or type(saved) is not dict:
            return node
        if not (left := self.keys_elsewhere(node, saved, path) - live.keys()):
            return node
        # It is a stage of what was saved whole, so the buffers of other stages' layers go too.
        left |= {key for key in saved if f"{path}.{key}" in (self._held or ())} - live.keys()
        own = {tag: {key: item for key, item in saved.items() if key not in left}}
        return Noted(node.note, own) if type(node) is Noted else own

    def optimizer(
        self, content: dict[str, Any], live: Optimizer, path: str, objects: parts.StateIndex
    ) -> dict[str, Any] | str:
        """Cuts a saved optimizer's node content down to the parameters that `live` trains.

        If that can't be done, the result is the misfit's description.
        """
        with self._tree.checked():
            if content.get("per_rank") or not (self._held or "stages" in content):
                return content
            names = [name and wrappers.plain_name(name) for name in content["names"]]
            members = [list(map(objects.name_of, g["params"])) for g in live.param_groups]
            trained = {name for group in members for name in group}
            own = self._own_stage(content, names)
            left = self._parameters_elsewhere(set(names) - trained, own, path, objects)
            if None in names or not (left or "stages" in content):
                return content
            saved = optimizer_form.groups_of(content | {"names": names})
            groups = _as_grouped_here(saved, members, left)
            if isinstance(groups, str):
                return groups
            if own != trained:
                self._regrouped[live] = groups
            numbers = {name: n for n, name in enumerate(m for g in groups for m in g.members)}
            slots = [
                [numbers[names[key]] if type(key) is int else key, slot]
                for key, slot in content["state"]["dict"]
                if type(key) is not int or names[key] in numbers
            ]
            shapes = dict(zip(names, content["shapes"], strict=True))
            frozen = {names[number] for number in content.get("frozen", ())}
            return optimizer_form.regrouped(content, groups, shapes, frozen, slots)

    def check_scheduler(self, scheduler: Any, state: Any, path: str) -> None:
        """Raises MismatchError if a scheduler's state is for other groups than this rank has.

        A scheduler goes by the positions of the groups, which another split into stages may change.
        """
        groups = self._regrouped.get(vars(scheduler).get("optimizer"))
        if groups is not None and not _fits(state, groups):
            raise self._tree.manifest.mismatch(
                f"{path} was saved for other parameter groups than this rank's optimizer has. Give "
                "the optimizers of all stages the same groups, empty where need be"
            )

    def _is_ranks_own(self, node: Node) -> bool:
        found = self._tree.stored(node)
        return found is not None and is_ranks_own(str(found[0]))

    def _own_stage(self, record: Mapping[str, Any], names: Sequence[str]) -> set[str] | None:
        """What this rank held when it saved, if there were stages on as many ranks."""
        if self._tree.rank is not None:
            with self._tree.checked():
                for ranks, numbers in record.get("stages", ()):
                    if self._tree.rank in ranks:
                        return {names[number] for number in numbers}
        return None

    def _parameters_elsewhere(
        self, untrained: set[str], own: set[str] | None, path: str, objects: parts.StateIndex
    ) -> set[str]:
        if (held := self._held) is None:
            return set() if own is None else untrained - own
        # The rank that has a parameter decides whether its group was added later.
        lacking = {name for name in untrained if objects.named(name) is None}
        return {name for name in untrained if f"{path}:{name}" in held} | (lacking & held)


def _as_grouped_here(
    saved: list[Group], members: list[list[Any]], left: Collection[str]
) -> list[Group] | str:
    """Stages may group their parameters in any way that leaves each one its settings."""
    place_of = {name: place for place, group in enumerate(saved) for name in group.members}
    groups = []
    for place, names in enumerate(members):
        if lacking := [name for name in names if name not in place_of]:
            return f"trains {lacking[0] or 'a parameter that no module has'} here but not there"
        # An empty group has only its position to go by, and its settings train nothing.
        settings = saved[place_of[names[0]] if names else min(place, len(saved) - 1)].settings
        if others := [name for name in names if saved[place_of[name]].settings != settings]:
            return f"has other settings for {others[0]} than for {names[0]} there, and not here"
        groups.append(Group(settings, dict.fromkeys(names)))
    trained = {name for names in members for name in names}
    for group in saved:
        rest = [name for name in group.members if name not in trained and name not in left]
        if rest and not trained.isdisjoint(group.members):
            return f"trains {rest[0]} there but not here"
        if rest:  # It may have been added during the run.
            groups.append(Group(group.settings, dict.fromkeys(rest)))
    return groups


def _fits(state: Any, groups: list[Group]) -> bool:
    if not isinstance(state, dict):
        return True
    if any(len(state.get(key, groups)) != len(groups) for key in ("base_lrs", "_last_lr")):
        return False
    for group, rate in zip(groups, state.get("base_lrs", ()), strict=False):
        first = group.settings.get("initial_lr")
        if group.members and type(first) is type(rate) is float and first != rate:
            return False
    return all(_fits(inner, groups) for inner in state.get("_schedulers", ()))
