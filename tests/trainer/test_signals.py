"""Signals to a command, and in a Trainer's stages and evaluations. `lifecycle` has the rest."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import milepost as mp
from milepost.data.workers import explaining_deaths
from tests.support import command, differences, exit_code, fork, saved, saved_steps, train
from tests.tasks import Fated, Points, meet_fate, regress

LINE = ["train", "tests.tasks:regress"]


def signalled_in_grow(old, new):
    meet_fate("grow")
    new.load_state_dict(old.state_dict())


staged = replace(
    regress,
    task=mp.Progressive([mp.Stage(Fated(), 2), mp.Stage(Fated(), 10, signalled_in_grow)]),
    eval=mp.Evaluation(every_steps=5),
)


@dataclass(frozen=True)
class WholeJob(Fated):
    notes: Path | None = None

    def build_data(self, split):
        if self.data == "loader":
            return super().build_data(split)
        loader = DataLoader(Points(40), 4, num_workers=2, worker_init_fn=self.note_worker)
        return loader if self.data == "torch" else (batch for batch in loader)

    def note_worker(self, number):
        (self.notes / f"worker {number}").touch()

    def on_step(self, result):
        if result.step == 3:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.2)  # Long enough for a worker to die, if it is going to.


def train_in_own_group(run, data):
    os.setsid()
    train(replace(regress, task=WholeJob(workers=2, data=data, notes=run)), run)


@pytest.mark.parametrize(
    ("fate", "last_step"),
    [("7.SIGTERM", 7), ("6.SIGHUP", 6), ("evaluation.SIGINT", 5), ("grow.SIGUSR1", 3)],
)
def test_a_signal_ends_the_step_saves_and_exits_with_its_number(tmp_path, fate, last_step):
    line = ["train", f"{__name__}:staged"]
    (tmp_path / fate).touch()
    code = exit_code(fork(command, *line, tmp_path / "run", FATE=tmp_path))
    assert code == 128 + signal.Signals[fate.split(".")[1]]
    assert saved_steps(tmp_path / "run")[-1] == last_step
    for run in ("run", "straight"):
        assert command(*line, tmp_path / run) == 0
    assert differences(tmp_path / "run", tmp_path / "straight") == []


def test_an_evaluation_gives_way_to_a_signal_and_is_made_up_for(tmp_path):
    line = ["train", f"{__name__}:staged", tmp_path / "run", "--steps", 5]
    (tmp_path / "evaluation.SIGTERM").touch()
    assert exit_code(fork(command, *line, FATE=tmp_path)) == 143
    assert (saved_steps(tmp_path / "run")[-1], saved(tmp_path / "run")[-1].scores) == (5, {})
    assert command(*line) == 0
    assert saved(tmp_path / "run")[-1].scores["eval_dev/total_samples"] == 11


@pytest.mark.parametrize("data", ["loader", "torch", "inside a generator"])
def test_a_signal_to_the_whole_job_leaves_the_workers_alive_for_the_save(tmp_path, data):
    assert exit_code(fork(train_in_own_group, tmp_path, data)) == 128 + signal.SIGTERM
    assert saved_steps(tmp_path) == [0, 3]
    assert len(list(tmp_path.glob("worker *"))) == (0 if data == "loader" else 2)


def command_under_nohup(*arguments):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return command(*arguments)


def test_an_ignored_sighup_stays_ignored(tmp_path):
    (tmp_path / "3.SIGHUP").touch()
    assert exit_code(fork(command_under_nohup, *LINE, tmp_path / "run", FATE=tmp_path)) == 0


SWALLOWING = """
import os, signal
import milepost as mp
from tests.tasks import Regress

def swallow():
    try:
        os.kill(os.getpid(), signal.SIGTERM)
    except BaseException:
        pass
"""
AT_THE_TOP = "swallow(); experiment = mp.Experiment(Regress(), 5)"
BEFORE_TRAINING = """
class Task(Regress):
    def build_model(self):
        swallow()
        return super().build_model()

experiment = mp.Experiment(Task(), 5)
"""


@pytest.mark.parametrize("code", [AT_THE_TOP, BEFORE_TRAINING], ids=["file", "builder"])
def test_a_signal_at_the_start_is_not_lost_where_code_swallows_its_exception(tmp_path, code):
    (tmp_path / "swallowing.py").write_text(SWALLOWING + code)
    assert exit_code(fork(command, "train", tmp_path / "swallowing.py", tmp_path / "run")) == 143
    assert saved_steps(tmp_path / "run") in ([], [0])


def test_a_signal_within_an_import_ends_the_process_there(tmp_path):
    (tmp_path / "library.py").write_text(f"{SWALLOWING}\nswallow()\nos.abort()")
    (tmp_path / "main.py").write_text("import library")
    assert exit_code(fork(command, "train", tmp_path / "main.py", tmp_path / "run")) == 143


@dataclass(frozen=True)
class LosingAWorker(Fated):
    def on_step(self, result):
        if result.step == 3:
            multiprocessing.active_children()[0].kill()


losing_a_worker = replace(regress, task=LosingAWorker(workers=1))


def test_a_death_that_is_signalled_late_does_not_strike_the_cleanup():
    def report(*_):
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

    def _try_get_data():
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2]).start()
        raise ConnectionResetError

    before = signal.signal(signal.SIGUSR2, report)
    try:
        with pytest.raises(mp.MilepostError, match=r"has died.*killed by"), explaining_deaths():
            _try_get_data()
    finally:
        signal.signal(signal.SIGUSR2, before)


def command_with_a_log(log, *arguments):
    with open(log, "w") as sys.stderr:
        return command(*arguments)


@pytest.mark.parametrize("data", ["loader", "torch"])
def test_a_killed_data_worker_gives_one_message(tmp_path, data):
    line = ["train", f"{__name__}:losing_a_worker", tmp_path / "run", "--task.data", data]
    assert exit_code(fork(command_with_a_log, tmp_path / "log", *line)) == 1
    assert "milepost: A data worker has died" in (tmp_path / "log").read_text()
