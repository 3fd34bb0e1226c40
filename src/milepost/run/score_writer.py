"""Publishes a job's scores, so that each shows once whatever is killed, lost or withdrawn.

A score goes into the job's journal first. Its score file, its TensorBoard event and its line in the
list of processed checkpoints are written from that entry, and written again if they ever differ
from it. No score is taken back out of them.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from milepost.checkpoint import Checkpoint, ScoreName
from milepost.errors import MilepostError, first_few
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.score_journal import (
    PROCESSED,
    Entry,
    Journal,
    Withdrawals,
    decoder_file,
    format_scores,
    parse_scores,
    quote_metric,
    score_file,
)
from milepost.run.scores import OutdatedFiles, describe_loss
from milepost.storage import Location, Log
from milepost.storage.local_lock import taking_turns

if TYPE_CHECKING:  # It imports tensorboardX and so torch, which most who import this never need.
    from milepost.run.events import Curves, Point

logger = Logger(__name__)

_SIGNATURE = ".writer.json"
"""Changes whenever a process writes to the folder, which tells the others to read it again."""
_NO_SAVE_ID = "-"
"""Stands for the save id of a checkpoint whose manifest is damaged."""


def log_end_of_evaluation(name: str, step: int, metrics: Mapping[str, float]) -> None:
    """Logs the one line that reports an evaluation by the job or evaluator of this name."""
    values = " ".join(f"{quote_metric(metric)}={value:.6g}" for metric, value in metrics.items())
    logger.info("End of evaluation of step %d (%s): %s", step, name, values)


def withdraw_scores(run: RunDirectory, last_step: int) -> None:
    """Withdraws every job's scores of later steps. Their checkpoints must be gone by now."""

    def catch_up() -> None:
        for name in run.sidecar_names():
            with closing(ScoreWriter(run.sidecar(name))) as writer:
                writer.catch_up()

    catch_up()  # An earlier release's scores must enter the journal first, to count as older.
    Withdrawals.add(run.own, last_step)
    catch_up()


def restore_note(checkpoint: Checkpoint, job: str, entry: Entry | None) -> None:
    """Records the entry's scores on its checkpoint, if that lacks the job's note.

    Retention ranks checkpoints by their notes, and keeps one that has none.
    """
    if not (entry and entry.text and entry.save_id == checkpoint.save_id) or entry.failure:
        return
    if not any(ScoreName.parse(name).scorer == job for name in checkpoint.scores):
        checkpoint.record(job, parse_scores(entry.text))


class ScoreWriter:
    """Writes to the folder of one job, such as `eval_dev`. It holds logs open, so close it.

    Several may share a folder: the job's own, a mirror's and a roll-back's.
    """

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.entries: dict[int, Entry] = {}
        """The journal's entries by step, as of the last `catch_up` or write."""
        self.withdrawn: set[int] = set()
        """The steps whose last scores were withdrawn, as of the same."""
        self._journal = Journal(folder)
        self._withdrawals = Withdrawals()
        self._lost_outputs: set[int] = set()
        self._journal_logs: list[Log] = []
        self._processed_log: Log | None = None
        self._curves: Curves | None = None
        self._signature: object = None
        self._is_current = self._are_events_failing = False

    def catch_up(self) -> bool:
        """Reads the folder if it may have changed, and brings its files in line with the journal.

        Returns whether it has read it. What is published next counts as made after the withdrawals
        that are known now, so check between the two calls that its checkpoint is still in place.
        """
        is_untouched = self._is_current and self._read_signature() == self._signature
        if is_untouched and Withdrawals.read(self.folder.parent) == self._withdrawals:
            return False
        with self._turn():
            self._reload()
        return True

    def has_processed(self, checkpoint: Checkpoint) -> bool:
        """Returns whether this very save has its results here, or has failed."""
        self._load_once()
        entry = self.entries.get(checkpoint.step)
        if not entry or entry.save_id != (checkpoint.save_id or _NO_SAVE_ID):
            return False
        return bool(entry.failure or (entry.text and checkpoint.step not in self._lost_outputs))

    def publish(
        self,
        step: int,
        metrics: Mapping[str, float],
        outputs: bytes | None = None,
        save_id: str | None = None,
    ) -> None:
        """Records a step's scores, in place of any that it had.

        `outputs` are a decoder's JSON Lines. `save_id` is that of the scored checkpoint, if any.
        """
        self._add(Entry(step, save_id, 0.0, format_scores(metrics)), outputs)

    def publish_failure(self, checkpoint: Checkpoint, error: MilepostError) -> None:
        """Records that a checkpoint can't be scored. Any earlier score of its step stays."""
        self._load_once()
        entry = self.entries.get(checkpoint.step) or Entry(checkpoint.step, None, 0.0, "")
        failure = " ".join(str(error).split())
        self._add(replace(entry, save_id=checkpoint.save_id or _NO_SAVE_ID, failure=failure))

    def copy(self, entry: Entry, source: Location) -> None:
        """Publishes an entry of `source`, which is the same job's folder in another run."""
        self.catch_up()
        outputs = None
        if entry.output_bytes is not None:
            with suppress(FileNotFoundError):
                outputs = decoder_file(source, entry.step).read()
        self._add(replace(entry, output_bytes=None), outputs)

    def complete_events(self) -> None:
        """Tries once more, at a job's end, to write the events that TensorBoard lacks.

        Raises MilepostError if they still can't be written.
        """
        if self._are_events_failing:
            with self._turn():
                self._update_events([], [])
            self.close()
        if self._are_events_failing:
            raise MilepostError(
                f"The scores in {self.folder} are recorded, but TensorBoard's events there can't "
                "be written, and lack some. The same command adds them."
            )

    def close(self) -> None:
        """Closes the logs. It never fails, as all was flushed, and the writer can be used again."""
        logs: list[Log | Curves | None] = [*self._journal_logs, self._processed_log, self._curves]
        self._journal_logs, self._processed_log, self._curves = [], None, None
        self._is_current = False
        for log in filter(None, logs):
            with suppress(OSError):
                log.close()

    # Adding an entry

    def _add(self, entry: Entry, outputs: bytes | None = None) -> None:
        self._load_once()
        # Before any reload, since the caller has checked its step against these withdrawals.
        step, entry = entry.step, replace(entry, since=self._withdrawals.time)
        with self._writing():
            if outputs is not None:
                decoder_file(self.folder, step).write(outputs)
                self._lost_outputs.discard(step)
                entry = replace(entry, output_bytes=len(outputs))
            # Opening the journal drops the withdrawn entries, whose files have gone by now.
            if not self._journal_logs:
                self._open_journal(list(self.entries.values()))
            for log in self._journal_logs:
                log.append(entry.line)
                log.flush()
            earlier, self.entries[step] = self.entries.pop(step, None), entry
            self.withdrawn.discard(step)

            if self._processed_log and not earlier:
                self._processed_log.append(entry.processed_line)
                self._processed_log.flush()
            elif entry.save_id or (earlier and earlier.save_id):
                self._open_processed_list()
            if entry.text:
                self._update_events([_point(step, time.time(), entry.text)], [step])
                # Last, since people and their scripts take this file to mean that all is there.
                score_file(self.folder, step).write_text(entry.score_text)

    def _open_journal(self, entries: list[Entry]) -> None:
        lines = b"".join(entry.line for entry in entries)
        for file in self._journal.files:
            self._journal_logs.append(file.open_log(lines))
        self._sign()  # Any other writer's open logs have now been replaced.

    def _open_processed_list(self) -> None:
        log, self._processed_log = self._processed_log, None
        if log:
            log.close()
        lines = b"".join(self.entries[step].processed_line for step in sorted(self.entries))
        self._processed_log = (self.folder / PROCESSED).open_log(lines)

    # Regenerating the files from the journal

    def _load_once(self) -> None:
        if not self._is_current:
            self.catch_up()

    def _reload(self) -> None:
        self.close()
        self._signature, journal = self._read_signature(), self._journal
        if journal.read() and journal.damaged:  # Another writer may have come between the copies.
            journal.read()
        self._withdrawals = journal.withdrawals
        # Without `flock`, another writer may have replaced the journal just as this one appended.
        overwritten = {
            step: entry
            for step, entry in self.entries.items()
            if step not in journal.entries and not self._withdrawals.withdraws(step, entry.since)
        }
        journal.entries |= overwritten
        self.entries, self.withdrawn = dict(journal.entries), journal.withdrawn.keys() - overwritten
        if lost := self._withdrawals.damaged_copies(self.folder.parent):
            self._withdrawals.write(self.folder.parent)
        if lost := lost + journal.damaged:
            logger.trouble("%s It is rebuilt from the other copy.", describe_loss(lost))
        if overwritten or journal.needs_migration or journal.damaged:
            self.folder.make_folder()
            self._sign()
            self._open_journal([*journal.withdrawn.values(), *self.entries.values()])
        # On an object store, reading every score file would take a request for each.
        self._regenerate(OutdatedFiles(journal, thorough=isinstance(self.folder.path, Path)))
        self._is_current = True

    def _regenerate(self, outdated: OutdatedFiles) -> None:
        folder = self.folder
        self._lost_outputs = set(outdated.outputs)
        if outputs := [decoder_file(folder, step) for step in outdated.outputs]:
            logger.trouble("%s Only its checkpoint can give that back.", describe_loss(outputs))
        with self._tolerating_event_errors():
            self._curves = _curves_in(folder)
        points, dropped = self._outdated_points()
        events = points or dropped or (self._curves and self._curves.needs_tidying)
        files = outdated.scores or outdated.leftovers or outdated.is_list_wrong
        if not (files or events):
            return

        lacking = [score_file(folder, step).name for step in outdated.scores]
        lacking += [PROCESSED] if outdated.unlisted else []
        lacking += ["TensorBoard's events"] if points else []
        if lacking:
            logger.info("Writing %s in %s again, from its journal.", first_few(lacking), folder)
        folder.make_folder()
        self._sign()
        for file in outdated.leftovers:
            file.remove()
        for step in outdated.scores:
            score_file(folder, step).write_text(self.entries[step].score_text)
        if outdated.is_list_wrong:
            self._open_processed_list()
        if events:
            self._update_events(points, dropped)
        folder.sync()
        self._sign()  # On an object store, a sidecar may have opened the logs meanwhile.

    def _outdated_points(self) -> tuple[list[Point], list[int]]:
        """The points to add to TensorBoard, and the steps to drop there."""
        if not self._curves:
            return [], []
        shown, now = self._curves.points, time.time()
        scored = {step: entry for step, entry in self.entries.items() if entry.text}
        lacking = scored.keys() - shown.keys()
        newest = next(reversed(scored), None)
        # A kill may have left the newest step with an earlier save's values.
        if newest in shown and not shown[newest].agrees_with(scored[newest].metrics):
            lacking.add(newest)
        points = [_point(step, now, scored[step].text) for step in lacking]
        return points, [step for step in shown if step not in scored or step in lacking]

    def _update_events(self, points: list[Point], dropped: list[int]) -> None:
        with self._tolerating_event_errors():
            if not self._curves:  # The events have failed before, and may lack more than these.
                self._curves = _curves_in(self.folder)
                points, dropped = self._outdated_points()
            self._curves.update(points, dropped)
            self._are_events_failing = False

    @contextmanager
    def _tolerating_event_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._are_events_failing:
                logger.trouble(
                    "TensorBoard will be behind the scores in %s: %s", self.folder, error
                )
            if self._curves:
                self._curves.close()
            self._curves, self._are_events_failing = None, True

    # Sharing the folder with other writers

    def _read_signature(self) -> object:
        return (self.folder / _SIGNATURE).read_record()

    def _sign(self) -> None:
        self._signature = record = {"opening": os.urandom(8).hex()}
        (self.folder / _SIGNATURE).write_record(record, durable=False)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Builds on whatever other processes have written, and tells them of the change."""
        if not self._journal_logs:
            self.folder.make_folder()
        with self._turn():
            if self._read_signature() != self._signature:
                withdrawals = self._withdrawals
                self._reload()
                self._withdrawals = withdrawals  # So that the next `catch_up` sees a new one.
            self._sign()
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        path = self.folder.path
        try:
            with taking_turns(path) if isinstance(path, Path) else nullcontext():
                yield
        except BaseException:  # Only the files can say how far the change got.
            self.close()
            raise


def _curves_in(folder: Location) -> Curves:
    from milepost.run.events import Curves

    return Curves(folder, folder.name)


def _point(step: int, moment: float, text: str) -> Point:
    from milepost.run.events import Point

    return Point(step, moment, parse_scores(text))
