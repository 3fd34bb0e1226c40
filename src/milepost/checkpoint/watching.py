"""Follows a directory from another process, and yields each new checkpoint.

`watch` is for users, and evaluators stand on `Watcher`. In a directory of Milepost's, the writer's
status tells when the run is over, and a lease keeps each checkpoint while it is in use. Another
trainer's output folder has neither, and `layouts.discovery.OutputFolder` tells what is whole there.
Either way, a checkpoint's layout stores its scores and marks.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress

from milepost.checkpoint import resolver
from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at
from milepost.checkpoint.directory import leases, owner, writer_status
from milepost.checkpoint.directory.leases import Lease
from milepost.checkpoint.directory.writer_status import WriterStatus
from milepost.checkpoint.format import names
from milepost.checkpoint.layouts.discovery import OutputFolder, foreign_saves_at
from milepost.errors import (
    WAITING_LOGGER,
    MilepostError,
    VanishedError,
    first_few,
    require_count,
    require_positive,
)
from milepost.log import Logger
from milepost.storage import Location, Place, locate
from milepost.storage.failures import is_read_only, lacks_room
from milepost.storage.heartbeat import describe_process
from milepost.storage.retry import retrying

logger, waiting_logger = Logger(__name__), Logger(WAITING_LOGGER)

_WAITING = {
    "absent": "no trainer has started yet",
    "foreign": "another tool's trainer saves there, and hasn't said that it has finished",
    "expected": "the trainer is starting",
    "running": "the trainer is running",
    "stopped": "the trainer was stopped before the end, and may be started again",
    "failed": "the trainer failed, and may be started again",
    "dead": "the trainer ({process}) has died, and may be started again",
    "unknown": "its writer's status is damaged",
}
_RECHECKED = 10
"""How many finished checkpoints each look visits again, in turn, in case one was saved anew."""


def watch(
    directory: Place,
    name: str | None = None,
    *,
    all_checkpoints: bool = True,
    first_step: int = 0,
    once: bool = False,
    timeout: float | None = None,
) -> Generator[Checkpoint, None, None]:
    """Yields checkpoints as they appear, oldest first, until the writer has finished.

    Each is safe from deletion while the loop's body runs, and counts as done when the loop asks for
    the next.

    Args:
        directory: A directory of checkpoints, a run, or one checkpoint. It may also be another
            trainer's output folder, where nothing can be kept from deletion.
        name: Remembers under this name what is done, across restarts. With `all_checkpoints`,
            retention then keeps checkpoints for this follower, even while it is down.
        all_checkpoints: If False, takes only the newest checkpoint each time.
        first_step: Skips earlier steps.
        once: Ends after what is there, without waiting for more.
        timeout: The most seconds to wait for a new checkpoint. None waits without end.

    Returns:
        A generator of the checkpoints. One with a damaged manifest is skipped, with a warning.

    Raises:
        UsageError: An argument isn't valid.
        MilepostError: No new checkpoint came within `timeout`.
    """
    return Watcher(directory, name, all_checkpoints=all_checkpoints, first_step=first_step).follow(
        once=once, timeout=timeout
    )


class Watcher:
    """One follower's progress through a directory. `watch` explains the arguments that it shares.

    `on_damage` gets each checkpoint whose manifest is damaged, in place of the warning.
    `has_results` can overrule a checkpoint's mark, for a follower that has lost what it made.
    """

    def __init__(
        self,
        directory: Place,
        name: str | None,
        *,
        all_checkpoints: bool,
        first_step: int = 0,
        on_damage: Callable[[Checkpoint], None] | None = None,
        has_results: Callable[[Checkpoint], bool] = lambda _: True,
    ) -> None:
        require_count("first_step", first_step, least=0)
        if name is not None:
            names.check_follower_name(name)
        self._place = locate(directory)
        self._name = name
        self._all = all_checkpoints
        self._first_step = first_step
        self._on_damage = on_damage or _warn_of_damage
        self._has_results = has_results
        self._done: set[tuple[int, str | None]] = set()
        self._seen: dict[int, tuple[list[str], Checkpoint | None]] = {}
        self._settled: dict[int, list[str]] = {}
        """The listing of each checkpoint that needs no more work, the longest unvisited first."""
        self._read_history: dict[str, tuple[bytes, bytes]] = {}
        self._has_foreign = False
        self._read_only = False
        self._unwritten: deque[Callable[[], None]] = deque()
        """What a full disk hasn't taken yet, in order, so that no mark comes before its scores."""
        self._reason = ""
        self._is_one = retrying(
            lambda: resolver.is_one_checkpoint(self._place, prefer_weights=False)
        )
        self._root = self._place
        if not self._is_one:
            self._use_root(retrying(lambda: resolver.directory_of(self._place)))

    def follow(
        self,
        *,
        once: bool = False,
        timeout: float | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Generator[Checkpoint, None, None]:
        """Yields checkpoints as `watch` does, and also ends once `should_stop` returns True."""
        require_positive("timeout", timeout, optional=True)
        if self._is_one:
            yield from self._yield_the_one()
            return
        idle_since = time.monotonic()
        while not should_stop():
            started = time.monotonic()
            self._write_held()
            state, status, pending = retrying(lambda: self._look(once))
            pause = max(self._root.poll_seconds, 10 * (time.monotonic() - started))
            for checkpoint in pending:
                yield from self._yield_leased(checkpoint)
                idle_since = time.monotonic()
                if should_stop():
                    return
            if once or (not pending and state == "finished"):
                if status or not self._has_foreign:
                    self._sweep()
                if state == "absent":
                    self._warn_of_places_below()
                return
            if not pending:
                reason = _WAITING.get(state, state).format(process=describe_process(dict(status)))
                if state == "absent" and reason != self._reason:
                    self._warn_of_places_below()
                self._log_waiting(reason, alarming=state in ("dead", "failed", "unknown"))
                if timeout is not None and time.monotonic() - idle_since > timeout:
                    raise MilepostError(
                        f"No new checkpoint came to {self._root} in {timeout:g} s: {reason}."
                    )
                time.sleep(min(pause, timeout or pause))

    def is_done(self, checkpoint: Checkpoint, listing: list[str] | None = None) -> bool:
        """Whether this follower has finished with a checkpoint, now or before a restart.

        `listing` is the checkpoint's folder, where the caller has just listed that.
        """
        if (checkpoint.step, checkpoint.save_id) in self._done:
            return True
        if not self._name or not checkpoint.save_id:
            return False
        is_marked = checkpoint.layout.is_done(self._name, self._root, listing)
        return is_marked and self._has_results(checkpoint)

    def mark_done(self, checkpoint: Checkpoint) -> None:
        """Notes that a checkpoint needs no more work: on disk too, if the follower has a name."""
        if (checkpoint.step, checkpoint.save_id) in self._done:
            return
        if (name := self._name) and checkpoint.save_id:
            with suppress(FileNotFoundError):
                self._write(lambda: checkpoint.layout.mark_done(name, self._root))
        self._done.add((checkpoint.step, checkpoint.save_id))

    def write_scores(self, checkpoint: Checkpoint, scores: dict[str, float]) -> None:
        """Stores a checkpoint's scores under the follower's name, if it has one."""
        if name := self._name:
            self._write(lambda: checkpoint.layout.write_scores(name, scores, self._root))

    def _use_root(self, root: Location) -> None:
        self._root, self._output = root, OutputFolder(names.above_shelf(root))
        if (name := self._name) and self._all:
            self._write(lambda: leases.register_follower(root, name, self._first_step))

    def _look(self, once: bool) -> tuple[str, WriterStatus, list[Checkpoint]]:
        """The writer's state and status, and what there is to do."""
        # Read before listing, so that "finished" vouches for what the listing holds.
        status = writer_status.read_status(self._root)
        # Started before its trainer, it can't know yet whether that will save in a subfolder.
        may_move = self._root is self._place and not (status or self._done)
        may_move |= bool(status) and names.shelf_of(self._root) is not self._root
        if may_move and (inner := resolver.directory_of(self._place)) is not self._place:
            self._use_root(inner)
            status = writer_status.read_status(self._root)
        state: str = writer_status.writer_state(status)
        if self._is_another_trainers(state):
            state, pending = self._foreign_pending(once)
        else:
            pending = self._pending(thorough=once or state == "finished")
        return state, status, pending

    def _is_wanted(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.step >= self._first_step and not self.is_done(checkpoint)

    def _yield_the_one(self) -> Generator[Checkpoint, None, None]:
        checkpoint = resolver.resolve(self._place)
        if checkpoint.is_foreign:
            yield checkpoint
        elif self._is_wanted(checkpoint):
            yield from self._yield_leased(checkpoint)

    def _yield_leased(self, checkpoint: Checkpoint) -> Generator[Checkpoint, None, None]:
        if checkpoint.save_id is None:
            self._on_damage(checkpoint)
            self.mark_done(checkpoint)
            return
        if checkpoint.is_foreign:
            yield checkpoint
            # One that has gone unread may come back, or have a twin under another name.
            if checkpoint.is_current():
                self.mark_done(checkpoint)
            return
        if not retrying((lease := Lease(checkpoint)).acquire):
            self._seen.pop(checkpoint.step, None)
            return
        checkpoint.read_history = self._read_history
        try:
            yield checkpoint
            self.mark_done(checkpoint)
        finally:
            lease.release()

    def _pending(self, *, thorough: bool) -> list[Checkpoint]:
        """The checkpoints of a Milepost directory that aren't done, oldest first.

        A trainer that goes back saves its newest steps again. So this lists each folder from the
        newest to the first that is done and unchanged. Of the older done ones it lists only a few
        in turn, unless it is to be `thorough`.
        """
        steps = {step for step in names.steps_in(self._root.names()) if step >= self._first_step}
        self._seen = {step: seen for step, seen in self._seen.items() if step in steps}
        for step in self._settled.keys() - steps:
            del self._settled[step]
        due = set(itertools.islice(self._settled, _RECHECKED))
        pending, may_skip = [], False
        for step in sorted(steps, reverse=True):
            if may_skip and step in self._settled and step not in due:
                continue
            listing = (self._root / names.folder_name(step)).names()
            if self._settled.pop(step, None) == listing:
                self._settled[step], may_skip = listing, not thorough
            elif (checkpoint := self._checkpoint_at(step, listing)) is None:
                continue
            elif self.is_done(checkpoint, listing):
                self._settled[step] = self._seen.pop(step)[0]
            else:
                pending.append(checkpoint)
            if not self._all:
                break
        return pending[::-1]

    def _checkpoint_at(self, step: int, listing: list[str]) -> Checkpoint | None:
        if step not in self._seen or self._seen[step][0] != listing:
            self._seen[step] = listing, checkpoint_at(self._root, step)
        return self._seen[step][1]

    def _is_another_trainers(self, state: str) -> bool:
        """Whether another trainer saves here, even if a writer of ours has left without a save."""
        if state in ("running", "expected") or names.steps_in(self._root.names()):
            return False
        return state == "absent" or bool(foreign_saves_at(names.above_shelf(self._root)))

    def _foreign_pending(self, once: bool) -> tuple[str, list[Checkpoint]]:
        """Another trainer's state, as far as its folder shows it, and its pending saves."""
        has_finished = self._output.has_finished()
        saves = self._output.whole_saves(is_last_look=once or has_finished)
        self._has_foreign |= bool(saves) or has_finished
        found = map(Checkpoint.over, saves if self._all else saves[-1:])
        pending = list(filter(self._is_wanted, found))
        return "finished" if has_finished else "foreign" if self._has_foreign else "absent", pending

    def _sweep(self) -> None:
        """Deletes what a finished writer kept only for its followers, since nobody else will."""

        def sweep() -> None:
            while not owner.sweep(self._root, self._name):
                time.sleep(self._root.poll_seconds)

        self._write(sweep)

    def _write(self, action: Callable[[], None]) -> None:
        """Runs an action that writes, or puts it off while the disk is full.

        Following is reading, so it continues where the directory is read-only or full.
        """
        if self._read_only:
            return
        if not self._write_held():
            self._unwritten.append(action)
        elif not self._try_writing(action):
            self._unwritten.append(action)
            logger.trouble(
                "%s is full. Scores and marks are written there once it has room, and otherwise "
                "those checkpoints stay unscored.",
                self._root,
            )

    def _write_held(self) -> bool:
        """Retries the writes that were put off. Returns True once none is left."""
        while self._unwritten:
            with suppress(FileNotFoundError, VanishedError):
                if not self._try_writing(self._unwritten[0]):
                    return False
            self._unwritten.popleft()
        return True

    def _try_writing(self, action: Callable[[], None]) -> bool:
        """Runs an action, and returns False if the disk is full."""
        try:
            retrying(action)
        except OSError as error:
            if lacks_room(error):
                return False
            if not is_read_only(error):
                raise
            self._read_only = True
            logger.notice(
                "%s is read-only, so checkpoints can't be held, scored or remembered there.",
                self._root,
            )
        return True

    def _warn_of_places_below(self) -> None:
        with suppress(OSError):
            if below := resolver.places_below(self._root):
                logger.notice(
                    "%s holds no checkpoint, but these do: %s. To follow one of them, name it.",
                    *(self._root, first_few([str(place) for place in below])),
                )

    def _log_waiting(self, reason: str, *, alarming: bool) -> None:
        if reason != self._reason:
            self._reason = reason
            if alarming:
                waiting_logger.trouble("Waiting for a checkpoint in %s: %s.", self._root, reason)
            else:
                waiting_logger.info("Waiting for a checkpoint in %s: %s.", self._root, reason)


def _warn_of_damage(checkpoint: Checkpoint) -> None:
    logger.trouble("%s has a damaged manifest, and is passed over.", checkpoint.location)
