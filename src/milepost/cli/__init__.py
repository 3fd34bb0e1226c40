"""The `milepost` command. A command's module is imported only when it runs."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from milepost.cli import terminal
from milepost.cli.parser import parse
from milepost.errors import Interrupted, MilepostError, StorageError

_JOBS = ("run", "train", "eval", "decode", "tune")
"""Their results are in the run directory, so what they print is only a log."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit codes: 0 done, 1 failed, 2 wrong usage or parameters, 128 + a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    with terminal.as_a_log("stderr"):
        return _run(sys.argv[1:] if arguments is None else arguments)


def _run(arguments: Sequence[str]) -> int:
    try:
        options = parse(arguments)
        command = importlib.import_module(f"milepost.cli.commands.{options.module}")
        output = terminal.as_a_log("stdout") if options.command in _JOBS else nullcontext()
        # A command may move to where its run was trained.
        with output, terminal.logging_to_terminal(), contextlib.chdir(os.curdir):
            return int(getattr(command, options.command)(options) or 0)
    except MilepostError as error:
        print(*getattr(error, "__notes__", ()), f"milepost: {error}", sep="\n", file=sys.stderr)
        return error.exit_code
    except Interrupted as interruption:
        return interruption.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`.
        terminal.discard(sys.stdout)
        return 1
    except StorageError as error:  # An OSError of the user's code keeps its traceback.
        print(f"milepost: {error}", file=sys.stderr)
        return 1
