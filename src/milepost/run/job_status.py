"""Each job's status file, from which come progress bars, `status` and the goodput figures."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypedDict, cast

from milepost.errors import Interrupted, MilepostError
from milepost.run.directory import RunDirectory
from milepost.storage import Location
from milepost.storage.heartbeat import Heartbeat, is_alive

JobState = Literal["running", "finished", "stopped", "failed", "dead"]


_STATUS = ".status.json"
_process_start: list[float] = []


class JobRecord(TypedDict, total=False):
    """A job's status file. It is rewritten at each heartbeat, and once more when the job ends."""

    state: JobState
    reason: str
    """Why it ended."""
    started: float
    time: float
    """When the record was last written."""
    expires: float
    host: str
    machine: str | None
    pid: int

    # Only the trainer's record has these.
    steps: int
    stages: int
    seconds: dict[str, float]
    """The time spent on each activity since this start."""
    saving: dict[str, float]

    # And these, only once it has resumed or built its first stage.
    first_step: int
    step: int
    stage: int
    steps_taken: int
    """Since this start, including any that a roll-back has undone."""
    metrics: dict[str, float | str]


def note_process_start() -> None:
    """For a process that exists to run one job: its imports count as that job's start-up."""
    _process_start[:] = [time.time()]


class JobStatus:
    """Keeps a job's record current. `describe` adds fields, on the heartbeat's thread."""

    def __init__(
        self,
        run: RunDirectory,
        job: str,
        describe: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        self.started = _process_start.pop() if _process_start else time.time()
        self._fields: JobRecord = {"state": "running", "started": self.started}
        run.jobs.make_folder()
        file = status_file(run, job)
        # Goodput is summed over all starts of the trainer, so keep the record of the last one.
        if job == "trainer" and (earlier := file.read_record()):
            archive = run.jobs / f"trainer.{earlier.get('started', 0):.6f}.attempt.json"
            archive.write_record(earlier)
        # The trainer's record is written more often, since it drives the progress bar.
        period = max(0.5, 5 * run.root.poll_seconds) if job == "trainer" else None
        self._heartbeat = Heartbeat(file, lambda: {**describe(), **self._fields}, period)
        self._heartbeat.start()

    def end(self, state: JobState, reason: str = "") -> None:
        self._fields = self._fields | {"state": state, "reason": reason}
        self._heartbeat.stop()
        with suppress(OSError):  # A failure to write mustn't hide the job's own error.
            self._heartbeat.beat(durable=True)

    def __enter__(self) -> JobStatus:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(*(ending(error) if error else ("finished", "")))


def ending(error: BaseException) -> tuple[Literal["stopped", "failed"], str]:
    """The state and the reason to record for a job that this error ended."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return "stopped", "by a signal"
    name = "" if isinstance(error, MilepostError) else f"{type(error).__name__}: "
    return "failed", f"{name}{error}"[:2000]


def read_status(run: RunDirectory, job: str) -> JobRecord | None:
    """A job that says it is running, but whose heartbeat has ceased, is given as dead."""
    record = status_file(run, job).read_record()
    if record and record.get("state") == "running" and not is_alive(record):
        record["state"] = "dead"
    return cast(JobRecord | None, record)


def seconds_left(trainer: JobRecord) -> float | None:
    """At the speed that the trainer last logged."""
    speed = float(trainer.get("metrics", {}).get("steps/sec", 0))
    return (trainer["steps"] - trainer["step"]) / speed if speed else None


def job_names(run: RunDirectory) -> list[str]:
    return [name.removesuffix(_STATUS) for name in run.jobs.names() if name.endswith(_STATUS)]


def status_file(run: RunDirectory, job: str) -> Location:
    return run.jobs / f"{job}{_STATUS}"


def read_attempts(run: RunDirectory) -> list[JobRecord]:
    """The last record of each start of the trainer, oldest first."""
    files = [name for name in run.jobs.names() if name.endswith(".attempt.json")]
    records = [cast(JobRecord | None, (run.jobs / name).read_record()) for name in files]
    records.append(read_status(run, "trainer"))
    by_start = {r["started"]: r for r in records if r and isinstance(r.get("started"), int | float)}
    return [by_start[started] for started in sorted(by_start)]
