"""The `milepost` command.

`parser` reads the command line, and names a module of `commands`, which is imported only then so
that `--help` and `status` start quickly. `loading` gets a command's experiment, `views` draws its
results, and `terminal` guards its output.
"""

import contextlib
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

from milepost.cli import terminal
from milepost.cli.parser import parse
from milepost.errors import Interrupted, MilepostError, StorageError
from milepost.scrubbing import censor

_PRINTERS = ("inspect", "show", "status")
"""The commands whose result is what they print. For all others, the output is only a log."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` give, by default the process's own.

    It returns the exit code: 0 when done, 1 after a failure, 2 for wrong usage or parameters, and
    128 plus the number of a signal that stopped it.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # It is the program, and not a part of someone else's.
        sys.excepthook = _print_traceback
    with terminal.as_a_log("stderr"):
        return _run(sys.argv[1:] if arguments is None else arguments)


def _run(arguments: Sequence[str]) -> int:
    try:
        options = parse(arguments)
        from milepost.runtime import memory

        with memory.importing():
            command = importlib.import_module(f"milepost.cli.commands.{options.module}")
        is_printer = options.command in _PRINTERS
        output = terminal.as_a_result() if is_printer else terminal.as_a_log("stdout")
        # A command may move to where its run was trained.
        with output, terminal.logging_to_terminal(), contextlib.chdir(os.curdir):
            return int(getattr(command, options.command)(options) or 0)
    except MilepostError as error:
        _print_error(error)
        return error.exit_code
    except Interrupted as interruption:
        return interruption.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`.
        terminal.discard(sys.stdout)
        return 1
    except StorageError as error:  # An OSError of the user's code keeps its traceback.
        _print_error(error)
        return 1


def _print_error(error: Exception) -> None:
    lines = [*getattr(error, "__notes__", ()), f"milepost: {error}"]
    print(terminal.printable(censor("\n".join(lines))), file=sys.stderr)


def _print_traceback(kind: object, error: BaseException, frames: object) -> None:
    print(censor("".join(traceback.format_exception(error))), end="", file=sys.stderr)
