"""How readers keep checkpoints from being deleted.

A lease holds one checkpoint while it is being read. A follower is a process that reads each new
checkpoint, and one that wants them all registers, so that retention waits for it.

A reader writes its lease and then looks for a deletion's mark. A deleter writes its mark and then
looks for leases. Whatever the order, at least one of them sees the other.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.format import names
from milepost.errors import VanishedError
from milepost.log import Logger
from milepost.storage import Location
from milepost.storage.failures import is_read_only, lacks_room
from milepost.storage.heartbeat import Heartbeat, is_alive, timing

logger = Logger(__name__)


class Lease:
    """Keeps one checkpoint from being deleted or slimmed, by a file that a heartbeat renews.

    On a read-only or full disk, reading proceeds without that file. Checksums still guard every
    byte, and a reader whose checkpoint is deleted gets `VanishedError`.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._folder = checkpoint.location
        save_id = checkpoint.manifest.save_id
        self._file = self._folder / names.note_file("lease", save_id, names.new_id())
        self._mark = self._folder / names.note_file("unfinished", save_id)
        self._heartbeat = Heartbeat(self._file)

    def acquire(self) -> bool:
        """Takes the lease, and returns False where the checkpoint is gone.

        It first waits for a deletion or a slimming that is under way.
        """
        try:
            self._heartbeat.start()
        except FileNotFoundError:
            return False
        except OSError as error:
            if not (is_read_only(error) or lacks_room(error)):
                raise
        try:
            while is_alive(self._mark.read_record()) and self._checkpoint.is_current():
                time.sleep(self._folder.poll_seconds / 10)
            if self._checkpoint.refresh():
                return True
        except BaseException:
            self.release()
            raise
        self.release()
        with suppress(OSError):
            self._folder.remove_if_empty()  # Our lease may have kept the deleter from it.
        return False

    def release(self) -> None:
        """Gives the checkpoint back to retention. It is safe to call without holding the lease."""
        self._heartbeat.stop()
        with suppress(OSError):  # A lease that stays behind expires.
            self._file.remove()


@contextmanager
def leasing(checkpoint: Checkpoint) -> Iterator[None]:
    """Holds a lease during the block. Raises VanishedError where the checkpoint is gone."""
    lease = Lease(checkpoint)
    if not lease.acquire():
        raise VanishedError(f"{checkpoint.location} has been deleted or saved again.")
    try:
        yield
    finally:
        lease.release()


def leased_saves(folder: Location, members: list[names.Member], *, repair: bool = True) -> set[str]:
    """Returns the ids of the saves among a folder's `members` that a live reader may hold.

    A damaged lease counts as a fresh one. With `repair`, it is also rewritten, so that it expires.
    """
    leased = set()
    for member in (member for member in members if member.kind == "lease"):
        file = folder / member.name
        record = file.read_record() or {}
        if not isinstance(record.get("expires"), int | float) and file.exists():
            record = {"expires": time.time() + timing()[1]}
            if repair:  # It then expires, unless its reader renews it.
                logger.trouble("%s is damaged, and holds its checkpoint for now.", file)
                file.write_record(record, durable=False)
        if is_alive(record):
            leased.add(member.save_id)
    return leased


def register_follower(root: Location, name: str, first_step: int = 0) -> None:
    """Has retention keep each checkpoint from `first_step` on, until this follower is done with it.

    A registration outlives its process, so that a restarted follower finds its backlog waiting.
    """
    names.check_follower_name(name)
    _registry(root).make_folder()
    (_registry(root) / f"{name}.json").write_record({"first_step": first_step})


def registered(
    root: Location, on_damage: Callable[[str], object] = lambda _: None
) -> dict[str, int]:
    """Returns each registered follower's first step, by its name.

    One whose record is damaged is taken to want them all, and `on_damage` gets a sentence on it.
    """
    followers = {}
    for name in filter(lambda name: name.endswith(".json"), _registry(root).names()):
        file = _registry(root) / name
        first_step = (file.read_record() or {}).get("first_step")
        if not isinstance(first_step, int):
            first_step = 0
            on_damage(f"{file} is damaged. That follower is owed every step until it starts again.")
        followers[name.removesuffix(".json")] = first_step
    return followers


def _registry(root: Location) -> Location:
    return names.store_of(root) / "followers"
