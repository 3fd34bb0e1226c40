"""A task with a `train_step` and no `loss`, as a GAN is, has nothing to evaluate."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import milepost as mp
from tests.support import command, saved_steps
from tests.tasks import Regress


@dataclass(frozen=True)
class Stepping(mp.Task):
    def build_model(self):
        return nn.ModuleDict({"generator": nn.Linear(4, 1)})

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1)

    def build_data(self, split):
        return mp.Loader(torch.ones(8, 4), 4)

    def train_step(self, model, optimizer, batch):
        optimizer.zero_grad()
        (loss := model["generator"](batch).square().mean()).backward()
        optimizer.step()
        return mp.Output(metrics={"generator": loss})


stepping = mp.Experiment(Stepping(), 3)


@pytest.mark.slow
def test_run_trains_it_and_starts_no_evaluator(tmp_path):
    assert command("run", f"{__name__}:stepping", tmp_path) == 0
    assert saved_steps(tmp_path)[-1] == 3
    assert not (tmp_path / "eval_dev").exists()


@pytest.mark.parametrize(
    "asking",
    [
        ["--jobs", "trainer,eval_dev"],
        ["--eval.every_steps", 2],
        ["--keep.best", 1, "--keep.metric", "eval_dev/loss"],
    ],
)
def test_asking_for_its_scores_is_refused_before_training(tmp_path, capsys, asking):
    assert command("run", f"{__name__}:stepping", tmp_path, *asking) == 2
    assert "evaluate or a loss method" in capsys.readouterr().err
    assert not list(tmp_path.glob("train/ckpt-*"))


def test_a_multitask_scores_its_other_tasks(tmp_path):
    both = replace(stepping, task=mp.MultiTask({"gan": Stepping(), "fit": Regress()}))
    with mp.Trainer(both, tmp_path) as trainer:
        assert {name.partition("/")[0] for name in trainer.evaluate()} == {"fit", "total_samples"}
