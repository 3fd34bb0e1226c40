import os
import random
import signal
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import milepost as mp
from milepost.lifecycle import save_schedule
from tests.checkpoint.disks import FillingDisk, WatchedDisk
from tests.checkpoint.sharded import gathered, odd_training
from tests.checkpoint.support import (
    assert_same,
    litter_in,
    number_in,
    numbered,
    resume,
    save,
    steps_in,
    train,
)
from tests.ranks import Died, run_ranks


def save_each_step_with_jitter(directory):
    def jitter(operation, path, *arguments):
        if dist.get_rank() == 1 and operation == "fsync":
            time.sleep(random.random() / 100)

    state, expected = odd_training("ddp"), {}
    root = WatchedDisk(jitter).at(directory)
    with mp.Checkpointer(root, keep=mp.Keep(last=None), overlap="all") as saver:
        for step in range(1, 51):
            expected[step] = gathered(train(state))
            saver.save(step, state)
    return expected


@pytest.mark.slow
def test_fifty_saves_beside_the_trainings_collectives_with_a_jittering_writer(tmp_path):
    expected, _ = run_ranks(2, save_each_step_with_jitter, tmp_path)
    assert_same({c.step: c.load() for c in mp.checkpoints(tmp_path)}, expected)


def save_by_unequal_clocks(directory):
    clock = save_schedule.time = SimpleNamespace(now=0, time=time.time)
    clock.monotonic = lambda: clock.now
    saved = []
    with mp.Checkpointer(directory, every=mp.Every(seconds=60)) as saver:
        for step in range(1, 10):
            clock.now += [1, 25, 11][dist.get_rank()]
            if saver.maybe_save(step, numbered(step)):
                saved.append(step)
    return saved


def test_ranks_with_unequal_clocks_save_the_same_steps(tmp_path):
    assert run_ranks(3, save_by_unequal_clocks, tmp_path) == [[3, 6, 9]] * 3


def fail_in_every_way_then_save(directory):
    rank, disk = dist.get_rank(), FillingDisk()
    with mp.Checkpointer(disk.at(directory), every=mp.Every(steps=1)) as saver:

        def expect_failure(message, step, state):
            with pytest.raises(mp.MilepostError, match=message):
                saver.save(step, state)
                saver.wait()
            dist.barrier()
            assert (steps_in(directory), litter_in(directory)) == ([1], [])
            dist.barrier()

        saver.save(1, numbered(1)).result()
        for culprit in (0, 1):
            disk.full = rank == culprit
            expect_failure("No space left|disk is full", 2, numbered(2))
            disk.full = False
            unstorable = {"x": [object() if rank == culprit else 0]}
            expect_failure(r"x\.0 can't be saved", 2, unstorable)
        expect_failure("Rank 1 is saving step 3, and rank 0 step 2", 2 + rank, numbered(2))
        expect_failure("ranks 0 and 1 differ", 2, {"model": nn.Linear(1, 1 + rank)})
        expect_failure("ranks 0 and 1 differ", 2, {f"part{rank}": torch.ones(1)})
        with pytest.raises(mp.UsageError):  # At once on every rank, not only at a later wait.
            saver.save(2, unstorable)
        with pytest.raises(mp.LockedError):
            mp.Checkpointer(directory)
        saver.maybe_save(2, numbered(2))
    with pytest.raises(mp.MismatchError, match=r"\[5\] there and \[6\] here"):
        resume(directory, {"weights": torch.ones(5 + rank)})


def test_one_ranks_failure_is_everyones_and_the_step_can_be_saved_again(tmp_path):
    run_ranks(2, fail_in_every_way_then_save, tmp_path)
    assert [number_in(checkpoint) for checkpoint in mp.checkpoints(tmp_path)] == [1, 2]


def die_in_the_second_save(directory, victim):
    def die(operation, path, *arguments):
        if dist.get_rank() == victim and operation == "truncate" and "ckpt-00000002" in path:
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        pytest.raises(mp.SaveError, match=r"Step 2 wasn't saved .* lost touch"),
        mp.Checkpointer(WatchedDisk(die).at(directory)) as saver,
    ):
        for step in (1, 2):
            saver.save(step, numbered(step))
    return "survived"


def resume_and_save_again(directory):
    assert resume(directory, numbered(0)) == 1
    save(directory, numbered(2), 2)


@pytest.mark.parametrize(("size", "victim"), [(2, 0), (3, 1)])
def test_a_rank_that_dies_hangs_no_one_and_publishes_nothing(tmp_path, size, victim):
    results = run_ranks(size, die_in_the_second_save, tmp_path, victim, deaths=True)
    assert results == [Died(-9) if rank == victim else "survived" for rank in range(size)]
    assert steps_in(tmp_path) == [1]
    assert list(tmp_path.glob("ckpt-00000002/unfinished.*")), "A late file would look like damage."
    run_ranks(size, resume_and_save_again, tmp_path)
    assert (number_in(mp.checkpoints(tmp_path)[-1]), litter_in(tmp_path)) == (2, [])


def leave_the_loop_on_one_rank(directory):
    with pytest.raises((KeyError, mp.MilepostError)) as caught, mp.Checkpointer(directory) as saver:
        saver.save(1, numbered(1))
        if dist.get_rank() == 1:
            raise KeyError
        saver.save(2, numbered(2))
    dist.barrier()  # The rank that left is still alive.
    return str(caught.value)


def test_a_rank_that_leaves_its_loop_ends_the_others_next_save(tmp_path):
    assert "lost touch" in run_ranks(2, leave_the_loop_on_one_rank, tmp_path)[0]
    assert steps_in(tmp_path) == [1]


def save_alone(directory):
    if dist.get_rank() == 1:
        save(directory, numbered(7), collective=False)
    dist.barrier()


def test_one_rank_can_save_by_itself(tmp_path):
    run_ranks(2, save_alone, tmp_path)
    assert number_in(*mp.checkpoints(tmp_path)) == 7
