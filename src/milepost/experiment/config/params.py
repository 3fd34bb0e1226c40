"""Flattens an experiment into its parameters: dotted keys, such as `task.lr`, with JSON values.

This form is what a run records, lists in `params.txt`, and compares at a resume. A "group" is a
dataclass, whose fields become keys.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from milepost.experiment.stages import CountedSteps
from milepost.experiment.task import Task
from milepost.scrubbing import remember, without_secrets

Params = dict[str, Any]

ABRIDGED = "<too long to list: "
"""Begins the digest that a listing has in place of a huge value."""
_LONGEST_LISTED = 1 << 18


def is_group(value: Any) -> bool:
    """Whether this is an instance of a dataclass."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def children(value: Any) -> dict[str, Any] | None:
    """Returns what lies under a value by name, or None if it is a single parameter.

    That is a group's fields, or the items of a collection that holds groups or tasks.
    """
    if is_group(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, Task):
        return {}
    if isinstance(value, Mapping) and _has_groups(value.values()):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, list | tuple) and _has_groups(value):
        return {str(index): item for index, item in enumerate(value)}
    return None


def flatten(value: Any, key: str = "") -> Params:
    """Returns every parameter in `value`, under `key`, with its secrets still in it.

    A task also has an entry of its own, which names its class.
    """
    below = children(value)
    if below is None:
        return {key: plain(value)}
    params = {key: f"<{type(value).__name__}>"} if isinstance(value, Task) else {}
    for name, child in below.items():
        params |= flatten(child, f"{key}.{name}" if key else name)
    return params


def plain(value: Any) -> Any:
    """Returns a value as JSON holds it. Code stands as its name in angle brackets."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, CountedSteps):  # It follows from the data, and is no parameter.
        return None
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, functools.partial):
        given = [
            *map(show, plain(value.args)),
            *(f"{k}={show(plain(v))}" for k, v in value.keywords.items()),
        ]
        return f"<{plain(value.func)[1:-1]}({', '.join(given)})>"
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return plain(value.item())
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        return f"<{value}>"
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def recorded(experiment: Any) -> Params:
    """Returns an experiment's parameters without their secrets, fit to be written down.

    The secrets are remembered, so that later messages hide them too.
    """
    values = flatten(experiment)
    remember(values)
    scrubbed: Params = without_secrets(values)
    return scrubbed


def listed(value: Any, key: str) -> Any:
    """Returns a parameter as a listing or a checkpoint holds it: scrubbed, or a digest if huge."""
    value = without_secrets(value, key)
    if len(text := json.dumps(value, sort_keys=True)) <= _LONGEST_LISTED:
        return value
    return f"{ABRIDGED}{xxhash.xxh3_64_hexdigest(text.encode())}>"


def same(first: Any, second: Any) -> bool:
    """Whether two plain values are equal, where NaN equals NaN."""
    return bool(first == second) or show(first) == show(second)  # NaN is a parameter like any.


def show(value: Any) -> str:
    """Returns a plain value as one printable line of JSON, which YAML reads too."""
    text = json.dumps(value, ensure_ascii=False)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def to_text(params: Mapping[str, Any]) -> str:
    """Returns the sorted `key : value` lines of `params.txt`, which `--params` can read back."""
    return "".join(f"{key} : {show(listed(params[key], key))}\n" for key in sorted(params))


def _has_groups(items: Iterable[Any]) -> bool:
    return any(is_group(item) or isinstance(item, Task) for item in items)
