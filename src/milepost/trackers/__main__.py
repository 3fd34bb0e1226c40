"""The program of a tracker's process, which `milepost.trackers.supervisor` starts beside a job."""

import json
import logging
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress

from milepost.errors import STOP_SIGNALS

_TICK_SECONDS = 0.5


class _Forwarder(logging.Handler):
    def __init__(self, channel: int) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The job has been killed.
            line = json.dumps([record.levelno, record.getMessage()])
            os.write(self._channel, f"{line}\n".encode())


def _end_after_job(job: int, patience: float, ending: threading.Event) -> None:
    """Once the job has said so or has died, this process has `patience` seconds left."""
    while os.getppid() == job and not select.select([0], [], [], _TICK_SECONDS)[0]:
        pass
    ending.set()
    time.sleep(patience + 1)  # A job that is still there gives up first, and says so.
    os._exit(1)


def main() -> None:
    for number in STOP_SIGNALS:  # A scheduler signals every process, and the job says when to end.
        signal.signal(number, signal.SIG_IGN)
    with open(0, "rb", buffering=0, closefd=False) as unbuffered:
        orders = json.loads(unbuffered.readline())
    ending = threading.Event()
    watch = orders["job"], orders["patience"], ending
    threading.Thread(target=_end_after_job, args=watch, daemon=True).start()
    logger = logging.getLogger("milepost")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Forwarder(os.dup(1)))
    os.dup2(2, 1)  # What a client prints is no message to the job.
    sys.path[:] = orders["path"]

    from milepost.run.directory import RunDirectory
    from milepost.trackers.sending import follow

    follow(RunDirectory(orders["run"]), orders["tracker"], ending)
    os._exit(0)  # A client's exit handlers may wait for its server.


if __name__ == "__main__":
    main()
