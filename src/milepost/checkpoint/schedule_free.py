"""Gives readers the weights that a schedule-free optimizer means to be used.

In training mode such an optimizer keeps the parameters at its *training point*, and its `eval()`
moves them to the *evaluation point*, which is the model that it has learnt. A checkpoint that was
saved in training mode holds the first, and the optimizer's state says how to get to the second.
A reader that takes the weights without the optimizer can't call `eval()`, so that is done here.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.checkpoint.format.manifest import Manifest, Node, StoredTensor
from milepost.checkpoint.format.names import dotted
from milepost.checkpoint.load.tree import Tree
from milepost.checkpoint.state import parts
from milepost.errors import DamagedError, MismatchError, require
from milepost.tensors import modes, optimizers, wrappers
from milepost.tensors.dtensors import local_part
from milepost.tensors.weights import tie_of

_DEEPEST = 3
"""How far inside a part optimizers and their parameters are looked for."""
_IN_ONE_WAY = (
    "A model that is restored alone gets the weights for evaluation, from which its schedule-free "
    "optimizer's loaded state can't resume. Give both to restore(), or read both with load()."
)

# A caller may restore a model and its optimizer in two calls, and must then get the training point.
_moved: weakref.WeakKeyDictionary[nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()
"""The modules that are at a checkpoint's evaluation point, with its save id and their path."""
_restored: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
"""The optimizers that have been restored in training mode, with the save id."""
_loaded: set[str] = set()
"""The save ids whose optimizer was asked for as plain data, to be loaded by the caller."""


class _Move(NamedTuple):
    """What `eval()` does to one parameter: `parameter.lerp_(towards, weight)`."""

    name: str | None
    """The parameter's path in the state. None where a state dict was saved, and not the object."""
    towards: StoredTensor | None
    """None for an optimizer whose rule isn't known."""
    weight: float = 1.0


_Pairs = list[tuple[torch.Tensor, _Move]]


class EvaluationPoint:
    """Moves a checkpoint's weights to the evaluation point of its schedule-free optimizers.

    Most checkpoints have no such optimizer in training mode, and then this changes nothing.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._tree = manifest, Tree(manifest)
        self._holders: set[str] = set()
        """The parts that hold an optimizer in training mode."""
        self._moves: list[_Move] = []
        self._groups = 0
        for part, node in self._parts():
            if any(self._in_training_mode(node)):
                self._holders.add(part)
                with self._tree.checked():
                    for optimizer in self._in_training_mode(self._tree.part(part)):
                        self._note_moves(optimizer)

    def restore(self, state: Mapping[str, Any], load: Callable[[Mapping[str, Any]], None]) -> None:
        """Restores `state` with `load`: at the evaluation point, unless the optimizer is in it."""
        if not self._moves:
            return load(state)
        parts.check_state(state)
        index, save_id = parts.StateIndex(state), self._manifest.save_id
        if self._holders & state.keys():
            _restored.update(dict.fromkeys(index.optimizers, save_id))
            return load({**self._moved_before(index.optimizers), **state})
        trained = _parameters([o for o, source in _restored.items() if source == save_id])
        modules = {k: m for k, m in index.modules.items() if trained.isdisjoint(m.parameters())}
        require(not (modules and save_id in _loaded), _IN_ONE_WAY)
        load(state)
        loose = {path: tensor for path, tensor in index.loose.items() if tensor not in trained}
        pairs = self._pair_by_name(loose)
        with ExitStack() as stack:
            for path, module in modules.items():
                if own := self._pair(path, wrappers.named_parameters(module)):
                    # An adapter may be merged into its weight while it is in evaluation mode.
                    stack.enter_context(modes.switched(module, modes.modes_for_weights(module, ())))
                    _moved[module] = save_id, path
                    pairs += own
            return self._apply(pairs)

    def note_load(self, names: Collection[str]) -> None:
        """Notes that these parts are being loaded as plain data.

        Raises UsageError if they hold the optimizer of a model that `restore` has moved.
        """
        if self._holders.intersection(names):
            save_id = self._manifest.save_id
            require(all(source != save_id for source, _ in _moved.values()), _IN_ONE_WAY)
            _loaded.add(save_id)

    def move(self, part: str, weights: Mapping[str, Any]) -> None:
        """Moves a state dict that was read from this part to the evaluation point, in place.

        Raises MismatchError, and changes nothing, if the checkpoint doesn't tell the way.
        """
        if self._moves:
            self._apply(self._pair(part, {k: v for k, v in weights.items() if torch.is_tensor(v)}))

    def _pair(self, path: str, tensors: Mapping[str, torch.Tensor]) -> _Pairs:
        if any(move.name for move in self._moves):
            return self._pair_by_name({f"{path}.{key}": value for key, value in tensors.items()})
        # Without names, only one model whose optimizer was given all its parameters can be paired.
        models = {name.partition(".")[0] for name in self._ids} - self._holders
        models = {"model"} & models or models
        if path.partition(".")[0] not in models:
            return []
        shapes = [move.towards and move.towards.shape for move in self._moves]
        for order in ([*tensors.values()], [t for t in tensors.values() if t.requires_grad]):
            if self._groups == len(models) == 1 and [tensor.shape for tensor in order] == shapes:
                return list(zip(order, self._moves, strict=True))
        raise self._refusal("it doesn't say which weights the optimizer's state belongs to")

    def _pair_by_name(self, tensors: Mapping[str, torch.Tensor]) -> _Pairs:
        """A tied parameter has one name in its optimizer, so this goes by the stored tensors."""
        moves = {self._ids.get(move.name, move.name): move for move in self._moves if move.name}
        found = [(tensor, moves.get(self._ids.get(name, name))) for name, tensor in tensors.items()]
        return [(tensor, move) for tensor, move in found if move and not tensor.is_meta]

    @torch.no_grad()
    def _apply(self, pairs: _Pairs) -> None:
        steps = {}
        for tensor, move in pairs:
            if move.towards is None:
                raise self._refusal("Milepost doesn't know what this optimizer's eval() does")
            end = self._tree.reader.like(tensor, move.towards)
            steps[tie_of(tensor)] = tensor, end, move.weight
        self._tree.reader.read()
        for tensor, end, weight in steps.values():
            local_part(tensor).lerp_(local_part(end).to(tensor.dtype), weight)

    def _refusal(self, reason: str) -> MismatchError:
        return MismatchError(
            f"{self._tree.source} was saved with a schedule-free optimizer in "
            f"training mode, so its weights aren't those to use, and {reason}. Restore the model "
            "with the optimizer and call its eval(), or save between its eval() and train()."
        )

    def _moved_before(self, restored: list[Optimizer]) -> dict[str, nn.Module]:
        """These optimizers' modules that an earlier call has moved, and that must be read again."""
        trained, again = _parameters(restored), {}
        for module, (save_id, path) in list(_moved.items()):
            if save_id == self._manifest.save_id and not trained.isdisjoint(module.parameters()):
                require(
                    path in self._manifest.parts,
                    f"Restore {path} and its schedule-free optimizer in the same call.",
                )
                again[path] = module
                del _moved[module]
        return again

    def _parts(self) -> Iterator[tuple[str, Node]]:
        for part, trees in self._manifest.parts.items():
            if not isinstance(trees[0], DamagedError):  # One of another tool's files may be.
                yield part, trees[0]

    def _children(self, node: Node) -> dict[Any, Node]:
        items = self._tree.children(node)
        return {key: item for key, item in items.items() if not isinstance(item, int | float | str)}

    @functools.cached_property
    def _ids(self) -> dict[str, str]:
        """The ids of the stored tensors outside the optimizers, by their paths in the state."""
        ids: dict[str, str] = {}
        level = [(part, node) for part, node in self._parts() if part not in self._holders]
        for _ in range(_DEEPEST + 1):
            ids |= {path: found[0] for path, node in level if (found := self._tree.stored(node))}
            level = [
                (dotted(path, key), child)
                for path, node in level
                for key, child in self._children(node).items()
            ]
        return ids

    def _in_training_mode(self, node: Node, depth: int = 0) -> Iterator[Node]:
        """The schedule-free optimizers at or inside a node, whether objects or state dicts."""
        if depth == _DEEPEST or self._tree.note(node, "module"):
            return
        children = self._children(node)
        if "state" in children and "param_groups" in children:
            groups = map(self._tree.items, self._children(children["param_groups"]).values())
            if any(group and group.get("train_mode") is True for group in groups):
                yield node
            return
        for child in children.values():
            yield from self._in_training_mode(child, depth + 1)

    def _note_moves(self, optimizer: Node) -> None:
        """Follows `eval()` in the `schedulefree` package."""
        tree, children = self._tree, self._children(optimizer)
        tag, content = tree.split(optimizer)
        slots = tree.required_items(children["state"])
        for group in tree.value_now(children["param_groups"]):
            self._groups += 1
            momentum = group["betas"][0] if "betas" in group else group.get("momentum")
            for number in group["params"] if group.get("train_mode") else ():
                if not (slot := tree.items(slots.get(number))):
                    continue  # This parameter has had no gradient yet.
                saved_name = content["names"][number] if tag == "optimizer" else None
                name = saved_name and wrappers.plain_name(saved_name)
                if found := tree.stored(slot.get("x")):  # The reference optimizers keep the point.
                    self._moves.append(_Move(name, found[1]))
                elif (found := tree.stored(slot.get("z"))) and momentum:
                    self._moves.append(_Move(name, found[1], 1 - 1 / float(momentum)))
                else:
                    self._moves.append(_Move(name, None))


def _parameters(holders: list[Optimizer]) -> set[torch.Tensor]:
    return {parameter for holder in holders for parameter in optimizers.parameters_of(holder)}
