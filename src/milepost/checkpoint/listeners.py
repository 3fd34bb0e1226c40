"""Calls the user's listeners. One's failure is raised later, so that it costs no checkpoint."""

from collections.abc import Callable, Iterable
from functools import partial

from milepost.log import Logger

logger = Logger(__name__)


class Listeners:
    def __init__(self, listeners: Iterable[object]) -> None:
        self._listeners = list(listeners)
        self._failure: BaseException | None = None

    def notify(self, event: str, *arguments: object) -> None:
        for listener in self._listeners:
            if method := getattr(listener, event, None):
                self.guard(partial(method, *arguments))

    def guard(self, action: Callable[[], object]) -> None:
        try:
            action()
        except (Exception, SystemExit) as error:  # On the writer's thread, an exit would be lost.
            if self._failure is None:
                self._failure = error
            else:
                logger.failure("Also failed beside a save: %r", error)

    def take_failure(self) -> BaseException | None:
        """The first failure since the last call."""
        failure, self._failure = self._failure, None
        return failure
