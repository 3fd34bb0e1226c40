"""A sidecar's journal of its scores, and the run's list of the steps that it has taken back.

A sidecar may publish a score at the very moment that a roll-back withdraws its step. Neither waits
long for the other: each entry names the last withdrawal that its sidecar knew of when it saw the
checkpoint in place, and whoever reads both can tell whether the entry stands.
"""

from __future__ import annotations

import json
import time
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from milepost.storage import Location

JOURNAL = ".scores.log"

_FOLDER, _COPIES = ".withdrawals", ("list.json", "copy.json")


class Withdrawal(NamedTuple):
    time: float
    """By the trainer's clock, but always after the one before."""
    last_step: int
    """The last that stays."""


class Withdrawals(tuple[Withdrawal, ...]):
    """Those of one run directory, oldest first. The list is kept twice."""

    @classmethod
    def read(cls, root: Location) -> Withdrawals:
        first, second = (_read_copy(root / _FOLDER / name) for name in _COPIES)
        return cls(first if len(first) >= len(second) else second)

    @classmethod
    def add(cls, root: Location, last_step: int) -> None:
        earlier = cls.read(root)
        cls([*earlier, Withdrawal(max(time.time(), earlier.time + 1e-3), last_step)]).write(root)

    @property
    def time(self) -> float:
        return self[-1].time if self else 0.0

    def undo(self, step: int, moment: float) -> bool:
        """Whether any after that moment has taken this step back."""
        return any(one.time > moment and one.last_step < step for one in self)

    def lost_copies(self, root: Location) -> list[Location]:
        files = [root / _FOLDER / name for name in _COPIES]
        return [file for file in files if len(_read_copy(file)) < len(self)]

    def write(self, root: Location) -> None:
        (root / _FOLDER).make_folder()
        for name in _COPIES:
            (root / _FOLDER / name).write(_sealed(self))


def _read_copy(file: Location) -> list[Withdrawal]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return [Withdrawal(*fields) for fields in _unsealed(file.read().rstrip(b"\n"))]
    return []


class Entry(NamedTuple):
    step: int
    save_id: str | None
    """None where the trainer scored its live weights."""
    since: float
    """The time of the last withdrawal before it."""
    text: str
    """That of the score file. It is empty where there is none."""
    output_bytes: int | None = None
    """The size of a decoder's file."""
    failure: str | None = None

    @property
    def line(self) -> bytes:
        return _sealed(self)


class Journal:
    """Each step's last entry, in the order of writing. Reading again parses only what is new."""

    def __init__(self, folder: Location) -> None:
        self.file = folder / JOURNAL
        self.entries: dict[int, Entry] = {}
        self.is_damaged = False
        """A torn last line doesn't count, since a kill may leave one."""
        self._parsed = b""

    def read(self) -> bool:
        """Returns whether it has changed."""
        data = self.file.read_log()
        data, before = data[: data.rfind(b"\n") + 1], self._parsed
        if not data.startswith(before):
            self.entries, self.is_damaged, self._parsed = {}, False, b""
        for line in data[len(self._parsed) :].splitlines():
            try:
                self.note(Entry(*_unsealed(line)))
            except (ValueError, TypeError):
                self.is_damaged = True
        self._parsed = data
        return data != before

    def note(self, entry: Entry) -> None:
        self.entries.pop(entry.step, None)
        self.entries[entry.step] = entry


def _sealed(fields: tuple[object, ...]) -> bytes:
    text = json.dumps(fields).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _unsealed(line: bytes) -> list[Any]:
    checksum, _, text = line.partition(b" ")
    if int(checksum, 16) != zlib.crc32(text):
        raise ValueError(line)
    return list(json.loads(text))
