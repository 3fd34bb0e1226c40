"""`metrics.jsonl`: a JSON object for each logged step. Non-finite numbers are strings.

A long run's log is large, so it is read and rewritten a piece at a time.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from milepost.checkpoint import encode_scores
from milepost.run.records import number
from milepost.storage import Location
from milepost.storage.retry import retrying

FILE_NAME = "metrics.jsonl"
WAITING_FILE = "metrics.waiting.jsonl"
"""Has the rows that couldn't be added to the log before a checkpoint was published."""
FRAME = ("step", "stage", "time")
"""The keys of a row that aren't metrics."""

_ESCAPE = "metric:"
_CLASHING = re.compile(f"(?:{_ESCAPE})*(?:{'|'.join(FRAME)})")
_LEADING_STEP = re.compile(rb'\{"step": ([0-9]{1,19}),')
_ROWS_AT_ONCE = 500

Row = dict[str, Any]


class Line(NamedTuple):
    step: int
    time: float
    text: bytes


def line_of(step: int, stage: int, moment: float, metrics: Mapping[str, float]) -> Line:
    row: Row = {"step": step, "stage": stage, "time": round(moment, 3)}
    for name, value in encode_scores(metrics).items():
        row[_ESCAPE + name if _CLASHING.fullmatch(name) else name] = value
    return Line(step, row["time"], json.dumps(row).encode())


def metrics_of(row: Row) -> dict[str, Any]:
    """Under their own names, which may be those of the frame's keys."""
    return {
        name.removeprefix(_ESCAPE) if _CLASHING.fullmatch(name) else name: value
        for name, value in row.items()
        if name not in FRAME
    }


def numbers_of(row: Row) -> dict[str, float]:
    """Those of `metrics_of` that can be read."""
    numbers = {}
    for name, value in metrics_of(row).items():
        with suppress(TypeError, ValueError, OverflowError):
            numbers[name] = float(value)
    return numbers


def intact_line(text: bytes) -> Line | None:
    row = _parse(text)
    return Line(row["step"], number(row, "time"), text) if row else None


def read_metrics(folder: Location, after: int | None = None) -> list[Row]:
    """All rows, or those after a step. Then the earlier ones aren't parsed."""
    return retrying(lambda: list(iterate_rows(folder, after)))


def iterate_rows(folder: Location, after: int | None = None) -> Iterator[Row]:
    for text in _texts(folder):
        if after is not None and (match := _LEADING_STEP.match(text)) and int(match[1]) <= after:
            continue
        if (row := _parse(text)) and (after is None or row["step"] > after):
            yield row


class MetricsLog:
    """Drops the rows after `last_step`, which are about to be redone, so each step shows once.

    The others pass through `mend`, which may add some.
    """

    def __init__(
        self,
        folder: Location,
        last_step: int,
        mend: Callable[[Iterator[Line]], Iterable[Line]] = iter,
    ) -> None:
        self.file = folder / FILE_NAME
        self.last: Line | None = None
        self.damaged_lines = 0
        kept = (line for line in self._intact_lines() if line.step <= last_step)
        self._log = self.file.open_log(_pieces(map(self._note, mend(kept))))

    @property
    def last_means(self) -> dict[str, float]:
        means = numbers_of(json.loads(self.last.text) if self.last else {})
        return {name: value for name, value in means.items() if not name.startswith("checkpoint/")}

    def write(self, line: Line) -> None:
        self._log.append(line.text + b"\n")
        self.last = line

    def replace_last(self, line: Line) -> None:
        """In one step, so that a kill leaves one of the two."""
        self._log.flush()
        earlier = (text for text, _ in itertools.pairwise(_texts(self.file.parent)))
        texts = itertools.chain(earlier, [line.text])
        replaced, self._log = self._log, self.file.open_log(_pieces(texts))
        self.last = line
        replaced.close()

    def flush(self) -> None:
        self._log.flush()

    def close(self) -> None:
        self._log.close()

    def _note(self, line: Line) -> bytes:
        self.last = line
        return line.text

    def _intact_lines(self) -> Iterator[Line]:
        """Damage at the very end isn't counted, since a kill may tear the last line."""
        held, before, unread = None, 0, 0
        for text in _texts(self.file.parent):
            line = intact_line(text)
            if not line or line.step < before:
                unread += 1
                continue
            if held and held.step <= line.step:
                before = held.step
                yield held
            elif held:  # Its step is out of order.
                unread += 1
            held = line
            self.damaged_lines, unread = self.damaged_lines + unread, 0
        if held:
            yield held


def _texts(folder: Location) -> Iterator[bytes]:
    """The log's lines, of which the last may be torn."""
    rest = b""
    for piece in (folder / FILE_NAME).log_pieces():
        *whole, rest = (rest + piece).split(b"\n")
        yield from whole
    if rest:
        yield rest


def _parse(text: bytes) -> Row | None:
    with suppress(ValueError, RecursionError):
        row = json.loads(text)
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    return None


def _pieces(texts: Iterable[bytes]) -> Iterator[bytes]:
    rest = iter(texts)
    while some := list(itertools.islice(rest, _ROWS_AT_ONCE)):
        yield b"\n".join([*some, b""])
