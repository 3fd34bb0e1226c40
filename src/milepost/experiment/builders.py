"""Calls a task's builders, so that every job of a run gets the same model and data.

The trainer, the sidecars and the exports all build through this module. It also says which stage
and which weights a checkpoint holds for them, and checks the mesh that a task asks for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from milepost.checkpoint import Checkpoint
from milepost.data import rng
from milepost.data.adapter import length_of
from milepost.data.batches import to_device
from milepost.data.endless import checked_source
from milepost.data.loader import Loader
from milepost.data.passes import Passes
from milepost.device.accelerator import CPU
from milepost.errors import MismatchError, UsageError, require, require_count
from milepost.experiment import meta_device
from milepost.experiment.context import Context, entered
from milepost.experiment.experiment import Experiment
from milepost.experiment.multitask import MultiTask, tasks_of
from milepost.experiment.task import Task, defines
from milepost.tensors import buffers, explicit_eval, modes

MODEL, AVERAGED, PROGRESS = "model", "averaged", "progress"
"""The parts of a trainer's checkpoint that other jobs read."""
STAND_INS = "averaged_others"
"""The part that holds the averages of parameters which the model's state dict doesn't show."""


@contextmanager
def building(job: Context, *purpose: object) -> Iterator[None]:
    """Enters the job's context, with generators that are seeded by the job and `purpose` alone.

    So a builder draws the same numbers on every rank, and whenever it runs. The training's own
    generators are left as they were.
    """
    with entered(job), rng.isolated(job.seed, *purpose, device=job.device):
        yield


def build_model(
    experiment: Experiment, stage: int, job: Context, *, to_be_sharded: bool = False
) -> nn.Module:
    """Builds a stage's model on the job's device. A `MultiTask` gives a `ModuleDict`.

    One that is `to_be_sharded` stays where it was built, even on the meta device, since the job's
    device may not hold all of it.
    """
    task = experiment.stages[stage].task
    with building(job, "model", stage):
        model = _build_many(task) if isinstance(task, MultiTask) else _build_one(task)
        buffers.note_as_built(model)
        if to_be_sharded:
            return model
        if not meta_device.has_meta_tensors(model):
            return model.to(job.device)
        meta_device.prepare_init(model, task_models(experiment, stage, model), stage, job)()
        return model


def task_models(experiment: Experiment, stage: int, model: nn.Module) -> meta_device.TaskModels:
    """Returns each task of a stage, with its name and its part of the stage's `model`."""
    return [
        (name, task, model.get_submodule(name) if name else model)
        for name, task in tasks_of(experiment.stages[stage].task).items()
    ]


def data_builder(task: Task, split: str, job: Context) -> Callable[..., Any]:
    """Returns a function that builds the task's data for `split`, and may be given an epoch.

    All splits get the same random numbers, so that they agree on a random division of one set.
    """

    def build(epoch: int = 0) -> Any:
        """An iterator is built again for each epoch, and a Loader inside it then shuffles anew."""
        with building(job, "data"):
            if epoch:
                rng.default_seed.set(rng.derive(job.seed, epoch))
            return task.build_data(split)

    return build


def first_batch(task: Task, split: str, job: Context) -> Any:
    """Returns a split's first batch, on the job's device. Raises UsageError if it has none."""
    with building(job, "first batch"):
        for batch, _ in Passes(data_builder(task, split, job)).start(steps=1):
            return to_device(batch, job.device)
    raise UsageError(f"{type(task).__name__}'s {split} data is empty.")


def init_lazy_modules(experiment: Experiment, stage: int, model: nn.Module, job: Context) -> None:
    """Gives lazy modules their shapes, by a forward pass that changes nothing else."""
    for _, task, part in task_models(experiment, stage, model):
        lazy = any(map(nn.parameter.is_lazy, (*part.parameters(), *part.buffers())))
        if lazy and defines(task, "loss"):
            part.to(job.device)  # One that is to be sharded isn't there yet.
            batch = first_batch(task, "train", job)
            with building(job, "lazy", stage), modes.evaluating(part):
                task.loss(part, batch)


def stage_of(checkpoint: Checkpoint, experiment: Experiment) -> int:
    """Returns the index of the stage that a checkpoint was saved in.

    One that no trainer wrote names no stage, so its step decides. Raises MismatchError if the
    experiment has no such stage.
    """
    if PROGRESS not in checkpoint.parts:
        return experiment.stage_after(checkpoint.step - 1)
    stage: int = checkpoint.load(PROGRESS)[PROGRESS]["stage"]
    if stage >= len(experiment.stages):
        raise MismatchError(
            f"{checkpoint.location} is of stage {stage}, and this experiment has "
            f"{len(experiment.stages)}, counted from 0."
        )
    return stage


def weights_part(checkpoint: Checkpoint) -> str:
    """Returns the name of the part to score: the averaged weights if it has any, else the model."""
    return AVERAGED if AVERAGED in checkpoint.parts else MODEL


def _build_one(task: Task) -> nn.Module:
    with explicit_eval.recording():
        model = task.build_model()
    require(
        isinstance(model, nn.Module),
        f"{type(task).__name__}.build_model must return an nn.Module, not {model!r:.80}.",
    )
    # Pretrained models come in evaluation mode. Where only a part is, the trainer decides later.
    kept = modes.in_evaluation_mode(model) if model.training else modes.frozen_norms(model)
    for module in explicit_eval.asked_for(model):
        kept |= modes.in_evaluation_mode(module)
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    modes.train_except(model, kept)
    for parameter, was_trainable in trainable.items():  # As `build_optimizer` expects them.
        if parameter.requires_grad != was_trainable:
            parameter.requires_grad = was_trainable
    return model


def _build_many(multi: MultiTask) -> nn.Module:
    models = nn.ModuleDict()
    for name, task in multi.tasks.items():
        require(
            not hasattr(models, name), f"{name!r} is an attribute of modules: rename that task."
        )
        models[name] = _build_one(task)
    for path in multi.share:
        owners = [
            m for m in models.values() if path in dict(m.named_modules(remove_duplicate=False))
        ]
        require(len(owners) > 1, f"share names {path!r}, but fewer than two tasks' models have it.")
        for owner in owners[1:]:
            owner.set_submodule(path, owners[0].get_submodule(path))
    return models


def batches_in_epoch(experiment: Experiment, job: Context) -> int:
    """Returns the length of the training data, which it builds but doesn't read.

    Raises UsageError if the data is empty, is a stream, or has no length.
    """
    (task,) = experiment.all_tasks
    source = checked_source(data_builder(task, "train", job)())
    with building(job, "length"):
        batches = _length_of(source)
    require(
        batches is not None,
        f"{type(task).__name__}'s training data (a {type(source).__name__}) is a stream or has no "
        f"length, so it has no epochs to count: {experiment.advice_on_steps}.",
    )
    require(batches, f"{type(task).__name__}'s train data is empty.")
    assert batches
    return batches


def _length_of(source: Any) -> int | None:
    # A DataLoader only estimates a stream's length, and an iterator may never end.
    is_stream = isinstance(source, DataLoader) and isinstance(source.dataset, IterableDataset)
    if isinstance(source, Loader) or not (is_stream or isinstance(source, Iterator)):
        return length_of(source)
    return None


MeshShape = tuple[tuple[str, int], ...]
"""Each dimension's name and size. Empty for the default mesh."""

TENSOR_PARALLEL = "tp"
_ORDER = ("replicate", "shard", TENSOR_PARALLEL)
"""Neighbouring ranks share a machine, and the last dimension needs the fastest links."""


def mesh_shape(experiment: Experiment, world_size: int) -> MeshShape:
    """Returns the mesh that the tasks ask for. Raises UsageError if the ranks can't form it."""
    if world_size == 1 or experiment.parallel == "ddp":
        return ()
    first, *others = (task.mesh_shape(world_size) for task in experiment.all_tasks)
    require(all(other == first for other in others), "All tasks need the same mesh_shape.")
    if first is None:
        return ()
    require(
        isinstance(first, Mapping) and first and first.keys() <= {*_ORDER},
        f'mesh_shape must be like {{"shard": 4, "tp": 2}}, with some of {", ".join(_ORDER)} as '
        f"its keys, not {first!r:.80}.",
    )
    for name, size in first.items():
        require_count(f"mesh_shape's {name}", size)
    require(
        (ranks := math.prod(first.values())) == world_size,
        f"mesh_shape gives {dict(first)}, which has {ranks} ranks, and the job has {world_size}.",
    )
    require(
        first.get(TENSOR_PARALLEL, 1) == 1
        or all(defines(task, "parallelize") for task in experiment.all_tasks),
        "A mesh with tp needs the task's own parallelize method, to say which layers are split.",
    )
    if "replicate" in first:  # FSDP2 takes a mesh of one dimension for shards.
        first = {"shard": 1, **first}
    return tuple((name, first[name]) for name in _ORDER if name in first)


def cpu_context(experiment: Experiment) -> Context:
    """Returns the context in which exports build their models: one rank, on the CPU."""
    return Context(0, 1, CPU, experiment.seed)


def load_model(experiment: Experiment, checkpoint: Checkpoint) -> nn.Module:
    """Builds the model of a checkpoint's stage on the CPU, with the weights that are scored."""
    model = build_model(experiment, stage_of(checkpoint, experiment), cpu_context(experiment))
    checkpoint.restore({weights_part(checkpoint): model})
    return model
