"""Picks the layout for a path, and finds the saves in another trainer's output folder.

This is the one place that decides whether a file or a folder is another tool's checkpoint.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from milepost.checkpoint.layouts.foreign import (
    DCPLayout,
    ForeignLayout,
    HuggingFaceLayout,
    TorchSaveLayout,
    step_in_name,
)
from milepost.checkpoint.layouts.native import MilepostLayout, find_manifest, find_owner
from milepost.checkpoint.layouts.protocol import CheckpointLayout
from milepost.errors import UsageError
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)

FOREIGN_LAYOUTS: tuple[type[ForeignLayout], ...] = (DCPLayout, HuggingFaceLayout, TorchSaveLayout)
"""In the order in which they are asked. The last one takes any file."""

_LIGHTNING_VERSION = re.compile(r"version_[0-9]+")
_PATIENCE_SECONDS = 30.0
"""What stays unreadable and unchanged for this long isn't being written any more."""


def layout_of(location: Location) -> type[CheckpointLayout] | None:
    """The layout that `location` seems to have, by names alone. None if it isn't one checkpoint."""
    listing = location.names()
    if MilepostLayout.recognizes(location, listing):
        return MilepostLayout
    return foreign_layout_of(location, listing)


def foreign_layout_of(location: Location, listing: list[str]) -> type[ForeignLayout] | None:
    """As `layout_of`, among other tools' layouts. `listing` is `location.names()`."""
    return next((kind for kind in FOREIGN_LAYOUTS if kind.recognizes(location, listing)), None)


def open_layout(location: Location) -> CheckpointLayout | None:
    """Opens the checkpoint at `location`, in whichever layout. None if there is none.

    Raises UsageError for another tool's files that can't be read.
    """
    if found := find_manifest(location):
        return MilepostLayout(location, found)
    if owner := find_owner(location, step_in_name(location)):
        return MilepostLayout(owner.location.parent, owner)
    layout = foreign_layout_of(location, location.names())
    return layout(location) if layout else None


def foreign_saves_at(folder: Location) -> list[Location]:
    """What another trainer has begun to save directly in `folder`, whole or not."""
    return [folder / name for name in folder.names() if _saver_of(folder, name)]


def foreign_saves_under(folder: Location) -> list[Location]:
    """The `foreign_saves_at` the first of the `output_folders` that has any."""
    return next(filter(None, map(foreign_saves_at, output_folders(folder))), [])


def output_folders(folder: Location) -> Iterator[Location]:
    """The folder, and then where Lightning saves below it by default, newest first.

    That is lightning_logs/version_N/checkpoints, with a new N for each start.
    """
    yield folder
    listing = folder.names()
    versions = sorted(filter(_LIGHTNING_VERSION.fullmatch, listing), key=lambda n: -int(n[8:]))
    for name in [name for name in ("checkpoints", "lightning_logs") if name in listing] + versions:
        yield from output_folders(folder / name)


def _saver_of(folder: Location, name: str) -> type[ForeignLayout] | None:
    """The layout whose trainer names a save so."""
    return next((layout for layout in FOREIGN_LAYOUTS if layout.is_save(folder, name)), None)


class _Look(NamedTuple):
    """What was found of one save, and since when, for one revision of its last file."""

    revision: str
    found: ForeignLayout | UsageError
    since: float


class OutputFolder:
    """Another trainer's output folder, which is looked at again and again as it grows.

    Such a trainer respects no leases and writes no manifest. So a save counts once its last file is
    there and all its headers fit its files, and it may be deleted at any time.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._looks: dict[str, _Look] = {}
        self._reported: set[tuple[str, str]] = set()

    def whole_saves(self, *, is_last_look: bool = False) -> list[ForeignLayout]:
        """Opens the saves that are completely written, in the order of their steps.

        Two files of the same step and weights count as one. An unreadable save gets one warning,
        once it has stayed so for a while, or at once if this `is_last_look`.
        """
        looks = {str(save): self._look(save) for save in foreign_saves_under(self._root)}
        self._looks = {name: look for name, look in looks.items() if look}
        saves: dict[tuple[int | None, str | None], ForeignLayout] = {}
        for name, (revision, found, since) in self._looks.items():
            if not isinstance(found, UsageError):
                saves.setdefault((found.step, found.save_id), found)
            elif (name, revision) not in self._reported and (
                is_last_look or time.monotonic() - since > _PATIENCE_SECONDS
            ):
                self._reported.add((name, revision))
                logger.trouble("%s It is passed over.", found)
        return sorted(
            saves.values(), key=lambda s: (s.step, TorchSaveLayout.version_of(s.location.name))
        )

    def has_finished(self) -> bool:
        """Whether the trainer is known to have made its last save."""
        saves = foreign_saves_under(self._root)
        return any(layout.has_finished(saves) for layout in FOREIGN_LAYOUTS)

    def _look(self, save: Location) -> _Look | None:
        """None for a save that isn't whole. One is read again only if its last file has changed."""
        listing = save.names()
        # One that has only been begun is known by its name.
        layout = foreign_layout_of(save, listing) or _saver_of(save.parent, save.name)
        if layout is None or (last_file := layout.last_file(save, listing)) is None:
            return None
        try:
            revision = last_file.revision()
        except (FileNotFoundError, NotADirectoryError):
            return None
        changed = UsageError(f"{save} has changed since its trainer finished writing it.")
        known = self._looks.get(str(save))
        if known and known.revision != revision:
            known = None
        if known and not isinstance(known.found, UsageError):
            # If it isn't current, the trainer is saving into this folder again, or is deleting it.
            return known if known.found.is_current() else _Look(revision, changed, time.monotonic())
        if known and str(known.found) == str(changed):
            return known
        found: ForeignLayout | UsageError
        try:
            found = layout(save)
            if found.step is None:
                found = UsageError(f"{save} doesn't tell its step.")
        except UsageError as error:
            found = error
        return _Look(revision, found, known.since if known else time.monotonic())
