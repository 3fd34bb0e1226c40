"""Keeps the rest of a run directory in its mirror, beside the checkpoints that the store sends.

Logs, scores and exports go only up to the mirror's newest checkpoint, so that what it holds is a
run as a kill could have left it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path

from milepost import checkpoint as store
from milepost.checkpoint import Companion, DirectoryView, MirrorTarget
from milepost.errors import MilepostError, command_line, first_few, require
from milepost.experiment.config import changes
from milepost.experiment.experiment import Experiment
from milepost.export.withdrawing import withdraw_after
from milepost.log import Logger
from milepost.mirroring.files import FileSender, MirrorSeenFrom, fetch_best_export, fetch_records
from milepost.mirroring.logs import LogSender, copy_logs, mend_logs
from milepost.mirroring.scores import ScoreExchange
from milepost.run.directory import RunDirectory
from milepost.storage import Location, locate
from milepost.trackers import supervisor

logger = Logger(__name__)


def target_of(run: RunDirectory, experiment: Experiment) -> MirrorTarget | None:
    """What the trainer's Checkpointer takes as its `mirror`."""
    if not (target := _mirror_of(run, experiment)):
        return None
    return target._replace(
        companion=_RunCompanion(run, RunDirectory(target.top), experiment),
        look_back=experiment.divergence.rollbacks * experiment.divergence.skip_steps,
    )


def is_mirror(run: RunDirectory, experiment: Experiment) -> bool:
    return bool(experiment.mirror and locate(experiment.mirror).path == run.root.path)


def leading(run: RunDirectory, experiment: Experiment) -> RunDirectory:
    """The mirror where the run will go on from that, else the run itself. Nothing is written.

    Its record has the overrides that hold, and the parameters that a start is held against.
    """
    target = _mirror_of(run, experiment)
    if target and store.is_mirror_ahead(run.train, target):
        return MirrorSeenFrom(target.top, run)
    return run


def hand_over(run: RunDirectory, experiment: Experiment, jobs: Collection[str] = ()) -> None:
    """Sends these jobs' scores, and the exports, where no trainer is running to do that."""
    if not DirectoryView(run.train).mirror() or is_mirror(run, experiment):
        return
    if target := _mirror_of(run, experiment):
        far = RunDirectory(target.top)
        with closing(_RunCompanion(run, far, experiment, only=jobs)) as companion:
            try:
                store.hand_over(run.train, target._replace(companion=companion))
            except (OSError, MilepostError) as error:
                logger.trouble("The new results aren't in the mirror %s for now: %s", far, error)


def _mirror_of(run: RunDirectory, experiment: Experiment) -> MirrorTarget | None:
    if experiment.mirror is None:
        return None
    require(
        not is_mirror(run, experiment),
        f"{run} is this run's mirror. Train in a local directory with "
        f"{command_line('--mirror', run)}, or here with --mirror none.",
    )
    target = store.locate_mirror(experiment.mirror, run.root, run.train)
    require(
        isinstance(run.root.path, Path),
        f"A run with a mirror saves to a disk first, and {run} isn't on one.",
    )
    return target._replace(checkpoints=RunDirectory(target.top).train)


class _RunCompanion(Companion):
    """With `only`, it speaks for those sidecars, and leaves the trainer's files alone."""

    def __init__(
        self,
        near: RunDirectory,
        far: RunDirectory,
        experiment: Experiment,
        only: Collection[str] | None = None,
    ) -> None:
        self._near, self._far, self._only = near, far, only
        self._experiment = experiment
        self._logs = LogSender(near.train, far.train)
        self._files = FileSender(near, far, only)
        self._scores = ScoreExchange(near, far, only)
        self._step: int | None = None

    def fetch(self, step: int | None, is_behind: bool, check: Callable[[], None]) -> None:
        if step is None:
            logger.info("The mirror %s has no checkpoint yet, and is filled from here.", self._far)
        if step is None or not is_behind:
            return
        self._warn_of_other_parameters()
        # Under `milepost run`, the trackers' files have been fetched, and are in use.
        fetch_records(self._far, self._near, with_trackers=not supervisor.is_managed())
        mend_logs(self._far.train, step)
        copy_logs(self._far.train, self._near.train, step, check)
        with closing(ScoreExchange(self._near, self._far, None)) as scores:
            scores.receive(step, check)
            scores.note_on_checkpoints(self._near)
        fetch_best_export(self._far, self._near, step, check)

    def send(self, step: int | None, check: Callable[[], None]) -> None:
        self._files.send_records(check, with_trackers=step != self._step)
        if step is not None:
            if self._only is None:
                self._withdraw_leftovers()
                self._logs.send(step, check)
            self._scores.send(step, check)
            if self._only:
                self._scores.note_on_checkpoints(self._far)
            self._files.send_exports(step, check)
        self._files.send_statuses()
        self._step = step

    def receive(self) -> int | None:
        return None if self._step is None else self._scores.receive(self._step, lambda: None)

    def withdraw_after(self, root: Location, step: int) -> None:
        self.disconnect()
        run = RunDirectory(root.parent)
        withdraw_after(run, step)
        if step < 0:
            run.rollbacks.remove()

    def beat(self) -> None:
        with suppress(OSError):  # The copying finds out too, and says so.
            self._files.send_statuses()

    def disconnect(self) -> None:
        self._logs.close()
        self._scores.close()
        self._files.forget()
        self._step = None

    close = disconnect

    def _warn_of_other_parameters(self) -> None:
        ours, theirs = (
            changes.learning_params((run.record_file.read_record() or {}).get("params", {}))
            for run in (self._near, self._far)
        )
        keys = [key for key in changes.changed_keys(ours, theirs) if key not in changes.LENGTH]
        if ours and theirs and keys:
            listed = first_few([changes.describe(k, ours.get(k), theirs.get(k)) for k in keys], 5)
            logger.notice(
                "%s goes on from its mirror %s, where another directory has trained it with other "
                "parameters: %s.",
                *(self._near, self._far, listed),
            )

    def _withdraw_leftovers(self) -> None:
        """Scores go before their checkpoint, which may never have come. Its steps are redone."""
        if self._step is None:
            newest = DirectoryView(self._far.train).newest_step() or 0
            if self._scores.has_sent_after(newest):
                withdraw_after(self._far, newest)
