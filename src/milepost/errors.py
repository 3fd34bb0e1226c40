"""Milepost's exceptions, and helpers that check arguments and word messages.

A message says what went wrong, where, and what to do.
"""

import difflib
import importlib
import os
import shlex
import signal
from collections.abc import Iterable, Sequence
from types import ModuleType

from milepost.scrubbing import censor, quoted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
"""The signals that ask a job to save and end."""

WAITING_LOGGER = "milepost.waiting"
"""The logger on which a follower says that it has nothing to do."""


class MilepostError(Exception):
    """The base of every error that Milepost raises for something that a user can put right.

    Its message and notes are scrubbed of secrets. `exit_code` is what the `milepost` command exits
    with when this error ends it.
    """

    exit_code = 1

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(censor(one) if isinstance(one, str) else one for one in arguments))

    def add_note(self, note: str) -> None:
        """Adds a note to the traceback, without any secrets in it."""
        super().add_note(censor(note))


class UsageError(MilepostError, ValueError):
    """An argument, an option or a parameter is wrong. This is also a `ValueError`."""

    exit_code = 2


class SaveError(MilepostError):
    """A checkpoint wasn't written. Earlier ones are untouched."""


class OvertakenError(SaveError):
    """A save was dropped, since the state changed under it. The next one takes its place."""


class LockedError(MilepostError):
    """Another writer has the directory, or has taken it over from this process."""


class DamagedError(MilepostError):
    """A checkpoint's files are missing, or don't hold what was written."""


class VanishedError(MilepostError):
    """A checkpoint was deleted or replaced while it was being read, or since it was listed."""


class MismatchError(MilepostError):
    """An intact checkpoint doesn't fit the state that it is restored into."""


class OtherRunError(MismatchError, UsageError):
    """A directory's checkpoints are of a run that was built otherwise than this one."""


class DivergedError(MilepostError):
    """The loss or the weights stopped being usable, and no roll-back is left."""


class StorageError(OSError):
    """A file system or an object store failed, as opposed to a file operation in the user's code.

    Each instance is also of the system's own class, such as `FileNotFoundError`.
    """

    def __reduce__(self) -> tuple[object, ...]:
        """The mixed classes can't be imported, so another rank gets the system's own."""
        return OSError, *super().__reduce__()[1:]


class Interrupted(SystemExit):
    """A signal ended the work, after a save. Uncaught, it exits with 128 + the signal's number.

    It is a `SystemExit`, so `except Exception` doesn't stop it. `exit_code` is that exit code.
    """

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number
        super().__init__(self.exit_code)


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the known word that is nearest, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def command_line(*words: object) -> str:
    """Joins a command's words, quoted so that the result can be pasted into a shell.

    A word that isn't a string, such as a path or a run, is never left to look like an option.
    """
    return " ".join(map(_shell_word, words))


def _shell_word(given: object) -> str:
    word = str(given)
    if word.startswith("-") and not isinstance(given, str):
        word = f"./{word}"
    if word.isprintable():
        return shlex.quote(word)
    # Messages spell such characters out, and only in these quotes does a shell read them back.
    spelt = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + spelt.replace("'", "\\'") + "'"


def first_few(items: Sequence[str], limit: int = 3) -> str:
    """Joins the first `limit` items for a message, and says how many more there are."""
    rest = f" (and {len(items) - limit} more)" if len(items) > limit else ""
    return "; ".join(items[:limit]) + rest


def require(condition: object, message: str) -> None:
    """Raises UsageError with the message, unless the condition is true."""
    if not condition:
        raise UsageError(message)


def require_count(name: str, value: object, least: int = 1, *, optional: bool = False) -> None:
    """Raises UsageError unless the argument `name` is a whole number of at least `least`.

    With `optional`, None passes too.
    """
    if value is None and optional:
        return
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not whole or value < least:  # type: ignore[operator]
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_positive(name: str, value: object, *, optional: bool = False) -> None:
    """Raises UsageError unless the argument `name` is a number above 0, or None if `optional`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise UsageError(f"{name} must be a number above 0, not {value!r}.")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raises UsageError unless the argument `name` is one of the choices."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise UsageError(f"{name} must be one of {listed}, not {quoted(value)}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises a UsageError that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs {error.name}, which isn't installed. "
            f'In your clone of Milepost, run: pip install ".[{extra}]"'
        ) from None
