"""Puts a checkpoint's parts into live objects, or makes new values of them.

`restore`, `load` and `load_weights` are behind the `Checkpoint` methods of the same names. For a
restore, `Matcher` walks the saved trees and the live state side by side, and plans the work in a
`Restoration`.
"""

from __future__ import annotations

import copy
import operator
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from milepost.checkpoint.format import notes
from milepost.checkpoint.format.manifest import Manifest, Node
from milepost.checkpoint.format.names import dotted
from milepost.checkpoint.format.notes import Noted
from milepost.checkpoint.load import foreign_optimizer, translation
from milepost.checkpoint.load.deserialize import Deserializer, is_of
from milepost.checkpoint.load.modules import ModuleRestore, metadata_and_mode, overwrite_subclass
from milepost.checkpoint.load.optimizer_state import restore_optimizer
from milepost.checkpoint.load.read_cache import ReadHistory
from milepost.checkpoint.load.restoration import (
    Restoration,
    can_be_overwritten,
    describe_difference,
)
from milepost.checkpoint.load.tensor_reader import META, empty_for
from milepost.checkpoint.load.tree import Tree
from milepost.checkpoint.state import objects, parts, values
from milepost.data.adoption import adopted
from milepost.device import accelerator
from milepost.device.accelerator import CPU
from milepost.errors import MismatchError
from milepost.runtime import distributed, memory
from milepost.tensors import private, subclasses
from milepost.tensors.backup import Backup
from milepost.tensors.dtensors import can_be_sharded, is_dtensor
from milepost.tensors.weights import UNKNOWN, WeightReceiver, Weights

_IS_SET_UP = re.compile("init|load|open|ready|set_?up|built|connected")

Targets = Callable[[list[str]], Mapping[str, Any]]
"""Says, for the saved keys, which live tensor each is meant for."""


def load(manifest: Manifest, names: Iterable[str]) -> dict[str, Any]:
    """Reads the named parts as new values on the CPU."""
    tree = _for_this_rank(manifest)
    loaded = tree.part_values(names)
    tree.reader.read()
    return loaded


def load_weights(
    manifest: Manifest, name: str, model: nn.Module | None = None, targets: Targets | None = None
) -> Weights:
    """Reads a part that is a module or a state dict. Raises MismatchError for any other part.

    With a `model`, the keys that another tool has saved become those that the model has. With
    `targets`, a tensor comes sharded as its target is. One with no target, or with a sharded one of
    another shape, isn't read, and comes on the meta device.
    """
    tree = _for_this_rank(manifest)
    node = tree.part(name)
    metadata, mode = metadata_and_mode(tree, node)
    if (items := tree.items(node)) is None:
        raise MismatchError(f"Nothing to load: {tree.source}'s {name} isn't weights.")
    entries = {str(key): item for key, item in items.items()}
    if model is not None and tree.origin.get("names"):
        entries = translation.translate(tree, entries, WeightReceiver(model)).entries
    live = targets(list(entries)) if targets else {}

    def value(key: str, item: Node) -> Any:
        if targets and (found := tree.stored(item)):
            stored, target = found[1], live.get(key)
            if is_dtensor(target) and live[key].shape == stored.shape:
                return tree.reader.like(live[key], stored)
            if target is None or is_dtensor(target):
                return empty_for(stored, META)
        return tree.value(item)

    with memory.gc_paused():
        state = {key: value(key, item) for key, item in entries.items()}
    tree.reader.read()
    return Weights(state, metadata, mode or ())


def restore(
    manifest: Manifest,
    state: Mapping[str, Any],
    history: ReadHistory | None = None,
    held: set[str] | None = None,
) -> None:
    """Restores the parts in `state`, in place. Raises MismatchError if they don't fit.

    `history` is a follower's (`read_cache`). `held` is from `pipeline_stages.held_by_all`, where
    the ranks restore together.
    """
    parts.check_state(state)
    tree = _for_this_rank(manifest)
    try:
        Matcher(tree, state, history, held).restore()
    except MismatchError as error:
        if held is None and distributed.world_size() > 1 and UNKNOWN in str(error):
            error.add_note("If other ranks hold those keys, have all pass collective=True.")
        raise


def _for_this_rank(manifest: Manifest) -> Tree:
    is_same_world = manifest.world_size == distributed.world_size() > 1
    return Tree(manifest, distributed.rank() if is_same_world else None)


class Matcher:
    """Pairs each node of the saved trees with the live value that it is to restore."""

    def __init__(
        self,
        tree: Tree,
        state: Mapping[str, Any],
        history: ReadHistory | None = None,
        held: set[str] | None = None,
    ) -> None:
        self._tree, self._state = tree, state
        self._part = ""
        """The one that is being matched."""
        self._filled: dict[int, Any] = {}
        """The live values that this part is restoring in place, by their ids."""
        self._is_in_object = False
        self._restoration = Restoration(tree, history, held)
        self._objects = parts.StateIndex(state)
        tree.deserialize = self._deserialize = Deserializer(self._restoration, state)
        tree.place = self._place

    def restore(self) -> None:
        """Matches every part of the state, and then runs the restore that this has planned."""
        with torch.inference_mode(False), torch.no_grad():
            with memory.gc_paused():
                for name, part in self._state.items():
                    self._part = name
                    self._deserialize.shared.clear()
                    self._filled.clear()
                    if self._match(self._tree.part(name), part, name) is not part:
                        kind = type(part).__name__
                        self._restoration.misfit(f"{name} can't be restored into this {kind}")
            self._restoration.run()

    def _match(self, node: Node, live: Any, path: str) -> Any:
        """The value that will stand for `node`: `live` itself wherever it can be kept."""
        if self._tree.note(node, "left_out") and live is not None:
            return live
        if self._tree.note(node, "reference") or not self._can_take(node, live):
            return self._tree.value(node)
        if self._tree.origin and parts.is_stateful(live):
            node = self._from_another_tool(node, live, path)
        if isinstance(live, nn.Module):
            self._module(ModuleRestore(self._restoration, node, live, path))
        elif isinstance(live, torch.optim.Optimizer) and self._tree.split(node)[0] == "optimizer":
            restore_optimizer(self._restoration, node, live, path, self._objects)
        elif parts.is_stateful(live):
            self._stateful(node, adopted(live), path)
        elif isinstance(live, torch.Tensor):
            return self._tensor(node, live, path)
        elif isinstance(live, np.ndarray):
            return self._array(node, live, path)
        elif kind := objects.kind_of(live):
            return self._everyday(node, live, kind, path)
        elif isinstance(live, (*parts.CONTAINERS, tuple)):
            return self._container(node, live, path)
        else:
            return self._tree.value(node)
        return live

    def _can_take(self, node: Node, live: Any) -> bool:
        """Whether a value within a plain object can be filled in place, and needn't be replaced.

        Training may have bound the attribute to something new. Filling what it was built with would
        then also change whatever shares that, such as the table that it was a row of.
        """
        if not self._is_in_object or parts.is_stateful(live) or isinstance(live, nn.Parameter):
            return True
        if isinstance(live, torch.Tensor):
            found = self._tree.stored(node)
            is_apart = found and describe_difference(found[1], live)
            if not live.requires_grad and (is_apart or private.is_view(live)):
                return False
            if not live.is_leaf:
                return False
        elif isinstance(live, np.ndarray) and live.base is not None:
            return False
        elif not (isinstance(live, parts.CONTAINERS) or parts.is_restored_in_place(live)):
            return True
        return bool(self._filled.setdefault(id(live), node) == node)

    def _from_another_tool(self, node: Node, live: Any, path: str) -> Node:
        """Refuses an object whose state lost something on reading, and converts an optimizer's."""
        if isinstance(live, nn.Module):
            return node
        origin = self._tree.origin
        for where, name in (origin["left_out"] | origin["made_plain"]).items():
            if where.startswith(f"{path}."):
                self._restoration.misfit(f"{where} was a {name}, which can't be rebuilt")
        if not isinstance(live, torch.optim.Optimizer):
            return node
        return foreign_optimizer.as_native_node(self._tree, node, live, path, self._objects)

    def _module(self, module: ModuleRestore) -> None:
        """A dry restore overrides this, since it must leave the live modules as they are."""
        module.plan()

    def _stateful(self, node: Node, live: Any, path: str) -> None:
        """Plans a call of `live.load_state_dict`, with tensors placed like those that it has."""
        has_subclass = any(n.note["type"] == "tensor_subclass" for n in notes.within(node))
        home = getattr(live.load_state_dict, "__module__", None) or ""
        example = None
        if has_subclass or can_be_sharded():
            example = live.state_dict()
        elif accelerator.built_for() and not home.startswith("milepost."):
            example = _state_if_any(live)
        state = self._like(node, example, path)
        if isinstance(live, LRScheduler):
            fit = partial(self._restoration.stages.check_scheduler, live, state, path)
            self._restoration.check_later(path, fit)
        # Milepost's own objects can check a state before anything is loaded.
        if home.startswith("milepost."):
            if check := getattr(live, "check_state_dict", None):
                self._restoration.check_later(path, lambda: check(state))
            if fit_to_ranks := getattr(live, "fit_to_ranks", None):
                state = fit_to_ranks(state, partial(self._as_saved_by, self._part, node))
        else:
            self._restoration.may_be_refused(by_foreign_code=not home.startswith("torch."))
        self._restoration.then(path, lambda: live.load_state_dict(state), partial(_back_up, live))

    def _as_saved_by(self, part: str, node: Node, share: int, shares: int) -> Any:
        """What the ranks with another share of each batch saved in this node's place."""
        trees = self._tree.manifest.parts[part]
        with self._tree.checked():
            route = notes.route_to(node, trees[distributed.rank() % len(trees)])
            theirs = reduce(operator.getitem, route, trees[share * len(trees) // shares])
        return self._tree.value_now(theirs)

    def _like(self, node: Node, example: Any, path: str) -> Any:
        """A new value whose tensors have the devices, sharding and subclasses of `example`'s."""
        found = self._tree.stored(node)
        if found and is_dtensor(example) and example.shape == found[1].shape:
            return self._tree.reader.like(example, found[1])
        if found and _shows_the_device(example):
            return self._tree.tensor_on(node, example.device)
        if overwrite_subclass(self._restoration, node, example, type(example).__name__):
            return example
        return self._tree.build(
            self._restoration.stages.own_items(node, example, path),
            lambda child, key: self._like(child, _child(example, key), dotted(path, key)),
        )

    def _place(self, saved: str) -> torch.device:
        """The device for a new tensor that was saved from an accelerator.

        `saved` names that device. It has an index unless the model was there.
        """
        if accelerator.job_device.get() != CPU and (same := accelerator.if_present(saved)):
            return same
        if usual := self._objects.device:
            return usual
        return accelerator.current(kind) if (kind := accelerator.available()) else CPU

    def _tensor(self, node: Node, live: torch.Tensor, path: str) -> Any:
        if overwrite_subclass(self._restoration, node, live, path):
            return live
        if live.is_sparse and self._tree.note(node, "sparse"):
            value = self._tree.value(node)
            if value.shape != live.shape:
                return value
            self._restoration.then(path, lambda: live.copy_(value), lambda b: b.tensor(live))
            return live
        found = self._tree.stored(node)
        if not found or nn.parameter.is_lazy(live) or not can_be_overwritten(live):
            return self._tree.value(node)
        if subclasses.is_wrapper(live):
            self._restoration.misfit(f"{path} is a Tensor there and a {type(live).__name__} here")
        elif not live.numel() and live.shape != found[1].shape:  # A placeholder for what has grown.
            return self._tree.value(node)
        else:
            self._restoration.overwrite(live, found, path)
        return live

    def _array(self, node: Node, live: np.ndarray[Any, Any], path: str) -> Any:
        value = self._tree.value(node)
        alike = isinstance(value, np.ndarray) and value.shape == live.shape
        if not alike or value.dtype != live.dtype or not live.flags.writeable:
            return value
        self._restoration.then(
            path,
            lambda: np.copyto(live, value),
            lambda backup: backup.call(partial(np.copyto, live, live.copy())),
        )
        return live

    def _everyday(self, node: Node, live: Any, kind: str, path: str) -> Any:
        """Restores one of `state.objects`' kinds: in place if it is mutable, or as a new object."""
        if type(node) is not Noted or node.note["type"] != kind:
            return self._tree.value(node)
        if kind == "object" and not is_of(node.note, live) and path not in self._state:
            return self._tree.value(node)
        self._deserialize.share(node.note, live)
        before = objects.plain_data(live, kind)
        if kind in objects.GENERATORS:
            data = self._tree.value_now(node.node)
            self._restoration.check_later(
                path, lambda: objects.fill(copy.deepcopy(live), kind, data)
            )
        elif kind == "omegaconf":
            data = self._tree.value(node.node)
        else:
            outer, self._is_in_object = self._is_in_object, self._is_in_object or kind == "object"
            data = self._children(self._restorable(node.node, before), before, path)
            self._is_in_object = outer
        # A frozen dataclass may be shared, so it is replaced wherever its holder allows that.
        is_frozen = kind == "dataclass" and live.__dataclass_params__.frozen
        if kind not in objects.MUTABLE or (is_frozen and path not in self._state):
            return self._deserialize(node, lambda: before | data if is_frozen else data, live)
        self._restoration.then(
            path,
            lambda: objects.fill(live, kind, data),
            lambda backup: backup.call(partial(objects.fill, live, kind, before)),
        )
        return live

    def _restorable(self, node: Node, attributes: Any) -> Node:
        """Drops each attribute that the object makes on first use, if that holds a handle.

        A flag that says that it has been made goes too.
        """
        if not isinstance(attributes, dict) or (items := self._tree.items(node)) is None:
            return node
        kept = {
            name: item
            for name, item in items.items()
            if attributes.get(name) is not None
            or all(noted.note["type"] != "left_out" for noted in notes.within(item))
        }
        if len(kept) < len(items):
            kept = {k: v for k, v in kept.items() if not (v is True and _IS_SET_UP.search(str(k)))}
        return {"dict": kept}

    def _container(self, node: Node, live: Any, path: str) -> Any:
        value = self._children(node, live, path)
        if isinstance(live, dict) and isinstance(value, dict):
            refill = partial(_refill, live, value)
        elif isinstance(live, list) and isinstance(value, list):
            refill = partial(live.__setitem__, slice(None), value)
        elif type(live) is type(value) and isinstance(live, deque | set):
            if isinstance(live, deque) and len(value) > (live.maxlen or len(value)):
                self._restoration.misfit(f"{path} has {len(value)} items, and room for fewer here")
            refill = partial(_replace_items, live, value)
        else:
            return value
        self._restoration.then(path, refill, lambda backup: backup.contents(live))
        return live

    def _children(self, node: Node, live: Any, path: str) -> Any:
        """A new value, which holds the live one's items wherever they are restored in place."""
        matched = set()

        def match_child(child: Node, key: Any) -> Any:
            matched.add(key)
            return self._match(child, _child(live, key), dotted(path, key))

        value = self._tree.build(self._restoration.stages.own_items(node, live, path), match_child)
        items = enumerate(live) if isinstance(live, values.SEQUENCES) else ()
        for key, child in live.items() if isinstance(live, dict) else items:
            if key not in matched and _holds_object(child):
                self._restoration.misfit(f"{path}.{key} is here but not there")
        return value


def _back_up(live: Any, backup: Backup) -> None:
    """Backs up its state and its attributes.

    An object that has failed halfway through a load may refuse its old state too.
    """
    if hasattr(live, "__dict__"):
        backup.contents(vars(live))
    if (state := _state_if_any(live)) is not None:
        with suppress(Exception):  # It may hold a file or a lock.
            backup.call(partial(live.load_state_dict, copy.deepcopy(state)))


def _state_if_any(live: Any) -> Any:
    # Asking a DataLoader for its state would start its workers.
    if not isinstance(live, DataLoader):
        with suppress(Exception):  # Some have no state to give before their first use.
            return live.state_dict()
    return None


def _shows_the_device(example: Any) -> bool:
    """A tensor on the CPU may be a placeholder, unless this process uses no accelerator."""
    if type(example) not in (torch.Tensor, nn.Parameter) or example.is_meta:
        return False
    return not (example.is_cpu and accelerator.in_use())


def _child(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    if isinstance(container, values.SEQUENCES) and type(key) is int and 0 <= key < len(container):
        return container[key]
    return None


def _holds_object(value: Any) -> bool:
    """Whether a live value that the checkpoint lacks is a misfit.

    A plain value is simply dropped, but dropping a model would hide the mistake.
    """
    held = (x for _, x in parts.walk(value))
    return any(parts.is_stateful(x) or isinstance(x, nn.Parameter) or is_dtensor(x) for x in held)


def _replace_items(live: deque[Any] | set[Any], items: Iterable[Any]) -> None:
    live.clear()
    live.extend(items) if isinstance(live, deque) else live.update(items)


def _refill(live: dict[Any, Any], value: dict[Any, Any]) -> None:
    live.clear()
    for key, item in value.items():
        live[key] = item
    if (metadata := private.metadata_in(value)) is not None and hasattr(live, "__dict__"):
        private.set_metadata(live, metadata)
