"""Takes a snapshot from the buffer to a durable, published checkpoint. Runs on every rank."""

from __future__ import annotations

import errno
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.checkpoint.checkpoint import Checkpoint, inspect
from milepost.checkpoint.directory.removal import set_aside
from milepost.checkpoint.format import manifest as manifests
from milepost.checkpoint.format import names, notes
from milepost.checkpoint.format.manifest import File, Node, checksum
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.save.plan import FileLayout, SavePlan
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.checkpoint.save.staging import Buffer
from milepost.distributed import Ranks
from milepost.errors import DamagedError, LockedError, MilepostError, SaveError
from milepost.process.threads import for_each
from milepost.storage import BulkWriter, Location


@dataclass
class Save:
    step: int
    time: float
    scores: dict[str, float | str]
    trees: dict[str, Node]
    plan: SavePlan
    snapshot: Snapshot


class RankReport(NamedTuple):
    """What one rank has made durable."""

    files: dict[str, File]
    tensors: dict[str, Any]
    trees: dict[str, Node]
    """Only those that differ from the first rank's."""


class SaveAgreement(NamedTuple):
    """What the first rank tells the others."""

    save_id: str
    step: int
    fingerprint: str
    parts: dict[str, str]


def commit(
    save: Save, root: Location, buffer: Buffer, ranks: Ranks, check_lock: Callable[[], None]
) -> Checkpoint:
    folder = root / names.folder_name(save.step)
    digests = {name: _digest(tree) if ranks.size > 1 else "" for name, tree in save.trees.items()}

    def begin() -> SaveAgreement:
        check_lock()
        return SaveAgreement(_open_folder(folder), save.step, save.plan.fingerprint, digests)

    def write() -> dict[str, File]:
        _check_agreement(save, agreement, ranks.rank)
        files = _write_files(folder, agreement.save_id, save, buffer)
        save.snapshot.confirm()
        return files

    with save.snapshot.filling():
        agreement = ranks.on_first(begin)
        files = ranks.together(write)
    trees = {
        name: tree
        for name, tree in save.trees.items()
        if ranks.is_first or digests[name] != agreement.parts[name]
    }
    reports = ranks.collect(RankReport(files, save.plan.own_entries, trees))

    def publish() -> bytes:
        fields = {"save_id": agreement.save_id, "step": save.step, "time": save.time}
        data = manifests.encode(fields | {"scores": save.scores} | describe(save.plan, reports))
        folder.sync()  # The files' names must be durable before a manifest refers to them.
        check_lock()
        (folder / names.MANIFEST).write(data)
        (folder / names.note_file("unfinished", agreement.save_id)).remove()
        return data

    return Checkpoint.of(folder, manifests.decode(ranks.on_first(publish), folder / names.MANIFEST))


def describe(plan: SavePlan, reports: Sequence[RankReport]) -> dict[str, Any]:
    """The manifest's account of the files, tensors and parts of all ranks."""
    tensors = dict(plan.shared_entries)
    files = {}
    for report in reports:
        tensors.update(report.tensors)
        files.update({label: file._asdict() for label, file in report.files.items()})
    parts, noted = {}, {}
    for name, tree in reports[0].trees.items():
        differs = any(name in report.trees for report in reports[1:])
        trees = [report.trees.get(name, tree) for report in reports] if differs else [tree]
        parts[name], by_rank = zip(*map(notes.detach, trees), strict=True)
        if any(by_rank):
            noted[name] = by_rank
    return {
        "world_size": len(reports),
        "files": files,
        "layouts": plan.layouts,
        "tensors": tensors,
        "parts": parts,
        "notes": noted,
    }


def _open_folder(folder: Location) -> str:
    if folder.is_link():  # Or this would replace another directory's checkpoint.
        folder.remove()
    elif isinstance(inspect(folder), DamagedError):
        set_aside(folder)
    save_id = names.new_id()
    folder.make_folder()
    (folder / names.note_file("unfinished", save_id)).touch()
    folder.sync()  # Or a power loss could leave files that look as if they had lost their manifest.
    return save_id


def _check_agreement(save: Save, agreement: SaveAgreement, rank: int) -> None:
    if save.step != agreement.step:
        raise SaveError(
            f"Rank {rank} is saving step {save.step}, and rank 0 step {agreement.step}."
        )
    if (
        save.plan.fingerprint != agreement.fingerprint
        or save.trees.keys() != agreement.parts.keys()
    ):
        raise SaveError(
            f"The states of ranks 0 and {rank} differ in their parts, shapes or meshes. All ranks "
            "need the same, and a mesh must span them all. Where a module or an optimizer is one "
            "rank's own, set its attribute per_rank = True."
        )


def _write_files(folder: Location, save_id: str, save: Save, buffer: Buffer) -> dict[str, File]:
    layouts = save.plan.files
    files: dict[str, File] = {}
    writers: dict[str, BulkWriter] = {}

    def write(chunk: tuple[FileLayout, int]) -> None:
        layout, index = chunk
        file = files[layout.label]
        start = index * file.chunk_size
        size = min(file.chunk_size, file.size - start)
        save.snapshot.wait_for(layout.offset + start + size)
        data = buffer.view(layout.offset + start, aligned(size))
        file.checksums[index] = checksum(data[:size])
        writers[layout.label].write(start, data)

    with ExitStack() as stack:
        for layout in layouts:
            name = names.tensor_file(layout.label, save_id)
            writer = stack.enter_context(closing((folder / name).open_writer(layout.size)))
            header = len(layout.header), checksum(layout.header)
            checksums = [""] * -(-layout.size // writer.chunk_size)
            files[layout.label] = File(name, layout.size, *header, writer.chunk_size, checksums)
            writers[layout.label] = writer
        chunks = [(i, index) for i in layouts for index in range(len(files[i.label].checksums))]
        for_each(chunks, write, folder.parallelism)
        for_each(writers.values(), lambda writer: writer.finish(), folder.parallelism)
    return files


def _digest(tree: Node) -> str:
    return checksum(json.dumps(tree).encode())


def explain_failure(error: Exception, save: Save, root: Location) -> MilepostError:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        reason = (
            f"the disk is full, and it needs {save.plan.buffer_size:,} bytes. Free some space, "
            "or keep fewer checkpoints."
        )
    else:
        reason = str(error) if isinstance(error, OSError | MilepostError) else repr(error)
    kind = LockedError if isinstance(error, LockedError) else SaveError
    return kind(f"Step {save.step} wasn't saved to {root}: {reason}")
