"""Several ranks store only what changed, through a small ring, at a pace that they agree on."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import milepost as mp
from milepost.tensors.dtensors import local_part
from tests.checkpoint.disks import quick
from tests.checkpoint.sharded import gathered, mesh
from tests.checkpoint.support import assert_same, copy_of, fine_tuning, numbered, train
from tests.ranks import run_ranks


def fine_tune(directory, parallel):
    """The last rank alone changes its share of a frozen bias, and has a table that stays."""
    model, rank = fine_tuning(512)["model"], dist.get_rank()
    layer = model[1]
    if parallel == "fsdp":
        fully_shard(model, mesh=mesh())
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    state, own = {"model": model, "optimizer": optimizer}, {"own": [torch.full((1 << 18,), rank)]}
    expected, shares = {}, []
    for steps in (range(1, 9), range(9, 11)):
        keep = mp.Keep(last=None)
        with mp.Checkpointer(quick(directory), keep=keep, overlap="all", memory=1) as saver:
            saver.resume(state | own)
            for step in steps:
                train(state)
                if step == 4 and (parallel == "ddp" or rank == dist.get_world_size() - 1):
                    local_part(layer.bias).data += 1
                expected[step] = gathered(state)
                checkpoint = saver.save(step, state | own).result()
                shares.append(checkpoint.new_bytes < 300_000)
                assert_same(checkpoint.load("own")["own"], own["own"])
    return expected, shares


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_share_their_pieces_and_regroup_alike_when_one_sees_a_change(tmp_path, parallel):
    (expected, shares), (_, others) = run_ranks(2, fine_tune, tmp_path, parallel)
    assert_same({c.step: c.load("model", "optimizer") for c in mp.checkpoints(tmp_path)}, expected)
    assert shares == others
    assert shares[:4] == [False, False, True, False]
    assert shares[6:] == [True] * 4


def freeze_on_one_rank(directory):
    model = fine_tuning()["model"]
    model[1].requires_grad_(dist.get_rank() == 0)
    with mp.Checkpointer(quick(directory)) as saver:
        saved = [saver.save(step, {"model": model}).result() for step in range(5)]
    assert_same(saved[-1].load()["model"], dict(model.state_dict()))
    return saved[-1].new_bytes


def test_ranks_that_disagree_on_what_is_frozen_go_by_content_alone(tmp_path):
    assert run_ranks(2, freeze_on_one_rank, tmp_path) == [0, 0]


def part_in_few_places(directory):
    """After each change, every rank must get its own values back."""

    def build():
        shapes = {"table": (5000, 64), "flat": (300_000,), "dense": (64, 64)}
        return nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})

    # The last is one element of a row, which is looked for only once something else has differed.
    for changes in ([("flat", 77)], [("table", 4321), ("dense", (5, 6))]):
        model, again = build(), build()
        with mp.Checkpointer(quick(directory / changes[0][0])) as saver:
            for step, (name, place) in enumerate(changes):
                model[name].data[place] = dist.get_rank()
                saver.save(step, {"model": model})
                saver.resume({"model": again})
                assert_same(copy_of(again), copy_of(model))


def test_copies_that_differ_in_one_row_are_saved_by_each_rank(tmp_path):
    assert run_ranks(2, part_in_few_places, tmp_path) == [None, None]


def save_by_overhead(directory):
    saved = []
    with mp.Checkpointer(quick(directory), every=mp.Every(overhead=0.5)) as saver:
        for step in range(1, 100_000):
            time.sleep(0.002 * dist.get_rank())
            saved += [step] if saver.maybe_save(step, numbered(step)) else []
            if len(saved) == 4:
                return saved
    return None


def test_ranks_with_unequal_costs_save_the_same_steps(tmp_path):
    first, second = run_ranks(2, save_by_overhead, tmp_path)
    assert first == second == [checkpoint.step for checkpoint in mp.checkpoints(tmp_path)]
