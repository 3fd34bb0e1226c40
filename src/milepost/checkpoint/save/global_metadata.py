"""Finds out which ranks hold which tensors, so that each can plan the save of the whole model.

Under pipeline parallelism, or with DTensors on a sub-mesh, a rank's capture has only some of the
model. Ranks whose specs have the same *form* make up one stage. Forms are exchanged only when one
has changed, and once for each stage.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch

from milepost.checkpoint.format.manifest import Node, checksum
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.grouping import Hint, hints_for
from milepost.checkpoint.save.plan import TensorSpec
from milepost.checkpoint.save.replica_check import Replica, ReplicaCheck, key_conflict, name_of
from milepost.errors import OvertakenError, SaveError
from milepost.runtime.distributed import Ranks
from milepost.tensors.dtensors import Sharding

Mesh = tuple[int, ...]


class GlobalCapture(NamedTuple):
    """A rank's capture, whose specs also cover the tensors that only other ranks hold."""

    specs: list[TensorSpec]
    sources: list[torch.Tensor]
    """The live tensor of each spec. An empty one stands for each that this rank lacks."""
    deferred: list[bool]
    trees: dict[str, Node]
    get_hints: Callable[[], list[Hint]]
    """Returns each spec's hint for `Grouping`, which is slow to work out and seldom needed."""
    check_replicas: Callable[[Ranks], None] = lambda _: None
    """Finishes a comparison of replicas that was left to the ranks' writer threads.

    It raises OvertakenError if they were wrongly assumed to be equal.
    """
    is_on_gpus: bool = False
    """Whether any of several ranks has a tensor on one."""

    def without(self, ids: Container[str]) -> GlobalCapture:
        """Returns it without the tensors of these ids, which its trees still name."""
        kept = [index for index, spec in enumerate(self.specs) if spec.id not in ids]

        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[index] for index in kept]

        return self._replace(
            specs=pick(self.specs),
            sources=pick(self.sources),
            deferred=pick(self.deferred),
            get_hints=lambda: pick(self.get_hints()),
        )


class _StageForm(NamedTuple):
    """A rank's specs without its own tensors. The ranks of one pipeline stage have the same.

    In place of ranks, a sharding has the number of one of the rank's meshes.
    """

    specs: list[TensorSpec]
    hints: list[Hint]


class _FormSummary(NamedTuple):
    """What a rank tells the others whenever a form has changed: its digest, and its own meshes."""

    digest: str
    meshes: list[Mesh]


class GlobalMetadata:
    """What this rank knows of all ranks' tensors. It is kept from one save to the next."""

    def __init__(self) -> None:
        self._seen: Sequence[TensorSpec] | None = None
        self._form, self._summary = _StageForm([], []), _FormSummary("", [])
        self._announced: _FormSummary | None = None
        self._specs: list[TensorSpec] = []
        self._hints: list[Hint] = []
        self._check = ReplicaCheck([], [], 1)
        self._diverged = frozenset[str]()
        self._by_each: dict[TensorSpec, TensorSpec] = {}
        self._is_on_gpus = False
        self._equal_saves = 0
        """How many saves in a row have found the replicas equal."""

    def gather(
        self,
        capture: Callable[[frozenset[str]], Capture],
        ranks: Ranks,
        *,
        may_assume: bool = False,
    ) -> GlobalCapture:
        """Captures this rank's state, and adds the other ranks' specs. All ranks call it together.

        `capture` is given the ids of the tensors that each rank must save as its own, and is called
        again if more such are found. A failure on one rank is raised on all.

        While the state keeps its form, this costs a fingerprint of each replicated tensor, and one
        all-reduce of a few numbers. With `may_assume`, once replicas on GPUs have proved equal
        twice, the loop doesn't wait for the fingerprints, and the result's `check_replicas` does.
        """
        if ranks.size == 1:
            only = capture(self._diverged)
            hints = functools.partial(hints_for, only)
            return GlobalCapture(only.specs, only.sources, only.deferred, only.trees, hints)
        own: Capture | None = None
        while True:
            failure, has_changed, is_on_gpu, term = None, False, False, 0
            checks_late = may_assume and self._is_on_gpus and self._equal_saves >= 2
            try:
                own = own or capture(self._diverged)
                if not (has_changed := self._has_new_form(own)):
                    whole = self._complete(own)
                    is_on_gpu = any(source.is_cuda for source in own.sources)
                    get_term = self._check.start(whole.sources)
                    term = 0 if checks_late else get_term()
            except Exception as error:
                failure = error
            facts = [failure is not None, has_changed, is_on_gpu, checks_late, term]
            failures, changes, on_gpus, late, total = ranks.total(facts)
            if failures:
                ranks.together(functools.partial(_raise, failure))
            is_split = 0 < late < ranks.size  # Perhaps only one rank has given its metrics.
            if not (changes or is_split) and self._check.are_equal(total):
                break
            self._equal_saves = 0
            if changes:
                self._exchange_forms(ranks)
            elif not is_split:
                self._mark_diverged(whole.sources, ranks)
                own = None
        self._equal_saves, self._is_on_gpus = self._equal_saves + 1, bool(on_gpus)
        if checks_late:
            whole = whole._replace(check_replicas=functools.partial(self._check_late, get_term))
        return whole._replace(is_on_gpus=self._is_on_gpus)

    def _check_late(self, get_term: Callable[[], int], ranks: Ranks) -> None:
        [total] = ranks.total([ranks.together(get_term)])
        if not self._check.are_equal(total):
            self._equal_saves = 0
            raise OvertakenError(
                "A tensor that was the same on several ranks no longer is, so each must save its "
                "own."
            )

    def _complete(self, own: Capture) -> GlobalCapture:
        indices = {spec.id: index for index, spec in enumerate(own.specs) if spec.role != "own"}
        private = [index for index, spec in enumerate(own.specs) if spec.role == "own"]
        picks = [indices.get(spec.id) for spec in self._specs] + private
        absent, common_hints = torch.empty(0, device="cpu"), self._hints
        return GlobalCapture(
            self._specs + [own.specs[index] for index in private],
            [absent if pick is None else own.sources[pick] for pick in picks],
            [pick is not None and own.deferred[pick] for pick in picks],
            own.trees,
            lambda: common_hints + list(map(hints_for(own).__getitem__, private)),
        )

    def _mark_diverged(self, sources: list[torch.Tensor], ranks: Ranks) -> None:
        """From now on, each rank saves its own values of the tensors whose replicas differ."""
        diverged = set(self._diverged)
        for index, replica in self._check.differing(sources, ranks).items():
            spec = self._specs[index]
            if spec.role == "first" or replica.meshes:
                self._specs[index] = self._by_each[spec] = spec._replace(role="each")
            else:
                diverged.add(spec.id)
        self._diverged = frozenset(diverged)

    def _has_new_form(self, capture: Capture) -> bool:
        """Whether the other ranks have yet to hear of this rank's form."""
        common = [spec for spec in capture.specs if spec.role != "own"]
        if common != self._seen:
            meshes: dict[Mesh, int] = {}

            @functools.cache
            def numbered(sharding: Sharding) -> Sharding:
                return sharding._replace(ranks=(meshes.setdefault(sharding.ranks, len(meshes)),))

            specs = [s._replace(sharding=numbered(s.sharding)) if s.sharding else s for s in common]
            pairs = zip(capture.specs, hints_for(capture), strict=True)
            self._form = _StageForm(specs, [hint for spec, hint in pairs if spec.role != "own"])
            self._summary = _FormSummary(checksum(repr(specs).encode()), list(meshes))
        self._seen = common
        return self._summary != self._announced

    def _exchange_forms(self, ranks: Ranks) -> None:
        self._announced = None
        summaries = ranks.exchange(self._summary)
        stages: dict[str, list[int]] = defaultdict(list)
        for rank, summary in enumerate(summaries):
            stages[summary.digest].append(rank)
        forms = [(members, ranks.broadcast(self._form, members[0])) for members in stages.values()]
        meshes = [summary.meshes for summary in summaries]
        specs, self._hints, replicas = _merge_forms(forms, meshes, ranks.rank)
        # What has differed once will again, and the files should keep their form.
        self._specs = [self._by_each.get(spec, spec) for spec in specs]
        self._check = ReplicaCheck(self._specs, replicas, ranks.size)
        self._announced = self._summary


def _raise(failure: Exception | None) -> None:
    if failure:
        raise failure


_Holder = tuple[int, int | None]
"""A stage, and which of its ranks' meshes a tensor lies on. None for a plain tensor."""


def _merge_forms(
    forms: Sequence[tuple[list[int], _StageForm]], meshes: Sequence[list[Mesh]], rank: int
) -> tuple[list[TensorSpec], list[Hint], list[Replica]]:
    """Returns the whole model's specs and hints, and how `rank` takes part in comparing each.

    `forms` has each stage's ranks and form. Each spec's sharding names all the ranks that hold it.
    """
    first: dict[str, tuple[TensorSpec, Hint]] = {}
    holders: dict[str, list[_Holder]] = defaultdict(list)
    for stage, (members, form) in enumerate(forms):
        for spec, hint in zip(form.specs, form.hints, strict=True):
            known, _ = first.setdefault(spec.id, (spec, hint))
            if known is not spec and _without_ranks(known) != _without_ranks(spec):
                other = forms[holders[spec.id][0][0]][0][0]
                raise key_conflict(
                    f"The states of ranks {other} and {members[0]} differ: {name_of(spec)} is "
                    f"{_describe(known)} on one and {_describe(spec)} on the other"
                )
            holders[spec.id].append((stage, spec.sharding.ranks[0] if spec.sharding else None))

    @functools.cache
    def locate(held: tuple[_Holder, ...], sharding: Sharding | None) -> tuple[Sharding, Replica]:
        on = {
            member: (member,) if number is None else meshes[member][number]
            for stage, number in held
            for member in forms[stage][0]
        }
        distinct = sorted(set(on.values()))
        if strays := [r for mesh in distinct for r in mesh if on.get(r) != mesh]:
            raise LookupError(strays[0])
        whole = sharding.repeated(distinct) if sharding else Sharding.whole_on(tuple(sorted(on)))
        count = len(distinct) if sharding else 0
        return whole, Replica.among(whole, rank, spans_stages=len(held) > 1, meshes=count)

    specs, replicas = [], []
    for tensor_id, (spec, _) in first.items():
        try:
            sharding, replica = locate(tuple(holders[tensor_id]), spec.sharding)
        except LookupError as error:
            raise SaveError(
                f"{name_of(spec)} lies on a mesh that includes rank {error}, whose state lacks it "
                "or has it on another mesh. Every rank of a tensor's mesh must save it."
            ) from None
        is_everyones = not spec.sharding and len(sharding.ranks) == len(meshes)
        specs.append(spec._replace(sharding=None if is_everyones else sharding))
        replicas.append(replica)
    return specs, [hint for _, hint in first.values()], replicas


def _without_ranks(spec: TensorSpec) -> TensorSpec:
    return spec._replace(sharding=spec.sharding and spec.sharding._replace(ranks=()))


def _describe(spec: TensorSpec) -> str:
    text = f"{'a buffer of ' if spec.role == 'first' else ''}{spec.dtype} {list(spec.shape)}"
    if sharding := spec.sharding:
        text += f", split along {list(sharding.axes)} on a mesh of {list(sharding.mesh_shape)}"
    return text
