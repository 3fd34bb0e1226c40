"""Turns samples into bytes and back, without pickle.

A shuffle buffer holds its samples in this form, so that a save only has to join them.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from milepost.errors import UsageError

_PLAIN = frozenset([str, int, float, bool, type(None)])
_LENGTH = struct.Struct("<Q")


def pack(sample: Any) -> bytes:
    """Returns a sample as the length of a JSON outline, that outline, and the raw data in it.

    Raises UsageError for anything but tensors, arrays, bytes, text and numbers, in dicts, lists and
    tuples.
    """
    data = bytearray()

    def span(raw: Any) -> list[int]:
        start = len(data)
        data.extend(raw)
        return [start, len(data)]

    def outline(value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN or (kind is list and _PLAIN.issuperset(map(type, value))):
            return value
        if kind in (list, tuple):
            return {kind.__name__: list(map(outline, value))}
        if isinstance(value, Mapping):
            return {"dict": [[outline(key), outline(item)] for key, item in value.items()]}
        if kind is bytes:
            return {"bytes": span(value)}
        if kind is torch.Tensor and value.layout is torch.strided and value.is_cpu:
            dense = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
            dtype = str(value.dtype).removeprefix("torch.")
            return {"tensor": [dtype, value.shape, span(dense.view(torch.uint8).numpy().data)]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return {tag: [value.dtype.str, value.shape, span(value.tobytes())]}
        raise UsageError(
            f"A shuffle buffer is saved in checkpoints, and can't hold a {kind.__name__}. Have the "
            "stream give tensors, arrays, bytes, text and numbers, in dicts, lists and tuples. "
            "The Loader's collate can make anything else of them."
        )

    text = json.dumps(outline(sample), separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(text)), text, data])


def unpack(packed: bytes) -> Any:
    """Rebuilds the sample that `pack` was given. Any mapping comes back as a dict."""
    start = _LENGTH.size + _LENGTH.unpack_from(packed)[0]
    data = memoryview(packed)[start:]

    def build(node: dict[str, Any]) -> Any:
        ((tag, content),) = node.items()
        if tag in ("list", "tuple", "dict"):
            return {"list": list, "tuple": tuple, "dict": dict}[tag](content)
        if tag == "bytes":
            return bytes(data[slice(*content)])
        dtype, shape, span = content
        raw = data[slice(*span)]
        if tag == "tensor":
            flat = torch.empty(int(np.prod(shape)), dtype=getattr(torch, dtype))
            flat.view(torch.uint8).numpy().data[:] = raw
            return flat.view(shape)
        array = np.ndarray(shape, dtype, bytearray(raw))
        return array if tag == "array" else array[()]

    return json.loads(packed[_LENGTH.size : start], object_hook=build)
