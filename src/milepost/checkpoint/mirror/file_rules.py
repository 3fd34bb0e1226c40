"""The rules by which a mirror carries the files that lie beside the checkpoints.

A directory declares its files as a list of rules, in `MirrorTarget.rules`, and `sync` calls them in
that order. Files go only up to the step of the mirror's newest checkpoint, and ahead of its
manifest, so the mirror always holds a run as a kill could have left it. What can be regenerated,
such as TensorBoard's events, is never carried.

The rules here need to know no format. `milepost.run.mirrored_run` adds those for the log, the score
journals and the exports, and has the declaration.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from milepost.checkpoint.checkpoint import checkpoint_at
from milepost.checkpoint.directory.view import DirectoryView
from milepost.checkpoint.mirror.transfer import copy_checkpoints
from milepost.checkpoint.policy import Keep
from milepost.errors import DamagedError, LockedError, VanishedError
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)

Check = Callable[[], None]
"""Raises once the work should stop. A rule calls it before each file or piece that it writes."""


class FileRule:
    """Carries some files between a directory and its mirror. Each method does nothing by default.

    Any but `close` may raise OSError, and must be safe to repeat after that or after a kill.
    """

    def fetch(self, step: int, check: Check) -> None:
        """Brings the files to a directory that is behind its mirror, whose newest step is `step`.

        It is called at the start, before any checkpoint is fetched.
        """

    def send(self, step: int | None, check: Check) -> None:
        """Sends what is new, up to the step that the mirror has or is about to have, if any."""

    def receive(self) -> int | None:
        """Brings what followers have added to the mirror, and returns its highest step, if any."""
        return None

    def on_heartbeat(self) -> None:
        """Is called at each heartbeat of the mirror's writer, on the heartbeat's thread."""

    def close(self) -> None:
        """Frees what is open, and forgets what is known of the mirror. It can be used again."""


class RecordRule(FileRule):
    """Carries small files that are only ever replaced whole, from one folder to its counterpart.

    `names` may have a `*`. With `once_a_step`, files that change all the time are sent only when
    the mirror gets a new step. A damaged JSON file never replaces the other side's.
    """

    def __init__(
        self, local: Location, mirror: Location, *names: str, once_a_step: bool = False
    ) -> None:
        self._local, self._mirror, self._names = local, mirror, names
        self._once_a_step = once_a_step
        self._step: int | None = None
        self._sent: dict[str, str] = {}
        """By name, the revision of each local file that the mirror has."""

    def fetch(self, step: int, check: Check) -> None:
        for name in self._names_in(self._mirror):
            with suppress(FileNotFoundError):
                _copy_record(self._mirror / name, self._local / name, check)

    def send(self, step: int | None, check: Check) -> None:
        if self._once_a_step and step == self._step:
            return
        for name in self._names_in(self._local):
            with suppress(FileNotFoundError):
                if self._sent.get(name) != (revision := (self._local / name).revision()):
                    _copy_record(self._local / name, self._mirror / name, check)
                    self._sent[name] = revision
        self._step = step

    def close(self) -> None:
        self._sent, self._step = {}, None

    def _names_in(self, folder: Location) -> Iterator[str]:
        """A name without a `*` needs no listing, and may be that of a missing file."""
        yield from (name for name in self._names if "*" not in name)
        patterns = [name for name in self._names if "*" in name]
        for name in folder.names() if patterns else ():
            if not name.startswith(".") and any(fnmatchcase(name, one) for one in patterns):
                yield name


def _copy_record(source: Location, target: Location, check: Check) -> None:
    data = source.read()
    check()  # After the read. Otherwise a roll-back could arrive as done before the mirror did it.
    if not source.name.endswith(".json") or source.read_record():
        target.parent.make_folder()
        target.write(data)


class CheckpointRule(FileRule):
    """Sends the new checkpoints of another folder, such as a run's exported ones."""

    def __init__(self, local: Location, mirror: Location) -> None:
        self._local, self._mirror = local, mirror
        self._sent: object = None
        """The steps that the folder had when the mirror was last brought up to date."""

    def send(self, step: int | None, check: Check) -> None:
        if step is None:
            return
        view = DirectoryView(self._local)
        version = [at for at in view.steps() if at <= step], view.newest_step()
        if version[0] and self._sent != version:
            with suppress(LockedError):  # Someone is writing there. The next pass tries again.
                self._copy_new(self._local, self._mirror, step, check)
                self._sent = version

    def close(self) -> None:
        self._sent = None

    @staticmethod
    def _copy_new(source: Location, target: Location, step: int, check: Check) -> set[int]:
        """Copies those up to `step` that are later than any in `target`. Returns the damaged."""
        damaged = set()
        view, newest = DirectoryView(source), DirectoryView(target).newest_step()
        for at in (at for at in view.steps() if (newest is None or newest < at) and at <= step):
            try:
                if found := checkpoint_at(source, at):
                    with suppress(VanishedError):
                        copy_checkpoints([found], target, view.keep() or Keep(last=None), check)
            except DamagedError as error:
                logger.trouble("%s It isn't copied to %s.", error, target)
                damaged.add(at)
        return damaged
