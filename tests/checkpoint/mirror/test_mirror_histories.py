import random
import shutil
from contextlib import suppress

import pytest

import milepost as mp
from tests.checkpoint.disks import StallingDisk, quick
from tests.checkpoint.mirrors import close_unsent, numbers_in, resumed_number, send, send_steps
from tests.checkpoint.support import flip, number_in, numbered, save_steps, steps_in


def save_unsent(near, far, link, steps, **options):
    """Leaves the mirror down."""
    saver = mp.Checkpointer(near, mirror=far, **options)
    saver.resume(numbered(0))
    link.is_down = True
    for step in steps:
        saver.save(step, numbered(step))
    saver.wait()
    return saver


def test_an_empty_machine_refuses_to_start_without_its_mirror(near, far, other, link):
    send_steps(near, far, [1, 2])
    link.is_down = True
    with pytest.raises(mp.SaveError, match="may hold later steps"):
        mp.Checkpointer(other, mirror=far)
    link.is_down = False
    assert resumed_number(other, far) == 2


def test_a_machine_with_checkpoints_goes_on_without_its_mirror(near, far, link, caplog):
    send_steps(near, far, [1, 2])
    link.is_down = True
    assert resumed_number(near, far) == 2  # Closing is content, since step 2 is known to be there.
    with mp.Checkpointer(near, mirror=far) as saver:
        saver.save(3, numbered(3)).result()
        link.is_down = False
    assert "is failing" in caplog.text
    assert numbers_in(far) == [1, 2, 3]


def test_a_machine_that_went_on_alone_never_overwrites_a_longer_run(near, far, other, link):
    send_steps(near, far, [1])
    send_steps(other, far, [2, 3, 4])
    link.is_down = True
    saver = mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=2), background=False)
    saver.save(2, numbered(-2))
    link.is_down = False
    with pytest.raises(mp.LockedError, match="another writer has gone on"):
        while True:
            saver.save(2, numbered(-2))
    with pytest.raises(mp.MilepostError, match="another writer has gone on"):
        saver.close()
    assert (numbers_in(far), resumed_number(near, far)) == ([1, 2, 3, 4], 4)


def test_steps_left_behind_on_one_machine_stay_abandoned(near, far, other, link):
    send_steps(near, far, [10])
    close_unsent(save_unsent(near, far, link, [20, 30]))
    link.is_down = False
    send_steps(other, far, [15])
    assert resumed_number(near, far) == 15
    assert (numbers_in(near), numbers_in(far)) == ([10, 15], [10, 15])
    assert len(list(near.path.glob("abandoned-ckpt-*/manifest.json"))) == 2


def test_unsent_steps_count_where_no_other_machine_has_gone_on(near, far, other, link):
    send_steps(near, far, [10])
    close_unsent(save_unsent(near, far, link, [20]))
    link.is_down = False
    assert [resumed_number(place, far) for place in (other, near, other)] == [10, 20, 20]


@pytest.mark.parametrize("how", ["mirror up", "mirror down", "no mirror given"])
def test_retired_steps_come_back_on_no_machine(tmp_path, near, far, other, link, how):
    keep = mp.Keep(last=2, every_steps=10)
    send_steps(near, far, [10, 11, 12], keep=keep)
    assert resumed_number(other, far) == 12
    close_unsent(save_unsent(near, far, link, [13, 14], keep=keep))  # Only the mirror has 12 now.
    link.is_down = how != "mirror up"
    saver = mp.Checkpointer(near, mirror=None if how == "no mirror given" else far, keep=keep)
    saver.retire(mp.checkpoints(near)[1:])
    assert saver.resume(numbered(0)) == 10
    close_unsent(saver)
    link.is_down = False
    machines = near, other, quick(tmp_path / "empty")
    assert [resumed_number(place, far) for place in machines] == [10, 10, 10]
    assert numbers_in(far) == [10]


def test_a_checkpoint_that_is_retired_on_its_way_never_arrives(tmp_path, near, monkeypatch):
    disk = StallingDisk()
    far = disk.at(tmp_path / "far")
    monkeypatch.setattr("milepost.checkpoint.mirror.follower._RETIRING_SECONDS", 0)
    with mp.Checkpointer(near, mirror=far) as saver:
        send(saver, far, 1)
        disk.stall()
        second = saver.save(2, numbered(2)).result()
        disk.wait_until_stalled()
        saver.retire([second])
        disk.release()
    assert numbers_in(near) == numbers_in(far) == [1]


def test_a_new_machine_can_go_back_to_a_step_that_only_the_mirror_has(near, far, other):
    send_steps(near, far, [1, 2, 3, 4])
    with mp.Checkpointer(other, mirror=far) as saver:
        saver.retire(mp.checkpoints(other))
        assert saver.resume(numbered(0)) == 3
        saver.retire(mp.checkpoints(far)[1:])
        assert saver.resume(numbered(0)) == 1
    assert (numbers_in(far), resumed_number(near, far)) == ([1], 1)


@pytest.mark.parametrize("was_mirrored", [False, True])
def test_another_runs_mirror_is_refused_and_left_alone(tmp_path, near, far, other, was_mirrored):
    send_steps(other, far, [1, 2])
    save_steps(near, [5], mirror=tmp_path / "own" if was_mirrored else None)
    with pytest.raises(mp.LockedError, match=r"step 5.*step 2.*same run"):
        mp.Checkpointer(near, mirror=far)
    assert (numbers_in(near), numbers_in(far)) == ([5], [1, 2])


@pytest.mark.parametrize("harm", [flip, lambda file: file.unlink()], ids=["damaged", "lost"])
@pytest.mark.parametrize("side", ["near", "far"])
def test_a_lost_history_is_rebuilt_where_the_checkpoints_agree(tmp_path, near, far, side, harm):
    send_steps(near, far, [1, 2])
    harm(tmp_path / side / ".milepost/history.json")
    send_steps(near, far, [3])
    assert numbers_in(far) == [1, 2, 3]


@pytest.mark.parametrize("side", ["near", "far"])
def test_a_damaged_history_brings_back_no_retired_step(tmp_path, near, far, side):
    send_steps(near, far, [1, 2])
    with mp.Checkpointer(near) as saver:
        saver.retire(mp.checkpoints(near)[1:])
    flip(tmp_path / side / ".milepost/history.json")
    with pytest.raises(mp.LockedError, match="move away the one"):
        resumed_number(near, far)


@pytest.mark.parametrize("seed", range(4))
def test_any_history_of_machines_outages_and_retirements_resumes_its_own_line(
    tmp_path, far, link, seed
):
    """Each save's number is new, and `lines` has the saves that it descends from."""
    chance, lines, sent, retired = random.Random(seed), {0: set()}, 0, set()
    for _ in range(25):
        near, state = quick(tmp_path / chance.choice("abc")), numbered(0)
        if chance.random() < 0.15:
            shutil.rmtree(near.path, ignore_errors=True)
        link.is_down = False
        with mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=3), background=False) as saver:
            step, number = saver.resume(state), state["progress"]["number"]
            line = {number, *lines[number]}
            assert sent in line and number not in retired
            assert {*numbers_in(near)} <= line
            for checkpoint in mp.checkpoints(far.path):
                # As the mirror catches up on an unsent step, it deletes its oldest.
                with suppress(mp.VanishedError):
                    assert number_in(checkpoint) in line
        assert {*numbers_in(far)} <= line
        saver, sent = mp.Checkpointer(near, mirror=far, keep=mp.Keep(last=3)), number
        if chance.random() < 0.3 and len(steps_in(near)) > 1:
            retired.add(number)
            saver.retire(mp.checkpoints(near)[-1:])
            step, sent = saver.resume(state), state["progress"]["number"]
            saver.close()
            continue
        link.is_down = chance.random() < 0.5
        for _ in range(chance.randrange(4)):
            lines[len(lines)] = {number, *lines[number]}
            step, number = step + chance.randint(1, 3), len(lines) - 1
            saver.save(step, numbered(number))
        close_unsent(saver)
        sent = sent if link.is_down else number
