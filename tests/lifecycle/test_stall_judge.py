"""When a trainer counts as stalled, on a clock that the test turns."""

import pytest

from milepost.lifecycle.stopwatch import Stopwatch
from milepost.lifecycle.watchdog.board import Board
from milepost.lifecycle.watchdog.monitor import Judge


class Watched:
    def __init__(self, timeout=None):
        self.stopwatch, self.step = Stopwatch(), 0
        self.stopwatch.show_on(Board())
        self.judge = Judge(self.stopwatch.board, timeout)

    def spend(self, activity, seconds, *, compiling=False):
        """Whether it has then stalled, and timed out."""
        if activity == "steps":
            self.step += 1
            self.stopwatch.note_step(self.step, None)
        self.stopwatch.switch(activity)
        for _ in range(int(2 * seconds) + 1):
            self.stopwatch.board.compiling += compiling
            self.judge.tick(0.5)
        return self.judge.is_stalled, self.judge.has_timed_out


FINE, STALLED, ENDED = (False, False), (True, False), (True, True)


@pytest.mark.parametrize(("usual", "fine", "stalled"), [(0, 9, 11), (30, 290, 310)])
def test_a_step_is_stalled_at_ten_times_its_usual_time_or_ten_seconds(usual, fine, stalled):
    for seconds, expected in ((fine, FINE), (stalled, STALLED)):
        trainer = Watched()
        assert [trainer.spend("steps", time) for time in (900, usual, usual)] == [FINE] * 3
        assert trainer.spend("steps", seconds) == expected


def test_starting_first_steps_compiling_and_idle_time_raise_no_alarm():
    trainer = Watched(timeout=20)
    assert trainer.spend("starting", 500) == trainer.spend("steps", 150) == FINE
    assert trainer.spend("steps", 1) == trainer.spend("steps", 900, compiling=True) == FINE
    assert trainer.spend("idle", 5000) == FINE
    trainer.stopwatch.note_stage()
    assert trainer.spend("steps", 150) == FINE
    assert trainer.spend("steps", 21) == ENDED


@pytest.mark.parametrize(("activity", "seconds"), [("starting", 601), ("steps", 201)])
def test_a_start_or_a_first_step_that_never_ends_times_out_too(activity, seconds):
    assert Watched(timeout=20).spend(activity, seconds) == ENDED


def test_a_save_may_take_as_long_as_saves_do():
    trainer = Watched(timeout=20)
    board = trainer.stopwatch.board
    board.saves_done, board.save_seconds = 1, 100
    assert trainer.spend("saving", 190) == FINE
    assert trainer.spend("saving", 400) == ENDED
