"""Checks that a job makes as it starts, for a run directory that may have lost some of its files.

A run whose checkpoints are gone is refused. Two small records, which only coordinate the jobs, are
rebuilt from the last trainer's status.
"""

from contextlib import suppress

from milepost.checkpoint import DirectoryView, note_writer_finished
from milepost.errors import DamagedError
from milepost.log import Logger
from milepost.run.directory import TRIAL_STOPPED, RunDirectory
from milepost.run.job_status import read_status
from milepost.run.metrics_log import iterate_rows
from milepost.run.records import number
from milepost.run.scores import last_scored_step

logger = Logger(__name__)


def refuse_lost_checkpoints(run: RunDirectory) -> None:
    """Raises DamagedError if the run has been trained, but its checkpoints are gone.

    Starting it again would erase its log, and mix its old scores with the new ones.
    """
    view = DirectoryView(run.train)
    newest = view.newest_step()
    if newest or view.set_aside():  # The resume names those that are set aside.
        return
    # A first save may fail after steps have been logged, so the store's word counts first.
    reached = view.step_reached()
    if reached or (reached is None and newest is None and _shows_progress(run)):
        raise DamagedError(
            f"{run} has been trained{f' to step {reached}' if reached else ''}, but its "
            f"checkpoints are gone from {run.train}. Put back a copy of one. To start over on "
            f"purpose, delete all of {run}, or use another directory."
        )


def _shows_progress(run: RunDirectory) -> bool:
    if any(iterate_rows(run.train, after=0)):
        return True
    if not run.read_record():  # Any scores are those of another run's checkpoints.
        return False
    return bool(
        any(last_scored_step(run.sidecar(name)) for name in run.sidecar_names())
        or number(read_status(run, "trainer"), "step")
        or DirectoryView(run.exported).newest_step()
    )


def repair_stop_request(run: RunDirectory) -> None:
    """Rebuilds a trial's lost request to stop, or removes a damaged one that can't be rebuilt.

    It reads the last trainer's status, so call it before a new trainer replaces that.
    """
    if run.steps_to_stop_under() is not None:
        return
    status = read_status(run, "trainer") or {}
    if status.get("reason") == TRIAL_STOPPED and (steps := int(number(status, "steps"))):
        logger.trouble(
            "%s is damaged or missing, and is rebuilt from the trainer's status.", run.stop_request
        )
        run.request_stop(steps)
    elif run.stop_request.exists():
        logger.trouble("%s is damaged. A trial that wants to stop asks again.", run.stop_request)
        run.stop_request.remove()


def repair_writer_status(run: RunDirectory) -> None:
    """Marks a finished run's checkpoints as complete again, if the writer's status is lost.

    Otherwise a sidecar would wait for ever for another checkpoint.
    """
    is_lost = DirectoryView(run.train).writer().get("state", "unknown") == "unknown"
    if is_lost and (read_status(run, "trainer") or {}).get("state") == "finished":
        with suppress(OSError):  # The sidecar then says why it waits.
            note_writer_finished(run.train)
