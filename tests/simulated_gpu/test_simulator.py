"""The simulator finds each kind of missing wait, and passes the same code with the wait."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.ranks import run_ranks
from tests.simulated_gpu import KIND, KIND_VARIABLE, native
from tests.simulated_gpu.timeline import RaceError, timeline

pytestmark = pytest.mark.skipif(KIND != "cuda", reason="needs the simulated GPU")


@pytest.fixture
def races():
    yield timeline.races
    timeline.races.clear()


def test_a_read_on_another_stream_must_wait_for_the_write(races):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(RaceError, match=r"sum.* reads .*fill_.* writes"):
        values.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert values.sum().item() == 4
    assert len(races) == 1


def test_streams_may_write_apart_in_one_tensor_and_both_read_it():
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    values[:2].add_(values[3])
    with torch.cuda.stream(side):
        values[2:3].sub_(values[3])
    torch.cuda.synchronize()
    assert values.tolist() == [2, 2, 0, 1]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_another_stream_still_reads_must_not_be_reused(races, is_recorded):
    values, side = torch.ones(12_345, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if is_recorded:
        values.record_stream(side)
    del values
    with contextlib.suppress(RaceError):
        torch.zeros(12_345, device="cuda")
    torch.cuda.synchronize()
    assert len(races) == (not is_recorded)


def test_a_copy_to_pinned_memory_arrives_only_when_the_host_waits():
    host = torch.zeros(4, pin_memory=True)
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    assert (host.sum(), done.query()) == (0, False)
    done.synchronize()
    assert (host.sum(), done.query()) == (4, True)


def test_pinned_memory_must_not_change_under_a_copy(races):
    host = torch.zeros(4, pin_memory=True)
    host.to("cuda", non_blocking=True)
    host += 1
    torch.cuda.synchronize()
    assert "still reading" in str(*races)


def test_a_background_threads_wait_does_not_stand_in_for_the_trainings(races):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    (waiter := threading.Thread(target=side.synchronize)).start()
    sum(range(2_000_000))  # The other thread has time to reach its wait.
    with pytest.raises(RaceError):
        values.add_(1)
    waiter.join()
    assert values.add_(1).sum().item() >= 8


def test_devices_have_their_own_tensors_generators_and_memory():
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")
    torch.manual_seed(3)
    first = torch.rand(4, device="cuda:0").cpu()
    assert not torch.equal(torch.rand(4, device="cuda:0").cpu(), first)
    assert torch.equal(torch.rand(4, device="cuda:1").cpu(), first)
    own = torch.Generator("cuda").manual_seed(3)
    assert torch.equal(torch.rand(4, device="cuda", generator=own).cpu(), first)
    ballast = torch.empty(native.CAPACITY * 3 // 4, dtype=torch.uint8, device="cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(ballast)
    assert torch.empty_like(ballast, device="cuda:0").device.index == 0
    del ballast
    torch.cuda.empty_cache()


ANOTHER_DEVICE = """
import pytest, torch
layer = torch.nn.Linear(2, 1).to("sim:1")
layer(torch.ones(3, 2, device="sim:1")).sum().backward()
assert layer.weight.grad.tolist() == [[3, 3]]
assert torch.accelerator.current_accelerator().type == "sim" and not torch.cuda.is_available()
with pytest.raises(TypeError, match="no float64"):
    layer.double()
"""


def test_as_another_accelerator_it_trains_and_has_no_float64():
    environment = os.environ | {KIND_VARIABLE: "sim"}
    assert subprocess.run([sys.executable, "-c", ANOTHER_DEVICE], env=environment).returncode == 0


def gradient_of(wrap):
    torch.cuda.set_device(rank := dist.get_rank())
    group = dist.new_group(backend="nccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=group)
    model = layer = nn.Linear(2, 2, bias=False).cuda()
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(layer, process_group=group)
    else:
        fully_shard(layer, mesh=dist.DeviceMesh.from_group(group, "cuda"))
    model(torch.full((1, 2), rank + 1.0, device="cuda")).sum().backward()
    gradient = layer.weight.grad if wrap == "ddp" else layer.weight.grad.full_tensor()
    return gradient.device.index, gradient.tolist()


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_two_ranks_average_their_gradients(wrap):
    mean = [[1.5, 1.5], [1.5, 1.5]]
    assert run_ranks(2, gradient_of, wrap) == [(0, mean), (1, mean)]


def test_the_other_tests_see_no_gpu_on_a_machine_that_has_some():
    script = "import tests.conftest, torch; print(torch.cuda.device_count())"
    environment = {k: v for k, v in os.environ.items() if k != "MILEPOST_TEST_GPU"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"0\n"
