"""Shows a run's progress from its directory: a bar on a terminal, else a line now and then."""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from milepost.checkpoint import ScoreName
from milepost.cli.terminal import printable
from milepost.run.directory import RunDirectory
from milepost.run.job_status import JobRecord, job_names, read_status, seconds_left
from milepost.run.scores import latest_scores
from milepost.run.stall import details, duration, stall_in

_LINE_SECONDS = 10.0

_Show = Callable[[JobRecord, str], None]


def _describe(run: RunDirectory, status: JobRecord, metric: str) -> str:
    metrics, fields = status["metrics"], []
    if stalled := stall_in(status):
        fields.append(f"stalled {details(stalled)}")
    if status["stages"] > 1:
        fields.append(f"stage {status['stage']}")
    if "loss" in metrics:
        fields.append(f"loss {float(metrics['loss']):.3f}")
    if (left := seconds_left(status)) is not None and status["state"] == "running" and not stalled:
        fields += [f"{metrics['steps/sec']:.1f} steps/s", f"{duration(left)} left"]
    job, name = ScoreName.parse(metric)
    if latest := latest_scores(run.sidecar(job)):
        step, found = latest
        name = name if name in found else next(iter(found), "")
        if name:
            fields.append(f"{job.partition('_')[2]} {name} {found[name]:.3f} at step {step}")
    if status["state"] == "finished" and (busy := _running_jobs(run)):
        fields.append(f"still running: {', '.join(busy)}")
    return printable(" | ".join(fields))


def _running_jobs(run: RunDirectory) -> list[str]:
    return [j for j in job_names(run) if (read_status(run, j) or {}).get("state") == "running"]


@contextmanager
def without_evaluation_lines() -> Iterator[None]:
    """For a command that shows the scores in its own way, which these lines would break up."""
    logger = logging.getLogger("milepost.run.results")

    def is_shown(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("End of evaluation")

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextmanager
def showing_progress(run: RunDirectory, metric: str) -> Iterator[None]:
    """`metric` is the score to show, such as `eval_dev/loss`."""
    # Until the new trainer writes its record, the file holds that of the start before.
    earlier = (read_status(run, "trainer") or {}).get("started")
    ended = threading.Event()

    def update(show: _Show) -> None:
        with suppress(OSError):
            status = read_status(run, "trainer") or {}
            if status.get("started") != earlier and "step" in status:
                show(status, _describe(run, status, metric))

    def follow(show: _Show) -> None:
        cost = 0.0  # It grows with the number of scores, and the training shares this GIL.
        while not ended.wait(max(0.25, 2 * run.root.poll_seconds, 100 * cost)):
            began = time.thread_time()
            update(show)
            cost = time.thread_time() - began
        update(show)

    with _bar() if sys.stderr.isatty() else _lines() as show, without_evaluation_lines():
        thread = threading.Thread(target=follow, args=[show], name="milepost-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


@contextmanager
def _lines() -> Iterator[_Show]:
    last_time, last_line, last_state, was_stalled = -math.inf, "", "running", False

    def show(status: JobRecord, text: str) -> None:
        nonlocal last_time, last_line, last_state, was_stalled
        line = f"step {status['step']}/{status['steps']} | {text}"
        is_due = time.monotonic() - last_time >= _LINE_SECONDS or status["state"] != last_state
        is_stalled = stall_in(status) is not None
        is_news, was_stalled = is_stalled and not was_stalled, is_stalled
        has_moved = status["metrics"] and line != last_line
        if is_news or (is_due and (has_moved or is_stalled)):
            last_time, last_line, last_state = time.monotonic(), line, status["state"]
            print(line, file=sys.stderr, flush=True)

    yield show


@contextmanager
def _bar() -> Iterator[_Show]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
    from rich.table import Column

    class CursorKeepingConsole(Console):
        def show_cursor(self, show: bool = True) -> bool:
            """Does nothing, since a process that is killed can't show a hidden cursor again."""
            return False

    console = CursorKeepingConsole(stderr=True, soft_wrap=True)
    # The text takes what room is left, so a narrow terminal cuts its end, and not the count.
    text = TextColumn(
        "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)
    )
    columns = BarColumn(bar_width=20 if console.width >= 110 else 8), MofNCompleteColumn(), text
    # rich would send stdout to the bar's terminal too, and leave `> file` empty.
    with Progress(
        *columns,
        console=console,
        expand=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda status, text: bar.update(
            task, completed=status["step"], total=status["steps"], description=text
        )
