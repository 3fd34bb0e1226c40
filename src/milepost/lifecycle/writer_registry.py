"""Records which object in this process writes each directory, so that a new one can take over.

That is for notebooks, where running a cell again leaves the last Checkpointer or Trainer open.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable

from milepost.checkpoint import real_path
from milepost.errors import LockedError, UsageError
from milepost.storage import Location

_registry: weakref.WeakValueDictionary[tuple[int, str], Registration] = (
    weakref.WeakValueDictionary()
)


class Registration:
    """Enters a writer in the registry. `kind` names it in messages, and `leave` closes it.

    The writer enters this context for each call and for its own `with` block. Meanwhile it is busy,
    and can't be taken over.
    """

    def __init__(self, root: Location, kind: str, leave: Callable[[], None], ranks: int) -> None:
        self._root, self._kind, self._ranks = root, kind, ranks
        self._leave = weakref.WeakMethod(leave)  # A dropped writer must still free its directory.
        self._lock = threading.RLock()
        self._depth = 0
        self._user = threading.current_thread()
        self._is_taken = self._has_ended = False
        _registry[_key(root)] = self

    def __enter__(self) -> None:
        with self._lock:
            self.require_not_taken()
            self._depth, self._user = self._depth + 1, threading.current_thread()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth = max(0, self._depth - 1)

    def require_not_taken(self) -> None:
        """Raises UsageError if a newer writer has closed this one."""
        if self._is_taken:
            raise UsageError(
                f"This {self._kind} is closed, since a newer one has taken over {self._root}. Use "
                "that one."
            )

    def end(self) -> None:
        """Notes that the writer has closed."""
        self._has_ended = True

    def hand_over(self) -> None:
        """Closes the writer for a newer one. Raises LockedError if it may still be in use."""
        with self._lock:
            if self._has_ended or not (leave := self._leave()):
                return
            if objection := self._objection():
                raise LockedError(
                    f"{self._root} can't be taken over from this process's earlier {self._kind}, "
                    f"since that {objection}. Let it end and close it, or use another directory."
                )
            try:
                leave()
            except Exception as error:
                error.add_note(f"This came from closing the earlier {self._kind} of {self._root}.")
                raise
            finally:
                self._is_taken = self._has_ended

    def _objection(self) -> str | None:
        if self._depth:
            return "is busy, in a call or in its `with` block"
        # Between two calls, a loop on another thread looks no different from an idle one.
        if self._user.is_alive() and self._user is not threading.current_thread():
            return f"was last used by the thread {self._user.name}, which is still running"
        return "has several ranks, which must close it together" if self._ranks > 1 else None


def take_over_from_idle(root: Location) -> None:
    """Closes this process's writer of `root`, if it has one. Raises LockedError if that is busy."""
    if registration := _registry.get(_key(root)):
        registration.hand_over()


def _key(root: Location) -> tuple[int, str]:
    """With the process's id, since a forked process inherits objects that aren't its own."""
    return os.getpid(), real_path(root.path)
