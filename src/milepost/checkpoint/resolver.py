"""Decides what a path stands for, wherever a user names a checkpoint.

A path may be one checkpoint in any layout, a directory of Milepost's checkpoints, a run that has
such a directory, or another trainer's output folder. The layouts recognize the first, and this
module looks inside the others.
"""

from __future__ import annotations

from contextlib import suppress

from milepost.checkpoint.checkpoint import Checkpoint, checkpoints_in, newest_first
from milepost.checkpoint.directory.writer_status import status_file
from milepost.checkpoint.format import attached, names
from milepost.checkpoint.format import manifest as manifests
from milepost.checkpoint.layouts import discovery
from milepost.checkpoint.layouts.foreign import step_in_name
from milepost.checkpoint.layouts.native import find_owner
from milepost.errors import DamagedError, SaveError, UsageError, first_few, require
from milepost.log import Logger
from milepost.storage import Location, Place, locate

logger = Logger(__name__)

_RUN_RECORD, _RUNS_JOBS, _RUNS_CHECKPOINTS = "run.json", ".jobs", "train"
_MOST_LOOKS = 30
"""How many folders are searched for a hint."""


def checkpoints(directory: Place) -> list[Checkpoint]:
    """Lists the published checkpoints of a directory or a run. It doesn't import torch.

    A damaged checkpoint is listed, and raises when it is read. Another tool's are only named, in a
    warning: `Checkpoint` opens one, and `watch` gives them all.

    Args:
        directory: A path or a URL.

    Returns:
        The checkpoints, oldest first. There are none if the directory doesn't exist.

    Raises:
        UsageError: `directory` is itself one checkpoint.
    """
    location = locate(directory)
    if found := checkpoints_in(names.shelf_of(location)):
        return found
    if not (present := location.names()):
        return []
    if {_RUN_RECORD, _RUNS_JOBS} & {*present}:
        return checkpoints_in(location / _RUNS_CHECKPOINTS)
    if names.STORE not in present:
        if (inner := directory_of(location)) is not location:
            logger.notice("%s holds no checkpoint itself. They are in %s.", location, inner)
        elif saves := discovery.foreign_saves_under(location):
            logger.notice(
                "%s holds no checkpoint of Milepost's, but another tool's: %s. Checkpoint(path) "
                "opens one, and watch() gives them all.",
                *(location, first_few([save.name for save in saves])),
            )
    return []


def make_hosted(directory: Location) -> None:
    """Has a host's directory keep Milepost's own folders out of sight, unless it has some in sight.

    Any number of ranks may call it at once. Raises SaveError if the directory can't be written.
    """
    try:
        if names.shelf_of(directory) is directory and not names.steps_in(directory.names()):
            (directory / names.STORE).make_folder()
            (directory / names.STORE / names.HOSTED).write(b"")
    except OSError as error:
        raise SaveError(f"{directory} can't be opened for saving: {error}") from error


def has_been_emptied(directory: Location) -> bool:
    """Whether a user has removed or renamed all the host's files that were in sight here."""
    shelf, has_lost_any = names.shelf_of(directory), False
    for step in sorted(names.steps_in(shelf.names()), reverse=True):
        with suppress(FileNotFoundError, DamagedError):
            written = manifests.read(shelf / names.folder_name(step))
            found = attached.without_lost_items(written)
            homes = [found.places_of(item)[0] for item in found.items] if found else []
            if not (written.is_hosted and all(home.exists() for home in homes)):
                return False
            has_lost_any |= found is not written
    return has_lost_any


def is_attached_item(location: Location) -> bool:
    """Whether this is a host's file or folder that one of Milepost's checkpoints has attached."""
    return find_owner(location, step_in_name(location)) is not None


def is_one_checkpoint(location: Location, *, prefer_weights: bool) -> bool:
    """Whether `location` is one checkpoint, in any layout, and not a folder of them.

    A trainer's output folder may also have the final weights at its top. It then counts as one
    checkpoint if `prefer_weights` is set.
    """
    layout = discovery.layout_of(location)
    if layout is None or not layout.is_foreign:
        return layout is not None
    if run_checkpoint_folder(location) is not location:
        return False
    return prefer_weights or not (
        _is_own_directory(location) or discovery.foreign_saves_under(location)
    )


def directory_of(location: Location) -> Location:
    """The folder in which Milepost's checkpoints are, which for a run or Lightning is further down.

    If there is none below, the result is `location` itself, as the same object.
    """
    if (shelf := names.shelf_of(location)) is not location:
        return shelf
    inner = run_checkpoint_folder(location)
    if inner is not location or discovery.foreign_layout_of(location, location.names()):
        return inner
    for folder in discovery.output_folders(location):
        if _is_own_directory(folder):
            return names.shelf_of(folder)
        if discovery.foreign_saves_at(folder):
            break
    return location


def run_checkpoint_folder(location: Location) -> Location:
    """The folder of a run's checkpoints, or `location` itself if that isn't a run."""
    inner = location / _RUNS_CHECKPOINTS
    is_run = (location / _RUN_RECORD).exists() or not _is_own_directory(location)
    return inner if is_run and _is_own_directory(inner) else location


def resolve(location: Location, *, prefer_weights: bool = True) -> Checkpoint:
    """Opens the named checkpoint, or the newest of a directory, a run or an output folder.

    `prefer_weights` is as for `is_one_checkpoint`. Raises UsageError if there is none.
    """
    if is_one_checkpoint(location, prefer_weights=prefer_weights):
        return Checkpoint(location.parent if location.name == names.MANIFEST else location)
    require(location.exists(), f"{location} doesn't exist.")
    if checkpoint := next(newest_first(directory_of(location)), None):
        return checkpoint
    if saves := _foreign_saves(location):
        return saves[-1]
    if discovery.layout_of(location):
        return Checkpoint(location)
    raise UsageError(
        f"{location} isn't a checkpoint, and holds neither checkpoints nor what save_pretrained "
        "or torch.distributed.checkpoint writes. Name one of those, or a file of weights."
    )


def resolve_all(location: Location) -> list[Checkpoint]:
    """Opens all the checkpoints that `location` is or holds, one for each step, oldest first."""
    if is_one_checkpoint(location, prefer_weights=False):
        return [resolve(location)]
    require(location.exists(), f"{location} doesn't exist.")
    return checkpoints_in(directory_of(location)) or _foreign_saves(location)


def _foreign_saves(location: Location) -> list[Checkpoint]:
    """Another trainer's whole saves. Of several for one step, the last is taken."""
    saves = discovery.OutputFolder(location).whole_saves(is_last_look=True)
    return [Checkpoint.over(save) for save in {save.step: save for save in saves}.values()]


def places_below(location: Location) -> list[Location]:
    """Finds the folders up to two levels down that hold checkpoints, as a hint for the user."""
    found, waiting = [], [(location, 0)]
    for looks, (folder, depth) in enumerate(waiting):
        if looks > _MOST_LOOKS:
            break
        present = folder.names()
        if depth and (
            _RUN_RECORD in present
            or _is_own_directory(folder)
            or discovery.foreign_saves_at(folder)
        ):
            found.append(folder)
        elif depth < 2:
            waiting += [(folder / name, depth + 1) for name in present if "." not in name]
    return found


def _is_own_directory(folder: Location) -> bool:
    return bool(names.steps_in(folder.names())) or status_file(folder).exists()
