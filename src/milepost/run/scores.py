"""A sidecar's score files, which outlive the checkpoints that they describe."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress

from milepost.storage import Location

PROCESSED = "processed_ckpts.txt"

_SCORE_FILE = re.compile(r"score-([0-9]{8,})\.txt")


def score_file(folder: Location, step: int) -> Location:
    return folder / f"score-{step:08d}.txt"


def decoder_file(folder: Location, step: int) -> Location:
    return folder / f"decoder_out_{step:08d}.jsonl"


def write_score(folder: Location, step: int, metrics: Mapping[str, float]) -> None:
    lines = (f"{name}: {metrics[name]:.8g}\n" for name in sorted(metrics))
    score_file(folder, step).write_text("".join(lines))


def read_score(folder: Location, step: int) -> dict[str, float] | None:
    try:
        text = score_file(folder, step).read().decode(errors="replace")
    except FileNotFoundError:
        return None
    metrics = {}
    for line in text.splitlines():
        name, _, value = line.rpartition(": ")
        with suppress(ValueError):
            metrics[name] = float(value)
    return metrics


def scored_steps(folder: Location) -> list[int]:
    return sorted(int(match[1]) for match in map(_SCORE_FILE.fullmatch, folder.names()) if match)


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
