"""Which directory a run has, and what else may lie in it."""

from __future__ import annotations

import atexit
import hashlib
import itertools
import json
import os
import pickletools
import sys
import zipfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fsspec.core import url_to_fs

from milepost.checkpoint import DirectoryView, TorchSaveLayout, is_attached_item, store_of
from milepost.integrations.common import is_remote
from milepost.integrations.lightning import internals
from milepost.integrations.lightning.state import contents, hyperparameters, position
from milepost.log import Logger
from milepost.storage import Location, links, locate

if TYPE_CHECKING:
    import lightning.pytorch as pl

logger = Logger(__name__)

_MARKER = "command.txt"
_finished: Counter[str] = Counter()


class FitIdentity:
    """Tells a start of the same script from other runs, where the logger's version can't.

    A script may train several models alike, as for k folds, so those are counted.
    """

    def __init__(self, module: pl.LightningModule) -> None:
        program = [os.path.basename(sys.argv[0]), *sys.argv[1:]] if sys.argv else []
        facts = [program, type(module).__qualname__, hyperparameters.describe(module.hparams)]
        self._digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
        self._number = _finished[self._digest]

    def __str__(self) -> str:
        return f"{self._digest}-{self._number}"

    def note_finished(self) -> None:
        _finished[self._digest] = max(_finished[self._digest], self._number + 1)


def default_directory(trainer: pl.Trainer, fit_id: FitIdentity) -> str:
    """Returns Lightning's default `dirpath`, unless this command has one from an earlier start."""
    if (first := trainer.logger) is None:
        return _without_a_logger(
            normalize(os.path.join(trainer.default_root_dir, "checkpoints")), fit_id
        )
    root = os.path.join(first.save_dir or trainer.default_root_dir, str(first.name))
    is_named = isinstance(first.version, str)
    version = str(first.version) if is_named else f"version_{first.version}"
    # For these two, a version that is text is the user's choice. Others make up an id.
    if not (is_named and internals.is_a(first, "TensorBoardLogger", "CSVLogger")):
        for earlier in _listing(root):
            if _markers(os.path.join(root, earlier, "checkpoints"), fit_id):
                version = earlier
    return normalize(os.path.join(root, version, "checkpoints"))


def _without_a_logger(default: str, fit_id: FitIdentity) -> str:
    """Lightning would put all runs into one folder, and number their files."""
    for number in itertools.count():
        folder = f"{default}-v{number}" if number else default
        if _markers(folder, fit_id) or not DirectoryView(locate(folder)).steps():
            break
    return folder


def _markers(directory: str, fit_id: FitIdentity) -> list[Location]:
    """The files that mark a directory as this fit's. An older run has its own at the top."""
    found, place = [], locate(directory)
    for marker in (store_of(place) / _MARKER, place / _MARKER):
        with suppress(OSError):
            found += [marker] * (marker.read() == str(fit_id).encode())
    return found


def mark(directory: str, fit_id: FitIdentity) -> None:
    """Writes this fit's identity into the directory, where `default_directory` finds it again."""
    if not _markers(directory, fit_id):
        (store := store_of(locate(directory))).make_folder()
        (store / _MARKER).write(str(fit_id).encode())


class MarkerCleanup:
    """Unmarks the directories of a script that ends well, so that its next start is a new run.

    Its author may edit it in ways that no checkpoint shows. This waits for the exit, since a script
    that is killed in its third fold mustn't train the first two again.
    """

    def __init__(self) -> None:
        self._marked: dict[str, FitIdentity] = {}
        self.is_within_fit = False
        """It stays set if `fit` raises."""
        atexit.register(self.end)

    def note_finished(self, trainer: pl.Trainer, fit_id: FitIdentity) -> None:
        fit_id.note_finished()
        if trainer.is_global_zero and not position.is_paused(trainer):
            self._marked[default_directory(trainer, fit_id)] = fit_id

    def end(self) -> None:
        has_failed = self.is_within_fit or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
        for directory, fit_id in () if has_failed else self._marked.items():
            for marker in _markers(directory, fit_id):
                with suppress(OSError):
                    marker.remove()


marker_cleanup = MarkerCleanup()


def normalize(path: Any) -> str:
    """Returns one spelling for a directory: its real path, or its URL without a last slash."""
    if is_remote(path):
        return str(path).rstrip("/")
    return os.path.realpath(os.path.expanduser(str(path)))


def newest_stock_file(trainer: pl.Trainer, after: int, named: Iterable[str]) -> str | None:
    """Returns the stock trainer's latest file past a step, among those of this trainer's savers.

    It needn't look at those that are `named` in the newest checkpoint, for other steps than that.
    """
    candidates, savers = set(), contents.savers_of(trainer)
    for saver in savers:
        starts = ((saver.filename or "epoch").partition("{")[0], saver.CHECKPOINT_NAME_LAST)
        for name in _listing(str(saver.dirpath)):
            if name.endswith(saver.FILE_EXTENSION) and name.startswith(starts):
                candidates.add(os.path.join(str(saver.dirpath), name))
    files = (path for path in sorted(candidates - set(named)) if not links.target_of(path))
    steps = {path: _step_in(path) for path in files if not is_attached_item(locate(path))}
    usable = {path: step for path, step in steps.items() if step is not None and step > after}
    # Of two for one step, last.ckpt is written later, and only it knows of both.
    lasts = {saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST) for saver in savers}
    return max(usable, key=lambda path: (usable[path], path in lasts), default=None)


def has_several_stock_runs(folder: str) -> bool:
    """Returns whether the folder has a file such as `last-v1.ckpt`, which a second run leaves."""
    return any(map(TorchSaveLayout.version_of, _listing(folder)))


def _listing(folder: str) -> list[str]:
    files = url_to_fs(folder)[0]
    paths = files.ls(folder, detail=False) if files.isdir(folder) else []
    return sorted(os.path.basename(path.rstrip("/")) for path in paths)


def _step_in(path: str) -> int | None:
    """Reads the opcodes of a file's pickle, which runs none of them."""
    files = url_to_fs(path)[0]
    try:
        with (
            files.open(f"{path}/meta.pt" if files.isdir(path) else path) as file,
            zipfile.ZipFile(file) as archive,
        ):
            (pickled,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            operations = pickletools.genops(archive.read(pickled))
            values = [value for code, value, _ in operations if "PUT" not in code.name]
            step = int(values[values.index("global_step") + 1] or 0)
    except (zipfile.BadZipFile, FileNotFoundError, ValueError):
        logger.trouble("%s is damaged, or isn't Lightning's, so it is passed over.", path)
        return None
    if "lr_schedulers" not in values:
        logger.notice("%s has only weights, so training can't resume from it.", path)
        return None
    return step
