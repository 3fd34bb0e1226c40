"""Finds the objects that a Transformers training changes, beyond the Trainer's own counters."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer import Trainer as StockTrainer

from milepost.checkpoint import can_be_stored, is_clock, names_used_by
from milepost.data.batches import fingerprint
from milepost.lifecycle.redone_steps import machine_of
from milepost.runtime import distributed
from milepost.runtime.distributed import Ranks
from milepost.tensors import subclasses, wrappers
from milepost.tensors.fingerprints import fingerprints
from milepost.tensors.optimizers import parameters_of
from milepost.tensors.sketches import sketch

OTHER_PARTS = ("other_parameters", "other_gradients")
"""The parts with what the optimizer trains outside the model, such as a loss's own weights."""
_MOST_VALUES = 100_000
"""An attribute that holds more is the data itself."""


def is_left_to_the_host(trainer: Any) -> bool:
    """Whether only the host can save and load this model and optimizer, as under DeepSpeed."""
    args, fsdp = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    return bool(
        trainer.is_deepspeed_enabled
        or (fsdp is not None and fsdp.fsdp_version == 1)
        or trainer.accelerator.distributed_type.value in ("MEGATRON_LM", "XLA")
        or args.parallel_mode.value == "sagemaker_model_parallel"
        or steps_within_backward(trainer)
    )


def steps_within_backward(trainer: Any) -> bool:
    """Whether it has one of the optimizers that keep their state out of every checkpoint."""
    return any(word in trainer.args.optim.value for word in ("layerwise", "lomo"))


def inner_optimizer_of(trainer: Any) -> Any:
    """Returns the trainer's optimizer, without Accelerate's wrappers."""
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def live_parts(trainer: Any) -> dict[str, Any]:
    """Returns the trainer's objects that are restored in place, by their names in a checkpoint."""
    is_reference_trained = getattr(trainer.args, "sync_ref_model", False)  # TRL's.
    parts = {"reference_model": trainer.ref_model if is_reference_trained else None}
    if not is_left_to_the_host(trainer):
        optimizer, own = inner_optimizer_of(trainer), set(trainer.model.parameters())
        others = [p for p in parameters_of(optimizer) if p not in own]
        parts |= dict(zip(OTHER_PARTS, (others, _Gradients(others)), strict=True)) if others else {}
        parts = {
            "model": trainer.model,
            "optimizer": optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": getattr(trainer.accelerator, "scaler", None),
        } | parts
    return {name: part for name, part in parts.items() if part is not None}


class _Gradients:
    """The host clears only its model's gradients, so those of other parameters add up."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters

    def state_dict(self) -> dict[str, Any]:
        return {"gradients": [parameter.grad for parameter in self._parameters]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, saved in zip(self._parameters, state["gradients"], strict=True):
            parameter.grad = None if saved is None else saved.to(parameter.device)


class FrozenBase:
    """The weights of an adapter's base, which a checkpoint leaves out while they are as built.

    It has none for a model without an adapter. `identity` tells this base from another.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model = wrappers.unwrap(model)
        has_adapter = any(hasattr(module, "peft_config") for module in model.modules())
        state = model.state_dict(keep_vars=True) if has_adapter else {}
        frozen = {k: v for k, v in state.items() if torch.is_tensor(v) and not v.requires_grad}
        self._as_built = _fingerprints(frozen)
        self.identity: dict[str, Any] = {}
        if frozen:
            local = [t for value in frozen.values() for t in subclasses.local_tensors(value)]
            self.identity = {
                "machine": machine_of(local[0].device),
                "ranks": distributed.world_size(),
                "digest": xxhash.xxh3_64_hexdigest(b"".join(self._as_built.values())),
                "sketch": sketch([t.detach().reshape(-1)[:16] for t in local if not t.is_meta]),
            }

    def omitted(self, ranks: Ranks) -> dict[int, list[str]]:
        """Returns the keys that are unchanged on all ranks, by the model's id."""
        if not self._as_built:
            return {}
        state = self._model.state_dict()
        now = _fingerprints({key: state[key] for key in self._as_built if key in state})
        changes = ranks.largest([now.get(key) != then for key, then in self._as_built.items()])
        pairs = zip(self._as_built, changes, strict=True)
        return {id(self._model): [key for key, has_changed in pairs if not has_changed]}

    def differs_from(self, saved: Mapping[str, Any]) -> bool:
        """Compares with a checkpoint's `identity`: exactly, or loosely on other hardware."""
        now = self.identity
        if not (saved and now) or saved["ranks"] != now["ranks"]:
            return False
        if saved["machine"] == now["machine"]:
            return bool(saved["digest"] != now["digest"])
        return not np.isclose(saved["sketch"], now["sketch"], rtol=1e-3)


def _fingerprints(state: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    held = {
        key: [tensor for tensor in subclasses.local_tensors(value) if not tensor.is_meta]
        for key, value in state.items()
    }
    found = iter(fingerprints([tensor.detach() for some in held.values() for tensor in some]))
    return {key: b"".join(next(found) for _ in some) for key, some in held.items()}


class SubclassAttributes:
    """What a subclass of the Trainer keeps from step to step, such as TRL's buffered generations.

    That is each attribute of its own that holds only data, and has changed since this was made.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._as_built = {name: (value, _mark(value)) for name, value in self._data().items()}
        self._changed: set[str] = set()

    def changed(self) -> dict[str, Any]:
        """Returns their live values, by name."""
        now = self._data()
        for name in now.keys() - self._changed:
            built, mark = self._as_built.get(name, (None, None))
            if _mark(now[name]) != mark or (torch.is_tensor(built) and built is not now[name]):
                self._changed.add(name)
        return {name: _plain(now[name]) for name in sorted(self._changed) if name in now}

    def restore(self, values: Mapping[str, Any]) -> None:
        """Sets the attributes to what `changed` has returned."""
        live = vars(self._trainer)
        live.update({name: _refilled(live.get(name), value) for name, value in values.items()})
        self._changed.update(values)

    def _data(self) -> dict[str, Any]:
        stock = names_used_by(StockTrainer)
        own = ((k, v) for k, v in vars(self._trainer).items() if k not in stock)
        # A flag or a text is more likely to describe this process than the training.
        return {k: v for k, v in own if not isinstance(v, bool | str) and _is_data(k, v)}


def _is_data(name: str, value: Any) -> bool:
    values = [value]
    for item in values:
        if isinstance(item, dict | list | tuple | deque):
            if len(values) + len(item) > _MOST_VALUES:
                return False
            values += item.values() if isinstance(item, dict) else item
        elif type(item) not in (int, float, bool, str, type(None), torch.Tensor, np.ndarray):
            return False
    return not is_clock(name, value)


def _plain(value: Any) -> Any:
    """A checkpoint can't hold a defaultdict whose factory is a function."""
    if isinstance(value, dict) and not can_be_stored(value):
        return {key: _plain(item) for key, item in value.items()}
    return value


def _refilled(live: Any, saved: Any) -> Any:
    """Undoes `_plain`, by putting the saved items into the dicts that the trainer has built."""
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    built = dict(live)
    live.clear()
    for key, item in saved.items():
        is_made = isinstance(live, defaultdict) and live.default_factory
        live[key] = _refilled(built.get(key, live[key] if is_made else None), item)
    return live


def _mark(value: Any) -> str:
    return fingerprint(value) if isinstance(value, torch.Tensor | np.ndarray) else repr(value)
