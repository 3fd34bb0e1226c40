"""The format of `metrics.jsonl`, a run's one record of what it has logged, and how to read it.

Each line is a JSON object, a *row*, with a step and some metrics. A step can have several rows,
such as one of training and one of validation. Numbers that aren't finite are strings. A long run's
log is large, so it is read and rewritten a piece at a time. `training_log` writes it during
training.
"""

from __future__ import annotations

import heapq
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from milepost.checkpoint import encode_scores
from milepost.run.directory import RunDirectory
from milepost.run.records import number
from milepost.storage import Location
from milepost.storage.retry import retrying

FILE_NAME = "metrics.jsonl"
COPY_NAME = ".metrics.copy.jsonl"
"""The second copy of a Trainer's log. It is read only to repair the first."""
WAITING_FILE = "metrics.waiting.jsonl"
"""Has the rows that couldn't be added to the log before a checkpoint was published."""
FRAME = ("step", "stage", "time")
"""The keys of a row that aren't metrics."""
COSTS = "checkpoint/"
"""The prefix of the metrics that say what saving costs."""

_ESCAPE = "metric:"
_CLASHING = re.compile(f"(?:{_ESCAPE})*(?:{'|'.join(FRAME)})")
_LEADING_STEP = re.compile(rb'\{"step": ([0-9]{1,19}),')
_OUR_ROW = re.compile(rb'\{"step": [0-9]+, "stage": 0, "time": .*')
_PLUG_INS_ROW = re.compile(rb'\{.*"step": [0-9]+, "time": [0-9.]+, "steps": (?:[0-9]+|null)\}')
"""A row in the form that the plug-ins' released folders have."""
_TORN_ROW = re.compile(rb'(?:\{"[^}]*)?\0*')
_ROWS_AT_ONCE = 500
_BY_STEP = attrgetter("step")

Row = dict[str, Any]


class Line(NamedTuple):
    """A row as it is stored, without its line break."""

    step: int
    time: float
    text: bytes

    @property
    def names(self) -> frozenset[str]:
        """The names of its metrics. Of two rows with one step and these, only the later counts."""
        metrics = metrics_of(json.loads(self.text))
        return frozenset(name for name in metrics if not name.startswith(COSTS))


def line_of(step: int, stage: int, moment: float, metrics: Mapping[str, float]) -> Line:
    """Encodes a row. A metric that is named like a key of the `FRAME` gets a prefix."""
    row: Row = {"step": step, "stage": stage, "time": round(moment, 3)}
    for name, value in encode_scores(metrics).items():
        row[_ESCAPE + name if _CLASHING.fullmatch(name) else name] = value
    return Line(step, row["time"], json.dumps(row).encode())


def intact_line(text: bytes) -> Line | None:
    """Returns the line with this text, or None if it is torn or damaged."""
    row = _parse(text)
    return Line(row["step"], number(row, "time"), text) if row else None


def metrics_of(row: Row) -> dict[str, Any]:
    """Returns a row's metrics under their own names.

    A row that has no stage is a program's own, in which `steps` is the length of the run.
    """
    return {
        name.removeprefix(_ESCAPE) if _CLASHING.fullmatch(name) else name: value
        for name, value in row.items()
        if name not in FRAME and (name != "steps" or "stage" in row)
    }


def numbers_of(row: Row) -> dict[str, float]:
    """Returns those of a row's metrics that can be read as numbers."""
    numbers = {}
    for name, value in metrics_of(row).items():
        with suppress(TypeError, ValueError, OverflowError):
            numbers[name] = float(value)
    return numbers


def read_metrics(folder: Location, after: int | None = None) -> list[Row]:
    """Returns the intact rows of the log in `folder`: all, or those after a step."""
    return retrying(lambda: list(iterate_rows(folder, after)))


def iterate_rows(folder: Location, after: int | None = None) -> Iterator[Row]:
    """Yields what `read_metrics` returns. The rows up to `after` aren't even parsed."""
    for text in _texts(folder / FILE_NAME):
        if after is not None and (match := _LEADING_STEP.match(text)) and int(match[1]) <= after:
            continue
        if (row := _parse(text)) and (after is None or row["step"] > after):
            yield row


def waiting_lines(folder: Location) -> list[Line]:
    """Returns the rows that a trainer has kept aside, since it couldn't add them to the log."""
    try:
        return list(filter(None, map(intact_line, (folder / WAITING_FILE).read().splitlines())))
    except FileNotFoundError:
        return []


def log_folders(run: RunDirectory) -> list[Location]:
    """Returns the folders that may have a log of this run, of which Milepost writes one."""
    is_apart = run.is_plain and run.own.path != run.train.path
    return [run.own, run.train] if is_apart else [run.train]


def is_our_row(text: bytes, *, is_hosted: bool) -> bool:
    """Returns whether a line in a plain directory's log is Milepost's, and not the program's."""
    return bool(_OUR_ROW.fullmatch(text) or (is_hosted and _PLUG_INS_ROW.fullmatch(text)))


def folder_to_log_in(run: RunDirectory, *, is_hosted: bool) -> Location:
    """Returns the folder of the log that Milepost writes.

    In a plain directory the program may keep a `metrics.jsonl` of its own. Milepost never changes
    that one, and then logs in its hidden folder. `is_hosted` is for a plug-in's directory.
    """
    if not run.is_plain:
        return run.train
    if any(_texts(run.own / FILE_NAME)):
        return run.own
    has_ours = False
    for text in _texts(run.train / FILE_NAME):
        if is_our_row(text, is_hosted=is_hosted):
            has_ours = True
        elif not _TORN_ROW.fullmatch(text):
            return run.own
    # An empty file is one that the program has opened, and not yet written to.
    file = run.train / FILE_NAME
    return run.own if not has_ours and isinstance(file.path, Path) and file.exists() else run.train


class MetricsLog:
    """Rewrites a log so that it ends at `last_step` and has each row once, and then appends to it.

    The steps after `last_step` are about to be redone. `added` are more rows to put in, in the
    order of their steps, and `inspect` is called with each row that stays.

    A Trainer's log gets back from its copy the rows that it has lost. One that `is_plain` has no
    copy, and steps that go backwards there are taken for ones that were redone, and not for damage.
    """

    def __init__(
        self,
        folder: Location,
        last_step: int,
        added: Iterable[Line] = (),
        inspect: Callable[[Line], None] = lambda _: None,
        *,
        is_plain: bool = False,
    ) -> None:
        self.file = folder / FILE_NAME
        self.last_rows: list[Line] = []
        """The rows of the last step that has any."""
        self.damaged_lines = self._size = 0
        """How many lines were unreadable or out of order, in both copies together."""
        if is_plain:
            lines = iter(sorted(filter(None, map(intact_line, _texts(self.file))), key=_BY_STEP))
        else:  # Of two rows that are alike the later counts, which is the first copy's.
            copies = map(self._lines_in_order, (folder / COPY_NAME, self.file))
            lines = heapq.merge(*copies, key=_BY_STEP)
        kept = heapq.merge((x for x in lines if x.step <= last_step), added, key=_BY_STEP)

        def texts() -> Iterator[bytes]:
            for line in each_once(kept):
                inspect(line)
                self._note(line)
                yield line.text

        with ExitStack() as stack:
            self._logs = [stack.enter_context(closing(self.file.open_log(_pieces(texts()))))]
            if not is_plain:
                copy = (folder / COPY_NAME).open_log(self.file.log_pieces())
                self._logs.append(stack.enter_context(closing(copy)))
            self._closing = stack.pop_all()

    @property
    def last_step(self) -> int:
        """The step of the last row, or -1 if there is none."""
        return self.last_rows[-1].step if self.last_rows else -1

    @property
    def last_means(self) -> dict[str, float]:
        """The metrics of the last step, less the costs of saving."""
        rows = (numbers_of(json.loads(line.text)) for line in self.last_rows)
        return {k: v for row in rows for k, v in row.items() if not k.startswith(COSTS)}

    def was_written_by_another(self) -> bool:
        """Whether a local file's size shows that someone else has written to it."""
        path = self.file.path
        return isinstance(path, Path) and path.stat().st_size != self._size

    def write(self, line: Line) -> None:
        """Appends a row, which readers see within a few seconds."""
        for log in self._logs:
            log.append(line.text + b"\n")
        self._note(line)

    def flush(self) -> None:
        """Makes the rows so far durable. Any thread may call it."""
        for log in self._logs:
            log.flush()

    def close(self) -> None:
        """Closes the files, without making them durable."""
        self._closing.close()

    def _note(self, line: Line) -> None:
        self.last_rows = [*self.last_rows, line] if line.step == self.last_step else [line]
        self._size += len(line.text) + 1

    def _lines_in_order(self, file: Location) -> Iterator[Line]:
        """Damage at the very end isn't counted, since a kill may tear the last line."""
        held, before, unread = None, 0, 0
        for text in _texts(file):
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


def each_once(lines: Iterable[Line]) -> Iterator[Line]:
    """Leaves out each row that a later one of its step replaces. The steps must be in order."""
    for _, group in itertools.groupby(lines, _BY_STEP):
        rows = list(group)
        is_one = len(set(rows)) == 1
        yield from rows[:1] if is_one else {line.names: line for line in rows}.values()


def _texts(file: Location) -> Iterator[bytes]:
    """The log's lines, of which the last may be torn."""
    rest = b""
    for piece in file.log_pieces():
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
