"""Trainers that hang, in real processes."""

import ctypes
import logging
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
from torch.utils.data import default_collate

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.reading.run_status import describe_run
from tests.ranks import Died, run_ranks
from tests.support import command, differences, saved_steps, spawn, train
from tests.tasks import Fated, Points, regress
from tests.waiting import PATIENCE, wait_until

NAME = f"{__name__}:hanging"


def hang_if_told(moment):
    """Once for each `hang.<moment>.<how>[.<rank>]` file in FATE."""
    folder = os.environ.get("FATE")
    for file in Path(folder).glob(f"hang.{moment}.*") if folder else ():
        _, _, how, *rank = file.name.split(".")
        if rank in ([], [os.environ.get("RANK")]):
            file.rename(file.with_name("hanging"))
            while file.with_name("hanging").exists():
                if how == "gil":
                    ctypes.PyDLL(None).sleep(3600)
                time.sleep(0.05)


def slow_collate(samples):
    for sample in samples:
        hang_if_told(f"sample{sample['index']}")
    return default_collate(samples)


@dataclass(frozen=True)
class Hanging(Fated):
    breaks_at: int = 0

    def build_data(self, split):
        return mp.Loader(Points(40 if split == "train" else 3), 4, collate=slow_collate)

    def on_step(self, result):
        hang_if_told(result.step)
        assert result.step != self.breaks_at, "The same bug again."
        super().on_step(result)


hanging = replace(regress, task=Hanging())


@contextmanager
def started(tmp_path, fate, *line):
    (tmp_path / fate).touch()
    with (tmp_path / "log").open("w") as log:
        options = {"stdout": log, "stderr": log, "env": os.environ | {"FATE": str(tmp_path)}}
        with spawn(line[0], NAME, tmp_path / "run", *line[1:], **options) as process:
            try:
                yield process
            finally:
                process.kill()


def facts_of(tmp_path):
    return describe_run(RunDirectory(tmp_path / "run"))


def log_of(tmp_path):
    return (tmp_path / "log").read_text()


def test_a_stall_shows_with_its_stacks_and_counts_in_the_goodput(tmp_path, capsys):
    with started(tmp_path, "hang.sample20.sleep", "train") as process:
        wait_until(lambda: "| stalled for" in log_of(tmp_path))
        assert command("status", tmp_path / "run") == 0
        (tmp_path / "hanging").unlink()
        assert process.wait(PATIENCE) == 0
    shown = capsys.readouterr().out
    assert "run: stalled, step 5 of 12\n" in shown and "waiting for data in step 6" in shown
    assert log_of(tmp_path).count("in hang_if_told") == 1
    split = facts_of(tmp_path)["goodput_seconds"]
    assert split["stalled"] > max(split["data"], split["useful"])


@pytest.mark.parametrize("how", ["sleep", "gil"])
def test_a_stalled_trainer_ends_itself_and_run_starts_it_again(tmp_path, how):
    options = "--stall-timeout", 3, "--restarts", 1, "--jobs", "trainer,eval_dev"
    with started(tmp_path, f"hang.6.{how}", "run", *options) as process:
        assert process.wait(PATIENCE) == 0, log_of(tmp_path)
    assert "in hang_if_told" in log_of(tmp_path)
    assert "trainer failed: stall_timeout ended it, as it had stalled for" in log_of(tmp_path)
    train(hanging, tmp_path / "straight")
    assert differences(tmp_path / "run", tmp_path / "straight") == []
    facts = facts_of(tmp_path)
    assert (facts["restarts"], facts["sidecars"]["eval_dev"]["scored_step"]) == (1, 12)
    assert facts["goodput_seconds"]["stalled"] > 0


def test_the_rank_that_is_behind_is_named_and_one_in_a_collective_ends_too(tmp_path, monkeypatch):
    monkeypatch.setenv("FATE", str(tmp_path))
    (tmp_path / "hang.6.sleep.1").touch()
    experiment = replace(hanging, stall_timeout=5)
    assert run_ranks(2, train_with_a_log, experiment, tmp_path, deaths=True) == [Died(1)] * 2
    assert "Rank 0 has stalled for" in log_of(tmp_path)
    assert "; rank 1 is behind" in facts_of(tmp_path)["jobs"]["trainer"]["reason"]


def train_with_a_log(experiment, folder):
    logging.basicConfig(filename=folder / "log")
    train(experiment, folder / "run")


@pytest.mark.parametrize("way", ["train", "run"])
def test_a_second_sigterm_ends_a_trainer_that_holds_the_gil(tmp_path, way):
    with started(tmp_path, "hang.6.gil", way) as process:
        wait_until((tmp_path / "hanging").exists)
        for _ in range(2):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
        codes = (143,) if way == "run" else (143, -signal.SIGKILL)
        assert process.wait(PATIENCE) in codes
    assert "by a second SIGTERM" in facts_of(tmp_path)["jobs"]["trainer"]["reason"]
    assert 6 not in saved_steps(tmp_path / "run")


def test_no_process_outlives_a_killed_run(tmp_path):
    with started(tmp_path, "hang.6.gil", "run", "--jobs", "trainer") as process:
        wait_until((tmp_path / "hanging").exists)
        children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 2

    def has_ended(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_ended, children)))
    assert train(hanging, tmp_path / "run")[-1].step == 12


def test_run_restarts_a_killed_trainer_and_gives_up_on_a_bug_at_one_step(tmp_path):
    options = "--task.breaks_at", 7, "--restarts", 9, "--jobs", "trainer"
    with started(tmp_path, "3.SIGKILL", "run", *options) as process:
        assert process.wait(PATIENCE) == 1
    assert "trainer failed: it was killed by SIGKILL.\nStarting it again" in log_of(tmp_path)
    assert "Giving up: trainer has failed at step 7 3 times in a row." in log_of(tmp_path)
    assert facts_of(tmp_path)["restarts"] == 3
