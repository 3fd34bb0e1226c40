"""Where a run begins: afresh, at a checkpoint that the user names, or at the stock trainer's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import milepost as mp
from milepost.checkpoint import HuggingFaceLayout, step_of
from milepost.log import Logger
from milepost.scrubbing import comparable, without_secrets
from milepost.storage import Location, locate

logger = Logger(__name__)


def is_stock_checkpoint(path: str | Path) -> bool:
    """Whether the stock trainer saved this folder. It reads only local ones."""
    return "://" not in str(path) and HuggingFaceLayout.has_trainer_state(locate(path))


def has_gone(checkpoint: str) -> bool:
    return not locate(checkpoint).names()


class Origin:
    """A named checkpoint is where a run *begins*. Once the run has its own, those come first."""

    def __init__(self, directory: Path, request: Any) -> None:
        self._directory = directory
        self.is_asked_for = bool(request)
        self.named: str | None = None
        if request and request is not True:
            self.named = os.fspath(request) if "://" in str(request) else os.path.realpath(request)
        self.stock_folder: str | None = None
        own = mp.checkpoints(directory)
        stock = HuggingFaceLayout.resumable_saves(locate(directory))
        if own and (n := max(stock, default=0)) > own[-1].step:
            logger.notice("%s is passed over, since Milepost's checkpoints come first.", stock[n])
        elif not own and self.named:
            self.stock_folder = self.named if is_stock_checkpoint(self.named) else None
        elif not own:
            self.stock_folder = next(map(str, filter(_is_intact, reversed(stock.values()))), None)
        if request is False and (own or stock):
            raise mp.UsageError(
                f"{directory} has checkpoints, and resume_from_checkpoint is False. Use a new "
                "output_dir for a new run, or leave that argument out to go on with this one."
            )

    @property
    def own_step(self) -> int | None:
        """The step of the named checkpoint, if that is one of this directory's."""
        named = Path(str(self.named))
        return step_of(named.name) if named.parent == self._directory else None

    def as_recorded(self, path: str | None) -> str | None:
        """By name alone where it is in the directory, which can then be moved."""
        return path and without_secrets(path.removeprefix(f"{self._directory}/"))

    def allows(self, checkpoint: mp.Checkpoint, its_origin: str | None) -> bool:
        """Whether to go on from this checkpoint of the run's own is what the user has asked for."""
        if comparable(self.as_recorded(self.named)) in (None, comparable(its_origin)):
            return True
        # The named one is this one, or a later one that has turned out to be damaged.
        return self.own_step is not None and self.own_step >= checkpoint.step


def _is_intact(folder: Location) -> bool:
    try:
        mp.Checkpoint(folder).verify()
    except mp.DamagedError as error:
        logger.trouble("%s It is passed over.", error)
        return False
    except mp.UsageError:  # It is of a kind that only the stock trainer reads.
        pass
    return True
