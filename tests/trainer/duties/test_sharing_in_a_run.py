"""A run's checkpoints and exports store only what changed."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint import compare


@dataclass(frozen=True)
class Tuned(mp.Task):
    """Most of it is one layer, which may be frozen."""

    frozen: bool = True

    def build_model(self):
        model = nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Linear(256, 1))
        model[1].requires_grad_(not self.frozen)
        return model

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters())

    def build_data(self, split):
        return mp.Loader(torch.linspace(-1, 1, 24).view(8, 3), 4)

    def loss(self, model, batch):
        return model(batch).square().mean()


def shares(directory):
    return [checkpoint.new_bytes < 200_000 for checkpoint in mp.checkpoints(directory)]


def run(folder, task, steps, until=None, **options):
    every = {"save": mp.Every(steps=1), "keep": mp.Keep(last=None), "save_memory": 1}
    with mp.Trainer(mp.Experiment(task, steps, **every, **options), folder) as trainer:
        trainer.train(until)


@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_checkpoints_and_exports_share_a_frozen_layer_across_a_restart(tmp_path, ema_decay):
    options = {"ema_decay": ema_decay, "export": mp.Exporting(every_steps=1, keep=9)}
    run(tmp_path / "whole", Tuned(), 5, **options)
    for until in (3, None):
        run(tmp_path / "cut", Tuned(), 5, until, **options)
    assert shares(tmp_path / "cut/train") == [False, False, True, True, True, True]
    assert shares(tmp_path / "cut/exported_ckpts") == [False, False, True, True, True]
    assert not compare(*(mp.checkpoints(tmp_path / n / "train")[-1] for n in ("whole", "cut")))


def test_a_layer_is_shared_in_the_stage_that_freezes_it(tmp_path):
    stages = [mp.Stage(Tuned(frozen), 4) for frozen in (False, True, False)]
    run(tmp_path, mp.Progressive(stages), 12)
    assert [step for step, shared in enumerate(shares(tmp_path / "train")) if shared] == [7, 8]


def test_a_run_can_save_by_overhead(tmp_path):
    experiment = mp.Experiment(Tuned(), 30, save=mp.Every(overhead=1e-6))
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
    assert [checkpoint.step for checkpoint in mp.checkpoints(tmp_path / "train")] == [0, 30]
