"""Finds and moves the files in other tools' formats that a checkpoint has *attached*.

A trainer's `checkpoint-500` folder, Lightning's `last.ckpt` and a model's `config.json` are each
an *item*: a file or a folder that other tools look for by name. An item is written at *home*, in a
folder that has the save's id in its name, and is *moved out* to that name once the manifest exists.
It is moved home again before its checkpoint is deleted or its name is needed. So no tool sees it
half written or half deleted, and a kill leaves it whole in one of the two places.
"""

from __future__ import annotations

from contextlib import closing, suppress

from milepost.checkpoint.format import names
from milepost.checkpoint.format.chunks import allocate
from milepost.checkpoint.format.manifest import File, Manifest, checksum
from milepost.storage import ALIGNMENT, BulkReader, Location

STALE_PREFIX = "replaced-"
"""Starts the name of another program's folder that lay where an item had to go."""


def place_of(manifest: Manifest, item: str) -> Location:
    """Returns where an item lies now."""
    home, out = manifest.places_of(item)
    return home if home.exists() else out


def main_place(manifest: Manifest) -> Location | None:
    """Returns the item that users know the checkpoint by, if a host's trainer has named one."""
    places = [place_of(manifest, item) for item in manifest.items if manifest.is_hosted]
    moved_out = (
        place for place in places if not str(place.path).startswith(str(manifest.home.path))
    )
    return next(moved_out, next(iter(places), None))


def files_of(manifest: Manifest, item: str) -> dict[str, File]:
    """Returns the files that make up an item, by label."""
    return {
        label: file
        for label, file in manifest.files.items()
        if file.is_attached and f"{file.name}/".startswith(f"{item}/")
    }


def without_lost_items(manifest: Manifest) -> Manifest | None:
    """Leaves out the items that a user has deleted, renamed or overwritten, as a host allows.

    The result is None if the checkpoint has gone with them.
    """
    lost = [item for item in manifest.items if manifest.is_hosted and _is_lost(manifest, item)]
    if not lost:
        return manifest
    gone = {label: file for item in lost for label, file in files_of(manifest, item).items()}
    if any(file.name not in lost for file in gone.values()):  # A folder is a whole checkpoint.
        return None
    needed = manifest.labels_with_tensors() & gone.keys()
    rest = manifest.without_items(lost, gone)
    return None if rest.holds_tensors_in(needed) else rest


def _is_lost(manifest: Manifest, item: str) -> bool:
    home, out = manifest.places_of(item)
    if home.exists():
        return False
    # The writer may have moved it home between the two looks.
    return not (_is_ours(manifest, item, out) or home.exists())


def _is_ours(manifest: Manifest, item: str, place: Location) -> bool:
    """A file counts as another's if both of its ends differ. Damage seldom reaches both."""
    file = next((one for one in manifest.files.values() if one.name == item), None)
    if file is None or not manifest.is_hosted:
        return place.exists()
    try:
        with closing(place.open_reader()) as reader:
            ends = checksum_of_ends(reader)
    except (FileNotFoundError, NotADirectoryError):
        return False
    is_cut = reader.size < min(file.size, ALIGNMENT)
    return is_cut or any(map(str.__eq__, ends.split(), file.header_checksum.split()))


def checksum_of_ends(reader: BulkReader) -> str:
    """Returns the checksums of a file's first and last few thousand bytes, with a space between."""
    memory, sums = memoryview(allocate(2 * ALIGNMENT)), list[str]()
    last = max(0, reader.size - ALIGNMENT) // ALIGNMENT * ALIGNMENT
    for start, size in ((0, ALIGNMENT), (last, 2 * ALIGNMENT)):
        data = memory[: reader.read_into(start, memory[:size])]
        half = min(len(data), reader.size // 2)
        sums.append(checksum(data[len(data) - half :] if sums else data[:half]))
    return " ".join(sums)


def move_out(home: Location, out: Location) -> None:
    """Gives an item its name, in place of any file there. A folder there is set aside."""
    if out.names() and not out.is_link():
        out.move_to(out.parent / f"{STALE_PREFIX}{out.name}-{names.new_id()[:8]}")
    elif out.is_link():
        out.remove()
    out.parent.make_folder()
    home.move_to(out)


def move_home(manifest: Manifest, item: str, *, is_replaced: bool = False) -> None:
    """Takes an item back from its name. One that `is_replaced` next keeps that name meanwhile."""
    home, out = manifest.places_of(item)
    if home.exists() or not _is_ours(manifest, item, out):
        return
    home.parent.make_folder()
    if is_replaced and not out.names():
        with suppress(OSError):  # The file system may have no hard links.
            out.share_as(home)
            home.parent.sync()
            return
    with suppress(FileNotFoundError):
        out.move_to(home)


def move_all_home(manifest: Manifest) -> None:
    """Takes all of a checkpoint's items back, before its folder is deleted or moved."""
    for item in manifest.items:
        move_home(manifest, item)
