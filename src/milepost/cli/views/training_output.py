"""What `run`, `train` and `tune` show of a training: its progress, and a summary at its end.

Progress is read from the run directory, so the trainer may be in another process. It is a bar on a
terminal, and otherwise a line now and then.
"""

from __future__ import annotations

import logging
import math
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from milepost.checkpoint import ScoreName
from milepost.cli.terminal import printable
from milepost.cli.views.formatting import BOOKKEEPING_SCORES, short_number
from milepost.run import goodput
from milepost.run.directory import RunDirectory
from milepost.run.job_status import JobRecord, job_names, read_status, seconds_left
from milepost.run.reading.run_status import RunSummary
from milepost.run.scores import ScoreHistory
from milepost.run.stall import details, duration, stall_in

_LINE_SECONDS = 10.0

_Show = Callable[[JobRecord, str], None]


def _describe(run: RunDirectory, status: JobRecord, metric: str, history: ScoreHistory) -> str:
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
    if latest := history.latest():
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
    """Hides the log's "End of evaluation" lines, for a command that shows scores in its own way."""
    logger = logging.getLogger("milepost.run.score_writer")

    def is_shown(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("End of evaluation")

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextmanager
def showing_progress(run: RunDirectory, metric: str) -> Iterator[None]:
    """Shows the run's progress on standard error during the block, from a thread.

    `metric` is the score to show, such as `eval_dev/loss`.
    """
    # Until the new trainer writes its record, the file holds that of the start before.
    earlier = (read_status(run, "trainer") or {}).get("started")
    history = ScoreHistory(run.sidecar(ScoreName.parse(metric).scorer))
    ended = threading.Event()

    def update(show: _Show) -> None:
        with suppress(OSError):
            status = read_status(run, "trainer") or {}
            if status.get("started") != earlier and "step" in status:
                show(status, _describe(run, status, metric, history))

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


def ending_line(run: RunDirectory, trainer: JobRecord) -> str:
    """Returns the sentence that says at which step the trainer finished, and why."""
    verb = "has finished" if trainer.get("steps_taken") else "had already finished"
    reason = f": {trainer['reason']}" if trainer.get("reason") else ""
    return f"{run} {verb}, at step {trainer.get('step')}{reason}."


def summary_text(summary: RunSummary) -> str:
    """Returns the best checkpoint, the last scores, where the time went, and decoded samples."""
    sections = _checkpoint_lines, _score_lines, _time_lines, _sample_lines
    return printable("\n".join(line for section in sections for line in section(summary)))


def _checkpoint_lines(summary: RunSummary) -> list[str]:
    if best := summary.best:
        return [f"Best checkpoint: {summary.checkpoint} ({best.metric} {best.value:.4f})"]
    return [f"Newest checkpoint: {summary.checkpoint}"] if summary.checkpoint else []


def _score_lines(summary: RunSummary) -> list[str]:
    lines = []
    for job, (step, metrics) in summary.scores.items():
        shown = {k: v for k, v in metrics.items() if not k.endswith(BOOKKEEPING_SCORES)}
        if values := ", ".join(f"{name} {short_number(value)}" for name, value in shown.items()):
            lines.append(f"{job} at step {step}: {values}")
    return lines


def _time_lines(summary: RunSummary) -> list[str]:
    split = summary.goodput_seconds
    total = sum(split.values())
    if not total:
        return []
    shares = [
        f"{goodput.LABELS[name]} {seconds / total:.1%}"
        for name, seconds in split.items()
        if seconds / total >= 0.0005 and name != "saving"
    ]
    return [
        f"Time lost to saving: {split['saving'] / total:.2%} of {duration(total)}",
        f"The rest of the time: {', '.join(shares)}",
    ]


def _sample_lines(summary: RunSummary) -> list[str]:
    lines = []
    for job, (step, rows) in summary.samples.items():
        for row in rows:
            lines.append(f"A sample from {job} at step {step}:")
            for name, value in row.items():
                text = f"{value!s:.600}".strip("\n")
                gap = "\n" if "\n" in text else " "
                lines.append(f"  {name}:{gap}{textwrap.indent(text, '    ' * (gap != ' '))}")
    return lines
