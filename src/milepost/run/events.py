"""TensorBoard event files, written through `storage` so that they work on object stores too.

A TensorBoard that is running never reads a byte twice, so a point is taken back only by a later
record, and its two loaders need different ones (`_dropping`). The Python loader also reads files in
the order of their names, and stops for good if the one that it is reading is deleted. The Rust
loader holds a descriptor for each file.
"""

from __future__ import annotations

import bisect
import itertools
import math
import re
import struct
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import text as text_summary

from milepost.run.metrics_log import Line
from milepost.scrubbing import escape_surrogates
from milepost.storage import Location, Log

TRAINER = "milepost"
"""The last part of the names of the trainer's files."""

_PREFIX = "events.out.tfevents"
_FILE = re.compile(rf"{re.escape(_PREFIX)}\.([0-9]+)\.(.+?)(?:\.segment-[0-9-]+)?")
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")

_MOST_FILES = 6
_SPARED_FILES = 3
"""The newest aren't merged, since a running TensorBoard may still be reading one of them."""
_MERGED_BYTES = 4 << 20


class Point(NamedTuple):
    """The values of some metrics at one step, and the time at which they were logged."""

    step: int
    time: float
    scalars: Mapping[str, float]

    def agrees_with(self, scalars: Mapping[str, float]) -> bool:
        """Returns whether these are the point's own values, as far as float32 can tell."""
        rounded = Event.FromString(_body(_scalars(self._replace(scalars=scalars)))).summary.value
        return len(rounded) == len(self.scalars) and all(
            _is_close(value.simple_value, self.scalars.get(value.tag)) for value in rounded
        )


class Restart(NamedTuple):
    """A record that makes TensorBoard drop the earlier points from this step on."""

    step: int


class EventLog:
    """A new event file for one start of the trainer.

    It begins by telling TensorBoard to drop the steps after `last_step`, which will be redone, and
    continues with `points`.
    """

    def __init__(self, folder: Location, last_step: int, points: Iterable[Point] = ()) -> None:
        dropping = _dropping(last_step + 1, _tags_after(folder, last_step))
        self._log = _begin_file(folder, TRAINER, itertools.chain([dropping], map(_scalars, points)))
        with suppress(OSError):  # The next start tries again.
            _merge_older_files(folder, TRAINER)

    def write(self, step: int, scalars: Mapping[str, float], moment: float | None = None) -> None:
        """Appends one step's scalars, logged at the time `moment`, or now."""
        self._log.append(_scalars(Point(step, moment or time.time(), scalars)))

    def flush(self) -> None:
        """Makes all that has been written durable."""
        self._log.flush()

    def close(self) -> None:
        """Flushes and closes the file."""
        self._log.close()


class Curves:
    """The curves that TensorBoard shows for a scorer's folder, and a way to change them.

    Unlike the trainer's rows, scores may come twice and in any order. So this reads what the
    folder's files show, in `points`, and writes the records that get a running TensorBoard from
    there to the right picture. `name` ends the names of the files that it writes.
    """

    def __init__(self, folder: Location, name: str) -> None:
        self._folder, self._name = folder, name
        self.points: dict[int, Point] = {}
        self._steps: list[int] = []
        self._last_steps: dict[str, int] = {}
        """Each tag's last step. The Rust loader drops all that isn't before a tag's next point."""
        self._disorder = math.inf
        """The first step that the files have twice or out of order."""
        self._log: Log | None = None
        self._is_crowded = len(_files(folder, name)) > _MOST_FILES
        for record in _decoded(itertools.chain(*_files(folder))):
            if isinstance(record, Restart):
                self._cut(record.step)
            else:
                if self._is_late(record):
                    self._disorder = min(self._disorder, record.step)
                self._add(record)

    @property
    def needs_tidying(self) -> bool:
        """Whether the files are too many or out of order, which any `update` puts right."""
        return self._is_crowded or self._disorder < math.inf

    def update(self, points: Collection[Point] = (), dropped: Collection[int] = ()) -> None:
        """Drops the steps in `dropped` and adds `points`, durably.

        After an OSError this object no longer knows what the files show, so make a new one.
        """
        points = sorted(map(_as_tagged, points), key=lambda point: point.step)
        dropped = {step for step in dropped if step in self.points}
        first = min([self._disorder, *dropped, *(p.step for p in points if self._is_late(p))])
        records = []
        if first < math.inf:
            first = min([int(first), *(point.step for point in points[:1])])
            later = self._cut(first)
            points = [*(point for point in later if point.step not in dropped), *points]
            tags = {tag for point in later for tag in point.scalars}
            replaced = {tag for point in points if point.step == first for tag in point.scalars}
            records.append(_dropping(first, tags - replaced))
        by_step: dict[int, Point] = {}
        for point in points:
            by_step[point.step] = _joined(by_step.get(point.step), point)
        for step in sorted(by_step):
            self._add(by_step[step])
            records.append(_scalars(by_step[step]))
        self._write(b"".join(records))

    def close(self) -> None:
        """Closes the open file. It never fails, since each update has been flushed."""
        log, self._log = self._log, None
        if log:
            with suppress(OSError):
                log.close()

    def _write(self, records: bytes) -> None:
        if self._log:
            self._log.append(records)
            self._log.flush()
            return
        if records:
            self._log = _begin_file(self._folder, self._name, [records])
        _merge_older_files(self._folder, self._name)
        self._is_crowded = False

    def _is_late(self, point: Point) -> bool:
        return any(self._last_steps.get(tag, -1) >= point.step for tag in point.scalars)

    def _add(self, point: Point) -> None:
        if point.step not in self.points:
            bisect.insort(self._steps, point.step)
        self.points[point.step] = _joined(self.points.get(point.step), point)
        for tag in point.scalars:
            self._last_steps[tag] = max(point.step, self._last_steps.get(tag, -1))

    def _cut(self, step: int) -> list[Point]:
        """Takes out the points from this step on."""
        place = bisect.bisect_left(self._steps, step)
        later = [self.points.pop(at) for at in self._steps[place:]]
        del self._steps[place:]
        self._last_steps = {tag: min(at, step - 1) for tag, at in self._last_steps.items()}
        if self._disorder >= step:
            self._disorder = math.inf
        return later


class MissingPoints:
    """Walks the trainer's events beside its log, to find the first row that they lack."""

    def __init__(self, folder: Location, last_step: int) -> None:
        self._points = _surviving_points(folder, last_step)
        self._next: Point | None = None
        self.first_missing: int | None = None

    def check(self, line: Line) -> None:
        """Looks for this row's point. Call it with each row, in order."""
        is_charted = False
        while (point := self._next or next(self._points, None)) and point.step <= line.step:
            # An older point is a withdrawn one, whose withdrawal has been lost.
            is_charted |= point.step == line.step and point.time > line.time - 0.001
            self._next = None
        self._next = point
        if not is_charted and self.first_missing is None:
            self.first_missing = line.step


def _surviving_points(folder: Location, last_step: int) -> Iterator[Point]:
    """The points up to a step that no later start has dropped, as far as they can be read."""
    with suppress(OSError):
        restarts = [
            record.step - 1 for record in _read_steps(folder) if isinstance(record, Restart)
        ]
        limits = list(itertools.accumulate([last_step, *reversed(restarts)], min))
        latest = 1
        for record in _read_steps(folder):
            if isinstance(record, Restart):
                del limits[max(1, len(limits) - 1) :]
            elif latest <= record.step <= limits[-1]:
                latest = record.step
                yield record


def _read_steps(folder: Location) -> Iterator[Point | Restart]:
    """Yields the trainer's records in order, but quickly: unchecked, and without the scalars."""
    for event in _events(itertools.chain(*_files(folder, TRAINER)), is_checked=False):
        values = event.summary.value
        if values and values[0].HasField("simple_value"):
            yield Point(event.step, event.wall_time, {})
        elif event.session_log.status == SessionLog.START:
            yield Restart(event.step)


def write_events(
    folder: Location,
    step: int,
    name: str,
    scalars: Mapping[str, float],
    texts: Mapping[str, str] | None = None,
) -> None:
    """Writes one whole event file, for a job that writes only once.

    `texts` appear as code blocks under their tags. Writing the same step and name again replaces
    the file.
    """
    records = [_opening(), _scalars(Point(step, time.time(), scalars))]
    for tag, text in (texts or {}).items():
        block = "\n".join(f"    {line}" for line in text.splitlines())  # A Markdown code block.
        records.append(_framed(Event(step=step, summary=text_summary(tag, block))))
    (folder / f"{_PREFIX}.{step:010d}.{name}").write(b"".join(records))


def _joined(earlier: Point | None, point: Point) -> Point:
    return point._replace(scalars={**earlier.scalars, **point.scalars}) if earlier else point


def _as_tagged(point: Point) -> Point:
    """A tag must be valid UTF-8, which a metric that is named after a file needn't be."""
    scalars = {escape_surrogates(name): value for name, value in point.scalars.items()}
    return point._replace(scalars=scalars)


def _is_close(first: float, second: float | None) -> bool:
    if second is None:
        return False
    return math.isclose(first, second, rel_tol=1e-6) or (math.isnan(first) and math.isnan(second))


# Records


def _framed(event: Any) -> bytes:
    event.wall_time = event.wall_time or time.time()
    data: bytes = event.SerializeToString()
    header = _HEADER.pack(len(data), masked_crc32c(struct.pack("<Q", len(data))))
    return header + data + _CHECKSUM.pack(masked_crc32c(data))


def _opening() -> bytes:
    return _framed(Event(file_version="brain.Event:2"))


def _scalars(point: Point) -> bytes:
    event = Event(step=point.step, wall_time=point.time)
    for tag, value in _as_tagged(point).scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return _framed(event)


def _dropping(step: int, tags: Collection[str]) -> bytes:
    """Makes TensorBoard drop the points from this step on. `tags` are those that have any.

    The Rust loader does so for a tag that gets an earlier step, and shows no value that isn't a
    float32. The Python loader does so at a START event, except at the first that it reads.
    """
    blank = Event(step=step)
    for tag in sorted(tags):
        value = blank.summary.value.add(
            tag=tag, tensor={"dtype": "DT_DOUBLE", "double_val": [math.nan]}
        )
        value.metadata.plugin_data.plugin_name = "scalars"
    start = Event(step=step, session_log=SessionLog(status=SessionLog.START))
    return (_framed(blank) if tags else b"") + _framed(start) * 2


def _frames(file: Location, *, is_checked: bool) -> Iterator[bytes]:
    """Yields a file's records up to the first that is torn or damaged."""
    data = b""
    for piece in file.log_pieces():
        data, at = data + piece, 0
        while at + _HEADER.size <= len(data):
            size, checksum = _HEADER.unpack_from(data, at)
            end = at + _HEADER.size + size + _CHECKSUM.size
            if (is_checked or end > len(data)) and masked_crc32c(data[at : at + 8]) != checksum:
                return
            if end > len(data):
                break
            frame, at = data[at:end], end
            if is_checked and _CHECKSUM.pack(masked_crc32c(_body(frame))) != frame[-4:]:
                return
            yield frame
        data = data[at:]


def _body(frame: bytes) -> bytes:
    return frame[_HEADER.size : -_CHECKSUM.size]


def _events(files: Iterable[Location], *, is_checked: bool) -> Iterator[Any]:
    for file in files:
        with suppress(DecodeError):
            yield from (Event.FromString(_body(f)) for f in _frames(file, is_checked=is_checked))


def _decoded(files: Iterable[Location]) -> Iterator[Point | Restart]:
    for event in _events(files, is_checked=True):
        values = [value for value in event.summary.value if value.HasField("simple_value")]
        if values:
            yield Point(event.step, event.wall_time, {v.tag: v.simple_value for v in values})
        elif event.session_log.status == SessionLog.START:
            yield Restart(event.step)


def _tags_after(folder: Location, last_step: int) -> set[str]:
    """The trainer's tags that still have a point after `last_step`.

    The search ends at the newest file that went back to that step, which dropped all earlier ones.
    """
    tags: set[str] = set()
    for files in reversed(_files(folder, TRAINER)):
        has_gone_back = False
        for event in _events(files, is_checked=False):
            if event.session_log.status == SessionLog.START:
                has_gone_back |= event.step <= last_step + 1
            elif event.step > last_step:
                tags.update(v.tag for v in event.summary.value if v.HasField("simple_value"))
        if has_gone_back:
            break
    return tags


# Files


def _files(folder: Location, name: str | None = None) -> list[list[Location]]:
    """The event files of one writer, or of all. On an object store each is a list of segments."""
    matches = [m for m in map(_FILE.fullmatch, folder.names()) if m and name in (None, m[2])]
    groups = itertools.groupby(matches, key=lambda match: match.groups())
    return [[folder / match[0] for match in group] for _, group in groups]


def _begin_file(folder: Location, name: str, records: Iterable[bytes]) -> Log:
    """Opens a new event file, whose name sorts last even if this machine's clock is behind."""
    earlier = [int(match[1]) for match in map(_FILE.fullmatch, folder.names()) if match]
    stamp = max(int(time.time()), max(earlier, default=0) + 1)
    folder.make_folder()
    return (folder / f"{_PREFIX}.{stamp}.{name}").open_log(itertools.chain([_opening()], records))


def _merge_older_files(folder: Location, name: str) -> None:
    """Joins neighbouring files under the first one's name, so TensorBoard reads the same records.

    After a kill it reads some records twice. That does no harm: each of the trainer's files begins
    by dropping its own steps, and `Curves` notices the repeats in a scorer's.
    """
    logs = _files(folder, name)
    if len(logs) <= _MOST_FILES:
        return
    groups: list[list[Location]] = [[]]
    total = 0
    for file, *segments in logs[:-_SPARED_FILES]:
        with closing(file.open_reader()) as reader:
            size = _MERGED_BYTES + 1 if segments else reader.size
        if total + size > _MERGED_BYTES:
            groups.append([])
            total = 0
        groups[-1].append(file)
        total += size
    for group in (group for group in groups if len(group) > 1):
        group[0].write(b"".join(f for file in group for f in _frames(file, is_checked=True)))
        for file in group[1:]:
            file.remove()
