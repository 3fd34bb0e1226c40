"""Makes new values of a manifest's nodes, tensors included. `plain_tree` explains the nodes."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from milepost.checkpoint.format.manifest import Manifest, Node
from milepost.checkpoint.format.notes import Note, Noted
from milepost.checkpoint.format.tensor_file import DTYPES, byte_count
from milepost.checkpoint.load.plain_tree import PlainTree
from milepost.checkpoint.load.tensor_reader import reader_of
from milepost.checkpoint.state import tags, values
from milepost.device.accelerator import CPU
from milepost.tensors import private

ORIGIN = "converted_from"
"""The part that marks another tool's state, and stays with it through `milepost convert`.

It has the source's `path`; what was `left_out` and `made_plain`; whose `names` the weights have,
and an `adapter_config`; and what is known of the parameters' order.
"""


class Tree(PlainTree):
    """One reader's view of a manifest's trees.

    It makes new values of nodes, whose tensors hold data once `reader.read()` has run. An object
    such as a dataclass comes as plain data, unless `deserialize` is set to rebuild it.
    """

    def __init__(self, manifest: Manifest, rank: int | None = None) -> None:
        super().__init__(manifest, rank)
        self.reader = reader_of(manifest)
        self.deserialize: Callable[[Noted, Callable[[], Any]], Any] = lambda _, plain: plain()
        self.place: Callable[[str], torch.device] = lambda _: CPU
        """Where a new tensor goes, by the accelerator that it was saved from."""
        self._made: dict[tuple[str, str], Any] = {}

    @functools.cached_property
    def origin(self) -> dict[str, Any]:
        """The `ORIGIN` part. It is empty for a state that was saved from live objects."""
        trees = self.manifest.parts.get(ORIGIN)
        facts = self.value_now(trees[0]) if trees else None
        return facts if isinstance(facts, dict) and "left_out" in facts else {}

    def tensor_on(self, node: Node, device: torch.device) -> Any:
        """A new value for a tensor's node, on `device` if that can hold it."""
        with self.checked():
            return self._leaf(*self.split(node), device)

    def value_now(self, node: Node) -> Any:
        """A new value whose tensors hold their data already. Nothing else is read."""
        apart = Tree(self.manifest, self.rank)
        apart.deserialize, apart.place, apart._depth = self.deserialize, self.place, self._depth
        value = apart.value(node)
        apart.reader.read()
        return value

    def _noted(self, node: Noted, plain: Callable[[], Any]) -> Any:
        note = node.note
        if note["type"] == "on_device" and self.stored(node):
            return self.tensor_on(node, self.place(str(note.get("device"))))
        if note["type"] == "sparse":
            parts = self.value_now(node.node)
            with self.checked(also=RuntimeError):
                return torch.sparse_coo_tensor(
                    *(parts["indices"], parts["values"], note["shape"]),
                    is_coalesced=note["coalesced"],
                    check_invariants=True,
                )
        if note["type"] in ("module", "state_dict"):
            state = plain()
            with self.checked():
                return _with_metadata(state, note)
        return self.deserialize(node, plain)

    def _leaf(self, tag: str, content: Any, device: torch.device = CPU) -> Any:
        if tag == "lazy":
            return nn.UninitializedParameter()
        tensor_id = content if tag == "tensor" else content[0]
        if (tag, tensor_id) not in self._made:
            self._made[tag, tensor_id] = self._tensor_like(tag, tensor_id, content, device)
        return self._made[tag, tensor_id]

    def _tensor_like(self, tag: str, tensor_id: str, content: Any, device: torch.device) -> Any:
        stored = self._entry(tensor_id)
        if tag == "tensor":
            return self.reader.new(stored, device)
        if tag == "parameter":
            tensor = self._leaf("tensor", tensor_id, device)
            trainable = content[1] is True and (tensor.is_floating_point() or tensor.is_complex())
            return nn.Parameter(tensor, requires_grad=trainable)
        dtype = tags.numpy_dtype(content[1])
        as_bytes = not (dtype.isnative and dtype.name in DTYPES)
        if stored.dtype != ("uint8" if as_bytes else dtype.name):
            raise ValueError(content)
        if as_bytes and stored.shape[-1] != dtype.itemsize:
            raise ValueError(content)
        self.reader.check(stored)
        array = np.empty(stored.shape[:-1] if as_bytes else stored.shape, dtype)
        if byte_count(stored.dtype, stored.shape):
            self.reader.request(stored, values.tensor_over(array))
        return array


def _with_metadata(state: Any, note: Note) -> Any:
    """`load_state_dict` finds each module's version in this attribute, which a dict can't have."""
    metadata = {name: dict(entry) for name, entry in note["metadata"].items()}
    if note["type"] == "module":
        # BatchNorm's version only says whether it has this key, so a plain dict will do.
        if all(f"{name}.num_batches_tracked".lstrip(".") in state for name in metadata):
            return state
        parents = {key.rsplit(".", n)[0] for key in state for n in range(1, key.count(".") + 1)}
        metadata = {name: {"version": 1} for name in ["", *sorted(parents)]} | metadata
    state = OrderedDict(state)
    private.set_metadata(state, metadata)
    return state
