"""Reads the scores of an evaluator or decoder, which outlive the checkpoints that they describe.

Everything here takes a job's folder, such as `run.sidecar("eval_dev")`, answers from its journal,
and writes nothing. Withdrawn scores are left out.
"""

from __future__ import annotations

import json
from contextlib import closing, suppress
from typing import Any, NamedTuple

from milepost.errors import first_few
from milepost.run.score_journal import PROCESSED, Journal, decoder_file, score_file
from milepost.storage import Location


class Scores(NamedTuple):
    """The metrics that one job gave one step."""

    step: int
    metrics: dict[str, float]


class Samples(NamedTuple):
    """Some of the examples that a decoder wrote for one step."""

    step: int
    rows: list[dict[str, Any]]


class ScoreHistory:
    """One job's scores by step. Keep it if you poll, since it parses only what is new."""

    def __init__(self, folder: Location) -> None:
        self._journal = Journal(folder)

    def read(self) -> dict[int, dict[str, float]]:
        """Returns each scored step's metrics, in order. Unchanged ones stay the same objects."""
        self._journal.read()
        entries = sorted(self._journal.entries.items())
        return {step: entry.metrics for step, entry in entries if entry.text}

    def of(self, metric: str) -> dict[int, float]:
        """Reads again, and returns one metric's values by step."""
        return {step: found[metric] for step, found in self.read().items() if metric in found}

    def latest(self) -> Scores | None:
        """Reads again, and returns the scores of the highest step that has any."""
        self._journal.read()
        steps = _scored_steps(self._journal)
        return Scores(steps[-1], self._journal.entries[steps[-1]].metrics) if steps else None

    def failed_steps(self) -> set[int]:
        """Returns the steps that the job has given up on, as of the last `read`."""
        entries = self._journal.entries.values()
        return {entry.step for entry in entries if entry.failure and not entry.text}


def scored_steps(folder: Location) -> list[int]:
    """Returns the steps that have a score, in order."""
    return _scored_steps(_read(folder))


def last_scored_step(folder: Location) -> int | None:
    """Returns the highest step that has a score, if any has."""
    return max(scored_steps(folder), default=None)


def latest_scores(folder: Location) -> Scores | None:
    """Returns the scores of the highest step that has any."""
    return ScoreHistory(folder).latest()


def latest_samples(folder: Location, limit: int) -> Samples | None:
    """Returns up to `limit` outputs of the last scored step, as far as they can be read.

    An evaluator's folder gives a step too, but no rows.
    """
    if (step := last_scored_step(folder)) is None:
        return None
    rows = []
    with suppress(FileNotFoundError, ValueError):
        for line in decoder_file(folder, step).read().splitlines()[:limit]:
            rows.append(json.loads(line))
    return Samples(step, [row for row in rows if isinstance(row, dict)])


def has_scores_after(folder: Location, last_step: int) -> bool:
    """Returns whether a later step has a score, or files that a withdrawal has yet to remove."""
    journal = _read(folder)
    uncleared = [step for step in journal.withdrawn if score_file(folder, step).exists()]
    return any(step > last_step for step in (*_scored_steps(journal), *uncleared))


class OutdatedFiles:
    """Finds where a job's folder differs from what its journal, which has been read, calls for.

    Unless it is `thorough`, it takes the files of all but the newest steps on trust if they exist.
    """

    _NEWEST = 20

    def __init__(self, journal: Journal, *, thorough: bool) -> None:
        folder, names = journal.folder, set(journal.folder.names())
        steps = _scored_steps(journal)
        trusted = set() if thorough else set(steps[: -self._NEWEST])

        def is_trusted(file: Location, step: int) -> bool:
            return step in trusted and file.name in names

        self.scores: list[int] = []
        """The steps whose score file is missing or wrong."""
        self.outputs: list[int] = []
        """The steps whose decoder's file is missing or has another size."""
        for step in steps:
            entry, file = journal.entries[step], score_file(folder, step)
            if not is_trusted(file, step) and _contents(file) != entry.score_text.encode():
                self.scores.append(step)
            file, size = decoder_file(folder, step), entry.output_bytes
            if size is not None and not is_trusted(file, step) and _size(file) != size:
                self.outputs.append(step)

        kinds = score_file, decoder_file
        withdrawn = [kind(folder, step) for step in journal.withdrawn for kind in kinds]
        self.leftovers = [file for file in withdrawn if file.name in names]
        """The files of withdrawn steps."""

        lines = (folder / PROCESSED).read_log().splitlines(keepends=True)
        wanted = {e.processed_line: e.step for e in journal.entries.values() if e.save_id}
        self.unlisted = [wanted[line] for line in wanted.keys() - set(lines)]
        """The steps that the list of processed checkpoints lacks."""
        self.is_list_wrong = sorted(lines) != sorted(wanted)


def problems_in(folder: Location) -> list[str]:
    """Returns a sentence for each kind of file in a job's folder that is damaged or missing."""
    journal = _read(folder)
    outdated = OutdatedFiles(journal, thorough=False)
    if journal.read():  # The job is at work, so its files may differ for a moment.
        return []
    # The newest entry's files may still be on their way.
    newest = next(reversed(journal.entries), None)
    files = [*journal.damaged, *journal.withdrawals.damaged_copies(folder.parent)]
    files += [score_file(folder, step) for step in outdated.scores if step != newest]
    files += [folder / PROCESSED] if set(outdated.unlisted) - {newest} else []
    outputs = [decoder_file(folder, step) for step in outdated.outputs]
    remedy = f"The next start of {folder.name} rebuilds what it can."
    return [f"{describe_loss(lost)} {remedy}" for lost in (files, outputs) if lost]


def describe_loss(files: list[Location]) -> str:
    """Returns a sentence that names the first few of these damaged or missing files."""
    return f"Damaged or missing: {first_few([str(file) for file in files])}."


def _read(folder: Location) -> Journal:
    journal = Journal(folder)
    journal.read()
    return journal


def _scored_steps(journal: Journal) -> list[int]:
    return sorted(step for step, entry in journal.entries.items() if entry.text)


def _contents(file: Location) -> bytes | None:
    with suppress(FileNotFoundError):
        return file.read()
    return None


def _size(file: Location) -> int | None:
    with suppress(FileNotFoundError), closing(file.open_reader()) as reader:
        return reader.size
    return None
