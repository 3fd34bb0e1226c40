import json
from dataclasses import replace

import pytest
import torch

import milepost as mp
from milepost.checkpoint import CheckpointWriter
from tests.support import Crash, differences, saved, saved_steps, scalars, train
from tests.tasks import Regress

TASK = Regress(count=40, batch=1, shuffle=False, poison=(6,))
BASE = mp.Experiment(
    TASK, 10, save=mp.Every(steps=4), log=mp.Logging(1), divergence=mp.Divergence(1)
)


def samples(results):
    return [result.per_example["index"].item() for result in results]


def test_by_default_a_non_finite_loss_fails_and_is_never_saved(tmp_path):
    with pytest.raises(mp.DivergedError, match="at step 7: the loss is nan"):
        train(replace(BASE, divergence=mp.Divergence(), save=mp.Every(steps=1)), tmp_path)
    assert saved_steps(tmp_path)[-1] == 6


@pytest.mark.parametrize(
    ("skip_steps", "redone"), [(1, [4, 5, 7, 8, 9, 10]), (2, [4, 7, 8, 9, 10, 11])]
)
def test_it_rolls_back_and_skips_the_offending_data(tmp_path, skip_steps, redone):
    results = train(replace(BASE, divergence=mp.Divergence(1, skip_steps=skip_steps)), tmp_path)
    assert samples(results) == [0, 1, 2, 3, 4, 5, *redone]
    assert [step for step, _ in scalars(tmp_path / "train")["loss"]] == list(range(1, 11))


def test_it_fails_once_the_roll_backs_are_used_up_however_often_it_is_started(tmp_path):
    experiment = replace(BASE, task=replace(TASK, poison=(6, 9)))
    for _ in range(2):
        with pytest.raises(mp.DivergedError, match="step 9: the loss is nan, after 1 roll-backs"):
            train(experiment, tmp_path)
    train(replace(experiment, divergence=mp.Divergence(2)), tmp_path)
    assert json.loads((tmp_path / "train/rollbacks.json").read_text())["count"] == 2


@pytest.mark.parametrize("limit", [{"max_loss": 1e4}, {"spike": 1000}])
def test_an_exploding_loss_counts_too(tmp_path, limit):
    class Exploding(Regress):
        def loss(self, model, batch):
            output = super().loss(model, batch)
            return replace(output, loss=output.loss + 1e6 * (batch["index"].item() == 13))

    task = Exploding(count=40, batch=1, shuffle=False)
    results = train(
        replace(BASE, task=task, steps=15, divergence=mp.Divergence(1, **limit)), tmp_path
    )
    assert samples(results)[12:] == [12, 12, 14, 15]


def test_a_non_finite_gradient_is_blamed_on_its_own_step(tmp_path):
    class Kinked(Regress):
        def loss(self, model, batch):
            output = super().loss(model, batch)
            kink = (model[0].bias.sum() * 0 + (batch["index"].item() != 6)).sqrt()
            return replace(output, loss=output.loss + kink)

    results = train(replace(BASE, task=Kinked(count=40, batch=1, shuffle=False)), tmp_path)
    assert samples(results)[6:] == [4, 5, 7, 8, 9, 10]


def test_a_pause_changes_nothing_and_its_checkpoint_is_retired_and_scored_again(tmp_path):
    experiment = replace(BASE, keep=mp.Keep(last=1))
    train(experiment, tmp_path / "straight")
    run = tmp_path / "paused"
    train(experiment, run, 6)
    assert saved_steps(run) == [4, 6]
    first = saved(run)[-1]
    mp.RunnerManager(experiment, run).run("eval_dev", once=True)
    with mp.Trainer(experiment, run) as trainer:
        trainer.train(1)
        assert saved_steps(run) == [4]
        assert not (run / "eval_dev/score-00000006.txt").exists()
        assert not first.is_current()
        trainer.train()
    assert differences(tmp_path / "straight", run) == []


def test_a_kill_in_the_middle_of_a_roll_back_changes_nothing(tmp_path, monkeypatch):
    train(BASE, tmp_path / "straight")
    train(BASE, tmp_path / "killed", 5)

    def crash(*_):
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(CheckpointWriter, "retire", crash)
        train(BASE, tmp_path / "killed")
    assert samples(train(BASE, tmp_path / "killed")) == [4, 5, 7, 8, 9, 10]
    assert saved_steps(tmp_path / "killed") == [0, 4, 8, 10]
    assert differences(tmp_path / "straight", tmp_path / "killed") == []


def test_a_roll_back_can_cross_a_stages_start(tmp_path):
    stages = [mp.Stage(TASK, 5), mp.Stage(replace(TASK, width=3), 5, keep_data=True)]
    results = train(replace(BASE, task=mp.Progressive(stages)), tmp_path)
    assert samples(results)[6:] == [4, 5, 7, 8, 9, 10]
    assert [result.stage for result in results[5:8]] == [1, 0, 1]


def test_an_option_refuses_to_publish_non_finite_weights(tmp_path):
    def spoil(result):
        if result.step == 2:
            trainer.model[0].bias.data[0] = torch.inf  # Tanh hides this from the loss.

    experiment = mp.Experiment(
        Regress(), 6, save=mp.Every(steps=2), divergence=mp.Divergence(check_weights=True)
    )
    with (
        pytest.raises(mp.DivergedError, match=r"0\.bias isn't finite"),
        mp.Trainer(experiment, tmp_path, hooks=[spoil]) as trainer,
    ):
        trainer.train()
    assert saved_steps(tmp_path) == [0]
