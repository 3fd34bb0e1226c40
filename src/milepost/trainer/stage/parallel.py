"""Measures and scales gradients, whether they are dense, sparse or sharded."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from milepost.errors import first_few, require
from milepost.experiment.builders import TENSOR_PARALLEL, MeshShape
from milepost.experiment.meta_device import Models
from milepost.experiment.task import Task, defines
from milepost.tensors.dtensors import is_dtensor, local_part
from milepost.tensors.modes import reshard
from milepost.tensors.optimizers import parameters_of
from milepost.tensors.weights import Weights, weights_of
from milepost.trainer.setup import TrainerContext


def total_norm(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    norms = []
    for group in _by_mesh(parameters) or [[]]:
        gradients: list[Any] = [parameter.grad for parameter in group]
        # A sparse gradient may list a row several times, and the parts must be added up first.
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        norm: Any = nn.utils.get_total_norm(dense)
        norms.append(norm.full_tensor() if is_dtensor(norm) else norm)
    return norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)


def clip(parameters: Sequence[torch.Tensor], limit: float, norm: torch.Tensor) -> None:
    sparse = {p for p in parameters if p.grad is not None and p.grad.is_sparse}
    for group in _by_mesh([p for p in parameters if p not in sparse]):
        nn.utils.clip_grads_with_norm_(group, limit, norm)
    for parameter in sparse:
        scale_gradient(parameter, (limit / (norm + 1e-6)).clamp(max=1.0))  # Torch's formula.


def _by_mesh(parameters: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Those with a gradient. One of torch's operations can't span several meshes."""
    groups: dict[object, list[torch.Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


def scale_gradient(parameter: torch.Tensor, factor: Any) -> None:
    if parameter.grad is None:
        return
    if parameter.grad.is_sparse:  # Not in place, since its rows may share memory.
        parameter.grad = parameter.grad * factor
    else:
        local_part(parameter.grad).mul_(factor)


_sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_sharded(model: nn.Module) -> bool:
    return model in _sharded


def shard(
    whole: nn.Module,
    models: Models,
    context: TrainerContext,
    fill: Callable[[], None] = lambda: None,
) -> None:
    """Shards each task's model in place, by the task's `parallelize` or else block by block.

    `fill` gives values to a model that is on the meta device.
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
    """Ranks with different batches would each train a copy of their own, with no error."""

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
    """On the host. The device holds only one whole tensor at a time."""
    weights = weights_of(model)
    for key, value in weights.values.items():
        if is_dtensor(value):
            # With FSDP2's offloading the shards are on the host, where NCCL can't gather them.
            weights.values[key] = value.to(value.device_mesh.device_type).full_tensor().cpu()
    return weights


def replicate(model: nn.Module) -> nn.Module:
    # Looking for unused parameters also keeps DDP from reordering its buckets after a process's
    # first step, which would change the order of the sums, and so the bits, after a resume.
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def add_up_gradients(parameters: Iterable[torch.Tensor], share: float) -> None:
    """Each gradient becomes the ranks' sum, in which this rank's counts by `share`."""
    for parameter in parameters:
        if parameter.grad is not None and not is_dtensor(parameter):
            scale_gradient(parameter, share)
            dist.all_reduce(parameter.grad)


def average_gradients_at_each_step(
    optimizers: Iterable[torch.optim.Optimizer], share: Callable[[], float]
) -> None:
    """Does DDP's work for a `train_step`, which may call any submodule and step at any time."""

    def average(optimizer: torch.optim.Optimizer, arguments: Any, keywords: Any) -> Any:
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)

        def averaged_closure() -> torch.Tensor:
            # The loss is averaged too, so that the ranks' line searches agree.
            loss: torch.Tensor = closure().detach() * share()
            add_up_gradients(parameters_of(optimizer), share())
            dist.all_reduce(loss)
            return loss

        if closure:
            return arguments[:1], keywords | {"closure": averaged_closure}
        return add_up_gradients(parameters_of(optimizer), share())

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(average)
