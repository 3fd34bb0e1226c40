"""Each job's status file, from which come progress bars, `status` and the goodput figures."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypedDict, cast

from milepost.errors import Interrupted, MilepostError, StorageError
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.records import number
from milepost.run.stall import Stall
from milepost.scrubbing import censor
from milepost.storage import Location
from milepost.storage.failures import is_unreadable
from milepost.storage.heartbeat import Heartbeat, is_alive, stamp

logger = Logger(__name__)

JobState = Literal["running", "finished", "stopped", "failed", "dead"]


_STATUS = ".status.json"
ATTEMPT = ".attempt.json"
_TEXTS = ("state", "reason", "host")
_NUMBERS = (
    "started",
    "time",
    "pid",
    "steps",
    "stages",
    "first_step",
    "step",
    "stage",
    "steps_taken",
)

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
    stalled_seconds: dict[str, float]
    """The part of each of those that went to stalls."""
    stall: Stall
    """Only while it is stalled."""
    saving: dict[str, float]

    # And these, only once it has resumed or built its first stage.
    first_step: int
    step: int
    stage: int
    steps_taken: int
    """Since this start, including any that a roll-back has undone."""
    metrics: dict[str, float | str]


def note_process_start(started: float) -> None:
    """For a process that exists to run one job: its imports count as that job's start-up."""
    _process_start[:] = [started]


class _Reporter(Heartbeat):
    """A record that can't be written neither ends the job nor hides its error."""

    _has_written = _has_warned = keeps_durably = False
    last_attempt: JobRecord | None = None
    """Goodput is summed over all starts of the trainer, so the last one's record gets a file of its
    own, before a heartbeat replaces it."""

    def beat(self, *, durable: bool = False) -> None:
        try:
            if not self._has_written:
                self._location.parent.make_folder()
                self._location.parent.clear_partial_writes()
            if earlier := self.last_attempt:
                name = f"trainer.{earlier['started']:.6f}{ATTEMPT}"
                (self._location.parent / name).write_record(
                    dict(earlier), durable=self.keeps_durably
                )
                self.last_attempt = None
            super().beat(durable=durable)
            self._has_written = True
        except OSError as error:
            if not (self._has_written or self._has_warned):
                self._has_warned = True
                logger.trouble(
                    "%s can't be written, so it is out of date: %s", self._location, error
                )


def _last_attempt(file: Location) -> JobRecord | None:
    with suppress(OSError):
        if (earlier := _read(file)) and "started" in earlier:
            return earlier
        if not file.exists():
            return None
    logger.trouble("%s is damaged, so the goodput leaves out the last start.", file)
    return None


class JobStatus:
    """Keeps a job's record current. `describe` adds fields, on the heartbeat's thread.

    The job counts as started with its process, if that exists only for it, or else at `started`.
    """

    def __init__(
        self,
        run: RunDirectory,
        job: str,
        describe: Callable[[], Mapping[str, Any]] = dict,
        started: float | None = None,
    ) -> None:
        self.started = _process_start.pop() if _process_start else started or time.time()
        self._is_durable = not run.is_plain  # There the writer's own record says how it ended.
        self._fields: JobRecord = {"state": "running", "started": self.started}
        # The trainer's record is written more often, since it drives the progress bar.
        period = max(0.5, 5 * run.root.poll_seconds) if job == "trainer" else None
        self._heartbeat = _Reporter(
            status_file(run, job), lambda: {**describe(), **self._fields}, period
        )
        if job == "trainer":
            self._heartbeat.last_attempt = _last_attempt(status_file(run, job))
            self._heartbeat.keeps_durably = self._is_durable
        self._heartbeat.start()

    def end(self, state: JobState, reason: str = "") -> None:
        """The first ending counts, since a stall's is followed by the errors that it causes."""
        if self._fields["state"] == "running":
            self._fields = self._fields | {"state": state, "reason": reason}
        self._heartbeat.stop()
        self._heartbeat.beat(durable=self._is_durable)

    def __enter__(self) -> JobStatus:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(*(ending(error) if error else ("finished", "")))


def ending(error: BaseException) -> tuple[Literal["stopped", "failed"], str]:
    """The state and the reason to record for a job that this error ended."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return "stopped", "by a signal"
    name = "" if isinstance(error, MilepostError | StorageError) else f"{type(error).__name__}: "
    return "failed", censor(f"{name}{error}")[:2000]


def record_for_trainer(
    run: RunDirectory, pid: int, stall: Stall, fields: Mapping[str, Any]
) -> None:
    """Brings the record of a trainer up to date whose own threads can't run."""
    file, now = status_file(run, "trainer"), stamp() | {"pid": pid}
    record = file.read_record() or {}
    is_its_own = all(record.get(key) == now[key] for key in ("host", "pid"))
    if is_its_own and record.get("state") == "running" and isinstance(record.get("seconds"), dict):
        seconds, activity = record["seconds"], stall["activity"]
        seconds[activity] = number(seconds, activity) + now["time"] - number(record, "time")
        file.write_record(record | now | {"stall": stall, **fields}, durable=False)


def read_status(run: RunDirectory, job: str) -> JobRecord | None:
    """None where it is missing or damaged.

    A job that says it is running, but whose heartbeat has ceased, is given as dead.
    """
    record = _read(status_file(run, job))
    if record and record["state"] == "running" and not is_alive(dict(record)):
        record["state"] = "dead"
    return record


def _read(file: Location) -> JobRecord | None:
    """Leaves out each field that isn't of its type."""
    try:
        record = file.read_record() or {}
    except OSError as error:
        if not is_unreadable(error):
            raise
        return None
    wrong = [key for key in _TEXTS if not isinstance(record.get(key), str)]
    wrong += [key for key in _NUMBERS if number(record, key) != record.get(key)]
    wrong += [] if isinstance(record.get("metrics"), dict) else ["metrics"]
    sound = {key: value for key, value in record.items() if key not in wrong}
    return cast(JobRecord, sound) if "state" in sound else None


def seconds_left(trainer: JobRecord) -> float | None:
    """At the speed that the trainer last logged."""
    speed = number(trainer.get("metrics"), "steps/sec")
    left = (number(trainer, "steps") - number(trainer, "step")) / speed if speed else math.inf
    return left if math.isfinite(left) else None


def job_names(run: RunDirectory) -> list[str]:
    """Returns the names of the jobs that have a status record in this run."""
    return [name.removesuffix(_STATUS) for name in run.jobs.names() if name.endswith(_STATUS)]


def status_file(run: RunDirectory, job: str) -> Location:
    """Returns the file of a job's status record."""
    return run.jobs / f"{job}{_STATUS}"


def read_attempts(run: RunDirectory, problems: list[str] | None = None) -> list[JobRecord]:
    """The last record of each start of the trainer, oldest first. Names the damaged ones."""
    files = [run.jobs / name for name in run.jobs.names() if name.endswith(ATTEMPT)]
    records = [_read(file) for file in files]
    if problems is not None:
        lost = [file for file, r in zip(files, records, strict=True) if not r or "started" not in r]
        problems += [f"{file} is damaged, so the goodput leaves out that start." for file in lost]
    records.append(read_status(run, "trainer"))
    by_start = {record["started"]: record for record in records if record and "started" in record}
    return [by_start[started] for started in sorted(by_start)]
