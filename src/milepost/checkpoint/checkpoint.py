"""`Checkpoint`, which is one save as its readers see it, and the listing of a directory's saves.

A `Checkpoint` leaves all that depends on its files to its layout (`layouts/`), and the making of
values to `load/`. That needs torch, so it is imported only when something is loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milepost.checkpoint.format import attached, names
from milepost.checkpoint.format.manifest import Manifest
from milepost.checkpoint.format.notes import within as notes_within
from milepost.checkpoint.layouts.discovery import foreign_layout_of, open_layout
from milepost.checkpoint.layouts.native import MilepostLayout, find_manifest
from milepost.checkpoint.layouts.protocol import CheckpointLayout
from milepost.errors import DamagedError, MismatchError, UsageError, VanishedError, require
from milepost.runtime.distributed import Ranks
from milepost.storage import Location, Place, locate

if TYPE_CHECKING:
    from torch import nn

    from milepost.checkpoint.load.matching import Targets
    from milepost.checkpoint.load.read_cache import ReadHistory
    from milepost.tensors.weights import Weights


class Checkpoint:
    """One save of one step, opened for reading.

    Args:
        path: A path or a URL. It names a `ckpt-…` folder or a copy of one, or another tool's
            checkpoint: a Hugging Face folder, a `torch.distributed.checkpoint` folder, or a file of
            `torch.save` or safetensors.

    Raises:
        UsageError: There is no checkpoint at `path`, or it is in a format that isn't supported.
        DamagedError: Another tool's file is cut short or malformed. One of Milepost's own opens
            even if it is damaged, and raises when it is read.
    """

    read_history: ReadHistory | None = None
    """What a follower has read from earlier checkpoints, so that a restore can skip it."""

    def __init__(self, path: Place) -> None:
        location = locate(path)
        if (layout := open_layout(location)) is None:
            steps = names.steps_in(location.names())
            hint = f" Name one in it, such as {names.folder_name(steps[-1])}." if steps else ""
            raise UsageError(f"{location} isn't a checkpoint.{hint}")
        self.location, self.layout = layout.location, layout

    @classmethod
    def of(cls, folder: Location, found: Manifest | DamagedError) -> Checkpoint:
        """The checkpoint in one of Milepost's folders, whose manifest the caller has read."""
        return cls.over(MilepostLayout(folder, found))

    @classmethod
    def over(cls, layout: CheckpointLayout) -> Checkpoint:
        """The checkpoint whose files the caller has opened already."""
        checkpoint = cls.__new__(cls)
        checkpoint.location, checkpoint.layout = layout.location, layout
        return checkpoint

    @property
    def manifest(self) -> Manifest:
        """The description of its parts and tensors. Raises DamagedError if that is damaged."""
        return self.layout.manifest

    @property
    def save_id(self) -> str | None:
        """What tells two saves of one step apart. None if the manifest is damaged."""
        return self.layout.save_id

    @property
    def is_foreign(self) -> bool:
        """Whether it lies in another tool's files."""
        return self.layout.is_foreign

    @property
    def origin(self) -> dict[str, Any] | None:
        """What is known of the source, if the state is another tool's, converted or not."""
        from milepost.checkpoint.load.tree import Tree

        return Tree(self.manifest).origin or None

    @property
    def has_step(self) -> bool:
        """Whether `step` is known. Another tool's file of weights may not tell it."""
        return self.layout.step is not None

    @property
    def step(self) -> int:
        """The training step at which it was saved.

        Raises:
            UsageError: It is another tool's file, and neither its contents nor its name tell that.
        """
        if (step := self.layout.step) is None:
            raise UsageError(f"{self.location} doesn't tell its step.")
        return step

    @property
    def path(self) -> Path | str:
        """Its folder or file: a `Path`, or a URL without credentials.

        Under a plug-in that is the host's own, such as `checkpoint-500` or a `.ckpt` file.
        """
        return self.place.path

    @property
    def place(self) -> Location:
        """What `path` names. `location` is the folder of its manifest."""
        has_items = not self.is_foreign and self.save_id and self.manifest.is_hosted
        return (attached.main_place(self.manifest) if has_items else None) or self.location

    @property
    def nbytes(self) -> int:
        """The size of its files, in bytes."""
        return self.manifest.nbytes

    def nbytes_of(self, part: str) -> int:
        """The size of one part's tensor files. It is 0 for another tool's checkpoint."""
        files, name = self.manifest.files, names.escape(part)
        return sum(file.size for label, file in files.items() if names.part_of(label) == name)

    @property
    def new_bytes(self) -> int:
        """How much of `nbytes` this save wrote. The rest is shared with earlier ones."""
        return self.manifest.new_bytes

    @property
    def parts(self) -> list[str]:
        """The names of what it holds, which are the keys of the state that was saved."""
        return [name for name in self.manifest.parts if name not in names.HIDDEN_PARTS]

    @property
    def scores(self) -> dict[str, float]:
        """The metrics given to `save`, and each recorded one as `name/metric`, as of now."""
        return self.layout.read_scores()

    @property
    def is_resumable(self) -> bool:
        """False once retention has dropped its optimizers' state. It can still be scored."""
        return not self.layout.dropped

    def record(self, name: str, metrics: Mapping[str, Any]) -> None:
        """Attaches scores to the checkpoint. Any process may call it.

        Args:
            name: Who scored it, in up to 100 letters, digits, `_`, `-` and `.`. Earlier scores
                under this name are replaced.
            metrics: One number for each metric. `scores` has them as `name/metric`.

        Raises:
            UsageError: The name or a metric isn't valid, or the checkpoint is another tool's.
            VanishedError: The checkpoint has been deleted or saved again.
        """
        names.check_follower_name(name)
        self.layout.write_scores(name, metrics)

    def load(self, *parts: str) -> dict[str, Any]:
        """Reads parts as new values on the CPU.

        Args:
            *parts: The names of the parts. Without any, all are read.

        Returns:
            Each part by its name. An object, such as a model, comes as its state dict.

        Raises:
            MismatchError: It has no such part.
            DamagedError: A file that is needed is damaged.
            VanishedError: The checkpoint was deleted while it was being read.
        """
        from milepost.checkpoint.load.matching import load

        self.require_parts(parts)
        if hosts := self._as_the_host_wrote(parts):
            return hosts.load(*parts)
        with self.reading():
            trees = [trees[0] for trees in self.manifest.parts.values()]
            # This note marks a schedule-free optimizer that was saved in training mode.
            if any(noted.note.get("training") for noted in notes_within(trees)):
                from milepost.checkpoint.schedule_free import EvaluationPoint

                EvaluationPoint(self.manifest).note_load(parts)
            return load(self.manifest, parts or self.parts)

    def load_weights(
        self, part: str, model: nn.Module | None = None, targets: Targets | None = None
    ) -> Weights:
        """Reads a part that is a module or a state dict, for a model that it may fit only in part.

        `load.matching.load_weights` explains `model` and `targets`.
        """
        from milepost.checkpoint.load.matching import load_weights

        if hosts := self._as_the_host_wrote([part]):
            return hosts.load_weights(part, model, targets)
        with self.reading():
            return load_weights(self.manifest, part, model, targets)

    def restore(self, state: Mapping[str, Any], *, collective: bool = False) -> None:
        """Restores the parts named in `state`, in place, and reads no others.

        The exception is a model that is restored without its schedule-free optimizer: it gets the
        weights that `optimizer.eval()` would give it, for which some of that state is read.

        Args:
            state: The live objects, under the names that they were saved with.
            collective: Whether every rank makes this call. Each may then hold only a part of a
                model, as pipeline stages do.

        Raises:
            MismatchError: The checkpoint doesn't fit `state`. Nothing has been changed, unless a
                note on the error says so.
            DamagedError: A file that is needed is damaged. A large state may be partly overwritten.
            VanishedError: The checkpoint was deleted while it was being read.
        """
        from milepost.checkpoint.schedule_free import EvaluationPoint

        def load(parts: Mapping[str, Any]) -> None:
            self.restore_among(ranks, lambda: parts)

        if hosts := self._as_the_host_wrote(state):
            return hosts.restore(state, collective=collective)
        with closing(Ranks(alone=not collective)) as ranks, self.reading():
            return ranks.together(lambda: EvaluationPoint(self.manifest).restore(state, load))

    def restore_among(self, ranks: Ranks, get_state: Callable[[], Mapping[str, Any]]) -> None:
        """Restores the state that `get_state` returns, exactly as it was saved, on all `ranks`."""
        from milepost.checkpoint.load.matching import restore
        from milepost.checkpoint.load.pipeline_stages import held_by_all

        state, held = held_by_all(get_state, ranks)
        self.require_parts(state)
        with self.reading():
            restore(self.manifest, state, self.read_history, held)

    def require_parts(self, parts: Iterable[str]) -> None:
        """Raises MismatchError if retention has dropped any of these parts."""
        if dropped := [part for part in self.manifest.dropped if part in parts]:
            raise MismatchError(
                f"{self.location} is kept for scoring only, without its {' and '.join(dropped)}. "
                "To resume training, take a newer checkpoint, or warm-start from this one's "
                "weights."
            )

    def verify(self) -> None:
        """Checks every byte against its checksum, as far as the files have checksums.

        Raises:
            DamagedError: With a line for each damaged file.
            VanishedError: The checkpoint was deleted or saved again meanwhile.
        """
        with self.reading():
            self.layout.verify()

    def is_current(self) -> bool:
        """Whether this save is still the one at its path."""
        return self.layout.is_current()

    def refresh(self) -> bool:
        """Returns what `is_current` does, and takes note if retention has dropped parts."""
        return self.layout.refresh()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a DamagedError into a VanishedError if the files were deleted during the block."""
        was_resumable = self.is_resumable
        try:
            yield
        except DamagedError:
            if not self.refresh():
                raise self.layout.vanished() from None
            if self.is_resumable != was_resumable:
                raise VanishedError(
                    f"{self.location} lost its optimizers' state while it was being read. Read "
                    "the other parts again."
                ) from None
            raise

    def _as_the_host_wrote(self, parts: Iterable[str]) -> Checkpoint | None:
        """Opens the host's files, once checked, if only they hold the model, as with DeepSpeed."""
        if not self.manifest.is_hosted or "model" in self.manifest.parts or "model" not in parts:
            return None
        self.verify()
        layout = foreign_layout_of(self.place, self.place.names())
        return Checkpoint.over(layout(self.place)) if layout else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Checkpoint):
            return NotImplemented
        return (self.location.path, self.save_id) == (other.location.path, other.save_id)

    def __hash__(self) -> int:
        return hash((self.location.path, self.save_id))

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.place)!r})"


def checkpoints_in(root: Location) -> list[Checkpoint]:
    """Milepost's checkpoints directly in `root`, oldest first, damaged ones included."""
    require(
        not (root / names.MANIFEST).exists() or names.step_of(root.name) is None,
        f"{root} is one checkpoint, not a directory of them. Open it with Checkpoint(path).",
    )
    found = (checkpoint_at(root, step) for step in names.steps_in(root.names()))
    return [checkpoint for checkpoint in found if checkpoint]


def checkpoint_at(root: Location, step: int) -> Checkpoint | None:
    """The checkpoint of one step in a directory. None if that step has no published save."""
    folder = root / names.folder_name(step)
    found = find_manifest(folder)
    return None if found is None else Checkpoint.of(folder, found)


def newest_first(root: Location) -> Iterator[Checkpoint]:
    """A directory's checkpoints, newest first. Each manifest is read only when it is reached."""
    for step in reversed(names.steps_in(root.names())):
        if checkpoint := checkpoint_at(root, step):
            yield checkpoint
