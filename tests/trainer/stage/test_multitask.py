from collections import Counter

import pytest
import torch

import milepost as mp
from tests.support import saved, score_in, train
from tests.tasks import Regress

TASKS = {"a": Regress(), "b": Regress(batch=2, optimizer="SGD")}


def chosen(schedule, run, steps, stop=None):
    experiment = mp.Experiment(mp.MultiTask(TASKS, schedule), steps)
    return "".join(result.task for result in train(experiment, run, stop) + train(experiment, run))


def test_round_robin_takes_turns(tmp_path):
    assert chosen("round_robin", tmp_path, 5, stop=1) == "ababa"


def test_a_function_gives_each_steps_weights(tmp_path):
    assert chosen(lambda step: {"a": step <= 2, "b": step > 2}, tmp_path, 5, stop=3) == "aabbb"


def test_constant_weights_set_the_shares_and_the_choice_resumes(tmp_path):
    straight = chosen({"a": 3, "b": 1}, tmp_path / "straight", 200)
    assert chosen({"a": 3, "b": 1}, tmp_path / "resumed", 200, stop=77) == straight
    assert 130 < Counter(straight)["a"] < 170


def test_a_shared_module_is_trained_by_both_and_stored_once(tmp_path):
    experiment = mp.Experiment(mp.MultiTask(TASKS, share=("0",)), 2, save=mp.Every(steps=1))
    train(experiment, tmp_path)
    start, after_a, after_b = (c.load("model")["model"] for c in saved(tmp_path))
    assert after_b["a.0.weight"] is after_b["b.0.weight"]
    assert not torch.equal(start["b.0.weight"], after_a["b.0.weight"])
    assert not torch.equal(after_a["a.0.weight"], after_b["a.0.weight"])
    assert torch.equal(start["b.4.weight"], after_a["b.4.weight"])


def test_scores_are_kept_for_each_task(tmp_path):
    experiment = mp.Experiment(mp.MultiTask(TASKS), 2)
    with mp.Trainer(experiment, tmp_path) as trainer:
        assert {"a/loss", "b/loss", "training_loss"} < trainer.train().keys()
        expected = trainer.evaluate()
    mp.RunnerManager(experiment, tmp_path).run("eval_dev")
    assert score_in(tmp_path / "eval_dev/score-00000002.txt") == pytest.approx(expected)
    assert expected["a/loss"] != expected["b/loss"]
    assert (expected["a/total_samples"], expected["total_samples"]) == (11, 22)
