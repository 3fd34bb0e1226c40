"""A job's process, as its manager sees it."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from milepost import errors
from milepost.config.origin import Origin, origin_of
from milepost.config.recording import not_importable_advice
from milepost.errors import Interrupted, MilepostError, UsageError
from milepost.experiment.experiment import Experiment
from milepost.run.directory import Job, RunDirectory

_SIDECAR_NICENESS = 10
_STOP_CODES = {128 + number for number in errors.STOP_SIGNALS}


def importable_origin(experiment: Experiment) -> Origin:
    found = origin_of(experiment)
    if not isinstance(found, Origin):
        raise UsageError(not_importable_advice(found))
    return found


class JobProcess:
    """Its log records and its output reach the manager's own."""

    def __init__(
        self, run: RunDirectory, origin: Origin, job: Job, threads: int, options: dict[str, Any]
    ) -> None:
        self.job = job
        self._failure: dict[str, Any] = {}
        self._oom_kills = _count_oom_kills()
        reading, writing = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "milepost.runners.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[writing],
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            # Ctrl-C then reaches the manager alone, which passes it on exactly once.
            start_new_session=True,
            text=True,
            errors="replace",
        )
        os.close(writing)
        orders = {
            "run": run.root.address,
            "source": origin.source,
            "overrides": origin.overrides,
            "job": job.name,
            "options": options,
            "path": sys.path,
            "argv": sys.argv,
            "channel": writing,
            "log_level": logging.getLogger("milepost").getEffectiveLevel(),
            "nice": 0 if job.kind == "trainer" else _SIDECAR_NICENESS,
        }
        stdin, stdout, stderr = self._process.stdin, self._process.stdout, self._process.stderr
        assert stdin and stdout and stderr
        self._lifeline = stdin
        with suppress(BrokenPipeError):
            print(json.dumps(orders), file=stdin, flush=True)
        self._relays = [
            _relay(os.fdopen(reading), self._receive),
            # Looked up at each line, since a progress bar swaps the streams while it shows.
            _relay(stdout, lambda line: sys.stdout.write(line)),
            _relay(stderr, lambda line: sys.stderr.write(line)),
        ]

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def is_infeasible(self) -> bool:
        return bool(self._failure.get("infeasible")) or (
            self.was_killed and self._oom_kills < _count_oom_kills()
        )

    @property
    def was_killed(self) -> bool:
        return self._process.returncode == -signal.SIGKILL

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def finish(self) -> BaseException | None:
        """Waits for the end, and returns why the job didn't finish its work, if it didn't."""
        code = self._process.wait()
        with suppress(BrokenPipeError):
            self._lifeline.close()
        for relay in self._relays:
            relay.join(timeout=2)  # A data worker may hold a pipe for a moment longer.
        if code == 0:
            return None
        if code in _STOP_CODES or 128 - code in _STOP_CODES:
            return Interrupted(code - 128 if code > 0 else -code)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        kind = getattr(errors, self._failure.get("kind") or "", MilepostError)
        error: MilepostError = kind(
            f"{self.job.name} failed: {self._failure.get('message') or f'it {how}.'}"
        )
        if self._failure.get("traceback"):
            error.add_note(self._failure["traceback"].rstrip())
        return error

    def _receive(self, line: str) -> None:
        with suppress(ValueError):  # A kill may tear the last line.
            message = json.loads(line)
            if "log" in message:
                name, level, text = message["log"]
                logging.getLogger(name).log(level, "%s", text, extra={"job": self.job.name})
            else:
                self._failure = message["failure"]


def _relay(stream: IO[str], use: Callable[[str], object]) -> threading.Thread:
    def pump() -> None:
        with stream:
            for line in stream:
                with suppress(OSError, ValueError):  # A closed terminal mustn't block the job.
                    use(line)

    thread = threading.Thread(target=pump, name="milepost-relay", daemon=True)
    thread.start()
    return thread


def _count_oom_kills() -> int:
    """How many processes the kernel has killed for memory; it tells no one which."""
    with suppress(OSError), open("/proc/vmstat") as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
    return 0
