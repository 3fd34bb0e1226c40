"""The facts of a run, as `status --json` gives them. Any of its files may be missing or damaged."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from milepost.checkpoint import (
    CheckpointFacts,
    DirectoryView,
    best_step,
    checkpoints,
    encode_scores,
    writer_state,
)
from milepost.errors import MilepostError, UsageError
from milepost.run import goodput, job_status, stall
from milepost.run.directory import RunDirectory, steps_of
from milepost.run.job_status import JobRecord
from milepost.run.records import number
from milepost.run.scores import Samples, Scores, latest_samples, latest_scores, problems_in
from milepost.scrubbing import censor
from milepost.storage import Location


class JobFacts(TypedDict):
    """Whether one of a run's processes is alive, and where."""

    state: str
    """A `JobState`, or "not started", "starting", "stalled" or "unknown"."""
    reason: str
    host: str | None
    pid: int | None
    seen_seconds_ago: float | None


class SidecarFacts(TypedDict):
    """A sidecar's latest scores, and how far they are behind the newest checkpoint."""

    scored_step: int | None
    scores: dict[str, float | str]
    lag_checkpoints: int
    lag_steps: int


class MirrorFacts(TypedDict):
    """The newest step in the mirror, and how far that is behind the newest checkpoint."""

    path: str
    step: int | None
    lag_checkpoints: int
    lag_steps: int
    problem: str | None


class WorkAtRisk(TypedDict):
    """What a crash would lose now, and the checkpoint that a resume would start from."""

    steps: int
    seconds: float | None
    checkpoint: int | None


class ProgressFacts(TypedDict):
    """How far the training has come. What isn't known is None."""

    step: int
    steps: int | None
    stage: int | None
    stages: int | None
    metrics: dict[str, float | str]
    seconds_left: float | None
    at_risk: WorkAtRisk


class RunFacts(ProgressFacts):
    """All that `milepost status` shows of a run, or of a plain directory of checkpoints."""

    kind: Literal["run", "checkpoints"]
    path: str
    state: str
    """The trainer's, or the writer's of a plain directory."""
    jobs: dict[str, JobFacts]
    sidecars: dict[str, SidecarFacts]
    checkpoints: list[CheckpointFacts]
    mirror: MirrorFacts | None
    restarts: int | None
    goodput_seconds: dict[str, float]
    problems: list[str]


def describe_run(run: RunDirectory) -> RunFacts:
    """Reads the facts of an experiment's run, with any damaged file among its `problems`.

    Raises UsageError if the place holds no run.
    """
    listing = run.root.names()
    if not {run.record_file.name, run.train.name, run.jobs.name} & {*listing}:
        what = "doesn't exist"
        if run.root.exists():
            what = "isn't a run or a study, nor a directory of checkpoints"
        raise UsageError(f"{run} {what}.")
    now, problems = time.time(), list[str]()
    recorded_steps = 0
    with collecting_errors(problems):
        recorded_steps = steps_of(run.read_record() or {})
        problems += run.damaged_records()
        run.refuse_unfinished_fork()
    # List the checkpoints before reading the trainer's step. The other way round, a save in
    # between would seem to be ahead of the trainer.
    saved = describe_checkpoints(run.train, now, problems)
    for checkpoint in saved:  # A run's Trainer pins for one purpose only.
        kept = checkpoint["kept"]
        checkpoint["kept"] = ["for a roll-back" if why == "pinned" else why for why in kept]
    records = _job_records(run, problems)
    attempts: list[JobRecord] = []
    sidecars: dict[str, SidecarFacts] = {}
    with collecting_errors(problems):
        attempts = job_status.read_attempts(run, problems)
    with collecting_errors(problems):
        sidecars = _sidecars(run, saved)
        for job in run.sidecar_names():
            problems += problems_in(run.sidecar(job))
    mirror = None
    with collecting_errors(problems):
        mirror = mirror_facts(run.train, saved)
    jobs = {job: job_facts(record, now) for job, record in records.items()}
    # Scores without a job have come from the trainer itself, or from a sidecar of the mirror.
    awaited = [job for job, facts in sidecars.items() if facts["scored_step"] is None]
    jobs |= {job: job_facts({}, now) for job in awaited if job not in jobs}
    trainer = records.get("trainer", {})
    state = jobs.get("trainer", job_facts({}, now))["state"]
    steps = number(trainer, "steps") or recorded_steps
    return {
        "kind": "run",
        "path": str(run),
        "state": state,
        **progress_facts({**trainer, "steps": steps}, saved, speed_of(trainer)),
        "jobs": jobs,
        "sidecars": sidecars,
        "checkpoints": saved,
        "mirror": mirror,
        "restarts": len(goodput.restarts(attempts)),
        "goodput_seconds": goodput.split_time(attempts),
        "problems": problems,
    }


def describe_checkpoints(root: Location, now: float, problems: list[str]) -> list[CheckpointFacts]:
    """Returns the facts of a directory's checkpoints, and adds any damage to `problems`."""
    view, saved = DirectoryView(root), list[CheckpointFacts]()
    with collecting_errors(problems):
        saved = view.describe(now, problems.append)
        problems += view.damaged_records()
    problems += [checkpoint["damage"] for checkpoint in saved if checkpoint["damage"]]
    problems += [f"{place} was set aside as damaged." for place in view.set_aside()]
    return saved


@contextmanager
def collecting_errors(problems: list[str]) -> Iterator[None]:
    """Adds an error to `problems` and continues, so that one bad file doesn't hide the run."""
    try:
        yield
    except (MilepostError, OSError) as error:
        if str(error) not in problems:
            problems.append(str(error))


def _job_records(run: RunDirectory, problems: list[str]) -> dict[str, Mapping[str, Any]]:
    """Each job's record, the trainer's first. Where there is no usable one, a stand-in."""
    records: dict[str, Mapping[str, Any]] = {}
    for job in job_status.job_names(run):
        records[job] = {"state": "unknown"}
        with collecting_errors(problems):
            record = job_status.read_status(run, job)
            if not record or not isinstance(record.get("state"), str):
                raise MilepostError(f"{job_status.status_file(run, job)} is damaged.")
            records[job] = record
    with collecting_errors(problems):
        # A trainer takes seconds to import, and until then its last record is its predecessor's.
        writer = DirectoryView(run.train).writer()
        trainer = records.get("trainer", {})
        state = writer_state(writer)
        if writer.get("state") == "expected" and trainer.get("state") != "running":
            shown = {"state": "starting" if state == "expected" else "dead", "reason": ""}
            if state == "expected" or not trainer:
                records["trainer"] = {**trainer, **writer, **shown}
    return dict(sorted(records.items(), key=lambda item: (item[0] != "trainer", item[0])))


def job_facts(record: Mapping[str, Any], now: float) -> JobFacts:
    """Returns what a job's status record says at the time `now`. An empty one hasn't started."""
    seen = number(record, "time")
    stalled = stall.stall_in(record)
    return {
        "state": "stalled" if stalled else record.get("state", "not started"),
        "reason": stall.details(stalled) if stalled else censor(str(record.get("reason") or "")),
        "host": str(record["host"]) if "host" in record else None,
        "pid": int(number(record, "pid")) or None,
        "seen_seconds_ago": max(0.0, now - seen) if seen else None,
    }


def speed_of(trainer: Mapping[str, Any]) -> float:
    """Returns the steps per second that a trainer's record shows, or 0."""
    taken, seconds = number(trainer, "steps_taken"), trainer.get("seconds")
    working = number(seconds, "steps") + number(seconds, "data")
    return number(trainer.get("metrics"), "steps/sec") or (taken / working if working else 0.0)


def progress_facts(
    trainer: Mapping[str, Any], saved: list[CheckpointFacts], speed: float
) -> ProgressFacts:
    """Returns the progress that the trainer's record and checkpoints show, at `speed` steps/s."""
    newest = max((c["step"] for c in saved if c["resumable"] and not c["damage"]), default=None)
    step = max([int(number(trainer, "step")), *(c["step"] for c in saved if not c["damage"])])
    steps = int(number(trainer, "steps")) or None
    metrics = trainer["metrics"] if isinstance(trainer.get("metrics"), dict) else {}
    unsaved = step - (newest or 0)
    is_timed = speed and steps and trainer.get("state") != "finished" and "stall" not in trainer
    return {
        "step": step,
        "steps": steps,
        "stage": int(number(trainer, "stage")) if "stage" in trainer else None,
        "stages": int(number(trainer, "stages")) or None,
        "metrics": {k: v if _is_finite(v) else str(v) for k, v in metrics.items()},
        "seconds_left": max(0, steps - step) / speed if is_timed and steps else None,
        "at_risk": {
            "steps": unsaved,
            "seconds": unsaved / speed if speed else None,
            "checkpoint": newest,
        },
    }


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and value - value == 0


def _sidecars(run: RunDirectory, saved: list[CheckpointFacts]) -> dict[str, SidecarFacts]:
    described: dict[str, SidecarFacts] = {}
    registered = DirectoryView(run.train).followers()
    own = run.sidecar_names()
    for job in sorted({*own, *(name for name in registered if name.startswith("eval_"))}):
        last, found = latest_scores(run.sidecar(job)) or (None, {})
        described[job] = sidecar_facts(last, encode_scores(found), registered.get(job, 0), saved)
    return described


def sidecar_facts(
    last: int | None, found: dict[str, float | str], first_step: int, saved: list[CheckpointFacts]
) -> SidecarFacts:
    """Returns the facts of a sidecar that has `found` these scores at its `last` step."""
    behind, steps = _lag(last, first_step, saved)
    return {"scored_step": last, "scores": found, "lag_checkpoints": behind, "lag_steps": steps}


def mirror_facts(root: Location, saved: list[CheckpointFacts]) -> MirrorFacts | None:
    """From the writer's record, so that a mirror that hangs can't hold this up."""
    if not (mirror := DirectoryView(root).mirror()):
        return None
    step = None if mirror.get("step") is None else int(number(mirror, "step"))
    behind, steps = _lag(step, 0, saved)
    return {
        "path": str(mirror.get("path")),
        "step": step,
        "lag_checkpoints": behind,
        "lag_steps": steps,
        "problem": str(mirror["problem"]) if mirror.get("problem") else None,
    }


def _lag(last: int | None, first_step: int, saved: list[CheckpointFacts]) -> tuple[int, int]:
    """In checkpoints, and in steps."""
    since = first_step if last is None else last + 1
    ahead = [c["step"] for c in saved if c["step"] >= since and not c["damage"]]
    return len(ahead), max(ahead) - (last or 0) if ahead else 0


def bytes_counted_again(saved: list[CheckpointFacts]) -> int:
    """By how much the sum of their sizes overstates the room that they take.

    This asks the disk and not the manifests, since a copy of the directory has lost its hard links,
    and an object store never has any.
    """
    seen, repeated = set[tuple[int, int]](), 0
    for checkpoint in saved:
        if checkpoint["bytes"] is None:
            continue
        # The path may be a URL, and a trainer may have deleted the checkpoint since.
        with suppress(OSError), os.scandir(checkpoint["path"]) as files:
            for status in (file.stat() for file in files):
                if status.st_nlink > 1:
                    identity = status.st_dev, status.st_ino
                    repeated += status.st_size if identity in seen else 0
                    seen.add(identity)
    return repeated


class BestCheckpoint(NamedTuple):
    """The step with the best score, by the metric that the directory keeps checkpoints for."""

    metric: str
    """As `Checkpoint.scores` names it, such as `eval_dev/loss`."""
    step: int
    value: float


@dataclass(frozen=True)
class RunSummary:
    """What the commands print once a run has ended."""

    checkpoint: Location | None
    """The best one, or the newest where none is ranked."""
    best: BestCheckpoint | None
    scores: dict[str, Scores]
    """The latest of each sidecar."""
    goodput_seconds: dict[str, float]
    samples: dict[str, Samples]


def best_checkpoint(
    root: Location, candidates: Iterable[tuple[int, Mapping[str, float | str]]]
) -> BestCheckpoint | None:
    """The best of these steps and their scores, by the metric that `root` keeps checkpoints for.

    None where it has no such metric, and then `candidates` isn't read.
    """
    keep = DirectoryView(root).keep()
    if not keep or not keep.metric:
        return None
    values = {step: float(scores.get(keep.metric, math.nan)) for step, scores in candidates}
    step = best_step(values, keep.mode)
    return None if step is None else BestCheckpoint(keep.metric, step, values[step])


def summarise_run(run: RunDirectory) -> RunSummary:
    """Reads a run's best checkpoint, its latest scores and its goodput."""
    saved = {checkpoint.step: checkpoint for checkpoint in checkpoints(run.train)}
    best = best_checkpoint(run.train, ((step, found.scores) for step, found in saved.items()))
    folders = {job: run.sidecar(job) for job in run.sidecar_names()}
    return RunSummary(
        checkpoint=saved[best.step if best else max(saved)].location if saved else None,
        best=best,
        scores={job: found for job, at in folders.items() if (found := latest_scores(at))},
        goodput_seconds=goodput.split_time(job_status.read_attempts(run)),
        samples={job: rows for job, at in folders.items() if (rows := latest_samples(at, 1))},
    )
