"""`milepost run -- COMMAND`, which runs someone else's program with the stock trainers patched."""

import argparse
import os
import signal
from pathlib import Path

from milepost import integrations
from milepost.errors import UsageError, require


def run(options: argparse.Namespace) -> None:
    """Becomes the command, so that its signals, its output and its exit code are its own.

    Every Python that it starts, such as torchrun's ranks, runs `integrations.patch` first.
    """
    require(options.program, "Give a command after --: milepost run -- python train.py")
    folders = [str(Path(integrations.__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited.
    try:
        os.execvpe(options.program[0], options.program, variables)
    except OSError as error:
        raise UsageError(f"{options.program[0]} can't be started: {error.strerror}.") from None
