"""Damage in a file that checkpoints share, and what a resume falls back on."""

import errno
import os
import shutil

import fsspec
import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.directory.repair import CHECK_EVERY, repair
from milepost.checkpoint.format.names import folder_name
from milepost.storage.local_files import LocalWriter
from milepost.storage.remote.object_store import Store
from tests.checkpoint import disks
from tests.checkpoint.disks import CountingDisk, FailingDisk, WatchedDisk, quick
from tests.checkpoint.support import (
    file_of,
    flip,
    litter_in,
    number_in,
    numbered_on_a_base,
    resume,
    rot,
    steady_file,
    steps_in,
    train,
    training,
)
from tests.ranks import run_ranks


def save(saver, steps, metrics=None):
    for step in steps:
        last = saver.save(step, numbered_on_a_base(step), metrics).result()
        saver.wait()
    return last


def history(directory, steps, keep=mp.Keep(last=None)):  # noqa: B008
    with mp.Checkpointer(directory, keep=keep) as saver:
        save(saver, steps)
    return mp.checkpoints(directory)


def damaged_steps(directory):
    damaged = []
    for checkpoint in mp.checkpoints(directory):
        try:
            checkpoint.verify()
            assert number_in(checkpoint) == checkpoint.step
        except mp.DamagedError:
            damaged.append(checkpoint.step)
    return damaged


@pytest.mark.parametrize(
    ("keep", "metrics", "pin"),
    [
        (mp.Keep(last=2, every_steps=2), None, None),
        (mp.Keep(last=2, every_hours=1e-12), None, None),
        (mp.Keep(last=None), None, None),
        (mp.Keep(last=9, best=1, metric="loss"), {"loss": 0}, None),
        (mp.Keep(last=9), None, 6),
    ],
    ids=["every_steps", "every_hours", "all", "best", "pinned"],
)
def test_a_save_that_is_kept_for_good_repairs_rot_and_does_not_take_it_over(
    tmp_path, caplog, keep, metrics, pin
):
    with mp.Checkpointer(quick(tmp_path), keep=keep) as saver:
        rot(steady_file(save(saver, range(1, 5), {"loss": 1})))
        save(saver, [5], {"loss": 1})
        assert damaged_steps(tmp_path) == [2, 4]
        saver.pin(pin)
        save(saver, [6], metrics)
        assert damaged_steps(tmp_path) == []
        *_, before, last = [save(saver, [step], {"loss": 1}) for step in (7, 8)]
    assert last.new_bytes < last.nbytes / 2
    assert not steady_file(last).samefile(steady_file(before))
    assert caplog.text.count("It is repaired from") == 1
    assert litter_in(tmp_path) == []


@pytest.mark.parametrize("how", ["scored", "pinned"])
def test_a_checkpoint_that_comes_to_matter_later_is_repaired_then(tmp_path, how):
    keep = mp.Keep(last=2, best=1, metric="late/loss") if how == "scored" else mp.Keep()
    with mp.Checkpointer(quick(tmp_path), keep=keep) as saver:
        rot(steady_file(save(saver, range(1, 5))))
        chosen = save(saver, [5, 6])
        assert 6 in damaged_steps(tmp_path)
        chosen.record("late", {"loss": 0})
        saver.pin(6 if how == "pinned" else None)
        save(saver, [7])
        assert damaged_steps(tmp_path) == []


@pytest.mark.parametrize("last", [6, 7])
def test_a_run_ends_with_no_rot_in_what_it_shared(tmp_path, last):
    with mp.Checkpointer(quick(tmp_path)) as saver:
        rot(steady_file(save(saver, range(1, 5))))
        save(saver, range(5, last + 1))
    assert damaged_steps(tmp_path) == []


def test_a_run_whose_last_checkpoint_has_no_intact_twin_says_so_at_its_end(tmp_path):
    with (
        pytest.raises(mp.DamagedError, match=r"ckpt-00000005/base.* is damaged"),
        mp.Checkpointer(quick(tmp_path)) as saver,
    ):
        for checkpoint in [save(saver, range(1, 4)), save(saver, [4])]:
            rot(steady_file(checkpoint))
        save(saver, [5])


def test_both_copies_are_repaired_from_the_live_tensors(tmp_path):
    with mp.Checkpointer(quick(tmp_path), keep=mp.Keep(last=None)) as saver:
        for checkpoint in [save(saver, range(1, 4)), save(saver, [4])]:
            rot(steady_file(checkpoint))
        save(saver, [5])
        assert damaged_steps(tmp_path) == []


@pytest.mark.parametrize("keep", [mp.Keep(last=9), mp.Keep(last=1, every_steps=2)], ids=repr)
def test_a_shared_file_that_was_written_to_is_repaired_by_the_next_saves(tmp_path, keep):
    with mp.Checkpointer(quick(tmp_path), keep=keep) as saver:
        file = steady_file(save(saver, range(1, 5)))
        flip(file)
        os.utime(file, (1, 1))  # A coarse clock may not have moved since the save.
        save(saver, [5, 6])
        assert damaged_steps(tmp_path) == []


def test_ordinary_saves_read_nothing_until_the_regular_check(tmp_path):
    disk = CountingDisk()
    with mp.Checkpointer(disk.at(tmp_path), keep=mp.Keep(every_steps=100)) as saver:
        save(saver, [1, 2])
        disk.bytes_read.clear()
        size = steady_file(save(saver, range(3, 2 * CHECK_EVERY + 1))).stat().st_size
        assert disk.bytes_read["base"] == 0
        save(saver, [2 * CHECK_EVERY + 1])
        assert disk.bytes_read["base"] == size


@pytest.mark.parametrize("harm", [rot, os.remove, lambda file: os.truncate(file, 100)])
def test_a_resume_repairs_the_newest_and_all_that_share_its_damage(tmp_path, monkeypatch, harm):
    monkeypatch.setattr(LocalWriter, "chunk_size", 8192)
    harm(steady_file(history(quick(tmp_path), range(1, 7))[-1]))
    state = numbered_on_a_base(0)
    assert (resume(quick(tmp_path), state), state["progress"]["number"]) == (6, 6)
    assert (damaged_steps(tmp_path), litter_in(tmp_path)) == ([], [])
    *_, before, last = mp.checkpoints(tmp_path)
    assert not steady_file(last).samefile(steady_file(before))


def test_a_twin_with_damage_of_its_own_is_passed_over_and_repaired_too(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalWriter, "chunk_size", 8192)
    first, *_, before, last = history(quick(tmp_path), range(1, 7))
    shutil.copy(steady_file(first), tmp_path / "own")
    os.replace(tmp_path / "own", steady_file(first))
    flip(steady_file(before), 9000)
    rot(steady_file(last))
    assert resume(quick(tmp_path), numbered_on_a_base(0)) == 6
    assert damaged_steps(tmp_path) == []


def test_a_resume_repairs_older_checkpoints_from_what_it_fetches_from_the_mirror(tmp_path):
    near, far = tmp_path / "near", tmp_path / "far"
    options = {"keep": mp.Keep(last=None), "mirror": quick(far)}
    with mp.Checkpointer(quick(near), **options) as saver:
        saved = [save(saver, range(1, 4)), save(saver, [4])]
    for checkpoint in saved:
        rot(steady_file(checkpoint))
    with mp.Checkpointer(quick(near), **options) as saver:
        assert saver.resume(numbered_on_a_base(0)) == 4
        assert 2 not in damaged_steps(near)


def test_a_resume_goes_back_where_the_damage_is_in_a_file_with_no_twin(tmp_path):
    last = history(quick(tmp_path), range(1, 5))[-1]
    rot(steady_file(last))
    rot(file_of(last, "weights"))
    assert resume(quick(tmp_path), numbered_on_a_base(0)) == 3
    assert (steps_in(tmp_path), damaged_steps(tmp_path)) == ([1, 2, 3], [])


def slimmed(directory):
    """Steps 1 and 2 are slim, and 3 is whole."""
    state = training()
    with mp.Checkpointer(quick(directory), keep=mp.Keep(resumable=1)) as saver:
        for step in (1, 2, 3):
            last = saver.save(step, train(state)).result()
    assert [found.is_resumable for found in mp.checkpoints(directory)] == [False, False, True]
    return last


@pytest.mark.parametrize(
    "harm", [lambda last: flip(file_of(last, "model")), lambda last: shutil.rmtree(last.path)]
)
def test_a_resume_that_finds_only_slim_checkpoints_raises_and_changes_nothing(tmp_path, harm):
    harm(slimmed(tmp_path))
    before = steps_in(tmp_path)
    with pytest.raises(mp.DamagedError, match=r"(?s)can be resumed.*scoring: 2; 1.*warm-start"):
        resume(quick(tmp_path), {"model": training()["model"]})
    assert steps_in(tmp_path) == before


def test_a_resume_from_a_slim_step_is_refused_and_sets_nothing_aside(tmp_path):
    slimmed(tmp_path)
    with mp.Checkpointer(quick(tmp_path)) as saver:
        with pytest.raises(mp.MismatchError, match="ckpt-00000002 is kept for scoring only"):
            saver.resume(training(), step=2)
        assert steps_in(tmp_path) == [1, 2, 3]


def test_a_resume_passes_over_slim_checkpoints_to_a_whole_one(tmp_path):
    state = training()
    with mp.Checkpointer(quick(tmp_path), keep=mp.Keep(resumable=1)) as saver:
        saver.pin(1)
        for step in (1, 2, 3):
            last = saver.save(step, train(state)).result()
    flip(file_of(last, "model"))
    assert resume(quick(tmp_path), training()) == 1


def test_a_file_system_without_links_is_repaired_too(tmp_path):
    def refuse_links(operation, *_):
        if operation == "link":
            raise disks.error(errno.EPERM)

    rot(steady_file(history(quick(tmp_path), range(1, 5))[-1]))
    assert resume(WatchedDisk(refuse_links).at(tmp_path), numbered_on_a_base(0)) == 4
    assert damaged_steps(tmp_path) == []


def test_a_repair_that_is_cut_off_anywhere_harms_no_other_and_can_be_done_again(tmp_path):
    for count in range(1000):
        root, disk = tmp_path / str(count), FailingDisk(count, for_good=True, within="repair.")
        rot(steady_file(history(quick(root), range(1, 5))[-1]))
        repair(mp.Checkpoint(disk.at(root / folder_name(4))))
        assert set(damaged_steps(root)) <= {2, 4}
        assert resume(quick(root), numbered_on_a_base(0)) == 4
        assert damaged_steps(root) == []
        assert not list(root.rglob("repair.*"))
        if not disk.failed:
            break
    assert 10 < count < 999


def test_rot_that_a_bucket_has_copied_on_is_repaired_in_each_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "revision", lambda *_: "Rot leaves an ETag as it was.")
    root, bucket = f"memory://{tmp_path.name}/ckpts", fsspec.filesystem("memory")
    with mp.Checkpointer(root, keep=mp.Keep(last=9, every_steps=8)) as saver:
        (file,) = bucket.glob(f"{save(saver, range(1, 5)).path}/base.*")
        bucket.pipe_file(file, bucket.cat_file(file)[:-1] + b"?")
        save(saver, [5, 6, 7])
        assert damaged_steps(root) == [4, 6]
        save(saver, [8])
        assert damaged_steps(root) == []


def rot_on_each_rank(directory):
    torch.manual_seed(0)
    state, keep = {"base": nn.Linear(256, 256).requires_grad_(False)}, mp.Keep(last=None)
    rank = torch.distributed.get_rank()
    with mp.Checkpointer(quick(directory), keep=keep) as saver:
        for step in range(1, 9):
            checkpoint = saver.save(step, state).result()
            if step == 4:
                rot(file_of(checkpoint, "base", 2 + rank))
            torch.distributed.barrier()
        for earlier in mp.checkpoints(directory):
            earlier.verify()
    torch.distributed.barrier()
    if rank == 1:
        rot(file_of(checkpoint, "base", 3))
    torch.distributed.barrier()
    return resume(quick(directory), state)


def test_each_ranks_files_are_repaired_at_a_save_and_at_a_resume(tmp_path):
    assert run_ranks(2, rot_on_each_rank, tmp_path) == [8, 8]
    for checkpoint in mp.checkpoints(tmp_path):
        checkpoint.verify()


def test_a_sidecar_repairs_the_rot_that_it_meets_and_scores_every_checkpoint(tmp_path):
    rot(steady_file(history(tmp_path, range(1, 7))[0]))  # It reads frozen weights only once.

    def evaluate(model, batch):
        return {"last": model["table"][-1]}

    model = nn.ParameterDict({"table": torch.zeros(16384)})
    options = {"evaluate": evaluate, "part": "base", "all_checkpoints": True}
    mp.SidecarEvaluator(model, [torch.ones(1)], tmp_path, **options).start()
    assert [found.scores["eval/last"] for found in mp.checkpoints(tmp_path)] == [16383] * 6
    assert damaged_steps(tmp_path) == []
