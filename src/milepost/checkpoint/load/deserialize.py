"""Turns plain data back into the objects that it was saved from, such as enums and dataclasses.

`state/objects` saves such an object as plain data, with a note of its kind and its class's name.
"""

import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from milepost.checkpoint.format.manifest import MALFORMED
from milepost.checkpoint.format.notes import Note, Noted
from milepost.checkpoint.load.restoration import Restoration
from milepost.checkpoint.state import objects, parts
from milepost.data.adoption import adopted
from milepost.log import Logger
from milepost.runtime.allowances import is_training, refuse_inexact

logger = Logger(__name__)


class Deserializer:
    """Rebuilds the noted objects of one restore.

    A user's class is never imported, so that a checkpoint can't run code. It is looked for in the
    live `state`, and then among the classes that are imported already.
    """

    def __init__(self, restoration: Restoration, state: Mapping[str, Any]) -> None:
        self._restoration, self._tree = restoration, restoration.tree
        self._unsearched: list[Any] = [state]
        self._is_restore = bool(state)
        self._classes: dict[tuple[str, str], type | None] = {}
        self._missed: set[str] = set()
        self._imported: dict[str, list[type]] = {}
        self.shared: dict[Any, Any] = {}
        """The objects of the present part that references lead to, by the ids in their notes."""

    def __call__(self, node: Noted, plain: Callable[[], Any], live: Any = None) -> Any:
        """The object for a node. `plain` makes its plain data, and `live` is what it replaces."""
        note, kind = node.note, node.note["type"]
        if kind == "tensor_subclass":
            name = note.get("class")
            self._restoration.misfit(f"it has a {name} where this state has none to load it into")
        if kind == "left_out":
            self._restoration.misfit("it has left out a function or a handle that isn't here")
        if kind == "reference":
            return self.shared.get(str(note.get("to")))
        if kind not in objects.KINDS:
            return plain()
        users_class: Any = None
        if kind == "omegaconf":
            users_class = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
        elif kind in objects.OF_USERS:
            is_alike = objects.kind_of(live) == kind and (kind != "object" or is_of(note, live))
            users_class = type(live) if is_alike else self._class_for(note)
        if users_class is None and kind in (*objects.OF_USERS, "omegaconf"):
            self._note_missing(kind, str(note.get("class", "OmegaConf")))
            return plain()
        try:
            if kind in ("object", "dataclass"):  # Its attributes may lead back to it.
                objects.fill(made := self.share(note, objects.blank(users_class)), kind, plain())
                return made
            # A generator takes its state at once, so that must have been read.
            data = self._tree.value_now(node.node) if kind in objects.GENERATORS else plain()
            return self.share(note, objects.rebuild(note, data, users_class))
        except (*MALFORMED, RuntimeError) as error:
            self._restoration.misfit(f"its {note.get('class', kind)} can't be rebuilt: {error!r}")
            return None

    def share(self, note: Note, value: Any) -> Any:
        """Has the references to a noted object lead to `value`, and returns that."""
        if "id" in note:
            self.shared[str(note["id"])] = value
        return value

    def _class_for(self, note: Note) -> type | None:
        kind, name = note["type"], str(note.get("class"))
        if (kind, name) not in self._classes and not self._find(kind, name):
            found = self._imported_class(kind, name, note.get("module"))
            self._classes[kind, name] = found
        return self._classes[kind, name]

    def _imported_class(self, kind: str, name: str, home: object) -> type | None:
        """A script is `__main__` when it trains, and has its own name when a sidecar imports it."""
        self._imported = self._imported or _all_classes()
        alike = [cls for cls in self._imported.get(name, ()) if _kind_of_class(cls) == kind]
        found = [cls for cls in alike if cls.__module__ == home]
        found = found or [cls for cls in alike if {home, cls.__module__} & {None, "__main__"}]
        # A notebook's cell or a function may have defined it several times.
        current = [c for c in found if getattr(sys.modules.get(c.__module__), name, None) is c]
        return next(reversed(current or found), None)

    def _find(self, kind: str, name: str) -> type | None:
        """Looks for a class in the live state, no further than it has to.

        Objects are asked for their state dicts last, since that may cost time or start something.
        """
        while (kind, name) not in self._classes and self._unsearched:
            holder = self._unsearched.pop(0)
            if isinstance(holder, torch.optim.Optimizer):
                holder = holder.param_groups
            elif parts.is_stateful(holder):
                holder = {} if adopted(holder) is not holder else holder.state_dict()
            for _, value in parts.walk(holder, with_keys=True):
                if parts.is_stateful(value):
                    self._unsearched.append(value)
                elif found := objects.kind_of(value):
                    self._classes.setdefault((found, type(value).__qualname__), type(value))
        return self._classes.get((kind, name))

    def _note_missing(self, kind: str, name: str) -> None:
        if name not in self._missed:
            self._missed.add(name)
            if kind == "object":
                self._restoration.misfit(f"it holds a {name}, whose class isn't imported here")
                return
            message = (
                f"{self._tree.source} holds a {name}, which comes back as plain data since its "
                "class isn't imported. Import it before restoring."
            )
            if self._is_restore and is_training():
                refuse_inexact(message)
            else:
                logger.notice("%s", message)


def is_of(note: Note, value: Any) -> bool:
    """Whether a value's class has the name that the note gives."""
    return bool(type(value).__qualname__ == note.get("class"))


def _all_classes() -> dict[str, list[type]]:
    """Lists the classes that exist, by name. Unlike asking modules for them, it imports nothing."""
    found: dict[str, list[type]] = {}
    seen, waiting = set(), [object]
    for cls in waiting:
        if id(cls) not in seen:
            seen.add(id(cls))
            found.setdefault(str(cls.__qualname__), []).append(cls)
            waiting += type.__subclasses__(cls)
    return found


def _kind_of_class(cls: type) -> str | None:
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple):
        return "named_tuple" if hasattr(cls, "_fields") else None
    if hasattr(cls, "state_dict"):
        return None
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    return "object" if objects.is_plain_class(cls) else None
