"""The parts that a task's `extra_state` adds to a checkpoint.

The trainer saves and restores them with the rest of its state. A job that scores or exports has
built only the model, and gets them back through `restore_extra_state`.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from milepost.checkpoint import Checkpoint, StateIndex, is_record, is_restored_in_place, is_stateful
from milepost.errors import UsageError, first_few, require
from milepost.experiment import builders
from milepost.experiment.builders import AVERAGED, MODEL, PROGRESS, STAND_INS
from milepost.experiment.context import Context, entered
from milepost.experiment.experiment import Experiment
from milepost.experiment.multitask import MultiTask, tasks_of
from milepost.experiment.task import Task, defines
from milepost.tensors.backup import Backup

_TAKEN = {MODEL, AVERAGED, PROGRESS, "optimizer", "schedule", "data", "loss_scale", "rng", "guard"}
_TAKEN |= {"averaged_float32", STAND_INS}

_completed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The models for which the trainer's other builders have been run in this process."""


def extra_parts(task: Task | MultiTask) -> dict[str, Any]:
    """Returns the tasks' extra parts by their names in a checkpoint, such as `task.name`.

    Raises UsageError if one has a name that the trainer uses itself.
    """
    parts = {}
    for name, one in tasks_of(task).items():
        extra = one.extra_state()
        require(isinstance(extra, Mapping), f"extra_state must return a dict, not {extra!r:.80}.")
        for key, part in extra.items():
            require(key not in _TAKEN, f"extra_state can't use the trainer's name {key!r}.")
            parts[f"{name}.{key}" if name else key] = part
    return parts


def check_restorable(task: Task | MultiTask) -> None:
    """Raises UsageError if `extra_state` puts plain values into a new container at each call.

    A restore would fill that container, and the task would never see the values.
    """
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


def scored_parts(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the extra parts that a score may depend on, such as a learnt temperature.

    Those are all but optimizers, schedulers and None.
    """
    for_training = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | None
    return {name: part for name, part in parts.items() if not isinstance(part, for_training)}


def restore_extra_state(
    experiment: Experiment, stage: int, model: nn.Module, job: Context, checkpoint: Checkpoint
) -> None:
    """Restores what a score may depend on besides the model's weights. Restore those first.

    Raises UsageError if the task can't give a part that the checkpoint has for it.
    """
    task, parts = experiment.stages[stage].task, {}
    saved = set(checkpoint.parts) - _TAKEN
    if any(defines(one, "extra_state") for one in tasks_of(task).values()):
        if PROGRESS in checkpoint.parts:
            saved = set(checkpoint.load(PROGRESS)[PROGRESS].get("scored_parts", saved))
        if saved:
            parts = _outside_trainer(experiment, stage, model, job, checkpoint, saved)
    if wanted := {name: part for name, part in scored_parts(parts).items() if name in saved}:
        with entered(job):  # Tensors that were on an accelerator then come on this job's device.
            checkpoint.restore(wanted)
    if STAND_INS in checkpoint.parts:
        named = StateIndex({MODEL: model, **wanted}).named
        for name, values in checkpoint.load(STAND_INS)[STAND_INS].items():
            if (parameter := named(name)) is not None:
                parameter.detach().copy_(values)


def _outside_trainer(
    experiment: Experiment,
    stage: int,
    model: nn.Module,
    job: Context,
    checkpoint: Checkpoint,
    saved: set[str],
) -> dict[str, Any]:
    """Returns the extra parts, after running any of the trainer's builders that they need.

    The training data is built last, since it may be slow to open, or not be on this machine.
    """
    task, steps = experiment.stages[stage].task, experiment.stages[stage].steps
    # Another tool's checkpoint has parts that were never this task's.
    needed = saved if PROGRESS in checkpoint.parts else set()

    def is_complete() -> bool:
        with suppress(Exception):
            parts = extra_parts(task)
            return all(parts.get(name) is not None for name in needed)
        return False

    def build(*, with_data: bool) -> None:
        with Backup() as backup, builders.building(job, "learners", stage):
            for tensor in (*model.parameters(), *model.buffers()):  # A builder may set weights.
                backup.tensor(tensor)
            for _, one, part in builders.task_models(experiment, stage, model):
                if with_data:
                    builders.data_builder(one, "train", job)()
                # A length in epochs is known only to the trainer.
                one.build_schedule(one.build_optimizer(part), max(steps, checkpoint.manifest.step))

    try:
        if model not in _completed and not is_complete():
            with suppress(Exception):  # They may need the data, and are tried again with it.
                build(with_data=False)
            if not is_complete():
                build(with_data=True)
            _completed.add(model)
        parts = extra_parts(task)
        empty = [name for name in saved if name in parts and parts[name] is None]
        require(not empty, f"it gives None for {first_few(empty)}")
    except Exception as error:
        raise UsageError(
            f"extra_state fails outside the trainer ({error!r:.300}), so {checkpoint.location} "
            f"can't be scored or exported. Create {first_few(sorted(saved))} in build_model."
        ) from error
    return parts
