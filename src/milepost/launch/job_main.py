"""The program that runs in a job's process, which `job_processes.JobProcess` starts.

It reads its orders, loads the experiment again from its source, and runs the job. A failure is
reported to the manager, which raises it there.
"""

import os
import pkgutil
import secrets
import signal
import sys
import traceback
from typing import Any

from milepost.errors import MilepostError, StorageError
from milepost.launch import spawning
from milepost.run import job_status
from milepost.run.directory import RunDirectory, parse_job
from milepost.runtime import fork_server, memory
from milepost.runtime.child_process import Parent
from milepost.runtime.signals import exiting_on_signals
from milepost.scrubbing import censor
from milepost.trackers import supervisor


def main() -> int:
    """Runs the job that the orders name, and returns the process's exit code."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # An early Ctrl-C needs no traceback.
    supervisor.leave_to_manager()
    if spawning.SERVE in sys.argv:
        _serve()
    manager = Parent()
    job_status.note_process_start(manager.orders["started"])
    manager.die_with()  # Any job may be killed at any moment, so nothing is lost.
    os.nice(manager.orders["nice"])
    sys.argv[:] = manager.orders["argv"]  # The user's script may read its arguments.
    try:
        with exiting_on_signals():
            _run(manager.orders)
    except Exception as error:
        from milepost.experiment.trial import is_infeasible

        ours = isinstance(error, MilepostError | StorageError)
        manager.report(
            kind=type(error).__name__ if isinstance(error, MilepostError) else None,
            message=job_status.ending(error)[1],
            traceback=None if ours else censor(traceback.format_exc()),
            infeasible=is_infeasible(error),
        )
        return error.exit_code if isinstance(error, MilepostError) else 1
    return 0


def _serve() -> None:
    """Imports what jobs need, and returns in each process that is forked from this one."""
    spawning.preload("milepost.launch.jobs", spawning.TRACING)
    from milepost.data import rng

    fork_server.serve()
    rng.seed_host(secrets.randbits(64))  # As in a new process.


def _run(orders: dict[str, Any]) -> None:
    with memory.importing():
        from milepost.experiment.config import provenance
        from milepost.lifecycle.watchdog.watch import use_board

        entry = pkgutil.resolve_name(orders["entry"])
    use_board(orders["board"])
    run, job = RunDirectory(orders["run"]), parse_job(orders["job"])
    experiment, options = provenance.load(orders["source"], orders["overrides"]), orders["options"]
    entry(experiment, run, job, **options)


if __name__ == "__main__":
    sys.exit(main())
