"""Rot in a file that checkpoints share, on either side."""

import pytest

import milepost as mp
from tests.checkpoint.mirrors import numbers_in, send
from tests.checkpoint.support import flip, number_in, numbered_on_a_base, rot, steady_file

MILESTONES = mp.Keep(last=2, every_steps=2)


def send_all(saver, far, steps):
    for step in steps:
        send(saver, far, step, numbered_on_a_base(step))


@pytest.mark.parametrize("harm", [rot, flip])
@pytest.mark.parametrize("damaged", [[4], [3, 4]], ids=["one copy", "both copies"])
def test_damage_in_the_mirror_is_repaired_in_older_milestones_and_enters_no_later_one(
    near, far, harm, damaged
):
    with mp.Checkpointer(near, mirror=far, keep=MILESTONES) as saver:
        send_all(saver, far, range(1, 5))
        for step in damaged:
            harm(steady_file(mp.Checkpoint(far.path / f"ckpt-{step:08}")))
        send_all(saver, far, [5, 6])
        for step in (2, 4, 6):
            mp.Checkpoint(far.path / f"ckpt-{step:08}").verify()
    assert numbers_in(far) == [2, 4, 5, 6]


def test_the_end_of_a_run_repairs_the_mirror_from_the_directory(near, far):
    with mp.Checkpointer(near, mirror=far) as saver:
        send_all(saver, far, range(1, 5))
        for checkpoint in mp.checkpoints(far)[:2]:
            rot(steady_file(checkpoint))
    assert numbers_in(far) == [1, 2, 3, 4]


def test_a_local_file_with_no_local_twin_is_repaired_from_the_mirror_and_then_sent(near, far, link):
    with mp.Checkpointer(near, mirror=far) as saver:
        send_all(saver, far, [1])
        link.is_down = True
        saver.save(2, numbered_on_a_base(2)).result()
        for checkpoint in mp.checkpoints(near):
            rot(steady_file(checkpoint))
        link.is_down = False
    assert (numbers_in(far), number_in(mp.checkpoints(near)[-1])) == ([1, 2], 2)


def test_an_empty_machine_resumes_the_newest_step_through_its_twin_in_the_mirror(near, far, other):
    with mp.Checkpointer(near, mirror=far) as saver:
        send_all(saver, far, range(1, 5))
    rot(steady_file(mp.checkpoints(far)[-1]))
    with mp.Checkpointer(other, mirror=far) as saver:
        assert saver.resume(numbered_on_a_base(0)) == 4
    assert numbers_in(far) == [1, 2, 3, 4]
