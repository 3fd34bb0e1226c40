"""Files of several chunks, and states so large that they are read straight into place."""

import shutil

import pytest
import torch

import milepost as mp
from tests.checkpoint.disks import CountingDisk
from tests.checkpoint.support import file_of, flip, resume

CHUNK = 8 << 20


def large(seed):
    values = torch.arange(17_000_003, dtype=torch.int32) + seed
    weights = {
        "odd": values[:7_000_003].clone(),
        "transposed": values[7_000_003:].clone().view(2500, 4000).t(),
        "bytes": torch.full((3,), seed, dtype=torch.uint8),
        "trained": torch.full((2,), float(seed), requires_grad=True),
    }
    return {"weights": weights}


def is_large(state, seed):
    return all(torch.equal(state["weights"][key], v) for key, v in large(seed)["weights"].items())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    with mp.Checkpointer(directory) as saver:
        for step in (1, 2):
            saver.save(step, large(step))
    yield directory
    shutil.rmtree(directory)


def test_a_large_state_is_read_once_into_its_own_memory(directory, monkeypatch):
    state, disk = large(0), CountingDisk()
    checkpoint = mp.checkpoints(disk.at(directory))[-1]
    assert len(checkpoint.manifest.files["weights.0"].checksums) == 9
    stale_loss = state["weights"]["trained"].square().sum()
    monkeypatch.delattr(torch, "empty_like")  # Which is how a second copy would be made.
    checkpoint.restore(state)
    assert is_large(state, 2)
    assert disk.bytes_read["weights"] <= checkpoint.nbytes + 4096
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_loss.backward()


def test_a_large_state_loads_without_a_template(directory):
    assert is_large(mp.checkpoints(directory)[0].load(), 1)


@pytest.mark.parametrize("offset", [CHUNK - 1, CHUNK, -1])
def test_damage_is_found_on_either_side_of_a_chunks_edge(directory, offset):
    checkpoint = mp.checkpoints(directory)[-1]
    file = file_of(checkpoint, "weights")
    start = offset % file.stat().st_size // CHUNK * CHUNK
    flip(file, offset)
    try:
        for read in (checkpoint.verify, checkpoint.load):
            with pytest.raises(mp.DamagedError, match=f"bytes {start:,} to"):
                read()
    finally:
        flip(file, offset)


def test_a_half_restored_large_state_is_wholly_replaced_by_the_older_one(directory, tmp_path):
    copy, state = shutil.copytree(directory, tmp_path / "copy"), large(0)
    flip(file_of(mp.checkpoints(copy)[-1], "weights"))
    assert resume(copy, state) == 1
    assert is_large(state, 1)
    shutil.rmtree(copy)
