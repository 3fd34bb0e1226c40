"""Another trainer's output folder, as it grows.

Such a trainer takes no leases and writes no manifest. So a save counts once its last file is there
and all its headers fit its files, and it may be deleted at any time.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from milepost.checkpoint.format.manifest import MALFORMED
from milepost.checkpoint.layouts import finding, limits
from milepost.checkpoint.layouts.files import ForeignFiles
from milepost.errors import UsageError
from milepost.log import Logger
from milepost.storage import Location

if TYPE_CHECKING:
    from milepost.checkpoint.layouts.source import ForeignManifest

logger = Logger(__name__)

_PATIENCE_SECONDS = 30.0
"""What stays unreadable and unchanged for this long isn't being written any more."""


class _Look(NamedTuple):
    stamp: str
    found: ForeignManifest | UsageError
    time: float


class OutputFolder:
    def __init__(self, root: Location) -> None:
        self._root = root
        self._looks: dict[str, _Look] = {}
        self._reported: set[tuple[str, str]] = set()

    def whole_saves(self, *, is_last_look: bool = False) -> list[ForeignManifest]:
        """By step. Two files of the same step and weights count as one."""
        looks = {str(save): self._look(save) for save in finding.saves_in(self._root)}
        self._looks = {name: look for name, look in looks.items() if look}
        saves: dict[tuple[int, str], ForeignManifest] = {}
        for name, (stamp, found, since) in self._looks.items():
            if not isinstance(found, UsageError):
                saves.setdefault((found.step, found.save_id), found)
            elif (name, stamp) not in self._reported and (
                is_last_look or time.monotonic() - since > _PATIENCE_SECONDS
            ):
                self._reported.add((name, stamp))
                logger.trouble("%s It is passed over.", found)
        return sorted(saves.values(), key=_order)

    def has_finished(self) -> bool:
        """Only Transformers' checkpoints tell that they are the last."""
        saves = [s for s in finding.saves_in(self._root) if finding.NUMBERED.fullmatch(s.name)]
        newest = max(saves, key=lambda save: finding.step_in_name(save) or 0, default=None)
        state = newest and _trainer_state(newest)
        with suppress(LookupError, TypeError):
            if state and 0 < state["max_steps"] <= state["global_step"]:
                return True
            control = (state or {})["stateful_callbacks"]["TrainerControl"]["args"]
            return bool(control["should_training_stop"])
        return False

    def _look(self, save: Location) -> _Look | None:
        """A save is read again only once the file that is written last has changed."""
        from milepost.checkpoint.layouts.source import ForeignManifest

        listing = save.names()
        last = finding.DCP_METADATA if finding.DCP_METADATA in listing else finding.TRAINER_STATE
        try:
            stamp = (save / last if listing else save).revision()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if listing and last == finding.TRAINER_STATE and _trainer_state(save) is None:
            return None
        known = self._looks.get(str(save))
        if known and known.stamp != stamp:
            known = None
        if known and not isinstance(known.found, UsageError):
            if known.found.has_same_weights():
                return known
            # The trainer is saving into this folder again, or is deleting it.
            return _Look(stamp, _changed(save), time.monotonic())
        if known and str(known.found) == str(_changed(save)):
            return known
        found: ForeignManifest | UsageError
        try:
            found = ForeignManifest(save)
            if found.known_step is None:
                found = UsageError(f"{save} doesn't tell its step.")
        except UsageError as error:
            found = error
        return _Look(stamp, found, known.time if known else time.monotonic())


def _trainer_state(save: Location) -> dict[str, Any] | None:
    """None until the file is whole. One that is past a limit counts as whole, and as empty."""
    try:
        return ForeignFiles(save).read_json(finding.TRAINER_STATE)
    except limits.LimitError:
        return {}
    except MALFORMED:
        return None


def _order(save: ForeignManifest) -> tuple[int, int]:
    """Where a second start comes to the same step, Lightning adds -v1 to the name, and so on."""
    version = re.search(r"-v([0-9]+)\.ckpt$", save.location.parent.name)
    return save.step, int(version[1]) if version else 0


def _changed(save: Location) -> UsageError:
    return UsageError(f"{save} has changed since its trainer finished writing it.")
