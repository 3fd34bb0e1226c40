"""Resuming with other parameters."""

import functools
import json
from dataclasses import dataclass, replace

import pytest
import torch

import milepost as mp
from tests.support import command, differences, saved, saved_steps, train, train_until_crash
from tests.tasks import Regress, regress

BASE = mp.Experiment(Regress(schedule="none"), 6)


def rates(results):
    return [result.metrics["learning_rate"][0] for result in results]


def record(run):
    return json.loads((run / "run.json").read_text())


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (replace(BASE, task=replace(BASE.task, lr=0.5)), "task.lr was 0.01 and is now 0.5"),
        (replace(BASE, task=replace(BASE.task, width=3)), "--allow-change task.width"),
        (replace(BASE, seed=1), "seed was 0"),
        (replace(BASE, steps=5), "steps was 6"),
        (replace(BASE, task=mp.Progressive([mp.Stage(BASE.task, 6)])), "task was"),
    ],
)
def test_a_change_to_what_is_learnt_is_refused_by_name(tmp_path, changed, message):
    train(BASE, tmp_path, 2)
    before = record(tmp_path)
    with pytest.raises(mp.UsageError, match=message):
        mp.Trainer(changed, tmp_path)
    assert record(tmp_path) == before


@pytest.mark.parametrize(
    ("schedule", "expected"), [("none", [0.5] * 4), ("drop", [0.375, 0.5, 0.5, 0.05])]
)
def test_an_allowed_rate_takes_effect_even_after_a_kill_and_is_recorded(
    tmp_path, schedule, expected
):
    experiment = replace(BASE, task=Regress(schedule=schedule))
    train(experiment, tmp_path, 2)
    faster = replace(experiment, task=replace(experiment.task, lr=0.5))
    with mp.Trainer(faster, tmp_path, allow_change=["task.lr"]) as trainer:
        assert all(state["step"] == 2 for state in trainer.optimizer.state.values())
    train_until_crash(faster, tmp_path, 4)
    assert rates(train(faster, tmp_path, 1) + train(faster, tmp_path)) == pytest.approx(expected)
    (change,) = record(tmp_path)["changes"]
    assert (change["key"], change["old"], change["new"]) == ("task.lr", 0.01, 0.5)


def test_an_allowed_width_that_does_not_fit_is_an_error_and_is_not_recorded(tmp_path):
    train(BASE, tmp_path, 2)
    wider = replace(BASE, task=replace(BASE.task, width=9))
    with pytest.raises(mp.MismatchError, match=r"0\.weight is \[8, 4\] there and \[9, 4\] here"):
        mp.Trainer(wider, tmp_path, allow_change=["task.width"])
    assert len(train(BASE, tmp_path)) == 4


def test_saving_keeping_logging_and_placement_change_freely(tmp_path):
    train(BASE, tmp_path / "straight")
    train(BASE, tmp_path / "changed", 2)
    free = {"save": mp.Every(steps=1), "keep": mp.Keep(2), "log": mp.Logging(1), "device": "cpu"}
    train(replace(BASE, overlap="all", **free), tmp_path / "changed")
    assert saved_steps(tmp_path / "changed") == [5, 6]
    assert differences(tmp_path / "straight", tmp_path / "changed") == []


def test_more_steps_extend_a_finished_run_on_the_longer_schedule(tmp_path):
    train(mp.Experiment(Regress(lr=1.0), 4), tmp_path)
    longer = mp.Experiment(Regress(lr=1.0), 9)
    results = train(longer, tmp_path, 2) + train(longer, tmp_path)
    assert rates(results) == pytest.approx([0.6, 0.5, 0.4, 0.3, 0.2])


def test_averaging_that_is_turned_on_starts_from_the_resumed_weights(tmp_path):
    train(BASE, tmp_path, 3)
    with mp.Trainer(replace(BASE, ema_decay=0.9), tmp_path, allow_change=["ema_decay"]) as trainer:
        parts = trainer.save().load("model", "averaged")
    torch.testing.assert_close(parts["averaged"], parts["model"], rtol=0, atol=0)


def test_the_recorded_overrides_hold_where_none_are_given(tmp_path, capsys):
    line = ["train", "tests.tasks:regress", tmp_path]
    assert command(*line, "--task.width", 3, "--steps", 2, "--save.seconds", 100) == 0
    assert command(*line) == 0
    assert "had already finished, at step 2" in capsys.readouterr().out
    assert command(*line, "--task.lr", 0.5) == 2
    assert (
        command(
            *line, "--steps", 4, "--save.steps", 3, "--task.lr=0.5", "--allow-change", "task.lr"
        )
        == 0
    )
    assert saved_steps(tmp_path) == [0, 2, 3, 4]
    assert saved(tmp_path)[-1].load("model")["model"]["0.weight"].shape == (3, 4)
    assert "task.lr : 0.5\n" in (tmp_path / "train/trainer_params.txt").read_text()


def test_the_recorded_overrides_hold_for_a_trainer_in_python_too(tmp_path):
    line = ["train", "tests.tasks:regress", tmp_path, "--save.steps", 1, "--keep.last", "none"]
    assert command(*line, "--task.lr", 0.5) == 0
    for steps in (13, 14):
        with mp.Trainer(replace(regress, steps=steps), tmp_path) as trainer:
            trainer.train()
    assert (trainer.experiment.task.lr, saved_steps(tmp_path)) == (0.5, list(range(15)))
    train(replace(regress, steps=15, keep=mp.Keep(last=2)), tmp_path)
    assert saved_steps(tmp_path) == [14, 15]


@dataclass(frozen=True)
class Rate:
    lr: float = 0.5


@dataclass(frozen=True)
class Indirect(Regress):
    group: Rate | None = None
    make: object = functools.partial(torch.optim.SGD, momentum=0.5)

    def build_optimizer(self, model):
        return self.make(model.parameters(), lr=self.group.lr if self.group else HIDDEN["lr"])


HIDDEN = {"lr": 0.01}


@pytest.mark.parametrize(
    ("change", "hidden", "key", "setting"),
    [
        ({"group": Rate()}, 0.01, "task.group", {"lr": 0.5}),
        (
            {"make": functools.partial(torch.optim.SGD, momentum=0.9)},
            0.01,
            "task.make",
            {"momentum": 0.9},
        ),
        ({}, 0.2, "optimizer", {"lr": 0.2}),
    ],
)
def test_a_setting_is_never_undone_in_silence_however_it_was_changed(
    tmp_path, monkeypatch, change, hidden, key, setting
):
    train(mp.Experiment(Indirect(schedule="none"), 4), tmp_path, 2)
    monkeypatch.setitem(HIDDEN, "lr", hidden)
    changed = mp.Experiment(Indirect(schedule="none", **change), 4)
    with pytest.raises(mp.UsageError, match=f"--allow-change {key}"):
        mp.Trainer(changed, tmp_path)
    with mp.Trainer(changed, tmp_path, allow_change=[key]) as trainer:
        assert setting.items() <= trainer.optimizer.param_groups[0].items()


def test_extending_a_run_keeps_what_training_wrote_into_the_groups(tmp_path):
    with mp.Trainer(BASE, tmp_path) as trainer:
        trainer.optimizer.param_groups[0].update(lr=1e-5, estimate=7)
        trainer.train()
    with mp.Trainer(replace(BASE, steps=9), tmp_path) as trainer:
        assert {"lr": 1e-5, "estimate": 7}.items() <= trainer.optimizer.param_groups[0].items()


def test_a_run_that_never_got_past_step_0_starts_over_with_new_parameters(tmp_path):
    train_until_crash(BASE, tmp_path / "failed", 1)
    train(replace(BASE, seed=3), tmp_path / "source")
    mended = replace(BASE, task=replace(BASE.task, lr=0.5), init_from=tmp_path / "source")
    for run in ("failed", "straight"):
        train(mended, tmp_path / run)
    assert differences(tmp_path / "failed", tmp_path / "straight") == []


def test_a_run_cannot_be_cut_to_fewer_steps_than_it_has(tmp_path):
    train(BASE, tmp_path)
    with pytest.raises(mp.UsageError, match="at step 6 already"):
        mp.Trainer(replace(BASE, steps=3), tmp_path, allow_change=["steps"])
