"""`Every(overhead=…)`. The clock here is simulated, so no test depends on the machine's speed."""

import itertools
import random
import threading

import pytest

import milepost as mp
from milepost.lifecycle.save_schedule import Pace
from tests.checkpoint.disks import StallingDisk, WatchedDisk
from tests.checkpoint.support import numbered, steps_in


def simulate(overhead, *, blocked, written, slowed=0.0, step=0.1, pause=lambda step: 0.0):
    """The share of time lost, and the moments of the saves. `slowed` is lost during the writing."""
    pace, noise = Pace(overhead), random.Random(0)
    now, lost, writing_until, saves = 0.0, 0.0, 0.0, []
    for number in range(1, 40_000):
        delay = slowed * max(0.0, min(step, writing_until - now)) / written
        now += step * noise.uniform(0.9, 1.1) + delay + pause(number)
        lost += delay
        pace.note_step(number, now, None if now < writing_until else (blocked, written))
        if pace.seconds_left(now) <= 0:
            saves.append(now)
            pace.note_save(number, now)
            now, lost = now + blocked, lost + blocked
            writing_until = now + written
    return lost / now, saves


@pytest.mark.parametrize("overhead", [0.01, 0.05])
@pytest.mark.parametrize("slowed", [0.0, 0.6])
def test_the_share_that_is_lost_is_the_one_asked_for(overhead, slowed):
    share, _ = simulate(overhead, blocked=0.2, written=2, slowed=slowed)
    assert share == pytest.approx(overhead, rel=0.2)


def test_evaluations_beside_saves_are_not_taken_for_their_cost():
    share, _ = simulate(0.01, blocked=0.2, written=1, pause=lambda step: 30.0 * (step % 500 == 2))
    assert share > 0.005


def test_one_slow_first_save_does_not_put_off_all_the_others():
    pace, now, saves = Pace(0.01), 0.0, []
    for step in range(1, 2000):
        now += 0.1
        pace.note_step(step, now, (0.01 if saves[1:] else 20.0, 0.0))
        if pace.seconds_left(now) <= 0:
            pace.note_save(step, now)
            saves.append(step)
            now += 0.01 if saves[1:] else 20.0
    assert saves[1] < 60 and len(saves) > 150


def test_saves_never_come_faster_than_storage_takes_them():
    _, saves = simulate(0.5, blocked=0.001, written=60)
    assert min(b - a for a, b in itertools.pairwise(saves)) >= 60


def test_the_first_save_comes_at_once_and_the_next_not_while_it_is_written(tmp_path):
    disk = StallingDisk()
    with mp.Checkpointer(disk.at(tmp_path), every=mp.Every(overhead=0.99)) as saver:
        disk.stall()
        assert saver.maybe_save(1, numbered(1))
        assert not any(saver.maybe_save(step, numbered(step)) for step in range(2, 100))
        disk.release()
        saver.wait()
        step = next(step for step in range(100, 10**7) if saver.maybe_save(step, numbered(step)))
    assert steps_in(tmp_path) == [1, step]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"overhead": 1}, "such as 0.01 for 1%"),
        ({"overhead": 0}, "above 0"),
        ({"overhead": 0.01, "steps": 5}, "exactly one"),
    ],
)
def test_an_overhead_is_a_share_and_stands_alone(fields, message):
    with pytest.raises(mp.UsageError, match=message):
        mp.Every(**fields)


def test_a_write_that_hangs_makes_the_next_save_due(tmp_path):
    released = threading.Event()
    disk = WatchedDisk(lambda _, path, *__: path.endswith("safetensors") and released.wait())
    with mp.Checkpointer(disk.at(tmp_path), every=mp.Every(overhead=0.01)) as saver:
        saver.save(1, numbered(1))
        answers = [saver.is_due(2)]
        saver._cycle.schedule._last_saved_at -= 3600
        answers.append(saver.is_due(3))
        released.set()
    assert answers == [False, True]


def test_the_first_interval_shrinks_once_undisturbed_steps_show_the_cost():
    """Until then, all 60 s of the writing could have been lost."""
    _, saves = simulate(0.01, blocked=1, written=60)
    assert saves[1] - saves[0] < 600
