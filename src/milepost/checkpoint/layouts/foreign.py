"""The layouts of other tools: Hugging Face, `torch.distributed.checkpoint` and single files.

Each class knows how its tool names a checkpoint, and how to tell that its trainer has finished
writing one. That takes no torch. The parser in `readers/` does, so it is imported on opening.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import MALFORMED, encode_scores
from milepost.checkpoint.layouts.protocol import CheckpointLayout
from milepost.checkpoint.layouts.readers import file_types, limits
from milepost.checkpoint.layouts.readers.file_types import DCP_METADATA, NUMBERED, TRAINER_STATE
from milepost.checkpoint.layouts.readers.foreign_files import ForeignFiles
from milepost.errors import UsageError, require
from milepost.runtime import memory
from milepost.storage import Location

if TYPE_CHECKING:
    from milepost.checkpoint.layouts.readers.part_sorting import SavedState

_STEP = re.compile(r"(?:^checkpoint-|(?<![A-Za-z])step[-_=]?)([0-9]{1,18})(?![0-9])")


class ForeignLayout(CheckpointLayout):
    """A checkpoint in another tool's files, which Milepost only reads.

    Opening one reads the files' headers, and raises UsageError where that can't be done.
    """

    is_foreign = True

    def __init__(self, location: Location) -> None:
        from milepost.checkpoint.layouts.readers.foreign_manifest import ForeignManifest

        require(location.exists(), f"{location} doesn't exist.")
        listing = location.names()
        files = ForeignFiles(location if listing else location.parent)
        with memory.gc_paused():
            saved = self._read(files, location, listing)
            files.note_unread(listing)
            self._step = step_in_name(location) if saved.step is None else saved.step
            self._manifest = ForeignManifest(location, files, saved, self._step)
        self._manifest.require_same_weights(saved.weight_sets)
        super().__init__(location, self._manifest)

    @abstractmethod
    def _read(self, files: ForeignFiles, location: Location, listing: list[str]) -> SavedState:
        """Parses the headers of the files at `location`, whose entries are `listing`."""

    @classmethod
    @abstractmethod
    def is_save(cls, folder: Location, name: str) -> bool:
        """Whether this tool's trainer gives its saves such a name in its output `folder`."""

    @classmethod
    @abstractmethod
    def last_file(cls, save: Location, listing: list[str]) -> Location | None:
        """The file that the trainer writes last of a save, which may not be there yet.

        None where it is known that the save isn't whole. `listing` is `save.names()`.
        """

    @classmethod
    def has_finished(cls, saves: list[Location]) -> bool:
        """Whether these saves show that their trainer has ended. Most tools don't record that."""
        return False

    @property
    def step(self) -> int | None:
        return self._step

    def verify(self) -> None:
        self._manifest.verify()

    def verify_unchecked(self, part: str) -> None:
        self._manifest.verify(part)

    def is_current(self) -> bool:
        """Only the files of the weights count, since few readers need any others."""
        return self._manifest.has_same_weights()

    def read_scores(self) -> dict[str, float]:
        return {}

    def write_scores(
        self, follower: str, metrics: Mapping[str, Any], root: Location | None = None
    ) -> None:
        if root is None:
            raise UsageError(f"{self.location} is another tool's, and can't hold scores.")
        note = self._note(follower, root)
        note.parent.make_folder()
        note.write_record({"path": str(self.location), "scores": encode_scores(metrics)})

    def mark_done(self, follower: str, root: Location) -> None:
        if not self.is_done(follower, root):
            self.write_scores(follower, {}, root)

    def is_done(self, follower: str, root: Location, listing: list[str] | None = None) -> bool:
        """The note of scores is also the mark."""
        return self._note(follower, root).exists()

    def _note(self, follower: str, root: Location) -> Location:
        """The note lies outside the checkpoint, which its trainer deletes whole."""
        name = f"{self._manifest.step:08d}.{self.save_id}.json"
        return names.store_of(root) / "scores" / follower / name


class DCPLayout(ForeignLayout):
    """A `torch.distributed.checkpoint` folder, which Lightning's sharded checkpoints are too."""

    @classmethod
    def recognizes(cls, location: Location, listing: list[str]) -> bool:
        return DCP_METADATA in listing

    @classmethod
    def is_save(cls, folder: Location, name: str) -> bool:
        return bool(_STEP.search(name)) and (folder / name / DCP_METADATA).exists()

    @classmethod
    def last_file(cls, save: Location, listing: list[str]) -> Location | None:
        return save / DCP_METADATA

    def _read(self, files: ForeignFiles, location: Location, listing: list[str]) -> SavedState:
        from milepost.checkpoint.layouts.readers import dcp

        return dcp.read(files, listing)


class HuggingFaceLayout(ForeignLayout):
    """What `save_pretrained` writes, or one file of it, or a Trainer's `checkpoint-N` folder."""

    @classmethod
    def recognizes(cls, location: Location, listing: list[str]) -> bool:
        return bool(file_types.weights_among(listing or [location.name]))

    @classmethod
    def is_save(cls, folder: Location, name: str) -> bool:
        return bool(NUMBERED.fullmatch(name))

    @classmethod
    def last_file(cls, save: Location, listing: list[str]) -> Location | None:
        return None if _trainer_state(save) is None else save / TRAINER_STATE

    @classmethod
    def has_finished(cls, saves: list[Location]) -> bool:
        numbered = [save for save in saves if NUMBERED.fullmatch(save.name)]
        newest = max(numbered, key=lambda save: step_in_name(save) or 0, default=None)
        state = newest and _trainer_state(newest)
        with suppress(LookupError, TypeError):
            if state and 0 < state["max_steps"] <= state["global_step"]:
                return True
            control = (state or {})["stateful_callbacks"]["TrainerControl"]["args"]
            return bool(control["should_training_stop"])
        return False

    @classmethod
    def has_trainer_state(cls, folder: Location) -> bool:
        """Whether a folder is one of the Trainer's checkpoints, whatever form its weights have."""
        return (folder / TRAINER_STATE).exists()

    @classmethod
    def resumable_saves(cls, folder: Location) -> dict[int, Location]:
        """The checkpoints that the Trainer has finished in its output folder, by rising step."""
        saves = [folder / name for name in folder.names() if cls.is_save(folder, name)]
        finished = {
            step_in_name(save) or 0: save
            for save in filter(cls.has_trainer_state, saves)
            # A save on a signal has this file until it is over.
            if not (save / "checkpoint-is-incomplete.txt").exists()
        }
        return dict(sorted(finished.items()))

    def _read(self, files: ForeignFiles, location: Location, listing: list[str]) -> SavedState:
        from milepost.checkpoint.layouts.readers import huggingface

        return huggingface.read(files, location, listing)


class TorchSaveLayout(ForeignLayout):
    """One file that `torch.save` wrote, such as Lightning's `.ckpt`, or one of safetensors.

    It recognizes any file, so that one in an unknown format gets an error that names the format.
    """

    @classmethod
    def recognizes(cls, location: Location, listing: list[str]) -> bool:
        if listing:
            return False
        if location.name.endswith(file_types.SUFFIXES):
            return True
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            location.open_reader().close()
            return True
        return False

    @classmethod
    def is_save(cls, folder: Location, name: str) -> bool:
        return name.endswith(".ckpt")

    @classmethod
    def last_file(cls, save: Location, listing: list[str]) -> Location | None:
        """A folder of that name is a sharded save that has no `.metadata` yet."""
        return None if listing else save

    @classmethod
    def version_of(cls, name: str) -> int:
        """The N of Lightning's `-vN.ckpt`, which it adds where a name is taken. Otherwise 0."""
        version = re.search(r"-v([0-9]+)\.ckpt$", name)
        return int(version[1]) if version else 0

    def _read(self, files: ForeignFiles, location: Location, listing: list[str]) -> SavedState:
        from milepost.checkpoint.layouts.readers import weight_files

        return weight_files.read(files, location)


def step_in_name(location: Location) -> int | None:
    """The step in a name such as `checkpoint-500` or `step_500.pt`, or in that of its folder."""
    if match := _STEP.search(location.name):
        return int(match[1])
    folder = location.parent.name
    return int(folder.partition("-")[2]) if NUMBERED.fullmatch(folder) else names.step_of(folder)


def _trainer_state(save: Location) -> dict[str, Any] | None:
    """None until the file is whole. One that is past a limit counts as whole, and as empty."""
    try:
        return ForeignFiles(save).read_json(TRAINER_STATE)
    except limits.LimitError:
        return {}
    except MALFORMED:
        return None
