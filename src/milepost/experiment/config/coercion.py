"""Gives a value the type of its field."""

from __future__ import annotations

import collections.abc
import json
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic

from milepost.experiment.config.params_file import Unquoted, parse
from milepost.scrubbing import quoted

_NOTHING = {"", "~", "null", "none"}
_TRUTHS = {"true": True, "false": False}
_LOOSE_TRUTHS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
_NUMBER = re.compile(
    r"[-+]?(([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(e[-+]?[0-9]+)?|\.?inf|infinity)"
)


def field_type(group_type: type, name: str, current: Any) -> Any:
    """Resolved one by one, so an annotation that only type checkers can see spoils no other."""
    for owner in group_type.__mro__:
        if name in (annotations := getattr(owner, "__annotations__", {})):
            holder = type("Holder", (), {"__annotations__": {name: annotations[name]}})
            scope = vars(sys.modules[owner.__module__]) if owner.__module__ in sys.modules else {}
            with suppress(NameError, TypeError, AttributeError):
                return typing.get_type_hints(holder, dict(scope), include_extras=True)[name]
            break
    return type_like(current)


def type_like(value: Any) -> Any:
    return type(value) if type(value) in (bool, int, float, str, tuple, list, dict) else Any


def alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def coerce(value: Any, annotation: Any) -> Any:
    """Raises ValueError with the cause. It is strict: `true` is no number, nor 1.5 a count."""
    choices = [choice for choice in alternatives(annotation) if _is_data(choice)]
    try:
        union: Any = typing.Union[tuple(choices)]  # noqa: UP007
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(union)
    except (pydantic.PydanticUserError, TypeError):
        raise ValueError("it is code, and can only be changed in the experiment's file") from None
    causes: list[str] = []
    for reading in _readings(value):
        try:
            return _absolute(
                adapter.validate_json(json.dumps(reading, default=os.fspath), strict=True)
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
    """A path means the same to every job, wherever that starts."""
    if isinstance(value, Path):
        return Path(os.path.abspath(value.expanduser()))
    if type(value) in (list, tuple):
        return type(value)(map(_absolute, value))
    return value


def _readings(value: Any) -> Iterator[Any]:
    """What the user may have meant, the likeliest first."""
    forms = [value]
    if isinstance(value, Unquoted) and value.lower() not in _NOTHING:
        with suppress(ValueError):
            if value.startswith(("[", "{")):
                forms.insert(0, parse(value))
            elif value.startswith("("):
                forms.append(parse(value.replace("(", "[").replace(")", "]")))
            else:
                forms.append(parse(f"[{value}]"))
    for form in forms:
        for read in (_literal, str, _whole, _loose_truth):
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
    if lower in _NOTHING:
        return None
    if _NUMBER.fullmatch(lower):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(lower.replace(".inf", "inf"))
    return _TRUTHS.get(lower, str(word))


def _whole(word: str) -> Any:
    value = _literal(word)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _quoted_number(text: str) -> Any:
    """As spreadsheets and templates write them."""
    value = _whole(text)
    return text if value is None else value


def _loose_truth(word: str) -> Any:
    return _LOOSE_TRUTHS.get(word.lower(), _literal(word))
