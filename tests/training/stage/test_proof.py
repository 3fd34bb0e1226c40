"""A run that couldn't be resumed says so after its first step."""

import threading
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import milepost as mp
from tests.ranks import run_ranks
from tests.support import differences, saved, saved_steps, train
from tests.tasks import Regress, Resizing


class Remembering(nn.Linear):
    def __init__(self, first):
        super().__init__(4, 1)
        self.register_buffer("last", first)

    def forward(self, inputs):
        self.last = inputs.detach()
        return super().forward(inputs)


class WithoutSetter(nn.Linear):
    def get_extra_state(self):
        return {"calls": 1}

    def set_extra_state(self, state):
        self.calls = state["count"]


class Forgetful(torch.optim.Adam):
    def load_state_dict(self, state):
        raise NotImplementedError


class Counter:
    def __init__(self, key="count"):
        self.count, self.key = 0, key

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state[self.key] if self.key else 0


@dataclass(frozen=True)
class Flawed(Regress):
    flaw: str = ""
    extra: dict = field(default_factory=dict, init=False, compare=False)

    def build_model(self):
        self.extra.update(counter=Counter({"object": "steps", "lossy": ""}.get(self.flaw, "count")))
        self.extra.update(log={"losses": torch.zeros(1)})
        models = {
            "new buffer": lambda: Remembering(None),
            "resized buffer": lambda: Remembering(torch.zeros(1)),
            "cast buffer": lambda: Remembering(torch.zeros(4, 4, dtype=torch.int32)),
            "extra state": lambda: WithoutSetter(4, 1),
        }
        return models.get(self.flaw, lambda: Resizing(4, 1))()

    def build_optimizer(self, model):
        return (Forgetful if self.flaw == "optimizer" else torch.optim.Adam)(model.parameters())

    def extra_state(self):
        return self.extra

    def on_step(self, result):
        self.extra["counter"].count += 1
        if self.flaw == "growing":
            self.extra["log"]["losses"] = torch.zeros(1 + result.step)
        if self.flaw == "unsaveable":
            self.extra["log"]["lock"] = threading.Lock()


FLAWS = {
    "new buffer": r"model\.last is there but not here",
    "resized buffer": r"model\.last is \[4, 4\] there and \[1\] here",
    "cast buffer": r"model\.last is float32 there and int32 here",
    "extra state": r"loading model failed with KeyError\('count'\)",
    "optimizer": "loading optimizer failed with NotImplementedError",
    "object": r"loading counter failed with KeyError\('steps'\)",
    "growing": r"log\.losses is \[2\] there and \[1\] here",
    "unsaveable": r"log\.lock can't be saved",
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_what_a_resume_would_refuse_is_refused_after_one_step(tmp_path, flaw):
    steps = []
    with (
        pytest.raises(mp.UsageError, match=FLAWS[flaw]),
        mp.Trainer(mp.Experiment(Flawed(flaw=flaw), 9), tmp_path, hooks=[steps.append]) as trainer,
    ):
        trainer.train()
    assert (len(steps), saved_steps(tmp_path)) == (1, [0])


def test_a_sound_run_is_neither_warned_of_nor_changed(tmp_path, caplog, monkeypatch):
    train(mp.Experiment(Flawed(), 3), tmp_path / "proved")
    monkeypatch.setattr("milepost.training.stage.proof.ResumeProof.is_due", lambda _: False)
    train(mp.Experiment(Flawed(), 3), tmp_path / "unproved")
    assert differences(tmp_path / "proved", tmp_path / "unproved") == []
    assert caplog.messages == []


def test_a_part_that_loses_its_state_on_the_way_is_warned_of(tmp_path, caplog):
    train(mp.Experiment(Flawed(flaw="lossy"), 2), tmp_path)
    assert "counter gives another state_dict" in caplog.text


def test_an_optimizer_is_proved_once_it_has_its_state(tmp_path):
    class OnlyWhenEmpty(torch.optim.Adam):
        def load_state_dict(self, state):
            assert not state["state"]

    class Later(Regress):
        def build_optimizer(self, model):
            return OnlyWhenEmpty(model.parameters())

    both = mp.MultiTask({"first": Regress(), "second": Later()})
    with pytest.raises(mp.UsageError, match=r"loading optimizer\.second failed"):
        train(mp.Experiment(both, 9), tmp_path)


def test_a_grow_that_rebuilds_the_model_is_refused_with_the_stage_before_saved(tmp_path):
    def grow(old, new):
        new[3] = nn.PReLU()

    stages = mp.Progressive([mp.Stage(Regress(), 2), mp.Stage(Regress(), 2, grow)])
    with pytest.raises(mp.UsageError, match=r"model\.3\.weight is there but not here"):
        train(mp.Experiment(stages), tmp_path)
    assert saved_steps(tmp_path) == [0, 2]


def test_a_model_that_changes_later_is_saved_and_warned_of_once(tmp_path, caplog):
    def prune(result):
        if result.step == 3:
            trainer.model[0].register_buffer("mask", torch.ones(1))

    experiment = mp.Experiment(Regress(), 6, save=mp.Every(steps=2))
    with mp.Trainer(experiment, tmp_path, hooks=[prune]) as trainer:
        trainer.train()
    assert caplog.text.count("model.0.mask is there but not here") == 1
    assert "0.mask" in saved(tmp_path)[-1].load("model")["model"]


@dataclass(frozen=True)
class HalfEach(Regress):
    """Each rank keeps momentum of its own, as a sharded Muon does."""

    per_rank: bool = False

    def build_optimizer(self, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.state[model[0].weight]["own"] = torch.tensor(float(mp.context().rank))
        optimizer.per_rank = self.per_rank
        return optimizer


def outcome(per_rank, run):
    try:
        return len(train(mp.Experiment(HalfEach(per_rank=per_rank), 3), run))
    except mp.UsageError as error:
        return str(error)


def test_optimizer_state_that_differs_between_ranks_must_be_declared(tmp_path):
    assert all("per_rank = True" in text for text in run_ranks(2, outcome, False, tmp_path / "a"))
    assert run_ranks(2, outcome, True, tmp_path / "b") == [3, 3]
