"""A sidecar's score files, which outlive the checkpoints that they describe."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from milepost.storage import Location

PROCESSED = "processed_ckpts.txt"

_SCORE_FILE = re.compile(r"score-([0-9]{8,})\.txt")


class Scores(NamedTuple):
    step: int
    metrics: dict[str, float]


class Samples(NamedTuple):
    """Some of the examples that a decoder wrote for one step."""

    step: int
    rows: list[dict[str, Any]]


def score_file(folder: Location, step: int) -> Location:
    return folder / f"score-{step:08d}.txt"


def decoder_file(folder: Location, step: int) -> Location:
    return folder / f"decoder_out_{step:08d}.jsonl"


def write_score(folder: Location, step: int, metrics: Mapping[str, float]) -> None:
    lines = (f"{name}: {metrics[name]:.8g}\n" for name in sorted(metrics))
    score_file(folder, step).write_text("".join(lines))


def text_lines(file: Location) -> list[str]:
    """Each line is decoded alone, so that a damaged byte costs one line and not the file."""
    lines = []
    for line in file.read().splitlines():
        with suppress(UnicodeDecodeError):
            lines.append(line.decode())
    return lines


def read_score(folder: Location, step: int) -> dict[str, float] | None:
    """None where there is no file. A damaged line is left out."""
    try:
        lines = text_lines(score_file(folder, step))
    except FileNotFoundError:
        return None
    metrics = {}
    for line in lines:
        name, _, value = line.rpartition(": ")
        with suppress(ValueError):
            metrics[name] = float(value)
    return metrics


def read_decoded(folder: Location, step: int, limit: int) -> list[dict[str, Any]]:
    """The first rows of a decoder's output, as far as they can be read."""
    rows = []
    with suppress(FileNotFoundError, ValueError):
        for line in decoder_file(folder, step).read().splitlines()[:limit]:
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def scored_steps(folder: Location) -> list[int]:
    return sorted(int(match[1]) for match in map(_SCORE_FILE.fullmatch, folder.names()) if match)


def last_scored_step(folder: Location) -> int | None:
    return max(scored_steps(folder), default=None)


def latest_scores(folder: Location) -> Scores | None:
    step = last_scored_step(folder)
    return None if step is None else Scores(step, read_score(folder, step) or {})


def latest_samples(folder: Location, limit: int) -> Samples | None:
    """An evaluator has scored steps too, but no rows."""
    step = last_scored_step(folder)
    return None if step is None else Samples(step, read_decoded(folder, step, limit))


class ScoreHistory:
    """One job's scores by step. Each file is read once, unless it has gone and come back."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._scores: dict[int, dict[str, float]] = {}

    def read(self) -> dict[int, dict[str, float]]:
        found = {
            step: self._scores.get(step) or read_score(self._folder, step)
            for step in scored_steps(self._folder)
        }
        self._scores = {step: metrics for step, metrics in found.items() if metrics}
        return self._scores

    def of(self, metric: str) -> dict[int, float]:
        return {step: found[metric] for step, found in self.read().items() if metric in found}
