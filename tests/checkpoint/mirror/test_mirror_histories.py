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
    with pytest.raises(mp.LockedError, match="another writer has continued"):
        while True:
            saver.save(2, numbered(-2))
    with pytest.raises(mp.MilepostError, match="another writer has continued"):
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
    monkeypatch.setattr("milepost.checkpoint.mirror.background._RETIRING_SECONDS", 0)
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


def go_on(directory, numbers, **options):
    """Saves each of `numbers` at the step that is its absolute value."""
    with mp.Checkpointer(directory, **options) as saver:
        saver.resume(numbered(0))
        for number in numbers:
            saver.save(abs(number), numbered(number))


def set_aside(place):
    return sorted(number_in(mp.Checkpoint(path)) for path in place.path.glob("abandoned-*"))


@pytest.mark.parametrize("unsent", [[], [3], [3, 4, 5]])
def test_steps_trained_in_the_mirror_itself_are_resumed_by_a_disk_that_returns(near, far, unsent):
    send_steps(near, far, [1, 2])
    go_on(near, unsent)
    go_on(far, [-3, -4])
    assert resumed_number(near, far) == -4
    assert (numbers_in(far), set_aside(near)) == ([1, 2, -3, -4], unsent)


def test_a_step_that_is_saved_again_in_the_mirror_itself_is_resumed(near, far):
    send_steps(near, far, [1, 2])
    go_on(far, [-2])
    assert (resumed_number(near, far), set_aside(near)) == (-2, [2])


def test_a_return_that_is_made_in_the_mirror_itself_holds_for_the_directory(near, far):
    send_steps(near, far, [1, 2])
    with mp.Checkpointer(far) as saver:
        saver.resume(numbered(0), step=1)
    assert (resumed_number(near, far), numbers_in(far)) == (1, [1])


def test_a_checkpoint_that_was_put_into_the_mirror_by_hand_is_not_overwritten(near, far, other):
    with mp.Checkpointer(near, mirror=far) as saver:
        send(saver, far, 1)
        go_on(other, [-2])
        shutil.copytree(other.path / "ckpt-00000002", far.path / "ckpt-00000002")
        send(saver, far, 2)
        send(saver, far, 2, numbered(22))
    assert (numbers_in(far), set_aside(far)) == ([1, 22], [-2])


@pytest.mark.parametrize("went_on", ["not yet", "without the mirror", "in an outage"])
@pytest.mark.parametrize("restored_to", ["near", "other"])
def test_a_restored_backup_resumes_from_the_mirror(tmp_path, near, far, link, went_on, restored_to):
    with mp.Checkpointer(near, mirror=far) as saver:
        send(saver, far, 1)
        skipped = shutil.ignore_patterns("lease.*", "*.partial", "writer.*")
        shutil.copytree(near.path, tmp_path / "backup", ignore=skipped)
        for step in (2, 3):
            send(saver, far, step)
    shutil.rmtree(near.path)
    restored = quick((tmp_path / "backup").rename(tmp_path / restored_to))
    link.is_down = True
    if went_on != "not yet":
        with suppress(mp.SaveError):
            go_on(restored, [-2, -3, -4], mirror=far if went_on == "in an outage" else None)
    link.is_down = False
    assert (resumed_number(restored, far), numbers_in(far)) == (3, [1, 2, 3])
    assert set_aside(restored) == ([] if went_on == "not yet" else [-4, -3, -2])


def test_a_moved_directory_keeps_its_mirror(near, far, other):
    send_steps(near, far, [1])
    for step, (old, new) in enumerate([(near, other), (other, near)], 2):
        old.path.rename(new.path)
        send_steps(new, far, [step])
    assert numbers_in(far) == numbers_in(near) == [1, 2, 3]


@pytest.mark.parametrize("detour", ["none", "no mirror", "its own mirror"])
def test_a_copy_is_refused_its_originals_mirror(tmp_path, near, far, other, detour):
    send_steps(near, far, [1])
    shutil.copytree(near.path, other.path)
    if detour != "none":
        go_on(other, [-2], mirror=None if detour == "no mirror" else tmp_path / "own")
    with pytest.raises(mp.LockedError, match=r"other is a copy of .*near"):
        go_on(other, [-3], mirror=far)
    assert (resumed_number(near, far), numbers_in(far)) == (1, [1])


@pytest.mark.parametrize("comes_back_as", ["near", "second copy"])
def test_nobody_takes_the_state_of_a_copy_that_got_the_mirror_while_its_original_was_away(
    tmp_path, near, far, other, comes_back_as
):
    send_steps(near, far, [1])
    shutil.copytree(near.path, other.path)
    away = near.path.rename(tmp_path / "away")
    go_on(other, [-2], mirror=far)
    back = quick(away.rename(tmp_path / comes_back_as))
    with pytest.raises(mp.LockedError, match="are copies of one directory"):
        resumed_number(back, far)
    assert (numbers_in(back), resumed_number(other, far)) == ([1], -2)


def test_copies_that_were_made_before_there_was_a_mirror_do_not_share_one(near, far, other):
    go_on(near, [1])
    shutil.copytree(near.path, other.path)
    assert resumed_number(near, far) == 1
    with pytest.raises(mp.LockedError, match="other is a run of its own"):
        go_on(other, [-2], mirror=far)


def test_two_runs_that_were_given_one_empty_mirror_stay_apart(near, far, other, link):
    close_unsent(save_unsent(near, far, link, [1]))
    link.is_down = False
    go_on(other, [-2])
    assert resumed_number(other, far) == -2
    with pytest.raises(mp.LockedError, match="same run"):
        resumed_number(near, far)
    assert numbers_in(near) == [1]


def test_a_stale_disk_that_returns_to_its_place_resumes_from_the_mirror(tmp_path, near, far, link):
    send_steps(near, far, [1])
    close_unsent(save_unsent(near, far, link, [2, 3]))
    link.is_down = False
    stale = near.path.rename(tmp_path / "stale")
    go_on(near, [-2], mirror=far)
    shutil.rmtree(near.path)
    stale.rename(near.path)
    assert (resumed_number(near, far), set_aside(near)) == (-2, [2, 3])


def test_closing_raises_while_the_mirror_would_resume_a_retired_step(near, far, link):
    send_steps(near, far, [1, 2])
    saver = save_unsent(near, far, link, [])
    saver.retire(mp.checkpoints(near)[1:])
    with pytest.raises(mp.SaveError, match="still holds checkpoints"):
        saver.close()


@pytest.mark.slow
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
