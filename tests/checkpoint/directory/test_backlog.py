"""Checkpoints that wait for a score, and those that are kept without their optimizer."""

import errno
import random
import shutil

import pytest
import schedulefree
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import milepost as mp
from milepost.checkpoint import DirectoryView, Lease, prune
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.storage import locate
from tests.checkpoint import independent_reader, power_loss
from tests.checkpoint.disks import WatchedDisk, error, quick
from tests.checkpoint.support import (
    assert_same,
    copy_of,
    litter_in,
    numbered,
    resume,
    steps_in,
    train,
    training,
)
from tests.ranks import run_ranks

BEST = mp.Keep(last=2, best=1, metric="eval/loss")


def train_and_save(root, steps, keep, state=None):
    """Returns the weights of each step."""
    state, weights = state or training(), {}
    with mp.Checkpointer(root, keep=keep, background=False) as saver:
        for step in steps:
            saver.save(step, train(state))
            weights[step] = copy_of(state["model"])
    return weights


def resumable_in(directory):
    return [found.step for found in mp.checkpoints(directory) if found.is_resumable]


def test_a_late_scorer_finds_every_checkpoint_and_the_best_stays(tmp_path):
    weights = train_and_save(quick(tmp_path), range(1, 31), BEST)
    assert steps_in(tmp_path) == list(range(1, 31))
    assert resumable_in(tmp_path) == list(range(9, 31))
    assert litter_in(tmp_path) == []
    for checkpoint in mp.watch(tmp_path, "eval"):
        checkpoint.verify()
        assert_same(copy_of(checkpoint.load("model")["model"]), weights[checkpoint.step])
        checkpoint.record("eval", {"loss": abs(checkpoint.step - 3)})
    assert steps_in(tmp_path) == [3, 29, 30]


def test_a_named_follower_that_is_down_loses_no_checkpoint(tmp_path):
    list(mp.watch(tmp_path, "decoder", once=True))
    train_and_save(quick(tmp_path), range(30), mp.Keep())
    assert [checkpoint.step for checkpoint in mp.watch(tmp_path, "decoder")] == list(range(30))


def test_a_scorer_that_catches_up_during_training_frees_a_long_backlog(tmp_path):
    with mp.Checkpointer(quick(tmp_path), keep=BEST, background=False) as saver:
        for step in range(1, 81):
            saver.save(step, numbered(step))
        for checkpoint in mp.checkpoints(tmp_path):
            checkpoint.record("eval", {"loss": abs(checkpoint.step - 30)})
        for step in range(81, 87):
            saver.save(step, numbered(step)).result().record("eval", {"loss": 99})
        assert steps_in(tmp_path) == [30, 85, 86]


def test_a_save_costs_no_more_with_a_long_backlog_than_with_a_short_one(tmp_path):
    paths, costs = [], []
    root = WatchedDisk(lambda operation, path, *arguments: paths.append(path)).at(tmp_path)
    with mp.Checkpointer(root, keep=BEST, background=False) as saver:
        for step in range(160):
            paths.clear()
            saver.save(step, numbered(1))
            costs.append(sum("ckpt-" in path for path in paths))
    assert max(costs[120:]) <= max(costs[:60])


@pytest.mark.parametrize(
    ("metric", "scored", "first"), [("loss", 30, 18), ("loss", 5, 5), ("eval/loss", 30, 1)]
)
def test_only_saves_that_can_never_be_scored_go(tmp_path, metric, scored, first):
    keep = mp.Keep(last=2, best=1, metric=metric)
    with mp.Checkpointer(quick(tmp_path), keep=keep, background=False) as saver:
        for step in range(1, 41):
            saver.save(step, numbered(step), {metric: 1} if step == scored else {})
    assert steps_in(tmp_path) == list(range(first, 41))


def test_only_the_newest_keep_their_optimizer_and_with_adam_the_rest_take_a_third(tmp_path):
    state = training(model=nn.Linear(3, 20_000))
    train_and_save(tmp_path, range(1, 6), mp.Keep(last=None, resumable=2), state)
    first, *_, last = mp.checkpoints(tmp_path)
    assert resumable_in(tmp_path) == [4, 5]
    assert (first.parts, litter_in(tmp_path)) == (["model"], [])
    assert first.nbytes == pytest.approx(last.nbytes / 3, rel=0.02)
    assert independent_reader.read(first.path)[-1].keys() == {"model", ".record", ".implicit"}
    facts = DirectoryView(locate(tmp_path)).describe(0)
    assert [(f["resumable"], f["damage"]) for f in facts[2:4]] == [(False, None), (True, None)]
    for read in (lambda: first.restore(state), lambda: first.load("optimizer")):
        with pytest.raises(mp.MismatchError, match="for scoring only, without its optimizer"):
            read()


@pytest.mark.parametrize(
    "wrap", [lambda o: [o], lambda o: {"a": o, "b": (o,)}, lambda o: o.state_dict()]
)
def test_optimizers_are_known_in_containers_and_as_state_dicts(tmp_path, wrap):
    state = train(training())
    with mp.Checkpointer(tmp_path, keep=mp.Keep(resumable=1)) as saver:
        for step in (1, 2):
            saver.save(step, {"model": state["model"], "updates": wrap(state["optimizer"])})
    assert [found.parts for found in mp.checkpoints(tmp_path)] == [["model"], ["model", "updates"]]


def schedule_free():
    state = training(schedulefree.AdamWScheduleFree)
    state["optimizer"].train()
    return train(state)


def tied_to_the_optimizer():
    state = train(training())
    return state | {"watched": next(iter(state["optimizer"].state.values()))["exp_avg"]}


@pytest.mark.parametrize(
    "build", [schedule_free, tied_to_the_optimizer, lambda: {"all": train(training()), "w": [1]}]
)
def test_an_optimizer_stays_where_something_else_needs_its_files(tmp_path, build):
    state = build()
    with mp.Checkpointer(tmp_path, keep=mp.Keep(resumable=1)) as saver:
        for step in (1, 2):
            saver.save(step, state)
    assert resumable_in(tmp_path) == [1, 2]
    assert mp.checkpoints(tmp_path)[0].load().keys() == state.keys()


def test_a_pinned_a_leased_and_a_linked_checkpoint_stay_whole(tmp_path):
    train_and_save(tmp_path / "theirs", [1], mp.Keep())
    (ours := tmp_path / "ours").mkdir()
    (ours / "ckpt-00000001").symlink_to(tmp_path / "theirs/ckpt-00000001")
    state = train(training())
    with mp.Checkpointer(ours, keep=mp.Keep(None, resumable=1), background=False) as saver:
        saver.pin(2)
        saver.save(2, state)
        lease = Lease(saver.save(3, state).result())
        assert lease.acquire()
        saver.save(4, state)
        assert resumable_in(ours) == [1, 2, 3, 4]
        lease.release()
    assert resumable_in(ours) == [1, 2, 4]


def test_a_reader_that_listed_it_whole_is_not_told_of_damage(tmp_path):
    state = train(training())
    with mp.Checkpointer(tmp_path, keep=mp.Keep(resumable=1), background=False) as saver:
        saver.save(1, state)
        unleased, leased = (mp.checkpoints(tmp_path)[0] for _ in range(2))
        saver.save(2, state)
    with pytest.raises(mp.VanishedError, match="lost its optimizers' state"):
        unleased.load()
    assert unleased.load().keys() == {"model"}
    lease = Lease(leased)
    assert lease.acquire()
    lease.release()
    assert leased.parts == ["model"]


def test_pruning_slims(tmp_path):
    train_and_save(tmp_path, range(1, 5), mp.Keep())
    prune(locate(tmp_path), mp.Keep(last=3, resumable=1))
    assert (steps_in(tmp_path), resumable_in(tmp_path), litter_in(tmp_path)) == ([2, 3, 4], [4], [])


def save_sharded(directory):
    state = training(model=fully_shard(nn.Linear(3, 8)))
    with mp.Checkpointer(directory, keep=mp.Keep(resumable=1)) as saver:
        saver.save(1, train(state))
        weight = state["model"].weight.full_tensor().detach().clone()
        saver.save(2, train(state))
    return weight


def test_a_slim_checkpoint_of_two_ranks_gives_the_whole_weights(tmp_path):
    weight, _ = run_ranks(2, save_sharded, tmp_path)
    first = mp.checkpoints(tmp_path)[0]
    first.verify()
    assert (first.parts, litter_in(tmp_path)) == (["model"], [])
    assert torch.equal(first.load()["model"]["weight"], weight)


def test_a_power_loss_while_slimming_leaves_the_checkpoint_whole_or_slim(tmp_path):
    (tmp_path / "live").mkdir()
    disk, state = power_loss.RecordingDisk(tmp_path / "live"), train(training())
    root, outcomes, seen = disk.at(tmp_path / "live/ckpts"), set(), set()

    class Listener:
        def after_save(self, step, checkpoint):
            self.durable_at = len(disk.changes)

    with mp.Checkpointer(root, keep=mp.Keep(resumable=1), listeners=[last := Listener()]) as saver:
        saver.save(1, state)
        saver.save(2, state)
    for point in range(last.durable_at, len(disk.changes) + 1):
        for contents in power_loss.images(disk.changes[:point], random.Random(0)):
            contents = tuple(item for item in contents if "/.milepost/" not in item[0])
            if contents in seen:
                continue
            seen.add(contents)
            power_loss.unpack(contents, tmp_path / "after")
            first = mp.checkpoints(after := tmp_path / "after/ckpts")[0]
            assert resume(quick(after), training()) == 2
            first.verify()
            assert_same(copy_of(first.load()["model"]), copy_of(state["model"]))
            assert litter_in(after) == []
            outcomes.add(tuple(first.parts))
            shutil.rmtree(tmp_path / "after")
    assert outcomes == {("model", "optimizer"), ("model",)}


class SmallDisk(WatchedDisk):
    """Has room for a little over ten models of `large`, each of which has twice that in Adam."""

    size, is_quota = 10_600_000, False
    """A quota doesn't show in the free space."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def left(self):
        return self.size - sum(file.stat().st_size for file in self.folder.glob("*/*.safetensors"))

    def free_bytes(self, path):
        return 1 << 40 if self.is_quota else self.left()

    def before(self, operation, path, *arguments):
        if operation == "allocate" and arguments[0] > self.left():
            raise error(errno.EDQUOT if self.is_quota else errno.ENOSPC)


@pytest.fixture
def small_disk(tmp_path):
    return SmallDisk(tmp_path)


def large():
    return training(model=nn.Linear(3, 62_500))


def test_room_for_a_save_comes_from_the_optimizers_and_then_from_the_oldest(tmp_path, small_disk):
    train_and_save(small_disk.at(tmp_path), [1, 2, 3, 4], BEST, state := large())
    assert (steps_in(tmp_path), resumable_in(tmp_path)) == ([1, 2, 3, 4], [2, 3, 4])
    train_and_save(small_disk.at(tmp_path), [5, 6], BEST, state)
    assert (steps_in(tmp_path), resumable_in(tmp_path)) == ([3, 4, 5, 6], [4, 5, 6])


def test_no_backlog_is_given_up_for_a_save_that_would_not_fit_anyway(tmp_path, small_disk):
    train_and_save(small_disk.at(tmp_path), [1, 2, 3], BEST, state := large())
    small_disk.size = 8_000_000
    with pytest.raises(mp.SaveError, match="the disk is full"):
        train_and_save(small_disk.at(tmp_path), [4], BEST, state)
    assert resumable_in(tmp_path) == [1, 2, 3]


def test_making_room_leaves_a_lost_lock_for_the_save_to_report(tmp_path, small_disk, monkeypatch):
    """Only the first rank makes room, so the others would wait for it if that raised."""

    def check():
        raise mp.LockedError("Another writer has the lock.")

    train_and_save(small_disk.at(tmp_path), [1, 2, 3], BEST, large())
    owner = DirectoryOwner(small_disk.at(tmp_path), BEST, "test")
    owner.take_stock()
    monkeypatch.setattr(owner._retention, "_check_lock", check)
    owner.make_room(3_000_000)
    owner.release("stopped")
    assert resumable_in(tmp_path) == [1, 2, 3]


def test_after_a_save_over_quota_the_next_one_fits(tmp_path, small_disk):
    small_disk.is_quota = True
    with pytest.raises(mp.SaveError, match="the disk is full"):
        train_and_save(small_disk.at(tmp_path), [1, 2, 3, 4], BEST, state := large())
    train_and_save(small_disk.at(tmp_path), [4], BEST, state)
    assert steps_in(tmp_path)[-3:] == [2, 3, 4]
