"""TensorBoard event files, written through `storage` so that they work on object stores too."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import text as text_summary

from milepost.storage import Location

_PREFIX = "events.out.tfevents"


def _framed(event: Any) -> bytes:
    event.wall_time = time.time()
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    checks = [struct.pack("<I", masked_crc32c(part)) for part in (length, data)]
    return length + checks[0] + data + checks[1]


def _opening() -> bytes:
    return _framed(Event(file_version="brain.Event:2"))


def _scalars(step: int, scalars: Mapping[str, float]) -> bytes:
    event = Event(step=step)
    for tag, value in scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return _framed(event)


class EventLog:
    """A growing file. It starts by telling TensorBoard to drop what it has after `last_step`."""

    def __init__(self, folder: Location, last_step: int) -> None:
        restart = Event(step=last_step + 1, session_log=SessionLog(status=SessionLog.START))
        # TensorBoard reads files in the order of their names, so this one must sort last even
        # where this machine's clock is behind.
        earlier = [name.split(".")[3] for name in folder.names() if name.startswith(f"{_PREFIX}.")]
        stamp = max([int(time.time()), *(int(text) + 1 for text in earlier if text.isdigit())])
        # TensorBoard ignores the first START event that it reads, so each file has two.
        start = _opening() + _framed(restart) * 2
        self._log = (folder / f"{_PREFIX}.{stamp}.milepost").open_log(start)

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        self._log.append(_scalars(step, scalars))

    def close(self) -> None:
        self._log.close()


def event_file(folder: Location, step: int, name: str) -> Location:
    return folder / f"{_PREFIX}.{step:010d}.{name}"


def write_events(
    folder: Location,
    step: int,
    name: str,
    scalars: Mapping[str, float],
    texts: Mapping[str, str] | None = None,
) -> None:
    """One whole file for one step. Writing it again replaces it, so no step ever shows twice."""
    records = [_opening(), _scalars(step, scalars)]
    for tag, text in (texts or {}).items():
        block = "\n".join(f"    {line}" for line in text.splitlines())  # A Markdown code block.
        records.append(_framed(Event(step=step, summary=text_summary(tag, block))))
    event_file(folder, step, name).write(b"".join(records))
