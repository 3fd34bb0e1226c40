"""`CheckpointLayout`, the interface between a checkpoint's files and all code that uses them.

Every layout presents its files as a `Manifest`, so loading, inspecting and converting work on any
of them. What a manifest can't express is a method here: whether the files are intact and still
there, and where a follower's scores go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from milepost.checkpoint.format.manifest import Manifest
from milepost.errors import DamagedError, VanishedError
from milepost.storage import Location


class CheckpointLayout(ABC):
    """One way of laying a checkpoint out on disk. An instance is one opened checkpoint.

    A *follower* is a process that reads each new checkpoint of a folder, such as an evaluator. The
    methods that concern one take its name, and `root`, the folder that it follows.
    """

    is_foreign: ClassVar[bool]
    """Whether the files are another tool's. Milepost writes nothing among those, so it can't lease
    them, and their trainer may delete them at any time."""

    def __init__(self, location: Location, found: Manifest | DamagedError) -> None:
        self.location = location
        self._found = found

    @classmethod
    @abstractmethod
    def recognizes(cls, location: Location, listing: list[str]) -> bool:
        """Whether `location` looks like one checkpoint in this layout, whole or not.

        `listing` is `location.names()`. This goes by names, and reads no file.
        """

    @property
    def manifest(self) -> Manifest:
        """What the checkpoint holds. Raises DamagedError if that couldn't be read."""
        if isinstance(self._found, DamagedError):
            raise DamagedError(*self._found.args)
        return self._found

    @property
    def save_id(self) -> str | None:
        """What tells two saves of one step apart. None if the manifest is damaged."""
        return self._found.save_id if isinstance(self._found, Manifest) else None

    @property
    def dropped(self) -> list[str]:
        """The parts that retention has removed since the save."""
        return self._found.dropped if isinstance(self._found, Manifest) else []

    @property
    @abstractmethod
    def step(self) -> int | None:
        """The training step. None if neither the files nor their names tell it."""

    @abstractmethod
    def verify(self) -> None:
        """Checks all that the files allow to be checked, and raises DamagedError for a fault."""

    @abstractmethod
    def verify_unchecked(self, part: str) -> None:
        """Makes those checks of one part that loading it doesn't make. Raises DamagedError.

        Call it before saving a part's values anew, which would give any damage new checksums.
        """

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the save that was opened is still the one at its location."""

    def refresh(self) -> bool:
        """Returns what `is_current` does, and updates `manifest` if parts have been dropped."""
        return self.is_current()

    @abstractmethod
    def read_scores(self) -> dict[str, float]:
        """The scores that are stored within the checkpoint now."""

    @abstractmethod
    def write_scores(
        self, follower: str, metrics: Mapping[str, Any], root: Location | None = None
    ) -> None:
        """Stores a follower's scores, in place of its earlier ones.

        A foreign layout keeps them under `root`, and raises UsageError without one.
        """

    @abstractmethod
    def mark_done(self, follower: str, root: Location) -> None:
        """Records that a follower has finished with the checkpoint. Its scores stay as they are."""

    @abstractmethod
    def is_done(self, follower: str, root: Location, listing: list[str] | None = None) -> bool:
        """Whether `mark_done` has been called. A fresh `listing` of its folder may save a look."""

    def vanished(self) -> VanishedError:
        """The error for a reader that finds this save gone."""
        return VanishedError(
            f"{self.location} has been deleted or saved again. List the checkpoints anew, or "
            "follow them with watch(), which keeps each one while it is in use."
        )
