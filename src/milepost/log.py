"""The one way in which Milepost logs. Each message is scrubbed, and each warning has a category.

There is no plain `warning`, because a warning is never the answer to a wrong result, a loss or a
leak: those are put right, or raise. `tests/test_warnings.py` lists every warning that is allowed.
"""

import logging

from milepost.scrubbing import censor


class Logger:
    """Writes to the standard logger of this name. Arguments are `%`-formatted, as in `logging`.

    The record of a warning or an error has a `category`, which is the name of the method.
    """

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)

    def debug(self, message: str, *arguments: object) -> None:
        """Logs a detail that only helps to track down a fault."""
        self._write(logging.DEBUG, None, message, arguments)

    def info(self, message: str, *arguments: object) -> None:
        """Logs ordinary progress, such as a save or a resume."""
        self._write(logging.INFO, None, message, arguments)

    def notice(self, message: str, *arguments: object) -> None:
        """Warns of something that may surprise, though the result is right and nothing is lost."""
        self._write(logging.WARNING, "notice", message, arguments)

    def trouble(self, message: str, *arguments: object) -> None:
        """Warns of trouble outside, such as an outage or a damaged file, that Milepost got past."""
        self._write(logging.WARNING, "trouble", message, arguments)

    def inexact(self, message: str, *arguments: object) -> None:
        """Warns that a resumed run may not end bit for bit where an undisturbed one does."""
        self._write(logging.WARNING, "inexact", message, arguments)

    def failure(self, message: str, *arguments: object) -> None:
        """Logs an error when it happens, where it can only be raised later or in another thread."""
        self._write(logging.ERROR, "failure", message, arguments)

    def _write(
        self, level: int, category: str | None, message: str, arguments: tuple[object, ...]
    ) -> None:
        if self._logger.isEnabledFor(level):
            text = censor(message % arguments if arguments else message)
            self._logger.log(level, "%s", text, extra={"category": category}, stacklevel=3)
