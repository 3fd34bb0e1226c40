"""Gives another tool's weights the keys that the live model has for them.

Transformers splits fused experts and keeps old prefixes, and peft leaves out an adapter's name
and the whole base. Only the library knows how to undo that, so it is asked.
"""

import copy
import sys
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.load import peft_adapters
from milepost.checkpoint.load.tensor_reader import InMemoryTensor
from milepost.checkpoint.load.tree import Tree
from milepost.tensors import wrappers
from milepost.tensors.dtensors import local_part
from milepost.tensors.weights import WeightReceiver, shape_of, tie_of

Entries = dict[str, Node]


class Translation(NamedTuple):
    """A module's saved nodes, under the live model's keys."""

    entries: Entries
    base: frozenset[str] = frozenset()
    """The model's keys that an adapter isn't meant to have."""


def with_live_prefixes(entries: Entries, receiver: WeightReceiver) -> Entries:
    """The entries without the prefixes that wrappers such as DDP and `torch.compile` add."""
    keys = wrappers.without_wrapper_prefixes(entries, receiver.live)
    return dict(zip(keys, entries.values(), strict=True))


def translate(tree: Tree, entries: Entries, receiver: WeightReceiver) -> Translation:
    """Renames the saved weights for the model in `receiver`, as the library that saved them would.

    Raises MismatchError for an adapter whose settings differ from the model's.
    """
    model: Any = receiver.module
    names = tree.origin.get("names")
    entries = with_live_prefixes(entries, receiver)
    if names == "peft" and hasattr(model, "peft_config"):
        return _adapter(tree, entries, receiver)
    is_transformer = names == "transformers" and hasattr(type(model), "base_model_prefix")
    if is_transformer and not entries.keys() <= receiver.live.keys() | receiver.wrapped.keys():
        return Translation(_transformer(tree, entries, model))
    return Translation(entries)


def as_native_entries(tree: Tree, entries: Entries, receiver: WeightReceiver) -> Entries:
    """Gives translated entries the form that Milepost would have saved.

    A subclass's inner tensors get keys of their own. Equal copies of a weight that is tied in the
    live model become one.
    """
    flat: Entries = {}
    first: dict[Any, Node] = {}
    for key, node in entries.items():
        flat |= _inner(tree, key, node) if key in receiver.wrapped else {key: node}
    for key, node in flat.items():
        if shape_of(receiver.live.get(key)) and tree.stored(node):
            other = first.setdefault(tie_of(receiver.live[key]), node)
            if other != node and _is_same(*tree.value_now([node, other])):
                flat[key] = other
    return flat


def _inner(tree: Tree, key: str, node: Node) -> Entries:
    if (items := tree.items(node)) is None:
        return {key: node}
    return {k: n for name in items for k, n in _inner(tree, f"{key}.{name}", items[name]).items()}


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _adapter(tree: Tree, entries: Entries, receiver: WeightReceiver) -> Translation:
    model: Any = receiver.module
    name = peft_adapters.receiving_adapter(model, tree.origin, tree.source)
    # Only the keys are wanted, and peft would gather a DTensor into a new tensor.
    state = {key: local_part(value) for key, value in model.state_dict().items()}
    stored = sys.modules["peft"].get_peft_model_state_dict(
        model, state, name, save_embedding_layers=False
    )
    keys = reversed(list(zip(wrappers.plain_keys(model, state), state.values(), strict=True)))
    key_of = {tie_of(value): key for key, value in keys}
    renamed = {key: key_of.get(tie_of(value), key) for key, value in stored.items()}
    if "prompt_embeddings" in renamed:  # peft computes these, and loads them into this table.
        renamed["prompt_embeddings"] = f"prompt_encoder.{name}.embedding.weight"
    if not hasattr(type(model), "get_base_model"):  # Transformers' own `add_adapter`.
        renamed |= {f"base_model.model.{key}": live for key, live in renamed.items()}
    base = receiver.live.keys() - renamed.values()
    return Translation(
        {renamed.get(key, key): node for key, node in entries.items()},
        frozenset(key for key in base if not key.startswith("prompt_encoder.")),
    )


def _transformer(tree: Tree, entries: Entries, model: Any) -> Entries:
    """Has Transformers load the weights into a second model, and takes that model's state."""
    tensors = {key: node for key, node in entries.items() if tree.stored(node)}
    with torch.random.fork_rng(devices=[]):
        twin, report = type(model).from_pretrained(
            None,
            state_dict=tree.value_now({"dict": tensors}),
            config=copy.deepcopy(model.config),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    unfit = {entry[0] for entry in report["mismatched_keys"]}
    state = twin.state_dict()
    made_up = {tie_of(state[key]) for key in unfit.union(report["missing_keys"]) if key in state}
    given = {tie_of(value): InMemoryTensor.of(key, value) for key, value in state.items()}
    taken = {
        key: {"tensor": given[tie_of(value)]}
        for key, value in state.items()
        if tie_of(value) not in made_up
    }
    left = unfit.union(report["unexpected_keys"])
    return taken | {key: node for key, node in entries.items() if key in left}
