"""Optimizers that gain parameters, get sparse gradients, or are divided between ranks."""

from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

import milepost as mp
from milepost.run.metrics_log import read_metrics
from milepost.storage import locate
from tests.ranks import run_ranks
from tests.support import differences, saved, train, train_until_crash
from tests.tasks import Regress

SCHEDULES = {
    "none": lambda optimizer, steps: None,
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda at: 1 / (1 + at)),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.01, steps + 1),
    "decay": lambda optimizer, steps: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "sequence": Regress(schedule="drop").build_schedule,
}


@dataclass(frozen=True)
class Thawing(Regress):
    how: str = "new group"
    live: dict = field(default_factory=dict, init=False, compare=False)

    def build_optimizer(self, model):
        model[0].requires_grad_(False)
        head = model[4].parameters()
        if self.optimizer == "zero":
            optimizer = ZeroRedundancyOptimizer(head, torch.optim.AdamW, lr=self.lr)
        else:
            optimizer = torch.optim.AdamW(head, self.lr)
        self.live.update(model=model, optimizer=optimizer)
        return optimizer

    def build_schedule(self, optimizer, steps):
        return SCHEDULES[self.schedule](optimizer, steps)

    def on_step(self, result):
        if result.step == 2:
            body = list(self.live["model"][0].requires_grad_(True).parameters())
            if self.how == "new group":
                self.live["optimizer"].add_param_group({"params": body, "lr": 0.004})
            else:
                self.live["optimizer"].param_groups[0]["params"] += body


def straight_and_resumed(experiment, run):
    train(experiment, run / "straight")
    train_until_crash(experiment, run / "resumed", 5)
    train(experiment, run / "resumed")


@pytest.mark.parametrize(
    ("schedule", "how"), [*((name, "new group") for name in SCHEDULES), ("lambda", "same group")]
)
def test_added_parameters_resume_under_any_schedule(tmp_path, schedule, how):
    task = Thawing(schedule=schedule, how=how)
    options = {"ema_decay": 0.5, "clip_norm": 0.1, "precision": "float16", "loss_scale": 4}
    straight_and_resumed(mp.Experiment(task, 7, save=mp.Every(steps=2), **options), tmp_path)
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []


def test_clipping_averaging_and_the_schedule_all_see_an_added_group(tmp_path):
    experiment = mp.Experiment(Thawing(schedule="decay"), 4, clip_norm=1e-3, ema_decay=0.5)
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        norm = nn.utils.get_total_norm([p.grad for p in trainer.model.parameters()])
    assert norm.item() == pytest.approx(1e-3, rel=1e-3)
    first, last = saved(tmp_path)[0].load(), saved(tmp_path)[-1].load()
    weights = [parts[name]["0.weight"] for parts, name in [(first, "model"), (last, "model")]]
    assert not any(torch.equal(last["averaged"]["0.weight"], weight) for weight in weights)
    assert [group["lr"] for group in last["optimizer"]["param_groups"]] == [0.01 / 16, 0.004 / 4]


def test_a_longer_run_takes_up_an_added_groups_schedule_where_it_was(tmp_path):
    experiment = mp.Experiment(Thawing(schedule="decay"), 4)
    train(experiment, tmp_path / "longer")
    for run in ("longer", "straight"):
        train(replace(experiment, steps=6), tmp_path / run)
    assert differences(tmp_path / "straight", tmp_path / "longer") == []


def last_weights(task, parallel, run):
    straight_and_resumed(mp.Experiment(task, 7, save=mp.Every(steps=2), parallel=parallel), run)
    return saved(run / "straight")[-1].load("model")["model"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "parallel"), [("AdamW", "ddp"), ("AdamW", "fsdp"), ("zero", "ddp")]
)
def test_ranks_average_the_gradients_of_what_is_thawed_later(tmp_path, optimizer, parallel):
    task = Thawing(schedule="lambda", dropout=0.0, count=16)
    two, _ = run_ranks(2, last_weights, replace(task, optimizer=optimizer), parallel, tmp_path)
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []
    torch.testing.assert_close(two, last_weights(task, None, tmp_path / "alone"))


class Divided(Regress):
    def build_optimizer(self, model):
        if mp.context().world_size == 1:
            return torch.optim.AdamW(model.parameters(), self.lr)
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=self.lr)


@pytest.mark.slow
def test_a_divided_optimizers_state_moves_between_numbers_of_ranks(tmp_path):
    experiment = mp.Experiment(Divided(dropout=0.0, batch=6, count=18), 6)
    train(experiment, tmp_path / "alone")
    for ranks in (2, 3, 1):
        run_ranks(ranks, train, experiment, tmp_path / "moved", 2)
    ends = [saved(tmp_path / run)[-1].load("model", "optimizer") for run in ("alone", "moved")]
    torch.testing.assert_close(*(end["model"] for end in ends))
    torch.testing.assert_close(*(end["optimizer"]["state"] for end in ends))
    assert len(saved(tmp_path / "moved")[1].load("optimizer")["optimizer"]["state"]) == 4


@dataclass(frozen=True)
class Embedding(Regress):
    sparse: bool = True

    def build_model(self):
        return nn.Embedding(3, 1, sparse=self.sparse)

    def loss(self, model, batch):
        errors = model(batch["index"] % 3) - batch["y"]
        return errors.square().mean(), len(errors)


def with_sparse_gradients(sparse, options, run):
    task = Embedding(optimizer="SGD", lr=0.1, sparse=sparse)
    train(mp.Experiment(task, 4, **options), run)
    return saved(run)[-1].load("model"), read_metrics(locate(run) / "train")[-1]["grad_norm"]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"clip_norm": 0.1}),
        (1, {"accumulate": 3, "divergence": mp.Divergence(rollbacks=1)}),
        (1, {"clip_norm": 0.1, "loss_scale": 128}),
        (2, {"clip_norm": 0.1, "accumulate": 2}),
    ],
    ids=str,
)
def test_sparse_gradients_train_as_dense_ones_do(tmp_path, ranks, options):
    arguments = True, options, tmp_path / "sparse"
    sparse = run_ranks(ranks, with_sparse_gradients, *arguments)[0]
    torch.testing.assert_close(sparse, with_sparse_gradients(False, options, tmp_path / "dense"))
