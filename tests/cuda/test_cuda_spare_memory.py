"""The snapshot in a GPU's spare memory. These tests need the card to themselves."""

import gc
from unittest import mock

import pytest
import torch

import milepost as mp
from milepost.device import cuda
from tests.checkpoint.disks import StallingDisk
from tests.checkpoint.support import assert_same, copy_of
from tests.cuda.support import OVERLAPS, keep_the_gpu_busy, step, trained
from tests.waiting import wait_until

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _no_earlier_peak():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def fill_the_card():
    ballast = []

    def fill(*, leaving):
        torch.cuda.empty_cache()
        size = torch.cuda.mem_get_info()[0] - leaving
        ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        return ballast

    yield fill
    ballast.clear()
    torch.cuda.empty_cache()


def stream_of(saver, state):
    return saver._writer._pipeline._streams.of([state["model"][0].weight])[0]


def save_and_step(saver, number, state):
    """Returns the checkpoint, and how much of the GPU's memory the save set aside."""
    sizes, allocate = [], cuda.CopyStream.spare_block

    def noting(stream, size):
        block = allocate(stream, size)
        sizes.append(size)
        return block

    with mock.patch.object(cuda.CopyStream, "spare_block", noting):
        future = saver.save(number, state)
    step(state)
    saver.wait()
    return future.result(), sum(sizes)


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_from_the_second_save_on_the_state_is_set_aside_in_one_reused_block(tmp_path, overlap):
    state, reserved = trained(), []
    with mp.Checkpointer(tmp_path, overlap=overlap) as saver:
        assert save_and_step(saver, 0, state)[1] == 0
        for number in (1, 2, 3):
            expected = copy_of(state)
            checkpoint, held = save_and_step(saver, number, state)
            assert held == pytest.approx(checkpoint.nbytes, rel=0.1)
            assert_same(checkpoint.load(), expected)
            del expected
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < checkpoint.nbytes / 2


def test_the_block_is_given_back_before_the_disk_has_caught_up(tmp_path):
    state, disk = trained(), StallingDisk()
    with mp.Checkpointer(disk.at(tmp_path)) as saver:
        save_and_step(saver, 0, state)
        before, stream = torch.cuda.memory_allocated(), stream_of(saver, state)
        disk.stall()
        try:
            saver.save(1, state)
            assert stream._block_size > MIB
            wait_until(lambda: torch.cuda.memory_allocated() < before + MIB)
        finally:
            disk.release()


def test_nothing_is_taken_after_the_script_has_hidden_its_peak(tmp_path, fill_the_card):
    state = trained()
    with mp.Checkpointer(tmp_path) as saver:
        save_and_step(saver, 0, state)
        fill_the_card(leaving=512 * MIB).clear()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        saver.save(1, state)
        assert stream_of(saver, state)._block_size == 0
        assert [save_and_step(saver, number, state)[1] > 0 for number in (1, 2)] == [False, True]


def test_another_allocator_is_asked_for_no_statistics(tmp_path, monkeypatch):
    state = trained(64)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    monkeypatch.setattr(torch.cuda, "memory_stats", mock.Mock(side_effect=RuntimeError))
    with mp.Checkpointer(tmp_path) as saver:
        assert [save_and_step(saver, number, state)[1] for number in range(2)] == [0, 0]


def test_tensors_of_two_subclasses_are_set_aside(tmp_path):
    kinds = [type(name, (torch.Tensor,), {}) for name in ("One", "Other")]
    state = {k.__name__: torch.ones(4, device="cuda").as_subclass(k) for k in kinds}
    with mp.Checkpointer(tmp_path) as saver:
        saved = [saver.save(number, {"both": state}).result() for number in range(2)]
    assert [value.tolist() for value in saved[-1].load()["both"].values()] == [[1] * 4] * 2


@pytest.mark.usefixtures("_no_spare_memory")
def test_the_variable_keeps_a_save_from_taking_the_gpus_memory(tmp_path):
    state = trained()
    with mp.Checkpointer(tmp_path) as saver:
        assert [save_and_step(saver, number, state)[1] for number in range(2)] == [0, 0]


def test_what_was_set_aside_drains_through_a_small_ring_while_the_training_goes_on(tmp_path):
    state = trained(4096)
    with mp.Checkpointer(tmp_path, memory=32 * MIB) as saver:
        saver.save(0, state).result()
        keep_the_gpu_busy()
        step(state)
        expected, future = copy_of(state), saver.save(1, state)
        while not future.done():
            step(state)
    assert_same(future.result().load(), expected)


@pytest.mark.parametrize("is_seen", [True, False], ids=["measured", "filled after the measuring"])
def test_on_a_nearly_full_card_a_save_falls_back(tmp_path, monkeypatch, fill_the_card, is_seen):
    state = trained(8192)
    with mp.Checkpointer(tmp_path, overlap="optimizer") as saver:
        save_and_step(saver, 0, state)
        expected = copy_of(state)
        fill_the_card(leaving=512 * MIB)  # The state takes 768.
        stream_of(saver, state).spare_bytes()  # So that it isn't the emptied cache that decides.
        if not is_seen:
            monkeypatch.setattr(cuda.CopyStream, "spare_bytes", lambda self: 4096 * MIB)
        refusals = torch.cuda.memory_stats()["num_ooms"]
        checkpoint, held = save_and_step(saver, 1, state)
    assert held == 0
    assert torch.cuda.memory_stats()["num_ooms"] - refusals == (0 if is_seen else 1)
    assert_same(checkpoint.load(), expected)


def test_deterministic_modes_filling_of_new_memory_never_lands_on_the_snapshot(tmp_path):
    state = trained()
    with mp.Checkpointer(tmp_path) as saver:
        for number in range(2):  # Allocating may wait for the GPU, so the block is made now.
            saver.save(number, state).result()
            step(state)
        expected = copy_of(state)
        with torch.cuda.stream(stream_of(saver, state)._side):
            keep_the_gpu_busy()
        torch.use_deterministic_algorithms(True)
        try:
            checkpoint = saver.save(2, state).result()
        finally:
            torch.use_deterministic_algorithms(False)
    assert_same(checkpoint.load(), expected)
