"""Checkpoints that retention has left without their optimizer's state."""

import pytest

import milepost as mp
from milepost.checkpoint import prune
from milepost.checkpoint.directory.writer_status import read_status
from milepost.checkpoint.mirror.sync import Sync
from milepost.checkpoint.mirror.timeouts import LIMIT_VARIABLE
from milepost.storage.local import LocalLocation
from tests.checkpoint.disks import quick
from tests.checkpoint.mirrors import send
from tests.checkpoint.support import assert_same, copy_of, file_of, flip, steps_in, train, training
from tests.waiting import wait_until

RANKING = mp.Keep(last=1, best=1, metric="eval/loss")


def resumable_in(place):
    return [found.step for found in mp.checkpoints(place.path) if found.is_resumable]


def test_a_backlog_is_sent_slim_and_comes_to_an_empty_machine(near, far, other, link):
    keep, state = mp.Keep(last=1, best=1, metric="eval/loss", resumable=2), training()
    with mp.Checkpointer(near, mirror=far, keep=keep) as saver:
        link.is_down = True
        for step in range(1, 6):
            saver.save(step, train(state))
        saver.wait()
        link.is_down = False
    restored = training()
    with mp.Checkpointer(other, mirror=far, keep=keep) as saver:
        assert saver.resume(restored) == 5
    assert_same(copy_of(restored), copy_of(state))
    for place in (far, other):
        assert (steps_in(place), resumable_in(place)) == ([1, 2, 3, 4, 5], [4, 5])
        mp.checkpoints(place)[0].verify()


def build_up_a_backlog(saver, link, count):
    link.is_down = True
    for step in range(1, count + 1):
        saver.save(step, {"loop": {"step": step}})
    saver.wait()
    link.is_down = False


def test_each_of_a_long_backlog_is_sent_at_a_fixed_cost(tmp_path, link, monkeypatch):
    listed, names = [], LocalLocation.names
    monkeypatch.setattr(LocalLocation, "names", lambda self: listed.append(self) or names(self))
    listings = []
    for count in (40, 160):
        near, far = quick(tmp_path / f"near{count}"), link.at(tmp_path / f"far{count}")
        with mp.Checkpointer(near, mirror=far, keep=RANKING) as saver:
            build_up_a_backlog(saver, link, count)
            listed.clear()
        listings.append(len(listed) / count)
        assert steps_in(far) == list(range(1, count + 1))
    assert listings[1] < 1.5 * listings[0]


def test_the_mirror_hears_of_the_end_though_its_backlog_outlasts_the_limit(
    near, far, link, monkeypatch
):
    def send_slowly(sync, owner, save, others):
        if save.step == 2:
            wait_until(lambda: sync.is_given_up)
        send_at_once(sync, owner, save, others)

    send_at_once = Sync._send
    monkeypatch.setattr(Sync, "_send", send_slowly)
    monkeypatch.setenv(LIMIT_VARIABLE, "3")
    with mp.Checkpointer(near, mirror=far, keep=RANKING) as saver:
        build_up_a_backlog(saver, link, 4)
    assert steps_in(far)[-2:] == [3, 4] and 2 not in steps_in(far)
    assert read_status(far)["state"] == "finished"


def test_a_backlog_that_the_disk_has_no_room_for_stays_in_the_mirror(near, far, other, monkeypatch):
    keep, state = mp.Keep(last=1, best=1, metric="eval/loss"), training()
    with mp.Checkpointer(near, mirror=far, keep=keep) as saver:
        [*_, size] = (send(saver, far, step, train(state)).nbytes for step in range(1, 6))
    monkeypatch.setattr(other._disk, "free_bytes", lambda path: 4 * size)
    with mp.Checkpointer(other, mirror=far, keep=keep) as saver:
        assert saver.resume(training()) == 5
    assert (steps_in(other), steps_in(far)) == ([3, 4, 5], [1, 2, 3, 4, 5])


def test_slim_steps_are_passed_over_for_a_whole_one_and_set_aside_in_the_mirror(near, far, other):
    keep, state = mp.Keep(resumable=1), training()
    with mp.Checkpointer(near, mirror=far, keep=keep) as saver:
        saver.pin(1)
        for step in (1, 2, 3):
            send(saver, far, step, train(state))
    flip(file_of(mp.checkpoints(far)[-1], "optimizer"))
    with mp.Checkpointer(other, mirror=far, keep=keep) as saver:
        assert saver.resume(training()) == 1
    assert steps_in(other) == steps_in(far) == [1]


def test_a_run_that_ends_in_a_slim_checkpoint_comes_to_an_empty_machine(near, far, other):
    keep, state = mp.Keep(resumable=1), training()
    with mp.Checkpointer(near, mirror=far, keep=keep) as saver:
        for step in (1, 2, 3):
            send(saver, far, step, train(state))
        saver._writer.set_aside_after(1)
    mp.Checkpointer(other, mirror=far, keep=keep).close()
    assert (steps_in(other), resumable_in(other), steps_in(far)) == ([1], [], [1])


@pytest.mark.parametrize("slim_side", ["near", "far"])
def test_going_back_makes_a_slim_copy_whole_from_the_other_side(near, far, slim_side):
    state, place = training(), {"near": near, "far": far}[slim_side]
    with mp.Checkpointer(near, mirror=far) as saver:
        first = send(saver, far, 1, train(state)).load()
        send(saver, far, 2, train(state))
    prune(place, mp.Keep(resumable=1))
    assert resumable_in(place) == [2]
    with mp.Checkpointer(near, mirror=far) as saver:
        assert saver.resume(state, step=1) == 1
    for side in (near, far):
        assert resumable_in(side) == [1] and not list(side.path.glob("damaged-*"))
        assert_same(mp.checkpoints(side)[0].load(), first)
