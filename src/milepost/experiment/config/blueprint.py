"""Describes a Python object as JSON, a "blueprint", from which another process builds it again.

This is how an experiment that a script has built reaches the run's other jobs, without a pickle. A
blueprint is a plain value, a list, or one of these dicts:

- `{"code": reference}` for something at a module's top level.
- `{"call": reference, "arguments": …, "keywords": …}` for a dataclass, an enum or a partial.
- `{"tuple": …}`, `{"dict": pairs}` or `{"path": …}`.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from milepost.errors import UsageError
from milepost.experiment.config import importing, params
from milepost.experiment.experiment import SummedSteps
from milepost.experiment.stages import CountedSteps
from milepost.experiment.task import Task
from milepost.scrubbing import without_secrets


class NotImportableError(Exception):
    """Something in the object exists in this process alone."""


def reference(module: ModuleType, name: str) -> dict[str, Any]:
    """Returns how another process finds a module's attribute: by file, or by module and folder.

    Raises NotImportableError if the module has no file, as in a notebook.
    """
    path = getattr(module, "__file__", None)
    if module.__name__ == "__main__" or not getattr(module, "__spec__", None):
        if not path or not os.path.isfile(path):
            raise NotImportableError(f"{name} is defined in a notebook or at a prompt")
        return {"file": os.path.abspath(path), "name": name}
    own = module.__name__.partition(".")[0] == "milepost"
    folder = None if own else importing.search_path_of(module)
    installed = folder is None or folder.startswith((sys.prefix, sys.base_prefix))
    return {"module": module.__name__, "path": None if installed else folder, "name": name}


class ObjectBuilder:
    """Builds objects from blueprints. It runs each file that they refer to only once."""

    def __init__(self) -> None:
        self._files: dict[str, ModuleType] = {}

    def _module(self, found_at: dict[str, Any]) -> ModuleType:
        if path := found_at.get("file"):
            module = self._files[path] = self._files.get(path) or importing.import_file(path)
        else:
            module = importing.import_module(found_at["module"], found_at.get("path"))
        return module

    def _import(self, found_at: dict[str, Any]) -> Any:
        module = self._module(found_at)
        try:
            return functools.reduce(getattr, found_at["name"].split("."), module)
        except AttributeError:
            where = found_at.get("file") or module.__name__
            raise UsageError(
                f"{where} defines no {found_at['name']} when it is imported."
            ) from None

    def build(self, node: Any) -> Any:
        """Returns the object that `node` describes. Raises UsageError if its code is gone."""
        if isinstance(node, list):
            return [self.build(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "call" in node:
            keywords = {name: self.build(item) for name, item in node["keywords"].items()}
            return self._import(node["call"])(*self.build(node["arguments"]), **keywords)
        ((kind, content),) = node.items()
        if kind == "code":
            return self._import(content)
        return {"tuple": tuple, "dict": dict, "path": Path}[kind](self.build(content))


def describe(value: Any) -> Any:
    """Returns the blueprint of a value. Raises NotImportableError if it can't have one."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (SummedSteps, CountedSteps):
        return None
    if isinstance(value, Path):
        return {"path": os.path.abspath(value)}
    if kind is list:
        return [describe(item) for item in value]
    if kind is tuple:
        return {"tuple": describe(list(value))}
    if kind is dict:
        return {"dict": [describe(list(pair)) for pair in value.items()]}
    if isinstance(value, enum.Enum):
        return _call(kind, [value.value], {})
    if kind is functools.partial:
        return _call(kind, [value.func, *value.args], value.keywords)
    if params.is_group(value):
        fields = [field for field in dataclasses.fields(value) if field.init]
        given = [field.name for field in fields if not _is_default_secret(field, value)]
        return _call(kind, [], {name: getattr(value, name) for name in given})
    if isinstance(value, Task) and not vars(value) and kind.__init__ is object.__init__:
        return _call(kind, [], {})
    return {"code": _reference_to(value)}


def _is_default_secret(field: dataclasses.Field[Any], group: Any) -> bool:
    """Whether a field holds a secret that is its default.

    A record can't hold a secret, but another process can take this one from the code.
    """
    value = params.plain(getattr(group, field.name))
    if params.same(without_secrets(value, field.name), value):
        return False
    default = field.default
    if field.default_factory is not dataclasses.MISSING:
        with suppress(Exception):  # It may read a variable that isn't set, as it wasn't needed.
            default = field.default_factory()
    return params.same(params.plain(default), value)


def _call(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    described = {name: describe(item) for name, item in keywords.items()}
    return {
        "call": _reference_to(function),
        "arguments": describe(arguments),
        "keywords": described,
    }


def _reference_to(value: Any) -> dict[str, Any]:
    milepost = sys.modules["milepost"]
    name = getattr(value, "__qualname__", None) or str(value).removeprefix("torch.")
    home = sys.modules.get(getattr(value, "__module__", None) or type(value).__module__)
    if home and home.__name__.startswith("milepost.") and getattr(milepost, name, None) is value:
        home = milepost  # Record the public name, since internal modules may move.
    found = functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), home)
    if home is None or found is not value:
        raise NotImportableError(f"{name:.80} isn't defined at the top level of a module")
    return reference(home, name)
