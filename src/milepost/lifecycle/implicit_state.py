"""Saves and restores what a training changes, and nobody thinks of listing in its state.

That is the global generators, the number of threads, gradients that wait for an optimizer's step,
which parameters are frozen, which modules are in evaluation mode, and the `attributes` that have
changed. They go into the checkpoint's two hidden parts. The *record* has the plain values and is
read first, since it says what the other part needs to be restored into.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from milepost.checkpoint import (
    IMPLICIT,
    RECORD,
    Attributes,
    ChangedAttributes,
    Checkpoint,
    StateIndex,
    walk,
)
from milepost.data import rng
from milepost.log import Logger
from milepost.runtime import distributed
from milepost.tensors import modes, private, wrappers
from milepost.tensors.dtensors import local_part
from milepost.tensors.optimizers import inner_optimizer, parameters_of

logger = Logger(__name__)

Record = dict[str, Any]

_Mark = tuple[weakref.ref[torch.Tensor], int]
"""A gradient and its version. Its id wouldn't do, since the next gradient may get the same."""

_is_training = attrgetter("training")

_RANKS_IN_THE_MANIFEST = 8
"""Up to this many ranks, the generators are text in the manifest, and so cost no file."""


class ImplicitState:
    """Follows a state from the moment that it is built, until it is given another.

    With `is_rebuilt`, the caller restores the threads, the freezing and the modes by itself.
    """

    def __init__(self, *, is_rebuilt: bool) -> None:
        self._is_rebuilt = is_rebuilt
        self._models: dict[str, nn.Module] = {}
        self._loose: dict[str, torch.Tensor] = {}
        self._saves_generators = True
        self.attributes = ChangedAttributes()
        self._was_training: dict[str, bool] = {}
        self._was_trainable: dict[str, bool] = {}
        self._named: dict[str, nn.Module] = {}
        self._modes: list[bool] = []
        """Their modes at the last optimizer's step. Between two steps, a script may evaluate."""
        self._applied: dict[Optimizer, list[_Mark]] = {}
        """For each optimizer, its parameters' gradients as its last step left them."""
        self.optimizer_steps = 0
        self._hooks = ExitStack()

    def follow(
        self, state: Mapping[str, Any], others: Mapping[str, Any], *, may_accumulate: bool
    ) -> None:
        """Notes how the state is built, as far as it is new.

        `others` has objects such as samplers and datasets by name, whose attributes are followed
        too. Gradients are followed only if they `may_accumulate`.
        """
        index, values = StateIndex(state), [value for _, value in walk(state)]
        self._models, self._loose = index.modules, index.loose
        self._saves_generators = not any(isinstance(value, rng.RNG) for value in values)
        self.attributes.follow({**index.modules, **others}, set(map(id, values)))
        earlier, self._named = (
            dict(zip(self._named, self._modes, strict=True)),
            dict(self._modules()),
        )
        now = {name: module.training for name, module in self._named.items()}
        self._modes = [earlier.get(name, mode) for name, mode in now.items()]
        self._was_training = now | self._was_training
        self._was_trainable = self._trainable() | self._was_trainable
        optimizers = index.optimizers if may_accumulate else ()
        self._applied = {one: self._applied.get(one, _marks(one)) for one in optimizers}
        self._hooks.close()
        for optimizer in self._applied:
            inner = inner_optimizer(optimizer)
            if private.takes_hooks(inner):
                hook = _StepHook(self, optimizer)
                self._hooks.callback(inner.register_step_post_hook(hook).remove)

    def note_optimizer_step(self, optimizer: Optimizer) -> None:
        """Notes that an optimizer has used its gradients, which a resume then doesn't need."""
        self._applied[optimizer] = _marks(optimizer)
        self._modes = list(map(_is_training, self._named.values()))
        self.optimizer_steps += 1

    def read(self) -> tuple[Record, dict[str, Any]]:
        """Returns the record, and the part with the gradients and the attributes."""
        attributes, gradients = Attributes(), self.pending_gradients()
        vars(attributes).update(self.attributes.changed())
        record = {
            "threads": torch.get_num_threads(),
            "ranks": distributed.world_size(),
            "trainable": dict(sorted(self._trainable().items() - self._was_trainable.items())),
            "training": self._read_modes(),
            "gradients": list(gradients),
            "attributes": list(vars(attributes)),
        }
        if self._saves_generators:
            text = rng.state_as_text()
            is_small = distributed.world_size() <= _RANKS_IN_THE_MANIFEST
            record["generators"] = text if is_small else np.frombuffer(text.encode(), np.uint8)
        return record, {"gradients": gradients, "attributes": attributes}

    def receiver(self, record: Record) -> dict[str, Any]:
        """Returns what to restore the second part of `read` into, for a checkpoint's record."""
        attributes = Attributes()
        vars(attributes).update(self.attributes.live(record["attributes"]))
        # A sharded gradient is restored into a tensor that is placed like its parameter.
        gradients = {name: torch.zeros_like(p) for name, p in self._owners(record["gradients"])}
        return {"gradients": gradients, "attributes": attributes}

    def restore(self, record: Record, received: dict[str, Any], *, keeps_threads: bool) -> None:
        """Applies a record, and what the `receiver` has got. Call it after the state's restore."""
        for name, parameter in self._parameters():
            wanted = record["trainable"].get(name, parameter.requires_grad)
            if wanted != parameter.requires_grad:
                parameter.requires_grad_(wanted)
        self._restore_modes(record["training"])
        self.attributes.restore(vars(received["attributes"]))
        for optimizer in self._applied:
            for stale in self._pending_in(optimizer):
                stale.grad = None
            self._applied[optimizer] = _marks(optimizer)
        for name, owner in self._owners(received["gradients"]):
            owner.grad = received["gradients"][name]
        if keeps_threads and not self._is_rebuilt:
            _restore_threads(record, StateIndex(self._models).device)

    def restore_generators(self, record: Record) -> None:
        """Sets the global generators, unless the state has an `mp.RNG` that has done so."""
        if self._saves_generators and (saved := record.get("generators")) is not None:
            rng.set_state_from_text(saved if isinstance(saved, str) else saved.tobytes().decode())

    def _index(self) -> StateIndex:
        """Parameters are looked up anew each time, since sharding may replace them."""
        return StateIndex({**self._models, **self._loose})

    def _owners(self, names: Collection[str]) -> list[tuple[str, torch.Tensor]]:
        """Pairs the names of gradients with their parameters, as far as the state has those."""
        named = zip(names, map(self._index().named, names), strict=True) if names else ()
        return [(name, parameter) for name, parameter in named if parameter is not None]

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        for path, model in () if self._is_rebuilt else self._models.items():
            yield from ((f"{path}.{k}", module) for k, module in wrappers.named_modules(model))

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for path, model in () if self._is_rebuilt else self._models.items():
            yield from ((f"{path}.{k}", p) for k, p in wrappers.named_parameters(model).items())

    def _trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters()}

    def pending_gradients(self) -> dict[str, Any]:
        """Returns, by name, those that a backward pass has added to since an optimizer's step."""
        pending = [p for optimizer in self._applied for p in self._pending_in(optimizer)]
        # `zero_grad(set_to_none=False)` writes to them too, and leaves nothing to save.
        if not any(_has_values(p.grad) for p in pending):
            return {}
        index = self._index()
        names = {index.name_of(p): p.grad for p in pending}
        return {name: gradient for name, gradient in names.items() if name}

    def _pending_in(self, optimizer: Optimizer) -> list[torch.Tensor]:
        applied = {id(gradient()): version for gradient, version in self._applied[optimizer]}
        held = ((p, p.grad) for p in parameters_of(optimizer) if p.grad is not None)
        return [p for p, grad in held if applied.get(id(grad)) != private.version_of(grad)]

    def _read_modes(self) -> dict[str, bool]:
        pairs = zip(self._named, self._modes, strict=True)
        return {name: mode for name, mode in pairs if mode != self._was_training[name]}

    def _restore_modes(self, training: dict[str, bool]) -> None:
        known = {module: training[name] for name, module in self._modules() if name in training}
        for model in self._models.values() if known else ():
            modes.switch(model, {m for m in model.modules() if not known.get(m, m.training)})
        self._modes = list(map(_is_training, self._named.values()))


class ModelAttributes:
    """Gives a model that is only scored or exported the attributes that training had changed.

    Make it from the model as it is built, with the name of its part.
    """

    def __init__(self, part: str, model: nn.Module) -> None:
        self._part, self._attributes = part, ChangedAttributes()
        self._attributes.follow({part: model}, set())

    def restore(self, checkpoint: Checkpoint) -> None:
        """Sets them as they were at a checkpoint."""
        has_attributes = IMPLICIT in checkpoint.manifest.parts
        keys = record_of(checkpoint).get("attributes", []) if has_attributes else []
        received = Attributes()
        if any(key.startswith((f"{self._part}.", f"{self._part}:")) for key in keys):
            vars(received).update(self._attributes.live(keys))
            checkpoint.restore({IMPLICIT: {"attributes": received}})
        self._attributes.restore(vars(received))


def record_of(checkpoint: Checkpoint) -> Record:
    """Reads a checkpoint's record. It is empty where an earlier version or another tool saved."""
    return checkpoint.load(RECORD)[RECORD] if RECORD in checkpoint.manifest.parts else {}


def _restore_threads(record: Record, device: torch.device | None) -> None:
    """On a CPU, the order in which sums are taken depends on the threads."""
    threads, is_same_job = record["threads"], record["ranks"] == distributed.world_size()
    if device and device.type == "cpu" and is_same_job and threads != torch.get_num_threads():
        logger.notice(
            "This run has trained with %d threads, and keeps them so that its results don't "
            'change. To use %d, give allow_change=["threads"].',
            *(threads, torch.get_num_threads()),
        )
        torch.set_num_threads(threads)


class _StepHook:
    """A compiled `step` mustn't trace into the hook. `torch.compiler.disable` is slow to import."""

    def __init__(self, owner: ImplicitState, optimizer: Optimizer) -> None:
        self._note = partial(owner.note_optimizer_step, optimizer)

    def __call__(self, *_: object) -> None:
        (torch.compiler.disable(self._note) if is_compiling() else self._note)()


def _marks(optimizer: Optimizer) -> list[_Mark]:
    return [
        (weakref.ref(gradient), private.version_of(gradient))
        for group in optimizer.param_groups
        for parameter in group["params"]
        if (gradient := parameter.grad) is not None
    ]


def _has_values(gradient: Any) -> bool:
    return bool(gradient.is_sparse or local_part(gradient).any())
