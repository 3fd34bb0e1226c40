"""Holds a job's files against its journal of scores."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from milepost.checkpoint import folder_name
from milepost.errors import first_few
from milepost.run import scores
from milepost.run.score_journal import Entry, Journal, Withdrawals
from milepost.storage import Location

if TYPE_CHECKING:
    from milepost.run.events import Point

WRITER = ".writer.json"
"""Changes whenever a process writes to the folder, which tells the others to read it again."""
CHECKED = 20
"""How many of the newest scores have their files read, where reading all would be slow."""

_LINE = re.compile(r"ckpt-([0-9]{8,19}) (\S+)(?: failed: (.*))?")


def problems_in(folder: Location) -> list[str]:
    """A sentence for each kind of file that is damaged or missing."""
    survey = Survey(folder, {}, CHECKED)
    lost = [*survey.lost, *survey.withdrawals.lost_copies(folder.parent)]
    outputs = [scores.decoder_file(folder, step) for step in sorted(survey.lost_outputs)]
    remedy = f"The next start of {folder.name} rebuilds what it can."
    return [f"{describe_loss(files)} {remedy}" for files in (lost, outputs) if files]


class Survey:
    """What a job's folder should hold, and where its files differ. It only reads.

    `shown` is what its events hold. With `checked`, only that many of the newest files are read.
    """

    def __init__(self, folder: Location, shown: Mapping[int, Point], checked: int | None) -> None:
        self._folder, self.journal = folder, Journal(folder)
        self.withdrawals = Withdrawals.read(folder.parent)
        self.journal.read()
        self._names = set(folder.names())
        self._list = (folder / scores.PROCESSED).read_log()
        # Again, since an entry is older than its files: none must seem to lack one.
        is_busy = self.journal.read()
        lines = map(_LINE.fullmatch, scores.intact_text(self._list).splitlines())
        self._lines = {int(line[1]): line for line in lines if line}
        self.listed = {step: f"{line[0]}\n" for step, line in self._lines.items()}
        self._newest = next(reversed(self.journal.entries), None)
        self._lost: list[Location] = []
        self.withdrawn = self._withdrawn()
        self.is_journal_stale = self._adopt(shown)
        self.entries = {s: e for s, e in self.journal.entries.items() if s not in self.withdrawn}
        self.wrong_files: list[int] = []
        self.lost_outputs: set[int] = set()
        self._check_files(checked)
        self.is_list_stale = self._check_list()
        self.lost = [] if is_busy else self._lost

    def leftovers(self) -> list[Location]:
        kinds = scores.score_file, scores.decoder_file
        files = [kind(self._folder, step) for step in self.withdrawn for kind in kinds]
        return [file for file in files if file.name in self._names]

    def _withdrawn(self) -> set[int]:
        return {s for s, e in self.journal.entries.items() if self.withdrawals.undo(s, e.since)}

    def _adopt(self, shown: Mapping[int, Point]) -> bool:
        """Gives an entry to each score without one, as all those of the first release are."""
        entries, count = self.journal.entries, len(self.journal.entries)
        filed = set(scores.steps_among(self._names))
        # A withdrawn point looks the same as a lost score, if the record that dropped it is lost.
        steps = {*filed, *self._lines, *(() if self.withdrawals else shown)} - entries.keys()
        for step in sorted(steps):
            text, line = scores.intact_text(self._read(step) or b""), self._lines.get(step)
            metrics = {**(shown[step].scalars if step in shown else {}), **scores.parse_score(text)}
            save_id, failure = line.group(2, 3) if line else (None, None)
            if metrics or line:
                text = scores.score_text(metrics)
                self.journal.note(Entry(step, save_id, self.withdrawals.time, text, None, failure))
            if not (metrics or failure) and (step in filed or line):
                self._lost.append(scores.score_file(self._folder, step))
        is_stale = self.journal.is_damaged or len(entries) > count
        if is_stale and (self.journal.is_damaged or WRITER in self._names):
            self._lost.append(self.journal.file)
        return is_stale

    def _check_files(self, checked: int | None) -> None:
        scored = sorted(step for step, entry in self.entries.items() if entry.text)
        sure = set(scored[:-checked]) if checked else set()
        for step in scored:
            entry, file = self.entries[step], scores.score_file(self._folder, step)
            is_sure = step in sure and file.name in self._names
            if not is_sure and (data := self._read(step)) != entry.text.encode():
                self.wrong_files.append(step)
                # A kill may have come before the newest score's file.
                if step != self._newest or data is not None or step in self.listed:
                    self._lost.append(file)
            if entry.output_bytes is not None:
                file = scores.decoder_file(self._folder, step)
                is_sure = step in sure and file.name in self._names
                if not is_sure and _size(file) != entry.output_bytes:
                    self.lost_outputs.add(step)

    def _check_list(self) -> bool:
        wanted = {step: listed_line(entry) for step, entry in self.entries.items() if entry.save_id}
        is_whole = "".join(self.listed.values()).encode() == self._list
        lacking = wanted.keys() - self.listed.keys() - {self._newest}
        if (
            lacking
            or (wanted and not self._list and scores.PROCESSED in self._names)
            or (not is_whole and len(self._lines) < len(set(self._list.splitlines())))
        ):
            self._lost.append(self._folder / scores.PROCESSED)
        is_stale = wanted != self.listed or not is_whole
        self.listed = wanted
        return is_stale

    def _read(self, step: int) -> bytes | None:
        with suppress(FileNotFoundError):
            return scores.score_file(self._folder, step).read()
        return None


def listed_line(entry: Entry) -> str:
    outcome = f" failed: {entry.failure}" if entry.failure else ""
    return f"{folder_name(entry.step)} {entry.save_id}{outcome}\n"


def _size(file: Location) -> int | None:
    with suppress(FileNotFoundError), closing(file.open_reader()) as reader:
        return reader.size
    return None


def describe_loss(files: list[Location]) -> str:
    return f"Damaged or missing: {first_few([str(file) for file in files])}."
