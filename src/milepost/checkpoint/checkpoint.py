"""One checkpoint as readers see it, and the listing of a directory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from milepost.checkpoint.format import manifest as manifests
from milepost.checkpoint.format import names
from milepost.checkpoint.format.chunks import Files
from milepost.checkpoint.format.manifest import MALFORMED, Manifest
from milepost.checkpoint.format.notes import within as notes_within
from milepost.checkpoint.layouts import finding
from milepost.errors import DamagedError, MismatchError, UsageError, VanishedError, require
from milepost.runtime.distributed import Ranks
from milepost.storage import Location, Place, locate

if TYPE_CHECKING:
    from torch import nn

    from milepost.checkpoint.layouts.source import ForeignManifest
    from milepost.checkpoint.load.matching import Targets
    from milepost.tensors.weights import Weights

PLAIN_MARK = b"{}\n"
"""The mark of a follower that has finished with a checkpoint, and has recorded no scores."""


class Checkpoint:
    """One save of one step. `Checkpoint(path)` opens a `ckpt-…` folder, or a copy of one.

    It also opens, for reading, one of the checkpoints of other tools that Milepost knows.
    """

    remembered: dict[str, tuple[bytes, bytes]] | None = None
    """What a follower knows from its earlier restores. `load.holdings` keeps it."""

    def __init__(self, path: Place) -> None:
        self.location = locate(path)
        found = inspect(self.location)
        if found is None:
            listing = self.location.names()
            # A trainer's output folder may have the final weights beside its checkpoints.
            if (steps := names.steps_in(listing)) and not finding.weights_among(listing):
                raise UsageError(
                    f"{self.location} isn't a checkpoint. Name one in it, such as "
                    f"{names.folder_name(steps[-1])}."
                )
            require(finding.is_foreign(self.location), f"{self.location} isn't a checkpoint.")
            from milepost.checkpoint.layouts.source import ForeignManifest

            found = ForeignManifest(self.location)
        self._found = found

    @classmethod
    def of(cls, folder: Location, found: Manifest | DamagedError) -> Checkpoint:
        checkpoint = cls.__new__(cls)
        checkpoint.location, checkpoint._found = folder, found
        return checkpoint

    @property
    def manifest(self) -> Manifest:
        if isinstance(self._found, DamagedError):
            raise DamagedError(*self._found.args)
        return self._found

    @property
    def save_id(self) -> str | None:
        """Tells two saves of one step apart. None where the manifest is damaged."""
        return self._found.save_id if isinstance(self._found, Manifest) else None

    @property
    def is_foreign(self) -> bool:
        """Whether it lies in another tool's files."""
        return self._foreign is not None

    @property
    def origin(self) -> dict[str, Any] | None:
        """What is known of the source, if the state is another tool's, converted or not."""
        from milepost.checkpoint.load.tree import Tree

        return Tree(self.manifest).origin

    @property
    def has_step(self) -> bool:
        """A file of weights may not tell its step."""
        return not self._foreign or self._foreign.known_step is not None

    @property
    def _foreign(self) -> ForeignManifest | None:
        return cast("ForeignManifest", self._found) if hasattr(self._found, "sources") else None

    @property
    def step(self) -> int:
        require(self.has_step, f"{self.location} doesn't tell its step.")
        step = names.step_of(self.location.name)
        return self.manifest.step if step is None else step

    @property
    def path(self) -> Path | str:
        return self.location.path

    @property
    def nbytes(self) -> int:
        """The size of the tensor files."""
        return self.manifest.nbytes

    def nbytes_of(self, part: str) -> int:
        files, name = self.manifest.files, names.escape(part)
        return sum(file.size for label, file in files.items() if names.part_of(label) == name)

    @property
    def new_bytes(self) -> int:
        """How much of `nbytes` this save wrote. The rest is shared with earlier ones."""
        return self.manifest.new_bytes

    @property
    def parts(self) -> list[str]:
        return list(self.manifest.parts)

    @property
    def scores(self) -> dict[str, float]:
        """The metrics given to `save`, and each recorded one as `name/metric`, as of now."""
        if self.save_id is None:
            return {}
        notes = names.members(self.location.names())
        return self.manifest.scores | read_scores(self.location, self.save_id, notes)

    @property
    def is_resumable(self) -> bool:
        """False once retention has dropped its optimizers' state. It can still be scored."""
        return not (isinstance(self._found, Manifest) and self._found.dropped)

    @property
    def is_at_training_point(self) -> bool:
        """Whether a schedule-free optimizer in it was in training mode."""
        trees = [trees[0] for trees in self.manifest.parts.values()]
        return any(noted.note.get("training") for noted in notes_within(trees))

    def record(self, name: str, metrics: Mapping[str, Any]) -> None:
        """Attaches scores, from any process. They replace earlier ones under the same name."""
        names.check_follower_name(name)
        require(not self.is_foreign, f"{self.location} is another tool's, and can't hold scores.")
        note = self.location / names.note_file("scores", self.manifest.save_id, name)
        mark = self.location / names.note_file("done", self.manifest.save_id, name)
        sealed = manifests.seal({"scores": manifests.encode_scores(metrics)})
        if not self.is_current():
            raise self._vanished()
        try:
            note.write(sealed)
            if mark.exists():  # It holds a copy.
                mark.write(sealed)
        except FileNotFoundError:
            raise self._vanished() from None

    def load(self, *parts: str) -> dict[str, Any]:
        """The named parts, or all, as new values on the CPU. Objects come as their state dicts."""
        from milepost.checkpoint.load.matching import load

        self.require_parts(parts)
        with self.reading():
            if self.is_at_training_point:
                from milepost.checkpoint.schedule_free import EvaluationPoint

                EvaluationPoint(self.manifest).note_load(parts)
            return load(self.manifest, parts or self.parts)

    def load_weights(
        self, part: str, model: nn.Module | None = None, targets: Targets | None = None
    ) -> Weights:
        """A part that is a module or a state dict, for a model that it may fit only in part."""
        from milepost.checkpoint.load.matching import load_weights

        with self.reading():
            return load_weights(self.manifest, part, model, targets)

    def restore(self, state: Mapping[str, Any], *, collective: bool = False) -> None:
        """Restores the parts named in `state`, in place, and reads no others.

        The exception is a model that is restored without its schedule-free optimizer: it gets the
        weights that `optimizer.eval()` would give it, for which some of that state is read.
        With `collective`, every rank makes this call, and each may hold only a part of a model.
        """
        from milepost.checkpoint.schedule_free import EvaluationPoint

        def load(parts: Mapping[str, Any]) -> None:
            self.restore_among(ranks, lambda: parts)

        with closing(Ranks(alone=not collective)) as ranks, self.reading():
            ranks.together(lambda: EvaluationPoint(self.manifest).restore(state, load))

    def restore_among(self, ranks: Ranks, get_state: Callable[[], Mapping[str, Any]]) -> None:
        """A restore in which all of `ranks` take part."""
        from milepost.checkpoint.load.matching import restore
        from milepost.checkpoint.load.pipeline_stages import held_by_all

        state, held = held_by_all(get_state, ranks)
        self.require_parts(state)
        with self.reading():
            restore(self.manifest, state, self.remembered, held)

    def require_parts(self, parts: Iterable[str]) -> None:
        """Raises MismatchError if retention has dropped any of these."""
        if dropped := [part for part in self.manifest.dropped if part in parts]:
            raise MismatchError(
                f"{self.location} is kept for scoring only, without its {' and '.join(dropped)}. "
                "To go on training, take a newer checkpoint, or warm-start from this one's weights."
            )

    def verify(self) -> None:
        """Reads every byte. Raises DamagedError with a line for each damaged file."""
        with self.reading():
            if self._foreign:
                self._foreign.verify()
                return
            manifest = Checkpoint.of(self.location, inspect(self.location) or self._found).manifest
            if manifest.save_id != self.manifest.save_id:
                raise self._vanished()
            files = Files(self.location, manifest.files)
            if problems := files.problems() + self._damaged_scores():
                raise DamagedError("\n".join(problems))
            for tensor in manifest.all_tensors():
                for piece in tensor.pieces:
                    files.find(piece.file, tensor.key, tensor.dtype, piece.shape)

    def is_current(self) -> bool:
        """Whether this save is still the one at its path."""
        if self._foreign:
            return self._foreign.has_same_weights()
        found = inspect(self.location)
        if isinstance(found, Manifest):
            return found.save_id == self.save_id
        return found is not None

    def refresh(self) -> bool:
        """As `is_current`, but it also takes note if the checkpoint has been slimmed."""
        found = None if self._foreign else inspect(self.location)
        if isinstance(found, Manifest) and found.save_id == self.save_id:
            if found.dropped and self.is_resumable:
                self._found = found
            return True
        return self.is_current()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises VanishedError, not DamagedError, if retention takes files during the block."""
        was_resumable = self.is_resumable
        try:
            yield
        except DamagedError:
            if not self.refresh():
                raise self._vanished() from None
            if self.is_resumable != was_resumable:
                raise VanishedError(
                    f"{self.location} lost its optimizers' state while it was being read. Read "
                    "the other parts again."
                ) from None
            raise

    def _damaged_scores(self) -> list[str]:
        problems: list[str] = []
        read_scores(
            self.location,
            self.manifest.save_id,
            names.members(self.location.names()),
            lambda error: problems.append(str(error)),
            lambda note, _: problems.append(describe_lost_note(note)),
        )
        return problems

    def _vanished(self) -> VanishedError:
        return VanishedError(
            f"{self.location} has been deleted or saved again. List the checkpoints anew, or "
            "follow them with watch(), which keeps each one while it is in use."
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Checkpoint):
            return NotImplemented
        return (self.path, self.save_id) == (other.path, other.save_id)

    def __hash__(self) -> int:
        return hash((self.path, self.save_id))

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.location)!r})"


def read_weights(file: Location) -> Weights:
    return Checkpoint(file).load_weights("model")


def checkpoints(directory: Place) -> list[Checkpoint]:
    """The published checkpoints, oldest first. A damaged one is listed, and raises when read."""
    root = locate(directory)
    require(
        not (root / names.MANIFEST).exists() or names.step_of(root.name) is None,
        f"{root} is one checkpoint, not a directory of them. Open it with Checkpoint(path).",
    )
    found = (checkpoint_at(root, step) for step in names.steps_in(root.names()))
    return [checkpoint for checkpoint in found if checkpoint]


def checkpoint_at(root: Location, step: int) -> Checkpoint | None:
    folder = root / names.folder_name(step)
    found = inspect(folder)
    return None if found is None else Checkpoint.of(folder, found)


def newest_first(root: Location) -> Iterator[Checkpoint]:
    """The checkpoints, newest first. Each manifest is read only when the caller gets to it."""
    for step in reversed(names.steps_in(root.names())):
        if checkpoint := checkpoint_at(root, step):
            yield checkpoint


def inspect(folder: Location) -> Manifest | DamagedError | None:
    """A folder's manifest, or its damage, or None where no save was published there."""
    orphans: list[str] = []
    # A save or a deletion may be under way, so a manifest counts as lost only if a second listing
    # shows the same files.
    while True:
        try:
            manifest = manifests.read(folder)
        except DamagedError as error:
            return error
        except FileNotFoundError:
            listing = folder.names()
            before, orphans = orphans, _unexplained_tensors(listing)
            if not orphans:
                return None
            if orphans == before:
                return DamagedError(f"{folder / names.MANIFEST} is damaged: it is missing.")
        else:
            if names.step_of(folder.name) not in (None, manifest.step):
                return manifest.damaged(f"it is of step {manifest.step}, unlike its folder's name")
            return manifest


def _unexplained_tensors(listing: list[str]) -> list[str]:
    members = names.members(listing)
    marked = {member.save_id for member in members if member.kind == "unfinished"}
    return [m.name for m in members if m.kind == "tensors" and m.save_id not in marked]


def read_scores(
    folder: Location,
    save_id: str,
    notes: list[names.Member],
    on_damage: Callable[[DamagedError], object] = lambda _: None,
    on_copy: Callable[[Location, bytes], object] = lambda *_: None,
) -> dict[str, float]:
    """For a lost note, the copy in its follower's mark stands in, and `on_copy` is given both."""
    listed = {(note.kind, note.owner) for note in notes if note.save_id == save_id}
    scores = {}
    for owner in sorted({owner for kind, owner in listed if kind in ("scores", "done")}):
        note, mark = (folder / names.note_file(kind, save_id, owner) for kind in ("scores", "done"))
        data = _read_note(note) if ("scores", owner) in listed else None
        found = _scores_in(data)
        if found is None and ("done", owner) in listed:
            copy = _read_note(mark)
            found = _scores_in(copy)
            if copy and found is not None:
                # A listing during a follower's two writes may show the second alone.
                if _scores_in(_read_note(note)) is None and mark.exists():
                    on_copy(note, copy)
            elif data is None and copy not in (None, PLAIN_MARK):
                on_damage(_damaged_note(mark))
        if found is None and data is not None:
            on_damage(_damaged_note(note))
        scores.update({f"{owner}/{name}": value for name, value in (found or {}).items()})
    return scores


def describe_lost_note(note: Location) -> str:
    state = "damaged" if note.exists() else "missing"
    return f"{note} is {state}. The copy in its follower's mark stands in for it."


def _read_note(file: Location) -> bytes | None:
    with suppress(FileNotFoundError):
        return file.read(manifests.MAX_BYTES)
    return None


def _scores_in(data: bytes | None) -> dict[str, float] | None:
    with suppress(*MALFORMED):
        if data and manifests.is_sealed(data):
            return manifests.decode_scores(json.loads(data)["scores"])
    return None


def _damaged_note(file: Location) -> DamagedError:
    return DamagedError(f"{file} is damaged: it doesn't match its checksum.")
