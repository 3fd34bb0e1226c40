"""Reads one file of weights: safetensors, `torch.save`'s, or an index of shards of either kind.

`read` serves a file that is a checkpoint by itself. The readers of folders use the rest.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from milepost.checkpoint.format.tensor_file import DTYPES, byte_count
from milepost.checkpoint.layouts.readers import file_types, limits, part_sorting, torch_files
from milepost.checkpoint.layouts.readers.file_contents import (
    Extent,
    FileTensor,
    LeftOut,
    check,
    shape_from,
)
from milepost.checkpoint.layouts.readers.file_types import INDEX, SUFFIXES
from milepost.checkpoint.layouts.readers.foreign_files import (
    AbsentError,
    ForeignFiles,
    UnreadableError,
)
from milepost.checkpoint.layouts.readers.part_sorting import SavedState
from milepost.storage import Location

_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {label: dtype for dtype, (_, label) in DTYPES.items() if label} | {
    "F8_E8M0": "float8_e8m0fnu"
}


def read(files: ForeignFiles, file: Location) -> SavedState:
    """Reads the headers of a file that stands alone, and sorts what it holds into parts."""
    saved = part_sorting.sort(content_of(files, file.name), file)
    # Only a pickle keeps the order of the model's keys.
    saved.facts["is_ordered"] = not file.name.endswith((".safetensors", INDEX))
    return saved


def saved_dict(files: ForeignFiles, name: str) -> dict[Any, Any]:
    """The dict in a file that `torch.save` wrote. Raises UsageError if it holds anything else."""
    return part_sorting.as_dict(torch_files.read(files, name), files.folder / name)


def content_of(files: ForeignFiles, name: str) -> Any:
    """What a file holds, with a `FileTensor` for each tensor.

    Its first bytes tell its format, and its name only where they don't. Raises UsageError if it
    can't be read.
    """
    head = files.read(name, 0, min(files.size(name), file_types.HEAD_BYTES))
    if head.startswith(_LFS_POINTER):
        raise AbsentError(
            f"{files.folder / name} is only a Git LFS pointer. Fetch the file with git lfs pull."
        )
    if name.endswith(INDEX):
        return _shards(files, name)
    if head[4:9] == b"\0\0\0\0{":
        return read_safetensors(files, name)
    if head.startswith(torch_files.ZIP_MAGIC) or torch_files.OLD_MAGIC in head[:32]:
        return torch_files.read(files, name)
    if (kind := file_types.of_file(name, head)) or (head and not name.endswith(SUFFIXES)):
        raise files.unsupported(name, kind or "neither torch's nor safetensors")
    return (read_safetensors if name.endswith(".safetensors") else torch_files.read)(files, name)


def read_safetensors(files: ForeignFiles, name: str, start: int = 0) -> dict[str, Any]:
    """The tensors of a safetensors file that begins at `start`, from its header alone."""
    with files.opened(name, start) as window, files.parsing(name, "a safetensors file"):
        length = int.from_bytes(window.read(8), "little")
        header = files.read_json(name, start + 8, length)
        header.pop("__metadata__", None)
        tensors: dict[str, Any] = {}
        end = 0
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            limits.at_most(len(key), limits.NAME_LENGTH, "characters in a name")
            first, last = entry["data_offsets"]
            check(type(first) is type(last) is int and end == first <= last)
            end, shape = last, shape_from(entry["shape"])
            if dtype := _DTYPES.get(entry["dtype"]):
                check(byte_count(dtype, shape) == last - first)
                extent = functools.partial(Extent, start + 8 + length + first)
                tensors[key] = FileTensor.whole(name, dtype, shape, extent)
            else:
                tensors[key] = LeftOut(f"a tensor of {entry['dtype']!s:.20}")
        check(8 + length + end == window.size)
        return {key: tensors[key] for key in header}


def _shards(files: ForeignFiles, name: str) -> dict[str, Any]:
    """The tensors of all the shards that an index names, in the index's order."""
    index = files.folder / name
    with files.parsing(name, "an index whose weight_map names files in its own folder"):
        shard_of = files.read_json(name)["weight_map"]
        wanted = sorted(set(shard_of.values()))
        check(all(type(shard) is str and not shard.endswith(INDEX) for shard in wanted))
        if missing := sorted(set(wanted) - set(files.folder.names())):
            check(Path(missing[0]).name == missing[0] and missing[0] not in ("", ".."))
            error = AbsentError if missing == wanted else UnreadableError
            raise error(f"{index} names {missing[0]:.200}, which isn't there.")
    shards = {shard: content_of(files, shard) for shard in wanted}
    for key, shard in shard_of.items():
        if not isinstance(shards[shard], dict) or key not in shards[shard]:
            raise UnreadableError(f"{index} says that {key:.200} is in {shard}, but it isn't.")
    for shard, content in shards.items():
        for key in (key for key in content if shard_of.get(key) != shard):
            files.left_out[f"the key {key} in {files.folder / shard}"] = "not in the index"
    return {key: shards[shard][key] for key, shard in shard_of.items()}
