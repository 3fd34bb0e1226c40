"""Copies one checkpoint into another directory, in the order of a save: the manifest comes last.

Every chunk is checked against its checksum on the way, and a file that the target already has in an
earlier checkpoint is shared and not sent. Mirrors, forks and exports all copy in this way.
"""

import errno
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, newest_first
from milepost.checkpoint.directory import leases
from milepost.checkpoint.directory.keep_rules import Donors
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.removal import set_aside
from milepost.checkpoint.directory.repair import StoredFile, repair, repair_file, shared_files
from milepost.checkpoint.directory.writer_status import WriterState
from milepost.checkpoint.format import attached, chunks, names
from milepost.checkpoint.format import manifest as manifests
from milepost.checkpoint.format.manifest import File, Manifest, Sharing
from milepost.checkpoint.layouts.native import find_manifest
from milepost.checkpoint.mirror.history import History, read_turns, write_turns
from milepost.checkpoint.mirror.note_exchange import read_notes
from milepost.checkpoint.policy import Keep
from milepost.errors import DamagedError, MilepostError
from milepost.runtime.threads import for_each
from milepost.storage import Location

T = TypeVar("T")


class Receiver:
    """Copies checkpoints into the directory `root`, which `owner` holds.

    `check` is called at each chunk, and raises to cancel the copy. `before_publishing` gets the
    step once its tensors have arrived and its notes have been read.
    """

    def __init__(
        self,
        root: Location,
        owner: DirectoryOwner,
        check: Callable[[], None],
        before_publishing: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._root, self._owner, self._check_wanted = root, owner, check
        self._before_publishing = before_publishing
        self._trusted: set[tuple[str, str]] = set()
        """The content and origin of each steady file that this has written or checked."""

    def receive(self, source: Checkpoint) -> Checkpoint:
        """Copies a checkpoint, and returns the copy. A failed copy leaves nothing behind.

        A DamagedError or a VanishedError is about the source. A shared file that is damaged there
        is first repaired, from a twin in either directory.
        """
        with leases.leasing(source):
            try:
                return self._copy_or_clear(source)
            except DamagedError:
                if not repair(source, next(newest_first(self._root), None)):
                    raise
            return self._copy_or_clear(source)

    def _copy_or_clear(self, source: Checkpoint) -> Checkpoint:
        try:
            with source.reading():
                return self._copy(source)
        except BaseException:
            with suppress(OSError, MilepostError):  # The next writer clears what stays.
                self._owner.clear_failed_save(source.step)
            raise

    def _copy(self, source: Checkpoint) -> Checkpoint:
        manifest, folder = source.manifest, self._root / names.folder_name(source.step)
        original = manifest.location.read(manifests.MAX_BYTES)
        now = manifests.decode(original, manifest.location)
        if (now.save_id, now.dropped) != (manifest.save_id, manifest.dropped):
            raise manifest.damaged("it has been replaced")
        mark = folder / names.note_file("unfinished", manifest.save_id)
        files = self._copy_files(source, folder, self._open_folder(folder, mark, manifest))
        notes = read_notes(source.location, manifest.save_id)
        self._before_publishing(manifest.step)
        for name, data in notes.items():
            (folder / name).write(data)
        fields = manifests.unseal(original)
        # Which files are shared differs from place to place, and a user may have deleted an item.
        entries = fields["files"]
        fields["files"] = {k: v | files[k].entry() for k, v in entries.items() if k in files}
        fields |= manifest.item_fields() if "items" in fields else {}
        data = manifests.seal(fields)
        folder.sync()
        self._owner.check_lock()
        self._check_wanted()
        if manifest.items and isinstance(replaced := find_manifest(folder), Manifest):
            attached.move_all_home(replaced)
        (folder / names.MANIFEST).write(data)
        copy = manifests.decode(data, folder / names.MANIFEST)
        # In a bucket a move is a second copy, which isn't worth it for a host's large files.
        if isinstance(folder.path, Path) or not copy.is_hosted:
            self._owner.move_out(copy, copy.items)
        mark.remove()
        return Checkpoint.of(folder, copy)

    def _open_folder(self, folder: Location, mark: Location, manifest: Manifest) -> dict[str, File]:
        """Returns the files that are there already, where a slim copy is being made whole."""
        self._owner.check_lock()
        held: dict[str, File] = {}
        if folder.is_link():
            folder.remove()
        found = find_manifest(folder)
        same = found if isinstance(found, Manifest) and found.save_id == manifest.save_id else None
        if same and same.dropped and not manifest.dropped:
            held = dict(same.files)
            attached.move_all_home(same)
        elif same or isinstance(found, DamagedError):  # Only a damaged copy is copied again.
            set_aside(folder)
            self._owner.forget(manifest.step)
        folder.make_folder()
        mark.touch()
        folder.sync()
        coming = {file.name for label, file in manifest.files.items() if label not in held}
        for name in coming.intersection(folder.names()) - set(manifest.items):
            (folder / name).remove()
        return held

    def _copy_files(
        self, source: Checkpoint, folder: Location, files: dict[str, File]
    ) -> dict[str, File]:
        """Adds to `files`, by label, each of the source's that it lacks."""
        manifest, donors = source.manifest, Donors([], None)
        if any(file.sharing for file in manifest.files.values()):
            donors = self._owner.donors_for(manifest.step, manifest.scores)
        apart = {_identity(earlier.sharing) for earlier in self._shared_at(donors.apart_from)}
        offered: dict[str, list[StoredFile]] = {}
        for step in donors.steps:
            for earlier in self._shared_at(step):
                if _identity(earlier.sharing) not in apart:
                    offered.setdefault(earlier.sharing.content, []).append(earlier)
        must_check = donors.are_last_copies or donors.is_kept_for_good

        def copy(label: str) -> None:
            file, sharing = manifest.files[label], None
            original, target = StoredFile(source.location, file), folder / file.name
            if file.is_attached:
                target = folder / names.home_name(manifest.save_id) / file.name
                target.parent.make_folder()
                target.remove()
            for earlier in offered.get(file.sharing.content, ()) if file.sharing else ():
                sharing = sharing or self._share(earlier, original, target, must_check)
            if not sharing:
                self._send(original, target)
            if file.is_attached:
                target.parent.sync()
            if file.sharing and not sharing:
                sharing = Sharing(file.sharing.content, manifest.save_id, target.revision(), 0)
                self._trusted.add(_identity(sharing))
            files[label] = file._replace(sharing=sharing)

        # Small files are copied in parallel, and so are the chunks of a large one.
        coming = [label for label in manifest.files if label not in files]
        small = [label for label in coming if len(manifest.files[label].checksums) == 1]
        self._in_parallel(small, copy, source.location)
        for label in coming:
            if label not in files:
                copy(label)
        return files

    def _shared_at(self, step: int | None) -> list[StoredFile]:
        return [] if step is None else shared_files(checkpoint_at(self._root, step))

    def _share(
        self, earlier: StoredFile, original: StoredFile, target: Location, must_check: bool
    ) -> Sharing | None:
        """Links `target` to the earlier file, or returns None if that won't do.

        The file is checked as often as a save would check it, and any damage in it is repaired from
        the original.
        """
        if earlier.file.checksums != original.file.checksums:
            return None
        if not earlier.is_untouched():
            repair_file(earlier, [original])
            return None
        identity = _identity(earlier.sharing)

        def verify() -> None:
            self._trusted.discard(identity)
            self._verify(target.parent, original.file)
            self._trusted.add(identity)

        must_check |= identity not in self._trusted
        try:
            return earlier.link_to(target, verify, must_check=must_check)
        except DamagedError:
            repair_file(earlier, [original])
        except OSError:
            pass  # The file is sent instead, which shows any trouble that lasts.
        return None

    def _verify(self, folder: Location, file: File) -> None:
        reader, scratch = chunks.Files(folder, {"": file}), chunks.Scratch()
        self._in_parallel(
            range(len(file.checksums)),
            lambda index: reader.read_chunks({"": [index]}, lambda *_: None, scratch),
            folder,
        )

    def _send(self, original: StoredFile, target: Location) -> None:
        """Copies a file, and checks each chunk against its checksum on the way."""
        if not original.file.size:
            target.touch()
            return
        original.copy_to(target, partial(self._in_parallel, source=original.folder))
        with closing(target.open_reader()) as written:
            if written.size != original.file.size:
                raise OSError(errno.EIO, f"{target} arrived with the wrong size")

    def _in_parallel(
        self, items: Iterable[T], action: Callable[[T], object], source: Location
    ) -> None:
        def act(item: T) -> None:
            self._check_wanted()
            action(item)

        # The threads are daemons, so that a hung mirror can't hold up an exit.
        for_each(items, act, max(source.parallelism, self._root.parallelism), daemon=True)


def copy_checkpoints(
    found: Iterable[Checkpoint],
    target: Location,
    keep: Keep,
    check: Callable[[], None] = lambda: None,
    outcome: WriterState = "finished",
) -> None:
    """Copies checkpoints into a directory that has no writer, and then applies `keep` there.

    `check` raises to cancel, and `outcome` is what the target's followers are told. Copies from a
    run that has a mirror begin a history of their own, so that they can't take that mirror. Raises
    LockedError if the target has a writer, and otherwise as `Receiver.receive` does.
    """
    owner = DirectoryOwner(target, keep, "copy")
    try:
        owner.take_stock()
        receiver = Receiver(target, owner, check)
        for checkpoint in found:
            if read_turns(checkpoint.location.parent) and not read_turns(target):
                write_turns(target, [History(target).new_turn()])
            owner.note_save(receiver.receive(checkpoint))
        owner.prune()
    finally:
        owner.release(outcome)


def _identity(sharing: Sharing) -> tuple[str, str]:
    return sharing.content, sharing.origin
