"""A log that can't be written never loses an error or a row in silence, nor costs a step."""

import errno
import logging
import os
import resource
import signal
import sys

import pytest

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import read_metrics
from milepost.run.training_log import TrainingLog
from milepost.storage import locate
from milepost.storage.local import LocalLocation
from milepost.storage.local_files import LocalLog, LocalWriter
from milepost.storage.remote.object_store import Store
from tests.checkpoint.support import numbered
from tests.support import command, exit_code, fork, saved_steps, scalars, train
from tests.tasks import Regress

EXPERIMENT = "tests.tasks:regress"


def with_output_on_a_full_disk(file_limit, *arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open("/dev/full", os.O_WRONLY), stream.fileno())
    code = command(*arguments)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()  # As Python does at exit.
    return code


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failed_save_fails_the_command_where_nothing_can_be_printed(tmp_path):
    line = ["train", EXPERIMENT, tmp_path, "--task.width", 8000]
    assert exit_code(fork(with_output_on_a_full_disk, 100_000, *line)) == 1
    assert saved_steps(tmp_path) == []


def test_a_run_finishes_and_is_scored_where_nothing_can_be_printed(tmp_path):
    for line in (["train", EXPERIMENT, tmp_path], ["eval", tmp_path]):
        assert exit_code(fork(with_output_on_a_full_disk, resource.RLIM_INFINITY, *line)) == 0
    assert "eval_dev/loss" in mp.Checkpoint(tmp_path / "train/ckpt-00000012").scores


def test_a_failed_save_is_raised_where_the_users_log_handler_fails_too(tmp_path, monkeypatch):
    handler = logging.Handler()
    handler.emit = no_space
    monkeypatch.setattr(logging.getLogger("milepost"), "handlers", [handler])
    monkeypatch.setattr(LocalWriter, "write", no_space)
    with pytest.raises(mp.SaveError, match="disk is full"), mp.Checkpointer(tmp_path) as saver:
        future = saver.save(1, numbered(1))
    assert isinstance(future.exception(0), mp.SaveError)


def test_metrics_that_cannot_be_logged_cost_one_warning_and_no_step(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LocalLog, "append", no_space)
    train(mp.Experiment(Regress(), 6, log=mp.Logging(2)), tmp_path)
    assert saved_steps(tmp_path) == [0, 6]
    assert caplog.text.count("rows wait in memory") == 1
    assert logged_steps(tmp_path / "train") == ([2, 4, 6], [2, 4, 6])


def log_in(folder):
    run = RunDirectory(folder)
    run.train = run.root
    return TrainingLog(run)


def logged_steps(folder):
    rows = [row["step"] for row in read_metrics(locate(folder))]
    return rows, [step for step, _ in scalars(folder)["loss"]]


def fill_disk_for(patch, name):
    """No file whose name has this in it can be written, by appending or anew."""

    def refusing(real):
        def refuse(self, *arguments, **options):
            if name in os.path.basename(self._path):
                no_space()
            return real(self, *arguments, **options)

        return refuse

    patch.setattr(LocalLog, "append", refusing(LocalLog.append))
    for method in ("open_log", "write"):
        patch.setattr(LocalLocation, method, refusing(getattr(LocalLocation, method)))


@pytest.mark.parametrize("log", ["metrics.jsonl", "events.out"])
def test_a_run_with_an_incomplete_log_fails_at_its_end_and_the_next_start_completes_it(
    tmp_path, monkeypatch, log
):
    experiment = mp.Experiment(Regress(), 6, log=mp.Logging(2))
    with monkeypatch.context() as patch:
        fill_disk_for(patch, log)
        with pytest.raises(mp.MilepostError, match=r"incomplete.*No space.*same command"):
            train(experiment, tmp_path)
        assert saved_steps(tmp_path) == [0, 6]
        with pytest.raises(mp.MilepostError, match="incomplete"):
            train(experiment, tmp_path)
    train(experiment, tmp_path)
    assert logged_steps(tmp_path / "train") == ([2, 4, 6], [2, 4, 6])
    assert not list(tmp_path.rglob("*waiting*"))


def test_rows_that_can_be_put_nowhere_are_named_at_the_end(tmp_path, monkeypatch):
    fill_disk_for(monkeypatch, "metrics.")
    with pytest.raises(mp.MilepostError, match="steps 2 to 6 may be lost"):
        train(mp.Experiment(Regress(), 6, log=mp.Logging(2)), tmp_path)
    assert saved_steps(tmp_path) == [0, 6]


@pytest.mark.parametrize("resumed_step", [2, 4])
def test_a_kill_leaves_no_hole_before_a_checkpoint_whose_rows_were_held(
    tmp_path, monkeypatch, resumed_step
):
    killed = log_in(tmp_path)
    killed.open(0)
    with monkeypatch.context() as patch:
        patch.setattr(LocalLog, "append", no_space)
        for step in range(1, 6):
            killed.write(step, 0, {"loss": step / 7})
            if step % 2 == 0:
                killed._before_publishing()
    logs = log_in(tmp_path)
    assert logs.open(resumed_step) == {"loss": resumed_step / 7}
    logs.end(resumed_step)
    steps = list(range(1, resumed_step + 1))
    assert logged_steps(tmp_path) == (steps, steps)


def test_rows_outlast_a_roll_back_on_a_full_disk_however_many_they_are(tmp_path, monkeypatch):
    logs = log_in(tmp_path)
    with monkeypatch.context() as patch:
        fill_disk_for(patch, "")
        logs.open(0)
        for step in range(1, 10_011):
            logs.write(step, 0, {"loss": 1.0})
        logs.open(10_005)
    logs.end(10_005)
    assert [row["step"] for row in read_metrics(locate(tmp_path))] == list(range(1, 10_006))


@pytest.mark.parametrize("comes_back", [True, False])
def test_rows_for_a_bucket_that_is_away_are_written_or_reported(tmp_path, monkeypatch, comes_back):
    folder = locate(f"memory://{tmp_path}")
    folder.make_folder()
    logs = log_in(folder)
    logs.open(0)
    monkeypatch.setattr(Store, "put", no_space)
    logs.write(1, 0, {"loss": 1.0})
    logs.open(1)
    logs.write(2, 0, {"loss": 1.0})
    if comes_back:
        monkeypatch.undo()
        logs.end(2)
        assert [row["step"] for row in read_metrics(folder)] == [1, 2]
    else:
        with pytest.raises(mp.MilepostError, match="steps 1 to 2 may be lost"):
            logs.end(2)


@pytest.mark.parametrize("failing", [(LocalLog, "append"), (LocalLog, "__init__")])
@pytest.mark.parametrize("last_full_step", [4, 8])
def test_rows_that_met_a_full_disk_are_written_once_there_is_room(
    tmp_path, monkeypatch, failing, last_full_step
):
    monkeypatch.setattr(*failing, no_space)
    logs = log_in(tmp_path)
    logs.open(0)
    for step in range(1, 9):
        logs.write(step, 0, {"loss": step / 8})
        if step == last_full_step:
            monkeypatch.undo()
    logs.close()
    expected = [(step, step / 8) for step in range(1, 9)]
    assert [(row["step"], row["loss"]) for row in read_metrics(locate(tmp_path))] == expected
    assert scalars(tmp_path)["loss"] == expected


def test_a_checkpoint_is_published_after_the_rows_that_were_waiting(tmp_path, monkeypatch):
    logs = log_in(tmp_path)
    logs.open(0)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(LocalLog, "append", no_space)
        logs.write(1, 0, {"loss": 0.5})
    with mp.Checkpointer(tmp_path, listeners=[logs]) as saver:
        saver.save(1, numbered(1))
    assert [row["step"] for row in read_metrics(locate(tmp_path))] == [1]
    logs.close()
