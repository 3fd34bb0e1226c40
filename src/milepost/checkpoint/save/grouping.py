"""Guesses which tensors are *steady*, and gives those files of their own, which saves can share.

A steady tensor, such as a frozen weight, stays the same from save to save. A *group* is the tensors
of one part that lie in one file on each rank, and group 0 is for those that change. A wrong guess
costs only time, since `dedup` decides by a file's content whether it is shared.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import Manifest
from milepost.checkpoint.format.tensor_file import byte_count
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.plan import TensorSpec
from milepost.checkpoint.state.parts import StateIndex
from milepost.runtime.distributed import Ranks
from milepost.tensors import subclasses
from milepost.tensors.dtensors import identity
from milepost.tensors.optimizers import parameters_of
from milepost.tensors.weights import ModelVariant

Hint = Literal["frozen", "untrained", None]
"""Why a tensor is likely to be steady: it needs no gradient, or no optimizer has it."""

_LEAST_BYTES = 64 << 10
_LEAST_SHARE = 0.02
"""A new group must be this large, and this share of what is written at every save."""
_LARGE_BYTES = 1 << 20
_PAYING_SAVES = 2
"""A file that has looked the same this often has both of its copies, and has been shared."""
_FIRST_OWN_GROUP = 2
"""Even numbers are for a rank's own tensors, of which the other ranks know nothing."""
_SAME, _UNKNOWN, _CHANGED = 0, 1, 2


@dataclass(slots=True)
class _Tracked:
    """What is known of one tensor's behaviour over the saves."""

    spec: TensorSpec
    size: int
    group: int = 0
    hint: Hint = None
    digest: Hashable = None
    """What the last save saw of this rank's piece: a fingerprint, or a hash of a sample."""
    unchanged_saves: int = 0
    """For how many saves it has looked the same, in its present group."""
    patience: int = 1
    """How many unchanged saves make it count as steady. It grows after each wrong guess."""


class Grouping:
    """Assigns each tensor to a group, first by hints and then by what the saves observe.

    All ranks arrive at the same groups for the tensors that they have in common. It starts from the
    groups of `resumed`, so that a restart can share that checkpoint's files.
    """

    def __init__(
        self, world_size: int, resumed: Manifest | None = None, *, takes_hints: bool = True
    ) -> None:
        self.groups: list[int] = []
        """The group of each spec that was last given to `follow`."""
        self._world_size, self.takes_hints = world_size, takes_hints
        self._specs: Sequence[TensorSpec] = ()
        self._in_order: list[_Tracked] = []
        self._common: list[int] = []
        self._own: list[int] = []
        self._inherited = (
            _groups_in(resumed) if resumed and resumed.world_size == world_size else {}
        )

    def follow(self, specs: Sequence[TensorSpec], get_hints: Callable[[], list[Hint]]) -> None:
        """Updates `groups` for these specs. It asks for hints only if the specs have changed."""
        if specs == self._specs:
            self._specs = specs  # The next capture reuses these very objects, which compare faster.
            return
        hints: list[Hint] = get_hints() if self.takes_hints else [None] * len(specs)
        before = [self._specs[index] for index in self._common]
        known = {tensor.spec: tensor for tensor in self._in_order}
        tensors = [known.get(s) or self._new(s, hint) for s, hint in zip(specs, hints, strict=True)]
        self._specs, self._in_order, self._inherited = specs, tensors, {}
        self._common, self._own = [], []
        for index in sorted(range(len(specs)), key=lambda index: specs[index].id):
            is_own = self._world_size > 1 and specs[index].role == "own"
            (self._own if is_own else self._common).append(index)
        # If only this rank's own tensors have changed, the other ranks don't come here.
        if before != [specs[index] for index in self._common]:
            self._take_hints(self._common, hints)
        self._take_hints(self._own, hints)
        self.groups = [tensor.group for tensor in tensors]

    def observe(self, digests: Mapping[int, Hashable], ranks: Ranks) -> None:
        """Regroups by what a save saw of each spec, by its index. All ranks call it together."""
        verdicts = [_SAME] * len(self._in_order)
        for index, digest in digests.items():
            tensor = self._in_order[index]
            if digest != tensor.digest:
                verdicts[index] = _UNKNOWN if tensor.digest is None else _CHANGED
                tensor.digest = digest
        agreed = ranks.largest([verdicts[index] for index in self._common])
        self._take_verdicts(self._common, agreed)
        self._take_verdicts(self._own, [verdicts[index] for index in self._own])
        self.groups = [tensor.group for tensor in self._in_order]

    def _new(self, spec: TensorSpec, hint: Hint) -> _Tracked:
        group = self._inherited.get(spec.id, 0)
        return _Tracked(spec, byte_count(spec.dtype, spec.shape), group, hint if group else None)

    def _take_hints(self, indices: list[int], hints: list[Hint]) -> None:
        candidates = []
        for index in indices:
            tensor, hint = self._in_order[index], hints[index]
            if hint != tensor.hint:
                tensor.hint = hint
                if hint is None:
                    tensor.group, tensor.digest, tensor.unchanged_saves = 0, None, 0
                elif not tensor.group:
                    candidates.append(tensor)
        self._form_groups(candidates, indices)

    def _take_verdicts(self, indices: list[int], verdicts: Sequence[float]) -> None:
        candidates = []
        for index, verdict in zip(indices, verdicts, strict=True):
            tensor = self._in_order[index]
            if verdict == _CHANGED:
                if tensor.group:
                    tensor.patience = (
                        1 if tensor.unchanged_saves >= _PAYING_SAVES else 4 * tensor.patience
                    )
                    tensor.group, tensor.digest = 0, None
                tensor.unchanged_saves = 0
            elif verdict == _SAME:
                tensor.unchanged_saves += 1
                if not tensor.group and tensor.unchanged_saves >= tensor.patience:
                    candidates.append(tensor)
        self._form_groups(candidates, indices)

    def _form_groups(self, candidates: list[_Tracked], indices: list[int]) -> None:
        """Newcomers get new groups, since joining an old one would change its file."""
        if not candidates:
            return
        tensors = [self._in_order[index] for index in indices]
        least = max(_LEAST_BYTES, _LEAST_SHARE * sum(t.size for t in tensors if not t.group))
        taken = {(tensor.spec.part, tensor.group) for tensor in tensors}
        first = _FIRST_OWN_GROUP if indices is self._own else 1
        stride = min(2, self._world_size)
        batches: dict[tuple[str, Hint], list[_Tracked]] = defaultdict(list)
        for tensor in candidates:
            batches[tensor.spec.part, tensor.hint].append(tensor)
        for (part, _), batch in batches.items():
            if sum(tensor.size for tensor in batch) < least:
                continue
            group = next(n for n in itertools.count(first, stride) if (part, n) not in taken)
            taken.add((part, group))
            for tensor in batch:
                tensor.group, tensor.digest, tensor.unchanged_saves = group, None, 0


def _groups_in(manifest: Manifest) -> dict[str, int]:
    """The group of each tensor in this checkpoint's steady files, by the tensor's id."""
    steady = {label for label, file in manifest.files.items() if file.sharing}
    groups = {}
    for tensor_id in manifest.tensor_ids if steady else ():
        pieces = manifest.tensor(tensor_id).pieces
        if pieces and pieces[0].file in steady:
            group, _ = names.group_and_rank(pieces[0].file, manifest.world_size)
            # A part of plain data in a single file has the number 0 even if it is steady.
            groups[tensor_id] = group or _FIRST_OWN_GROUP
    return groups


def hints_for(capture: Capture) -> list[Hint]:
    """Returns a hint for each spec. A part that shows no sign of steady tensors gets none."""
    by_identity, hints = _hints_of_parameters(capture.index), list[Hint]()
    trained = {index for indices in capture.in_optimizers for index in indices}
    sizes = [byte_count(spec.dtype, spec.shape) for spec in capture.specs]
    marked, active, totals = set(), set(), defaultdict[str, int](int)
    for index, (spec, source) in enumerate(zip(capture.specs, capture.sources, strict=True)):
        key = None if index in trained else identity(source)
        hints.append(by_identity.get(key))
        if hints[-1]:
            marked.add(spec.part)
        elif key in by_identity:
            trained.add(index)
        if index in trained or spec.role != "own":
            active.add(spec.part)
        totals[spec.part] += sizes[index]
    mixed = marked | active
    frozen = {spec.id for spec, hint in zip(capture.specs, hints, strict=True) if hint == "frozen"}
    for index, spec in enumerate(capture.specs):
        if hints[index] or index in trained:
            continue
        # A quantized weight's scales have keys such as `weight.absmax`.
        if frozen.intersection(itertools.accumulate(spec.id.split("."), "{}.{}".format)):
            hints[index] = "frozen"
            continue
        # Beside frozen weights, large buffers are likely to be their scales or tables.
        is_beside_frozen = spec.part in marked and sizes[index] >= _LARGE_BYTES
        is_plain_data = spec.part not in mixed and totals[spec.part] >= _LARGE_BYTES
        if is_beside_frozen or is_plain_data:
            hints[index] = "untrained"
    return hints


def _hints_of_parameters(state: StateIndex) -> dict[Hashable, Hint]:
    modules = [m.model if isinstance(m, ModelVariant) else m for m in state.modules.values()]
    parameters: list[torch.Tensor] = [p for module in modules for p in module.parameters()]
    parameters += [tensor for tensor in state.loose.values() if tensor.requires_grad]
    trained = {p for optimizer in state.optimizers for p in parameters_of(optimizer)}
    known: dict[Hashable, Hint] = {}
    for parameter in parameters:
        is_untrained = bool(trained) and parameter not in trained
        hint: Hint = "untrained" if is_untrained else None
        known |= dict.fromkeys(
            _identities(parameter), hint if parameter.requires_grad else "frozen"
        )
    for variant in state.modules.values():
        if isinstance(variant, ModelVariant):
            known |= {key: None for t in variant.stand_ins.values() for key in _identities(t)}
    return known


def _identities(tensor: torch.Tensor) -> list[Hashable]:
    """The identities of the plain tensors that a save would store for this one."""
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return []
    if subclasses.is_wrapper(tensor):
        inner = subclasses.inner_tensors(tensor).values()
        return [key for each in inner for key in _identities(each)]
    return [identity(tensor)]
