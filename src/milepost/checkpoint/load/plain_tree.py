"""Picks the trees of a manifest apart, and rebuilds their plain values. It needs no torch.

Each part of a checkpoint is a tree of JSON *nodes*. A number, a string or a list stands for itself.
Any other value is a dict with one key, its *tag*, as in `{"tensor": id}`. A `Noted` node also says
what the value was, such as a module. The file is never trusted: a node that the format doesn't have
raises DamagedError.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from milepost.checkpoint.format import notes
from milepost.checkpoint.format.manifest import MALFORMED, MAX_NESTING, Manifest, Node, StoredTensor
from milepost.checkpoint.format.names import HIDDEN_PARTS
from milepost.checkpoint.format.notes import Note, Noted
from milepost.checkpoint.state import tags
from milepost.errors import DamagedError, MismatchError, suggest
from milepost.log import Logger
from milepost.runtime import distributed, memory
from milepost.storage import Location

logger = Logger(__name__)


class PlainTree:
    """One reader's view of a manifest's trees. A subclass says what a tensor becomes."""

    def __init__(self, manifest: Manifest, rank: int | None = None) -> None:
        self.manifest = manifest
        self.rank = rank
        """The rank whose own buffers are read. It is set where as many ranks restore as saved."""
        self._depth = 0

    @property
    def source(self) -> Location:
        """The checkpoint's folder or file, for messages."""
        return self.manifest.location.parent

    def part(self, name: str) -> Node:
        """A part's tree for this rank. Raises MismatchError if the checkpoint has no such part."""
        parts = self.manifest.parts
        if name not in parts:
            shown = [part for part in parts if part not in HIDDEN_PARTS]
            raise MismatchError(
                f"{self.source} has no part {name!r}, only {', '.join(shown)}."
                f"{suggest(str(name), shown)}"
            )
        trees = parts[name]
        own = trees[distributed.rank() % len(trees)]
        if isinstance(own, DamagedError):  # Another tool's file, which only this part needs.
            raise own
        if len(trees) > 1 and any(_divided_optimizers(own)):
            with self.checked():
                return _with_all_shares(own, trees)
        if len(trees) not in (1, distributed.world_size()):
            logger.info(
                "%s was saved for each of %d ranks, and is dealt out anew.", name, len(trees)
            )
        return own

    def part_values(self, names: Iterable[str]) -> dict[str, Any]:
        """New values of these parts."""
        with memory.gc_paused():
            return {name: self.value(self.part(name)) for name in names}

    @contextmanager
    def checked(self, *, also: type[Exception] = ValueError) -> Iterator[None]:
        """Turns the errors of picking a malformed node apart, and `also`, into DamagedError.

        Call none of the user's code within it, or their errors would be taken for damage.
        """
        try:
            yield
        except (*MALFORMED, also):
            raise self.manifest.damaged("one of its values is malformed") from None

    def split(self, node: Node) -> tuple[str, Any]:
        """A node's tag and content. A list has the tag "list", and a number or a string "plain"."""
        if type(node) is Noted:
            node = node.node
        if type(node) is not dict:
            return ("list" if type(node) is list else "plain"), node
        if len(node) != 1:
            raise self.manifest.damaged("one of its values is malformed")
        return next(iter(node.items()))

    def note(self, node: Node, kind: str) -> Note | None:
        """A node's note, if it has one of this kind."""
        return node.note if type(node) is Noted and node.note["type"] == kind else None

    def items(self, node: Node) -> dict[Any, Node] | None:
        """A mapping's nodes by key; None for any other node."""
        tag, content = self.split(node)
        with self.checked():
            if tag == "optimizer":
                return {"state": content["state"], **self.required_items(content["rest"])}
            if tag not in tags.MAPPINGS:
                return None
            if type(content) is dict:
                return content
            return {self.value(key): item for key, item in _listed(content)}

    def required_items(self, node: Node) -> dict[Any, Node]:
        """A mapping's nodes by key. Raises DamagedError for any other node."""
        tag, _ = self.split(node)
        items = self.items(node) if tag in tags.MAPPINGS else None
        if items is None:
            raise self.manifest.damaged("one of its values is malformed")
        return items

    def elements(self, node: Node) -> list[Node] | None:
        """A sequence's or a set's nodes; None for any other node."""
        tag, content = self.split(node)
        with self.checked():
            if tag == "deque":
                return _listed(content[0])
            return _listed(content) if tag == "list" or tag in tags.COLLECTIONS else None

    def children(self, node: Node) -> dict[Any, Node]:
        """The nodes within any container, by key or index. It is empty for a leaf."""
        return self.items(node) or dict(enumerate(self.elements(node) or ()))

    def stored(self, node: Node) -> tuple[str, StoredTensor] | None:
        """A tensor's id and entry; None for any other node."""
        tag, content = self.split(node)
        if tag not in ("tensor", "parameter"):
            return None
        with self.checked():
            tensor_id = content if tag == "tensor" else content[0]
        return tensor_id, self._entry(tensor_id)

    def value(self, node: Node) -> Any:
        """A new value for a node."""
        return self.build(node, lambda child, _: self.value(child))

    def build(self, node: Node, make_child: Callable[[Node, Any], Any]) -> Any:
        """A new value, whose children come from `make_child(node, key or index)`."""
        if type(node) is Noted:
            return self._noted(node, lambda: self.build(node.node, make_child))
        tag, content = self.split(node)
        if tag == "plain":
            return node
        if tag in tags.DECODERS or tag in ("tensor", "parameter", "array", "lazy"):
            with self.checked():
                decode = tags.DECODERS.get(tag)
                return decode(content) if decode else self._leaf(tag, content)
        if self._depth > MAX_NESTING + 4:  # An optimizer's node adds a few levels of its own.
            raise self.manifest.damaged(f"it nests deeper than {MAX_NESTING} levels")
        self._depth += 1
        try:
            return self._container(tag, node, make_child)
        finally:
            self._depth -= 1

    def _noted(self, node: Noted, plain: Callable[[], Any]) -> Any:
        """The value for a node with a note. `plain` makes the one that it would have without."""
        raise NotImplementedError

    def _leaf(self, tag: str, content: Any) -> Any:
        """The value for a tensor, a parameter, an array or a lazy parameter."""
        raise NotImplementedError

    def _entry(self, tensor_id: Any) -> StoredTensor:
        if isinstance(tensor_id, StoredTensor):  # It is in memory already.
            return tensor_id
        if self.rank is None:
            return self.manifest.tensor(tensor_id)
        return self.manifest.tensor_of_rank(tensor_id, self.rank)

    def _container(self, tag: str, node: Node, make_child: Callable[[Node, Any], Any]) -> Any:
        if (items := self.items(node)) is not None:
            mapping = tags.MAPPINGS.get(tag, dict)()
            for key, item in items.items():
                mapping[key] = make_child(item, key)
            return mapping
        elements = self.elements(node)
        if elements is None:
            raise self.manifest.damaged(f"it has a value of the unknown type {tag!r:.40}")
        children = [make_child(element, index) for index, element in enumerate(elements)]
        with self.checked():
            if tag == "deque":
                return deque(children, self.split(node)[1][1])
            return children if tag == "list" else tags.COLLECTIONS[tag](children)


def _divided_optimizers(node: Node) -> Iterator[dict[str, Any]]:
    """The optimizers within a node whose state is divided between ranks, as with ZeRO."""
    for noted in notes.within(node):
        if noted.note.get("divided"):
            yield noted.node["optimizer"]


def _with_all_shares(own: Node, trees: list[Node]) -> Node:
    """Each rank saved the state of its own parameters, and may now be given others."""
    whole = copy.deepcopy(own)
    for content, *shares in zip(*map(_divided_optimizers, [whole, *trees]), strict=True):
        slots = [slot for share in (*shares, content) for slot in share["state"]["dict"]]
        content["state"] = {"dict": sorted(slots, key=lambda slot: slot[0])}
    return whole


def _listed(content: Any) -> list[Any]:
    if type(content) is not list:
        raise TypeError(content)
    return content
