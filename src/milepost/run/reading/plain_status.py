"""The facts of a plain Checkpointer's directory, in the same form as a run's.

Its program may append rows to a `metrics.jsonl` there. A step can have several rows, and after a
restart steps repeat, so the order in the file says which row is the latest.
"""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Any

from milepost.checkpoint import CheckpointFacts, DirectoryView, writer_state
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import read_metrics
from milepost.run.reading.run_status import (
    RunFacts,
    SidecarFacts,
    collecting_errors,
    describe_checkpoints,
    job_facts,
    mirror_facts,
    progress_facts,
    sidecar_facts,
)
from milepost.run.records import number
from milepost.storage import Location

_NOT_METRICS = ("step", "steps", "stage", "time")
_TIMED_ROWS = 20
_STATES = {"absent": "unknown", "expected": "starting"}


def is_plain(root: Location) -> bool:
    """Its program's own files may have any names, such as `train` or `run.json`."""
    return DirectoryView(root).has_been_written() and not RunDirectory(root).jobs.exists()


def describe_plain(root: Location) -> RunFacts:
    now, problems, view = time.time(), list[str](), DirectoryView(root)
    saved = describe_checkpoints(root, now, problems)
    writer: dict[str, Any] = {"state": "unknown"}
    rows: list[dict[str, Any]] = []
    followers: dict[str, SidecarFacts] = {}
    mirror = None
    with collecting_errors(problems):
        record = view.writer()
        if isinstance(state := writer_state(record), str):
            writer = {**record, "state": _STATES.get(state, state)}
    with collecting_errors(problems):
        rows = current_rows(root, saved)
    with collecting_errors(problems):
        followers = _follower_facts(view, saved)
    with collecting_errors(problems):
        mirror = mirror_facts(root, saved)
    progress = {
        "state": writer["state"],
        "step": rows[-1]["step"] if rows else 0,
        "steps": next((row["steps"] for row in reversed(rows) if "steps" in row), None),
        "metrics": {name: value for row in rows for name, value in metrics_in(row).items()},
    }
    return {
        "kind": "checkpoints",
        "path": str(root),
        "state": writer["state"],
        **progress_facts(progress, saved, _speed(rows)),
        "jobs": {"writer": job_facts(writer, now)},
        "sidecars": followers,
        "checkpoints": saved,
        "mirror": mirror,
        "restarts": None,
        "goodput_seconds": {},
        "problems": problems,
    }


def current_rows(root: Location, saved: list[CheckpointFacts]) -> list[dict[str, Any]]:
    """The log's rows, less those of steps that a restart has undone and not yet reached again."""
    rows = read_metrics(root)
    reached = max((entry["step"] for entry in [*rows[-1:], *saved]), default=0)
    return [row for row in rows if 0 <= row["step"] <= reached]


def metrics_in(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in _NOT_METRICS}


def _speed(rows: list[dict[str, Any]]) -> float:
    """Steps a second. It is a median, so that the pause at a restart doesn't count."""
    recent = [(number(row, "step"), number(row, "time")) for row in rows[-_TIMED_ROWS:]]
    speeds = [
        (step - earlier_step) / (moment - earlier_moment)
        for (earlier_step, earlier_moment), (step, moment) in itertools.pairwise(recent)
        if step > earlier_step and moment > earlier_moment > 0
    ]
    return statistics.median_high(speeds) if speeds else 0.0


def _follower_facts(view: DirectoryView, saved: list[CheckpointFacts]) -> dict[str, SidecarFacts]:
    registered, reached = view.followers(), view.reached_by_followers()
    scores = {checkpoint["step"]: checkpoint["scores"] for checkpoint in saved}
    described = {}
    for name in sorted({*registered, *reached}):
        last, prefix = reached.get(name), f"{name}/"
        found = {} if last is None else scores.get(last, {})
        own = {key.removeprefix(prefix): found[key] for key in found if key.startswith(prefix)}
        described[name] = sidecar_facts(last, own, registered.get(name, 0), saved)
    return described
