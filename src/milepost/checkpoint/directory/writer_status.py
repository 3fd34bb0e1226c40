"""The record from which readers know how a directory's writer fares, and what it keeps."""

from typing import Any, Literal, TypedDict, cast

from milepost.checkpoint.format import names
from milepost.checkpoint.policy import Keep
from milepost.errors import UsageError
from milepost.storage import Location
from milepost.storage.heartbeat import is_alive

WriterState = Literal["absent", "expected", "running", "finished", "stopped", "failed", "dead"]


class WriterStatus(TypedDict, total=False):
    """The file also has the heartbeat's stamp, which says who wrote it and when."""

    state: WriterState
    label: str
    keep: dict[str, Any]
    pinned: int | None
    """A step that stays whatever the rules say."""
    saved: int | None
    """The last step that was saved under these rules."""


def status_file(root: Location) -> Location:
    return root / names.STORE / "writer.json"


def read_status(root: Location) -> WriterStatus:
    """Empty where there has been no writer."""
    return cast(WriterStatus, status_file(root).read_record() or {})


def writer_state(status: WriterStatus) -> WriterState:
    state = status.get("state", "absent")
    return "dead" if state in ("expected", "running") and not is_alive(dict(status)) else state


def recorded_keep(status: WriterStatus) -> Keep | None:
    try:
        return Keep(**status["keep"])
    except (KeyError, TypeError, UsageError):
        return None


def recorded_pin(status: WriterStatus) -> int | None:
    pinned = status.get("pinned")
    return pinned if isinstance(pinned, int) else None
