"""Reads the small JSON files, or records, that describe a run or a study.

A record's type says what Milepost writes. The file may have been edited or damaged since, so only
the fields that its format requires are sure to be there. Read other figures with `number`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypedDict, TypeVar, cast

from milepost.errors import MilepostError
from milepost.storage import Location

Record = TypeVar("Record", bound=Mapping[str, object])


@dataclass(frozen=True)
class RecordFormat(Generic[Record]):
    """One kind of record that has a `format_version`."""

    version: int
    required: Mapping[str, type]
    """The fields without which the record counts as damaged, and their types."""
    requires_version: bool
    """Whether a missing or garbled version counts as damage too."""
    too_new: str
    """What the error says after the file's name. It may use `{found}` and `{supported}`."""
    repair: str
    """What the user can do about a damaged file."""

    def read(self, file: Location) -> Record | None:
        """None where there is no such file. One that is damaged or too new raises."""
        if not file.exists():
            return None
        record = file.read_record() or {}
        version = record.get("format_version")
        if isinstance(version, int) and version > self.version:
            problem = self.too_new.format(found=version, supported=self.version)
            raise MilepostError(f"{file} {problem}")
        has_fields = all(isinstance(record.get(key), kind) for key, kind in self.required.items())
        if not has_fields or (self.requires_version and version != self.version):
            raise MilepostError(f"{file} is damaged, or isn't Milepost's. {self.repair}")
        return cast(Record, record)


class Rollback(TypedDict):
    """One entry of rollbacks.json."""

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
    """None where the file is missing or damaged."""
    entries = (file.read_record() or {}).get("rollbacks")
    return entries if isinstance(entries, list) else None


def number(record: object, name: str) -> float:
    """A record's count or time; 0 where it is missing or damaged."""
    value = record.get(name) if isinstance(record, dict) else None
    return float(value) if isinstance(value, int | float) and 0 <= value < 2**63 else 0.0
