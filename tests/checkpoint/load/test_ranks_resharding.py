import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import milepost as mp
from tests.checkpoint.disks import CountingDisk
from tests.checkpoint.sharded import counting, gathered, mesh, odd_training, spread
from tests.checkpoint.support import assert_same, file_of, flip, resume, save, train
from tests.ranks import run_ranks


def resume_train_and_save(directory, parallel):
    state = odd_training(parallel)
    with mp.Checkpointer(directory, overlap="all") as saver:
        step = saver.resume(state)
        resumed = gathered(state)
        saved = gathered(train(state))
        saver.save(step + 1, state)
        next_step = gathered(train(state))
        saver.resume(state)
        assert_same(gathered(train(state)), next_step)
    return resumed, saved


@pytest.mark.slow
def test_a_run_moves_between_numbers_of_ranks_and_kinds_of_parallelism(tmp_path):
    expected = None
    for size, parallel in [
        (2, "fsdp"),
        (0, None),
        (3, "fsdp"),
        (2, "ddp"),
        (1, "fsdp"),
        (3, "ddp"),
    ]:
        if size:
            results = run_ranks(size, resume_train_and_save, tmp_path, parallel)
        else:
            results = [resume_train_and_save(tmp_path, parallel)]
        for resumed, _ in results if expected else ():
            assert_same(resumed, expected)
        expected = results[0][1]
        newest = mp.checkpoints(tmp_path)[-1]
        newest.verify()
        assert_same(newest.load(), expected)
    assert newest.step == 6


class Average:
    """A user's object that holds a DTensor."""

    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


def save_by_columns(directory):
    tensors = {
        "matrix": spread(counting(5, 7), Shard(1)),
        "cube": spread(counting(2, 1, 5), Shard(2)),
    }
    save(directory, {"tensors": tensors, "average": Average(spread(counting(5), Shard(0)))})


def restore_in_every_placement(directory):
    checkpoint = mp.checkpoints(directory)[0]
    for placement in (Shard(0), Shard(1), Replicate()):
        wholes = {"matrix": counting(5, 7), "cube": counting(2, 1, 5)}
        tensors = {name: spread(whole * 0, placement) for name, whole in wholes.items()}
        average = Average(spread(counting(5) * 0, Shard(0)))
        checkpoint.restore({"tensors": tensors, "average": average})
        assert_same(gathered(tensors), wholes)
        assert_same(average.tensor.full_tensor(), counting(5))
    with pytest.raises(mp.UsageError, match="matrix can't be restored: its placement is Partial"):
        partial = DTensor.from_local(counting(5, 7), mesh(), [Partial()])
        checkpoint.restore({"tensors": {"matrix": partial}})


def test_column_shards_of_odd_sizes_restore_into_any_placement(tmp_path):
    run_ranks(2, save_by_columns, tmp_path)
    for size in (1, 3):
        run_ranks(size, restore_in_every_placement, tmp_path)


def save_on_a_grid(directory):
    grid = mesh(2, 2)
    state = {
        "own": [torch.ones(1) for _ in range(dist.get_rank())],
        "tensors": {
            "tiled": spread(counting(5, 7), Shard(0), Shard(1), over=grid),
            "twice": spread(counting(7, 2), Shard(0), Shard(0), over=grid),
            "hybrid": spread(counting(5, 3), Replicate(), Shard(0), over=grid),
        },
    }
    save(directory, state)


def test_a_mesh_of_two_dimensions_stores_each_element_once(tmp_path):
    run_ranks(4, save_on_a_grid, tmp_path)
    expected = {"tiled": counting(5, 7), "twice": counting(7, 2), "hybrid": counting(5, 3)}
    assert_same(mp.checkpoints(tmp_path)[0].load("tensors")["tensors"], expected)
    pieces = [t for file in tmp_path.glob("*/tensors.*") for t in load_file(file).values()]
    assert sum(piece.numel() for piece in pieces) == 35 + 14 + 15


def per_rank_state(offset):
    rank = dist.get_rank() + offset
    model = nn.Sequential(nn.Linear(300, 301), nn.BatchNorm1d(301), nn.Linear(301, 9))
    model[1].running_mean.fill_(rank)
    expert = nn.Linear(1, 1)
    expert.per_rank, expert.bias.data[0] = True, rank
    own = {"rank": rank, "generator": torch.full((rank + 1,), rank)[-1:]}
    return {"model": model, "expert": expert, "own": own, "same": {"epoch": 3}}


def save_own_state(directory):
    save(directory, per_rank_state(0))


def restore_own_state(directory):
    state = per_rank_state(10)
    resume(directory, state)
    tensors = state["own"]["generator"], state["expert"].bias, state["model"][1].running_mean[0]
    return state["own"]["rank"], *(tensor.item() for tensor in tensors)


def test_ranks_divide_what_is_replicated_and_keep_what_is_their_own(tmp_path):
    run_ranks(2, save_own_state, tmp_path)
    sizes = [file.stat().st_size - 4096 for file in tmp_path.glob("*/model.*")]
    whole = 4 * (300 * 301 + 301 + 4 * 301 + 301 * 9 + 9) + 8
    whole += 4 * 301  # The one buffer that differs is stored for both.
    assert (len(sizes), sum(sizes)) == (2, whole) and max(sizes) < 0.55 * whole
    parts = mp.checkpoints(tmp_path)[0].manifest.parts
    assert (len(parts["own"]), len(parts["same"]), len(parts["model"])) == (2, 1, 1)
    assert run_ranks(3, restore_own_state, tmp_path) == [(0, 0, 0, 0), (1, 1, 1, 0), (0, 0, 0, 0)]


ROWS = 12 << 10
"""Of 4 KiB each, which makes three chunks and a little for each of two ranks."""


def save_rows(directory):
    for step in (1, 2):
        save(directory, {"rows": spread(counting(ROWS, 1024) + step, Shard(0))}, step)


def restore_rows(directory):
    disk, rows = CountingDisk(), spread(torch.zeros(ROWS, 1024, dtype=torch.int32), Shard(0))
    step = resume(disk.at(directory), {"rows": rows})
    assert torch.equal(rows.to_local(), spread(counting(ROWS, 1024) + step, Shard(0)).to_local())
    return step, disk.bytes_read["rows"] >> 20


@pytest.mark.slow
def test_a_rank_reads_only_its_chunks_and_one_ranks_damage_sends_all_back(tmp_path):
    run_ranks(2, save_rows, tmp_path)
    # Of 48 MiB a rank needs 16, and each header shifts its file's rows into one more chunk.
    assert run_ranks(3, restore_rows, tmp_path) == [(2, 24), (2, 24), (2, 16)]
    flip(file_of(mp.checkpoints(tmp_path)[-1], "rows", rank=1))
    assert [step for step, _ in run_ranks(2, restore_rows, tmp_path)] == [1, 1]
    assert len(list(tmp_path.glob("damaged-*"))) == 1
