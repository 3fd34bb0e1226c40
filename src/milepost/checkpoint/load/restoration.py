"""A restore in three stages: find every misfit, read and check the bytes, then apply them.

A *misfit* is a difference between the checkpoint and the live state that rules the restore out,
such as another shape. `matching` and its helpers add what they find to a `Restoration`, which
changes nothing until it is run.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.format.manifest import MALFORMED, StoredTensor
from milepost.checkpoint.load.pipeline_stages import PipelineStages
from milepost.checkpoint.load.read_cache import Pair, ReadCache, ReadHistory
from milepost.checkpoint.load.tree import Tree
from milepost.device import accelerator
from milepost.errors import MilepostError, MismatchError, first_few
from milepost.runtime import memory
from milepost.tensors.backup import Backup, is_expanded
from milepost.tensors.dtensors import identity, is_dtensor, local_part

_ALL_OR_NOTHING_BYTES = 64 << 20
"""A state up to this size is read whole before any live tensor changes.

For a larger one that would double the memory.
"""
_UNDO_BYTES = 1 << 30
"""A state up to this size is backed up before the user's `load_state_dict`, which may raise."""


class _Step(NamedTuple):
    path: str
    load: Callable[[], object]
    back_up: Callable[[Backup], object]


class Restoration:
    """The plan of one restore from `tree`: its misfits, and what to do if there are none.

    `history` lets a follower skip tensors that it still holds (`read_cache`). `held` is from
    `pipeline_stages.held_by_all`.
    """

    def __init__(
        self, tree: Tree, history: ReadHistory | None = None, held: set[str] | None = None
    ) -> None:
        self.tree = tree
        self.stages = PipelineStages(tree, held)
        self._cache = ReadCache(tree.manifest, history)
        self._misfits: list[str] = []
        self._live: dict[Any, tuple[str, StoredTensor, torch.Tensor, str]] = {}
        self._checks: list[tuple[str, Callable[[], object]]] = []
        self._preparations: list[Callable[[Backup], object]] = []
        self._steps: list[_Step] = []
        self._undo_bytes = -1

    def misfit(self, description: str) -> None:
        """Notes a reason to refuse the restore, such as "model.bias is [2] there and [3] here"."""
        self._misfits.append(description)

    def check_later(self, path: str, check: Callable[[], object]) -> None:
        """Plans a `check`, which may read but changes nothing. A known misfit skips it."""
        self._checks.append((path, check))

    def first(self, prepare: Callable[[Backup], object]) -> None:
        """Plans `prepare` for before any tensor is written. It adds its undoing to the backup."""
        self._preparations.append(prepare)

    def then(
        self, path: str, load: Callable[[], object], back_up: Callable[[Backup], object]
    ) -> None:
        """Plans `load`, for what is at `path`, for when every tensor holds its data.

        `back_up` adds to a backup whatever `load` will change.
        """
        self._steps.append(_Step(path, load, back_up))

    def may_be_refused(self, *, by_foreign_code: bool) -> None:
        """Says that a loader may still raise, so the live state is backed up if it is small."""
        limit = _UNDO_BYTES if by_foreign_code else _ALL_OR_NOTHING_BYTES
        self._undo_bytes = max(self._undo_bytes, limit)

    def overwrite(self, live: torch.Tensor, found: tuple[str, StoredTensor], path: str) -> None:
        """Plans for a live tensor to take a stored one's values. `found` is from `Tree.stored`."""
        tensor_id, stored = found
        if difference := describe_difference(stored, live, casts=self.tree.reader.casts):
            self.misfit(f"{path} is {difference}")
        elif live.numel():
            first = self._live.setdefault(identity(live), (tensor_id, stored, live, path))
            if first[0] != tensor_id:
                self.misfit(f"{first[3]} and {path} are separate there and tied here")

    def run(self) -> None:
        """Carries the plan out.

        Raises MismatchError for a misfit, before anything has changed. If a loader raises later,
        the state is put back where it was small enough to back up, and otherwise the error says
        that it wasn't.
        """
        for path, check in self._checks if not self._misfits else ():
            self._attempt(path, check)
        if self._misfits:
            raise self.tree.manifest.mismatch(first_few(self._misfits))
        with memory.gc_paused():
            pairs = [(stored, live.detach()) for _, stored, live, _ in self._live.values()]
            accelerator.finish_transfers(local_part(live) for _, live in pairs)
            copies = []
            is_small = sum(local_part(live).nbytes for _, live in pairs) <= _ALL_OR_NOTHING_BYTES
            if is_small:
                # A preparation may yet change a tensor that is equal now.
                pairs = pairs if self._preparations else self._cache.to_read(pairs)
                copies = [(live, self.tree.reader.like(live, stored)) for stored, live in pairs]
        if is_small:
            self.tree.reader.read()
        backup = self._backup() if self.tree.manifest.nbytes <= self._undo_bytes else None
        for prepare in self._preparations:
            prepare(backup or Backup())
        for live, values in copies:
            local_part(live).copy_(local_part(values))
        if not is_small:
            pairs = self._cache.to_read(pairs)
            self._read_into_place(pairs)
        self._cache.note_read(pairs)
        self._take_steps(backup)

    def _backup(self) -> Backup:
        backup = Backup()
        with memory.gc_paused():
            for _, _, live, _ in self._live.values():
                backup.tensor(live)
            for step in self._steps:
                step.back_up(backup)
        return backup

    def _read_into_place(self, pairs: list[Pair]) -> None:
        with memory.gc_paused():
            for stored, live in pairs:
                self.tree.reader.request(stored, live)
        self.tree.reader.read()
        torch.autograd.graph.increment_version([live for _, live in pairs])

    def _take_steps(self, backup: Backup | None) -> None:
        try:
            for step in self._steps:
                self._attempt(step.path, step.load)
        except MismatchError as error:
            if backup is None or not _is_put_back(backup):
                error.add_note("Part of the state is overwritten, so don't train on with it.")
            raise

    def _attempt(self, path: str, action: Callable[[], object]) -> None:
        try:
            action()
        except (MilepostError, torch.OutOfMemoryError):
            raise
        except (*MALFORMED, RuntimeError, AssertionError) as error:
            raise self.tree.manifest.mismatch(
                f"loading {path} failed with {error!r:.500}"
            ) from error


def _is_put_back(backup: Backup) -> bool:
    with suppress(Exception):  # What went wrong first is what the user needs to know.
        backup.put_back()
        return True
    return False


def describe_difference(
    stored: StoredTensor, live: torch.Tensor, *, casts: bool = False
) -> str | None:
    """Says why `live` can't take the stored values, or returns None if it can.

    With `casts`, the dtypes may differ.
    """
    dtype = str(live.dtype).removeprefix("torch.")
    if stored.shape != live.shape:
        return f"{list(stored.shape)} there and {list(live.shape)} here"
    if stored.dtype != dtype and not casts:
        return f"{stored.dtype} there and {dtype} here"
    if live.is_meta:
        return "on the meta device here, where it can't hold values"
    return None


def can_be_overwritten(tensor: torch.Tensor) -> bool:
    """Whether values can be copied into a tensor. A sparse, inference or expanded one refuses."""
    if tensor.layout is not torch.strided or tensor.is_inference():
        return False
    return is_dtensor(tensor) or not is_expanded(tensor)
