"""Reads the YAML of `--params` files, and of lists and dicts that are given as flags.

PyYAML decodes and parses. Its loaders aren't used, since they guess each value's type, and would
turn the name `007` into 7 or `no` into False. They also let a repeated key win silently. Here
unquoted text stays `Unquoted` until `overrides` knows the type of its field, and no tag is run.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from milepost.errors import UsageError, require
from milepost.storage import locate

MAX_BYTES = 1 << 20
MAX_NESTING = 20
MAX_VALUES = 100_000


class Unquoted(str):
    """Unquoted text, such as `1e-3` or `true`, which may stand for a number, a bool or itself."""


def read_params(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a YAML file or a run's `params.txt`, with its keys nested or dotted as they are there.

    Raises UsageError, with the file's name, if it can't be read or holds no mapping.
    """
    location = locate(path)
    try:
        data = location.read(MAX_BYTES)
        text = yaml.reader.Reader(data).prefix(len(data)).strip("\ufeff\0")
        params = parse(text)
    except OSError as error:
        raise UsageError(f"{location} can't be read: {error.strerror or error}.") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UsageError(
            f"{path} isn't UTF-8 text ({error.reason}, near line {line}). Save it as UTF-8."
        ) from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    # An empty file is more likely a failed download or export than a wish for the defaults.
    require(text.strip(), f"{path} is empty.")
    require(
        isinstance(params, dict) or params == "",
        f"{path} must hold lines like `task.lr: 0.001`, with an ordinary space after the colon, "
        "or nested YAML.",
    )
    return params or {}


def parse(text: str) -> Any:
    """Returns one YAML document as dicts, lists, strings and `Unquoted` text.

    Raises ValueError, with the line, if it is invalid or beyond the limits.
    """
    # YAML allows a tab on a blank line, as editors leave it, but libyaml refuses that.
    text = re.sub(r"(?m)^ *\t[ \t]*(?=\r?$)", "", text)
    try:
        # Unlike PyYAML's own parser, libyaml accepts tabs between words and at a line's end.
        documents = _ValueBuilder(yaml.parse(text, Loader=yaml.CBaseLoader)).documents()
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explain(error, text)) from None
    except yaml.YAMLError as error:
        raise ValueError(f"this isn't valid YAML ({str(error).splitlines()[0]}).") from None
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents, and must hold one.")
    return documents[0] if documents else Unquoted("")


def _explain(error: Any, text: str) -> str:
    """Words a syntax error. It quotes no whole line, since that may hold a secret."""
    mark = error.problem_mark
    found = f" at {text[mark.index]!r}" if mark.index < len(text) else ""
    message = f"line {mark.line + 1}: this isn't valid YAML{found} ({error.problem})."
    # The parser often stumbles a line after the cause, which the user may be unable to see.
    for number, line in reversed(list(enumerate(text[: mark.index + 1].splitlines(), 1))):
        if invisible := [character for character in line if not character.isprintable()]:
            return f"{message} Line {number} has {invisible[0]!r}: type an ordinary space there."
    return message


class _ValueBuilder:
    """Builds values from the parser's events, and stops early if they are too many or too deep."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchored: dict[str, Any] = {}  # Only finished values, so none can contain itself.
        self._count = 0

    def documents(self) -> list[Any]:
        """Returns the value of each document that isn't empty."""
        roots = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        return [value for root in roots if (value := self._value(root, 0)) != ""]

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchored:
                raise _at(event, f"*{event.anchor} refers to nothing before it.")
            self._check_limits(event, list(_depths(self._anchored[event.anchor], depth)))
            return self._anchored[event.anchor]
        self._check_limits(event, [depth])
        tag = event.tag or ""
        if tag and (not tag.startswith("tag:yaml.org,2002:") or "python" in tag):
            raise _at(event, f"the tag {tag} isn't supported.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or tag.endswith(":str") else Unquoted(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._members()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchored[event.anchor] = value
        return value

    def _members(self) -> Iterator[Any]:
        """Yields the first event of each item or key, up to the end of the open collection."""
        return itertools.takewhile(lambda event: isinstance(event, yaml.NodeEvent), self._events)

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._members():
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if not isinstance(key, str):
                raise _at(event, "a key must be a name.")
            if isinstance(key, Unquoted) and not key.isprintable():
                raise _at(event, f"the key {key!r:.80} has an invisible character. Type it again.")
            if key in mapping:
                raise _at(event, f"{key} is given twice.")
            if key == "<<":
                sources = value if isinstance(value, list) else [value]
                if not all(isinstance(source, dict) for source in sources):
                    raise _at(event, "<< takes a mapping, such as *base, or a list of them.")
                for source in reversed(sources):  # In YAML the first of a list wins.
                    merged |= source
            else:
                mapping[str(key)] = value
        return merged | mapping

    def _check_limits(self, event: Any, depths: list[int]) -> None:
        self._count += len(depths)
        if max(depths) > MAX_NESTING:
            raise _at(event, f"it nests deeper than the limit of {MAX_NESTING} levels.")
        if self._count > MAX_VALUES:
            raise _at(event, f"it has more than the limit of {MAX_VALUES:,} values.")


def _depths(value: Any, depth: int) -> Iterator[int]:
    """Yields the depth of the value, and of every key and value in it."""
    yield depth
    if not isinstance(value, str):
        for child in itertools.chain(*value.items()) if isinstance(value, dict) else value:
            yield from _depths(child, depth + 1)


def _at(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")
