"""Derives the manifest of a *slim* checkpoint: one that is kept without its optimizers' state.

Each part has files of its own, so a part that holds nothing but optimizers can go without touching
the bytes of any other. What stays is enough to score, export and average, but not to resume.
"""

from collections.abc import Collection
from typing import Any

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import Manifest, Node, seal, unseal
from milepost.checkpoint.format.notes import Noted


def optimizer_parts(manifest: Manifest) -> list[str]:
    """Returns the parts that hold only optimizers, and have files that scoring can do without.

    It returns none if no other part has a file.
    """
    with_files = set(map(names.part_of, manifest.files))
    found = [
        part
        for part, trees in manifest.parts.items()
        if names.escape(part) in with_files and all(map(is_dispensable, trees))
    ]
    return found if len(found) < len(with_files) else []


def without_parts(data: bytes, parts: Collection[str]) -> bytes | None:
    """Returns a sealed manifest without these parts, or None if others need their files."""
    fields = unseal(data)
    escaped = set(map(names.escape, parts))
    labels = {label for label in fields["files"] if names.part_of(label) in escaped}
    ids = {name for name in fields["tensors"] if names.part_of_tensor(name) in escaped}
    # Lightning has the weights and the optimizers in one file.
    is_mixed = any(e[0] not in labels for i in ids for e in fields["tensors"][i].get("extents", ()))
    for key, gone in (("parts", parts), ("notes", parts), ("files", labels), ("tensors", ids)):
        fields[key] = {name: item for name, item in fields.get(key, {}).items() if name not in gone}
    if is_mixed or _mentions(fields["parts"], ids):
        return None
    # Tensors refer to these lists by position, so an unused entry is emptied and not removed.
    for key in fields.keys() & {"layouts", "copies"}:
        fields[key] = [[] if _mentions(entry, labels) else entry for entry in fields[key]]
    return seal(fields | {"dropped": list(parts)})


def is_dispensable(node: Node) -> bool:
    """Whether it is an optimizer, an optimizer's state dict, or a container of only those.

    A schedule-free optimizer in training mode isn't, since the weights to score follow from it.
    """
    if type(node) is Noted:
        is_optimizer: bool = node.note["type"] == "optimizer"
        return is_optimizer and not node.note.get("training")
    if type(node) is dict:
        if "optimizer" in node:
            return True
        node = node.get("dict", node.get("tuple"))
        if type(node) is dict:
            if node.keys() == {"state", "param_groups"}:
                return not _mentions(node["param_groups"], {"train_mode"})
            node = list(node.values())
    return type(node) is list and bool(node) and all(map(is_dispensable, node))


def _mentions(value: Any, texts: Collection[str]) -> bool:
    """Whether any of these texts is a key or a value within this JSON."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if type(value) is str and value in texts:
            return True
        if type(value) is dict:
            waiting += [*value, *value.values()]
        elif type(value) is list:
            waiting += value
    return False
