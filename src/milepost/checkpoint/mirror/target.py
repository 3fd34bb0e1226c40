"""Where a mirror is, and what goes there beside the checkpoints."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milepost.checkpoint.mirror.history import read_home, real_path
from milepost.errors import require
from milepost.storage import Location, Place, locate

MOUNT_TABLE = Path("/etc/fstab")


class Companion:
    """Carries the files that belong with a directory's checkpoints. This one has none.

    `check` raises once the work should stop. Call it before each file or piece is written.
    """

    def fetch(self, step: int | None, is_behind: bool, check: Callable[[], None]) -> None:
        """At the start, before any checkpoint comes. `step` is the mirror's newest."""

    def send(self, step: int | None, check: Callable[[], None]) -> None:
        """Sends what is new, up to the step that the mirror has, or is just about to have."""

    def receive(self) -> int | None:
        """Brings what followers have added to the mirror, and returns the highest such step."""
        return None

    def withdraw_after(self, root: Location, step: int) -> None:
        """For the side whose checkpoints in `root` have just been retired or abandoned."""

    def beat(self) -> None:
        """Comes with each heartbeat of the mirror's writer, on that thread."""

    def disconnect(self) -> None:
        """Frees what is open in the mirror, and forgets what is known of it. It never fails."""


class MirrorTarget(NamedTuple):
    """What `mirror=` stands for. Milepost's own Trainer passes one whole."""

    checkpoints: Location
    top: Location
    """The place that the user has named: `checkpoints`, or a folder above it."""
    companion: Companion = Companion()
    look_back: int = 0
    """How many steps a run may have to go back, so that a new machine fetches those too."""
    relative_path: str | None = None
    """What the user gave for `top`, if that was a relative path."""

    def require_mounted(self, has_held_run: bool) -> None:
        """An unmounted file system would look like a new, empty mirror. Raises OSError."""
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


def locate_mirror(
    mirror: Place | MirrorTarget, root: Location, checkpoints: Location | None = None
) -> MirrorTarget:
    """The mirror of `root`, whose checkpoints lie in `checkpoints`, or else in `root` itself.

    A relative path means what it meant when the directory was last opened with it, whatever the
    working directory is now. That ends once the directory itself moves, as with its whole project.
    """
    if isinstance(mirror, MirrorTarget):
        return mirror
    require(
        isinstance(mirror, str | os.PathLike | Location) and mirror != "",
        f"mirror must be a path or a URL, not {mirror!r}.",
    )
    far, relative, checkpoints = locate(mirror), None, checkpoints or root
    is_path = isinstance(far.path, Path) and not isinstance(mirror, Location)
    if is_path and not os.path.isabs(os.path.expanduser(str(mirror).removeprefix("file://"))):
        relative, home = os.path.normpath(str(mirror)), read_home(checkpoints)
        here = real_path(checkpoints.path)
        if home and home.relative_mirror == relative and home.directory == here:
            far = locate(home.mirror)
    first, second = (f"{real_path(place.path)}/" for place in (root, far))
    require(
        not first.startswith(second) and not second.startswith(first),
        f"The mirror {far} must be apart from {root}: neither can be or hold the other.",
    )
    return MirrorTarget(far, far, relative_path=relative)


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
