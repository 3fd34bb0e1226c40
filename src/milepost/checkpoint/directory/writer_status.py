"""The record from which readers know how a directory's writer fares, and what it keeps.

It lies in `.milepost/writer.json`, and `DirectoryOwner` rewrites it at each heartbeat. It may be
damaged, or lack fields, so the `recorded_…` functions check what they return.
"""

from typing import Any, Literal, TypedDict, cast, get_args

from milepost.checkpoint.format import names
from milepost.checkpoint.policy import Keep
from milepost.errors import UsageError
from milepost.storage import Location
from milepost.storage.heartbeat import is_alive

WriterState = Literal[
    "absent", "unknown", "expected", "running", "finished", "stopped", "failed", "dead"
]
"""How a writer fares, or how it ended.

`absent` means that there has been none, `unknown` that its status is damaged, `expected` that one
is about to start, and `dead` that its process vanished without a word.
"""


class MirrorStatus(TypedDict, total=False):
    """What a writer knows of its mirror."""

    path: str
    step: int | None
    """The step of the newest checkpoint that the mirror is known to hold."""
    save_id: str | None
    problem: str | None
    """Why the last try to reach it failed."""


class WriterStatus(TypedDict, total=False):
    """The fields of the status. It also has the heartbeat's stamp: who wrote it, and when."""

    state: WriterState
    label: str
    keep: dict[str, Any]
    pinned: int | list[int] | None
    """The step or steps that stay whatever the rules say."""
    saved: int | None
    """The last step that was saved under these rules."""
    reached: int | None
    """The newest step that any writer has saved here, and not retired. It may lag behind."""
    opening: str
    """Tells this writer from every other."""
    mirror: MirrorStatus


def status_file(root: Location) -> Location:
    """Returns where a directory's status lies."""
    return names.store_of(root) / "writer.json"


def read_status(root: Location) -> WriterStatus:
    """Reads the status. It is empty where there has been no writer, and "unknown" if damaged."""
    file = status_file(root)
    record = file.read_record()
    if record is None and not file.exists():
        return {}
    record = record or file.read_record()  # A first writer may have come since the first look.
    if record and record.get("state") in get_args(WriterState):
        return cast(WriterStatus, record)
    return {"state": "unknown"}


def writer_state(status: WriterStatus) -> WriterState:
    """Returns the recorded state, or "dead" for a writer that should be running and isn't alive."""
    state = status.get("state", "absent")
    return "dead" if state in ("expected", "running") and not is_alive(dict(status)) else state


def recorded_keep(status: WriterStatus) -> Keep | None:
    """Returns the writer's rules, or None where the status has no valid ones."""
    try:
        return Keep(**status["keep"])
    except (KeyError, TypeError, UsageError):
        return None


def recorded_mirror(status: WriterStatus) -> MirrorStatus:
    """Returns the mirror's status, which is empty where the writer has no mirror."""
    mirror = status.get("mirror")
    return mirror if isinstance(mirror, dict) else {}


def recorded_pins(status: WriterStatus) -> frozenset[int]:
    """Returns the steps that the writer has pinned."""
    pinned = status.get("pinned")
    steps = pinned if isinstance(pinned, list) else [pinned]
    return frozenset(step for step in steps if isinstance(step, int))
