"""Builds and checks the headers of a checkpoint's tensor files, which are plain safetensors.

A header is padded so that the data starts where direct I/O can write it. Dtypes are given by
torch's names for them, such as "bfloat16".
"""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from milepost.storage import ALIGNMENT

Shape = tuple[int, ...]

MAX_HEADER_BYTES = 100_000_000
"""The largest header that the safetensors library reads."""

DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "uint16": (2, "U16"),
    "uint32": (4, "U32"),
    "uint64": (8, "U64"),
    "int8": (1, "I8"),
    "int16": (2, "I16"),
    "int32": (4, "I32"),
    "int64": (8, "I64"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (1, None),
}
"""Each dtype's size and safetensors name. One without a name is stored as its bytes."""


def item_size(dtype: str) -> int:
    """Returns the bytes of one element of this dtype."""
    return DTYPES[dtype][0]


def byte_count(dtype: str, shape: Sequence[int]) -> int:
    """Returns the bytes of a tensor of this dtype and shape."""
    return DTYPES[dtype][0] * math.prod(shape)


def aligned(size: int) -> int:
    """Rounds a size up to the multiple that direct I/O needs."""
    return size + -size % ALIGNMENT


def _entry(dtype: str, shape: Sequence[int], start: int) -> dict[str, Any]:
    size, name = DTYPES[dtype]
    return {
        "dtype": name or "U8",
        "shape": list(shape) if name else [*shape, size],
        "data_offsets": [start, start + byte_count(dtype, shape)],
    }


def build_header(tensors: Iterable[tuple[str, str, Shape]]) -> bytes:
    """Returns the header for (key, dtype, shape) tensors that follow it in order, without gaps."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, dtype, shape in tensors:
        entries[key] = _entry(dtype, shape, start)
        start = entries[key]["data_offsets"][1]
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(aligned(8 + len(text)) - 8)
    return len(text).to_bytes(8, "little") + text


class Header:
    """A header that was read. Creating it raises ValueError unless its tensors fill the file."""

    def __init__(self, data: bytes, file_size: int) -> None:
        if int.from_bytes(data[:8], "little") != len(data) - 8:
            raise ValueError("its header has the wrong length")
        try:
            self._entries = json.loads(data[8:])
            spans = sorted(
                entry["data_offsets"]
                for key, entry in self._entries.items()
                if key != "__metadata__"
            )
            end = 0
            for start, stop in spans:
                if type(start) is not int or type(stop) is not int or not end == start <= stop:
                    raise ValueError
                end = stop
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError("its header is malformed") from None
        if len(data) + end != file_size:
            raise ValueError("its header doesn't account for its size")
        self._size = len(data)

    def find(self, key: str, dtype: str, shape: Sequence[int]) -> int:
        """Returns a tensor's offset in the file. Raises ValueError if it is absent or differs."""
        entry = self._entries.get(key) if key != "__metadata__" else None
        if entry is None or entry != _entry(dtype, shape, entry["data_offsets"][0]):
            raise ValueError(f"its header and the manifest disagree about {key}")
        start: int = entry["data_offsets"][0]
        return self._size + start
