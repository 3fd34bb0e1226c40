import json
import os
import shutil

import pytest
import torch

import milepost as mp
from milepost.checkpoint.directory.retention import Retention
from milepost.checkpoint.mirror.background import LIMIT_VARIABLE
from milepost.storage.local_files import LocalWriter
from tests.checkpoint.disks import FillingDisk, StallingDisk, WatchedDisk
from tests.checkpoint.mirrors import (
    close_unsent,
    is_copying,
    numbers_in,
    resumed_number,
    send,
    send_steps,
)
from tests.checkpoint.support import (
    assert_same,
    file_of,
    flip,
    number_in,
    numbered,
    numbered_on_a_base,
    python,
    rot,
    save,
    steady_file,
    steps_in,
)
from tests.support import command
from tests.waiting import PATIENCE, wait_until


def stalling(tmp_path):
    disk = StallingDisk()
    disk.stall()
    return disk, disk.at(tmp_path / "far")


def test_the_mirror_keeps_by_the_same_rules_and_an_empty_machine_resumes(near, far, other):
    keep = mp.Keep(last=2, every_steps=3)
    send_steps(near, far, range(1, 8), keep=keep)
    assert numbers_in(far) == numbers_in(near) == [3, 6, 7]
    assert [checkpoint.step for checkpoint in mp.watch(far.path)] == [3, 6, 7]  # It has finished.
    assert resumed_number(other, far, keep=keep) == 7
    assert (numbers_in(other), numbers_in(far)) == ([7], [3, 6, 7])


def test_a_slow_mirror_holds_no_save_and_skips_to_the_newest_and_the_best(tmp_path, near):
    disk, far = stalling(tmp_path)
    with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=3, best=1, metric="loss")) as saver:
        saver.save(1, numbered(1), {"loss": 5})
        disk.wait_until_stalled()
        for step in range(2, 8):
            saver.save(step, numbered(step), {"loss": abs(step - 3)}).result()
        saver.wait()
        assert (steps_in(near), steps_in(far.path)) == ([1, 3, 5, 6, 7], [])
        disk.release()
    assert (numbers_in(near), numbers_in(far)) == ([3, 5, 6, 7], [1, 3, 7])


def test_the_newest_mirrored_checkpoint_stays_until_a_newer_one_is_there(tmp_path, near):
    disk = StallingDisk(lambda operation, path: operation == "rename" and "00000002" in path)
    far = disk.at(tmp_path / "far")
    with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=1)) as saver:
        send(saver, far, 1)
        disk.stall()
        saver.save(2, numbered(2))
        disk.wait_until_stalled()
        assert numbers_in(far) == [1]
        disk.release()
    assert numbers_in(far) == [2]


def test_an_outage_shows_in_status_and_the_mirror_catches_up(near, far, link, capsys, monkeypatch):
    def status(*options):
        assert command("status", near.path, *options) == 0
        return capsys.readouterr().out

    monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "0.02,600")
    with mp.Checkpointer(near, mirror=far) as saver:
        send(saver, far, 10)
        wait_until(lambda: "has step 10." in status())
        link.is_down = True
        for step in (20, 30):
            saver.save(step, numbered(step)).result()
        wait_until(lambda: "It is failing: [Errno 5]" in status())
        assert "has step 10, and lags by 2 checkpoints, 20 steps" in status()
        link.is_down = False
    mirror = json.loads(status("--json"))["mirror"]
    assert list(mirror.values()) == [str(far.path), 30, 0, 0, None]
    assert numbers_in(far) == [10, 30]


def test_closing_gives_up_at_the_limit_and_the_next_start_sends_it(tmp_path, near, monkeypatch):
    disk, far = stalling(tmp_path)
    send_steps(near, far, [])
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    saver = mp.Checkpointer(near, mirror=far)
    saver.save(1, numbered(1))
    disk.wait_until_stalled()
    with pytest.raises(
        mp.SaveError, match=rf"Step 1 is saved .* hasn't reached .*{LIMIT_VARIABLE}"
    ):
        saver.close()
    disk.release()
    wait_until(lambda: not is_copying())
    assert steps_in(far) == []
    monkeypatch.delenv(LIMIT_VARIABLE)
    assert (resumed_number(near, far), numbers_in(far)) == (1, [1])


UNCLOSED = """
import os, sys, threading, torch, milepost as mp
from tests.checkpoint.disks import WatchedDisk

def hang(operation, path, *arguments):
    if operation == "write" and path.endswith(".safetensors"):
        threading.Event().wait()

state = {"a": torch.ones(2), "b": torch.ones(2)}
sound = mp.Checkpointer(sys.argv[1] + "/a", mirror=sys.argv[1] + "/sound")
os.environ["MILEPOST_MIRROR_SECONDS"] = "1"
hung = mp.Checkpointer(sys.argv[1] + "/b", mirror=WatchedDisk(hang).at(sys.argv[1] + "/hung"))
hung.save(1, state)
sound.save(1, state)
"""


@pytest.mark.slow
def test_a_program_that_never_closes_sends_its_last_save_and_outlives_a_hung_mirror(tmp_path):
    with python(UNCLOSED, tmp_path) as process:
        try:
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert (steps_in(tmp_path / "sound"), steps_in(tmp_path / "hung")) == ([1], [])


@pytest.mark.parametrize("side", ["near", "far"])
def test_scores_recorded_on_either_side_choose_the_best_on_both(near, far, other, side):
    keep = mp.Keep(last=1, best=1, metric="eval/loss")
    with mp.Checkpointer(near, mirror=far, keep=keep) as saver:
        for step in (1, 2, 3, 4):
            send(saver, far, step)
        for checkpoint in mp.checkpoints({"near": near, "far": far}[side]):
            checkpoint.record("eval", {"loss": abs(checkpoint.step - 2)})
        saver.save(5, numbered(5))
    assert steps_in(near) == steps_in(far) == [2, 5]
    assert resumed_number(other, far, keep=keep) == 5
    assert [c.scores for c in mp.checkpoints(other)] == [{"eval/loss": 0}, {}]


def test_pinned_steps_stay_in_the_mirror_and_come_to_an_empty_machine(near, far, other, link):
    keep = mp.Keep(last=1)
    saver = mp.Checkpointer(near, mirror=far, keep=keep)
    saver.pin([1, 3])
    for step in (1, 2, 3, 4):
        send(saver, far, step)
    link.is_down = True
    saver.save(5, numbered(5))
    close_unsent(saver)
    link.is_down = False
    assert resumed_number(near, far, keep=keep) == 5  # It sends that step, and pins nothing.
    with mp.Checkpointer(other, mirror=far, keep=keep) as saver:
        assert numbers_in(other) == numbers_in(far) == [1, 3, 5]
        saver.pin(3)
        saver.save(6, numbered(6))
    assert numbers_in(other) == numbers_in(far) == [3, 6]


def test_a_score_reaches_the_mirror_though_its_checkpoint_went_in_an_outage(near, far, link):
    with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=1, best=1, metric="e/x")) as saver:
        for step in (1, 2):
            send(saver, far, step)
        link.is_down = True
        for checkpoint in mp.checkpoints(near):
            checkpoint.record("e", {"x": checkpoint.step})
        saver.save(3, numbered(3))
        saver.wait()
        link.is_down = False
    assert steps_in(far) == [1, 3]


def test_a_score_that_is_replaced_on_one_side_is_replaced_on_the_other(near, far):
    with mp.Checkpointer(near, mirror=far) as saver:
        copies = [send(saver, far, 1), *mp.checkpoints(near)]
        for loss in range(4):
            copies[loss % 2].record("eval", {"loss": loss})
            wait_until(lambda: all(c.scores == {"eval/loss": loss} for c in copies))  # noqa: B023
            send(saver, far, loss + 2)


def test_unchanged_files_are_sent_twice_and_the_newest_two_share_none(tmp_path, near):
    disk = StallingDisk()
    far = disk.at(tmp_path / "far")
    with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=None)) as saver:
        for step in (1, 2, 3, 4):
            send(saver, far, step, numbered_on_a_base(step))
    with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=9)) as saver:
        disk.stall()
        saver.save(5, numbered_on_a_base(5))
        disk.wait_until_stalled()
        for step in (6, 7):  # In the directory, 7 shares with 5. In the mirror it comes next.
            saver.save(step, numbered_on_a_base(step)).result()
        disk.release()
    copies = mp.checkpoints(far)
    inodes = [steady_file(copy).stat().st_ino for copy in copies]
    assert (numbers_in(far), inodes) == ([1, 2, 3, 4, 5, 7], inodes[:2] * 3)
    assert [copy.new_bytes == copy.nbytes for copy in copies] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("last", [1, 2])
def test_a_file_that_has_rotted_in_the_mirror_is_not_shared_further(near, far, last):
    for step in (1, 2, 3):
        with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=last)) as saver:
            if step == 3:
                rot(steady_file(mp.checkpoints(far)[0]))
            assert number_in(send(saver, far, step, numbered_on_a_base(step))) == step


def test_a_checkpoint_that_is_damaged_before_it_is_sent_stays_out_of_the_mirror(near, far, link):
    send_steps(near, far, [1])
    saver = mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=1))
    link.is_down = True
    flip(file_of(saver.save(2, numbered(2)).result(), "weights"))
    link.is_down = False
    with pytest.raises(mp.SaveError, match=r"hasn't reached the mirror .* is damaged"):
        saver.close()
    assert (numbers_in(far), resumed_number(near, far)) == ([1], 1)


@pytest.mark.parametrize("part", ["weights", "manifest"])
@pytest.mark.parametrize(
    ("damaged", "expected"), [("near", 3), ("far", 3), ("near far", 2), ("far other", 2)]
)
def test_the_newest_intact_checkpoint_of_both_sides_is_resumed(
    tmp_path, near, far, other, damaged, expected, part
):
    send_steps(near, far, [1, 2, 3])
    for side in {"near", "far"} & {*damaged.split()}:
        flip(next((tmp_path / side / "ckpt-00000003").glob(f"{part}.*")))
    directory = other if "other" in damaged else near
    assert resumed_number(directory, far) == expected
    if expected == 2:
        assert numbers_in(far) == [1, 2]


@pytest.mark.parametrize(
    "harm", [lambda c: flip(file_of(c, "weights")), lambda c: shutil.rmtree(c.path)]
)
def test_a_mirror_with_no_intact_checkpoint_left_never_starts_afresh(near, far, other, harm):
    for copy in send_steps(near, far, [1]) + send_steps(near, far, [2]):
        harm(copy)
    for _ in range(2):
        with pytest.raises(mp.DamagedError, match="none there is intact"):
            resumed_number(other, far)


@pytest.mark.parametrize("removed", ["", "ckpt-00000001"])
def test_a_mirror_that_is_wiped_under_its_writer_is_filled_again(tmp_path, near, far, removed):
    with mp.Checkpointer(near, mirror=far) as saver:
        send(saver, far, 1)
        os.rename(far.path / removed, tmp_path / "gone")
    assert numbers_in(far) == [1]


def test_a_large_file_is_copied_where_the_two_sides_write_in_other_chunks(
    near, far, other, monkeypatch
):
    state = {"weights": torch.randn(30_001)}
    monkeypatch.setattr(LocalWriter, "chunk_size", 3 * 4096)
    with mp.Checkpointer(near) as saver:
        saver.save(1, state)
    for directory, pages in ((near, 7), (other, 2)):
        monkeypatch.setattr(LocalWriter, "chunk_size", pages * 4096)
        mp.Checkpointer(directory, mirror=far).close()
    assert_same(mp.checkpoints(other)[0].load(), state)


def test_a_relative_mirror_stays_where_it_was_until_the_directory_moves(tmp_path, monkeypatch):
    project = tmp_path / "project"
    (project / "inner").mkdir(parents=True)
    monkeypatch.chdir(project)
    with mp.Checkpointer("near", mirror="far") as saver:
        monkeypatch.chdir("inner")
        saver.save(1, numbered(1))
    save(project / "near", numbered(2), 2, mirror="far")
    monkeypatch.chdir(moved := project.rename(tmp_path / "moved"))
    save("near", numbered(3), 3, mirror="far")
    assert (steps_in(moved / "far"), os.listdir("inner")) == ([1, 2, 3], [])


def test_a_full_disk_keeps_no_finished_checkpoint_from_the_mirror(tmp_path, far, link):
    disk = FillingDisk()
    keep = mp.Keep(last=1, every_steps=2)
    saver = mp.Checkpointer(disk.at(tmp_path / "near"), mirror=far, keep=keep)
    link.is_down = True
    for step in range(1, 8):
        saver.save(step, numbered(step)).result()
    disk.full, link.is_down = True, False
    wait_until(lambda: steps_in(far) == [2, 4, 6, 7])
    mp.checkpoints(far)[0].record("eval", {"loss": 1})
    disk.full = False
    saver.close()
    assert mp.checkpoints(tmp_path / "near")[0].scores == {"eval/loss": 1}


def test_a_mirror_has_one_writer(near, far, other):
    with mp.Checkpointer(near, mirror=far):
        for options in ({"directory": other, "mirror": far}, {"directory": far}):
            with pytest.raises(mp.LockedError, match="far is being written by"):
                mp.Checkpointer(**options)
    assert resumed_number(other, far) == 0


@pytest.mark.parametrize("mirror", ["near", "near/inner", ".", "alias", "", True])
def test_a_mirror_that_is_no_second_place_is_refused(tmp_path, monkeypatch, mirror):
    monkeypatch.chdir(tmp_path)
    os.symlink("near", "alias")
    with pytest.raises(mp.UsageError, match="mirror"):
        mp.Checkpointer("near", mirror=mirror)
    assert os.listdir() == ["alias"]


def test_a_mirror_that_is_not_mounted_or_hangs_is_not_taken_for_empty(tmp_path, near, monkeypatch):
    with pytest.raises(mp.SaveError, match="mount/runs doesn't exist"):
        mp.Checkpointer(near, mirror=tmp_path / "mount/runs/a")
    monkeypatch.setenv(LIMIT_VARIABLE, "0.05")
    disk = StallingDisk(lambda operation, path: True)
    disk.stall()
    with pytest.raises(mp.SaveError, match="gave no answer"):
        mp.Checkpointer(near, mirror=disk.at(tmp_path / "far"))
    disk.release()
    monkeypatch.setenv(LIMIT_VARIABLE, "soon")
    with pytest.raises(mp.UsageError, match="number of seconds"):
        mp.Checkpointer(near, mirror=WatchedDisk().at(tmp_path / "far"))


def test_a_save_that_is_sent_the_moment_it_is_known_counts_as_the_latest(near, far, monkeypatch):
    add = Retention.add

    def add_and_pause(retention, entry):
        add(retention, entry)
        if entry.step == 2 and retention._root.path == near.path:
            wait_until(lambda: 2 in steps_in(far))

    monkeypatch.setattr(Retention, "add", add_and_pause)
    with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=1, best=1, metric="loss")) as saver:
        for step in (1, 2):
            saver.save(step, numbered(step), {"loss": -step})
            wait_until(lambda step=step: step in steps_in(far))
    assert steps_in(far) == [2]
