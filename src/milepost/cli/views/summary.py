"""What a run came to, from its directory alone."""

import json
import textwrap
from contextlib import suppress
from typing import Any

from milepost.checkpoint import DirectoryView, checkpoints, ranked
from milepost.cli.terminal import duration, printable
from milepost.cli.views.status_text import UNTELLING
from milepost.run import goodput, scores
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_attempts


def summarise(run: RunDirectory) -> str:
    lines = [*_checkpoint_lines(run), *_score_lines(run), *time_lines(run), *_sample_lines(run)]
    return printable("\n".join(lines))


def time_lines(run: RunDirectory) -> list[str]:
    split = goodput.split_time(read_attempts(run))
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
        f"The rest: {', '.join(shares)}",
    ]


def decoded_rows(run: RunDirectory, job: str, step: int, limit: int) -> list[dict[str, Any]]:
    rows = []
    with suppress(FileNotFoundError, ValueError):
        for line in scores.decoder_file(run.sidecar(job), step).read().splitlines()[:limit]:
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def _checkpoint_lines(run: RunDirectory) -> list[str]:
    found = {checkpoint.step: checkpoint for checkpoint in checkpoints(run.train)}
    keep = DirectoryView(run.train).keep()
    if keep and (metric := keep.metric):
        values = {step: c.scores.get(metric, float("nan")) for step, c in found.items()}
        for step in ranked(values, keep.mode)[:1]:
            return [f"Best checkpoint: {found[step].location} ({metric} {values[step]:.4f})"]
    return [f"Newest checkpoint: {found[max(found)].location}"] if found else []


def _score_lines(run: RunDirectory) -> list[str]:
    lines = []
    for job in run.sidecar_names():
        for step in scores.scored_steps(run.sidecar(job))[-1:]:
            found = scores.read_score(run.sidecar(job), step) or {}
            shown = {k: v for k, v in found.items() if not k.endswith(UNTELLING)}
            if values := ", ".join(f"{name} {value:.4g}" for name, value in shown.items()):
                lines.append(f"{job} at step {step}: {values}")
    return lines


def _sample_lines(run: RunDirectory) -> list[str]:
    lines = []
    for job in run.sidecar_names():
        for step in scores.scored_steps(run.sidecar(job))[-1:]:
            for row in decoded_rows(run, job, step, limit=1):
                lines.append(f"A sample from {job} at step {step}:")
                for name, value in row.items():
                    text = f"{value!s:.600}".strip("\n")
                    gap = "\n" if "\n" in text else " "
                    lines.append(f"  {name}:{gap}{textwrap.indent(text, '    ' * (gap != ' '))}")
    return lines
