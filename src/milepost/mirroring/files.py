"""Carries the files of a run that are only ever written whole: its records and its exports."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from milepost.checkpoint import DirectoryView, Keep, checkpoint_at, copy_checkpoints
from milepost.errors import DamagedError, LockedError, MilepostError, UsageError, VanishedError
from milepost.export import publishing
from milepost.export.withdrawing import withdraw_best
from milepost.log import Logger
from milepost.run import job_status
from milepost.run.directory import RunDirectory, RunRecord
from milepost.run.records import number
from milepost.storage import Location

logger = Logger(__name__)

_Pair = tuple[Location, Location]


class MirrorSeenFrom(RunDirectory):
    """The mirror of the run `near`, for reading.

    Its record has `near`'s own word on where the mirror is. Another machine may mount it elsewhere,
    and whoever trained in the mirror itself had none.
    """

    def __init__(self, place: Location, near: RunDirectory) -> None:
        super().__init__(place)
        self._near = near

    def read_record(self) -> RunRecord | None:
        if theirs := super().read_record():
            ours: RunRecord = {}
            with suppress(MilepostError):  # The mirror's record replaces a damaged one.
                ours = self._near.read_record() or {}
            for table, own in (
                (theirs["overrides"], ours.get("overrides", {})),
                (theirs.get("overridden", {}), ours.get("overridden", {})),
            ):
                table.pop("mirror", None)
                if "mirror" in own:
                    table["mirror"] = own["mirror"]
        return theirs


def fetch_records(far: RunDirectory, near: RunDirectory, *, with_trackers: bool) -> None:
    """With the last trainer's status, so that the goodput goes on."""
    if record := MirrorSeenFrom(far.root, near).read_record():
        near.write_record(record)
    status = [job_status.status_file(run, "trainer") for run in (far, near)]
    for source, target in [*_records(far, near, with_trackers), status]:
        with suppress(FileNotFoundError):
            if _is_sound(source):
                _write(target, source.read())


def fetch_best_export(
    far: RunDirectory, near: RunDirectory, step: int, check: Callable[[], None]
) -> None:
    """Later scores are held against it, and its checkpoint may be gone."""
    with suppress(LockedError):  # A sidecar is making it anew.
        if damaged := _copy_later(far.exported / "best", near.exported / "best", step, check):
            withdraw_best(far, damaged.__contains__, waits=False)  # So that a new one is sent.


class FileSender:
    """Sends what has changed since it last did. With `only`, no record but those jobs' status."""

    def __init__(self, near: RunDirectory, far: RunDirectory, only: Collection[str] | None) -> None:
        self._near, self._far, self._only = near, far, only
        self._sent: dict[str, object] = {}
        """By path, the version of each file or folder that the mirror has."""
        self._sending_status = threading.Lock()

    def forget(self) -> None:
        self._sent = {}

    def send_records(self, check: Callable[[], None], *, with_trackers: bool) -> None:
        near, far = self._near, self._far
        own = [(near.record_file, far.record_file), (near.record_copy, far.record_copy)]
        records = [*own, *_records(near, far, with_trackers)] if self._only is None else []
        for source, target in records:
            with suppress(FileNotFoundError):
                if self._sent.get(str(source)) != (revision := source.revision()):
                    data = source.read()
                    check()  # After the read, or a roll-back's record could come before its deed.
                    if _is_sound(source):
                        _write(target, data)
                    self._sent[str(source)] = revision

    def send_statuses(self) -> None:
        """A job of the same name may follow the mirror itself. The later record counts."""
        with self._sending_status:
            for job in job_status.job_names(self._near) if self._only is None else self._only:
                source, target = (job_status.status_file(r, job) for r in (self._near, self._far))
                record = source.read_record()
                if record and self._sent.get(str(source)) != record:
                    theirs = None if job == "trainer" else target.read_record()
                    if number(record, "time") >= number(theirs, "time"):
                        target.parent.make_folder()
                        target.write_record(record, durable=record.get("state") != "running")
                    self._sent[str(source)] = record

    def send_exports(self, step: int, check: Callable[[], None]) -> None:
        near, far = _export_folders(self._near), _export_folders(self._far)
        senders = (self._send_checkpoints,) * 2 + (self._send_published,) * 2
        for send, source, target in zip(senders, near, far, strict=True):
            with suppress(LockedError):  # Someone is writing there. The next pass tries again.
                send(source, target, step, check)

    def _send_checkpoints(
        self, source: Location, target: Location, step: int, check: Callable[[], None]
    ) -> None:
        view = DirectoryView(source)
        version = [at for at in view.steps() if at <= step], view.newest_step()
        if version[0] and self._sent.get(str(source)) != version:
            _copy_later(source, target, step, check)
            self._sent[str(source)] = version

    def _send_published(
        self, source: Location, target: Location, step: int, check: Callable[[], None]
    ) -> None:
        record = publishing.last_record(source)
        if not record or number(record, "step") > step or self._sent.get(str(source)) == record:
            return
        if publishing.last_record(target) != record and publishing.is_whole(source):
            check()
            try:
                publishing.publish(Path(source.path), target, record, record["files"])
            except UsageError as error:
                logger.trouble("%s isn't sent to the mirror: %s", source, error)
            if publishing.last_record(source) != record:  # The files may be of two exports.
                publishing.withdraw(target)
        self._sent[str(source)] = record


def _copy_later(
    source: Location, target: Location, step: int, check: Callable[[], None]
) -> set[int]:
    """The checkpoints up to `step` that are later than any in `target`. Returns the damaged."""
    damaged = set()
    view, newest = DirectoryView(source), DirectoryView(target).newest_step()
    for at in (at for at in view.steps() if (newest is None or newest < at) and at <= step):
        try:
            if found := checkpoint_at(source, at):
                with suppress(VanishedError):
                    copy_checkpoints([found], target, view.keep() or Keep(last=None), check)
        except DamagedError as error:
            logger.trouble("%s It isn't copied to %s.", error, target)
            damaged.add(at)
    return damaged


def _export_folders(run: RunDirectory) -> list[Location]:
    return [run.exported, run.exported / "best", run.exported / "best_pretrained", run.inference]


def _records(source: RunDirectory, target: RunDirectory, with_trackers: bool) -> Iterator[_Pair]:
    """Each one's place in the two, but for `run.json` and its copy. Some may be missing."""
    yield from zip(_fixed_records(source), _fixed_records(target), strict=True)
    endings: list[tuple[Callable[[RunDirectory], Location], tuple[str, ...]]] = [
        (lambda run: run.control, (".txt", ".control")),
        (lambda run: run.jobs, (job_status.ATTEMPT,)),
        (attrgetter("trackers"), (".json", ".jsonl") if with_trackers else ()),
    ]
    for folder_of, wanted in endings:
        for name in folder_of(source).names() if wanted else ():
            if name.endswith(wanted) and not name.startswith("."):
                yield folder_of(source) / name, folder_of(target) / name


def _fixed_records(run: RunDirectory) -> list[Location]:
    reports = [run.train / name for name in ("trainer_params.txt", "warm_start.txt")]
    return [run.rollbacks, run.stop_request, *reports]


def _is_sound(file: Location) -> bool:
    """A damaged record mustn't replace the other side's."""
    return not file.name.endswith(".json") or bool(file.read_record())


def _write(target: Location, data: bytes) -> None:
    target.parent.make_folder()
    target.write(data)
