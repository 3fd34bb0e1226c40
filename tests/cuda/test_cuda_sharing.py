"""Telling on the GPU what has changed."""

import pytest
import torch

import milepost as mp
from milepost.tensors.fingerprints import by_arithmetic, fingerprints
from tests.checkpoint.disks import StallingDisk
from tests.checkpoint.support import assert_same, copy_of, fine_tuning, steps_in
from tests.cuda.support import OVERLAPS, fine_tuning_on_the_gpu, keep_the_gpu_busy, step


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_frozen_weights_are_shared_until_one_is_written_through_data(tmp_path, overlap):
    state = fine_tuning(1024)
    frozen = state["model"].cuda()[1].weight
    with mp.Checkpointer(tmp_path, overlap=overlap) as saver:
        for number in range(4):
            step(state)
            shared = saver.save(number, state).result()
        assert shared.nbytes - shared.new_bytes >= frozen.nbytes
        assert_same(shared.load(), copy_of(state))
        keep_the_gpu_busy()
        frozen.data[700, 3].add_(1)  # Moves no version counter, and is still queued at the save.
        changed = saver.save(4, state).result()
    assert changed.new_bytes == changed.nbytes
    assert_same(changed.load(), copy_of(state))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_fingerprints_on_the_gpu_equal_the_same_arithmetic_on_the_cpu(dtype):
    def views(base):
        odd = [base[:301, :403].t(), base.view(-1)[1:], base[:, 5], base[0, 0], base[:0]]
        return [base[1, 1:9], base, *base[2:600, 1:9], *odd, base[1, 9:33].view(2, 3, 2, 2)]

    base = (torch.randn(3001, 3003) * 20).to(dtype)  # As float32, more than one piece.
    found = fingerprints(views(base.cuda()))
    assert found == list(map(by_arithmetic, views(base)))
    assert len(set(found)) == len(found)


def settled(saver, state):
    """Saves until the frozen layer is taken to be unchanged."""
    for number in range(3):
        saver.save(number, step(state)).result()
    return state["model"][1].weight


@pytest.mark.parametrize("overlap", ["auto", "all"])
def test_the_host_does_not_wait_for_the_fingerprints_of_frozen_weights(tmp_path, overlap):
    state = fine_tuning_on_the_gpu()
    state["model"].register_buffer("on_the_host", torch.ones(1 << 18))  # As bitsandbytes has.
    with mp.Checkpointer(tmp_path, overlap=overlap) as saver:
        frozen = settled(saver, state)
        expected = copy_of(step(state))
        busy = keep_the_gpu_busy()
        future = saver.save(3, state)
        assert not busy.query()
        step(state)
    shared = future.result()
    assert shared.nbytes - shared.new_bytes >= frozen.nbytes
    assert_same(shared.load(), expected)


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_an_average_that_starts_late_and_is_written_through_data_loses_no_save(tmp_path, overlap):
    state, saved = fine_tuning_on_the_gpu(), []
    with mp.Checkpointer(tmp_path, overlap=overlap, keep=mp.Keep(last=None)) as saver:
        frozen = settled(saver, state)
        for number in range(3, 6):
            step(state)
            frozen.data.mul_(0.5)
            saved.append((copy_of(state), saver.save(number, state)))
    for expected, future in saved:
        assert_same(future.result().load(), expected)


@pytest.mark.parametrize("is_tracked", [True, False])
def test_frozen_weights_written_just_before_and_after_a_save_never_mix(tmp_path, is_tracked):
    state = fine_tuning_on_the_gpu()
    disk = StallingDisk(lambda operation, path: "ckpt-00000003" in path)
    with mp.Checkpointer(disk.at(tmp_path), every=mp.Every(steps=100), overlap="auto") as saver:
        frozen = settled(saver, state)
        written = frozen if is_tracked else frozen.data
        written.add_(1)
        expected = copy_of(state)
        disk.stall()
        future = saver.save(3, state)
        written.add_(1)
        disk.release()
        assert (future.exception() is None) == is_tracked
        assert saver.is_due(4) != is_tracked
        later = saver.save(4, state)
    assert_same(later.result().load(), copy_of(state))
    if is_tracked:
        assert_same(future.result().load(), expected)
    else:
        assert 3 not in steps_in(tmp_path)


@pytest.mark.parametrize("why", ["no overlap", "pinned", "ranked"])
def test_a_save_that_no_other_can_replace_assumes_nothing(tmp_path, why):
    state = fine_tuning_on_the_gpu()
    disk = StallingDisk(lambda operation, path: "ckpt-00000003" in path)
    options = {} if why == "no overlap" else {"overlap": "auto"}
    options["keep"] = mp.Keep(best=1, metric="loss") if why == "ranked" else mp.Keep()
    with mp.Checkpointer(disk.at(tmp_path), **options) as saver:
        frozen = settled(saver, state)
        saver.pin(3 if why == "pinned" else None)
        frozen.data.add_(1)  # As merging an adapter does.
        expected = copy_of(state)
        disk.stall()
        future = saver.save(3, state, {"loss": 1.0})
        frozen.data.sub_(1)
        disk.release()
    assert_same(future.result().load(), expected)
