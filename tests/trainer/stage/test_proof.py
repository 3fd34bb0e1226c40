"""A run that couldn't be resumed stops at once, and one whose buffers change resumes."""

import threading
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import milepost as mp
from tests.ranks import run_ranks
from tests.support import differences, saved, saved_steps, train, train_until_crash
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


def differences_after_a_crash(experiment, folder):
    train(experiment, folder / "straight")
    train_until_crash(experiment, folder / "resumed", 3)
    train(experiment, folder / "resumed")
    return differences(folder / "straight", folder / "resumed")


@pytest.mark.parametrize("flaw", ["new buffer", "resized buffer", "cast buffer"])
def test_a_buffer_that_the_forward_pass_sets_is_resumed(tmp_path, flaw):
    experiment = mp.Experiment(Flawed(flaw=flaw), 4, save=mp.Every(steps=2))
    assert differences_after_a_crash(experiment, tmp_path) == []


def test_a_sound_run_is_neither_warned_of_nor_changed(tmp_path, caplog, monkeypatch):
    train(mp.Experiment(Flawed(), 3), tmp_path / "proved")
    monkeypatch.setattr("milepost.trainer.stage.proof.ResumeProof.is_due", lambda _: False)
    train(mp.Experiment(Flawed(), 3), tmp_path / "unproved")
    assert differences(tmp_path / "proved", tmp_path / "unproved") == []
    assert caplog.messages == []


def test_a_part_that_loses_its_state_on_the_way_is_refused_unless_that_is_accepted(tmp_path):
    with pytest.raises(mp.MismatchError, match="counter gives another state_dict"):
        train(mp.Experiment(Flawed(flaw="lossy"), 2), tmp_path)
    train(mp.Experiment(Flawed(flaw="lossy"), 2, exact=False), tmp_path)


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


class Masked(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs * getattr(self, "mask", 1))


class Table:
    """Its loader can't take a tensor that has grown."""

    def __init__(self):
        self.rows = torch.zeros(2)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows.copy_(state["rows"])


class GrowingTable(Table):
    def load_state_dict(self, state):
        self.rows = state["rows"]


@dataclass(frozen=True)
class Changing(Regress):
    """Makes one of the `CHANGES` after step 5."""

    change: str = ""
    live: dict = field(default_factory=dict, init=False, compare=False)

    def build_model(self):
        model = nn.Sequential(Masked(4, 4), nn.Tanh(), nn.Linear(4, 1))
        held = {"losses": torch.zeros(1), "history": [], "average": None}
        locked = Table()
        locked.lock = threading.Lock()
        extra = {"held": held, "table": Table(), "growing": GrowingTable()}
        extra["uncopied"] = {"locked": locked, "counts": torch.zeros(1)}
        self.live.update(model=model, extra=extra, **extra)
        return model

    def build_optimizer(self, model):
        groups = [{"params": model[0].parameters()}, {"params": [model[2].weight]}]
        self.live["optimizer"] = torch.optim.SGD(groups, 0.01)
        return self.live["optimizer"]

    def build_schedule(self, optimizer, steps):
        self.live["schedule"] = super().build_schedule(optimizer, steps)
        return self.live["schedule"]

    def extra_state(self):
        return self.live["extra"]

    def on_step(self, result):
        if result.step == 5:
            CHANGES[self.change](SimpleNamespace(**self.live))


def add_mask(live):
    live.model[0].register_buffer("mask", torch.rand(4))


def add_mask_and_hook(live):
    live.model[2].register_buffer("scale", torch.rand(1))
    live.model[2].register_forward_hook(lambda layer, _, outputs: outputs * layer.scale)


def add_group(live, function):
    live.optimizer.add_param_group({"params": [live.model[2].bias], "lr": 0.01})
    live.schedule.lr_lambdas.append(function)


def grow_freely(live):
    live.growing.rows = torch.rand(3)
    live.held["history"].append(torch.rand(2))


def set_data(parameter, values):
    parameter.data = values


RESUMED = {
    "buffer": add_mask,
    "growth that loads": grow_freely,
    "equal function": lambda live: add_group(live, lambda step: 1 - step / 13),
}
STOPPED = {
    "parameter": lambda live: live.model[0].register_parameter("more", nn.Parameter(torch.ones(1))),
    "pruning": lambda live: prune.identity(live.model[0], "weight"),
    "layer": lambda live: live.model.append(nn.Linear(1, 1)),
    "activation added": lambda live: live.model.append(nn.ReLU()),
    "activation replaced": lambda live: live.model.__setitem__(1, nn.ReLU()),
    "layer removed": lambda live: live.model.pop(2),
    "shape": lambda live: set_data(live.model[2].bias, torch.ones(1, 1)),
    "hook": add_mask_and_hook,
    "group removed": lambda live: live.optimizer.param_groups.pop(),
    "parameter removed": lambda live: live.optimizer.param_groups[0]["params"].pop(),
    "parameter swapped": lambda live: live.optimizer.param_groups[1].update(
        params=[live.model[2].bias]
    ),
    "stranger": lambda live: live.optimizer.add_param_group({"params": [torch.ones(1)]}),
    "own function": lambda live: add_group(live, lambda step: 0.5),
    "tensor grown": lambda live: live.held.update(losses=torch.zeros(2)),
    "tensor cast": lambda live: live.held.update(losses=torch.zeros(1).double()),
    "tensor grown beside a lock": lambda live: live.uncopied.update(counts=torch.zeros(2)),
    "object grown": lambda live: setattr(live.table, "rows", torch.zeros(3)),
    "object added": lambda live: live.held.update(average=nn.Linear(1, 1)),
    "part added": lambda live: live.extra.update(late={"count": 1}),
    "part removed": lambda live: live.extra.pop("table"),
    "unsaveable": lambda live: live.held.update(lock=threading.Lock()),
}
CHANGES = RESUMED | STOPPED | {"": lambda live: None}


def changing(change, **options):
    return mp.Experiment(Changing(change=change), 12, save=mp.Every(steps=2), **options)


@pytest.mark.parametrize("change", RESUMED)
def test_a_later_change_that_can_be_made_again_resumes_and_is_scored(tmp_path, change):
    with mp.Trainer(changing(change, ema_decay=0.5), tmp_path / "straight") as trainer:
        trainer.train()
        expected = trainer.evaluate()["validation_loss"]
    for step in (7, 11):
        train_until_crash(changing(change, ema_decay=0.5), tmp_path / "resumed", step)
    train(changing(change, ema_decay=0.5), tmp_path / "resumed")
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []
    mp.RunnerManager(changing(change, ema_decay=0.5), tmp_path / "resumed").run("eval_dev")
    assert saved(tmp_path / "resumed")[-1].scores["eval_dev/loss"] == expected


@pytest.mark.parametrize("change", STOPPED)
def test_any_other_change_stops_the_run_with_its_checkpoints_resumable(tmp_path, change):
    with pytest.raises(mp.UsageError, match=r"couldn't be resumed|can't be saved"):
        train(changing(change, keep=mp.Keep(last=1)), tmp_path)
    assert saved_steps(tmp_path) == [4]
    with mp.Trainer(changing(change), tmp_path) as trainer:
        assert trainer.step == 4


def test_a_change_of_architecture_stops_a_later_stage_at_that_very_step(tmp_path):
    stages = mp.Progressive([mp.Stage(Changing(), 2), mp.Stage(Changing(change="layer"), 50)])
    steps = []
    with (
        pytest.raises(mp.UsageError, match="couldn't be resumed"),
        mp.Trainer(mp.Experiment(stages), tmp_path, hooks=[steps.append]) as trainer,
    ):
        trainer.train()
    assert len(steps) == 5


def test_a_buffer_that_grow_adds_is_resumed(tmp_path):
    def grow(old, new):
        new[0].register_buffer("mask", old[0].weight[0].clone())

    stages = mp.Progressive([mp.Stage(Changing(), 1), mp.Stage(Changing(), 3, grow)])
    experiment = mp.Experiment(stages, save=mp.Every(steps=2))
    assert differences_after_a_crash(experiment, tmp_path) == []


def test_a_trained_parameter_that_nothing_saves_is_refused(tmp_path):
    scale = nn.Parameter(torch.ones(2))

    class Scaled(Regress):
        def build_optimizer(self, model):
            return torch.optim.SGD([*model.parameters(), scale], 0.1)

        def loss(self, model, batch):
            return super().loss(model, batch).loss * scale.sum()

    with pytest.raises(mp.UsageError, match=r"no checkpoint holds, such as one of shape \[2\]"):
        train(mp.Experiment(Scaled(), 3), tmp_path)


def with_part(state_dict, load_state_dict):
    part = SimpleNamespace(state_dict=state_dict, load_state_dict=load_state_dict)
    return mp.Experiment(type("Task", (Regress,), {"extra_state": lambda _: {"part": part}})(), 3)


def test_a_rehearsal_that_harms_the_live_state_stops_the_run_but_a_clock_does_not(tmp_path):
    log = [1]
    with pytest.raises(mp.UsageError, match="Trying out a resume has changed part"):
        train(with_part(lambda: list(log), lambda state: log.extend(state)), tmp_path / "harmed")
    assert saved_steps(tmp_path / "harmed") == [0]
    assert len(train(with_part(lambda: [time.time()], lambda _: None), tmp_path / "timed")) == 3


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
