"""Stops a run as soon as its state could no longer be resumed, before that state is saved.

A resume builds the stage anew and restores into it. That is rehearsed in memory after the first
step, and again for each part whose form changes later. So the newest checkpoint can always be
resumed, and retention never prunes it in favour of one that can't.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from milepost.checkpoint import DryRestore, StateIndex
from milepost.errors import first_few, require
from milepost.experiment.builders import MODEL
from milepost.lifecycle.rehearsal import ADVICE, rehearse, unresumable
from milepost.tensors import modes, optimizers, subclasses, wrappers
from milepost.tensors.dtensors import is_dtensor
from milepost.tensors.weights import shape_of, tie_of
from milepost.trainer.setup import TrainerContext

_MAX_WAITING_STEPS = 50
"""How many steps to wait for every optimizer to have state. In float16 the first may be skipped."""


class ResumeProof:
    """Make it from a stage's newly built parts, since that is what a resume would load into.

    Its methods raise UsageError if the parts that they are given couldn't be resumed.
    """

    def __init__(
        self, parts: Mapping[str, Any], built: Sequence[Optimizer], context: TrainerContext
    ) -> None:
        self._restore = DryRestore(parts)
        self._optimizers, self._ranks, self._device = built, context.ranks, context.job.device
        self._steps = 0
        self._with_state = -1
        """How many optimizers had state at the last step."""
        self._architecture = _Architecture(parts[MODEL])
        self._forms_by_part = {
            name: _PartForm(name, part) for name, part in _followed(parts).items()
        }

    def is_due(self) -> bool:
        """After a step: whether it was the first, or has given one more optimizer its state."""
        if self._steps >= _MAX_WAITING_STEPS or self._with_state == len(self._optimizers):
            return False
        self._steps += 1
        own = sum(bool(optimizers.state_tensors(optimizer)) for optimizer in self._optimizers)
        before, self._with_state = self._with_state, int(self._ranks.largest([own])[0])
        return self._with_state > before

    def has_new_members(self) -> bool:
        """Whether the model has other parameters or submodules. Cheap enough for each step."""
        return self._architecture.has_new_members()

    def run(self, parts: Mapping[str, Any]) -> None:
        """Rehearses a resume of all parts at first, and of the optimizers' new state later."""
        names = parts.keys() if self._steps == 1 else {MODEL, "optimizer"}
        self._ranks.together(lambda: self.check(parts, also=names))
        if self._steps == 1:
            self._architecture.settle()
            for form in self._forms_by_part.values():
                form.settle()
        self._require_equal_replicas()
        if self._forms_by_part.keys() == {
            MODEL
        }:  # An object of `extra_state` might save any tensor.
            self._ranks.together(lambda: self._require_trained_saved(parts[MODEL]))

    def check(self, parts: Mapping[str, Any], also: Iterable[str] = ()) -> None:
        """Rehearses a resume of the parts whose form has changed. Call it before each save."""
        followed = _followed(parts)
        if others := sorted(followed.keys() ^ self._forms_by_part.keys()):
            raise unresumable(
                f"extra_state has gained or lost {first_few(others)} since the stage was built",
                "Return the same parts from the start.",
            )
        self._architecture.check()
        names = set(also)
        for name, part in followed.items():
            if self._forms_by_part[name].has_changed(part, can_rehearse=self._restore.covers(name)):
                names.add(name)
        if names:
            chosen = {name: part for name, part in parts.items() if name in names}
            rehearse(self._restore, chosen, self._device)

    def _require_trained_saved(self, model: nn.Module) -> None:
        """A parameter that no part holds would start afresh at a resume and in every sidecar."""
        saved = set(map(tie_of, model.state_dict().values()))
        if not saved <= set(map(tie_of, (*model.parameters(), *model.buffers()))):
            return  # The state dict converts something, which may be such a parameter.
        names: dict[Any, str] = {p: name for name, p in wrappers.named_parameters(model).items()}
        lost = [
            names.get(parameter, f"one of shape {list(parameter.shape)} outside the model")
            for optimizer in self._optimizers
            for parameter in optimizers.parameters_of(optimizer)
            if parameter.grad is not None and tie_of(parameter) not in saved
        ]
        if lost:
            raise unresumable(
                f"it trains parameters that no checkpoint holds, such as {lost[0]}",
                "Put them into the model's state_dict, or have extra_state return them.",
            )

    def _require_equal_replicas(self) -> None:
        """The ranks share the writing of replicated optimizer state, so their copies must agree."""
        for optimizer in self._optimizers if self._ranks.size > 1 else ():
            if optimizers.is_zero_sharded(optimizer) or getattr(optimizer, "per_rank", False):
                continue
            whole = [t for t in optimizers.state_tensors(optimizer) if not is_dtensor(t)]
            plain = [part for tensor in whole for part in subclasses.local_tensors(tensor)]
            sums = sorted(f"{tensor.shape} {tensor.float().sum().item()}" for tensor in plain)
            require(
                len({tuple(own) for own in self._ranks.exchange(sums)}) == 1,
                f"The state of {type(optimizer).__name__} differs between the ranks, so this run "
                "couldn't be resumed. Set optimizer.per_rank = True, and each rank's is saved.",
            )


def _followed(parts: Mapping[str, Any]) -> dict[str, Any]:
    """`AddedParameters` follows the optimizers and their schedules."""
    return {name: part for name, part in parts.items() if name not in ("optimizer", "schedule")}


class _PartForm:
    """The shapes and dtypes in one part of the state, as it was built and as it was last seen."""

    def __init__(self, name: str, part: Any) -> None:
        self._name, index = name, StateIndex({name: part})
        self._objects = {*index.modules, *index.others}
        self._built = _forms(index.loose)
        self._seen = self._built | _weights_in(index)
        self._inner: dict[str, Any] = {}
        """The layouts of the state dicts of the objects that aren't modules."""
        self._growing: set[str] | None = None
        """Those that have been rehearsed after a change, and needn't be at every save."""

    def settle(self) -> None:
        """Call it after the first step, whose changes say nothing of how an object grows later."""
        self._growing = set()

    def has_changed(self, part: Any, *, can_rehearse: bool) -> bool:
        """Since the last call, in a way that a restore may refuse."""
        index = StateIndex({self._name: part})
        objects = {*index.modules, *index.others}
        if new := sorted(objects - self._objects):  # A restore would leave a state dict there.
            raise unresumable(
                f"{first_few(new)} didn't exist when the stage was built",
                "Create it in build_model or build_optimizer.",
            )
        # A restore creates the plain tensors that a container has gained, so those don't count.
        loose = _forms({path: index.loose.get(path) for path in self._built})
        if not can_rehearse:
            self._require_as_built(loose)
        before, self._seen = self._seen, loose | _weights_in(index)
        has_grown = can_rehearse and self._has_grown(index)
        return has_grown or before != self._seen or objects != self._objects

    def _has_grown(self, index: StateIndex) -> bool:
        grown = set()
        for path, value in index.others.items():
            if not isinstance(value, Optimizer) and path not in (self._growing or ()):
                inner = _forms(StateIndex({path: value.state_dict()}).loose)
                if self._inner.get(path, inner) != inner:
                    grown.add(path)
                self._inner[path] = inner
        if self._growing is not None:
            self._growing |= grown
        return bool(grown)

    def _require_as_built(self, loose: Mapping[str, Any]) -> None:
        for path, (shape, dtype) in self._built.items():
            if shape and 0 not in shape and loose[path] not in ((shape, dtype), (None, None)):
                raise unresumable(
                    f"{path} was built as {dtype} {list(shape)}, and has changed its form", ADVICE
                )


def _forms(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: (shape_of(value), getattr(value, "dtype", None)) for key, value in values.items()}


def _weights_in(index: StateIndex) -> dict[str, Any]:
    modules = index.modules.items()
    return _forms({f"{path}.{k}": v for path, m in modules for k, v in m.state_dict().items()})


class _Architecture:
    """Notices the changes to a model that no state dict shows, and that a resume would lose."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._buffers, self._hooks = self._buffer_names(), self._forward_hooks()
        self._modules: dict[str, nn.Module] = {}
        self._list_members()

    def settle(self) -> None:
        """Call it after the first step. What has changed by then changes again at each start."""
        self._modules = dict(wrappers.named_modules(self._model))

    def has_new_members(self) -> bool:
        return self._member_ids() != self._ids

    def check(self) -> None:
        self._list_members()
        now = dict(wrappers.named_modules(self._model))
        changed = [
            name
            for name, module in self._modules.items()
            if now.get(name) is not module and type(now.get(name)) is not type(module)
        ]
        for name in now.keys() - self._modules.keys():
            # Any other container's new member does nothing unless the model's code knows of it.
            if isinstance(self._modules.get(name.rpartition(".")[0]), nn.Sequential):
                changed.append(name)
        if changed:
            raise unresumable(
                f"the model's submodules have changed, at {first_few(sorted(changed))}",
                "Use a new stage for another architecture.",
            )
        if self._forward_hooks() - self._hooks and (new := self._buffer_names() - self._buffers):
            raise unresumable(
                f"the model has gained {first_few(sorted(new))} and a forward hook, and a resume "
                "can't register a hook again",
                "Register the hook in build_model.",
            )

    def _list_members(self) -> None:
        modules = list(self._model.modules())
        self._members = [held for m in modules for held in (m._parameters, m._modules)]
        self._ids = self._member_ids()

    def _member_ids(self) -> list[int]:
        members = itertools.chain.from_iterable(held.values() for held in self._members)
        return list(map(id, members))

    def _buffer_names(self) -> set[str]:
        named = wrappers.named_modules(self._model)
        return {f"{path}.{key}".lstrip(".") for path, m in named for key in modes.saved_buffers(m)}

    def _forward_hooks(self) -> set[int]:
        modules = self._model.modules()
        return {key for m in modules for key in (*m._forward_pre_hooks, *m._forward_hooks)}
