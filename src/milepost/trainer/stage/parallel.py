"""Spreads a stage's model over the ranks: as replicas with DDP, or as shards with FSDP2.

A task may shard its model itself, in `parallelize`, which is also how it gets tensor parallelism.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from milepost.errors import first_few, require
from milepost.experiment.builders import TENSOR_PARALLEL, MeshShape
from milepost.experiment.meta_device import TaskModels
from milepost.experiment.task import Task, defines
from milepost.tensors.dtensors import is_dtensor
from milepost.tensors.modes import reshard
from milepost.tensors.weights import Weights, weights_of
from milepost.trainer.setup import TrainerContext

_sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_sharded(model: nn.Module) -> bool:
    """Whether `shard` has been applied to this stage's model."""
    return model in _sharded


def shard(
    whole: nn.Module,
    models: TaskModels,
    context: TrainerContext,
    fill: Callable[[], None] = lambda: None,
) -> None:
    """Shards each task's model in place, by the task's `parallelize` or else block by block.

    `whole` is the stage's model, and `models` are its tasks' parts of it. `fill` gives values to a
    model that is on the meta device.
    """
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh = data_mesh = _mesh(context.job.device.type, context.ranks.size, context.mesh_shape)
    names = tuple(name for name, _ in context.mesh_shape if name != TENSOR_PARALLEL)
    if names and names != mesh.mesh_dim_names:
        data_mesh = mesh[names]
    owners = Counter(id(module) for _, _, model in models for module in model.modules())
    for _, task, model in models:
        if isinstance(model, FSDPModule):
            continue
        if defines(task, "parallelize"):
            task.parallelize(model, mesh)
            if context.mesh_shape:
                _require_averaging(task, model, [name for name in names if mesh[name].size() > 1])
            continue
        for unit in (*_units(model, owners, defines(task, "train_step")), model):
            if not isinstance(unit, FSDPModule | nn.ModuleList | nn.ModuleDict):
                fully_shard(unit, mesh=data_mesh)
    fill()
    for tensor in (*whole.parameters(), *whole.buffers()):
        if not is_dtensor(tensor):  # A plan moves only the layers that it names.
            tensor.data = tensor.data.to(context.job.device)
    if len(models) > 1 and (names or not context.mesh_shape):
        # The tasks' models may share modules, and FSDP2 allows a module only one root.
        root: Any = fully_shard(_CommonRoot(model for _, _, model in models), mesh=data_mesh)
        with torch.no_grad():
            root()
        reshard(root)
    _sharded.add(whole)


def _require_averaging(task: Task, model: nn.Module, names: list[str]) -> None:
    """Refuses weights outside FSDP2, of which each rank would silently train a copy of its own."""

    def is_averaged(parameter: Any) -> bool:
        spans = parameter.device_mesh.mesh_dim_names or () if is_dtensor(parameter) else ()
        return {*names} <= {*spans}

    left = [key for key, p in model.named_parameters() if p.requires_grad and not is_averaged(p)]
    require(
        not left,
        f"{type(task).__name__}.parallelize leaves {first_few(left)} outside FSDP2, so the ranks "
        f"wouldn't average their gradients. End with fully_shard(model, mesh=mesh[{(*names,)}]).",
    )


class _CommonRoot(nn.Module):
    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self) -> None:
        """FSDP2 makes the first module that runs its root. This empty forward claims that role."""


@functools.cache
def _mesh(device_type: str, world_size: int, shape: MeshShape) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    names, sizes = zip(*shape, strict=True) if shape else (None, (world_size,))
    return init_device_mesh(device_type, sizes, mesh_dim_names=names)


def _units(model: nn.Module, owners: Counter[int], called_apart: bool) -> Iterator[nn.Module]:
    """The submodules to shard separately, inner ones first.

    Those are blocks, modules that tasks share, and with `called_apart` the model's children, which
    a `train_step` may call directly. A module with a weight tied outside it can't be one.
    """
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def visit(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            yield from visit(child)
            inside = Counter(id(p) for _, p in child.named_parameters(remove_duplicate=False))
            untied = inside and all(uses[key] == count for key, count in inside.items())
            is_block = isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential)
            is_shared = owners[id(child)] > owners[id(parent)]
            if untied and (is_block or is_shared or (called_apart and parent is model)):
                yield child

    return visit(model)


def gathered_weights(model: nn.Module) -> Weights:
    """Returns a sharded model's whole weights, on the host. All ranks must call it.

    The device holds only one whole tensor at a time.
    """
    weights = weights_of(model)
    for key, value in weights.values.items():
        if is_dtensor(value):
            # With FSDP2's offloading the shards are on the host, where NCCL can't gather them.
            weights.values[key] = value.to(value.device_mesh.device_type).full_tensor().cpu()
    return weights


def replicate(model: nn.Module) -> nn.Module:
    """Wraps a model in DDP, in a way that resumes bit for bit."""
    # Looking for unused parameters also keeps DDP from reordering its buckets after a process's
    # first step, which would change the order of the sums, and so the bits, after a resume.
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
