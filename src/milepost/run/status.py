"""The facts of a run, as `status --json` gives them. Any of its files may be missing or damaged."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from milepost.checkpoint import CheckpointFacts, DirectoryView, encode_scores, writer_state
from milepost.errors import MilepostError, UsageError
from milepost.run import goodput, job_status, scores
from milepost.run.directory import RunDirectory
from milepost.run.goodput import number


def describe_run(run: RunDirectory) -> dict[str, Any]:
    listing = run.root.names()
    if not {run.record_file.name, run.train.name, run.jobs.name} & {*listing}:
        what = "isn't a run or a study" if run.root.exists() else "doesn't exist"
        if DirectoryView(run.root).has_been_written():
            what = "holds checkpoints, but isn't a run. Name the run, or use `milepost verify`"
        raise UsageError(f"{run} {what}.")
    now, problems = time.time(), list[str]()
    params: dict[str, Any] = {}
    saved: list[CheckpointFacts] = []
    with noting(problems):
        params = (run.read_record() or {}).get("params", {})
    # Before the trainer's record, so that a save between the two can't look newer than its step.
    with noting(problems):
        saved = DirectoryView(run.train).describe(now)
    problems += [checkpoint["damage"] for checkpoint in saved if checkpoint["damage"]]
    problems += [
        f"{place} was set aside as damaged." for place in DirectoryView(run.train).set_aside()
    ]
    records = _job_records(run, problems)
    attempts: list[dict[str, Any]] = []
    sidecars: dict[str, Any] = {}
    with noting(problems):
        attempts = job_status.read_attempts(run)
    with noting(problems):
        sidecars = _sidecars(run, saved)
    jobs = {job: _job(record, now) for job, record in records.items()}
    jobs |= {job: _job({}, now) for job in sidecars if job not in jobs}
    trainer = records.get("trainer", {})
    state = jobs.get("trainer", _job({}, now))["state"]
    return {
        "kind": "run",
        "path": str(run),
        "state": state,
        **_progress(trainer, params, saved),
        "jobs": jobs,
        "sidecars": sidecars,
        "checkpoints": saved,
        "restarts": len(goodput.restarts(attempts)),
        "goodput_seconds": goodput.split_time(attempts),
        "problems": problems,
    }


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """One unreadable file mustn't hide the rest of the run."""
    try:
        yield
    except (MilepostError, OSError) as error:
        if str(error) not in problems:
            problems.append(str(error))


def _job_records(run: RunDirectory, problems: list[str]) -> dict[str, dict[str, Any]]:
    records = {}
    for job in job_status.job_names(run):
        records[job] = {"state": "unknown"}
        with noting(problems):
            record = job_status.read_status(run, job)
            if not record or not isinstance(record.get("state"), str):
                raise MilepostError(f"{job_status.status_file(run, job)} is damaged.")
            records[job] = record
    with noting(problems):
        # A trainer takes seconds to import, and until then its last record is its predecessor's.
        writer = DirectoryView(run.train).writer()
        trainer = records.get("trainer", {})
        state = writer_state(writer)
        if writer.get("state") == "expected" and trainer.get("state") != "running":
            shown = {
                "state": "starting" if state == "expected" else "dead",
                "reason": "",
            }
            if state == "expected" or not trainer:
                records["trainer"] = trainer | dict[str, Any](writer) | shown
    return dict(sorted(records.items(), key=lambda item: (item[0] != "trainer", item[0])))


def _job(record: dict[str, Any], now: float) -> dict[str, Any]:
    seen = number(record, "time")
    return {
        "state": record.get("state", "not started"),
        "reason": str(record.get("reason") or ""),
        "host": str(record["host"]) if "host" in record else None,
        "pid": int(number(record, "pid")) or None,
        "seen_seconds_ago": max(0.0, now - seen) if seen else None,
    }


def _progress(
    trainer: dict[str, Any], params: dict[str, Any], saved: list[CheckpointFacts]
) -> dict[str, Any]:
    newest = max((c["step"] for c in saved if not c["damage"]), default=None)
    step = max(int(number(trainer, "step")), newest or 0)
    steps = int(number(trainer, "steps") or number(params, "steps")) or None
    metrics = trainer["metrics"] if isinstance(trainer.get("metrics"), dict) else {}
    taken, seconds = number(trainer, "steps_taken"), trainer.get("seconds")
    working = number(seconds, "steps") + number(seconds, "data")
    speed = number(metrics, "steps/sec") or (taken / working if working else 0.0)
    unsaved = step - (newest or 0)
    is_timed = speed and steps and trainer.get("state") != "finished"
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


def _sidecars(run: RunDirectory, saved: list[CheckpointFacts]) -> dict[str, dict[str, Any]]:
    described = {}
    registered = DirectoryView(run.train).followers()
    own = run.sidecar_names()
    for job in sorted({*own, *(name for name in registered if name.startswith("eval_"))}):
        last = max(scores.scored_steps(run.sidecar(job)), default=None)
        since = registered.get(job, 0) if last is None else last + 1
        ahead = [c["step"] for c in saved if c["step"] >= since and not c["damage"]]
        found = None if last is None else scores.read_score(run.sidecar(job), last)
        described[job] = {
            "scored_step": last,
            "scores": encode_scores(found or {}),
            "lag_checkpoints": len(ahead),
            "lag_steps": max(ahead) - (last or 0) if ahead else 0,
        }
    return described
