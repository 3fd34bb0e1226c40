"""Turns plain values, such as numbers, bytes and NumPy scalars, into JSON, which `tags` reads back.

A value that JSON lacks becomes an object with one key, its *tag*, which names the type.
`save/capture` walks the containers.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.format.tensor_file import DTYPES
from milepost.checkpoint.state.tags import COLLECTIONS, NUMPY_DTYPE
from milepost.tensors.weights import Metadata

_EXACT_IN_JSON = 1 << 53

COLLECTION_TAGS = {type(make([])): tag for tag, make in COLLECTIONS.items()}
SEQUENCES = (list, tuple, deque)

_MAPPING_TAGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}


def mapping_tag(value: Any) -> str | None:
    """Returns a mapping's tag, or None for a value of any type that isn't in `tags.MAPPINGS`."""
    if type(value) is defaultdict:
        factory = value.default_factory
        if factory is None:
            return "defaultdict"
        return (
            f"defaultdict_{factory.__name__}" if factory in (int, float, list, dict, set) else None
        )
    return _MAPPING_TAGS.get(type(value))


def is_plain_text(text: str) -> bool:
    """Whether JSON can hold this text. It can't hold lone surrogates, which it would pair up."""
    return text.isascii() or not any(0xD800 <= ord(letter) <= 0xDFFF for letter in text)


def metadata_as_json(metadata: Metadata | None) -> Metadata:
    """A state dict's `_metadata` as JSON.

    It holds the modules' versions and, rarely, a hook's own values, of which only simple ones are
    kept.
    """
    return {
        name: {key: value for key, value in entry.items() if _is_json(value)}
        for name, entry in (metadata or {}).items()
    }


def _is_json(value: Any) -> bool:
    if type(value) is dict:  # spectral_norm keeps its version in a nested dict.
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return type(value) in (bool, int, str)


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Whether `numpy_dtype` would accept this dtype back."""
    return dtype.names is None and NUMPY_DTYPE.fullmatch(dtype.str) is not None


def packed(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Returns the array itself where torch can share its memory, and otherwise a copy."""
    array = np.asarray(array)
    # NumPy calls an array contiguous whatever the strides of its axes of length 1.
    odd = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    return array.copy() if odd or not array.flags.carray else array


def tensor_over(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """Returns a tensor that shares a `packed` array's memory.

    For a dtype that torch lacks, it has each element's bytes along a new axis.
    """
    if array.dtype.isnative and array.dtype.name in DTYPES:
        return torch.from_numpy(array.view(array.dtype.name))
    data = array.reshape(-1).view(np.uint8)
    return torch.from_numpy(data.reshape(*array.shape, array.itemsize))


def _encode_bytes(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _encode_float(value: float) -> Node:
    return value if math.isfinite(value) else {"float": str(value)}


def _encode_text(text: str) -> Node:
    if is_plain_text(text):
        return text
    return {"text": _encode_bytes(text.encode(errors="surrogatepass"))}


ENCODERS: dict[type, Callable[[Any], Node]] = {
    type(None): lambda value: value,
    bool: lambda value: value,
    int: lambda value: value if abs(value) < _EXACT_IN_JSON else {"int": hex(value)},
    float: _encode_float,
    str: _encode_text,
    complex: lambda value: {"complex": [repr(value.real), repr(value.imag)]},
    bytes: lambda value: {"bytes": _encode_bytes(value)},
    bytearray: lambda value: {"bytearray": _encode_bytes(value)},
    range: lambda value: {"range": [hex(value.start), hex(value.stop), hex(value.step)]},
    PosixPath: lambda value: {"path": str(value)},
    torch.dtype: lambda value: {"dtype": str(value).removeprefix("torch.")},
    torch.device: lambda value: {"device": str(value)},
}
"""By a value's exact type, the function that returns its node."""


def encode_numpy_scalar(value: np.generic) -> Node:
    """Returns the node of a NumPy scalar, which keeps its dtype and its exact bytes."""
    array = np.asarray(value)
    return {"numpy_scalar": [array.dtype.str, _encode_bytes(array.tobytes())]}
