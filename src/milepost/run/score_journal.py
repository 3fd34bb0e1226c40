"""The score journal, which is the one source of truth for the scores of an evaluator or decoder.

Each job appends its scores to a journal in its own folder, such as `eval_dev/`. Nothing can rebuild
a journal, so its lines have checksums and it is kept in two copies. The folder's other files are
written from it, by `score_writer`. To read scores, use the functions of `scores`.

When a run goes back to an earlier step, it *withdraws* the later scores. It does so by adding to
one list for the whole run, and never waits for a sidecar, which may be publishing at that moment.
Each entry names the last withdrawal that its job knew of when it saw the checkpoint in place, so
whoever reads both can tell whether the entry still stands.
"""

from __future__ import annotations

import json
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from milepost.checkpoint import folder_name
from milepost.storage import Location

PROCESSED = "processed_ckpts.txt"
"""The name of the list of checkpoints that a job has scored, or has failed to score."""

_JOURNAL_COPIES = (".scores.log", ".scores.copy.log")
_WITHDRAWALS, _WITHDRAWAL_COPIES = ".withdrawals", ("list.json", "copy.json")
_SCORE_FILE = re.compile(r"score-([0-9]{8,})\.txt")
_PROCESSED_LINE = re.compile(r"ckpt-([0-9]{8,19}) (\S+)(?: failed: (.*))?")


def score_file(folder: Location, step: int) -> Location:
    """Returns the file in a job's folder that shows one step's scores to people."""
    return folder / f"score-{step:08d}.txt"


def decoder_file(folder: Location, step: int) -> Location:
    """Returns the file in a decoder's folder that has one step's per-example outputs."""
    return folder / f"decoder_out_{step:08d}.jsonl"


def quote_metric(name: str) -> str:
    """Returns a metric's name for a line of text, in JSON's quotes if it could be misread."""
    is_plain = name.isprintable() and name == name.strip() and name[:1] not in ('"', "")
    return name if is_plain else json.dumps(name)


def format_scores(metrics: Mapping[str, float], precision: str = "") -> str:
    """Returns sorted `name: value` lines. Without a format such as `.8g`, the values are exact."""
    return "".join(
        f"{quote_metric(name)}: {float(metrics[name]):{precision}}\n" for name in sorted(metrics)
    )


def parse_scores(text: str) -> dict[str, float]:
    """Reads what `format_scores` writes, and leaves out any line that isn't of that form."""
    metrics = {}
    for line in text.split("\n"):
        name, colon, value = line.rpartition(": ")
        with suppress(ValueError):
            metrics.update({_unquote_metric(name): float(value)} if colon else {})
    return metrics


def _unquote_metric(text: str) -> str:
    with suppress(ValueError):
        if text.startswith('"') and quote_metric(name := json.loads(text)) == text:
            return str(name)
    return text


@dataclass(frozen=True)
class Entry:
    """One line of a journal: what a job made of one step. A later entry replaces an earlier one."""

    step: int
    save_id: str | None
    """That of the checkpoint, or None where the trainer scored its live weights."""
    since: float
    """The time of the last withdrawal that the job knew of."""
    text: str
    """The scores, as `format_scores` writes them. It is empty where there are none."""
    output_bytes: int | None = None
    """The size of a decoder's file of per-example outputs."""
    failure: str | None = None
    """Why the checkpoint couldn't be scored."""

    @property
    def line(self) -> bytes:
        """The entry as it lies in the journal, with its checksum."""
        return _seal(astuple(self))

    @property
    def score_text(self) -> str:
        """What the step's score file holds."""
        return format_scores(parse_scores(self.text), ".8g")

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The scores as the score file shows them, so that a user can check a decision by it."""
        return {name: float(f"{value:.8g}") for name, value in parse_scores(self.text).items()}

    @property
    def processed_line(self) -> bytes:
        """The step's line in the list of processed checkpoints. Live weights have none."""
        outcome = f" failed: {self.failure}" if self.failure else ""
        line = f"{folder_name(self.step)} {self.save_id}{outcome}\n"
        return line.encode() if self.save_id else b""


class Journal:
    """Reads the journal in one job's folder. Its attributes are as of the last `read`."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.files = [folder / name for name in _JOURNAL_COPIES]
        self.withdrawals = Withdrawals()
        self.entries: dict[int, Entry] = {}
        """Each step's last entry, unless it is withdrawn, in the order of writing."""
        self.withdrawn: dict[int, Entry] = {}
        """The last entries of the other steps."""
        self.damaged: list[Location] = []
        """The copies that have a garbled line, or lack more than a kill can explain."""
        self.needs_migration = False
        """Whether the entries are an earlier release's, and have yet to be written twice."""
        self._parsed: dict[bytes, Entry | None] = {}
        self._last_read: object = None

    def read(self) -> bool:
        """Reads the folder again, and returns whether anything has changed.

        Only new lines are parsed, and an entry that hasn't changed remains the same object.
        """
        second = self.files[1].read_log()
        # Only a folder of an earlier release has no second copy. Its files are listed before the
        # journal is read, or a score that is published meanwhile would seem to lack its entry.
        old_files = None if second else (self.folder.names(), (self.folder / PROCESSED).read_log())
        logs = [self.files[0].read_log(), second]
        withdrawals = Withdrawals.read(self.folder.parent)
        if (logs, withdrawals, old_files) == self._last_read:
            return False

        copies = self._parse(logs)
        intact = [[entry for entry in copy if entry] for copy in copies]
        found = [entry for copy in sorted(intact, key=len) for entry in copy]
        known = {entry.step for entry in found}
        migrated = [*_migrate(self.folder, *old_files, known, withdrawals)] if old_files else []
        self.withdrawals, self.entries, self.withdrawn = withdrawals, {}, {}
        for entry in (*migrated, *found):
            self.entries.pop(entry.step, None)
            self.entries[entry.step] = entry
        for step, entry in list(self.entries.items()):
            if withdrawals.withdraws(step, entry.since):
                self.withdrawn[step] = self.entries.pop(step)

        # A kill between the two appends leaves the newest entry in one copy alone.
        settled = set(list(self.entries.values())[:-1])
        self.damaged = [
            file
            for file, log, copy in zip(self.files, logs, copies, strict=True)
            if (log or second) and (None in copy or not settled.issubset(copy))
        ]
        self.needs_migration = bool(self.entries) and not second
        self._last_read = logs, withdrawals, old_files
        return True

    def _parse(self, logs: list[bytes]) -> list[list[Entry | None]]:
        """None stands for a garbled line. A torn last line is dropped, as a kill may leave one."""
        copies = [log.split(b"\n")[:-1] for log in logs]
        known = self._parsed
        self._parsed = {
            line: known.get(line) or _parse_entry(line) for line in set[bytes]().union(*copies)
        }
        return [[self._parsed[line] for line in copy] for copy in copies]


def _parse_entry(line: bytes) -> Entry | None:
    with suppress(ValueError, TypeError):
        return Entry(*_unseal(line))
    return None


def _migrate(
    folder: Location, names: list[str], processed: bytes, known: set[int], withdrawals: Withdrawals
) -> Iterator[Entry]:
    """Makes entries for the steps that only an earlier release's text files know of.

    The first release wrote no journal. This is the only place that takes a score from those files,
    and it no longer runs once the journal has its second copy.
    """
    lines = map(_PROCESSED_LINE.fullmatch, _intact_text(processed).splitlines())
    listed = {int(line[1]): line.group(2, 3) for line in lines if line}
    filed = {int(match[1]) for match in map(_SCORE_FILE.fullmatch, names) if match}
    for step in sorted({*filed, *listed} - known):
        text = ""
        with suppress(FileNotFoundError):
            text = format_scores(parse_scores(_intact_text(score_file(folder, step).read())))
        if text or step in listed:
            save_id, failure = listed.get(step, (None, None))
            yield Entry(step, save_id, withdrawals.time, text, None, failure)


def _intact_text(data: bytes) -> str:
    """The whole lines that are UTF-8, so that a damaged byte costs one line and not the file."""
    lines = []
    for line in data.split(b"\n")[:-1]:
        with suppress(UnicodeDecodeError):
            lines.append(f"{line.decode()}\n")
    return "".join(lines)


class Withdrawal(NamedTuple):
    """One going back of a run, which withdraws the scores of all steps after `last_step`."""

    time: float
    """By the trainer's clock, but always after the withdrawal before it."""
    last_step: int


class Withdrawals(tuple[Withdrawal, ...]):
    """The withdrawals of one run directory, oldest first. The list is kept in two copies."""

    @classmethod
    def read(cls, root: Location) -> Withdrawals:
        """Returns those of the run directory `root`, from the copy that has more."""
        first, second = map(_read_withdrawals, _withdrawal_files(root))
        return cls(first if len(first) >= len(second) else second)

    @classmethod
    def add(cls, root: Location, last_step: int) -> None:
        """Withdraws every score so far of a step after `last_step`, in all of the run's jobs."""
        earlier = cls.read(root)
        cls([*earlier, Withdrawal(max(time.time(), earlier.time + 1e-3), last_step)]).write(root)

    @property
    def time(self) -> float:
        """The time of the last withdrawal, or 0 if there has been none."""
        return self[-1].time if self else 0.0

    def withdraws(self, step: int, since: float) -> bool:
        """Returns whether any withdrawal after the time `since` takes back this step."""
        return any(one.time > since and one.last_step < step for one in self)

    def damaged_copies(self, root: Location) -> list[Location]:
        """Returns the copies in `root` that lack some of these withdrawals."""
        files = _withdrawal_files(root)
        return [file for file in files if len(_read_withdrawals(file)) < len(self)]

    def write(self, root: Location) -> None:
        """Replaces both copies in `root` with this list."""
        (root / _WITHDRAWALS).make_folder()
        for file in _withdrawal_files(root):
            file.write(_seal(self))


def _withdrawal_files(root: Location) -> list[Location]:
    return [root / _WITHDRAWALS / name for name in _WITHDRAWAL_COPIES]


def _read_withdrawals(file: Location) -> list[Withdrawal]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return [Withdrawal(*fields) for fields in _unseal(file.read().rstrip(b"\n"))]
    return []


def _seal(fields: tuple[object, ...]) -> bytes:
    text = json.dumps(fields).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _unseal(line: bytes) -> list[Any]:
    checksum, _, text = line.partition(b" ")
    if int(checksum, 16) != zlib.crc32(text):
        raise ValueError(line)
    return list(json.loads(text))
