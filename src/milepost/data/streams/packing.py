"""Turns samples into bytes and back, without pickle.

A shuffle buffer holds its samples in this form, so that a save only has to join them.
"""

import dataclasses
import datetime
import functools
import importlib
import json
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from milepost.device.accelerator import CPU
from milepost.errors import MismatchError, UsageError
from milepost.tensors.raw import is_dense, memory_at

_PLAIN = frozenset([str, int, float, bool, type(None)])
_TIMES = (datetime.datetime, datetime.date, datetime.time)
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_DECODER = json.JSONDecoder()
_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_LENGTH = struct.Struct("<Q")


def pack(sample: Any) -> bytes:
    """Returns a sample as the length of a JSON outline, that outline, and the raw data in it.

    Raises UsageError for anything but tensors, arrays, PIL images, bytes, text, numbers, paths,
    times and enums, in dicts, lists, tuples, sets and dataclasses.
    """
    data = bytearray()
    text = _ENCODER.encode(_outline(sample, data)).encode()
    return b"".join([_LENGTH.pack(len(text)), text, data])


def unpack(packed: bytes) -> Any:
    """Rebuilds the sample that `pack` was given. Any mapping comes back as a dict."""
    start = _LENGTH.size + _LENGTH.unpack_from(packed)[0]
    outline = _DECODER.raw_decode(packed[_LENGTH.size : start].decode())[0]
    return _build(outline, memoryview(packed)[start:])


def _outline(value: Any, data: bytearray) -> Any:
    """Describes a value in JSON's types, and appends what is raw in it to `data`."""
    kind = type(value)
    if kind in _PLAIN or (kind is list and _PLAIN.issuperset(map(type, value))):
        return value
    if kind is torch.Tensor and value.layout is torch.strided and value.is_cpu:
        dense = value if is_dense(value) else value.resolve_conj().resolve_neg().contiguous()
        span = _append(data, memory_at(dense.data_ptr(), dense.nbytes))
        return {"tensor": [str(value.dtype).removeprefix("torch."), [*value.shape], span]}
    if kind in (list, tuple, set):
        return {kind.__name__: [_outline(item, data) for item in value]}
    if kind is dict or isinstance(value, Mapping):
        return {"dict": [[_outline(k, data), _outline(v, data)] for k, v in value.items()]}
    if kind is bytes:
        return {"bytes": _append(data, value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.dtype.str, value.shape, _append(data, value.tobytes())]}
    if issubclass(kind, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        pixels, info = _append(data, value.tobytes()), []
        for key, item in value.info.items():  # It has the transparency and the orientation.
            with suppress(UsageError):
                info.append([_outline(key, data), _outline(item, data)])
        palette = value.palette and [value.getpalette(value.palette.mode), value.palette.mode]
        return {"image": [value.mode, value.size, pixels, palette, {"dict": info}]}
    name = kind.__module__, kind.__qualname__
    if (content := _content(value)) is not None and _class(*name) is kind:
        return {"object": [*name, _outline(content, data)]}
    raise UsageError(
        f"A shuffle buffer is saved in checkpoints, and can't hold a {kind.__name__}. Have the "
        "stream give tensors, arrays, images, bytes, text and numbers, in dicts, lists, tuples "
        "and a module's dataclasses. The Loader's collate can make anything else of them."
    )


def _append(data: bytearray, raw: Any) -> list[int]:
    start = len(data)
    data += raw
    return [start, len(data)]


def _build(outline: Any, data: memoryview) -> Any:
    if type(outline) is not dict:
        return outline
    ((tag, content),) = outline.items()
    if tag == "tensor":
        dtype, shape, (start, end) = content
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=CPU)
        memory_at(tensor.data_ptr(), tensor.nbytes)[:] = data[start:end]
        return tensor
    if tag == "dict":
        return {_build(key, data): _build(item, data) for key, item in content}
    if tag in _CONTAINERS:
        return _CONTAINERS[tag]([_build(item, data) for item in content])
    if tag == "object":
        return _instance(content[0], content[1], _build(content[2], data))
    if tag == "bytes":
        return bytes(data[slice(*content)])
    if tag == "image":
        mode, size, span, palette, info = content
        pixels = bytes(data[slice(*span)])
        image = importlib.import_module("PIL.Image").frombytes(mode, size, pixels)
        if palette:
            image.putpalette(*palette)
        image.info = _build(info, data)
        return image
    dtype, shape, span = content
    array = np.ndarray(shape, dtype, bytearray(data[slice(*span)]))
    return array if tag == "array" else array[()]


def _content(value: Any) -> Any:
    """Returns what `_instance` makes the value of again, or None for a class that it can't."""
    if isinstance(value, Enum):
        return [value.value]
    if isinstance(value, PurePath | Decimal):
        return [str(value)]
    if type(value) is datetime.timedelta:
        return [value.days, value.seconds, value.microseconds]
    if type(value) in _TIMES:
        return value.isoformat()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(value)
    if dataclasses.is_dataclass(type(value)) or type(value) is SimpleNamespace:
        if hasattr(value, "__dict__"):
            return vars(value)
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _class(module: str, name: str) -> Any:
    """Finds a class in a module that has been imported already, or returns None."""
    # A spawned worker knows the script by another name.
    found = sys.modules.get("__main__" if module == "__mp_main__" else module)
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)


def _instance(module: str, name: str, content: Any) -> Any:
    """Calls only the kinds of class that `_content` knows, since a checkpoint names them."""
    if isinstance(kind := _class(module, name), type):
        if kind in _TIMES:
            return kind.fromisoformat(content)
        if issubclass(kind, Enum | PurePath | Decimal) or kind is datetime.timedelta:
            return kind(*content)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return tuple.__new__(kind, content)
        if dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
            value = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            for field, item in content.items():
                object.__setattr__(value, field, item)
            return value
    raise MismatchError(
        f"The saved shuffle buffer holds a {module}.{name}, and the program has no such class. "
        "Import it under that name before you resume."
    )
