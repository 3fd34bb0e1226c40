"""Turns plain data back into the objects that it was saved from, such as enums and dataclasses.

`state/objects` saves such an object as plain data, with a note of its kind and its class's name.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from milepost.checkpoint.format.manifest import MALFORMED
from milepost.checkpoint.format.notes import Noted
from milepost.checkpoint.load.restoration import Restoration
from milepost.checkpoint.state import objects, parts
from milepost.log import Logger

logger = Logger(__name__)


class Deserializer:
    """Rebuilds the noted objects of one restore.

    A user's class is never imported, so that a checkpoint can't run code. It is looked for among
    the values of the live `state`. Without one there, the object stays plain data, with a warning.
    """

    def __init__(self, restoration: Restoration, state: Mapping[str, Any]) -> None:
        self._restoration, self._tree = restoration, restoration.tree
        self._unsearched: list[Any] = [state]
        self._classes: dict[tuple[str, str], type] = {}
        self._missed: set[str] = set()

    def __call__(self, node: Noted, plain: Callable[[], Any], live: Any = None) -> Any:
        """The object for a node. `plain` makes its plain data, and `live` is what it replaces."""
        note, kind = node.note, node.note["type"]
        if kind == "tensor_subclass":
            name = note.get("class")
            self._restoration.misfit(f"it has a {name} where this state has none to load it into")
        if kind not in objects.KINDS:
            return plain()
        # A generator takes its state at once, so that must have been read.
        data = self._tree.value_now(node.node) if kind in objects.GENERATORS else plain()
        users_class: Any = None
        if kind == "omegaconf":
            users_class = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
        elif kind in objects.OF_USERS:
            is_alike = objects.kind_of(live) == kind
            users_class = type(live) if is_alike else self._find(kind, str(note.get("class")))
        if users_class is None and kind in (*objects.OF_USERS, "omegaconf"):
            self._warn(str(note.get("class", "OmegaConf")))
            return data
        try:
            return objects.rebuild(note, data, users_class)
        except (*MALFORMED, RuntimeError) as error:
            self._restoration.misfit(f"its {note.get('class', kind)} can't be rebuilt: {error!r}")
            return data

    def _find(self, kind: str, name: str) -> type | None:
        """Looks for a class in the live state, no further than it has to.

        Objects are asked for their state dicts last, since that may cost time or start something.
        """
        while (kind, name) not in self._classes and self._unsearched:
            holder = self._unsearched.pop(0)
            if isinstance(holder, torch.optim.Optimizer):
                holder = holder.param_groups
            elif parts.is_stateful(holder):
                holder = holder.state_dict()
            for _, value in parts.walk(holder, with_keys=True):
                if parts.is_stateful(value):
                    self._unsearched.append(value)
                elif found := objects.kind_of(value):
                    self._classes.setdefault((found, type(value).__qualname__), type(value))
        return self._classes.get((kind, name))

    def _warn(self, name: str) -> None:
        if name not in self._missed:
            self._missed.add(name)
            logger.inexact(
                "%s holds a %s, which comes back as plain data since the live state has none. To "
                "get it back as it was, have one anywhere in the state before restoring.",
                *(self._tree.source, name),
            )
