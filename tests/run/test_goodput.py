import pytest

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.goodput import LABELS, restarts, split_time
from milepost.run.job_status import read_attempts
from tests.support import train, train_until_crash
from tests.tasks import Regress


def attempt(started, first_step, step, state="dead", taken=None, **seconds):
    """One whose steps take a second each."""
    taken = step - first_step if taken is None else taken
    seconds["steps"] = taken
    times = {"started": started, "time": started + sum(seconds.values()), "seconds": seconds}
    return {"state": state, "first_step": first_step, "step": step, "steps_taken": taken} | times


def only(**seconds):
    return pytest.approx(dict.fromkeys(LABELS, 0) | seconds)


def test_the_parts_add_up_to_the_wall_time_over_a_crash():
    attempts = [
        attempt(100, 0, 30, starting=4, saving=1, data=2),
        attempt(150, 20, 50, "finished", starting=5, saving=2, evaluating=3),
    ]
    split = split_time(attempts)
    assert split == only(useful=50, redone=10, saving=3, data=2, evaluating=3, starting=9, down=13)
    assert sum(split.values()) == attempts[-1]["time"] - 100
    assert restarts(attempts) == [20]


def test_falling_back_past_a_damaged_checkpoint_undoes_the_work_of_several_attempts():
    attempts = [attempt(1, 0, 20), attempt(21, 20, 30), attempt(31, 10, 40, "finished")]
    assert split_time(attempts) == only(useful=40, redone=20)


def test_steps_that_a_roll_back_undid_count_as_redone():
    assert split_time([attempt(1, 0, 40, "finished", taken=47)]) == only(useful=40, redone=7)


def test_a_start_that_died_before_its_first_step_loses_no_steps():
    early = {"state": "dead", "started": 15, "time": 18, "seconds": {"starting": 3}}
    attempts = [attempt(1, 0, 10), early, attempt(20, 10, 20, "finished")]
    assert split_time(attempts) == only(useful=20, starting=3, down=6)
    assert restarts(attempts) == [None, 10]


def test_neither_a_look_at_a_finished_run_nor_the_wait_for_an_extension_costs_time():
    attempts = [
        attempt(1, 0, 10, "finished"),
        attempt(500, 10, 10, "finished", starting=5),
        attempt(900, 10, 20, "finished"),
    ]
    assert split_time(attempts) == only(useful=20)
    assert restarts(attempts) == [10]


@pytest.mark.parametrize("value", [None, "7", [], float("nan"), -1, 10**400])
def test_a_damaged_figure_counts_as_nothing(value):
    damaged = dict.fromkeys(attempt(1, 0, 1), value) | {"seconds": {"steps": value}}
    assert split_time([damaged, attempt(50, 0, 10)]) == only(useful=10)


def test_a_real_crash_books_the_steps_after_its_checkpoint_as_redone(tmp_path):
    experiment = mp.Experiment(Regress(), 10, save=mp.Every(steps=4))
    train_until_crash(experiment, tmp_path, 6)
    train(experiment, tmp_path)
    attempts = read_attempts(RunDirectory(tmp_path))
    split = split_time(attempts)
    assert restarts(attempts) == [4]
    assert split["redone"] == pytest.approx(attempts[0]["seconds"]["steps"] * 2 / 6)
    assert all(split[name] for name in ("useful", "saving", "data", "starting", "down"))
