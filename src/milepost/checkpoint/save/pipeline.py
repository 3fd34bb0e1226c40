"""Takes a state through the stages of a save, and keeps what one save leaves for the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import encode_scores
from milepost.checkpoint.policy import Overlap
from milepost.checkpoint.save import staging
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.commit import Gather, Save, commit
from milepost.checkpoint.save.dedup import SharedFiles
from milepost.checkpoint.save.device_copies import Devices, clones_that_fit
from milepost.checkpoint.save.global_metadata import Census, Whole
from milepost.checkpoint.save.grouping import Grouping
from milepost.checkpoint.save.plan import SavePlan, TensorSpec
from milepost.checkpoint.save.plan_cache import Recollection
from milepost.checkpoint.save.snapshot import Snapshot, Sources
from milepost.checkpoint.save.staging import AT_LEISURE, AT_ONCE, BEFORE_STEP, Buffer, Schedule
from milepost.checkpoint.state import parts
from milepost.data.rng import RNG
from milepost.data.streams.datasets_library import shuffle_generators
from milepost.device import accelerator
from milepost.device.cuda import CopyStream
from milepost.errors import SaveError
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.runtime.memory import gc_paused
from milepost.storage import Location
from milepost.tensors.dtensors import local_part

logger = Logger(__name__)


class Request(NamedTuple):
    step: int
    time: float
    state: Mapping[str, Any]
    metrics: Mapping[str, Any]
    overlap: Overlap
    may_defer: Callable[[torch.optim.Optimizer], bool]
    may_assume: bool
    """Whether the writer may be left to check a GPU's fingerprints, at the risk of this save."""


class _Form(NamedTuple):
    """What a schedule is made for."""

    plan: SavePlan
    skipped: set[str]
    urgency: list[int]


class Pipeline:
    """`warm` and `begin` run on the loop's thread, and `finish` on the writer's, never together."""

    def __init__(self, root: Location, memory: int | None, rank: int, world_size: int) -> None:
        self.buffer = Buffer(memory, world_size)
        self._root, self._place = root, (rank, world_size)
        self._recollection: Recollection = {}
        self._census = Census()
        self._grouping = Grouping(world_size)
        self._shared = SharedFiles(root, rank)
        self._devices = Devices()
        self._plan: SavePlan | None = None
        self._scheduled: tuple[_Form, Schedule] | None = None
        self._saved_specs: Sequence[TensorSpec] = ()
        self._has_saved = False

    def start_over(self, resumed: Checkpoint | None = None) -> None:
        """For when the directory's newest checkpoints aren't those that were last saved."""
        self._shared.start_over()
        if resumed:
            takes_hints = self._grouping.takes_hints
            self._grouping = Grouping(self._place[1], resumed.manifest, takes_hints=takes_hints)

    def warm(self, state: Mapping[str, Any], ranks: Ranks | None = None) -> Callable[[], None]:
        """Returns what is left to do, in the background."""
        capture = self._capture(state, "none", lambda _: False, ranks or Ranks(alone=True))
        with gc_paused():
            plan = self._plan_for(capture)
        # Where steady files are on disk already, no save will need room for them.
        skipped = {file.label for file in plan.files if file.is_steady and self._shared.has_any()}
        self._schedule_for(_Form(plan, skipped, [AT_ONCE] * len(plan.slots)))
        if streams := Devices.distinct(self._devices.of(capture.sources)):
            return functools.partial(self.buffer.pin, streams[0].device)
        return self.buffer.touch

    def begin(self, request: Request, ranks: Ranks) -> Save:
        """Takes a snapshot on every rank."""
        capture = self._capture(
            request.state, request.overlap, request.may_defer, ranks, request.may_assume
        )
        take = functools.partial(self._take_snapshot, request, capture)
        save, agree = ranks.comparing(take, lambda save: save.plan.fingerprint)
        if agree:
            return save
        # A failure on one rank may have left it with other groups than the others.
        self._grouping = Grouping(ranks.size, takes_hints=False)
        self._devices.drain()  # Or the first snapshot's copies would land on the second's.
        return ranks.together(take)

    def finish(
        self,
        save: Save,
        ranks: Ranks,
        owner: DirectoryOwner | None,
        gather: Gather = lambda *_: None,
    ) -> Checkpoint:
        """Returns once the checkpoint is durable on every rank."""
        checkpoint = commit(save, self._root, self._shared, ranks, owner, gather)
        self._shared.note(checkpoint.manifest)
        self._grouping.observe(save.looks(), ranks)
        self.buffer.release_if_scarce()
        return checkpoint

    def _take_snapshot(self, request: Request, capture: Whole) -> Save:
        step, time, state, metrics, *_ = request
        scores = encode_scores(metrics)
        with gc_paused():
            plan = self._plan_for(capture)
            live = _local_pieces(list(map(capture.sources.__getitem__, plan.order)), plan)
            survey = self._shared.survey(plan, live, may_assume=request.may_assume)
            skipped = set(survey.unchanged)
            try:
                snapshot = self._snapshot(plan, live, capture.deferred, skipped)
            except torch.OutOfMemoryError:  # The GPU has no room to check an overlapped copy.
                self._devices.drain()
                snapshot = self._snapshot(plan, live, [False] * len(plan.specs), skipped)
        if not self._has_saved and self._place[0] == 0:
            _warn_of_inexact_data(state)
        self._saved_specs, self._has_saved = plan.specs, True
        may_be_overtaken = (
            capture.is_on_gpus if request.overlap == "auto" else request.overlap != "none"
        )
        checks = capture.check_copies, may_be_overtaken
        return Save(step, time, scores, capture.trees, plan, survey, live, snapshot, *checks)

    def _capture(
        self,
        state: Mapping[str, Any],
        overlap: Overlap,
        may_defer: Callable[[torch.optim.Optimizer], bool],
        ranks: Ranks,
        may_assume: bool = False,
    ) -> Whole:
        def capture_own(apart: frozenset[str]) -> Capture:
            self._devices.drain()
            capture = Capture(state, overlap, *self._place, may_defer, self._recollection, apart)
            self._recollection = capture.recollection
            accelerator.finish_transfers(map(local_part, capture.sources))
            return capture

        with gc_paused():
            return self._census.take(capture_own, ranks, may_assume=may_assume)

    def _plan_for(self, capture: Whole) -> SavePlan:
        """The last plan serves again for as long as the state keeps its form and its groups."""
        self._grouping.follow(capture.specs, capture.get_hints)
        plan, groups = self._plan, self._grouping.groups
        first_part = names.escape(next(iter(capture.trees)))
        if not plan or (plan.specs, plan.first_part, plan.groups) != (
            capture.specs,
            first_part,
            groups,
        ):
            plan = self._plan = SavePlan(capture.specs, first_part, *self._place, groups)
        plan.specs = capture.specs
        return plan

    def _snapshot(
        self, plan: SavePlan, live: list[torch.Tensor], may_wait: list[bool], skipped: set[str]
    ) -> Snapshot:
        """Decides where each slot is copied from, and by when, and copies what is due at once."""
        tensors, devices = list(live), self._devices.of(live)
        urgency = [BEFORE_STEP if may_wait[place] else AT_ONCE for place in plan.order]
        for file in plan.files:
            if file.is_steady:  # It was fingerprinted just now, and the copy must be of the same.
                level = AT_LEISURE if file.label in skipped else AT_ONCE
                urgency[file.slots.start : file.slots.stop] = [level] * len(file.slots)
        # By a state's second save, the training has shown how much memory it needs.
        if any(devices) and plan.specs == self._saved_specs:
            for number, clone in _clones(tensors, devices, urgency).items():
                tensors[number], urgency[number] = clone, AT_LEISURE
        deferred = {n: plan.ids[n] for n, level in enumerate(urgency) if level == BEFORE_STEP}
        schedule = self._schedule_for(_Form(plan, skipped, urgency))
        return Snapshot(Sources(tensors, devices, deferred), schedule, self.buffer)

    def _schedule_for(self, form: _Form) -> Schedule:
        if self._scheduled:
            made_for, schedule = self._scheduled
            if made_for == form and schedule.ring_size == self.buffer.reserve(*schedule.needs):
                return schedule
        chunks = [
            chunk
            for file in form.plan.files
            if file.label not in form.skipped
            for chunk in staging.chunks_of(file, form.plan.slots, self._root.chunk_size(file.size))
        ]
        self._scheduled = form, Schedule(chunks, form.urgency, self.buffer.reserve)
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


def _clones(
    tensors: list[torch.Tensor], devices: list[CopyStream | None], urgency: list[int]
) -> dict[int, torch.Tensor]:
    """By slot. What the training would wait for first is the first to get spare memory."""
    pressing = [
        n for n in sorted(range(len(tensors)), key=urgency.__getitem__) if urgency[n] != AT_LEISURE
    ]
    clones: dict[int, torch.Tensor] = {}
    for device in Devices.distinct(devices):
        clones |= clones_that_fit(device, {n: tensors[n] for n in pressing if devices[n] is device})
    return clones


def _warn_of_inexact_data(state: Mapping[str, Any]) -> None:
    """A state can hold data loaders that won't resume exactly in the user's own loop."""
    stateful = {path: value for path, value in parts.walk(state) if parts.is_stateful(value)}
    has_rng = any(isinstance(value, RNG) for value in stateful.values())
    for path, value in stateful.items():
        if _is_others_data(value) and shuffle_generators(value):
            logger.inexact(
                "%s is a shuffled stream, whose state leaves out its buffer, so a resume will lose "
                "samples. Shuffle it with mp.Loader(stream, batch_size, shuffle=True) instead.",
                path,
            )
        elif has_rng and isinstance(value, DataLoader):
            logger.inexact(
                "%s is a torch DataLoader. It draws from torch's generator again when it is opened "
                "after a resume, which is then not exact. %s.",
                *(path, parts.LOADER_ADVICE),
            )


def _is_others_data(value: object) -> bool:
    """Milepost's own loaders make up for a stream's buffer, and a model may merely refer to one."""
    is_ours = any(kind.__module__.startswith("milepost.") for kind in type(value).__mro__)
    return isinstance(value, Iterable) and not (is_ours or isinstance(value, torch.nn.Module))
