"""A few numbers in shared memory, which other processes can read while a trainer hangs."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from typing import IO, Literal, get_args

Activity = Literal["starting", "steps", "data", "saving", "evaluating", "closing", "idle"]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)


class Board(ctypes.Structure):
    """What a trainer and its watchdog tell each other.

    Each field is one machine word, so a reader never sees half of a write.
    """

    # The trainer writes these.
    position: int
    """Goes up whenever an activity begins or makes progress. `activity_at` decodes it."""
    step: int
    """The step that was begun last."""
    stages: int
    """How often a stage has been built."""
    steps_done: int
    """Of this task, since its stage was built."""
    evaluations_done: int
    """Of this split, likewise."""
    saves_done: int
    save_seconds: float
    """How long the last save took to write, which the loop may have to wait for."""
    calls: int
    """Goes up whenever the signals so far no longer count, as when one has been answered."""
    reminded: int
    """The last `overdue` position at which the trainer's signal handler was able to run."""
    pulse: int
    """Goes up for as long as the trainer's threads can run."""
    compiling: int
    """Goes up while any rank is seen to compile."""

    # The watchdog writes these.
    still_seconds: float
    """How long the position has stayed the same."""
    suspect: int
    """The position, once it is halfway to being stalled or has lasted several seconds."""
    stalled: int
    """The position, once it is stalled."""
    stalled_seconds: ctypes.Array[ctypes.c_double]
    """The sum of all stalls, for each activity."""
    overdue: int
    """The position, once it has lasted too long for a held signal to wait any more."""
    exit_code: int
    """Tells the trainer to end."""

    # And either of them writes these.
    held_signal: int
    """A stop signal that waits for a step to end, or 0."""
    logged: int
    """The last position whose stacks were logged."""

    _fields_ = (
        *((name, ctypes.c_int64) for name, kind in __annotations__.items() if kind == "int"),
        *((name, ctypes.c_double) for name, kind in __annotations__.items() if kind == "float"),
        ("stalled_seconds", ctypes.c_double * len(ACTIVITIES)),
    )

    def stalled_by_activity(self) -> dict[str, float]:
        """The seconds of all stalls so far, for each activity that has had any."""
        return {name: s for name, s in zip(ACTIVITIES, self.stalled_seconds, strict=True) if s}


def activity_at(position: int) -> Activity:
    """Returns the activity that a board's `position` stands for."""
    return ACTIVITIES[position % len(ACTIVITIES)]


def new_file() -> IO[bytes]:
    """An empty file without a name; in memory where possible, since a disk may be what hangs."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("milepost-board"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def open_board(descriptor: int) -> Board:
    """Maps the board in this file, so that each write shows in all processes that have it."""
    os.ftruncate(descriptor, ctypes.sizeof(Board))
    return Board.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Board)))


def read_board(descriptor: int) -> Board:
    """Returns a copy of the board in this file. It is blank where nobody has opened the board."""
    size = ctypes.sizeof(Board)
    return Board.from_buffer_copy(os.pread(descriptor, size, 0).ljust(size, b"\0"))
