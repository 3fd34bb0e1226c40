import errno
import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import milepost as mp
from milepost.checkpoint import Watcher
from milepost.checkpoint.directory import leases, owner
from milepost.storage import locate
from tests.checkpoint import disks
from tests.checkpoint.support import flip, number_in, numbered, python, save, save_steps, steps_in
from tests.waiting import PATIENCE, wait_until

ONE = mp.Keep(last=1)


def watched(directory, name=None, **options):
    return [number_in(checkpoint) for checkpoint in mp.watch(directory, name, **options)]


def test_a_follower_may_start_first_sees_every_checkpoint_and_ends_with_the_run(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(watched, tmp_path / "ckpts", "eval", timeout=PATIENCE)
        wait_until(lambda: "no trainer has started yet" in caplog.text)
        save_steps(tmp_path / "ckpts", range(12), keep=ONE)
        assert seen.result() == list(range(12))
    assert steps_in(tmp_path / "ckpts") == [11]


def test_a_name_remembers_what_is_done_and_a_broken_off_checkpoint_is_not(tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    for checkpoint in mp.watch(tmp_path, "eval"):
        if checkpoint.step == 2:
            break
    assert not list(tmp_path.glob("*/lease.*"))
    assert (watched(tmp_path, "eval"), watched(tmp_path, "eval")) == ([2, 3], [])
    assert watched(tmp_path, "other") == watched(tmp_path) == watched(tmp_path) == [1, 2, 3]


def test_a_step_that_is_saved_again_comes_again(tmp_path):
    with mp.Checkpointer(tmp_path, background=False) as saver:
        saver.save(1, numbered(10))
        following = mp.watch(tmp_path, "eval")
        assert number_in(next(following)) == 10
        saver.save(1, numbered(11))
    assert [number_in(checkpoint) for checkpoint in following] == [11]


def test_a_follower_can_take_only_the_newest_or_start_at_a_step(tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    assert watched(tmp_path, "newest", all_checkpoints=False) == [3]
    assert watched(tmp_path, "newest", all_checkpoints=False) == []
    assert watched(tmp_path, "late", first_step=2) == [2, 3]
    assert leases.registered(locate(tmp_path)) == {"late": 2}


def test_a_backlog_waits_for_all_followers_and_the_last_one_sweeps_it(tmp_path):
    assert (
        watched(tmp_path, "a", once=True) == watched(tmp_path, "b", once=True, first_step=3) == []
    )
    save_steps(tmp_path, [1, 2, 3, 4], keep=ONE)
    assert watched(tmp_path, "a") == [1, 2, 3, 4]
    assert steps_in(tmp_path) == [3, 4]
    mp.Checkpointer(tmp_path, keep=ONE).close()  # The same command again, on the finished run.
    assert watched(tmp_path, "b", first_step=3) == [3, 4]
    assert steps_in(tmp_path) == [4]


def test_a_backlog_is_bounded_and_is_not_held_for_an_unregistered_follower(tmp_path, caplog):
    keep = mp.Keep(last=1, unscored=2)
    watched(tmp_path, "eval", once=True)
    save_steps(tmp_path, [1, 2, 3, 4], keep=keep)
    assert steps_in(tmp_path) == [2, 3, 4]
    assert "Step 1 is passed over, unscored by eval" in caplog.text
    (tmp_path / ".milepost/followers/eval.json").unlink()
    save_steps(tmp_path, [5], keep=keep)
    assert steps_in(tmp_path) == [5]


def test_scoring_after_the_run_leaves_the_best_and_the_last(tmp_path):
    save_steps(tmp_path, [1, 2, 3, 4], keep=mp.Keep(last=1, best=1, metric="eval/loss"))
    for checkpoint in mp.watch(tmp_path, "eval"):
        if checkpoint.step != 3:  # What its scorer gave up on isn't held for good.
            checkpoint.record("eval", {"loss": abs(checkpoint.step - 2)})
    assert steps_in(tmp_path) == [2, 4]


@pytest.mark.parametrize(
    ("ending", "reason"), [(KeyError, "the trainer failed"), (KeyboardInterrupt, "was stopped")]
)
def test_a_run_that_broke_off_is_waited_for_and_the_timeout_says_why(tmp_path, ending, reason):
    with pytest.raises(ending), mp.Checkpointer(tmp_path):
        raise ending
    with pytest.raises(mp.MilepostError, match=f"No new checkpoint .* {reason}"):
        watched(tmp_path, timeout=0.01)


def test_an_announced_writer_keeps_followers_from_taking_the_last_end_as_final(tmp_path):
    save(tmp_path, numbered(1))
    owner.expect_writer(locate(tmp_path), mp.Keep())
    with pytest.raises(mp.MilepostError, match="the trainer is starting"):
        watched(tmp_path, timeout=0.01)


def test_a_damaged_manifest_is_passed_over_with_a_warning(tmp_path, caplog):
    flip(save_steps(tmp_path, [1, 2, 3])[1].path / "manifest.json")
    assert watched(tmp_path, "eval") == [1, 3]
    assert caplog.text.count("ckpt-00000002 has a damaged manifest") == 1


def test_a_read_only_directory_can_be_followed(tmp_path, caplog):
    def refuse_writes(operation, path, *arguments):
        if operation == "mkdir" or (operation == "open" and arguments[0] & os.O_WRONLY):
            raise disks.error(errno.EROFS)

    save_steps(tmp_path, [1, 2])
    assert watched(disks.WatchedDisk(refuse_writes).at(tmp_path), "eval") == [1, 2]
    assert caplog.text.count("is read-only") == 1


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden"])
def test_a_followers_name_cannot_leave_its_folder(tmp_path, name):
    checkpoint = save(tmp_path, numbered(1))
    for use in (lambda: mp.watch(tmp_path, name), lambda: checkpoint.record(name, {})):
        with pytest.raises(mp.UsageError, match="can't be a follower's name"):
            use()


def test_a_directory_and_a_checkpoint_are_not_mistaken_for_each_other(tmp_path):
    checkpoint = save(tmp_path, numbered(1))
    assert mp.checkpoints(tmp_path / "missing") == []
    with pytest.raises(mp.UsageError, match="such as ckpt-00000001"):
        mp.Checkpoint(tmp_path)
    with pytest.raises(mp.UsageError, match="is one checkpoint"):
        mp.checkpoints(checkpoint.path)


LISTER = """
import json, sys, milepost
for checkpoint in milepost.watch(sys.argv[1], "eval"):
    checkpoint.verify()
    checkpoint.record("eval", {"loss": 2})
listing = [[c.step, c.nbytes, c.scores] for c in milepost.checkpoints(sys.argv[1])]
print(json.dumps([listing, "torch" in sys.modules]))
"""


def test_listing_following_and_verifying_import_no_torch(tmp_path):
    nbytes = save(tmp_path, numbered(1)).nbytes
    output, _ = python(LISTER, tmp_path).communicate()
    assert json.loads(output) == [[[1, nbytes, {"eval/loss": 2}]], False]


def test_a_writer_that_lost_its_lock_leaves_its_successors_status_alone(tmp_path):
    stale = owner.DirectoryOwner(locate(tmp_path), mp.Keep(), "stale")
    (tmp_path / ".milepost/writer.lock").unlink()
    save(tmp_path, numbered(1))
    with pytest.raises(mp.LockedError):
        stale._heartbeat.beat()
    stale.release("failed")
    assert watched(tmp_path, timeout=0.01) == [1]


def test_a_full_directory_is_followed_and_gets_its_scores_once_it_has_room(tmp_path):
    save_steps(tmp_path, [1, 2, 3], keep=mp.Keep(last=1, best=1, metric="eval/loss"))
    disk, seen = disks.FillingDisk(), []
    disk.full = True
    watcher = Watcher(disk.at(tmp_path), "eval", all_checkpoints=True)
    for checkpoint in watcher.follow():
        seen.append(number_in(checkpoint))
        watcher.write_scores(checkpoint, {"loss": checkpoint.step})
        disk.full = checkpoint.step < 3
    assert (seen, steps_in(tmp_path)) == ([1, 2, 3], [1, 3])
