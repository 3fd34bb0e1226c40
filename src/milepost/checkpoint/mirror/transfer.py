"""Copies one checkpoint into another directory, in the order of a save: the manifest comes last."""

import errno
import json
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import TypeVar

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, inspect
from milepost.checkpoint.directory import readers
from milepost.checkpoint.directory.keeping import Donors
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.removal import set_aside
from milepost.checkpoint.directory.writer_status import WriterState
from milepost.checkpoint.format import chunks, names
from milepost.checkpoint.format import manifest as manifests
from milepost.checkpoint.format.manifest import File, Manifest, Sharing
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.mirror.notes import read_notes
from milepost.checkpoint.policy import Keep
from milepost.checkpoint.save.sharing import CHECK_EVERY, Earlier
from milepost.errors import DamagedError, MilepostError
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)

T = TypeVar("T")


class Receiver:
    """A directory that takes copies. `carry_on` is asked at each chunk, and raises to give up.

    `before_publishing` gets the step, once its tensors are there and its notes have been read.
    """

    def __init__(
        self,
        root: Location,
        owner: DirectoryOwner,
        carry_on: Callable[[], None],
        before_publishing: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._root, self._owner, self._carry_on = root, owner, carry_on
        self._before_publishing = before_publishing
        self._trusted: set[tuple[str, str]] = set()
        """The content and origin of each steady file that this has written or checked."""

    def receive(self, source: Checkpoint) -> Checkpoint:
        """A DamagedError or a VanishedError is about the source."""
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
        if manifests.decode(original, manifest.location).save_id != manifest.save_id:
            raise manifest.damaged("it has been replaced")
        mark = folder / names.note_file("unfinished", manifest.save_id)
        self._open_folder(folder, mark, manifest)
        files = self._copy_files(source, folder)
        notes = read_notes(source.location, manifest.save_id)
        self._before_publishing(manifest.step)
        for name, data in notes.items():
            (folder / name).write(data)
        fields = json.loads(original)
        del fields["checksum"]
        for label, file in files.items():  # Which files are shared differs from place to place.
            fields["files"][label] |= file.entry()
        data = manifests.seal(fields)
        folder.sync()
        self._owner.check_lock()
        self._carry_on()
        (folder / names.MANIFEST).write(data)
        mark.remove()
        return Checkpoint.of(folder, manifests.decode(data, folder / names.MANIFEST))

    def _open_folder(self, folder: Location, mark: Location, manifest: Manifest) -> None:
        self._owner.check_lock()
        if folder.is_link():
            folder.remove()
        elif isinstance(found := inspect(folder), DamagedError) or (
            found and found.save_id == manifest.save_id  # Only a damaged copy is copied again.
        ):
            set_aside(folder)
            self._owner.forget(manifest.step)
        folder.make_folder()
        mark.touch()
        folder.sync()
        for name in {file.name for file in manifest.files.values()}.intersection(folder.names()):
            (folder / name).remove()

    def _copy_files(self, source: Checkpoint, folder: Location) -> dict[str, File]:
        manifest, files = source.manifest, dict[str, File]()
        donors = Donors([], None)
        if any(file.sharing for file in manifest.files.values()):
            donors = self._owner.donors_for(manifest.step, manifest.scores)
        apart = {_identity(earlier.sharing) for earlier in self._steady_files(donors.apart_from)}
        offered: dict[str, list[Earlier]] = {}
        for step in donors.steps:
            for earlier in self._steady_files(step):
                if _identity(earlier.sharing) not in apart:
                    offered.setdefault(earlier.sharing.content, []).append(earlier)

        def copy(label: str) -> None:
            file, sharing = manifest.files[label], None
            target = folder / file.name
            for earlier in offered.get(file.sharing.content, ()) if file.sharing else ():
                sharing = sharing or self._share(earlier, file, target, donors.are_last_copies)
            if not sharing:
                self._send(source.location, file, target)
            if file.sharing and not sharing:
                sharing = Sharing(file.sharing.content, manifest.save_id, target.revision(), 0)
                self._trusted.add(_identity(sharing))
            files[label] = file._replace(sharing=sharing)

        # Small files go side by side, and so do the chunks of a large one.
        small = [label for label, file in manifest.files.items() if len(file.checksums) == 1]
        self._in_parallel(small, copy, source.location)
        for label in manifest.files:
            if label not in files:
                copy(label)
        return files

    def _steady_files(self, step: int | None) -> list[Earlier]:
        found = None if step is None else checkpoint_at(self._root, step)
        if not found or not found.save_id:
            return []
        files = found.manifest.files.values()
        return [Earlier(found.step, found.location, file) for file in files if file.sharing]

    def _share(
        self, earlier: Earlier, file: File, target: Location, is_only_copy: bool
    ) -> Sharing | None:
        """None where that file won't do. It is checked as often as a save would check it."""
        if earlier.file.checksums != file.checksums or not earlier.is_untouched():
            return None
        identity, unchecked = _identity(earlier.sharing), earlier.sharing.unchecked + 1
        try:
            (earlier.folder / earlier.file.name).share_as(target)
            if is_only_copy or identity not in self._trusted or unchecked >= CHECK_EVERY:
                self._trusted.discard(identity)
                self._check(target.parent, file)
                self._trusted.add(identity)
                unchecked = 0
        except (OSError, DamagedError) as error:
            if isinstance(error, DamagedError):
                logger.warning(
                    "%s is damaged. Other checkpoints there may share it, and `milepost verify` "
                    "names them. This checkpoint's file is sent anew.",
                    earlier.folder / earlier.file.name,
                )
            target.remove()
            return None
        return earlier.sharing._replace(revision=target.revision(), unchecked=unchecked)

    def _check(self, folder: Location, file: File) -> None:
        reader, scratch = chunks.Files(folder, {"": file}), chunks.Scratch()
        self._in_parallel(
            range(len(file.checksums)),
            lambda index: reader.read_chunks({"": [index]}, lambda *_: None, scratch),
            folder,
        )

    def _send(self, folder: Location, file: File, target: Location) -> None:
        """Every chunk is held to its checksum on the way."""
        reader, scratch = chunks.Files(folder, {"": file}), chunks.Scratch()

        def send(start: int) -> None:
            # The target's chunks needn't be the source's: S3's grow with a very large file.
            stop = min(start + writer.chunk_size, file.size)
            with scratch.lent(stop - start) as memory:

                def take(_: str, index: int, data: memoryview) -> None:
                    first = index * file.chunk_size
                    piece, offset = (
                        data[max(0, start - first) : stop - first],
                        max(0, first - start),
                    )
                    memory[offset : offset + len(piece)] = piece

                for index in range(start // file.chunk_size, -(-stop // file.chunk_size)):
                    reader.read_chunks({"": [index]}, take, scratch)
                writer.write(start, memoryview(memory)[: aligned(stop - start)])

        with closing(target.open_writer(file.size)) as writer:
            self._in_parallel(range(0, file.size, writer.chunk_size), send, folder)
            writer.finish()
        with closing(target.open_reader()) as written:
            if written.size != file.size:
                raise OSError(errno.EIO, f"{target} arrived with the wrong size")

    def _in_parallel(
        self, items: Iterable[T], action: Callable[[T], object], source: Location
    ) -> None:
        """Unlike `for_each`, this uses daemons, so that a hung mirror can't hold up an exit."""
        waiting, failures = deque(items), list[BaseException]()

        def work() -> None:
            while not failures:
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                try:
                    self._carry_on()
                    action(item)
                except BaseException as error:
                    failures.append(error)

        helpers = []
        with suppress(RuntimeError):  # No thread starts while the interpreter exits.
            for _ in range(min(max(source.parallelism, self._root.parallelism), len(waiting)) - 1):
                (helper := threading.Thread(target=work, name="milepost-copy", daemon=True)).start()
                helpers.append(helper)
        work()
        for helper in helpers:
            helper.join()
        if failures:
            raise failures[0]


def copy_checkpoints(
    found: Iterable[Checkpoint],
    target: Location,
    keep: Keep,
    carry_on: Callable[[], None] = lambda: None,
    outcome: WriterState = "finished",
) -> None:
    """Into a directory with no standing writer, which then keeps what these rules say."""
    owner = DirectoryOwner(target, keep, "copy")
    try:
        owner.take_stock()
        receiver = Receiver(target, owner, carry_on)
        for checkpoint in found:
            with readers.leasing(checkpoint):
                owner.note_save(receiver.receive(checkpoint))
        owner.prune()
    finally:
        owner.release(outcome)


def _identity(sharing: Sharing) -> tuple[str, str]:
    return sharing.content, sharing.origin
