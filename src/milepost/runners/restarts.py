"""Decides whether a job that has failed is worth starting again."""

from collections import defaultdict

from milepost import errors
from milepost.log import Logger

logger = Logger(__name__)

_MOST_AT_ONE_STEP = 3
_LASTING = (
    errors.UsageError,
    errors.MismatchError,
    errors.DivergedError,
    errors.DamagedError,
    errors.Interrupted,
)
"""The same command would only give these again, and a stop signal is meant."""


class Restarts:
    """Each job may be started again `limit` times."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._failed_at: dict[str, list[int | None]] = defaultdict(list)

    def allows(self, job: str, step: int | None, error: BaseException) -> bool:
        """`step` is how far the job had got. Where this gives up, it adds why to the error."""
        if not self._limit or isinstance(error, _LASTING):
            return False
        (steps := self._failed_at[job]).append(step)
        if steps[-_MOST_AT_ONE_STEP:] == [step] * _MOST_AT_ONE_STEP:
            where = "before its first step" if step is None else f"at step {step}"
            error.add_note(
                f"Giving up: {job} has failed {where} {_MOST_AT_ONE_STEP} times in a row."
            )
            return False
        if len(steps) > self._limit:
            error.add_note(f"Giving up: {job} has had all of its restarts, {self._limit}.")
            return False
        story = "\n".join([*getattr(error, "__notes__", ()), str(error)])
        logger.trouble("%s\nStarting it again: restart %d of %d.", story, len(steps), self._limit)
        return True
