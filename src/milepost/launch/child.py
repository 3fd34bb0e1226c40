"""The program of a job's process. It gets its orders on standard input, which then stays open."""

import fcntl
import importlib
import json
import logging
import os
import pkgutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from milepost.errors import MilepostError, StorageError
from milepost.launch.spawning import EARLY
from milepost.run import job_status
from milepost.run.directory import RunDirectory, parse_job
from milepost.runtime import memory
from milepost.runtime.signals import exiting_on_signals
from milepost.scrubbing import censor
from milepost.trackers import supervisor


def _end_with_manager(lifeline: int) -> None:
    """Ends when the pipe closes, as it does however the manager ends. Any job may be killed."""

    def wait() -> None:
        while os.read(lifeline, 1):
            pass
        os._exit(1)

    if hasattr(fcntl, "F_SETSIG"):  # Linux then kills the job's processes, whoever has the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    threading.Thread(target=wait, daemon=True).start()


def _run(orders: dict[str, Any]) -> None:
    with memory.gc_paused():
        from milepost.experiment.config import provenance
        from milepost.lifecycle.watchdog.watch import use_board

        entry = pkgutil.resolve_name(orders["options"].pop("entry", "milepost.launch.jobs:run_job"))
    use_board(orders["board"])
    run, job = RunDirectory(orders["run"]), parse_job(orders["job"])
    experiment, options = provenance.load(orders["source"], orders["overrides"]), orders["options"]
    entry(experiment, run, job, **options)


def main() -> int:
    job_status.note_process_start()
    supervisor.leave_to_manager()
    if EARLY in sys.argv:
        with exiting_on_signals(), memory.gc_paused():
            importlib.import_module("milepost.launch.jobs")
    if not (line := sys.stdin.readline()):  # The manager has ended.
        return 1
    orders = json.loads(line)
    _end_with_manager(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.nice(orders["nice"])
    sys.path[:], sys.argv[:] = orders["path"], orders["argv"]  # A script may read its arguments.
    logger = logging.getLogger("milepost")
    logger.setLevel(orders["log_level"])
    logger.propagate = False
    logger.addHandler(_LogForwarder(orders["channel"]))
    try:
        with exiting_on_signals():
            _run(orders)
    except Exception as error:
        from milepost.experiment.trial import is_infeasible

        ours = isinstance(error, MilepostError | StorageError)
        failure = {
            "kind": type(error).__name__ if isinstance(error, MilepostError) else None,
            "message": job_status.ending(error)[1],
            "traceback": None if ours else censor(traceback.format_exc()),
            "infeasible": is_infeasible(error),
        }
        _send(orders["channel"], {"failure": failure})
        return error.exit_code if isinstance(error, MilepostError) else 1
    return 0


class _LogForwarder(logging.Handler):
    def __init__(self, channel: int) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        category = getattr(record, "category", None)
        _send(self._channel, {"log": [record.name, record.levelno, category, record.getMessage()]})


def _send(channel: int, message: dict[str, Any]) -> None:
    # Where the manager has gone, this process is about to end too.
    with suppress(OSError), open(channel, "w", closefd=False) as stream:
        stream.write(json.dumps(message) + "\n")


if __name__ == "__main__":
    sys.exit(main())
