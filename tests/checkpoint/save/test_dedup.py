"""Saves that store only what changed."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.directory.repair import CHECK_EVERY
from tests.checkpoint import disks
from tests.checkpoint.disks import StallingDisk, WatchedDisk, quick
from tests.checkpoint.support import (
    assert_same,
    copy_of,
    fine_tuning,
    flip,
    litter_in,
    resume,
    rot,
    steady_file,
    train,
)

ALL = mp.Keep(last=None)


def run(saver, state, steps, before=lambda step: None):
    """Trains and saves, and checks each checkpoint against the state."""
    saved = []
    for step in steps:
        train(state)
        before(step)
        expected = copy_of(state)
        saved.append(saver.save(step, state).result())
        saver.wait()
        assert_same(saved[-1].load(), expected)
    return saved


def history(directory, state, steps, before=lambda step: None, **options):
    with mp.Checkpointer(directory, **options) as saver:
        return run(saver, state, steps, before)


def shares(checkpoints):
    return [checkpoint.new_bytes < checkpoint.nbytes / 2 for checkpoint in checkpoints]


def inodes(checkpoint):
    return {file.stat().st_ino for file in checkpoint.path.glob("*.safetensors")}


def test_a_frozen_base_is_written_twice_and_each_folder_stays_whole(tmp_path):
    state = fine_tuning()
    saved = history(quick(tmp_path / "ckpts"), state, range(8), keep=ALL)
    assert shares(saved) == [False, False] + [True] * 6
    assert len({steady_file(checkpoint).stat().st_ino for checkpoint in saved}) == 2
    assert not any(inodes(a) & inodes(b) for a, b in itertools.pairwise(saved))
    shutil.copytree(saved[-1].path, tmp_path / "copy")
    for checkpoint in saved[:-1]:
        shutil.rmtree(checkpoint.path)
    for folder in (saved[-1].path, tmp_path / "copy"):
        mp.Checkpoint(folder).verify()
        assert_same(mp.Checkpoint(folder).load(), copy_of(state))


@pytest.mark.parametrize("overlap", ["none", "all"])
@pytest.mark.parametrize(
    "change",
    [lambda w: w[77, 5].add_(1e-3), torch.Tensor.neg_, lambda w: w.copy_(w.flip(0))],
    ids=["one element", "negated", "reordered"],
)
def test_a_write_through_data_to_a_frozen_weight_is_saved(tmp_path, change, overlap):
    state = fine_tuning()

    def before(step):
        if step in (3, 6):
            change(state["model"][1].weight.data)

    saved = history(quick(tmp_path), state, range(9), before, overlap=overlap)
    assert shares(saved)[2:4] == [True, False]


def test_a_frozen_tensor_that_keeps_changing_leaves_the_others_to_be_shared(tmp_path):
    state = fine_tuning()
    saved = history(quick(tmp_path), state, range(8), lambda _: state["model"][1].bias.data.add_(1))
    assert shares(saved)[4:] == [True] * 4


def test_a_reference_that_is_updated_now_and_then_is_shared_again_each_time(tmp_path):
    state = fine_tuning()
    weight = state["model"][1].weight
    saved = history(quick(tmp_path), state, range(28), lambda n: weight.data.add_(n % 7 == 0))
    assert shares(saved)[7:] == ([False] * 5 + [True] * 2) * 3


def test_tensors_that_nothing_marks_as_frozen_are_found_by_their_content(tmp_path):
    state = fine_tuning()
    state["model"].requires_grad_(True)
    state["optimizer"].add_param_group({"params": state["model"][1].parameters(), "lr": 0})
    state["optimizer"].register_step_pre_hook(lambda *_: state["model"][1].zero_grad())
    assert shares(history(quick(tmp_path), state, range(7)))[4:] == [True] * 3
    with mp.Checkpointer(quick(tmp_path)) as saver:
        saver.resume(state)
        assert shares(run(saver, state, [7, 8])) == [True, True]


def test_a_teacher_that_no_optimizer_trains_is_shared(tmp_path):
    state = fine_tuning() | {"teacher": nn.Linear(1024, 1024)}
    assert shares(history(quick(tmp_path), state, range(3))) == [False, False, True]


def test_plain_data_stays_in_one_file_unless_only_some_of_it_changes(tmp_path):
    tables = {"fixed": torch.randn(1 << 19), "moving": torch.zeros(9)}
    state = fine_tuning(4) | {"tables": tables}
    saved = history(quick(tmp_path), state, range(8), lambda n: tables["moving"].add_(n > 2))
    assert shares(saved) == [False, False, True, False, False, False, True, True]
    labels = [sorted(name for name in c.manifest.files if "tables" in name) for c in saved]
    assert (labels[2], labels[7]) == (["tables.0"], ["tables.0", "tables.1"])


def test_a_strided_frozen_weight_is_fingerprinted_by_its_values(tmp_path):
    state = fine_tuning()
    weight = state["model"][1].weight
    weight.data = weight.data.t()
    saved = history(
        quick(tmp_path), state, range(5), lambda step: weight.data[1, 0].add_(step == 4)
    )
    assert shares(saved) == [False, False, True, True, False]


def test_a_state_in_which_everything_changes_has_one_file_for_each_part(tmp_path):
    state = fine_tuning()
    state["optimizer"] = torch.optim.AdamW(state["model"].requires_grad_().parameters())
    for checkpoint in history(quick(tmp_path), state, range(4)):
        assert list(checkpoint.manifest.files) == ["model.0", "optimizer.0"]
        assert checkpoint.new_bytes == checkpoint.nbytes


def test_a_new_checkpointer_shares_with_what_an_earlier_one_saved(tmp_path):
    state = fine_tuning()
    saved = [history(quick(tmp_path), state, [step])[0] for step in range(4)]
    assert shares(saved) == [False, False, True, True]


def test_where_one_is_kept_it_takes_over_the_files_of_the_one_that_it_replaces(tmp_path):
    saved = history(quick(tmp_path), fine_tuning(), [1, 2, 2, 3], keep=mp.Keep(last=1))
    assert shares(saved) == [False, True, True, True]
    assert litter_in(tmp_path) == []


@pytest.mark.parametrize(
    "keep",
    [
        mp.Keep(last=2),
        mp.Keep(last=3, every_steps=4),
        mp.Keep(last=1, every_steps=3),
        mp.Keep(last=1, best=1, metric="loss"),
        mp.Keep(last=1, best=1, metric="late/loss"),
    ],
    ids=repr,
)
def test_the_newest_two_never_share_a_file(tmp_path, keep):
    state, saved = fine_tuning(), []
    losses = [5, 4, 6, 7, 3, 3, 8, 9, 1, 2, 2, 2]
    with mp.Checkpointer(quick(tmp_path), keep=keep, in_order=False) as saver:
        for step, loss in zip([1, 2, 3, 4, 4, 5, 6, 8, 7, 9, 10, 11], losses, strict=True):
            saved.append(saver.save(step, train(state), {"loss": loss}).result())
            saver.wait()
            *older, newest = mp.checkpoints(tmp_path)
            newest.record("late", {"loss": loss})
            assert not (older and inodes(older[-1]) & inodes(newest))
    assert any(shares(saved))


def test_a_file_that_was_written_to_is_not_shared(tmp_path):
    state = fine_tuning()
    with mp.Checkpointer(quick(tmp_path)) as saver:
        file = steady_file(run(saver, state, range(4))[-1])
        flip(file)
        os.utime(file, (1, 1))  # A coarse clock may not have moved since the save.
        assert shares(run(saver, state, range(4, 8))) == [True, False, True, True]


def test_the_only_copy_is_checked_each_time_that_it_is_shared(tmp_path):
    state = fine_tuning()
    with mp.Checkpointer(quick(tmp_path), keep=mp.Keep(last=1)) as saver:
        rot(steady_file(run(saver, state, range(3))[-1]))
        assert shares(run(saver, state, [3, 4])) == [False, True]


def test_a_checkpoint_that_is_deleted_by_hand_no_longer_counts_as_second_newest(tmp_path):
    state = fine_tuning()
    with mp.Checkpointer(quick(tmp_path)) as saver:
        *_, before, deleted = run(saver, state, range(4))
        shutil.rmtree(deleted.path)
        assert not inodes(run(saver, state, [4])[0]) & inodes(before)


def test_the_scales_of_a_frozen_weight_are_shared_with_it(tmp_path):
    def add_scales(module, entries, prefix, metadata):
        entries[f"{prefix}weight.absmax"] = torch.arange(40_000.0)

    state = fine_tuning()
    state["model"][1].register_state_dict_post_hook(add_scales)
    saved = [history(quick(tmp_path), state, [step])[0] for step in range(3)]
    assert saved[-1].new_bytes < 40_000


def test_damage_that_nothing_shows_is_found_by_the_regular_check(tmp_path):
    state = fine_tuning()
    with mp.Checkpointer(quick(tmp_path), keep=mp.Keep(last=3)) as saver:
        rot(steady_file(run(saver, state, range(3))[-1]))
        for step in range(3, 2 * CHECK_EVERY + 1):
            saver.save(step, state)
        saver.wait()
        for checkpoint in mp.checkpoints(tmp_path):
            checkpoint.verify()


def test_a_save_after_its_donors_were_deleted_by_hand_is_whole(tmp_path):
    state, disk = fine_tuning(), StallingDisk()
    with mp.Checkpointer(disk.at(tmp_path)) as saver:
        for checkpoint in run(saver, state, range(3)):
            shutil.rmtree(checkpoint.path)
        expected = copy_of(state)
        future = saver.save(3, state)
        state["model"][1].weight.data.zero_()
    assert_same(future.result().load(), expected)


@pytest.mark.parametrize("then_changed", [False, True])
def test_donors_that_vanish_during_a_save_leave_it_right_or_failed(tmp_path, then_changed):
    state, disk = fine_tuning(), StallingDisk(lambda operation, path: operation == "mkdir")
    with mp.Checkpointer(disk.at(tmp_path)) as saver:
        earlier = run(saver, state, range(3))
        disk.stall()
        future = saver.save(3, state)
        for checkpoint in earlier:
            shutil.rmtree(checkpoint.path)
        state["model"][1].weight.data[0, 0] += then_changed
        disk.release()
        if then_changed:
            with pytest.raises(
                mp.SaveError, match="damaged or gone, and those tensors may have changed"
            ):
                saver.wait()
            future = saver.save(3, state)
    assert_same(future.result().load(), copy_of(state))
    assert litter_in(tmp_path) == []


def test_a_file_system_without_hard_links_gets_whole_saves(tmp_path, caplog):
    tries = []

    def refuse_links(operation, path, *arguments):
        if operation == "link":
            tries.append(path)
            raise disks.error(errno.EPERM)

    saved = history(WatchedDisk(refuse_links).at(tmp_path), fine_tuning(), range(6))
    assert (any(shares(saved)), len(tries)) == (False, 1)
    assert caplog.text.count("can't be shared") == 1


def test_a_copied_directory_resumes_and_shares_again(tmp_path):
    state = fine_tuning()
    history(quick(tmp_path / "a"), state, range(4))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    fresh = fine_tuning()
    assert resume(tmp_path / "b", fresh) == 3
    assert shares(history(quick(tmp_path / "b"), fresh, range(4, 8)))[2:] == [True, True]


def test_any_file_system_of_fsspec_copies_within_itself(tmp_path):
    saved = history(
        f"memory://{tmp_path.name}/ckpts", fine_tuning(), range(4), keep=mp.Keep(last=2)
    )
    assert shares(saved) == [False, False, True, True]
