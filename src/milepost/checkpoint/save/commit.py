"""The last stage of a save: takes a snapshot from the ring to a durable, published checkpoint.

It runs on the writer's thread of every rank. The order of the syncs makes a power loss safe:

1. Rank 0 makes the step's folder, creates an empty `unfinished` mark in it, and syncs both.
2. Each rank writes and syncs its files, and links the shared ones. Rank 0 then syncs the folder.
3. Rank 0 checks its lock, and writes the manifest atomically and durably. The checkpoint exists
   from that moment, and the mark is removed. Only after that may older checkpoints be deleted.

In a bucket each upload is atomic and durable, so there are no syncs.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory.keep_rules import Donors
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.removal import set_aside
from milepost.checkpoint.directory.repair import StoredFile
from milepost.checkpoint.format import attached, names, notes
from milepost.checkpoint.format import manifest as manifests
from milepost.checkpoint.format.manifest import File, Node, checksum
from milepost.checkpoint.format.slim import is_dispensable
from milepost.checkpoint.layouts.native import find_manifest
from milepost.checkpoint.save import pipeline_merge
from milepost.checkpoint.save.attachments import Attachments
from milepost.checkpoint.save.dedup import Deduplicator, SteadyFiles
from milepost.checkpoint.save.non_finite import count_in_segments
from milepost.checkpoint.save.plan import FileLayout, SavePlan
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.errors import DamagedError, LockedError, MilepostError, OvertakenError, SaveError
from milepost.runtime.distributed import Ranks
from milepost.runtime.threads import for_each
from milepost.storage import BulkWriter, Location
from milepost.storage.failures import is_full

_SAMPLE_BYTES = 256

Gather = Callable[[Location, dict[str, File], Donors], None]
"""Brings the files that a rank has written to rank 0, where they have no disk in common."""


@dataclass
class Save:
    """One save in flight: what the loop's thread hands to the writer's."""

    step: int
    time: float
    """When the snapshot was taken, in Unix seconds."""
    scores: dict[str, float | str]
    trees: dict[str, Node]
    plan: SavePlan
    steady: SteadyFiles
    live: list[torch.Tensor]
    """The tensor of each of the plan's slots."""
    snapshot: Snapshot
    check_replicas: Callable[[Ranks], None]
    """Finishes comparing the ranks' replicas, where the loop didn't wait for that."""
    may_be_overtaken: bool
    """With several ranks, whether the save may end in an OvertakenError. They agree on this."""
    samples: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """By slot, a hash of a few of the bytes that were written to a file of changing tensors."""
    attachments: Attachments | None = None
    attached_tensors: dict[str, Any] = field(default_factory=dict)
    """The manifest's entries for the tensors that lie in those, and so aren't in the plan."""

    @property
    def new_bytes(self) -> int:
        """The size of this rank's files, without those that are unchanged since an earlier save."""
        return sum(f.size for f in self.plan.files if f.label not in self.steady.unchanged)

    def digests(self) -> dict[int, Hashable]:
        """Returns a digest of what was saved of each spec, by its index, for `Grouping.observe`."""
        seen: dict[int, Hashable] = {**self.samples, **self.steady.fingerprints()}
        return {self.plan.slots[slot].tensor: digest for slot, digest in seen.items()}


class RankReport(NamedTuple):
    """What one rank has made durable, as it tells rank 0 for the manifest."""

    files: dict[str, File]
    tensors: dict[str, Any]
    """The manifest's entries for the rank's own tensors."""
    trees: dict[str, Node]
    """Rank 0 gives all its trees, and any other only those that differ from rank 0's."""


class SaveAgreement(NamedTuple):
    """What rank 0 tells the others before they write, so that all save the same."""

    save_id: str
    step: int
    fingerprint: str
    """The fingerprint of its plan."""
    parts: dict[str, str]
    """A digest of each part's tree."""
    donors: Donors


def commit(
    save: Save,
    root: Location,
    deduplicator: Deduplicator,
    ranks: Ranks,
    owner: DirectoryOwner | None,
    gather: Gather,
) -> Checkpoint:
    """Writes a save under `root`, and returns its checkpoint once that is durable.

    All ranks call it together, and only rank 0 has an `owner`. A failure leaves the folder marked
    as unfinished, for the owner to clear.
    """
    folder, attachments = root / names.folder_name(save.step), save.attachments
    digests = {name: _digest(tree) if ranks.size > 1 else "" for name, tree in save.trees.items()}

    def begin() -> SaveAgreement:
        assert owner is not None
        owner.check_lock()
        save_id = attachments.save_id if attachments else names.new_id()
        if not (attachments and attachments.is_begun):
            open_folder(folder, save_id)
        donors = Donors([], None)
        if may_share:
            donors = owner.donors_for(save.step, manifests.decode_scores(save.scores))
        return SaveAgreement(save_id, save.step, save.plan.fingerprint, digests, donors)

    def write() -> dict[str, File]:
        _check_agreement(save, agreement, ranks.rank)
        files = _write_files(folder, agreement.save_id, save)
        save.steady.contents()  # One thread waits for the GPU, and not each of those below.
        finish = partial(finish_steady, files, save.steady.mistaken())
        for_each(save.steady.files, finish, folder.parallelism)
        save.snapshot.confirm()
        if attachments:
            attachments.wait()
        return {layout.label: files[layout.label] for layout in save.plan.files}

    def finish_steady(files: dict[str, File], mistaken: set[str], layout: FileLayout) -> None:
        label, save_id = layout.label, agreement.save_id
        target, content = folder / names.tensor_file(label, save_id), save.steady.contents()[label]
        if not (same := save.steady.unchanged.get(label)):
            files[label] = deduplicator.as_written(files[label], target, content, save_id)
        elif label in mistaken:
            written = deduplicator.write_changed(save.steady, target, layout, save.plan, save.live)
            files[label] = deduplicator.as_written(written, target, content, save_id)
        elif linked := deduplicator.share(same, agreement.donors, target):
            files[label] = linked
        else:
            deduplicator.rewrite(same, target, layout, save.plan, save.live)
            files[label] = deduplicator.as_written(same[0].file, target, content, save_id)
        deduplicator.repair_earlier(StoredFile(folder, files[label]))

    with save.snapshot.filling():
        save.check_replicas(ranks)
        [may_share] = ranks.largest([len(save.steady.unchanged)])
        agreement = ranks.on_rank_zero(begin)
        files = ranks.together(write)
    gather(folder, files, agreement.donors)
    trees = {
        name: tree
        for name, tree in save.trees.items()
        if ranks.is_rank_zero or digests[name] != agreement.parts[name]
    }
    if save.plan.is_staged:
        trees = pipeline_merge.without_repeats(trees, digests, ranks)
    reports = ranks.collect(RankReport(files, save.plan.own_entries, trees))

    def publish() -> bytes:
        fields = {"save_id": agreement.save_id, "step": save.step, "time": save.time}
        fields |= {"scores": save.scores} | describe(save.plan, reports)
        assert owner is not None
        replaced = owner.manifest_with_items(save.step)
        if attachments:
            attachments.seal(fields, save.attached_tensors, replaced)
        data = manifests.encode(fields)
        folder.sync()  # The files' names must be durable before a manifest refers to them.
        owner.before_publishing()
        owner.check_lock()
        if replaced:
            for item in set(replaced.items).difference(attachments.kept if attachments else ()):
                attached.move_home(replaced, item)
        (folder / names.MANIFEST).write(data)
        if attachments:
            owner.move_out(manifests.decode(data, folder / names.MANIFEST), attachments.to_move_out)
        (folder / names.note_file("unfinished", agreement.save_id)).remove()
        return data

    return Checkpoint.of(
        folder, manifests.decode(ranks.on_rank_zero(publish), folder / names.MANIFEST)
    )


def describe(plan: SavePlan, reports: Sequence[RankReport]) -> dict[str, Any]:
    """Returns the manifest's fields for the files, tensors and parts of all ranks."""
    tensors = dict(plan.shared_entries)
    files = {}
    for report in reports:
        tensors.update(report.tensors)
        files.update({label: file.entry() for label, file in report.files.items()})
    parts, noted = {}, {}
    for name, tree in reports[0].trees.items():
        differs = any(name in report.trees for report in reports[1:])
        trees = [report.trees.get(name, tree) for report in reports] if differs else [tree]
        if differs and (plan.is_staged or any(n.note.get("divided") for n in notes.within(tree))):
            trees = pipeline_merge.merge_trees(name, trees)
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
    } | ({"copies": plan.copies} if plan.copies else {})


def open_folder(folder: Location, save_id: str) -> None:
    """Makes the step's folder, and marks a new save in it as unfinished."""
    if folder.is_link():  # Writing through it would replace another directory's checkpoint.
        folder.remove()
    elif isinstance(find_manifest(folder), DamagedError):
        set_aside(folder)
    folder.make_folder()
    (folder / names.note_file("unfinished", save_id)).touch()
    # Without a durable mark, a power loss could leave files that seem to have lost their manifest.
    folder.sync()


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
            f"The states of ranks 0 and {rank} differ in their parts. All ranks need the same "
            "names, also where each holds another stage of the model under them."
        )


def _write_files(folder: Location, save_id: str, save: Save) -> dict[str, File]:
    """Writes the files that are in the snapshot."""
    chunks = save.snapshot.schedule.chunks
    files: dict[str, File] = {}
    writers: dict[str, BulkWriter] = {}
    samples: list[tuple[int, int]] = []
    non_finite: list[tuple[str, int]] = []
    optimizers = {names.escape(part) for part, tree in save.trees.items() if is_dispensable(tree)}

    def write(index: int) -> None:
        layout, start, size, segments = chunks[index]
        file = files[layout.label]
        with save.snapshot.chunk(index) as data:
            digest = file.checksums[start // file.chunk_size] = checksum(data[:size])
            if len(segments) == 1 and not layout.is_steady:
                samples.append((segments[0].slot, hash(digest)))
            elif not layout.is_steady:
                samples.extend(
                    (slot, hash(bytes(data[offset : offset + min(length, _SAMPLE_BYTES)])))
                    for slot, _, length, offset in segments
                )
            if names.part_of(layout.label) not in optimizers:
                non_finite.append(
                    (layout.label, count_in_segments(data, segments, save.plan.dtype_of))
                )
            writers[layout.label].write(start, data)

    with ExitStack() as stack:
        for layout in save.plan.files:
            if layout.label in save.steady.unchanged:
                continue
            name = names.tensor_file(layout.label, save_id)
            writer = stack.enter_context(closing((folder / name).open_writer(layout.size)))
            header = len(layout.header), checksum(layout.header)
            checksums = [""] * -(-layout.size // writer.chunk_size)
            files[layout.label] = File(name, layout.size, *header, writer.chunk_size, checksums)
            writers[layout.label] = writer
        for_each(range(len(chunks)), write, folder.parallelism)
        for_each(writers.values(), lambda writer: writer.finish(), folder.parallelism)
    for slot, sample in samples:
        save.samples[slot] += sample
    for label, count in non_finite:
        files[label] = files[label]._replace(non_finite=files[label].non_finite + count)
    return files


def _digest(tree: Node) -> str:
    return checksum(json.dumps(tree).encode())


def explain_failure(error: Exception, save: Save, root: Location) -> MilepostError:
    """Returns the error that the user gets for a failed save, with its step, place and reason.

    A LockedError or an OvertakenError keeps its type, and any other becomes a SaveError.
    """
    if is_full(error):
        reason = (
            f"the disk is full, and it needs {save.new_bytes:,} bytes. Free some space, "
            "or keep fewer checkpoints."
        )
    else:
        reason = str(error) if isinstance(error, OSError | MilepostError) else repr(error)
    kind = next((k for k in (LockedError, OvertakenError) if isinstance(error, k)), SaveError)
    return kind(f"Step {save.step} wasn't saved to {root}: {reason}")
