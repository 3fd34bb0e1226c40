"""Reads what `torch.save` writes: a zip of a pickle and raw storages, or the form before torch 1.6.

The pickle refers to each storage by a key. This module finds where the storages lie, and turns the
pickle's calls of `torch._utils._rebuild_…` into `FileTensor`s that point there.
"""

from __future__ import annotations

import functools
import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from milepost.checkpoint.format.tensor_file import DTYPES, Shape, item_size
from milepost.checkpoint.layouts.readers import file_types, limits, opcodes, pickles
from milepost.checkpoint.layouts.readers.file_contents import (
    Extent,
    FileTensor,
    InnerTensors,
    LeftOut,
    SparseTensor,
    check,
    shape_from,
    sizes_from,
)
from milepost.checkpoint.layouts.readers.foreign_files import ForeignFiles, Window
from milepost.checkpoint.layouts.readers.opcodes import Call, name_of
from milepost.checkpoint.load.tensor_reader import dense_strides, span_of

ZIP_MAGIC = b"PK\x03\x04"
_KIND = "a file that torch.save wrote"
OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""The number in the first pickle of the older layout."""
_ENTRY_HEADER = struct.Struct("<4s22xHH")
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class _Storage(NamedTuple):
    start: Callable[[], int]
    size: int
    checksum: int = 0
    """0 where the file has none, as with `torch.serialization.set_crc32_options(False)`."""


def read(files: ForeignFiles, name: str, start: int = 0, size: int | None = None) -> Any:
    """The value that was saved in a file, or in a range of one. No tensor's data is read."""
    with files.opened(name, start, size) as window, files.parsing(name, _KIND):
        if window.read(4) == ZIP_MAGIC:
            recorded, storages = _zipped(files, name, start, window)
        else:
            recorded, storages = _unzipped(window, start, files.budget)
        return _Tensors(files, name, storages).value(recorded)


def _zipped(
    files: ForeignFiles, name: str, start: int, window: Window
) -> tuple[Any, dict[str, _Storage]]:
    """Records the archive's pickle, and lists its storages by key."""

    def data_start(entry: zipfile.ZipInfo) -> int:
        with files.parsing(name, _KIND):
            header = files.read(name, start + entry.header_offset, _ENTRY_HEADER.size)
            magic, *lengths = _ENTRY_HEADER.unpack(header)
            first: int = entry.header_offset + len(header) + sum(lengths)
            check(magic == ZIP_MAGIC and first + entry.file_size <= window.size)
            return start + first

    window.check_read = functools.partial(
        limits.at_most, limit=limits.ZIP_DIRECTORY_BYTES, what="bytes in its zip directory"
    )
    listed = zipfile.ZipFile(window).infolist()
    if kind := file_types.of_archive(entry.filename for entry in listed):
        raise files.unsupported(name, kind)
    entries = {entry.filename.partition("/")[2]: entry for entry in listed}
    check(len(entries) == len(listed))  # Or one entry would hide another.
    if any(e.compress_type for e in listed):
        raise files.unsupported(name, "a compressed archive")
    order = entries.get("byteorder")
    if order and files.read(name, data_start(order), min(order.file_size, 6)) == b"big":
        raise files.unsupported(name, "from a big-endian machine")
    check(all(0 <= e.header_offset <= window.size - e.file_size for e in entries.values()))
    storages = {
        key.removeprefix("data/"): _Storage(functools.partial(data_start, e), e.file_size, e.CRC)
        for key, e in entries.items()
    }
    pickled = entries["data.pkl"]
    with files.opened(name, data_start(pickled), pickled.file_size) as part:
        file = part.buffered()
        recorded = opcodes.record(file, files.budget)
        check(file.tell() == part.size)
        file.seek(0)
        check(pickled.CRC in (0, zlib.crc32(file.read(part.size))))
    return recorded, storages


def _unzipped(window: Window, start: int, budget: limits.Budget) -> tuple[Any, dict[str, _Storage]]:
    """As `_zipped`, for the older form: five pickles, then each storage after its length."""
    file = window.buffered()
    references: list[Any] = []
    magic, _, system, recorded, keys = (opcodes.record(file, budget, references) for _ in range(5))
    check(magic == int.from_bytes(OLD_MAGIC, "little") and system["little_endian"])
    kinds = {_storage_key(pid): pid[1] for pid in references}
    storages = {}
    window.seek(file.tell())
    for key in keys:
        check(type(key) is str)
        (count,) = struct.unpack("<Q", window.read(8))
        size = count * item_size(_dtype_of(kinds.pop(key)) or "")
        storages[key] = _Storage(functools.partial(int, start + window.tell()), size)
        check(window.seek(size, io.SEEK_CUR) <= window.size)
    return recorded, storages


def _storage_key(identifier: Any) -> str:
    """From a persistent id, which is ("storage", its class, key, device, size, and a view)."""
    key: str = identifier[2]
    check(len(identifier) <= 6 and type(key) is str and len(key) <= limits.NAME_LENGTH)
    return key


def _dtype_of(storage_class: Any) -> str | None:
    return _STORAGE_DTYPES.get(name_of(storage_class).rpartition(".")[2].removesuffix("Storage"))


class _Tensors(pickles.Interpreter):
    """An interpreter that also knows the functions with which torch pickles tensors."""

    def __init__(self, files: ForeignFiles, file: str, storages: dict[str, _Storage]) -> None:
        super().__init__(files.budget)
        self._files, self._file, self._storages = files, file, storages
        self._views: dict[Any, FileTensor] = {}

    def _call(self, call: Call) -> Any:
        return self._rebuilt(call.name, call.arguments) or super()._call(call)

    def _pass_over(self, attributes: Any, owner: str) -> None:
        """Names each attribute that holds a tensor which hasn't been seen elsewhere."""
        for key, item in attributes.items() if type(attributes) is dict else ():
            seen = len(self._views)
            self.value(item)
            if len(self._views) > seen:
                where = f"{key if type(key) is str else '?'} in {self._files.folder / self._file}"
                self._files.left_out[f"the attribute {where}"] = f"it belongs to a {owner}"

    def _rebuilt(self, function: str, arguments: Any) -> Any:
        """What one of torch's functions would make; None for any other function."""
        self._budget.spend(1)
        match function.removeprefix("torch._utils._rebuild_"):
            case "tensor" | "tensor_v2":
                return self._view(*arguments[:4], flags=arguments[6:])
            case "tensor_v3":
                dtype = name_of(arguments[6]).removeprefix("torch.")
                return self._view(*arguments[:4], flags=arguments[7:], dtype=dtype)
            case "parameter" | "parameter_with_state":
                self._pass_over(arguments[-1], "parameter")
                return self.value(arguments[0])
            case "sparse_tensor" if arguments[0].arguments == ("torch.sparse_coo",):
                indices, entries, shape, *is_coalesced = self.value(arguments[1])
                check(type(indices) is type(entries) is FileTensor)
                return SparseTensor(indices, entries, shape_from(shape), any(is_coalesced))
            case "torch._tensor._rebuild_from_type_v2":
                inner, kind, inner_arguments, state = arguments
                if name_of(inner) != "torch._utils._rebuild_wrapper_subclass":
                    self._pass_over(state, "tensor")
                    return self._rebuilt(name_of(inner), inner_arguments)
                held = self.value(state) if isinstance(state, dict) else {}
                tensors = {k: v for k, v in held.items() if type(v) in (FileTensor, InnerTensors)}
                is_shard = name_of(kind).endswith("DTensor")
                return LeftOut(name_of(kind)) if is_shard or not tensors else InnerTensors(tensors)
        return None

    def _view(self, *view: Any, flags: Any, dtype: str | None = None) -> FileTensor | LeftOut:
        reference, offset, shape, strides = *view[:2], shape_from(view[2]), sizes_from(view[3])
        key = _storage_key(reference.arguments[0])
        _, kind, _, _, _, *older_view = reference.arguments[0]
        check(reference.name == opcodes.REFERENCE and sizes_from([offset]))
        check(len(flags) <= 1 and all(len(flag or ()) <= 2 for flag in flags))
        dtype = dtype or _dtype_of(kind)
        if dtype not in DTYPES or any(older_view):
            return LeftOut(f"a tensor of {dtype or name_of(kind)}")
        if any(flag and any(flag.values()) for flag in flags):
            return LeftOut("a conjugated or negated view of a tensor")
        storage, span, width = self._storages[key], span_of(shape, strides), item_size(dtype)
        check(not span or (offset + span) * width <= storage.size)

        @functools.cache
        def extent() -> Extent:
            start = storage.start()
            sealed = (start, storage.size, storage.checksum) if storage.checksum else None
            steps = None if _is_dense(shape, strides) else strides
            return Extent(start + offset * width, steps, sealed)

        tensor = FileTensor.whole(self._file, dtype, shape, extent, storage.checksum)
        return self._views.setdefault((key, dtype, offset, *shape, *strides), tensor)


def _is_dense(shape: Shape, strides: Shape) -> bool:
    return not all(shape) or all(
        size == 1 or stride == dense
        for size, stride, dense in zip(shape, strides, dense_strides(shape), strict=True)
    )
