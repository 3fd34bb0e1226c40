"""Works out the bytes that `torch.save` or safetensors would write, without copying a tensor.

An *image* of such a file is a list of *spans*, each a dense tensor with its offset. Headers and
pickles are spans too, as tensors of bytes. `attachments` writes an image through the ring.
"""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.format.tensor_file import DTYPES
from milepost.tensors import private, raw

_torch_save = torch.save
"""The plug-ins replace that name while a host saves."""
_SAFETENSORS_ORDER = (
    *("U64", "I64", "F64", "C64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16"),
    *("F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL"),
)
"""The library sorts a file's tensors by these dtypes, and then by name."""


class Span(NamedTuple):
    """A dense tensor's bytes, at an offset in a file."""

    offset: int
    tensor: torch.Tensor
    is_literal: bool = False
    """Whether it is a header or the like, and no tensor of the caller's."""


Image = list[Span]
"""The spans that make up a file, in order, without gaps."""


def safetensors_image(tensors: Any, metadata: Mapping[str, str] | None) -> Image | None:
    """Returns what `safetensors.torch.save_file` would write, or None if only that can tell."""
    if not isinstance(tensors, dict) or not all(map(_is_plain, tensors.values())):
        return None
    labels = {key: DTYPES.get(_dtype_name(t), (0, None))[1] for key, t in tensors.items()}
    addresses = [(t.device, t.data_ptr()) for t in tensors.values() if t.numel()]
    if not set(labels.values()) <= set(_SAFETENSORS_ORDER) or len({*addresses}) < len(addresses):
        return None
    entries: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    spans, end = [], 0
    for key in sorted(tensors, key=lambda key: (_SAFETENSORS_ORDER.index(labels[key]), key)):
        spans.append(Span(end, tensor := tensors[key].detach()))
        offsets = [end, end := end + tensor.nbytes]
        entries[key] = {"dtype": labels[key], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    header = _literal(0, len(text).to_bytes(8, "little") + text)
    moved = (Span(offset + len(header.tensor), t) for offset, t, _ in spans if t.numel())
    return [header, *moved]


def torch_image(value: Any) -> Image | None:
    """Returns what `torch.save` would write with its CRCs turned off, or None if it must do so.

    That it must for a tensor without plain memory. Other errors are raised, as it would.
    """
    recorder = _Recorder()
    try:
        storages = _skeleton(value, recorder)
    except RuntimeError:
        return None
    holes = [offset for offset, part in recorder.parts if isinstance(part, int)]
    sizes = [part for _, part in recorder.parts if isinstance(part, int)]
    tensors = [tensor for tensor in storages.values() if tensor.numel()]
    if sizes != [tensor.nbytes for tensor in tensors] or any(t.is_meta for t in tensors):
        return None
    written = (_literal(at, part) for at, part in recorder.parts if not isinstance(part, int))
    return sorted([*written, *map(Span, holes, tensors)], key=lambda span: span.offset)


def spans_in_torch_file(path: str, value: Any) -> list[Span]:
    """Returns where the tensors of `value` lie in the file that `torch.save` has made of it."""
    try:
        storages = _skeleton(value, _Recorder())
        offsets = private.record_offsets(path, [f"data/{key}" for key in storages])
    except RuntimeError:
        return []
    spans = map(Span, offsets, storages.values())
    return [span for span in spans if span.tensor.numel() and not span.tensor.is_meta]


def _skeleton(value: Any, file: _Recorder) -> dict[str, torch.Tensor]:
    """Saves all but the storages' bytes, and returns those as flat tensors, by their keys."""
    storages: dict[str, torch.Tensor] = {}

    class Pickler(pickle.Pickler):
        def __init_subclass__(cls) -> None:
            stock = cls.persistent_id

            def persistent_id(self: Any, item: Any) -> Any:
                if identifier := stock(self, item):
                    storages.setdefault(identifier[2], private.tensor_over_storage(item))
                return identifier

            cls.persistent_id = persistent_id  # type: ignore[method-assign]

    with torch.serialization.skip_data():
        _torch_save(value, file, SimpleNamespace(__name__="pickle", Pickler=Pickler))  # type: ignore[arg-type]
    return storages


class _Recorder:
    """A file that notes what is written to it, and the size of each hole that is left."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, bytearray | int]] = []
        self._size = 0

    def write(self, data: bytes) -> int:
        if not self.parts or isinstance(self.parts[-1][1], int):
            self.parts.append((self._size, bytearray()))
        self.parts[-1][1].extend(data)  # type: ignore[union-attr]
        self._size += len(data)
        return len(data)

    def seek(self, size: int, whence: int) -> None:
        assert whence == io.SEEK_CUR
        self.parts += [(self._size, size)] if size else []
        self._size += size

    def flush(self) -> None:
        pass


def _literal(offset: int, data: bytes | bytearray) -> Span:
    return Span(offset, torch.frombuffer(bytearray(data), dtype=torch.uint8), is_literal=True)


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta
    return is_tensor and value.layout is torch.strided and raw.is_dense(value)


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
