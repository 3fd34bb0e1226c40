"""A sidecar's score files, which outlive the checkpoints that they describe."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from milepost.run.score_journal import Entry, Journal, Withdrawals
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


def spelt(name: str) -> str:
    """A metric's name for a line of text: in JSON's quotes, if it could pass for something else."""
    is_plain = name.isprintable() and name == name.strip() and name[:1] not in ('"', "")
    return name if is_plain else json.dumps(name)


def score_text(metrics: Mapping[str, float]) -> str:
    return "".join(f"{spelt(name)}: {metrics[name]:.8g}\n" for name in sorted(metrics))


def parse_score(text: str) -> dict[str, float]:
    """A damaged line is left out."""
    metrics = {}
    for line in text.split("\n"):
        name, colon, value = line.rpartition(": ")
        with suppress(ValueError):
            metrics.update({_unspelt(name): float(value)} if colon else {})
    return metrics


def _unspelt(text: str) -> str:
    with suppress(ValueError):
        if text.startswith('"') and spelt(name := json.loads(text)) == text:
            return str(name)
    return text


def intact_text(data: bytes) -> str:
    """The whole lines that are UTF-8, so that a damaged byte costs one line and not the file."""
    lines = []
    for line in data.split(b"\n")[:-1]:
        with suppress(UnicodeDecodeError):
            lines.append(f"{line.decode()}\n")
    return "".join(lines)


def read_score(folder: Location, step: int) -> dict[str, float] | None:
    """None where there is none. The journal stands in for a file that is lost or looks damaged."""
    data = None
    with suppress(FileNotFoundError):
        data = score_file(folder, step).read()
    metrics = parse_score(intact_text(data or b""))
    if metrics and score_text(metrics).encode() == data:
        return metrics
    (journal := Journal(folder)).read()
    entry = journal.entries.get(step)
    if entry and entry.text and not Withdrawals.read(folder.parent).undo(step, entry.since):
        return parse_score(entry.text)
    return None if data is None else metrics


def read_decoded(folder: Location, step: int, limit: int) -> list[dict[str, Any]]:
    """The first rows of a decoder's output, as far as they can be read."""
    rows = []
    with suppress(FileNotFoundError, ValueError):
        for line in decoder_file(folder, step).read().splitlines()[:limit]:
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def scored_steps(folder: Location) -> list[int]:
    return steps_among(folder.names())


def steps_among(names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_SCORE_FILE.fullmatch, names) if match)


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
    """One job's scores by step, less those that are withdrawn.

    They come from its journal, which has checksums. A score that it lacks is read from its file
    once, unless that has gone and come back.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._journal = folder, Journal(folder)
        self._known: dict[int, tuple[Entry | None, dict[str, float]]] = {}
        self._withdrawals = Withdrawals()

    def read(self) -> dict[int, dict[str, float]]:
        listed = scored_steps(self._folder)  # First, since a score's entry is older than its file.
        self._journal.read()
        entries, self._withdrawals = self._journal.entries, Withdrawals.read(self._folder.parent)
        before, self._known = self._known, {}
        for step in sorted({*listed, *entries}):
            entry, known = entries.get(step), before.get(step)
            if entry and self._withdrawals.undo(step, entry.since):
                continue
            if not known or known[0] != entry:
                found = parse_score(entry.text) if entry else read_score(self._folder, step)
                known = entry, found or {}
            if known[1]:
                self._known[step] = known
        return {step: metrics for step, (_, metrics) in self._known.items()}

    def failed_steps(self) -> set[int]:
        """Those that the job has given up on, as of the last `read`."""
        return {
            step
            for step, entry in self._journal.entries.items()
            if entry.failure and not (entry.text or self._withdrawals.undo(step, entry.since))
        }

    def of(self, metric: str) -> dict[int, float]:
        return {step: found[metric] for step, found in self.read().items() if metric in found}
