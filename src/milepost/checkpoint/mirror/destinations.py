"""Holds all that a CheckpointWriter writes to: its directory, any mirror, and other nodes' disks.

The writer changes which checkpoints belong to the run only through here. So each such change is
first recorded as a turn of the `history`, and then reaches the mirror.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.recovery import restore_newest
from milepost.checkpoint.directory.writer_status import WriterState
from milepost.checkpoint.mirror.background import Mirror
from milepost.checkpoint.mirror.history import History
from milepost.checkpoint.mirror.nodes import Nodes
from milepost.checkpoint.mirror.target import MirrorTarget
from milepost.checkpoint.mirror.timeouts import limit, start_call
from milepost.checkpoint.policy import Keep
from milepost.errors import MilepostError, SaveError, require
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.storage import Location

logger = Logger(__name__)


class Destinations:
    """A writer's directory, mirror and nodes' disks, from `open` until `release`.

    Every rank has one, but only rank 0's has an `owner` and a mirror. All ranks call the methods
    that take `ranks` together.
    """

    def __init__(self, root: Location, mirror: MirrorTarget | None) -> None:
        self.root = root
        self.owner: DirectoryOwner | None = None
        self.nodes = Nodes(root)
        self._target = mirror
        self._mirror: Mirror | None = None
        self._history: History | None = None

    def open(self, ranks: Ranks, keep: Keep, label: str) -> None:
        """Takes the directory and the mirror, and fetches whatever a resume needs from that.

        Raises LockedError if either has another writer, and SaveError if one can't be opened.
        """

        def own() -> str:
            try:
                self.owner = DirectoryOwner(self.root, keep, label)
                self.owner.take_stock()
                self._history = History(self.root)
            except OSError as error:
                raise SaveError(f"{self.root} can't be opened for saving: {error}") from error
            return self.owner.opening

        def follow() -> None:
            assert self.owner and self._history and self._target
            self._mirror = Mirror(self._history, self.owner, self._target, keep, label)

        self.nodes.find_disks(ranks, ranks.on_rank_zero(own))
        if self._target:
            ranks.on_rank_zero(follow)

    def restore(
        self, ranks: Ranks, restore: Callable[[Checkpoint], None], only: int | None
    ) -> Checkpoint | None:
        """Calls `restore` on the newest intact checkpoint, and returns that, or None for none.

        With `only`, it restores that step, and sets the later ones aside.
        """
        if not self._target:
            self.nodes.require_shared_directory(ranks)
        forget = self.owner.forget if self.owner else lambda _: None
        found = restore_newest(self.root, ranks, restore, forget, self._mirror, self.nodes, only)
        step = found.step if found else None

        def note_resume() -> None:
            assert self.owner
            held = [*self.owner.saves(), *(self._mirror.spares() if self._mirror else ())]
            slim = [save.step for save in held if not save.is_resumable]
            # The steps of slim checkpoints that were passed over are about to be trained again.
            if step is not None and (only is not None or max(slim, default=0) > step):
                self.abandon_after(step)
            self.owner.note_resume(step)

        ranks.on_rank_zero(note_resume)
        self.nodes.warn_of_later_step(step)
        return found

    def before_publishing(self, prepare: Callable[[], None]) -> None:
        """Calls `prepare`, and at this writer's first save adds its turn to the history.

        The turn matters without a mirror too, since the directory may have one again, or be one.
        """
        prepare()
        if self.owner and self._history and self._history.awaits_first_save:
            with self._changing_history():
                self._history.note_first_save(self.owner.saves())

    def after_save(self) -> None:
        """Has the mirror, if any, start sending the new checkpoint."""
        if self._mirror:
            self._mirror.wake()

    def checkpoints_among(self, given: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Returns `given` as a list. Raises UsageError unless all are this writer's checkpoints."""
        found = list(given) if isinstance(given, Iterable) else [None]
        paths = [self.root.path, self.nodes.writing_root.path, self.nodes.reading_root.path]
        paths += [self._target.checkpoints.path] if self._target else []
        own = [c for c in found if isinstance(c, Checkpoint) and c.location.parent.path in paths]
        require(
            len(own) == len(found),
            f"retire takes a list of checkpoints in {self.root}, as from milepost.checkpoints().",
        )
        return own

    def retire(self, save_ids: set[str]) -> None:
        """Deletes these saves, here and in the mirror. It does nothing except on rank 0."""
        if self.owner and self._history:
            with self._changing_history():
                self._history.note_retirement(self.owner.saves(), save_ids)
                self.owner.retire(save_ids)
        if self._mirror and save_ids:
            self._mirror.sync_retirement()

    def abandon_after(self, step: int) -> None:
        """Sets the later checkpoints aside, here and in the mirror. Only rank 0 calls it."""
        assert self.owner and self._history
        with self._changing_history():
            self._history.note_return(self.owner.saves(), step)
            self.owner.abandon_after(step)
        if self._mirror:
            self._mirror.sync_retirement()

    def _changing_history(self) -> AbstractContextManager[object]:
        return self._mirror.local_changes if self._mirror else nullcontext()

    def close_mirror(self, outcome: WriterState) -> None:
        """Closes any mirror, as `Mirror.close` does."""
        if self._mirror:
            self._mirror.close(outcome)

    def wait_for_mirror_together(self, ranks: Ranks) -> None:
        """Has the other ranks wait, within the mirror's limit, until rank 0 has closed it.

        After a signal, a launcher ends all ranks soon after any one of them has exited.
        """
        if self._target and ranks.size > 1 and not ranks.lost_touch:
            with suppress(MilepostError, TimeoutError):
                await_all = ranks.start_reducing([0], "SUM")
                if not ranks.is_rank_zero:
                    start_call(await_all).result(limit())

    def release(self, outcome: WriterState) -> None:
        """Records how the writer has ended and frees the directory, or raises SaveError."""
        self.nodes.close()
        try:
            if self.owner:
                self.owner.release(outcome)
        except OSError as error:
            raise SaveError(
                f"The writer's end couldn't be recorded in {self.root}, so followers will take it "
                f"for dead: {error}"
            ) from error

    def abandon(self, outcome: WriterState) -> None:
        """Closes the mirror and frees the directory, where there is no caller to raise to."""
        try:
            self.close_mirror(outcome)
        except SaveError as error:
            logger.failure("%s", error)
        with suppress(SaveError):
            self.release(outcome)
