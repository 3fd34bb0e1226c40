"""What a resume may differ in: the `allow_change` and `exact` that every way in takes.

A resume that can't be exact is refused, unless the user has allowed that. Some causes show only
later, and far from the way in, as when a loader draws its first batch. Such code calls
`refuse_inexact`, which goes by the allowances of the trainings that are open in this process.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from milepost.errors import MismatchError, command_line, require
from milepost.log import Logger

logger = Logger(__name__)

OPTIMIZER, SCHEDULE, DATA, CODE, THREADS = KINDS = (
    "optimizer",
    "schedule",
    "data",
    "code",
    "threads",
)
"""What `allow_change` may name in every way in. Each way in adds names of its own."""

_in_force: list[Allowances] = []


@dataclass(frozen=True)
class Allowances:
    """The changes that one training accepts. `has_flags` says that a command line can give them."""

    names: frozenset[str] = frozenset()
    is_exact: bool = True
    has_flags: bool = False

    @classmethod
    def of(cls, allow_change: Iterable[str], exact: bool, *, has_flags: bool = False) -> Allowances:
        """Checks a way in's two arguments. Raises UsageError if either has the wrong type."""
        require(isinstance(exact, bool), f"exact must be True or False, not {exact!r:.60}.")
        is_many = isinstance(allow_change, Iterable) and not isinstance(allow_change, str)
        names = list(allow_change) if is_many else [allow_change]
        require(
            all(isinstance(name, str) for name in names),
            f'allow_change must be like ["optimizer"], not {allow_change!r:.60}.',
        )
        return cls(frozenset(map(str, names)), exact, has_flags)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def how_to_allow(self, names: Iterable[str]) -> str:
        """Returns the words that allow these changes, to follow "give" in a message."""
        unique = list(dict.fromkeys(names))
        keyword = "allow_change=[{}]".format(", ".join(f'"{name}"' for name in unique))
        flags = " ".join(command_line("--allow-change", name) for name in unique)
        return f"{flags} (in Python, {keyword})" if self.has_flags else keyword

    def advice(self, name: str | None) -> str:
        """Returns the sentences that end a refusal, which the change `name`, if any, would lift."""
        meant = f"If the change is meant, give {self.how_to_allow([name])}. " if name else ""
        inexact = "--exact false (in Python, exact=False)" if self.has_flags else "exact=False"
        return f"{meant}To accept a resume that can't be exact, give {inexact}."

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Within the block, `refuse_inexact` respects these, on any thread."""
        _in_force.append(self)
        try:
            yield
        finally:
            _in_force.remove(self)


def is_training() -> bool:
    """Whether any training is open in this process."""
    return bool(_in_force)


def allows(name: str) -> bool:
    """Whether an open training has this name in its `allow_change`."""
    return any(name in one for one in _in_force)


def refuse_inexact(reason: str, allowed_by: str | None = None) -> None:
    """Stops a run whose resume isn't exact, or couldn't be, unless its user has accepted that.

    Args:
        reason: Whole sentences, which say what is wrong and how to put it right.
        allowed_by: The name in `allow_change` that accepts this, if a change may be its cause.

    Raises:
        MismatchError: No open training has `exact=False` or allows that change.
    """
    if not any(not one.is_exact or (allowed_by or "") in one for one in _in_force):
        latest = _in_force[-1] if _in_force else Allowances()
        raise MismatchError(f"{reason} {latest.advice(allowed_by)}")
    logger.notice("As allowed, this run isn't exact. %s", reason)
