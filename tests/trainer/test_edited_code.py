"""An experiment's file is edited between two starts. Harmless edits resume, and others don't."""

import sys

import pytest

import milepost as mp
from tests.lifecycle.ways import in_a_child
from tests.support import command, saved

SOURCE = """
import torch, milepost as mp

class Net(torch.nn.Linear):
    sharpness = 1.0

    def forward(self, inputs):
        self.sharpness += 0.5 * self.training
        return super().forward(inputs) * self.sharpness

class Task(mp.Task):
    def build_model(self):
        return Net(4, 1)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.01)

    def build_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def build_data(self, split):
        return mp.Loader(torch.arange(128.0).view(32, 4).cos(), 4)

    def loss(self, model, batch):
        return (model(batch) - 1).square().mean()

    def evaluate(self, model, batch):
        return {"loss": model(batch).abs().mean(), "sharpness": model.sharpness}

experiment = mp.Experiment(Task(), steps=4, keep=mp.Keep(best=1, metric="eval_dev/loss"))
"""


class Project:
    """Has trained and scored 4 steps. Each command runs in a new process, to see the edits."""

    def __init__(self, folder, capfd):
        self.file, self.run, self._capfd = folder / "edited_task.py", folder / "run", capfd
        self.file.write_text(SOURCE)
        assert self.train("--steps", 4) == self.score() == ""

    def edit(self, old, new):
        assert old in SOURCE
        self.file.write_text(SOURCE.replace(old, new))

    def train(self, *flags):
        return self._error_of("train", self.file, self.run, *(flags or ("--steps", 8)))

    def score(self):
        return self._error_of("eval", self.run, "--all", "--once")

    def _error_of(self, *words):
        def run():
            sys.dont_write_bytecode = True
            sys.exit(command(*words))

        self._capfd.readouterr()
        return self._capfd.readouterr().err if in_a_child(run) else ""


@pytest.fixture
def project(tmp_path, capfd):
    return Project(tmp_path, capfd)


def test_a_harmless_edit_resumes_and_is_scored_with_the_attributes_that_training_changed(project):
    project.edit("(model(batch) - 1).square()", "torch.pow(1 - model(batch), 2)")
    assert project.train() == project.score() == ""
    assert saved(project.run)[-1].scores["eval_dev/sharpness"] == 5


def test_an_edited_loss_is_refused_until_it_is_allowed(project):
    project.edit("- 1).square()", "- 2).square()")
    assert "learns something else" in project.train()
    assert saved(project.run)[-1].step == 4
    assert project.train("--steps", 8, "--allow-change", "code") == ""
    assert project.train("--steps", 9) == ""


def test_an_edited_score_never_joins_the_ranking(project):
    project.edit(".abs()", ".abs().add(1)")
    assert project.train() == ""
    assert "can't share a ranking" in project.score()
    assert saved(project.run)[-1].scores == {}


def test_an_edited_schedule_is_refused_or_applied_in_full(project):
    project.edit("0.9)", "0.5)")
    assert "gamma was 0.9 and is 0.5" in project.train("--steps", 4)
    assert project.train("--steps", 8, "--allow-change", "schedule") == ""
    (group,) = mp.Checkpoint(saved(project.run)[-1].path).load()["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(0.01 * 0.5**8)
