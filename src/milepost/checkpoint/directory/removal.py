"""Deletes checkpoints and litter so that a crash at any point leaves no false sign of damage.

*Litter* is what an interrupted save or deletion leaves: the files of a save that no manifest names,
while its `unfinished` mark is there. Only the holder of the directory's lock calls these.

A deletion writes the mark, and gives up if it then finds a lease. It removes the manifest, then the
files, and the mark last, with a sync of the folder before each.
"""

from milepost.checkpoint.directory.leases import leased_saves
from milepost.checkpoint.format import attached, names, slim
from milepost.checkpoint.format.manifest import MAX_BYTES, Manifest, decode, read
from milepost.checkpoint.layouts.native import find_manifest
from milepost.errors import DamagedError
from milepost.storage import Location
from milepost.storage.heartbeat import stamp

ABANDONED_PREFIX = "abandoned-"
"""Starts the name of an intact checkpoint that was set aside when the run went back before it."""


def unpublish(
    folder: Location, save_id: str, *, despite_leases: bool = False, has_items: bool = True
) -> bool:
    """Removes a save's manifest, and so the checkpoint. `tidy` then removes its files.

    Returns False, and changes nothing, where a reader holds the save, unless `despite_leases`.
    A caller that knows it to have no attached files saves a read with `has_items`.
    """
    if folder.is_link():  # The checkpoint is another directory's.
        folder.remove()
        folder.parent.sync()
        return True
    try:
        members = _mark(folder, save_id, despite_leases)
    except FileNotFoundError:  # Someone has removed the folder by hand.
        return True
    if members is None:
        return False
    for replaced in {member.save_id for member in members} - {save_id}:
        (folder / names.note_file("unfinished", replaced)).touch()
    folder.sync()
    if has_items:
        _move_items_home(folder)
    (folder / names.MANIFEST).remove()
    if despite_leases:  # A retired save mustn't come back, and `tidy` may have to leave it.
        folder.sync()
    return True


def drop_optimizers(folder: Location, save_id: str) -> bool:
    """Makes a checkpoint slim, if it can be.

    The manifest is replaced in one step, so a kill leaves either the whole checkpoint, or the slim
    one and litter. Returns False where a reader holds the save, so that it is worth trying again.
    """
    file = folder / names.MANIFEST
    try:
        manifest = decode(data := file.read(MAX_BYTES), file)
    except (DamagedError, FileNotFoundError):
        return True
    parts = slim.optimizer_parts(manifest)
    is_ours = manifest.save_id == save_id and not folder.is_link()
    if is_ours and parts and (slimmed := slim.without_parts(data, parts)):
        remaining = decode(slimmed, file)  # A manifest that can't be read must replace nothing.
        if (members := _mark(folder, save_id)) is None:
            return False
        file.write(slimmed)
        for label in manifest.files.keys() - remaining.files.keys():
            for place in manifest.files[label].places:
                place.remove()
        for member in litter_among(members, remaining):
            if member.save_id == save_id:
                (folder / member.name).remove()
        (folder / names.note_file("unfinished", save_id)).remove()
    return True


def _mark(
    folder: Location, save_id: str, despite_leases: bool = False
) -> list[names.Member] | None:
    """Keeps new readers off a save, and lists its folder. None where a reader came first."""
    mark = folder / names.note_file("unfinished", save_id)
    if not despite_leases and save_id in leased_saves(folder, names.members(folder.names())):
        return None
    try:
        mark.write_record(stamp(), durable=False)
    except OSError:
        mark.touch()  # An empty file needs no space, and on a full disk deleting matters most.
    members = names.members(folder.names())
    if not despite_leases and save_id in leased_saves(folder, members):
        mark.remove()
        return None
    return members


def litter_among(members: list[names.Member], manifest: Manifest | None) -> list[names.Member]:
    """Returns the files that don't belong to the published save, or that slimming has dropped."""
    if manifest is None:
        return members
    needed = {file.name for file in manifest.files.values()}
    return [
        member
        for member in members
        if member.save_id != manifest.save_id
        or (member.kind == "tensors" and member.name not in needed)
    ]


def tidy(folder: Location) -> bool:
    """Clears a folder of all but the published save. False where a reader still holds some of that.

    A folder with a damaged manifest is left as it is, and one that ends up empty is removed.
    """
    found = find_manifest(folder)
    if isinstance(found, DamagedError) or folder.is_link():
        return True
    if not found and (folder / names.MANIFEST).exists():  # A user has deleted the host's files.
        unpublish(folder, read(folder).save_id, despite_leases=True, has_items=False)
    published = found.save_id if found else None
    members = names.members(folder.names())
    leased = leased_saves(folder, members)
    litter = litter_among(members, found)
    free = [member for member in litter if member.save_id not in leased]
    marks = [m for m in members if m.kind == "unfinished" and (m.save_id == published or m in free)]
    if marks or not published:
        folder.clear_partial_writes()
    if free or marks:
        # The manifest's change must be durable before the files that it named are removed.
        folder.sync()
    files = [member for member in free if member.kind != "unfinished"]
    for member in files:
        place = folder / member.name
        (place.remove_tree if member.kind == "attached" else place.remove)()
    if files and marks:
        folder.sync()
    for member in marks:
        (folder / member.name).remove()
    if not published:
        folder.remove_if_empty()
    return len(free) == len(litter)


def set_aside(folder: Location, prefix: str = names.DAMAGED_PREFIX) -> Location:
    """Moves a checkpoint out of the listing, whole, and returns where it now lies."""
    target = folder.parent / f"{prefix}{folder.name}-{names.new_id()[:8]}"
    _move_items_home(folder)
    folder.move_to(target)
    return target


def _move_items_home(folder: Location) -> None:
    if not folder.is_link() and isinstance(found := find_manifest(folder), Manifest):
        attached.move_all_home(found)
