"""Takes a state through the stages of a save, and keeps what one save leaves for the next.

`CheckpointWriter` decides when to save, and runs the threads. This module sets the order of the
stages, which the package's docstring lists. A steady run reuses its plan, schedule and memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import encode_scores
from milepost.checkpoint.policy import Overlap
from milepost.checkpoint.save import staging
from milepost.checkpoint.save.attachments import Attachments
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.commit import Gather, Save, commit
from milepost.checkpoint.save.dedup import Deduplicator
from milepost.checkpoint.save.device_copies import CopyStreams, clones_by_urgency
from milepost.checkpoint.save.global_metadata import GlobalCapture, GlobalMetadata
from milepost.checkpoint.save.grouping import Grouping
from milepost.checkpoint.save.plan import SavePlan, TensorSpec
from milepost.checkpoint.save.plan_cache import CacheEntries
from milepost.checkpoint.save.snapshot import Snapshot, Sources
from milepost.checkpoint.save.staging import (
    AT_LEISURE,
    AT_ONCE,
    BEFORE_STEP,
    CopySchedule,
    StagingBuffer,
)
from milepost.device import accelerator
from milepost.errors import SaveError
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.runtime.memory import gc_paused
from milepost.storage import Location
from milepost.tensors.dtensors import local_part

logger = Logger(__name__)


class SaveRequest(NamedTuple):
    """What to save, and how much of the work may be left until after `save` has returned."""

    step: int
    time: float
    state: Mapping[str, Any]
    metrics: Mapping[str, Any]
    overlap: Overlap
    may_defer: Callable[[torch.optim.Optimizer], bool]
    """Says whether an optimizer's next step is sure to wait for a deferred copy."""
    may_assume: bool
    """Whether the writer may be left to check a GPU's fingerprints, at the risk of this save."""
    attachments: Attachments | None = None
    whole_part: str | None = None
    """A part whose replicated tensors mustn't be divided among the ranks' files."""


class _ScheduleKey(NamedTuple):
    """All that a `CopySchedule` depends on, besides the ring's size."""

    plan: SavePlan
    skipped: set[str]
    urgency: list[int]


class SavePipeline:
    """One rank's saves to one directory, through at most `memory` bytes of host memory.

    `warm` and `begin` run on the loop's thread, and `finish` on the writer's, never at the same
    time.
    """

    def __init__(self, root: Location, memory: int | None, rank: int, world_size: int) -> None:
        self.buffer = StagingBuffer(memory, world_size)
        self._root, self._rank_and_size = root, (rank, world_size)
        self._cached: CacheEntries = {}
        self._metadata = GlobalMetadata()
        self._grouping = Grouping(world_size)
        self._deduplicator = Deduplicator(root, rank)
        self._streams = CopyStreams()
        self._plan: SavePlan | None = None
        self._whole_part: str | None = None
        self._scheduled: tuple[_ScheduleKey, CopySchedule] | None = None
        self._saved_specs: Sequence[TensorSpec] | None = None
        self._saved_step: int | None = None

    def start_over(self, resumed: Checkpoint | None = None) -> None:
        """Forgets the last saves, for when they are no longer the directory's newest.

        The next save groups its tensors as `resumed` has them, so that it can share those files.
        """
        self._deduplicator.start_over()
        if resumed:
            takes_hints = self._grouping.takes_hints
            self._grouping = Grouping(
                self._rank_and_size[1], resumed.manifest, takes_hints=takes_hints
            )

    def warm(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Plans a save of this state and reserves its memory, without the other ranks.

        Returns the slow rest, which is to pin or to touch that memory, for a background thread.
        """
        capture = self._capture(state, "none", lambda _: False, Ranks(alone=True))
        with gc_paused():
            plan = self._plan_for(capture)
        # Where steady files are on disk already, no save will need room for them.
        skipped = {
            file.label for file in plan.files if file.is_steady and self._deduplicator.has_any()
        }
        self._schedule_for(_ScheduleKey(plan, skipped, [AT_ONCE] * len(plan.slots)))
        if streams := CopyStreams.distinct(self._streams.of(capture.sources)):
            return functools.partial(self.buffer.pin, streams[0].device)
        return self.buffer.touch

    def begin(self, request: SaveRequest, ranks: Ranks) -> Save:
        """Captures the state and starts its snapshot. All ranks call it together.

        The caller starts `finish` within the snapshot's `holding`, and leaves the state as it is
        until that block has ended.
        """
        attachments, entries = request.attachments, {}
        omitted = attachments.omitted if attachments else {}
        capture = self._capture(
            request.state, request.overlap, request.may_defer, ranks, request.may_assume, omitted
        )
        self._whole_part = request.whole_part
        if attachments and attachments.is_begun:
            entries = ranks.on_rank_zero(lambda: attachments.find(capture.specs, capture.sources))
            capture = capture.without(entries)
            attachments.let_go()
        take = functools.partial(self._take_snapshot, request, capture, entries)
        save, agree = ranks.comparing(take, lambda save: save.plan.fingerprint)
        if agree:
            return save
        # A failure on one rank may have left it with other groups than the others.
        self._grouping = Grouping(ranks.size, takes_hints=False)
        self._streams.drain()  # The first snapshot's copies mustn't land on the second's.
        return ranks.together(take)

    def finish(
        self, save: Save, ranks: Ranks, owner: DirectoryOwner | None, gather: Gather
    ) -> Checkpoint:
        """Writes a save, and returns its checkpoint once that is durable on every rank.

        All ranks call it together, and only rank 0 has an `owner`.
        """
        checkpoint = commit(save, self._root, self._deduplicator, ranks, owner, gather)
        self._deduplicator.remember(checkpoint.manifest)
        self._grouping.observe(save.digests(), ranks)
        self.buffer.release_if_scarce()
        return checkpoint

    def _take_snapshot(
        self, request: SaveRequest, capture: GlobalCapture, entries: dict[str, Any]
    ) -> Save:
        step, time, _, metrics, *_ = request
        scores = encode_scores(metrics)
        with gc_paused():
            plan = self._plan_for(capture)
            live = _local_pieces(list(map(capture.sources.__getitem__, plan.order)), plan)
            steady = self._deduplicator.find_unchanged(plan, live, may_assume=request.may_assume)
            skipped = set(steady.unchanged)
            # By a state's second save, the training has shown how much memory it needs.
            may_clone = plan.specs == self._saved_specs and step != self._saved_step
            try:
                snapshot = self._snapshot(plan, live, capture.deferred, skipped, may_clone)
            except torch.OutOfMemoryError:  # The GPU has no room to check an overlapped copy.
                self._streams.drain()
                snapshot = self._snapshot(plan, live, [False] * len(plan.specs), skipped, False)
        self._saved_specs, self._saved_step = plan.specs, step
        may_be_overtaken = (
            capture.is_on_gpus if request.overlap == "auto" else request.overlap != "none"
        )
        checks = capture.check_replicas, may_be_overtaken
        save = Save(step, time, scores, capture.trees, plan, steady, live, snapshot, *checks)
        save.attachments, save.attached_tensors = request.attachments, entries
        return save

    def _capture(
        self,
        state: Mapping[str, Any],
        overlap: Overlap,
        may_defer: Callable[[torch.optim.Optimizer], bool],
        ranks: Ranks,
        may_assume: bool = False,
        omitted: Mapping[int, Collection[str]] | None = None,
    ) -> GlobalCapture:
        def capture_own(diverged: frozenset[str]) -> Capture:
            self._streams.drain()
            capture = Capture(
                state, overlap, *self._rank_and_size, may_defer, self._cached, diverged, omitted
            )
            self._cached = capture.cached
            accelerator.finish_transfers(map(local_part, capture.sources))
            return capture

        with gc_paused():
            return self._metadata.gather(capture_own, ranks, may_assume=may_assume)

    def _plan_for(self, capture: GlobalCapture) -> SavePlan:
        """The last plan serves again for as long as the state keeps its form and its groups."""
        self._grouping.follow(capture.specs, capture.get_hints)
        plan, specs, groups = self._plan, capture.specs, self._grouping.groups
        first_part = names.escape(next(iter(capture.trees)))
        whole = self._whole_part if self._rank_and_size[1] > 1 else None
        form = specs, first_part, groups, whole
        if not plan or (plan.specs, plan.first_part, plan.groups, plan.whole_part) != form:
            plan = self._plan = SavePlan(specs, first_part, *self._rank_and_size, groups, whole)
        plan.specs = specs  # The next capture reuses these very objects, which compare faster.
        return plan

    def _snapshot(
        self,
        plan: SavePlan,
        live: list[torch.Tensor],
        deferrable: list[bool],
        skipped: set[str],
        may_clone: bool,
    ) -> Snapshot:
        """Decides where each slot is copied from, and by when, and copies what is due at once."""
        tensors, streams = list(live), self._streams.of(live)
        urgency = [BEFORE_STEP if deferrable[index] else AT_ONCE for index in plan.order]
        for file in plan.files:
            if file.is_steady:  # It was fingerprinted just now, and the copy must be of the same.
                level = AT_LEISURE if file.label in skipped else AT_ONCE
                urgency[file.slots.start : file.slots.stop] = [level] * len(file.slots)
        if may_clone and any(streams):
            for number, clone in clones_by_urgency(tensors, streams, urgency).items():
                tensors[number], urgency[number] = clone, AT_LEISURE
        deferred = {n: plan.ids[n] for n, level in enumerate(urgency) if level == BEFORE_STEP}
        schedule = self._schedule_for(_ScheduleKey(plan, skipped, urgency))
        return Snapshot(Sources(tensors, streams, deferred), schedule, self.buffer)

    def _schedule_for(self, key: _ScheduleKey) -> CopySchedule:
        if self._scheduled:
            made_for, schedule = self._scheduled
            if made_for == key and schedule.ring_size == self.buffer.reserve(*schedule.needs):
                return schedule
        chunks = [
            chunk
            for file in key.plan.files
            if file.label not in key.skipped
            for chunk in staging.chunks_of(file, key.plan.slots, self._root.chunk_size(file.size))
        ]
        self._scheduled = key, CopySchedule(chunks, key.urgency, self.buffer.reserve)
        return self._scheduled[1]


def _local_pieces(whole: list[torch.Tensor], plan: SavePlan) -> list[torch.Tensor]:
    """What this rank writes of each slot's tensor."""
    if not plan.layouts and set(map(type, whole)) == {torch.Tensor}:
        return whole
    pieces = list(whole)
    for number, (tensor, slot) in enumerate(zip(whole, plan.slots, strict=True)):
        if type(tensor) is torch.Tensor and slot.first_row is None:
            continue
        piece = local_part(tensor).detach()
        if slot.first_row is not None:
            piece = piece.narrow(0, slot.first_row, slot.shape[0])
        if piece.shape != slot.shape:
            raise SaveError(f"{plan.specs[slot.tensor].id} isn't sharded as torch.chunk would.")
        pieces[number] = piece
    return pieces
