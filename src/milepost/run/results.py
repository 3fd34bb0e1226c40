"""Publishes a job's results, so that each shows once whatever is killed, lost or withdrawn.

A score first goes into the job's journal. The score files, TensorBoard's events and the list of
processed checkpoints follow from that, and `catch_up` makes them agree with it again.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

from milepost.checkpoint import Checkpoint
from milepost.errors import MilepostError
from milepost.log import Logger
from milepost.run import scores
from milepost.run.directory import RunDirectory
from milepost.run.events import Curves, Point
from milepost.run.score_journal import Entry, Journal, Withdrawals
from milepost.run.score_survey import CHECKED, WRITER, Survey, describe_loss, listed_line
from milepost.storage import Location, Log
from milepost.storage.local_lock import taking_turns

logger = Logger(__name__)


def log_end_of_evaluation(name: str, step: int, metrics: Mapping[str, float]) -> None:
    values = " ".join(f"{scores.spelt(metric)}={value:.6g}" for metric, value in metrics.items())
    logger.info("End of evaluation of step %d (%s): %s", step, name, values)


def withdraw_results(run: RunDirectory, last_step: int) -> None:
    """Drops every job's results of later steps. Their checkpoints must be gone by now."""

    def catch_up() -> None:
        for name in run.sidecar_names():
            with closing(Results(run.sidecar(name))) as results:
                results.catch_up()

    catch_up()  # Scores that a journal lacks must enter it first, to count as older.
    Withdrawals.add(run.root, last_step)
    catch_up()


class Results:
    """The folder of one job, such as `eval_dev`. It holds logs open, so close it."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.withdrawn: set[int] = set()
        """The steps whose last scores were withdrawn, as of the last `catch_up`."""
        self._entries: dict[int, Entry] = {}
        self._listed: dict[int, str] = {}
        self._lost_outputs: set[int] = set()
        self._withdrawals = Withdrawals()
        self._curves: Curves | None = None
        self._logs: dict[str, Log] = {}
        self._writer: object = None
        self._is_current = self._are_events_failing = False

    def catch_up(self) -> bool:
        """Reads the folder if another process has changed it, and mends it. Returns whether so.

        What is published next counts as made after the withdrawals that are known now. So check
        between the two that its checkpoint is still in place.
        """
        is_untouched = self._is_current and self._signature() == self._writer
        if is_untouched and Withdrawals.read(self.folder.parent) == self._withdrawals:
            return False
        with self._turn():
            self._read_again()
        return True

    def publish(
        self,
        step: int,
        metrics: Mapping[str, float],
        outputs: bytes | None = None,
        save_id: str | None = None,
    ) -> None:
        if not self._is_current:
            self.catch_up()
        size = None if outputs is None else len(outputs)
        entry = Entry(step, save_id, self._withdrawals.time, scores.score_text(metrics), size)
        with self._writing():
            if outputs is not None:
                scores.decoder_file(self.folder, step).write(outputs)
                self._lost_outputs.discard(step)
            self._enter(entry)
            self._show([Point(step, time.time(), metrics)], [step])
            # Last, since readers take this file to mean that the others are there.
            scores.score_file(self.folder, step).write_text(entry.text)

    def take(self, entry: Entry, source: Location) -> None:
        """Publishes here what the same job's folder in another run directory has for one step."""
        self.catch_up()
        outputs = None
        if entry.output_bytes is not None:
            with suppress(FileNotFoundError):
                outputs = scores.decoder_file(source, entry.step).read()
        if entry.text:
            self.publish(entry.step, scores.parse_score(entry.text), outputs, entry.save_id)
        if entry.save_id:
            self._mark(entry.step, entry.save_id, entry.failure)

    def is_processed(self, checkpoint: Checkpoint) -> bool:
        """Whether this save has its results here, or has failed. As of the last `catch_up`."""
        if not self._is_current:
            self.catch_up()
        entry = self._entries.get(checkpoint.step)
        if not entry or entry.save_id != (checkpoint.save_id or "-"):
            return False
        return bool(entry.failure or (entry.text and checkpoint.step not in self._lost_outputs))

    def mark_processed(self, checkpoint: Checkpoint, failure: str | None = None) -> None:
        """For one that has been published, or that can't be scored."""
        if not self._is_current:
            self.catch_up()
        words = failure and " ".join(failure.split())
        self._mark(checkpoint.step, checkpoint.save_id or "-", words)

    def complete_events(self) -> None:
        """For a job's end. Raises if TensorBoard's events still can't be given every score."""
        if self._are_events_failing:
            with self._turn():
                self._show([], [])
            self.close()
        if self._are_events_failing:
            raise MilepostError(
                f"The scores in {self.folder} are recorded, but TensorBoard's events there can't "
                "be written, and lack some. The same command adds them."
            )

    def close(self) -> None:
        """It can be used again. All that was written has been flushed, so this never fails."""
        logs: list[Log | Curves | None] = [*self._logs.values(), self._curves]
        self._logs, self._curves, self._is_current = {}, None, False
        for log in filter(None, logs):
            with suppress(OSError):
                log.close()

    def _read_again(self) -> None:
        self.close()
        self._writer = self._signature()
        self._mend()
        self._is_current = True

    def _mend(self) -> None:
        with self._despite_events():
            self._curves = Curves(self.folder, self.folder.name)
        shown = self._curves.points if self._curves else {}
        on_disk = isinstance(self.folder.path, Path)
        survey = Survey(self.folder, shown, None if on_disk else CHECKED)
        self._entries, self._listed = survey.entries, survey.listed
        self._withdrawals, self.withdrawn = survey.withdrawals, survey.withdrawn
        self._lost_outputs = survey.lost_outputs
        if lost := survey.withdrawals.lost_copies(self.folder.parent):
            logger.trouble("%s It is rebuilt from the other copy.", describe_loss(lost))
            survey.withdrawals.write(self.folder.parent)
        if survey.lost:
            logger.trouble("%s The job's other files stand in.", describe_loss(survey.lost))
        if outputs := [scores.decoder_file(self.folder, s) for s in sorted(survey.lost_outputs)]:
            logger.trouble("%s Only its checkpoint can give that back.", describe_loss(outputs))
        points, dropped = self._differing_points()
        files = survey.wrong_files or survey.leftovers()
        events = points or dropped or (self._curves and self._curves.needs_tidying)
        if not (files or events or survey.is_journal_stale or survey.is_list_stale):
            return
        self.folder.make_folder()
        self._sign()
        if survey.is_journal_stale:
            lines = b"".join(entry.line for entry in survey.journal.entries.values())
            survey.journal.file.open_log(lines).close()
        for file in survey.leftovers():
            file.remove()
        for step in survey.wrong_files:
            scores.score_file(self.folder, step).write_text(self._entries[step].text)
        if survey.is_list_stale:
            self._open_list()
        if events:
            self._show(points, dropped)
        self.folder.sync()
        self._sign()  # On an object store, a sidecar may have opened the logs meanwhile.

    def _differing_points(self) -> tuple[list[Point], list[int]]:
        """Those to add to TensorBoard, and the steps to drop there."""
        if not self._curves:
            return [], []
        shown, now = self._curves.points, time.time()
        scored = {step: entry for step, entry in self._entries.items() if entry.text}
        lacking = scored.keys() - shown.keys()
        newest = next(reversed(scored), None)
        if newest in shown:  # A kill may have left it an earlier save's values.
            values = scores.parse_score(scored[newest].text)
            lacking |= set() if shown[newest].agrees_with(values) else {newest}
        if lacking - {newest} and not self._are_events_failing:
            logger.trouble("The events in %s lack some scores, and get them again.", self.folder)
        points = [Point(step, now, scores.parse_score(scored[step].text)) for step in lacking]
        return points, [step for step in shown if step not in scored or step in lacking]

    def _signature(self) -> object:
        return (self.folder / WRITER).read_record()

    def _sign(self) -> None:
        self._writer = record = {"opening": os.urandom(8).hex()}
        (self.folder / WRITER).write_record(record, durable=False)

    def _enter(self, entry: Entry) -> None:
        if "journal" not in self._logs:  # This drops withdrawn entries, whose files have gone.
            lines = b"".join(earlier.line for earlier in self._entries.values())
            self._logs["journal"] = Journal(self.folder).file.open_log(lines)
        self._logs["journal"].append(entry.line)
        self._logs["journal"].flush()
        self._entries.pop(entry.step, None)
        self._entries[entry.step] = entry
        self.withdrawn.discard(entry.step)

    def _mark(self, step: int, save_id: str, failure: str | None) -> None:
        with self._writing():
            before = self._entries.get(step)
            entry = before or Entry(step, None, self._withdrawals.time, "")
            entry = entry._replace(save_id=save_id, failure=failure)
            if entry != before:
                self._enter(entry)
            earlier, self._listed[step] = self._listed.get(step), listed_line(entry)
            if earlier is None and "list" in self._logs:
                self._logs["list"].append(self._listed[step].encode())
                self._logs["list"].flush()
            elif earlier != self._listed[step]:
                self._open_list()

    def _open_list(self) -> None:
        if log := self._logs.pop("list", None):
            log.close()
        text = "".join(self._listed[step] for step in sorted(self._listed))
        self._logs["list"] = (self.folder / scores.PROCESSED).open_log(text.encode())

    def _show(self, points: list[Point], dropped: list[int]) -> None:
        with self._despite_events():
            if not self._curves:  # They have failed before, and may lack more than these.
                self._curves = Curves(self.folder, self.folder.name)
                points, dropped = self._differing_points()
            self._curves.update(points, dropped)
            self._are_events_failing = False

    @contextmanager
    def _despite_events(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._are_events_failing:
                logger.trouble(
                    "TensorBoard will be behind the scores in %s: %s", self.folder, error
                )
            curves, self._curves, self._are_events_failing = self._curves, None, True
            with suppress(OSError):
                if curves:
                    curves.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Builds on whatever other processes have written, and tells them of the change."""
        if not self._logs:
            self.folder.make_folder()
        with self._turn():
            if self._signature() != self._writer:
                withdrawals = self._withdrawals
                self._read_again()
                self._withdrawals = withdrawals  # The caller has checked its step against these.
            self._sign()
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A job and a mirror's thread may both write here, and a roll-back too."""
        path = self.folder.path
        try:
            with taking_turns(path) if isinstance(path, Path) else nullcontext():
                yield
        except BaseException:  # Only the files can say how far it got.
            self.close()
            raise
