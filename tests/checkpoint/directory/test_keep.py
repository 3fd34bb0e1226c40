import os
import shutil

import numpy as np
import pytest

import milepost as mp
from milepost.checkpoint import DirectoryView
from milepost.checkpoint.directory.leases import Lease
from milepost.storage import locate
from tests.checkpoint.disks import WatchedDisk, quick
from tests.checkpoint.support import (
    litter_in,
    number_in,
    numbered,
    resume,
    save,
    save_steps,
    steps_in,
)

NAN = float("nan")


def kept(directory, losses, **rules):
    with mp.Checkpointer(quick(directory), keep=mp.Keep(**rules)) as saver:
        for step, loss in enumerate(losses, 1):
            saver.save(step, numbered(step), {} if loss is None else {"loss": loss})
    assert litter_in(directory) == []
    return steps_in(directory)


@pytest.mark.parametrize(
    ("rules", "losses", "expected"),
    [
        ({}, [None] * 7, [3, 4, 5, 6, 7]),
        ({"last": None}, [None] * 7, [1, 2, 3, 4, 5, 6, 7]),
        ({"last": np.int64(1), "every_steps": 3}, [None] * 7, [3, 6, 7]),
        ({"last": 2, "best": 1}, [1, 2, 3, 4, 5, 6], [1, 5, 6]),
        ({"last": 1, "best": 2, "mode": "max"}, [1, 5, 2, 4, 0], [2, 4, 5]),
        ({"last": 1, "best": 1}, [NAN, 9, NAN, NAN], [2, 4]),
        ({"last": 1, "best": 2, "mode": "max"}, [NAN, NAN, NAN], [3]),
        ({"last": 1, "best": 1}, [1, 1, 1], [1, 3]),
        ({"last": 1, "best": 1, "every_steps": 2}, [3, 3, 0, 3, 3], [2, 3, 4, 5]),
        ({"last": 1, "best": 1, "unscored": 2}, [1, None, None, None, 2, 2], [1, 3, 4, 6]),
        ({"last": 1, "best": 1, "unscored": 0}, [1, None, None], [1, 3]),
        ({"last": 1, "best": 1, "unscored": None}, [None] * 23, list(range(1, 24))),
    ],
)
def test_what_stays_is_the_union_of_the_rules(tmp_path, rules, losses, expected):
    assert kept(tmp_path, losses, metric="loss", **rules) == expected


def test_one_checkpoint_stays_for_each_period_of_hours(tmp_path, clock):
    for step in range(1, 9):  # A new writer each time, so the times come from the manifests.
        save(quick(tmp_path), numbered(step), step, keep=mp.Keep(last=1, every_hours=1))
        clock.now += 25 * 60
    assert steps_in(tmp_path) == [1, 4, 7, 8]


@pytest.mark.parametrize(
    "rules",
    [
        {"last": 0},
        {"best": 1},
        {"mode": "low"},
        {"every_hours": 0},
        {"unscored": -1},
        {"resumable": 0},
    ],
)
def test_senseless_rules_are_refused(rules):
    with pytest.raises(mp.UsageError):
        mp.Keep(**rules)


def test_unscored_checkpoints_wait_for_their_score_and_go_once_it_is_recorded(tmp_path):
    keep = mp.Keep(last=1, best=1, metric="eval/loss")
    for checkpoint, loss in zip(save_steps(tmp_path, [1, 2, 3], keep=keep), (2, 1), strict=False):
        mp.Checkpoint(checkpoint.path).record("eval", {"loss": loss})
    assert steps_in(tmp_path) == [1, 2, 3]
    save_steps(tmp_path, [4], keep=keep)
    scores = {checkpoint.step: checkpoint.scores for checkpoint in mp.checkpoints(tmp_path)}
    assert scores == {2: {"eval/loss": 1}, 3: {}, 4: {}}


def test_a_corrected_score_counts_before_a_rival_is_deleted(tmp_path):
    keep = mp.Keep(last=1, every_steps=10, best=1, metric="eval/loss")
    with mp.Checkpointer(tmp_path, keep=keep, background=False) as saver:
        first = saver.save(10, numbered(1)).result()
        first.record("eval", {"loss": 1})
        second = saver.save(11, numbered(1)).result()
        saver.save(12, numbered(1))
        first.record("eval", {"loss": 9})
        second.record("eval", {"loss": 2})
        saver.save(13, numbered(1))
    assert 11 in steps_in(tmp_path)


def test_a_checkpoint_whose_score_is_damaged_stays_until_it_is_scored_again(tmp_path, caplog):
    def save_and_score(steps):
        with mp.Checkpointer(tmp_path, keep=mp.Keep(last=1, best=1, metric="eval/loss")) as saver:
            for step in steps:
                saver.save(step, numbered(step)).result()
                for checkpoint in mp.watch(tmp_path, "eval", once=True):
                    checkpoint.record("eval", {"loss": step})
        return steps_in(tmp_path)

    assert save_and_score([1, 2, 3]) == [1, 3]
    note, mark = (next(tmp_path.glob(f"ckpt-00000001/{kind}.*")) for kind in ("scores", "done"))
    note.write_bytes(b"")
    assert save_and_score([4]) == [1, 4]
    assert "is rebuilt from its follower's mark" in caplog.text
    assert note.read_bytes() == mark.read_bytes()
    for file in (note, mark):
        file.write_bytes(b"")
    assert save_and_score([5, 6]) == [1, 4, 6]
    assert caplog.text.count("Step 1 may be the best") == 1
    mp.checkpoints(tmp_path)[0].record("eval", {"loss": 1})
    assert save_and_score([7]) == [1, 7]


def test_a_follower_whose_registration_is_damaged_keeps_its_backlog(tmp_path):
    list(mp.watch(tmp_path, "eval", once=True))
    (tmp_path / ".milepost/followers/eval.json").write_bytes(b"")
    save_steps(tmp_path, [1, 2, 3], keep=mp.Keep(last=1))
    assert steps_in(tmp_path) == [1, 2, 3]


def test_scores_belong_to_one_save_of_a_step(tmp_path):
    save(tmp_path, numbered(1)).record("eval", {"loss": 1})
    assert save(tmp_path, numbered(2)).scores == {}
    assert litter_in(tmp_path) == []


def test_passing_over_an_unscored_checkpoint_is_logged(tmp_path, caplog):
    kept(tmp_path, [None] * 3, last=1, best=1, metric="loss", unscored=1)
    assert "Step 1 is passed over, unscored by loss" in caplog.text


def test_a_writer_that_only_resumes_deletes_nothing_and_nor_do_its_followers(tmp_path):
    save_steps(quick(tmp_path), range(8), keep=mp.Keep(last=None))
    resume(tmp_path, numbered(0))
    assert len(list(mp.watch(tmp_path))) == 8
    assert steps_in(tmp_path) == list(range(8))


def test_a_pinned_step_outlasts_the_rules(tmp_path):
    with mp.Checkpointer(tmp_path, keep=mp.Keep(last=1)) as saver:
        saver.pin(1)
        for step in (1, 2, 3):
            saver.save(step, numbered(step))
    assert len(list(mp.watch(tmp_path))) == 2
    assert steps_in(tmp_path) == [1, 3]


def test_a_retired_save_is_unlisted_at_once_yet_its_reader_can_finish(tmp_path):
    _, retired = save_steps(tmp_path, [1, 2])
    lease = Lease(retired)
    assert lease.acquire()
    with mp.Checkpointer(tmp_path) as saver:
        saver.retire([retired])
        assert (steps_in(tmp_path), number_in(retired)) == ([1], 2)
        lease.release()
        saver.save(3, numbered(3))
    assert litter_in(tmp_path) == []


def test_a_retired_step_is_due_again(tmp_path):
    with mp.Checkpointer(tmp_path, every=mp.Every(steps=1)) as saver:
        saver.retire([saver.save(3, numbered(3)).result()])
        assert saver.last_step is None
        assert number_in(saver.maybe_save(3, numbered(4)).result()) == 4


def test_only_a_list_of_the_directorys_own_checkpoints_can_be_retired(tmp_path):
    (own,), foreign = save_steps(tmp_path / "a", [1]), save_steps(tmp_path / "b", [1])
    with mp.Checkpointer(tmp_path / "a") as saver:
        for wrong in ([1], own, foreign):
            with pytest.raises(mp.UsageError, match="retire takes a list of checkpoints in"):
                saver.retire(wrong)
    assert steps_in(tmp_path / "a") == [1]


def test_a_save_costs_no_more_operations_with_many_checkpoints_than_with_few(tmp_path):
    paths, costs = [], []
    root = WatchedDisk(lambda operation, path, *arguments: paths.append(path)).at(tmp_path)
    with mp.Checkpointer(root, keep=mp.Keep(last=1, every_steps=2), background=False) as saver:
        for step in range(40):
            paths.clear()
            saver.save(step, numbered(1))
            costs.append(sum("ckpt-" in path for path in paths))
    assert costs[-2:] == costs[2:4]


def test_strangers_files_are_left_alone_in_a_directory_with_an_awkward_name(tmp_path):
    directory = tmp_path / "my runs [é] *?"
    first = save(directory, numbered(1))
    strangers = ["notes.txt", "ckpt-7/a", "ckpt-00000009", "ckpt-00000001/model.safetensors"]
    for name in strangers:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("mine")
    save_steps(directory, [2, 3], keep=mp.Keep(last=1))
    assert (steps_in(directory), resume(directory, numbered(0))) == ([3], 3)
    assert os.listdir(first.path) == ["model.safetensors"]
    assert all((directory / name).read_text() == "mine" for name in strangers)


@pytest.mark.parametrize("step", [1, 2], ids=["saved again", "deleted"])
def test_a_linked_checkpoint_resumes_and_its_own_directory_is_never_touched(tmp_path, step):
    original = save(tmp_path / "theirs", numbered(1))
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / original.path.name).symlink_to(original.path)
    assert resume(tmp_path / "ours", numbered(0)) == 1
    save(tmp_path / "ours", numbered(5), step, keep=mp.Keep(last=1))
    assert number_in(*mp.checkpoints(tmp_path / "ours")) == 5
    assert number_in(*mp.checkpoints(tmp_path / "theirs")) == 1


def test_a_checkpoint_deleted_by_hand_troubles_no_one(tmp_path):
    with mp.Checkpointer(tmp_path, keep=mp.Keep(last=1), background=False) as saver:
        shutil.rmtree(saver.save(1, numbered(1)).result().path)
        saver.save(2, numbered(2))
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize("outcome", ["finished", "stopped", "failed"])
def test_a_writer_knows_its_last_step_and_tells_readers_its_outcome(tmp_path, outcome):
    saver = mp.Checkpointer(tmp_path)
    assert saver.last_step is None
    saver.save(3, {"values": [1]})
    assert saver.last_step == 3
    with pytest.raises(mp.UsageError, match="outcome"):
        saver.close(outcome="done")
    saver.close(outcome=outcome)
    assert DirectoryView(locate(tmp_path)).writer()["state"] == outcome


def test_checking_the_metric_and_pruning_read_a_checkpoints_scores_once(tmp_path):
    listed = []
    disk = WatchedDisk(lambda operation, path, *_: operation == "listdir" and listed.append(path))
    keep = mp.Keep(last=1, best=1, metric="eval/loss")
    with mp.Checkpointer(disk.at(tmp_path), keep=keep, background=False) as saver:
        for step in (1, 2, 3):
            listed.clear()
            saver.save(step, numbered(step))
        assert listed.count(str(tmp_path / "ckpt-00000001")) == 1
