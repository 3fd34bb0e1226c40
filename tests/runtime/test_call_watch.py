import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

import milepost as mp
from tests.checkpoint.support import steps_in
from tests.ranks import run_ranks

STATE = {"weights": torch.ones(3)}


def save_on_one_rank(directory, meanwhile, saving_rank):
    rank, said = dist.get_rank(), ""
    try:
        with mp.Checkpointer(directory, every=mp.Every(steps=100)) as saver:
            saver.resume(STATE)
            if rank == saving_rank:
                saver.save(1, STATE)
            elif meanwhile == "trains":
                dist.all_reduce(torch.ones(1))
            elif meanwhile == "asks":
                saver.maybe_save(1, STATE)
    except mp.MilepostError as error:
        said = f"{type(error).__name__}: {error}"
    if rank == saving_rank and meanwhile == "trains":
        with suppress(RuntimeError):
            dist.all_reduce(torch.ones(1))  # This frees the others.
    return said


@pytest.mark.parametrize(
    ("size", "meanwhile", "rank"),
    [(2, "trains", 0), (2, "asks", 0), (2, "ends", 0), (2, "ends", 1), (3, "trains", 2)],
)
def test_a_save_on_one_rank_alone_is_told_its_cause(tmp_path, size, meanwhile, rank):
    said = run_ranks(size, save_on_one_rank, tmp_path, meanwhile, rank, timeout=40)[rank]
    assert said.startswith("UsageError") and "`if rank == 0:`" in said and "again" not in said


def save_with_a_slow_rank(directory):
    rank = dist.get_rank()
    with mp.Checkpointer(directory) as saver:
        dist.all_reduce(torch.ones(1))
        # As in a pipeline, the middle rank has begun more operations than the others.
        for other in (0, 2) if rank == 1 else (1,):
            (dist.send if rank == 1 else dist.recv)(torch.ones(1), other)
        time.sleep(4 * (rank == 1))
        saver.save(1, STATE)


def test_a_slow_rank_is_waited_for(tmp_path):
    run_ranks(3, save_with_a_slow_rank, tmp_path)
    assert steps_in(tmp_path) == [1]
