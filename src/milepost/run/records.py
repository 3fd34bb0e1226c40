"""Reads and writes the small JSON files, or records, that describe a run or a study.

A record's type says what Milepost writes. The file may have been edited or damaged since, so only
the fields that its format requires are sure to be there. Read other figures with `number`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypedDict, TypeVar, cast

from milepost.errors import MilepostError
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)

Record = TypeVar("Record", bound=Mapping[str, object])


class _Damaged(MilepostError):
    pass


@functools.cache
def _warn_once(text: str) -> None:
    logger.trouble("%s", text)


@dataclass(frozen=True)
class RecordFormat(Generic[Record]):
    """One kind of record that has a `format_version`, and is kept in two copies.

    The second copy is there because nothing else could rebuild the record.
    """

    version: int
    required: Mapping[str, type]
    """The fields without which the record counts as damaged, and their types."""
    requires_version: bool
    """Whether a missing or garbled version counts as damage too."""
    too_new: str
    """What the error says after the file's name. It may use `{found}` and `{supported}`."""
    repair: str
    """What the user can do about a damaged file."""

    def read(self, file: Location, copy: Location) -> Record | None:
        """Returns the record from `file`, or with a warning from `copy`, or None if neither exists.

        Raises MilepostError if the record is of a later version, or is damaged and has no intact
        copy.
        """
        damage = None
        try:
            if record := self._read(file):
                return record
        except _Damaged as error:
            damage = error
        try:
            record = self._read(copy)
        except _Damaged as error:
            record, damage = None, damage or error
        if record is None and damage:
            raise MilepostError(str(damage))
        # A first start may have written both files since the first look.
        if record and (damage or not file.exists()):
            _warn_once(f"{file} is {'damaged' if damage else 'missing'}, so {copy} stands in.")
        return record

    def write(self, file: Location, copy: Location, record: Record) -> None:
        """Writes the record to each of the two files that doesn't hold it already."""
        for place in (file, copy):
            if place.read_record() != record:
                place.parent.make_folder()
                place.write_record(dict(record))

    def problems(self, file: Location, copy: Location) -> list[str]:
        """Returns a sentence if one of the two files is lost, and the other stands in for it."""
        intact = []
        for place in (file, copy):
            with suppress(MilepostError):
                intact += [place] if self._read(place) else []
        lost = copy if intact == [file] and copy.exists() else file if intact == [copy] else None
        state = "damaged" if lost and lost.exists() else "missing"
        return [f"{lost} is {state}. The next start rebuilds it from {intact[0]}."] if lost else []

    def _read(self, file: Location) -> Record | None:
        if not file.exists():
            return None
        record = file.read_record() or {}
        version = record.get("format_version")
        if isinstance(version, int) and version > self.version:
            problem = self.too_new.format(found=version, supported=self.version)
            raise MilepostError(f"{file} {problem}")
        has_fields = all(isinstance(record.get(key), kind) for key, kind in self.required.items())
        if not has_fields or (self.requires_version and version != self.version):
            raise _Damaged(f"{file} is damaged, or isn't Milepost's. {self.repair}")
        return cast(Record, record)


class Rollback(TypedDict):
    """One entry of `rollbacks.json`: training diverged at `step`, and went back to `to_step`."""

    step: int
    reason: str
    to_step: int
    skipped: list[int]
    """The draws of data that are left out from now on."""
    retire: list[str]
    """The `save_id` of each checkpoint after `to_step`."""
    done: bool
    """Whether those checkpoints and their scores have been removed."""


def read_rollbacks(file: Location) -> list[Rollback] | None:
    """Returns the entries of `rollbacks.json`, or None if the file is missing or damaged."""
    entries = (file.read_record() or {}).get("rollbacks")
    return entries if isinstance(entries, list) and all(map(_is_rollback, entries)) else None


def _is_rollback(entry: object) -> bool:
    kinds = {"step": int, "to_step": int, "skipped": list, "retire": list, "done": bool}
    return (
        isinstance(entry, dict)
        and all(isinstance(entry.get(name), kind) for name, kind in kinds.items())
        and all(isinstance(draw, int) for draw in entry["skipped"])
    )


def number(record: object, name: str) -> float:
    """Returns a record's count or time, or 0 if that field or the record is missing or damaged."""
    value = record.get(name) if isinstance(record, dict) else None
    return float(value) if isinstance(value, int | float) and 0 <= value < 2**63 else 0.0


def write_report(file: Location, text: str) -> None:
    """Writes a file that only people read. A failure is a warning, and doesn't end the job."""
    try:
        file.parent.make_folder()
        file.write_text(text)
    except OSError as error:
        logger.trouble("%s is left out: %s", file.name, error)
