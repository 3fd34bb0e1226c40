"""Applies overrides, such as `task.lr=1e-3`, to an experiment's nested frozen dataclasses.

Flags, parameter files, recorded overrides and studies all come through `override`, so they share
its checks and messages. The first half of this module finds a key's field. The second converts the
value to that field's type, with pydantic.
"""

from __future__ import annotations

import collections.abc
import dataclasses
import json
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from milepost.errors import UsageError, suggest
from milepost.experiment.config import params
from milepost.experiment.config.params import children, is_group
from milepost.experiment.config.params_file import Unquoted, parse
from milepost.scrubbing import has_mask, hide_refused, quoted, without_secrets
from milepost.storage import locate

T = TypeVar("T")


def override(root: T, changes: Mapping[str, Any], origin: str = "") -> T:
    """Returns a copy of `root` with the changes, whose keys may be dotted, nested or both.

    Raises UsageError for an unknown key or a wrong value. Its message begins with `origin`, which
    says where the changes come from.
    """
    try:
        changed: T = _change(root, Any, list(changes.items()), "", list(params.flatten(root)))
    except UsageError as error:
        raise UsageError(f"{origin}: {error}" if origin else str(error)) from None
    return changed


_Changes = list[tuple[str, Any]]
"""Keys below some value; the empty key is the value itself."""


def _change(current: Any, annotation: Any, changes: _Changes, key: str, known: list[str]) -> Any:
    """Returns `current`, the value at `key`, with the changes to it and below it.

    `known` has the keys to suggest for a misspelt one.
    """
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
    """Splits changes into new values for the key itself, and changes for each of its children."""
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
    """Returns the value that replaces `current`, which is `current` itself if they are the same."""
    if isinstance(value, str) and value.startswith("<"):
        if params.listed(params.flatten(current, key).get(key), key) == value:
            return current  # Code or a huge value, as `params.txt` names it.
        if value.startswith(params.ABRIDGED):
            raise UsageError(
                f"{key} was too long to list, and has another value in this experiment. "
                "The run's run.json has all of it."
            )
    if nested and type(None) not in _alternatives(annotation):
        if value == "":  # A heading in a file, with all its lines commented out.
            return current
        example = next((name for name in params.flatten(current, key) if name != key), None)
        hint = f" Set one of its fields, such as {example}." if example else ""
        if isinstance(value, Unquoted) and ":" in value:  # YAML reads `lr:1` as one word.
            hint += " In YAML, a key needs an ordinary space after its colon."
        raise UsageError(f"{key} isn't a single value.{hint}")
    try:
        new = _coerce(value, annotation)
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
    """Returns a dataclass with these fields changed. It makes one where there was none."""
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
        kind = _field_type(group_type, name, old)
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
    """Returns the default for one of two alternative fields, where the other is being set."""
    unset = [name for name in either if params.plain(values.get(name)) is None]
    is_one_set = len(unset) < len(either)
    return {name: getattr(group_type, name) for name in unset if is_one_set or name in values}


def _change_items(
    current: Any, annotation: Any, below: dict[str, _Changes], key: str, known: list[str]
) -> Any:
    """Returns a list, tuple or dict with these of its existing items changed."""
    items = dict(current) if isinstance(current, Mapping) else {}
    if isinstance(current, list | tuple):
        items = dict(enumerate(current))
    places = {str(place): place for place in items}
    for name, changes in below.items():
        if name not in places:
            raise _unknown(key, name, changes, known + [_join(key, place) for place in places])
        old = items[places[name]]
        kind = int | float if type(old) is int else _type_like(old)
        items[places[name]] = _change(old, kind, changes, _join(key, name), known)
    changed = items if isinstance(current, Mapping) else type(current)(items.values())
    if children(current) is not None:
        return changed
    return _set(current, annotation, params.plain(changed), key, nested=False)


def _group_type(annotation: Any) -> type | None:
    groups = [kind for kind in _alternatives(annotation) if dataclasses.is_dataclass(kind)]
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


_NONES = {"", "~", "null", "none"}
_BOOLS = {"true": True, "false": False}
_LOOSE_BOOLS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
_NUMBER = re.compile(
    r"[-+]?(([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(e[-+]?[0-9]+)?|\.?inf|infinity)"
)


def _field_type(group_type: type, name: str, current: Any) -> Any:
    """Returns a field's annotation, or else the type of its current value.

    Each is resolved alone, so an annotation that only type checkers can see spoils no other.
    """
    for owner in group_type.__mro__:
        if name in (annotations := getattr(owner, "__annotations__", {})):
            holder = type("Holder", (), {"__annotations__": {name: annotations[name]}})
            scope = vars(sys.modules[owner.__module__]) if owner.__module__ in sys.modules else {}
            with suppress(NameError, TypeError, AttributeError):
                return typing.get_type_hints(holder, dict(scope), include_extras=True)[name]
            break
    return _type_like(current)


def _type_like(value: Any) -> Any:
    return type(value) if type(value) in (bool, int, float, str, tuple, list, dict) else Any


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _coerce(value: Any, annotation: Any) -> Any:
    """Converts a value to this type, strictly: `true` is no number, and 1.5 is no count.

    Raises ValueError with the cause.
    """
    choices = [choice for choice in _alternatives(annotation) if _is_data(choice)]
    try:
        union: Any = typing.Union[tuple(choices)]  # noqa: UP007
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(union)
    except (pydantic.PydanticUserError, TypeError):
        raise ValueError("it is code, and can only be changed in the experiment's file") from None
    causes: list[str] = []
    for interpretation in _interpretations(value):
        try:
            return _absolute(
                adapter.validate_json(json.dumps(interpretation, default=os.fspath), strict=True)
            )
        except pydantic.ValidationError as error:
            causes = causes or [problem["msg"].removeprefix("Input ") for problem in error.errors()]
    raise ValueError(f"{quoted(value)} " + ", or ".join(dict.fromkeys(causes)))


def _is_data(choice: Any) -> bool:
    origin = typing.get_origin(choice) or choice
    if origin in (collections.abc.Callable, type):
        return False
    return not (isinstance(choice, type) and hasattr(choice, "__dataclass_fields__"))


def _absolute(value: Any) -> Any:
    """Makes each `Path` absolute, so that it means the same to every job, wherever that starts."""
    if isinstance(value, Path):
        return Path(os.path.abspath(value.expanduser()))
    if type(value) in (list, tuple):
        return type(value)(map(_absolute, value))
    return value


def _interpretations(value: Any) -> Iterator[Any]:
    """Yields what the user may have meant by a value, the likeliest first."""
    forms = [value]
    if isinstance(value, Unquoted) and value.lower() not in _NONES:
        with suppress(ValueError):
            if value.startswith(("[", "{")):
                forms.insert(0, parse(value))
            elif value.startswith("("):
                forms.append(parse(value.replace("(", "[").replace(")", "]")))
            else:
                forms.append(parse(f"[{value}]"))
    for form in forms:
        for read in (_literal, str, _whole_number, _loose_bool):
            yield _with_words(form, read)
    yield _with_words(value, _quoted_number, str)


def _with_words(value: Any, read: Callable[[str], Any], kind: type[str] = Unquoted) -> Any:
    if isinstance(value, dict):
        return {key: _with_words(item, read, kind) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_words(item, read, kind) for item in value]
    return read(value) if isinstance(value, kind) else value


def _literal(word: str) -> Any:
    lower = word.lower()
    if lower in _NONES:
        return None
    if _NUMBER.fullmatch(lower):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(lower.replace(".inf", "inf"))
    return _BOOLS.get(lower, str(word))


def _whole_number(word: str) -> Any:
    value = _literal(word)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _quoted_number(text: str) -> Any:
    """Reads a number or a bool in spite of its quotes, which spreadsheets and templates add."""
    value = _whole_number(text)
    return text if value is None else value


def _loose_bool(word: str) -> Any:
    return _LOOSE_BOOLS.get(word.lower(), _literal(word))
