"""Declares which files of a run directory its mirror carries, and by which rule.

`milepost.checkpoint.mirror` does the mirroring, for a Trainer's run and a plain directory alike.
`mirror_target` gives it the list of rules. Those that must know one of the run's formats are here:
the log is cut at the mirror's newest checkpoint, and score journals are merged in both directions.
Events and score files are never carried, since each side writes its own from those two.
"""

from __future__ import annotations

import heapq
import io
import itertools
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from milepost import checkpoint as store
from milepost.checkpoint import (
    Check,
    CheckpointRule,
    DirectoryView,
    FileRule,
    MirrorTarget,
    RecordRule,
)
from milepost.errors import LockedError, MilepostError, UsageError, command_line, require
from milepost.log import Logger
from milepost.run import job_status, publishing
from milepost.run.directory import RunDirectory, RunRecord
from milepost.run.metrics_log import (
    FILE_NAME,
    Line,
    folder_to_log_in,
    intact_line,
    is_our_row,
    waiting_lines,
)
from milepost.run.records import number
from milepost.run.score_journal import Entry, Journal
from milepost.run.score_writer import ScoreWriter, restore_note
from milepost.run.training_log import LogFiles
from milepost.run.withdrawing import withdraw_after, withdraw_best
from milepost.storage import Location, Place, deadlines, locate

logger = Logger(__name__)


# The declaration


def mirror_target(
    run: RunDirectory,
    place: Place | None,
    *,
    is_hosted: bool = False,
    fetches_trackers: bool = True,
    look_back: int = 0,
) -> MirrorTarget | None:
    """Returns the `mirror` for a CheckpointWriter of this run, or None if `place` is None.

    `is_hosted` says that a plug-in writes the directory. Turn `fetches_trackers` off where trackers
    are already using their files. Raises UsageError for a place that can't be this run's mirror.
    """
    if place is None:
        return None
    target, mirror = _locate(run, place)
    rules = [*_record_rules(run, mirror, fetches_trackers), _LogRule(run, mirror, is_hosted)]
    if not run.is_plain:  # A plain directory's scores lie in its checkpoints, and travel with them.
        rules += [_JournalRule(run, mirror), *_export_rules(run, mirror)]
    return target._replace(
        rules=[*rules, _StatusRule(run, mirror)],
        withdraw_after=partial(_withdraw_after, run.is_plain),
        look_back=look_back,
    )


def _record_rules(
    local: RunDirectory, mirror: RunDirectory, fetches_trackers: bool
) -> list[FileRule]:
    trackers = RecordRule if fetches_trackers else _SentRecordRule
    rules: list[FileRule] = [
        RecordRule(local.jobs, mirror.jobs, local.stop_request.name, f"*{job_status.ATTEMPT}"),
        trackers(local.trackers, mirror.trackers, "*.json", "*.jsonl", once_a_step=True),
    ]
    if local.is_plain:
        return rules
    reports = "trainer_params.txt", "warm_start.txt"
    return [
        _RunRecordRule(local, mirror),
        _SentRecordRule(local.train, mirror.train, local.record_copy.name),
        RecordRule(local.train, mirror.train, local.rollbacks.name, *reports),
        RecordRule(local.control, mirror.control, "*.txt", "*.control"),
        *rules,
    ]


def _export_rules(local: RunDirectory, mirror: RunDirectory) -> list[FileRule]:
    return [
        CheckpointRule(local.exported, mirror.exported),
        _BestExportRule(local, mirror),
        _ExportRule(local.exported / "best_pretrained", mirror.exported / "best_pretrained"),
        _ExportRule(local.inference, mirror.inference),
    ]


def _withdraw_after(is_plain: bool, checkpoints: Location, step: int) -> None:
    run = RunDirectory(checkpoints if is_plain else checkpoints.parent, is_plain)
    withdraw_after(run, step)
    if step < 0:  # The run has started over.
        run.rollbacks.remove()


def _locate(run: RunDirectory, place: Place) -> tuple[MirrorTarget, RunDirectory]:
    require(
        run.is_plain or not is_mirror(run, place),
        f"{run} is this run's mirror. Train in a local directory with "
        f"{command_line('--mirror', run)}, or here with --mirror none.",
    )
    target = store.locate_mirror(place, run.root, run.train)
    require(
        run.is_plain or isinstance(run.root.path, Path),
        f"A run with a mirror saves to a disk first, and {run} isn't on one.",
    )
    mirror = RunDirectory(target.top, run.is_plain)
    if run.is_plain:
        # A mirror has its checkpoints at its top, unless a host has once trained in that place.
        mirror.train = mirror.root
        with suppress(OSError):
            if run.train is not run.root:
                look = partial(store.shelf_of, mirror.root)
                mirror.train = deadlines.within(deadlines.allowance(0), object(), look)
    return target._replace(checkpoints=mirror.train), mirror


# For jobs that aren't the directory's writer. `place` is the experiment's `mirror`.


def is_mirror(run: RunDirectory, place: Place | None) -> bool:
    """Returns whether `run` is itself the mirror, as for a sidecar that follows that side."""
    return bool(place and locate(place).path == run.root.path)


def run_to_resume(run: RunDirectory, place: Place | None) -> RunDirectory:
    """Returns the mirror if a trainer would resume from that, and else `run`. It writes nothing.

    The result's record has the overrides that hold, and the parameters that a start must match.
    """
    if place is None:
        return run
    target, mirror = _locate(run, place)
    return _MirrorView(mirror.root, run) if store.is_mirror_ahead(run.train, target) else run


def fetch_records(mirror: RunDirectory, run: RunDirectory) -> None:
    """Brings the records of a mirror that is ahead, for jobs that start before the trainer has."""
    for rule in (*_record_rules(run, mirror, fetches_trackers=True), _StatusRule(run, mirror)):
        rule.fetch(0, _never_stop)


def send_late_results(run: RunDirectory, place: Place | None, jobs: Collection[str] = ()) -> None:
    """Sends the exports, and these jobs' scores and status, if no trainer is running to do that.

    A failure is only logged, since the next trainer or sidecar sends them too.
    """
    if place is None or not DirectoryView(run.train).mirror() or is_mirror(run, place):
        return
    target, mirror = _locate(run, place)
    journals, statuses = _JournalRule(run, mirror, jobs), _StatusRule(run, mirror, jobs)
    target = target._replace(rules=[journals, *_export_rules(run, mirror), statuses])
    try:
        store.send_without_writer(run.train, target)
    except (OSError, MilepostError) as error:
        logger.trouble("The new results aren't in the mirror %s for now: %s", mirror, error)
    finally:
        target.close_rules()


def _never_stop() -> None:
    pass


# Records


class _SentRecordRule(RecordRule):
    """Sends records, and never fetches them."""

    def fetch(self, step: int, check: Check) -> None:
        pass


class _RunRecordRule(RecordRule):
    """Carries `run.json`. A fetch writes its copy too, and keeps the local path of the mirror."""

    def __init__(self, local: RunDirectory, mirror: RunDirectory) -> None:
        super().__init__(local.own, mirror.own, local.record_file.name)
        self._run, self._view = local, _MirrorView(mirror.root, local)

    def fetch(self, step: int, check: Check) -> None:
        if record := self._view.read_record():
            self._run.write_record(record)


class _MirrorView(RunDirectory):
    """A run's mirror, whose record is read with the local run's own override of `mirror`.

    Another machine may mount the mirror elsewhere, and whoever trained in the mirror had none.
    """

    def __init__(self, place: Location, local: RunDirectory) -> None:
        super().__init__(place)
        self._local = local

    def read_record(self) -> RunRecord | None:
        if theirs := super().read_record():
            ours: RunRecord = {}
            with suppress(MilepostError):  # The mirror's record replaces a damaged one.
                ours = self._local.read_record() or {}
            for table, own in (
                (theirs["overrides"], ours.get("overrides", {})),
                (theirs.get("overridden", {}), ours.get("overridden", {})),
            ):
                table.pop("mirror", None)
                if "mirror" in own:
                    table["mirror"] = own["mirror"]
        return theirs


class _StatusRule(FileRule):
    """Sends the status of all jobs, or `only` of some, and fetches the trainer's for the goodput.

    A sidecar of the same name may follow the mirror itself. The later of the two records counts.
    """

    def __init__(
        self, local: RunDirectory, mirror: RunDirectory, only: Collection[str] | None = None
    ) -> None:
        self._local, self._mirror, self._only = local, mirror, only
        self._sent: dict[str, object] = {}
        self._sending = threading.Lock()

    def fetch(self, step: int, check: Check) -> None:
        name = job_status.status_file(self._local, "trainer").name
        RecordRule(self._local.jobs, self._mirror.jobs, name).fetch(step, check)

    def send(self, step: int | None, check: Check) -> None:
        with self._sending:
            for job in job_status.job_names(self._local) if self._only is None else self._only:
                record = job_status.status_file(self._local, job).read_record()
                if record and self._sent.get(job) != record:
                    target = job_status.status_file(self._mirror, job)
                    theirs = None if job == "trainer" else target.read_record()
                    if number(record, "time") >= number(theirs, "time"):
                        target.parent.make_folder()
                        target.write_record(record, durable=record.get("state") != "running")
                    self._sent[job] = record

    def on_heartbeat(self) -> None:
        with suppress(OSError):  # The next pass fails too, and reports it.
            self.send(None, _never_stop)

    def close(self) -> None:
        self._sent = {}


# The log


def copy_log(
    source: RunDirectory,
    target: RunDirectory,
    step: int,
    check: Check = _never_stop,
    *,
    is_hosted: bool = False,
) -> None:
    """Extends the log of `target` by the rows of `source` up to `step`.

    The target keeps its own rows up to its newest checkpoint.
    """
    log = _SourceLog(source, is_hosted)
    with closing(_TargetLog(target, log)) as copy:
        copy.extend(log.read_all(step), check)


class _LogRule(FileRule):
    """Carries Milepost's `metrics.jsonl`, and never one that a program keeps of its own."""

    def __init__(self, local: RunDirectory, mirror: RunDirectory, is_hosted: bool) -> None:
        self._local, self._mirror, self._is_hosted = local, mirror, is_hosted
        self._logs: tuple[_SourceLog, _TargetLog] | None = None

    def fetch(self, step: int, check: Check) -> None:
        # Opening the mirror's log repairs it, and its events.
        _TargetLog(self._mirror, _SourceLog(self._mirror, self._is_hosted), step).close()
        copy_log(self._mirror, self._local, step, check, is_hosted=self._is_hosted)

    def send(self, step: int | None, check: Check) -> None:
        if step is None:
            return
        try:
            source, target = self._open()
            target.extend(source.read_new(step), check)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        logs, self._logs = self._logs, None
        if logs:
            with suppress(OSError):
                logs[1].close()

    def _open(self) -> tuple[_SourceLog, _TargetLog]:
        """Returns the open logs, or opens them anew if the local one has moved or was rewritten."""
        current, last_step = _SourceLog(self._local, self._is_hosted), None
        if self._logs and self._logs[0].is_hidden == current.is_hidden:
            if self._logs[0].is_unchanged():
                return self._logs
            last_step = self._logs[1].last_step - 1
        self.close()
        self._logs = current, _TargetLog(self._mirror, current, last_step)
        return self._logs


class _SourceLog:
    """Reads Milepost's rows from a run's log, those that wait beside it included."""

    def __init__(self, run: RunDirectory, is_hosted: bool) -> None:
        self._is_plain, self.is_hosted = run.is_plain, is_hosted
        self.is_hidden = run.is_plain and (_has_log(run.own) or bool(waiting_lines(run.own)))
        """Whether it lies in the hidden folder, since the program has a log of its own."""
        self._folder = run.own if self.is_hidden else run.train
        self._offset, self._last_text = 0, b""

    def read_all(self, step: int) -> Iterator[Line]:
        """Yields the rows up to `step`."""
        waiting = waiting_lines(self._folder)
        written = filter(None, map(self._parse, (self._folder / FILE_NAME).read_log().splitlines()))
        return (line for line in heapq.merge(written, waiting) if line.step <= step)

    def read_new(self, step: int) -> Iterable[Line]:
        """Continues up to `step`, so that a pass costs the same however long the run is."""
        # These are read first, since their file is removed once the log has them.
        waiting = [line for line in waiting_lines(self._folder) if line.step <= step]
        return heapq.merge(self._read_on(step), waiting)

    def is_unchanged(self) -> bool:
        """False once the last row that was read has been redone, or has got its save's costs."""
        with self._open() as file:
            file.seek(self._offset - len(self._last_text))
            return file.read(len(self._last_text)) == self._last_text

    def _read_on(self, step: int) -> Iterator[Line]:
        with self._open() as file:
            file.seek(self._offset)
            for text in itertools.takewhile(lambda text: text.endswith(b"\n"), file):
                if line := self._parse(text[:-1]):
                    if line.step > step:
                        return
                    yield line
                self._offset, self._last_text = self._offset + len(text), text

    def _open(self) -> BinaryIO:
        file = self._folder / FILE_NAME
        if not isinstance(file.path, Path):
            return io.BytesIO(file.read_log())
        with suppress(FileNotFoundError):
            if file.path.is_file():  # A program's own log may be a pipe.
                return file.path.open("rb")
        # A log that is gone says nothing against the rows that were sent.
        self._offset, self._last_text = 0, b""
        return io.BytesIO()

    def _parse(self, text: bytes) -> Line | None:
        is_ours = not self._is_plain or is_our_row(text, is_hosted=self.is_hosted)
        return intact_line(text) if is_ours else None


class _TargetLog:
    """The log that takes the rows of `source`, cut back to `last_step`.

    By default that is the step of its newest checkpoint. Later rows may have come from a machine
    that was lost before their checkpoint arrived.
    """

    def __init__(self, run: RunDirectory, source: _SourceLog, last_step: int | None = None) -> None:
        if last_step is None:
            last_step = DirectoryView(run.train).newest_step()
        hidden = source.is_hidden  # The program will want the other name on this side too.
        self._folder = run.own if hidden else folder_to_log_in(run, is_hosted=source.is_hosted)
        self._files: LogFiles | None = None
        if not run.is_plain or _has_log(self._folder):
            self._folder.make_folder()
            cut = -1 if last_step is None else last_step
            self._files = files = LogFiles(self._folder, cut, is_plain=run.is_plain)
            if run.is_plain and not files.rows.last_rows:
                self.close()
                files.rows.file.remove()  # An empty file would pass for the program's.

    @property
    def last_step(self) -> int:
        """The step of the last row, or -1 if there is none."""
        return self._files.rows.last_step if self._files else -1

    def extend(self, lines: Iterable[Line], check: Check) -> None:
        """Appends those of the rows that it lacks, and returns once they are durable."""
        has_grown = False
        for line in filter(self._lacks, lines):
            check()
            if self._files:
                self._files.write(line)
            else:  # A plain directory's log appears together with its first row.
                self._folder.make_folder()
                self._files = LogFiles(self._folder, -1, [line], is_plain=True)
            has_grown = True
        if self._files and has_grown:
            self._files.flush()

    def close(self) -> None:
        """Closes the files."""
        files, self._files = self._files, None
        if files:
            files.close()

    def _lacks(self, line: Line) -> bool:
        """A step may have several rows, and get another after its checkpoint has been sent."""
        if self._files and line.step == self.last_step:
            return all(line.names != row.names for row in self._files.rows.last_rows)
        return line.step > self.last_step


def _has_log(folder: Location) -> bool:
    return any((folder / FILE_NAME).log_pieces())


# Scores


class _JournalRule(FileRule):
    """Merges the score journals of the two sides, since a sidecar may follow either.

    With `only`, it carries just those jobs' scores, for a run whose trainer has ended.
    """

    def __init__(
        self, local: RunDirectory, mirror: RunDirectory, only: Collection[str] | None = None
    ) -> None:
        self._local, self._mirror, self._only = local, mirror, only
        self._journals: dict[str, tuple[_JobScores, _JobScores]] = {}
        """By job, the local scores and the mirror's."""
        self._step: int | None = None
        """The step up to which scores were last sent."""

    def fetch(self, step: int, check: Check) -> None:
        with closing(self):
            self._receive(step, check)
            self._restore_notes(self._local)

    def send(self, step: int | None, check: Check) -> None:
        if step is None:
            return
        if self._step is None and self._only is None:
            self._withdraw_leftovers()
        for ours, theirs in self._jobs_of(self._local):
            ours.read()
            ours.copy_to(theirs, step, check)
        if self._only:
            self._restore_notes(self._mirror)
        self._step = step

    def receive(self) -> int | None:
        return None if self._step is None else self._receive(self._step, _never_stop)

    def close(self) -> None:
        journals, self._journals, self._step = self._journals, {}, None
        for scores in itertools.chain(*journals.values()):
            scores.writer.close()

    def _receive(self, last_step: int, check: Check) -> int | None:
        steps = []
        for ours, theirs in self._jobs_of(self._mirror):
            ours.read()
            theirs.read()
            steps += theirs.copy_to(ours, last_step, check)
        return max(steps, default=None)

    def _withdraw_leftovers(self) -> None:
        """Scores go ahead of their checkpoint, which may never have come. Its steps are redone."""
        newest = DirectoryView(self._mirror.train).newest_step() or 0
        jobs = self._jobs_of(self._mirror)
        if any(step > newest for _, theirs in jobs for step in theirs.entries):
            self.close()
            withdraw_after(self._mirror, newest)

    def _restore_notes(self, run: RunDirectory) -> None:
        """A checkpoint whose twin on the other side is deleted would wait for ever for its note."""
        for checkpoint in store.checkpoints(run.train):
            for job, (ours, _) in self._journals.items():
                restore_note(checkpoint, job, ours.entries.get(checkpoint.step))

    def _jobs_of(self, run: RunDirectory) -> list[tuple[_JobScores, _JobScores]]:
        jobs = [job for job in run.sidecar_names() if self._only is None or job in self._only]
        for job in set(jobs) - self._journals.keys():
            ours, theirs = self._local.sidecar(job), self._mirror.sidecar(job)
            self._journals[job] = _JobScores(ours), _JobScores(theirs)
        return [self._journals[job] for job in jobs]


class _JobScores:
    """One job's journal on one side, as of the last `read`."""

    def __init__(self, folder: Location) -> None:
        self.writer, self._journal = ScoreWriter(folder), Journal(folder)
        self.entries: dict[int, Entry] = {}
        self._rescored: set[int] = set()
        """The steps that a sidecar has scored again since they were first seen."""
        self.read()

    def read(self) -> None:
        """Reads the journal again."""
        if self._journal.read():
            before, self.entries = self.entries, dict(self._journal.entries)
            self._rescored |= {at for at, e in self.entries.items() if before.get(at, e) != e}

    def copy_to(self, other: _JobScores, last_step: int, check: Check) -> list[int]:
        """Publishes the entries up to `last_step` that `other` lacks, and returns their steps."""
        copied = []
        for step in sorted(step for step in self.entries if step <= last_step):
            entry, theirs = self.entries[step], other.entries.get(step)
            differs = theirs and entry.text not in ("", theirs.text)
            if not theirs or (differs and (step in self._rescored or not theirs.text)):
                check()
                other.writer.copy(entry, self.writer.folder)
                other.entries[step] = entry
                copied.append(step)
            self._rescored.discard(step)
        return copied


# Exports


class _BestExportRule(CheckpointRule):
    """Also fetches the best export, since later scores are compared with it."""

    def __init__(self, local: RunDirectory, mirror: RunDirectory) -> None:
        super().__init__(local.exported / "best", mirror.exported / "best")
        self._mirror_run = mirror

    def fetch(self, step: int, check: Check) -> None:
        with suppress(LockedError):  # A sidecar is making it anew.
            if damaged := self._copy_new(self._mirror, self._local, step, check):
                # This makes room for an intact one to be sent.
                withdraw_best(self._mirror_run, damaged.__contains__, waits=False)


class _ExportRule(FileRule):
    """Sends a folder that `publishing` has filled, and replaces the mirror's export with it."""

    def __init__(self, local: Location, mirror: Location) -> None:
        self._local, self._mirror = local, mirror
        self._sent: publishing.ExportRecord | None = None

    def send(self, step: int | None, check: Check) -> None:
        record = publishing.last_record(self._local)
        if step is None or not record or number(record, "step") > step or self._sent == record:
            return
        with suppress(LockedError):  # Someone is writing there. The next pass tries again.
            if publishing.last_record(self._mirror) != record and publishing.is_whole(self._local):
                check()
                self._publish(record)
            self._sent = record

    def close(self) -> None:
        self._sent = None

    def _publish(self, record: publishing.ExportRecord) -> None:
        try:
            publishing.publish(Path(self._local.path), self._mirror, record, record["files"])
        except UsageError as error:
            logger.trouble("%s isn't sent to the mirror: %s", self._local, error)
        if publishing.last_record(self._local) != record:  # The files may be of two exports.
            publishing.withdraw(self._mirror)
