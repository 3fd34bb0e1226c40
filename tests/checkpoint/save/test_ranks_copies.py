"""Ranks whose copies of a tensor differ in a single element."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import milepost as mp
from milepost.tensors.dtensors import local_part
from tests.checkpoint.disks import quick
from tests.checkpoint.support import resume, steps_in
from tests.ranks import run_ranks


def built(mesh_shape=None, placements=None):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(128, 512) for _ in range(2))
    if mesh_shape:
        mesh = init_device_mesh("cpu", mesh_shape)
        model = nn.ParameterList(distribute_tensor(p.detach(), mesh, placements) for p in model)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.step()
    tensors = [*model, optimizer.state[model[0]]["momentum_buffer"]]
    return {"model": model, "optimizer": optimizer}, [local_part(t).detach() for t in tensors]


def part_one_tensor_after_another(directory, *layout):
    state, tensors = built(*layout)
    with mp.Checkpointer(quick(directory)) as saver:
        saver.save(0, state)
        for step, tensor in enumerate(tensors, 1):
            tensor[7 + dist.get_rank(), 100] += 1
            checkpoint = saver.save(step, state).result()
            fresh, restored = built(*layout)
            checkpoint.restore(fresh, collective=True)
            assert all(map(torch.equal, restored, tensors))
    fresh, restored = built(*layout)
    resume(quick(directory), fresh)
    assert all(map(torch.equal, restored, tensors))


def part_in_every_layout(root):
    part_one_tensor_after_another(root / "plain")
    part_one_tensor_after_another(root / "replicated", (4,), [Replicate()])
    state, tensors = built((2, 2), [Replicate(), Shard(0)])
    with mp.Checkpointer(quick(root / "hybrid")) as saver:
        saver.save(0, state).result()
        tensors[1][3, 100] += dist.get_rank() == 3
        with pytest.raises(mp.SaveError, match=r"model\.1 isn't the same on the ranks"):
            saver.save(1, state)


def test_each_rank_gets_its_own_back_and_replicas_of_a_shard_are_refused(tmp_path):
    run_ranks(4, part_in_every_layout, tmp_path)
    assert steps_in(tmp_path / "hybrid") == [0]
    for layout in ("plain", "replicated"):
        weight = mp.checkpoints(tmp_path / layout)[-1].load()["model"]["0"]
        assert (weight != built()[1][0]).nonzero().tolist() == [[7, 100]]
