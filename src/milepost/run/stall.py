"""Describes a stall, in which a trainer makes no progress: in its status record, and in words."""

from __future__ import annotations

import signal
from typing import Any, Literal, TypedDict

from milepost.run.records import number

_PHRASES = {
    "starting": "starting up",
    "steps": "in step {step:,}",
    "data": "waiting for data in step {step:,}",
    "saving": "saving",
    "evaluating": "evaluating",
    "closing": "closing",
}
_MOST_RANKS = 8


class Stall(TypedDict):
    """What a stalled trainer is doing, for how long, and which ranks the others wait for."""

    activity: str
    step: int
    """The one that was begun last."""
    seconds: float
    ranks_behind: list[int]


def stall_in(record: Any) -> Stall | None:
    """Returns the stall in a running trainer's record, if it has one. The record may be damaged."""
    found = record.get("stall")
    if record.get("state") != "running" or not isinstance(found, dict):
        return None
    behind = found.get("ranks_behind")
    return {
        "activity": str(found.get("activity")),
        "step": int(number(found, "step")),
        "seconds": number(found, "seconds"),
        "ranks_behind": [r for r in behind if type(r) is int] if isinstance(behind, list) else [],
    }


def details(stall: Stall) -> str:
    """Returns the words that follow "stalled", such as "for 10 s, in step 6"."""
    doing = _PHRASES.get(stall["activity"], "at work").format(step=stall["step"])
    text, behind = f"for {duration(stall['seconds'])}, {doing}", stall["ranks_behind"]
    if len(behind) == 1:
        return f"{text}; rank {behind[0]} is behind"
    rest = f" and {len(behind) - _MOST_RANKS} more" if len(behind) > _MOST_RANKS else ""
    ranks = ", ".join(map(str, behind[:_MOST_RANKS])) + rest
    return f"{text}; ranks {ranks} are behind" if behind else text


def sentence(rank: int | None, stall: Stall) -> str:
    """Says that this rank has stalled. The rank is None in a single process."""
    return f"{_who(rank)} has stalled {details(stall)}."


def ending(
    exit_code: int, stall: Stall, *, is_overdue: bool
) -> tuple[Literal["stopped", "failed"], str]:
    """Returns the state and the reason to record for a trainer that its watchdog ends.

    `is_overdue` says that one signal has waited in vain for a step to end.
    """
    if exit_code > 128:
        name = signal.Signals(exit_code - 128).name
        cause = f"{name}, as no step ended," if is_overdue else f"a second {name},"
        return "stopped", f"by {cause} without a save"
    return "failed", f"stall_timeout ended it, as it had stalled {details(stall)}"


def farewell(rank: int | None, reason: str) -> str:
    """Says why the watchdog ends this rank, and what to do next."""
    return f"{_who(rank)} ends here: {reason}. The same command resumes from the last checkpoint."


def duration(seconds: float) -> str:
    """Writes a time in its two largest units, such as "3 min 20 s"."""
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def _who(rank: int | None) -> str:
    return "The trainer" if rank is None else f"Rank {rank}"
