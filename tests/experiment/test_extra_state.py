"""A sidecar and an export work with all that the trainer's own score depends on."""

from dataclasses import dataclass, field, replace

import pytest
import schedulefree
import torch
from torch import nn

import milepost as mp
from tests.support import differences, saved, train, train_until_crash
from tests.tasks import Regress


@dataclass(frozen=True)
class Shifted(Regress):
    """Learns an offset outside its model, which the builder that `maker` names creates."""

    maker: str = "optimizer"
    before: str = "raises"
    """What `extra_state` does while there is no offset."""
    held: dict = field(default_factory=dict, init=False, compare=False)

    def _make(self, maker):
        if maker == self.maker:
            self.held["offset"] = nn.Parameter(torch.zeros(()))

    def build_model(self):
        self.held.clear()
        self._make("model")
        return super().build_model()

    def build_data(self, split):
        self._make(f"{split} data")
        return super().build_data(split)

    def build_optimizer(self, model):
        self._make("optimizer")
        nn.init.normal_(model[0].weight)
        kind = schedulefree.SGDScheduleFree if self.optimizer == "free" else torch.optim.SGD
        return kind([*model.parameters(), self.held["offset"]], 0.05)

    def extra_state(self):
        if self.before == "raises":
            return {"offset": self.held["offset"]}
        return {"offset": self.held.get("offset")} if self.before == "None" else dict(self.held)

    def loss(self, model, batch):
        return super().loss(model, batch | {"y": batch["y"] + 5 + self.held.get("offset", 0)})

    def decode(self, model, batch):
        return mp.Output(metrics={"loss": self.loss(model, batch).loss})


def own_score(experiment, run):
    with mp.Trainer(experiment, run) as trainer:
        trainer.train()
        return trainer.evaluate()["validation_loss"]


@pytest.mark.parametrize(
    "task",
    [
        *(Shifted(before=before) for before in ("raises", "None", "leaves it out")),
        Shifted(maker="train data"),
    ],
    ids=lambda task: f"{task.maker}, {task.before}",
)
def test_a_part_that_only_the_trainers_builders_make_is_restored(tmp_path, task):
    experiment = mp.Experiment(task, 6)
    expected, offset = own_score(experiment, tmp_path), task.held["offset"].item()
    manager = mp.RunnerManager(experiment, tmp_path)
    for job in ("eval_dev", "decoder_dev"):
        manager.run(job)
        assert saved(tmp_path)[-1].scores[f"{job}/loss"] == expected
    manager.export(formats="weights")
    assert task.held["offset"].item() == offset


def test_a_part_that_cannot_be_built_is_refused_and_an_optimizer_is_not_missed(tmp_path):
    known = {}

    class Outside(Regress):
        def extra_state(self):
            return {"part": known["part"]}

    experiment = mp.Experiment(Outside(), 2)
    for run, part in {"a": torch.ones(1), "b": torch.optim.SGD([torch.ones(1)])}.items():
        known["part"] = part
        train(experiment, tmp_path / run)
    known.clear()
    manager = mp.RunnerManager(experiment, tmp_path / "a")
    for job in (lambda: manager.run("eval_dev"), lambda: manager.export(formats="weights")):
        with pytest.raises(mp.MilepostError, match=r"fails outside the trainer .*Create part in"):
            job()
    assert not saved(tmp_path / "a")[-1].scores
    mp.RunnerManager(experiment, tmp_path / "b").run("eval_dev")
    assert saved(tmp_path / "b")[-1].scores


@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_a_parameter_outside_the_model_is_scored_at_its_evaluation_point(tmp_path, ema_decay):
    task = Shifted(optimizer="free", schedule="none")
    experiment = mp.Experiment(task, 6, ema_decay=ema_decay)
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        expected = trainer.evaluate()["validation_loss"]
        trainer.optimizer.eval()
        offset = task.held["offset"].item()
    mp.RunnerManager(experiment, tmp_path).run("eval_dev")
    assert task.held["offset"].item() == offset
    assert saved(tmp_path)[-1].scores["eval_dev/loss"] == expected


class Transposing(nn.Linear):
    """Stores its weight in another layout than it computes with."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = self.weight.detach().T.contiguous()

    def _load_from_state_dict(self, state, prefix, *rest):
        state = state | {f"{prefix}weight": state[f"{prefix}weight"].T}
        super()._load_from_state_dict(state, prefix, *rest)


class Converting(Regress):
    def build_model(self):
        return nn.Sequential(Transposing(4, 3), nn.Linear(3, 1))


def test_the_average_of_a_weight_that_the_state_dict_converts_is_scored_and_resumed(tmp_path):
    experiment = mp.Experiment(Converting(), 6, save=mp.Every(steps=2), ema_decay=0.5)
    expected = own_score(experiment, tmp_path / "straight")
    train_until_crash(replace(experiment, overlap="all"), tmp_path / "resumed", 5)
    assert own_score(experiment, tmp_path / "resumed") == expected
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []
    task = experiment.task
    evaluator = mp.SidecarEvaluator(
        task.build_model(), task.build_data("dev"), tmp_path / "resumed", evaluate=task.loss
    )
    evaluator.start()
    assert evaluator.results["loss"] == expected
