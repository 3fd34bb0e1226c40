"""Says where a mirror is and what it carries, and refuses a place that can't serve as one."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from milepost.checkpoint.mirror.history import read_home, real_path
from milepost.errors import require
from milepost.storage import Location, Place, locate

if TYPE_CHECKING:  # It imports torch.
    from milepost.checkpoint.mirror.file_rules import Check, FileRule

MOUNT_TABLE = Path("/etc/fstab")


class MirrorTarget(NamedTuple):
    """A mirror as a CheckpointWriter takes it. `locate_mirror` makes one for checkpoints alone."""

    checkpoints: Location
    top: Location
    """The place that the user has named: `checkpoints`, or a folder above it."""
    relative_path: str | None = None
    """What the user gave for `top`, if that was a relative path."""
    rules: Sequence[FileRule] = ()
    """They carry the files beside the checkpoints, in this order."""
    withdraw_after: Callable[[Location, int], None] = lambda checkpoints, step: None
    """Takes back one side's results of later steps, once those have left its checkpoints."""
    look_back: int = 0
    """How many steps a run may have to go back, so that a new machine fetches those too."""

    def send_files(self, step: int | None, check: Check) -> None:
        """Has each rule send what is new, up to `step`."""
        for rule in self.rules:
            rule.send(step, check)

    def close_rules(self) -> None:
        """Has each rule free its files, and forget what it knows of the mirror."""
        for rule in self.rules:
            rule.close()

    def require_mounted(self, has_held_run: bool) -> None:
        """Raises OSError if the file system seems unmounted, which looks like a new mirror."""
        top = self.top
        if not isinstance(top.path, Path):
            return
        if not top.parent.exists():
            raise FileNotFoundError(f"{top.parent} doesn't exist. Mount it, or create it.")
        if top.names():
            return
        if mount := _missing_mount(top.path.resolve()):
            raise FileNotFoundError(f"{mount} is in {MOUNT_TABLE}, but isn't mounted. Mount it.")
        if has_held_run and not top.exists() and not top.parent.names():
            raise FileNotFoundError(
                f"{top} has held this run, and now {top.parent} is empty. Mount it, or create "
                f"{top} to have it filled anew."
            )


def locate_mirror(mirror: Place, root: Location, checkpoints: Location) -> MirrorTarget:
    """Finds the mirror that a user has named for `root`, whose checkpoints lie in `checkpoints`.

    A relative path means what it meant when the directory was last opened with it, whatever the
    working directory is now. That ends once the directory itself moves, as with its whole project.
    Raises UsageError if `mirror` is no place, or if one of the two lies within the other.
    """
    require(
        isinstance(mirror, str | os.PathLike | Location) and mirror != "",
        f"mirror must be a path or a URL, not {mirror!r}.",
    )
    top, relative = locate(mirror), None
    is_path = isinstance(top.path, Path) and not isinstance(mirror, Location)
    if is_path and not os.path.isabs(os.path.expanduser(str(mirror).removeprefix("file://"))):
        relative, home = os.path.normpath(str(mirror)), read_home(checkpoints)
        here = real_path(checkpoints.path)
        if home and home.relative_mirror == relative and home.directory == here:
            top = locate(home.mirror)
    first, second = (f"{real_path(place.path)}/" for place in (root, top))
    require(
        not first.startswith(second) and not second.startswith(first),
        f"The mirror {top} must be apart from {root}: neither can be or hold the other.",
    )
    return MirrorTarget(top, top, relative_path=relative)


def _missing_mount(path: Path) -> Path | None:
    """An empty folder at or above `path`, on which the system should have mounted something."""
    folder = next(place for place in (path, *path.parents) if place.exists())
    with suppress(OSError):
        for fields in map(str.split, os.fsdecode(MOUNT_TABLE.read_bytes()).splitlines()):
            if len(fields) > 1 and not fields[0].startswith("#"):
                point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1])
                if Path(point) == folder and not folder.is_mount() and not any(folder.iterdir()):
                    return folder
    return None
