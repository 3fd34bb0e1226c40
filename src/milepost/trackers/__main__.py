"""The program of a tracker's process, which `milepost.trackers.supervisor` starts beside a job."""

import os
import threading
import time

from milepost.runtime.child_process import Parent


def main() -> None:
    """Sends the run's numbers to one tracker until the job ends, and then sends what is left."""
    job, ending = Parent(), threading.Event()
    threading.Thread(target=_end_after_job, args=[job, ending], daemon=True).start()

    from milepost.run.directory import RunDirectory
    from milepost.trackers.sending import follow

    follow(RunDirectory(*job.orders["run"]), job.orders["tracker"], ending)
    os._exit(0)  # A client's exit handlers may wait for its server.


def _end_after_job(job: Parent, ending: threading.Event) -> None:
    """Once the job has released this process or has died, it has `timeout` seconds left."""
    job.wait_for_release()
    ending.set()
    time.sleep(job.orders["timeout"] + 1)  # A job that is still there gives up first, and says so.
    os._exit(1)


if __name__ == "__main__":
    main()
