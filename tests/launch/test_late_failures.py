"""A job that fails after its first result costs no training, and is reported at the end."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

import milepost as mp
from milepost.launch import job_processes
from milepost.run.directory import RunDirectory, parse_job
from milepost.run.scores import scored_steps
from milepost.storage import locate
from tests.support import command, saved_steps
from tests.tasks import Regress
from tests.tuning.support import trials_of
from tests.waiting import wait_until


@dataclass(frozen=True)
class Frail(Regress):
    """While the file `fault` says how, its sidecars fail at every checkpoint but the first."""

    folder: str = ""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("taken", model[0].bias.new_zeros(()))
        return model

    def loss(self, model, batch):
        model.taken += model.training
        return super().loss(model, batch)

    def on_step(self, result):
        if result.step == 3:  # So that the failure comes in the middle of the training.
            wait_until(Path(self.folder, "heard").exists)

    def evaluate(self, model, batch):
        if model.taken and (fault := Path(self.folder, "fault")).exists():
            if fault.read_text() == "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
            raise MemoryError
        return super().loss(model, batch)


frail = mp.Experiment(Frail(), 6, save=mp.Every(steps=1), keep=mp.Keep(last=1))


@pytest.fixture
def line(tmp_path, monkeypatch):
    """The arguments of a command. Its trainer can't end before the manager has seen a failure."""
    monkeypatch.setattr(job_processes.logger, "failure", lambda *_: (tmp_path / "heard").touch())
    monkeypatch.setattr(job_processes, "_SIDECAR_NICENESS", 0)  # Or a busy machine starves them.
    return f"{__name__}:frail", tmp_path / "run", "--task.folder", tmp_path


def test_training_outlasts_a_scorer_that_is_killed_and_its_backlog_waits(tmp_path, line, capsys):
    (tmp_path / "fault").write_text("SIGKILL")
    assert command("run", *line, "--jobs", "trainer,eval_dev") == 1
    assert "eval_dev failed: it was killed by SIGKILL" in capsys.readouterr().err
    assert saved_steps(tmp_path / "run") == [1, 2, 3, 4, 5, 6]
    (tmp_path / "fault").unlink()
    assert command("eval", tmp_path / "run", "--all") == 0
    assert scored_steps(locate(tmp_path / "run/eval_dev")) == list(range(7))


def test_a_result_of_an_earlier_start_counts_too(tmp_path, line, capsys):
    (tmp_path / "fault").write_text("MemoryError")
    experiment = mp.Experiment(Frail(folder=str(tmp_path)), 6, save=mp.Every(steps=1))
    with mp.Trainer(experiment, tmp_path / "run"):
        pass
    mp.RunnerManager(experiment, tmp_path / "run").run("eval_dev", once=True)
    assert command("run", *line, "--jobs", "trainer,eval_dev") == 1
    assert "eval_dev failed: MemoryError" in capsys.readouterr().err
    assert saved_steps(tmp_path / "run")[-1] == 6


def test_a_study_trains_all_its_trials_and_then_reports_their_scorers(tmp_path, line, capsys):
    (tmp_path / "fault").write_text("MemoryError")
    tune = "tune", *line, "--trials", 2, "--search", "task.lr=log:1e-4:1e-2"
    assert command(*tune) == 1
    errors = capsys.readouterr().err
    for number in (0, 1):
        assert f"Trial {number}: eval_dev failed: MemoryError" in errors
        assert saved_steps(tmp_path / f"run/trial-000{number}")[-1] == 6
    assert [trial.state for trial in trials_of(tmp_path / "run")] == ["failed", "failed"]


def test_a_controller_has_given_a_result_once_it_has_described_the_model(tmp_path):
    failure = RunDirectory(tmp_path), frail, parse_job("controller"), MemoryError()
    assert not job_processes.has_given_result(*failure)
    mp.RunnerManager(frail, tmp_path).run("controller")
    assert job_processes.has_given_result(*failure)
