"""The tags that name a stored value's type, and how each value is rebuilt. `values` writes them.

torch is imported only for a value of its own, so that a checkpoint can be listed without it.
"""

from __future__ import annotations

import base64
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

NUMPY_DTYPE = re.compile(r"[<>|][biufcSUMm][0-9]{1,7}(\[[0-9]*[A-Za-z]{1,2}\])?")

MAPPINGS: dict[str, Callable[[], Any]] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "defaultdict": defaultdict,
    **{
        f"defaultdict_{kind.__name__}": (lambda kind=kind: defaultdict(kind))
        for kind in (int, float, list, dict, set)
    },
}
"""By its tag, a function that makes an empty mapping of each type."""


def numpy_dtype(text: Any) -> np.dtype[Any]:
    """Returns the dtype of a stored type string, such as "<f4".

    Raises ValueError for all but fixed-size scalars, since an object's bytes would be a pointer.
    """
    if not NUMPY_DTYPE.fullmatch(text):
        raise ValueError(text)
    return np.dtype(str(text))


def _decode_bytes(text: Any) -> bytes:
    return base64.b64decode(text, validate=True)


def _decode_dtype(name: Any) -> torch.dtype:
    import torch

    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(name)
    return dtype


def _decode_device(name: Any) -> torch.device:
    import torch

    try:
        return torch.device(str(name))
    except RuntimeError:
        raise ValueError(name) from None


def _size_of(numbers: list[Any]) -> torch.Size:
    import torch

    return torch.Size(numbers)


COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": _size_of,
}
"""By its tag, the function that makes a collection of its elements."""
DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "text": lambda text: _decode_bytes(text).decode(errors="surrogatepass"),
    "complex": lambda pair: complex(float(pair[0]), float(pair[1])),
    "bytes": _decode_bytes,
    "bytearray": lambda text: bytearray(_decode_bytes(text)),
    "range": lambda bounds: range(*(int(bound, 16) for bound in bounds)),
    "path": Path,
    "dtype": _decode_dtype,
    "device": _decode_device,
    "numpy_scalar": lambda pair: np.frombuffer(_decode_bytes(pair[1]), numpy_dtype(pair[0]))[0],
}
"""By its tag, the function that rebuilds a value from a node's content."""
