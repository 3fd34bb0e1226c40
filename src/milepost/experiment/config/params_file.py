"""Reads parameter files and option values. Text stays text until its field's type is known."""

from __future__ import annotations

import copy
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain
from typing import Any

import yaml

from milepost.data.text import read_text
from milepost.errors import UsageError

MAX_BYTES = 1 << 20
MAX_NESTING = 20
MAX_VALUES = 100_000

# Web pages and word processors put these where a space was typed. YAML takes them for letters.
_ODD_SPACE = r"[^\S\x00-\x7f]|[\u200b\u2060\ufeff]"
_ODD_SPACE_AT_KEY = re.compile(rf"[ -]*(?:[\w.-]+ *:?)?({_ODD_SPACE})")


class Unquoted(str):
    """Unquoted text, such as `1e-3` or `true`, which may stand for a number, a truth or itself."""


def read_params(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A YAML file or a run's `params.txt`. Nested keys stay nested; `overrides` resolves them."""
    text = read_text(path, limit=MAX_BYTES)
    try:
        params = parse(text)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    # An empty file is more likely a failed download or export than a wish for the defaults.
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    if not isinstance(params, dict) and params != "":
        raise UsageError(f"{path} must hold lines like `task.lr: 0.001`, or nested YAML.")
    return params or {}


def parse(text: str) -> Any:
    """Raises ValueError, with the line. It only reads YAML's nodes, so no tag is ever run."""
    try:
        nodes = yaml.compose_all(_without_stray_tabs(text), Loader=_Composer)
        documents = [document for document in map(_value, nodes) if document != ""]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}this isn't valid YAML ({error.problem}).") from None
    except yaml.YAMLError as error:
        raise ValueError(f"this isn't valid YAML ({str(error).splitlines()[0]}).") from None
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents, and must hold one.")
    return documents[0] if documents else Unquoted("")


def _without_stray_tabs(text: str) -> str:
    """PyYAML stumbles over tabs at a line's end, which editors leave and YAML allows."""
    return "\n".join(line.rstrip(" \t") for line in text.split("\n"))


class _Composer(yaml.BaseLoader):
    """Checks each node as PyYAML composes it, so that a huge or deep file is refused early."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        # Unlike PyYAML's `anchors`, this holds only finished nodes, so none can contain itself.
        self._anchored: dict[str, yaml.Node] = {}
        self._count = 0
        self._depth = 0
        self._lines = text.split("\n")

    def fetch_plain(self) -> None:
        """Unquoted text that begins a line is a key, unless an odd space hides its colon."""
        line = self._lines[self.line] if self.line < len(self._lines) else ""
        begins_line = not line[: self.column].strip(" -")
        if begins_line and ":" in line and (odd := _ODD_SPACE_AT_KEY.match(line)):
            name = unicodedata.name(odd[1], "odd space").lower()
            raise ValueError(
                f"line {self.line + 1}: it has a {name} (U+{ord(odd[1]):04X}) beside a key. "
                "Type an ordinary space there."
            )
        super().fetch_plain()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Leaves untagged nodes untagged. PyYAML would give `1` the same tag as `!!str 1`."""
        return ""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            return self._follow(self.get_event())  # type: ignore[no-untyped-call]
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._check_limits(event, [self._depth])
        if event.tag and (not event.tag.startswith("tag:yaml.org,2002:") or "python" in event.tag):
            raise _at(event, f"the tag {event.tag} isn't supported.")
        self.anchors.clear()  # YAML lets an anchor's name be used again, but PyYAML would refuse.
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if node and event.anchor:
            self._anchored[event.anchor] = node
        return node

    def _follow(self, alias: Any) -> yaml.Node:
        if alias.anchor not in self._anchored:
            raise _at(alias, f"*{alias.anchor} refers to nothing before it.")
        node = copy.copy(self._anchored[alias.anchor])
        node.start_mark = alias.start_mark  # Messages name the alias's line, not the anchor's.
        self._check_limits(alias, list(_depths(node, self._depth)))
        return node

    def _check_limits(self, event: Any, depths: list[int]) -> None:
        self._count += len(depths)
        if max(depths) > MAX_NESTING:
            raise _at(event, f"it nests deeper than the limit of {MAX_NESTING} levels.")
        if self._count > MAX_VALUES:
            raise _at(event, f"it has more than the limit of {MAX_VALUES:,} values.")


def _depths(node: yaml.Node, depth: int) -> Iterator[int]:
    """The depth of the node and of every value in it, with aliases expanded."""
    yield depth
    if isinstance(node, yaml.CollectionNode):
        for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _depths(child, depth + 1)


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style or node.tag.endswith(":str") else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    mapping: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key_node, value_node in node.value:
        key, value = _value(key_node), _value(value_node)
        if not isinstance(key, str):
            raise _at(key_node, "a key must be a name.")
        if key in mapping:
            raise _at(key_node, f"{key} is given twice.")
        if key == "<<":
            sources = value if isinstance(value, list) else [value]
            if not all(isinstance(source, dict) for source in sources):
                raise _at(key_node, "<< takes a mapping, such as *base, or a list of them.")
            for source in reversed(sources):  # In YAML the first of a list wins.
                merged |= source
        else:
            mapping[str(key)] = value
    return merged | mapping


def _at(place: Any, problem: str) -> ValueError:
    return ValueError(f"line {place.start_mark.line + 1}: {problem}")
