"""Models and optimizers that do more in `train` and `eval` than set a flag."""

import gc
import logging
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import milepost as mp
from tests.checkpoint.support import assert_same
from tests.ranks import run_ranks
from tests.support import differences, saved, train, train_until_crash
from tests.tasks import Merging, Points, Regress


class Adapted(Regress):
    def build_model(self):
        return nn.Sequential(Merging(4, 8), nn.Tanh(), nn.Linear(8, 1))


class TwoPoints(torch.optim.SGD):
    """Shows weights in evaluation mode that it doesn't train at, and rounds on the way back."""

    is_training = False

    def _move(self, to_training):
        if self.is_training != to_training:
            self.is_training = to_training
            for parameter in self.param_groups[0]["params"] if self.state else ():
                parameter.data.add_(0.3 if to_training else -0.3)

    def train(self):
        self._move(True)

    def eval(self):
        self._move(False)


class Moving(Adapted):
    def build_optimizer(self, model):
        return TwoPoints(model.parameters(), 0.02, momentum=0.5)


def dev_loss(model):
    points = Points(11)
    return nn.functional.mse_loss(model.eval()(points.inputs), points.targets).item()


@pytest.mark.parametrize("task", [Adapted(), Moving()], ids=["module", "optimizer"])
@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_every_job_gives_the_true_score_and_none_moves_the_training(tmp_path, task, ema_decay):
    plain = mp.Experiment(task, 6, save=mp.Every(steps=3), ema_decay=ema_decay)
    busy = replace(plain, eval=mp.Evaluation(every_steps=1), export=mp.Exporting(every_steps=2))
    train(replace(busy, save=mp.Every(steps=1)), tmp_path / "busy")
    with mp.Trainer(plain, tmp_path / "plain") as trainer:
        trainer.train()
        if not ema_decay:
            getattr(trainer.optimizer, "eval", int)()
            own = dev_loss(trainer.model)
    assert differences(tmp_path / "plain", tmp_path / "busy") == []
    manager = mp.RunnerManager(plain, tmp_path / "plain")
    manager.run("eval_dev", all_checkpoints=True)
    manager.export(formats="weights")
    exported, from_plain, evaluated = (task.build_model() for _ in range(3))
    exported.load_state_dict(load_file(tmp_path / "plain/inference_graphs/model.safetensors"))
    mp.checkpoints(tmp_path / "busy/exported_ckpts")[-1].restore({"model": from_plain})
    evaluator = mp.SidecarEvaluator(
        *(evaluated.eval(), task.build_data("dev"), tmp_path / "plain/train"),
        evaluate=task.loss,
        all_checkpoints=True,
    )
    evaluator.start()
    scores = [saved(tmp_path / run)[-1].scores["eval_dev/loss"] for run in ("plain", "busy")]
    scores += [dev_loss(exported), dev_loss(from_plain), evaluator.results["loss"]]
    assert scores == pytest.approx([scores[0] if ema_decay else own] * 5, rel=1e-5)


def test_what_the_caller_switches_between_two_calls_is_switched_back(tmp_path):
    train(mp.Experiment(Moving(), 4), tmp_path / "straight")
    with mp.Trainer(mp.Experiment(Moving(), 4), tmp_path / "looked at") as trainer:
        trainer.train(2)
        trainer.optimizer.eval()
        trainer.model.eval()
        trainer.train()
    ends = [saved(tmp_path / run)[-1].load("model") for run in ("straight", "looked at")]
    torch.testing.assert_close(*ends)


class Teaching(Regress):
    """Has a merged adapter that stays in evaluation mode, and a `train` that freezes a norm."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = Merging(4, 4).requires_grad_(False)
            nn.init.normal_(self.teacher.up)
            self.teacher.eval()
            self.norm, self.head = nn.BatchNorm1d(4, affine=False), nn.Linear(4, 1)

        def train(self, mode=True):
            super().train(mode).norm.eval()
            return self

        def forward(self, inputs):
            return self.head(self.norm(self.teacher(inputs)))

    def build_model(self):
        return self.Model()


def test_what_is_frozen_stays_so_through_a_resume_a_warm_start_and_a_stage(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    stages = mp.Progressive([mp.Stage(Teaching(), 2), mp.Stage(Teaching(), 4)])
    experiment = mp.Experiment(stages, save=mp.Every(steps=2), eval=mp.Evaluation(every_steps=1))
    train(experiment, tmp_path / "straight")
    assert caplog.messages[0] == "In evaluation mode while training: teacher; norm."
    train_until_crash(experiment, tmp_path / "resumed", 5)
    train(experiment, tmp_path / "resumed")
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []
    train(mp.Experiment(Teaching(), 1, seed=1, init_from=tmp_path / "straight"), tmp_path / "warm")
    first, last = (
        c.load("model")["model"]
        for c in (saved(tmp_path / "straight")[0], saved(tmp_path / "warm")[-1])
    )
    for key in ("teacher.weight", "norm.running_mean"):
        assert_same(last[key], first[key])


def test_a_frozen_norm_stays_in_evaluation_mode_where_the_whole_model_came_in_it(tmp_path):
    class Loaded(Regress):
        def build_model(self):
            model = super().build_model().eval()
            model[1].requires_grad_(False)
            return model

    with mp.Trainer(mp.Experiment(Loaded(norm=True), 1), tmp_path) as trainer:
        assert [layer.training for layer in trainer.model] == [True, False, True, True, True]


def scored_on_ranks(parallel, run):
    options = {"parallel": parallel, "save": mp.Every(steps=2)}
    train(mp.Experiment(Moving(), 4, **options), run / "plain")
    train(mp.Experiment(Moving(), 4, **options, eval=mp.Evaluation(every_steps=1)), run / "scored")


def test_evaluating_in_place_changes_nothing_on_two_ranks(tmp_path):
    run_ranks(2, scored_on_ranks, "ddp", tmp_path)
    assert differences(tmp_path / "plain", tmp_path / "scored") == []


def test_a_roll_back_and_a_sidecars_next_stage_free_the_model_before(tmp_path):
    models, others = [], []

    class Watched(Regress):
        def build_model(self):
            others.append(sum(model() is not None for model in models))
            model = super().build_model()
            models.append(weakref.ref(model[0].weight))
            return model

    task, divergence = Watched(poison=(13,), shuffle=False), mp.Divergence(rollbacks=1)
    experiment = mp.Experiment(
        task, 5, save=mp.Every(steps=2), divergence=divergence, ema_decay=0.5
    )
    with mp.Trainer(
        replace(experiment, eval=mp.Evaluation(every_steps=1)), tmp_path / "a"
    ) as trainer:
        trainer.train(1)
        trainer.train()
    assert others == [0, 0]
    del trainer
    staged = mp.Experiment(mp.Progressive([mp.Stage(Watched(), 1), mp.Stage(Watched(), 1)]))
    train(staged, tmp_path / "b")
    gc.collect()
    mp.RunnerManager(staged, tmp_path / "b").run("eval_dev", all_checkpoints=True)
    assert others[-2:] == [0, 0]
