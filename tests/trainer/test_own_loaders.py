"""Users' `load_state_dict` and `train` methods are obeyed, and change nothing when only tried."""

from collections import deque
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn

import milepost as mp
from tests.support import differences, saved, train, train_until_crash
from tests.tasks import Regress


class Forwarding(nn.Module):
    def __init__(self, layers, answers):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        self.answers = answers

    def state_dict(self, *args, **kwargs):
        return self.net.state_dict(*args, **kwargs)

    def load_state_dict(self, *args, **kwargs):
        result = self.net.load_state_dict(*args, **kwargs)
        return result if self.answers else None


@pytest.mark.parametrize("answers", [True, False])
@pytest.mark.parametrize(("there", "here"), [(1, 2), (2, 1)])
def test_a_loader_that_forwards_hides_no_misfit(tmp_path, there, here, answers):
    first, second = Forwarding(there, answers), Forwarding(there, answers)
    with mp.Checkpointer(tmp_path) as saver:
        saver.save(1, {"model": first})
    (checkpoint,) = mp.checkpoints(tmp_path)
    with pytest.raises(mp.MismatchError, match=r"1\.weight"):
        checkpoint.restore({"model": Forwarding(here, answers)})
    checkpoint.restore({"model": second})
    assert torch.equal(first.net[0].weight, second.net[0].weight)


class WithHistory(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.history = []

    def forward(self, inputs):
        self.history.append(float(inputs.mean()))
        return super().forward(inputs) + sum(self.history)

    def get_extra_state(self):
        return list(self.history)

    def set_extra_state(self, history):
        self.history.extend(history)


class Logging(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        self.log = deque()

    def step(self, closure=None):
        self.log.append(1)
        self.param_groups[0]["lr"] = 0.1 / len(self.log)
        super().step()

    def state_dict(self):
        return super().state_dict() | {"log": list(self.log)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.log.extend(state["log"])


class Shadow:
    def __init__(self, model):
        self.model, self.weight = model, model.weight.detach().clone()

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]
        self.model.weight.data.copy_(self.weight)


@dataclass(frozen=True)
class Meddling(Regress):
    extra: dict = field(default_factory=dict, init=False, compare=False)

    def build_model(self):
        model = WithHistory()
        self.extra["shadow"] = Shadow(model)
        return model

    def build_optimizer(self, model):
        return Logging(model.parameters())

    def extra_state(self):
        return self.extra


def test_rehearsing_a_resume_leaves_the_run_as_it_would_be(tmp_path, monkeypatch):
    train(mp.Experiment(Meddling(), 3), tmp_path / "rehearsed")
    monkeypatch.setattr("milepost.trainer.stage.proof.rehearse", lambda *_: None)
    train(mp.Experiment(Meddling(), 3), tmp_path / "not")
    assert differences(tmp_path / "rehearsed", tmp_path / "not") == []


class FreezesItself(nn.Sequential):
    def train(self, mode=True):
        if mode:
            self[0].requires_grad_(False)
        return super().train(mode)


@dataclass(frozen=True)
class Thawing(Regress):
    built: list = field(default_factory=list, init=False, compare=False)

    def build_model(self):
        self.built.append(FreezesItself(nn.Linear(4, 4), nn.Linear(4, 1)))
        return self.built[-1]

    def build_optimizer(self, model):
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)

    def on_step(self, result):
        if result.step == 2:
            self.built[-1][0].requires_grad_(True)


def test_a_train_method_that_freezes_takes_effect_once_and_after_the_optimizer_is_built(tmp_path):
    plain = mp.Experiment(Thawing(), 5, save=mp.Every(steps=1), keep=mp.Keep(last=None))
    train(plain, tmp_path / "plain")
    train(replace(plain, eval=mp.Evaluation(every_steps=1)), tmp_path / "scored")
    weights = [c.load("model")["model"]["0.weight"] for c in saved(tmp_path / "plain")]
    assert torch.equal(weights[0], weights[2]) and not torch.equal(weights[2], weights[3])
    assert torch.equal(
        saved(tmp_path / "scored")[-1].load("model")["model"]["0.weight"], weights[-1]
    )


@dataclass(frozen=True)
class Scripted(Regress):
    is_whole: bool = False

    def build_model(self):
        part = torch.jit.trace(nn.Linear(4, 1), torch.zeros(1, 4))
        return part if self.is_whole else nn.Sequential(part)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_whole", [False, True])
def test_torchscript_trains_and_resumes(tmp_path, is_whole):
    experiment = mp.Experiment(Scripted(is_whole=is_whole), 4, save=mp.Every(steps=2))
    train(experiment, tmp_path / "straight")
    train_until_crash(experiment, tmp_path / "resumed", 3)
    train(experiment, tmp_path / "resumed")
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []
