"""Restores into a GPU, and sidecars that share one."""

import shutil

import pytest
import torch

import milepost as mp
from milepost.checkpoint.load import pinning
from milepost.sidecar.shared_gpu import Card
from tests.checkpoint.load.test_holdings import follow, save_run
from tests.checkpoint.support import file_of, fine_tuning, flip, python, save
from tests.support import saved
from tests.tasks import lenet


def large():
    generator = torch.Generator().manual_seed(0)
    return {
        "dense": torch.randn(5000, 4001, generator=generator),
        "filters": torch.randn(64, 32, 3, 3, generator=generator),
        "odd": torch.randn(7, generator=generator).bfloat16(),
    }


def blank(state):
    live = {key: torch.zeros_like(value, device="cuda") for key, value in state.items()}
    return live | {"filters": live["filters"].contiguous(memory_format=torch.channels_last)}


def test_a_large_restore_goes_through_pinned_chunks_on_any_stream(tmp_path, monkeypatch):
    state, was_pinned, free = large(), [], pinning.PinnedScratch._free

    def note(scratch, memory):
        was_pinned.append(torch.frombuffer(memory, dtype=torch.uint8).is_pinned())
        free(scratch, memory)

    monkeypatch.setattr(pinning.PinnedScratch, "_free", note)
    checkpoint = save(tmp_path, {"part": state})
    with torch.cuda.stream(torch.cuda.Stream()):
        live = blank(state)
        checkpoint.restore({"part": live})
        assert all(torch.equal(live[key].cpu(), value) for key, value in state.items())
    assert was_pinned and all(was_pinned)


def test_no_byte_of_a_damaged_chunk_reaches_the_gpu(tmp_path):
    checkpoint = save(tmp_path, {"part": torch.ones(20 << 20)})
    flip(file_of(checkpoint, "part"))
    live = torch.zeros(20 << 20, device="cuda")
    with pytest.raises(mp.DamagedError):
        checkpoint.restore({"part": live})
    assert live[-2:].tolist() == [0, 0]


def test_a_follower_on_a_gpu_reads_again_only_what_has_changed(tmp_path):
    def spoil(step, model):
        if step == 2:
            model[1].weight.data[-1, -1].neg_()

    save_run(tmp_path)
    assert follow(tmp_path, fine_tuning()["model"].cuda(), spoil) == [True, False, True, False]


@pytest.fixture
def _one_shareable_gpu():
    if torch.cuda.device_count() > 1 or not shutil.which("nvidia-smi"):
        pytest.skip("needs nvidia-smi and one visible GPU")


@pytest.mark.usefixtures("_one_shareable_gpu")
def test_the_limit_makes_the_sidecar_fail_and_is_lifted_afterwards():
    card = Card()
    memory = card.memory()
    assert memory.total == pytest.approx(torch.cuda.mem_get_info()[1], rel=0.1)
    torch.cuda.empty_cache()
    size = torch.cuda.memory_reserved() + (512 << 20)
    card.take((size - (256 << 20)) / memory.total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device="cuda")
    finally:
        card.give_back()
    assert torch.empty(size, dtype=torch.uint8, device="cuda").is_cuda


SIDECAR = """
import sys, torch, milepost as mp
from milepost.sidecar.shared_gpu import Card
from tests.tasks import lenet
card = Card()
assert card.is_candidate() and card.memory() and not torch.cuda.is_initialized()
mp.RunnerManager(lenet, sys.argv[1]).run("eval_dev")
assert torch.cuda.max_memory_allocated() and torch.cuda.get_per_process_memory_fraction() == 1
"""


@pytest.mark.usefixtures("_one_shareable_gpu")
def test_a_sidecar_decides_without_cuda_and_then_scores_on_the_only_gpu(tmp_path):
    with mp.Trainer(lenet, tmp_path) as trainer:
        trainer.train()
        expected = trainer.evaluate()["validation_loss"]
    with python(SIDECAR, tmp_path) as sidecar:
        assert sidecar.wait() == 0
    assert saved(tmp_path)[-1].scores["eval_dev/loss"] == pytest.approx(expected, rel=1e-3)
