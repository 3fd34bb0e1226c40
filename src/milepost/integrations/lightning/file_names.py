"""The file names that ModelCheckpoint gives out, such as `last.ckpt`, as names of saved steps.

Each checkpoint holds the table of names. On a disk each name is also a link to its step's folder.
"""

from __future__ import annotations

import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.cloud_io import get_filesystem

import milepost as mp
from milepost.checkpoint import CheckpointWriter, folder_name, step_of
from milepost.integrations.common import is_remote
from milepost.integrations.lightning.state import contents
from milepost.storage import links

open_writers: weakref.WeakSet[CheckpointWriter] = weakref.WeakSet()
"""Those that are open. A name leads to its newest step only once that save is durable."""


def is_link(path: object) -> bool:
    """Whether this is a name of ours, whose step may have gone."""
    return step_of(Path(links.target_of(str(path)) or "").name) is not None


def find(path: Any) -> mp.Checkpoint | None:
    """The checkpoint at a name or a folder, or a directory's newest. None for other files."""
    if not isinstance(path, str | os.PathLike) or str(path).startswith(("http://", "https://")):
        return None
    for writer in open_writers:
        writer.wait_unless_dropped()  # A dropped save has no name, and is taken again.
    place = str(path).rstrip("/") if is_remote(path) else links.resolve(os.path.expanduser(path))
    files, (parent, _, name) = get_filesystem(place), place.rpartition("/")
    if step_of(name) is not None or files.isfile(f"{place}/manifest.json"):
        return mp.Checkpoint(place)
    if files.exists(place):
        return newest_in(place) if files.isdir(place) else None
    if (newest := newest_in(parent)) and contents.is_ours(newest):
        step = record_of(newest)["names"].get(place)
        return None if step is None else mp.Checkpoint(f"{parent}/{folder_name(step)}")
    return None


def newest_in(directory: str) -> mp.Checkpoint | None:
    """Returns the directory's checkpoint with the highest step, or None."""
    return next(reversed(mp.checkpoints(directory)), None)


def record_of(checkpoint: mp.Checkpoint) -> dict[str, Any]:
    """Returns a checkpoint's `run` part, with its paths set to where the checkpoint lies now."""
    record: dict[str, Any] = checkpoint.load("run")["run"]
    for key in ("names", "savers"):
        record[key] = contents.with_directory(record[key], contents.directory_of(checkpoint))
    return record


class FileNames:
    """Takes ModelCheckpoint's calls to save, link and remove, which the next save carries out."""

    def __init__(self, trainer: pl.Trainer, directory: str) -> None:
        self.steps: dict[str, int] = {}
        self.have_changed = False
        self._trainer, self._directory = trainer, directory
        self._linked: dict[str, int] = {}
        self._files_to_remove: list[str] = []
        self._due: tuple[dict[str, int], list[str]] = ({}, [])
        self._can_link = trainer.is_global_zero and not is_remote(directory)

    def claim(self, path: str) -> bool:
        """Names the current step, if it is a ModelCheckpoint that wants to save to this path."""
        for saver in contents.savers_of(self._trainer):
            if path in (saver.last_model_path, saver.best_model_path, *saver.best_k_models):
                self._name(path, self._trainer.global_step)
                return True
        return False

    def link(self, stock: Any, trainer: pl.Trainer, filepath: str, linkpath: str) -> None:
        if filepath not in self.steps:
            stock(trainer, filepath, linkpath)
        elif self.steps.get(linkpath) != self.steps[filepath]:
            self._name(linkpath, self.steps[filepath])

    def remove(self, _stock: Any, _trainer: pl.Trainer, filepath: str) -> None:
        if self.steps.pop(filepath, None) is None:  # The stock trainer wrote it.
            self._files_to_remove.append(filepath)

    def exists(self, stock: Any, filepath: str, trainer: pl.Trainer) -> bool:
        is_file = stock(filepath, trainer)
        is_leftover = trainer.strategy.broadcast(is_link(filepath))
        return filepath in self.steps or (is_file and not is_leftover)

    def before_save(self, _step: int) -> None:
        self._due, self._files_to_remove = (dict(self.steps), self._files_to_remove), []
        self.have_changed = False

    def after_save(self, _step: int, _checkpoint: mp.Checkpoint) -> None:
        """On the writer's thread, so nothing is replaced or removed before its successor exists."""
        steps, files = self._due
        self._update_links(steps)
        for file in files if self._trainer.is_global_zero else ():
            if is_link(file):
                os.unlink(file)
            elif file not in steps:
                with suppress(FileNotFoundError):
                    get_filesystem(file).rm(file, recursive=True)

    def repair_links(self) -> None:
        """A kill, a damaged checkpoint or a copy may have left them out of step with the table."""
        folders = {self._directory, *(s.dirpath for s in contents.savers_of(self._trainer))}
        directory = Path(self._directory)
        for folder in folders if self._can_link else ():
            for path in Path(str(folder)).glob("*"):
                if is_link(path) and Path(links.resolve(str(path))).parent == directory:
                    self._linked[str(path)] = -1
        present = {n: s for n, s in self.steps.items() if (directory / folder_name(s)).exists()}
        self._update_links(present)

    def _name(self, path: str, step: int) -> None:
        self.steps[path], self.have_changed = step, True

    def _update_links(self, steps: dict[str, int]) -> None:
        if not self._can_link:
            return
        for name in self._linked.keys() - steps.keys():
            if is_link(name):
                os.unlink(name)
        for name, step in steps.items() - self._linked.items():
            if not is_remote(name):
                _link(Path(name), f"{self._directory}/{folder_name(step)}")
        self._linked = steps


def _link(name: Path, folder: str) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    if name.is_dir() and not name.is_symlink():  # The stock trainer's sharded checkpoint.
        shutil.rmtree(name)
    links.make_link(name, os.path.relpath(folder, name.parent.resolve()))
