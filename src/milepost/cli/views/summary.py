"""What `run` and `train` print when the trainer has ended."""

import textwrap

from milepost.cli.terminal import printable
from milepost.cli.views.text import BOOKKEEPING_SCORES, short_number
from milepost.run import goodput
from milepost.run.directory import RunDirectory
from milepost.run.job_status import JobRecord
from milepost.run.reading.run_summary import RunSummary
from milepost.run.stall import duration


def ending_line(run: RunDirectory, trainer: JobRecord) -> str:
    verb = "has finished" if trainer.get("steps_taken") else "had already finished"
    reason = f": {trainer['reason']}" if trainer.get("reason") else ""
    return f"{run} {verb}, at step {trainer.get('step')}{reason}."


def summary_text(summary: RunSummary) -> str:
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
