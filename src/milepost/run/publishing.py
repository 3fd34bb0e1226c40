"""Replaces one export with the next, so that files of two never lie side by side.

The folder may also hold a user's own files, so only what an export has listed is ever removed.
`export.json` is there only while the folder holds a whole export. Meanwhile a second record lists
the files that are in doubt, for the next export to clear after a kill. A third stands in for a lost
`export.json`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict, cast

from milepost.errors import LockedError, first_few, require
from milepost.log import Logger
from milepost.storage import Location, locate

logger = Logger(__name__)

RECORD = "export.json"
_IN_DOUBT = ".export.unfinished.json"
_COPY = ".export.copy.json"
_CONFIGS = ("config.json", "adapter_config.json")
"""`from_pretrained` knows nothing of our record, but takes no folder without one of these."""
_WEIGHTS = ("model.safetensors", *(f"pretrained/{name}" for name in _CONFIGS))


class ExportRecord(TypedDict, total=False):
    """The fields of export.json."""

    step: int | None
    save_id: str | None
    stage: int
    weights: str
    """The checkpoint's part that they are from, or "untrained"."""
    torch: str
    skipped: dict[str, str]
    left_out: list[str]
    """What the pretrained format doesn't have of the model."""
    files: list[str]


def last_record(folder: Location) -> ExportRecord:
    """Returns the folder's `export.json`, which is empty if the file is missing or damaged."""
    return cast(ExportRecord, (folder / RECORD).read_record() or {})


def exported_step(folder: Location) -> int | None:
    """Returns the step whose weights the folder's export has, even if `export.json` is lost."""
    step = last_record(folder).get("step", _copied_record(folder).get("step"))
    return step if isinstance(step, int) else None


def is_whole(folder: Location) -> bool:
    """Returns whether the export has its record, and each file the size that was written."""
    files, copy = _files(last_record(folder)), (folder / _COPY).read_record() or {}
    sizes = copy["sizes"] if isinstance(copy.get("sizes"), dict) else {}
    for name in files:
        try:
            with closing(_at(folder, str(name)).open_reader()) as reader:
                if reader.size != sizes.get(name, reader.size):
                    return False
        except (FileNotFoundError, NotADirectoryError):
            return False
    return bool(files)


def _copied_record(folder: Location) -> ExportRecord:
    """The copy's record, with only the files that are unchanged, as others may be the user's."""
    copy = (folder / _COPY).read_record() or {}
    revisions = copy["revisions"] if isinstance(copy.get("revisions"), dict) else {}
    files = []
    for name, revision in revisions.items():
        with suppress(FileNotFoundError, NotADirectoryError):
            files += [name] if _at(folder, name).revision() == revision else []
    return {"step": copy.get("step"), "files": files} if files else {}


def publish(
    staged: Path, folder: Location, record: ExportRecord, only: Collection[str] | None = None
) -> list[Path | str]:
    """Replaces the export in `folder` with the local folder `staged`, and returns the new paths.

    `only` limits the files that are copied. Raises UsageError if a file that no export has recorded
    is in the way, and LockedError if another export is writing there.
    """
    names = sorted(f.relative_to(staged).as_posix() for f in staged.rglob("*") if f.is_file())
    names = [name for name in names if only is None or name in only]
    folder.make_folder()
    with _locked(folder):
        # An export without a step has no weights, and none that lie beside it may pass for its own.
        foreign = _clear(folder, names, () if record.get("step") is not None else _WEIGHTS)
        for name in _folders(names):
            _at(folder, name).make_folder()
        for name in sorted(names, key=_is_config):
            _copy(staged / name, _at(folder, name))
        revisions = {name: _at(folder, name).revision() for name in names}
        sizes = {name: (staged / name).stat().st_size for name in names}
        copy = {"step": record.get("step"), "revisions": revisions, "sizes": sizes}
        (folder / _COPY).write_record(copy)
        (folder / RECORD).write_record({**record, "files": names})
        (folder / _IN_DOUBT).remove()
    if strays := [name for name in foreign if name.endswith((".pt2", ".onnx", ".safetensors"))]:
        logger.notice("Not of this export, and left in %s: %s.", folder, first_few(strays))
    return [_at(folder, name).path for name in names]


def withdraw(folder: Location) -> None:
    """Removes the export from a folder, and leaves any other files. Raises LockedError if busy."""
    with _locked(folder):
        _clear(folder, [])
        for name in (_COPY, _IN_DOUBT):
            (folder / name).remove()


def _clear(folder: Location, names: list[str], reserved: Collection[str] = ()) -> list[str]:
    """Makes room for files of these names, and returns those that are no export's.

    It refuses where one of those has one of these names, or a `reserved` one.
    """
    in_doubt = (folder / _IN_DOUBT).read_record() or {}
    listed = [*_files(last_record(folder)), *_files(in_doubt)]
    unlisted = [name for name in _files(_copied_record(folder)) if name not in listed]
    if unlisted:
        logger.trouble("%s is damaged or missing, so %s stands in.", folder / RECORD, _COPY)
        listed += unlisted
    inner = _folders([*names, *listed, *reserved])
    present = folder.names() + [f"{f}/{name}" for f in inner for name in _at(folder, f).names()]
    earlier = [name for name in present if name in listed]
    foreign = [name for name in present if name not in listed]
    taken = [name for name in foreign if name in names or name in reserved]
    require(
        not taken,
        f"{folder} has files that no export recorded, and that would clash with this one: "
        f"{first_few(taken)}. Move them away, or choose another --output.",
    )
    (folder / _IN_DOUBT).write_record({"files": sorted({*earlier, *names})})
    # A power loss mustn't bring back a record or a config without the files that it stands for.
    for name in (RECORD, *filter(_is_config, earlier)):
        _at(folder, name).remove()
        _at(folder, name).parent.sync()
    for name in earlier:
        _at(folder, name).remove()
    for place in (_at(folder, name) for name in reversed(inner)):
        place.clear_partial_writes()
        place.remove_if_empty()
    folder.clear_partial_writes()
    folder.sync()
    return foreign


def _is_config(name: str) -> bool:
    return name.rpartition("/")[2] in _CONFIGS


def _at(folder: Location, name: str) -> Location:
    return functools.reduce(operator.truediv, name.split("/"), folder)


def _folders(names: list[Any]) -> list[str]:
    """The folders within the export that hold these files, parents first.

    The names may come from a damaged record, so any that lead outside are ignored.
    """
    paths = [PurePosixPath(name) for name in names if isinstance(name, str)]
    inside = [path for path in paths if not path.is_absolute() and ".." not in path.parts]
    return sorted({str(parent) for path in inside for parent in path.parents[:-1]})


def _files(record: Mapping[str, object]) -> list[Any]:
    files = record.get("files")
    return files if isinstance(files, list) else []


@contextmanager
def _locked(folder: Location) -> Iterator[None]:
    lock = (folder / ".export.lock").lock()
    if not lock.acquire():
        raise LockedError(f"Another export is writing to {folder}. Try again when it has ended.")
    try:
        yield
    finally:
        lock.release()


def _copy(file: Path, target: Location) -> None:
    if isinstance(target.path, Path):
        locate(file).copy_to(target)
        return
    # One request to an object store carries at most 5 GB. The object appears only when whole.
    size = file.stat().st_size
    with file.open("rb") as source, closing(target.open_writer(size)) as writer:
        for offset in range(0, size, writer.chunk_size):
            writer.write(offset, memoryview(source.read(writer.chunk_size)))
        writer.finish()
