"""Telling on the GPU what has changed."""

import pytest
import torch

import milepost as mp
from milepost.tensors.fingerprints import by_arithmetic, fingerprints
from tests.checkpoint.support import assert_same, copy_of, fine_tuning
from tests.cuda.support import OVERLAPS, keep_the_gpu_busy, step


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
        return [base, base[:301, :403].t(), base.view(-1)[1:], base[:, 5], base[0, 0], base[:0]]

    base = (torch.randn(3001, 3003) * 20).to(dtype)  # As float32, more than one piece.
    found = fingerprints(views(base.cuda()))
    assert found == by_arithmetic(views(base))
    assert len(set(found)) == len(found)
