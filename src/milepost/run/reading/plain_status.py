"""The facts of a plain directory, a Checkpointer's or a plug-in's, in the same form as a run's.

Its program may keep a `metrics.jsonl` of its own there. In that, steps repeat after a restart, so
the order in the file says which row is the latest.
"""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Any

from milepost.checkpoint import CheckpointFacts, DirectoryView, writer_state
from milepost.run import goodput, job_status
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import log_folders, metrics_of, read_metrics
from milepost.run.reading.run_status import (
    RunFacts,
    SidecarFacts,
    collecting_errors,
    describe_checkpoints,
    job_facts,
    mirror_facts,
    progress_facts,
    sidecar_facts,
    speed_of,
)
from milepost.run.records import number
from milepost.storage import Location

_TIMED_ROWS = 20
_STATES = {"absent": "unknown", "expected": "starting"}


def is_plain(root: Location) -> bool:
    """Whether this is a plain directory, whose program's files may be named like a run's."""
    return DirectoryView(root).has_been_written() and not RunDirectory(root).jobs.exists()


def describe_plain(root: Location) -> RunFacts:
    """Returns the facts of a plain directory. What can't be read is among their `problems`."""
    now, problems, view = time.time(), list[str](), DirectoryView(root)
    saved = describe_checkpoints(root, now, problems)
    writer: dict[str, Any] = {"state": "unknown"}
    rows: list[dict[str, Any]] = []
    followers: dict[str, SidecarFacts] = {}
    attempts: list[job_status.JobRecord] = []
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
    with collecting_errors(problems):
        attempts = job_status.read_attempts(RunDirectory(root, is_plain=True), problems)
    last: dict[str, Any] = dict(attempts[-1]) if attempts else {}
    # The writer's record says how it has ended, since a Checkpointer that only saves has no other.
    # A writer that its watchdog has ended counts as dead there.
    if last and last.get("pid") == writer.get("pid") and writer["state"] in (last["state"], "dead"):
        writer |= {key: last[key] for key in ("state", "stall", "reason") if key in last}
    lengths = [row["steps"] for row in rows if "steps" in row and "stage" not in row]
    logged = {name: value for row in rows for name, value in metrics_of(row).items()}
    progress = writer | {
        "step": max(number(last, "step"), rows[-1]["step"] if rows else 0),
        "steps": last.get("steps", lengths[-1] if lengths else None),
        "metrics": last.get("metrics", {}) | logged,
    }
    jobs = {"writer": job_facts(writer, now)}
    return {
        "kind": "checkpoints",
        "path": str(root),
        "state": jobs["writer"]["state"],
        **progress_facts(progress, saved, _speed(rows) or speed_of(last)),
        "jobs": jobs,
        "sidecars": followers,
        "checkpoints": saved,
        "mirror": mirror,
        "restarts": len(goodput.restarts(attempts)) if attempts else None,
        "goodput_seconds": goodput.split_time(attempts) if attempts else {},
        "problems": problems,
    }


def current_rows(root: Location, saved: list[CheckpointFacts]) -> list[dict[str, Any]]:
    """The log's rows, less those of steps that a restart has undone and not yet reached again."""
    logs = [read_metrics(folder) for folder in log_folders(RunDirectory(root, is_plain=True))]
    ends = [*(rows[-1] for rows in logs if rows), *saved]
    reached = max((entry["step"] for entry in ends), default=0)
    return [row for rows in logs for row in rows if 0 <= row["step"] <= reached]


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
