"""A pretrained model that is being fine-tuned gets its dropout, and a teacher doesn't."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import milepost as mp
from tests.support import differences, saved_steps, train, train_until_crash
from tests.tasks import Regress


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls, dropout=0.5):
        return cls(nn.Linear(4, 4), nn.Dropout(dropout)).eval()


class Pair(nn.Module):
    """Its loader switches the whole of it to evaluation mode, and its constructor the teacher."""

    def __init__(self):
        super().__init__()
        self.student = Pretrained.from_pretrained()
        self.teacher = Pretrained.from_pretrained().eval()

    @classmethod
    def from_pretrained(cls):
        return cls().eval()


def beside_a_student(teacher):
    return nn.ModuleDict({"student": Pretrained.from_pretrained(), "teacher": teacher})


def plain():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))


MODELS = {
    "pretrained": lambda: beside_a_student(Pretrained.from_pretrained().eval()),
    "train(False)": lambda: beside_a_student(Pretrained.from_pretrained().train(False)),
    "frozen": lambda: beside_a_student(Pretrained.from_pretrained().requires_grad_(False)),
    "plain": lambda: beside_a_student(plain().eval()),
    "whole in evaluation mode": lambda: beside_a_student(plain().eval()).eval(),
    "inside a loader": Pair.from_pretrained,
}


@dataclass(frozen=True)
class Distilling(Regress):
    build: object = field(default=None, init=False, compare=False)
    modes: set = field(default_factory=set, init=False, compare=False)

    def build_model(self):
        return self.build()

    def loss(self, model, batch):
        if torch.is_grad_enabled():
            self.modes.add((model.student[1].training, model.teacher[1].training))
        with torch.no_grad():
            target = model.teacher(batch["x"])
        return (model.student(batch["x"]) - target).square().mean()


def distilling(build, kind=Distilling):
    task = kind()
    object.__setattr__(task, "build", build)
    return task


@pytest.mark.parametrize("kind", MODELS)
def test_a_teacher_stays_in_evaluation_mode_through_stages_scores_and_resumes(tmp_path, kind):
    task = distilling(MODELS[kind])
    stages = mp.Progressive([mp.Stage(task, 2), mp.Stage(task, 4)])
    experiment = mp.Experiment(stages, save=mp.Every(steps=2), eval=mp.Evaluation(every_steps=1))
    train(experiment, tmp_path / "straight")
    for step in (1, 5):
        train_until_crash(experiment, tmp_path / "resumed", step)
    train(experiment, tmp_path / "resumed")
    assert task.modes == {(True, False)}
    # Only the first run has seen the task's own record of the modes change.
    assert differences(tmp_path / "straight", tmp_path / "resumed", [".implicit"]) == []


def unmarked(dropout=0.5):
    return beside_a_student(Pretrained.from_pretrained(dropout))


def test_eval_counts_in_build_optimizer_and_in_grow_too(tmp_path):
    class Late(Distilling):
        def build_optimizer(self, model):
            model.teacher.eval()
            return super().build_optimizer(model)

    first, second = distilling(unmarked, Late), distilling(unmarked)
    stages = [mp.Stage(first, 1), mp.Stage(second, 1, lambda _, new: new.teacher.eval())]
    train(mp.Experiment(mp.Progressive(stages)), tmp_path)
    assert first.modes == second.modes == {(True, False)}


def test_a_teacher_whose_dropout_was_switched_on_is_refused_until_that_is_corrected(tmp_path):
    with pytest.raises(mp.UsageError, match=r"teacher is pretrained .* got no gradient"):
        train(mp.Experiment(distilling(unmarked), 3), tmp_path)
    assert saved_steps(tmp_path) == [0]
    train(mp.Experiment(task := distilling(MODELS["pretrained"]), 3), tmp_path)
    assert task.modes == {(True, False)}


def test_a_part_without_dropout_and_one_that_is_not_called_are_not_refused(tmp_path):
    def build():
        model = unmarked(dropout=0.0)
        model["for images"] = Pretrained.from_pretrained()
        return model

    assert len(train(mp.Experiment(distilling(build), 3), tmp_path)) == 3


def test_what_holds_all_trained_parameters_is_no_teacher(tmp_path):
    class Wrapped(Regress):
        def build_model(self):
            return nn.Sequential(Pretrained.from_pretrained().eval())

    with mp.Trainer(mp.Experiment(Wrapped(), 1), tmp_path) as trainer:
        assert all(module.training for module in trainer.model.modules())
