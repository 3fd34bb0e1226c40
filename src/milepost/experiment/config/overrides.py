"""Applies dotted overrides to nested frozen dataclasses."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from milepost.errors import UsageError, suggest
from milepost.experiment.config import params
from milepost.experiment.config.coercion import alternatives, coerce, field_type, type_like
from milepost.experiment.config.params import children, is_group
from milepost.scrubbing import has_mask, hide_refused, without_secrets
from milepost.storage import locate

T = TypeVar("T")


def override(root: T, changes: Mapping[str, Any], origin: str = "") -> T:
    """`root` with the changes, which may be dotted, nested or both. `origin` leads any error."""
    try:
        changed: T = _change(root, Any, list(changes.items()), "", list(params.flatten(root)))
    except UsageError as error:
        raise UsageError(f"{origin}: {error}" if origin else str(error)) from None
    return changed


_Changes = list[tuple[str, Any]]
"""Keys below some value; the empty key is the value itself."""


def _change(current: Any, annotation: Any, changes: _Changes, key: str, known: list[str]) -> Any:
    group_type = type(current) if is_group(current) else _group_type(annotation)
    nested = group_type is not None or children(current) is not None
    own, below = _divide(changes, nested)
    if len(own) > 1:
        raise UsageError(f"{key} is given twice.")
    if own:
        current = _set(current, annotation, own[0], key, nested)
    if not below:
        return current
    if group_type and (is_group(current) or children(current) is None):
        return _change_group(current, group_type, below, key, known)
    return _change_items(current, annotation, below, key, known)


def _divide(changes: _Changes, nested: bool) -> tuple[list[Any], dict[str, _Changes]]:
    own: list[Any] = []
    below: dict[str, _Changes] = {}
    for key, value in changes:
        if key:
            name, _, rest = key.partition(".")
            below.setdefault(name, []).append((rest, value))
        elif nested and isinstance(value, Mapping):
            more_own, more_below = _divide(list(value.items()), nested)
            own += more_own
            for name, more in more_below.items():
                below.setdefault(name, []).extend(more)
        else:
            own.append(value)
    return own, below


def _set(current: Any, annotation: Any, value: Any, key: str, nested: bool) -> Any:
    if isinstance(value, str) and value.startswith("<"):
        if params.listed(params.flatten(current, key).get(key), key) == value:
            return current  # Code or a huge value, as `params.txt` names it.
        if value.startswith(params.ABRIDGED):
            raise UsageError(
                f"{key} was too long to list, and has another value in this experiment. "
                "The run's run.json has all of it."
            )
    if nested and type(None) not in alternatives(annotation):
        if value == "":  # A heading in a file, with all its lines commented out.
            return current
        example = next((name for name in params.flatten(current, key) if name != key), None)
        hint = f" Set one of its fields, such as {example}." if example else ""
        raise UsageError(f"{key} isn't a single value.{hint}")
    try:
        new = coerce(value, annotation)
    except ValueError as error:
        raise UsageError(f"{key}: {error}.") from None
    before, after = params.plain(current), params.plain(new)
    if has_mask(after, key):  # As `params.txt` lists a secret.
        before = without_secrets(before, key)
    if not nested and params.same(after, before):
        return current
    # The mirror must stay the same place, wherever a later job starts.
    return new if key != "mirror" or not new or "://" in after else locate(new).address


def _change_group(
    current: Any, group_type: type, below: dict[str, _Changes], key: str, known: list[str]
) -> Any:
    fields = [field.name for field in dataclasses.fields(group_type) if field.init]
    either: tuple[str, ...] = getattr(group_type, "either_field", ())
    values = {}
    if not is_group(current) and current is not None:
        values[fields[0]] = current  # A path, standing for the group that starts with it.
    for spelt, changes in below.items():
        name = spelt.replace("-", "_")
        if name not in fields:
            raise _unknown(key, spelt, changes, known + [_join(key, field) for field in fields])
        old = getattr(current if is_group(current) else group_type, name, None)
        kind = field_type(group_type, name, old)
        kind = kind | None if name in either else kind
        values[name] = _change(old, kind, changes, _join(key, name), known)
    values |= _cleared(group_type, either, values)
    if getattr(group_type, "exclusive_fields", False):
        values = dict.fromkeys(fields) | values
    given = ", ".join(_join(key, name) for name in below)
    missing = [f.name for f in dataclasses.fields(group_type) if _is_required(f)]
    if not is_group(current) and (lacking := [name for name in missing if name not in values]):
        raise UsageError(f"{given} needs {_join(key, lacking[0])} too.")
    try:
        return dataclasses.replace(current, **values) if is_group(current) else group_type(**values)
    except ValueError as error:
        named = [name for name in below if name in str(error)]
        keys = _join(key, named[0]) if len(named) == 1 else given if len(below) < 4 else key
        reason = hide_refused(str(error), values)
        raise UsageError(f"{keys}: {reason}" if keys else reason) from None


def _cleared(group_type: type, either: tuple[str, ...], values: dict[str, Any]) -> dict[str, Any]:
    """Of two fields that stand in for each other, one that is set gives the other its default."""
    unset = [name for name in either if params.plain(values.get(name)) is None]
    is_one_set = len(unset) < len(either)
    return {name: getattr(group_type, name) for name in unset if is_one_set or name in values}


def _change_items(
    current: Any, annotation: Any, below: dict[str, _Changes], key: str, known: list[str]
) -> Any:
    items = dict(current) if isinstance(current, Mapping) else {}
    if isinstance(current, list | tuple):
        items = dict(enumerate(current))
    places = {str(place): place for place in items}
    for name, changes in below.items():
        if name not in places:
            raise _unknown(key, name, changes, known + [_join(key, place) for place in places])
        old = items[places[name]]
        kind = int | float if type(old) is int else type_like(old)
        items[places[name]] = _change(old, kind, changes, _join(key, name), known)
    changed = items if isinstance(current, Mapping) else type(current)(items.values())
    if children(current) is not None:
        return changed
    return _set(current, annotation, params.plain(changed), key, nested=False)


def _group_type(annotation: Any) -> type | None:
    groups = [kind for kind in alternatives(annotation) if dataclasses.is_dataclass(kind)]
    return groups[0] if len(groups) == 1 and isinstance(groups[0], type) else None


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.init and field.default is field.default_factory is dataclasses.MISSING


def _unknown(key: str, name: str, changes: _Changes, known: list[str]) -> UsageError:
    full = _join(_join(key, name), changes[0][0])
    same_ending = [other for other in known if other.endswith(f".{full}")]
    hint = f" Did you mean {same_ending[0]}?" if same_ending else suggest(full, known)
    return UsageError(f"There is no parameter {full}.{hint}")


def _join(key: str, name: str) -> str:
    return f"{key}.{name}" if key and name else key or name
