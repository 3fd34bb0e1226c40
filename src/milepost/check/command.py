"""Checks any command that trains, whichever way in it uses, by starting it several times."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from milepost.check.comparison import Verdict, compare_starts
from milepost.errors import MilepostError, UsageError
from milepost.runtime.check_orders import VARIABLE, Orders

_SHOWN_LINES = 12
_ERROR = re.compile(r"(\[rank[0-9]+\]: )?[\w.]+(Error|Exception)\b")


def check_command(command: Sequence[str], length: int = 8) -> Verdict:
    """Runs `length` steps of the command's training, with and without kills.

    It touches no directory, mirror or tracker that the command gives to Milepost. Raises
    MilepostError, with the end of the command's output, if that fails.
    """
    with tempfile.TemporaryDirectory(prefix="milepost-check-") as folder:
        return compare_starts(partial(_start, command), folder, length)[0]


@contextmanager
def training_forbidden() -> Iterator[None]:
    """Within the block, a script that is imported as an experiment can't start to train."""
    os.environ[VARIABLE] = json.dumps(Orders())
    try:
        yield
    finally:
        del os.environ[VARIABLE]


def _start(command: Sequence[str], orders: Orders) -> MilepostError | None:
    database = f"sqlite:///{orders.folder}/mlflow.db"
    offline = {"WANDB_MODE": "disabled", "MLFLOW_TRACKING_URI": database}
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | offline | {VARIABLE: json.dumps(orders)},
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"{command[0]} can't be started: {error.strerror}.") from None
        try:
            process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # Its data workers may have outlived it.
        if not process.returncode:
            return None
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    # A launcher's own error follows that of the script.
    end = next((n for n, line in enumerate(lines, 1) if _ERROR.match(line)), None)
    is_refusal = end and "milepost.errors." in lines[end - 1]
    shown = lines[:end][-1 if is_refusal else -_SHOWN_LINES :]
    when = f"after a resume from its step {orders.done}" if orders.done else "by itself"
    return MilepostError("\n".join([f"The command has failed {when}:", *shown]))
