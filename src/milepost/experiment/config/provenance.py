"""Tracks where an experiment comes from, so that every job can load the same one.

An experiment's `Origin` is a source that can be imported, plus the overrides applied since. Change
an experiment through `with_overrides`, which keeps that up to date.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import xxhash

from milepost.errors import UsageError, require, suggest
from milepost.experiment.config import blueprint, params, secrets
from milepost.experiment.config.blueprint import NotImportableError, ObjectBuilder
from milepost.experiment.config.overrides import override
from milepost.experiment.experiment import Experiment, SummedSteps
from milepost.runtime.callers import is_users_module
from milepost.scrubbing import remember
from milepost.storage import locate

BUILT_IN = {
    "charlm": ("milepost.recipes.charlm", "experiment"),
    "charlm-grow": ("milepost.recipes.charlm_grow", "experiment"),
    "punctuator": ("milepost.recipes.punctuator", "experiment"),
}


@dataclass(frozen=True)
class Origin:
    """All that another process needs to load an experiment."""

    source: dict[str, Any]
    """A built-in name, a reference to a module's attribute, or a blueprint."""
    overrides: dict[str, Any] = field(default_factory=dict)
    overridden: dict[str, Any] = field(default_factory=dict)
    """The source's own values for those keys."""


def parse_name(name: str) -> dict[str, Any]:
    """Returns the source for a built-in name, `file.py`, `file.py:name` or `module:name`.

    It imports nothing. Raises UsageError if the name has none of these forms.
    """
    if name in BUILT_IN:
        return {"built_in": name}
    place, colon, attribute = name.rpartition(":")
    if not colon or not attribute.isidentifier():
        place, attribute = name, "experiment"
    if place.endswith(".py"):
        return {"code": {"file": locate(place).address, "name": attribute}}
    require(
        all(part.isidentifier() for part in place.split(".")) and (colon or "." in place),
        f"There is no experiment {name!r}.{suggest(name, BUILT_IN)} Give one of "
        f"{', '.join(BUILT_IN)}, or file.py, file.py:name or module:name.",
    )
    return {"code": {"module": place, "path": os.getcwd(), "name": attribute}}


def load(source: dict[str, Any], recorded: Mapping[str, Any] | None = None) -> Experiment:
    """Imports the experiment, and applies the overrides that a run has recorded."""
    node = secrets.fill_from_environment(source)
    if name := source.get("built_in"):
        require(name in BUILT_IN, f"This Milepost has no built-in experiment {name!r}.")
        node = {"code": dict(zip(("module", "name"), BUILT_IN[name], strict=True))}
    experiment = ObjectBuilder().build(node)
    require(
        isinstance(experiment, Experiment),
        f"{node.get('code', {}).get('name')} must be an Experiment, not {experiment!r:.80}.",
    )
    base = _set_origin(dataclasses.replace(experiment), Origin(source))
    loaded = with_overrides(base, recorded or {}, "The run's recorded overrides")
    remember(params.flatten(loaded))
    return loaded


def with_overrides(
    experiment: Experiment, changes: Mapping[str, Any], where: str = ""
) -> Experiment:
    """Returns the experiment with the changes, which its origin then includes.

    Raises UsageError for a wrong one. The message begins with `where`.
    """
    if not changes:
        return experiment
    remember(dict(changes))
    return derived(experiment, override(experiment, changes, where), changes)


def derived(before: Experiment, after: Experiment, explicit: Iterable[str] = ()) -> Experiment:
    """Returns `after`, with `before`'s origin and the overrides that lead from one to the other.

    `explicit` names keys that count as overridden even if their values are unchanged. If `before`
    can't be imported, or overrides can't express the difference, `after` is returned as it is.
    """
    require(
        isinstance(after, Experiment), f"An override must give an Experiment, not {after!r:.80}."
    )
    if after is before:
        return after
    origin = before.origin or origin_of(before)
    if isinstance(origin, NotImportableError):
        return after
    old, new = params.flatten(before), params.flatten(after)
    changed = {key for key in new if key not in old or not params.same(old[key], new[key])}
    keys = changed | {*origin.overrides, *explicit}
    if isinstance(after.steps, SummedSteps):
        keys.discard("steps")
    if any(key.startswith("save.") for key in keys):
        keys |= {"save.steps", "save.seconds"}
    if not explicit and not _overrides_suffice(before, {key: new[key] for key in changed}, new):
        return after  # More than parameters has changed, which only a blueprint can record.
    overrides = {key: value for key, value in new.items() if key in keys}
    overridden = {key: origin.overridden.get(key, old.get(key)) for key in overrides}
    return _set_origin(dataclasses.replace(after), Origin(origin.source, overrides, overridden))


def origin_of(experiment: Experiment) -> Origin | NotImportableError:
    """Returns how another process gets this experiment, or else the error that says why none can.

    That is the origin which it was loaded with, a blueprint, or a module attribute that holds it.
    """
    if isinstance(experiment.origin, Origin):
        return experiment.origin
    try:
        return Origin(blueprint.describe(experiment))
    except NotImportableError as reason:
        for module in list(sys.modules.values()):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if value is experiment:
                    with suppress(NotImportableError):
                        return Origin({"code": blueprint.reference(module, name)})
        return reason


def kept_local(experiment: Experiment) -> Experiment:
    """Returns the experiment with no mirror and no trackers, for `milepost check`."""
    return with_overrides(experiment, {"mirror": None, "log.to": []})


def source_hash(experiment: Experiment) -> str:
    """Returns a hash of the experiment's file, and of the user's modules that its tasks rely on."""
    classes = {cls for task in experiment.all_tasks for cls in type(task).__mro__}
    paths = {getattr(module, "__file__", None) for module in _modules_behind(classes)}
    if experiment.origin:
        paths.add(experiment.origin.source.get("code", {}).get("file"))
    hashes = set()
    for path in filter(None, paths):
        with suppress(OSError):
            hashes.add(xxhash.xxh3_64_hexdigest(locate(path).read()))
    for cls in classes:  # A notebook has no file.
        if cls.__module__ == "__main__" and not hasattr(sys.modules["__main__"], "__file__"):
            codes = (member.__code__ for member in vars(cls).values() if inspect.isfunction(member))
            hashes |= {repr((code.co_code, code.co_names, code.co_consts)) for code in codes}
    return xxhash.xxh3_64_hexdigest(" ".join(sorted(hashes)).encode())


def _modules_behind(classes: Iterable[type]) -> list[ModuleType]:
    """The user's modules that define these classes, and those from which they import."""
    found: dict[str, ModuleType] = {}
    for name in (names := [cls.__module__ for cls in classes]):
        if name in sys.modules and name not in found and is_users_module(name):
            found[name] = module = sys.modules[name]
            for value in list(vars(module).values()):
                if inspect.isfunction(value) or inspect.isclass(value):
                    names.append(str(value.__module__))
                elif inspect.ismodule(value) and not hasattr(module, "__path__"):
                    names.append(value.__name__)  # A package also has whatever others import.
    return list(found.values())


def _overrides_suffice(before: Experiment, changes: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Whether applying `changes` to `before` gives the parameters in `wanted`."""
    try:
        return params.to_text(params.flatten(override(before, changes))) == params.to_text(wanted)
    except UsageError:
        return False


def _set_origin(experiment: Experiment, origin: Origin) -> Experiment:
    object.__setattr__(experiment, "origin", origin)
    return experiment
