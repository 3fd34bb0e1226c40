"""The side of a Checkpointer that touches the directory. Only the first rank locks and deletes."""

import errno
import logging
from collections.abc import Callable, Collection
from contextlib import suppress

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory.ownership import Ownership, WriterState
from milepost.checkpoint.directory.retention import Retention, entry_of
from milepost.checkpoint.policy import Keep
from milepost.checkpoint.save.commit import Save, commit
from milepost.checkpoint.save.staging import Buffer
from milepost.distributed import Ranks
from milepost.errors import LockedError, MilepostError, SaveError
from milepost.storage import Location

logger = logging.getLogger(__name__)


class Writer:
    def __init__(self, root: Location, keep: Keep, label: str, ranks: Ranks) -> None:
        self.root = root
        self.ranks = ranks
        self.buffer = Buffer(ranks.rank, ranks.size)
        self._keep = keep
        self._ownership: Ownership | None = None
        self._retention: Retention | None = None
        self._last_step: int | None = None
        self._size_checked = 0
        try:
            ranks.on_first(lambda: self._open(label))
        except BaseException:
            with suppress(SaveError):
                self.release("failed")
            raise

    def _open(self, label: str) -> None:
        try:
            self._ownership = Ownership(self.root, self._keep, label)
            self._retention = Retention(self.root, self._keep, self._ownership.check)
        except OSError as error:
            raise SaveError(f"{self.root} can't be opened for saving: {error}") from error

    def write(self, save: Save) -> Checkpoint:
        """Returns once the checkpoint is durable on every rank."""
        try:
            checkpoint = commit(save, self.root, self.buffer, self.ranks, self._check_lock)
        except BaseException as error:
            # A rank that is out of touch may still be writing, and its files need their mark.
            if self._retention and not self.ranks.lost_touch:
                with suppress(OSError, MilepostError):  # The next writer clears what stays.
                    self._retention.recheck(save.step)
            if not isinstance(error, Exception):
                raise
            raise self._explain(error, save) from error
        if self._retention and self._ownership:
            self._ownership.note_save(save.step)
            if self._last_step is None:
                self._warn_of_later_step(checkpoint, self._retention.newest_step)
            # Again where the state has grown, as with an optimizer's first step or a new stage.
            if checkpoint.nbytes > 1.5 * self._size_checked:
                self._size_checked = checkpoint.nbytes
                with suppress(OSError):
                    self._warn_of_room(checkpoint.nbytes)
            self._retention.add(entry_of(checkpoint.manifest))
        self._last_step = save.step
        return checkpoint

    def prune(self, *, thorough: bool = False) -> None:
        """Does nothing before this writer's first durable save, which may yet fail."""
        if self._retention and self._ownership and self._last_step is not None:
            try:
                self._retention.apply([self._last_step, self._ownership.pinned], thorough=thorough)
            except OSError as error:
                raise SaveError(
                    f"Step {self._last_step} is saved, but older checkpoints in {self.root} "
                    f"couldn't be deleted: {error}"
                ) from error

    def pin(self, step: int) -> None:
        if self._ownership:
            self._ownership.pin(step)

    def forget(self, step: int) -> None:
        if self._retention:
            self._retention.forget(step)

    def retire(self, save_ids: Collection[str]) -> None:
        self._last_step = None
        if self._retention:
            self._retention.retire(save_ids)

    def release(self, state: WriterState) -> None:
        self.buffer.release()
        try:
            if self._ownership:
                self._ownership.release(state)
        except OSError as error:
            raise SaveError(
                f"The writer's end couldn't be recorded in {self.root}, so followers will take it "
                f"for dead: {error}"
            ) from error

    @property
    def _check_lock(self) -> Callable[[], None]:
        return self._ownership.check if self._ownership else lambda: None

    def _explain(self, error: Exception, save: Save) -> MilepostError:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason = (
                f"the disk is full, and it needs {save.plan.buffer_size:,} bytes. Free some space, "
                "or keep fewer checkpoints."
            )
        else:
            reason = str(error) if isinstance(error, OSError | MilepostError) else repr(error)
        kind = LockedError if isinstance(error, LockedError) else SaveError
        return kind(f"Step {save.step} wasn't saved to {self.root}: {reason}")

    def _warn_of_later_step(self, checkpoint: Checkpoint, newest_step: int | None) -> None:
        if newest_step is not None and newest_step > checkpoint.step:
            logger.warning(
                "%s already holds the later step %d, which a resume would take rather than %d.",
                *(self.root, newest_step, checkpoint.step),
            )

    def _warn_of_room(self, nbytes: int) -> None:
        keep, free = self._keep, self.root.free_bytes()
        if free is None or not self._retention:
            return
        # A new checkpoint is whole before an old one goes, hence one more than the rules keep.
        most = (keep.last or 1) + keep.best + 1
        needed = nbytes * max(1, most - self._retention.count - 1)
        if needed > free:
            logger.warning(
                "%s has room for %s more bytes, but keeping %d checkpoints while writing another "
                "needs %s. Free some space, or keep fewer.",
                *(self.root, f"{free:,}", most - 1, f"{needed:,}"),
            )
