"""The parts that tasks add to a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from milepost.building.builders import AVERAGED, MODEL, PROGRESS
from milepost.checkpoint import Checkpoint, is_record, is_restored_in_place, is_stateful
from milepost.errors import require
from milepost.experiment.multitask import MultiTask, tasks_of
from milepost.experiment.task import Task
from milepost.log import Logger

logger = Logger(__name__)

_TAKEN = {MODEL, AVERAGED, PROGRESS, "optimizer", "schedule", "data", "loss_scale", "rng", "guard"}
_TAKEN |= {"averaged_float32"}


def extra_parts(task: Task | MultiTask) -> dict[str, Any]:
    parts = {}
    for name, one in tasks_of(task).items():
        extra = one.extra_state()
        require(isinstance(extra, Mapping), f"extra_state must return a dict, not {extra!r:.80}.")
        for key, part in extra.items():
            require(key not in _TAKEN, f"extra_state can't use the trainer's name {key!r}.")
            parts[f"{name}.{key}" if name else key] = part
    return parts


def check_restorable(task: Task | MultiTask) -> None:
    """A restore into a container that is made anew at each call would reach nobody."""
    first, second = extra_parts(task), extra_parts(task)
    for name, part in first.items():
        if (is_record(part) or isinstance(part, dict | list)) and part is not second.get(name):
            require(
                not is_record(part) and _holds_only_objects(part),
                f"extra_state makes a new {type(part).__name__} for {name!r} at each call, so its "
                "plain values can't be restored. Keep one, and change that.",
            )


def _holds_only_objects(value: Any) -> bool:
    if isinstance(value, dict | list | tuple) and not is_stateful(value):
        return all(map(_holds_only_objects, value.values() if isinstance(value, dict) else value))
    return is_restored_in_place(value)


def restore_for_scoring(task: Task | MultiTask, checkpoint: Checkpoint) -> None:
    """Scores may depend on extra parts, as on a learnt temperature. They don't on optimizers."""
    try:
        parts = extra_parts(task)
    except (AttributeError, LookupError) as error:  # It needs what only a trainer builds.
        logger.warning("extra_state fails outside the trainer (%r), so isn't restored.", error)
        return
    for_training = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | None
    wanted = {
        name: part
        for name, part in parts.items()
        if name in checkpoint.parts and not isinstance(part, for_training)
    }
    if wanted:
        checkpoint.restore(wanted)
