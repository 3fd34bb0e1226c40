"""Turns everyday objects, such as dataclasses, enums and generators, into plain data and back.

Each has a *kind*, which is stored in a note beside its data. A checkpoint names no code to import
or run. The standard types are rebuilt from the fixed lists here, and a user's class only where it
has been imported already.

A *plain object* is any other instance whose whole state is its attributes, such as a replay buffer
or a gymnasium environment. What it holds besides data, such as functions and files, is *left out*,
and a restore leaves the live object's own in place.
"""

import argparse
import dataclasses
import datetime
import enum
import functools
import io
import random
import sys
import types
import zoneinfo
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader, Dataset

from milepost.checkpoint.format.notes import Note
from milepost.scrubbing import without_secrets

GENERATORS = ("torch_generator", "numpy_generator", "bit_generator", "random_state", "random")
RECORDS = ("namespace", "simple_namespace", "dataclass", "object")
"""The kinds whose attributes are stored as a dict."""
OF_USERS = ("dataclass", "object", "enum", "named_tuple")
"""The kinds whose class is the user's own."""
MUTABLE = (*GENERATORS, *RECORDS, "omegaconf")
"""The kinds that a restore changes in place."""
KINDS = (*MUTABLE, "enum", "named_tuple", "datetime", "date", "time", "timedelta", "version")

T = TypeVar("T")
_by_class: Callable[[Callable[[type], T]], Callable[[type], T]] = functools.lru_cache(maxsize=1024)

_IMMUTABLE_TYPE = 1 << 8
_INTERFACES = frozenset(["abc", "typing", "collections.abc"])
_HANDLES = tuple(
    f"{package}."
    for package in (
        *sys.stdlib_module_names - {"__main__"},
        *("accelerate", "aiohttp", "botocore", "datasets", "fsspec", "h5py", "httpx", "matplotlib"),
        *("milepost", "mlflow", "pandas", "requests", "rich", "tensorboard", "tensorboardX"),
        *("torch.cuda", "torch.distributed", "torch.profiler", "torch.utils.tensorboard", "tqdm"),
        *("transformers", "wandb", "lightning", "pytorch_lightning"),
    )
)
"""The packages whose objects stand for something outside the process, or hold no training state."""

_BY_TYPE: dict[type, str] = {
    torch.Generator: "torch_generator",
    np.random.Generator: "numpy_generator",
    np.random.RandomState: "random_state",
    random.Random: "random",
    argparse.Namespace: "namespace",
    types.SimpleNamespace: "simple_namespace",
    datetime.datetime: "datetime",
    datetime.date: "date",
    datetime.time: "time",
    datetime.timedelta: "timedelta",
    TorchVersion: "version",
}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def kind_of(value: Any) -> str | None:
    """Returns which of `KINDS` a value is, or None if it is none of them."""
    if kind := _BY_TYPE.get(type(value)):
        return kind
    if isinstance(value, enum.Enum):
        return "enum"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "named_tuple"
    if dataclasses.is_dataclass(value) and not isinstance(value, type | dict):
        return "dataclass"
    if type(value) in _BIT_GENERATORS.values():
        return "bit_generator"
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return "omegaconf"
    return "object" if is_plain_class(type(value)) else None


class Attributes:
    """A plain object for Milepost to hang other objects' attributes on, to have them saved."""


@_by_class
def is_plain_class(cls: type) -> bool:
    """Whether attributes are all that its instances have, and they aren't handles of any kind."""
    bases = [base for base in cls.__mro__[:-1] if base.__module__ not in _INTERFACES]
    is_plain = bool(bases) and all(map(_is_python, bases)) and not issubclass(cls, DataLoader)
    is_handle = any(f"{base.__module__}.".startswith(_HANDLES) for base in bases)
    return cls is Attributes or (is_plain and not is_handle)


def _is_python(cls: type) -> bool:
    """A class that is written in C is immutable, or has a builtin `__new__`."""
    is_builtin = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return not (is_builtin or cls.__flags__ & _IMMUTABLE_TYPE)


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns an object's attributes by name, those in slots included, without calling its code."""
    found = dict(getattr(value, "__dict__", ())) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)):
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@_by_class
def _slots(cls: type) -> list[tuple[str, Any]]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [item for item in members if isinstance(item[1], types.MemberDescriptorType)]


def _saved_attributes(value: Any) -> dict[str, Any]:
    """A dataset and a mapped file are inputs, and a credential is the script's to give again."""
    return {
        name: item
        for name, item in attributes_of(value).items()
        if not isinstance(item, Dataset | np.memmap)
        and not (type(item) is str and without_secrets(item, name) != item)
    }


def holds_position(value: Any) -> bool:
    """Whether it is an iterator, and not a file. To leave one out would lose its position."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def note_of(value: Any, kind: str) -> Note:
    """Returns the note on an object: what `rebuild` needs to know besides its plain data."""
    note: Note = {"type": kind}
    if kind in OF_USERS:
        note |= {"class": type(value).__qualname__, "module": type(value).__module__}
    if kind == "enum":
        note["name"] = value.name
    elif kind == "named_tuple":
        note["fields"] = list(value._fields)
    elif kind == "torch_generator":
        note["device"] = str(value.device)
    elif kind in ("datetime", "time") and isinstance(value.tzinfo, zoneinfo.ZoneInfo):
        note["zone"] = value.tzinfo.key
    return note


def plain_data(value: Any, kind: str) -> Any:
    """Returns an object's data, one level deep: a record's attributes may be objects again."""
    match kind:
        case "torch_generator":
            return value.get_state()
        case "numpy_generator":
            return value.bit_generator.state
        case "bit_generator":
            return value.state
        case "random_state":
            return value.get_state(legacy=False)
        case "random":
            return value.getstate()
        case "namespace" | "simple_namespace":
            return dict(vars(value))
        case "dataclass":
            names = [f.name for f in dataclasses.fields(value) if hasattr(value, f.name)]
            return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
        case "object":
            return _saved_attributes(value)
        case "omegaconf":
            return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
        case "enum":
            is_simple = type(value.value) in (bool, int, float, str)
            return value.value if is_simple else value.name
        case "named_tuple":
            return tuple(value)
        case "timedelta":
            return value.total_seconds()
        case "version":
            return str(value)
    return value.isoformat()


def rebuild(note: Note, data: Any, users_class: Any = None) -> Any:
    """Returns a new object from its note and its data.

    `users_class` is the class for a kind in `OF_USERS`, and `OmegaConf` for a config. Raises a
    LookupError, TypeError or ValueError where the data doesn't fit.
    """
    match kind := note["type"]:
        case "torch_generator":
            value: Any = torch.Generator(note["device"])
        case "numpy_generator":
            value = np.random.Generator(_BIT_GENERATORS[data["bit_generator"]]())
        case "bit_generator":
            value = _BIT_GENERATORS[data["bit_generator"]]()
        case "random_state":
            value = np.random.RandomState(_BIT_GENERATORS[data["bit_generator"]]())
        case "random":
            value = random.Random()
        case "namespace":
            value = argparse.Namespace()
        case "simple_namespace":
            value = types.SimpleNamespace()
        case "dataclass" | "object":
            value = blank(users_class)
        case "omegaconf":
            return users_class.create(data)
        case _:
            return _rebuild_immutable(note, data, users_class)
    fill(value, kind, data)
    return value


def blank(cls: Any) -> Any:
    """Returns an instance without attributes. None of the class's code runs, now or at its end."""
    if hasattr(cls, "__del__"):
        raise TypeError(f"a {cls.__name__} has to be made by the script")
    return object.__new__(cls)


def _rebuild_immutable(note: Note, data: Any, users_class: Any) -> Any:
    match note["type"]:
        case "enum":
            members = users_class.__members__  # A combination of flags isn't among them.
            return members[note["name"]] if note["name"] in members else users_class(data)
        case "named_tuple":
            return users_class(**dict(zip(note["fields"], data, strict=True)))
        case "timedelta":
            return datetime.timedelta(seconds=data)
        case "version":
            return TorchVersion(data)
        case "date":
            return datetime.date.fromisoformat(data)
    zone = zoneinfo.ZoneInfo(note["zone"]) if note.get("zone") else None
    if note["type"] == "time":
        time = datetime.time.fromisoformat(data)
        return time.replace(tzinfo=zone) if zone else time
    moment = datetime.datetime.fromisoformat(data)
    return moment.astimezone(zone) if zone else moment


def fill(live: Any, kind: str, data: Any) -> None:
    """Gives an object of one of the `MUTABLE` kinds this plain data, in place."""
    if kind in ("torch_generator", "random_state"):
        live.set_state(data)
    elif kind == "numpy_generator":
        live.bit_generator.state = data
    elif kind == "bit_generator":
        live.state = data
    elif kind == "random":
        live.setstate(data)
    elif kind == "omegaconf":
        omegaconf = sys.modules["omegaconf"]
        with omegaconf.read_write(live), omegaconf.open_dict(live):
            _fill_config(live, plain_data(live, kind), data)
    else:  # An attribute that the class has gained since the save keeps its value.
        for name, value in data.items():
            set_attribute(live, name, value)


def set_attribute(live: Any, name: str, value: Any) -> None:
    """Sets an attribute as `attributes_of` found it, past any property or `__setattr__`."""
    if slot := dict(_slots(type(live))).get(name):
        slot.__set__(live, value)
    else:
        vars(live)[name] = value


def _fill_config(live: Any, before: Any, data: Any) -> None:
    """Only what differs is assigned, so that a nested config that the user holds stays in it."""
    if isinstance(data, list):
        if before != data:
            live.clear()
            live.extend(data)
        return
    for key in before.keys() - data.keys():
        del live[key]
    for key, value in data.items():
        if type(value) in (dict, list) and type(before.get(key)) is type(value):
            _fill_config(live[key], before[key], value)
        elif key not in before or before[key] != value:
            live[key] = value
