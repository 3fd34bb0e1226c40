"""Whoever reads weights without their schedule-free optimizer gets those of its `eval()`."""

import copy

import pytest
import schedulefree
import torch
from torch import nn

import milepost as mp
from tests.checkpoint.support import assert_same
from tests.support import command
from tests.tasks import Regress

INPUTS = torch.linspace(-1, 1, 32).reshape(8, 4)


def network():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def loss(model, batch):
    return (model(batch) - 1).square().mean()


def trained(kind=schedulefree.AdamWScheduleFree, model=None):
    model = model or network()
    optimizer = kind(model.parameters(), lr=0.3)
    optimizer.train()
    for _ in range(8):
        optimizer.zero_grad()
        loss(model, INPUTS).backward()
        optimizer.step()
    return model, optimizer


def save(directory, state):
    with mp.Checkpointer(directory) as saver:
        return saver.save(8, state).result()


def score(place):
    evaluator = mp.SidecarEvaluator(network(), [INPUTS], place, evaluate=loss)
    evaluator.start()
    return evaluator.results["loss"]


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RAdam", "AdamW Reference"])
def test_an_evaluator_and_a_restore_get_the_evaluation_point(tmp_path, kind, is_training):
    name, _, variant = kind.partition(" ")
    model, optimizer = trained(getattr(schedulefree, f"{name}ScheduleFree{variant}"))
    at_training_point = loss(model, INPUTS).item()
    if not is_training:
        optimizer.eval()
    checkpoint = save(tmp_path, {"model": model, "optimizer": optimizer, "last": model[2]})
    optimizer.eval()
    checkpoint.restore({"model": (restored := network())})
    assert_same(restored.state_dict(), model.state_dict())
    assert score(tmp_path) == loss(model, INPUTS).item() != at_training_point


@pytest.mark.parametrize("calls", ["model,optimizer", "model optimizer", "optimizer model"])
def test_a_model_that_is_restored_with_its_optimizer_is_at_the_training_point(tmp_path, calls):
    model, optimizer = trained()
    checkpoint = save(tmp_path, {"model": model, "optimizer": optimizer})
    state = dict(zip(("model", "optimizer"), trained(), strict=True))
    for call in calls.split():
        checkpoint.restore({part: state[part] for part in call.split(",")})
    assert_same(state["model"].state_dict(), model.state_dict())


def test_an_average_and_a_warm_start_take_the_evaluation_point(tmp_path):
    class Warm(Regress):
        def build_model(self):
            return network()

    model, optimizer = trained()
    with mp.Checkpointer(tmp_path / "a") as saver:
        for step in (8, 9):
            saver.save(step, {"model": model, "optimizer": optimizer})
    optimizer.eval()
    assert command("average", tmp_path / "a", tmp_path / "mean", "--last", 2) == 0
    assert score(tmp_path / "mean") == loss(model, INPUTS).item()
    with mp.Trainer(mp.Experiment(Warm(), 1, init_from=tmp_path / "a"), tmp_path / "b") as trainer:
        assert_same(trainer.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_foreign", [False, True])
def test_state_dicts_are_paired_by_order_and_another_copy_is_left_alone(tmp_path, is_foreign):
    model, optimizer = trained()
    other = copy.deepcopy(model)
    parts = {"model": model, "optimizer": optimizer, "other": other}
    state = {name: part.state_dict() for name, part in parts.items()}
    if is_foreign:
        torch.save(state, tmp_path / "a.pt")
    checkpoint = mp.Checkpoint(tmp_path / "a.pt") if is_foreign else save(tmp_path, state)
    optimizer.eval()
    for name in ("model", "other"):
        checkpoint.restore({name: (restored := network())})
        assert_same(restored.state_dict(), parts[name].state_dict())


def test_state_dicts_that_cannot_be_paired_are_not_scored(tmp_path):
    def in_groups(parameters, lr):
        return schedulefree.AdamWScheduleFree([{"params": [p]} for p in parameters], lr=lr)

    model, optimizer = trained(in_groups)
    save(tmp_path, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    with pytest.raises(mp.MismatchError, match="which weights the optimizer's state belongs to"):
        score(tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_a_restored_model_is_not_mixed_with_a_loaded_optimizer(tmp_path, order):
    model, optimizer = trained()
    checkpoint = save(tmp_path, {"model": model, "optimizer": optimizer})
    calls = [lambda: checkpoint.restore({"model": model}), lambda: checkpoint.load("optimizer")]
    first, second = calls[::order]
    first()
    with pytest.raises(mp.UsageError, match="Give both to restore"):
        second()
