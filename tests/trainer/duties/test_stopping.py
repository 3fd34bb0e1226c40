from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.experiment.early_stopping import find_stop
from tests.support import saved, saved_steps, train
from tests.tasks import Regress


@dataclass(frozen=True)
class Overshoot(Regress):
    """Its one weight rises by 1 a step, and scores best at step 4."""

    def build_model(self):
        return nn.ParameterDict({"w": torch.zeros(())})

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=1.0)

    def build_schedule(self, optimizer, steps):
        return None

    def loss(self, model, batch):
        return -model["w"]

    def evaluate(self, model, batch):
        return {"loss": (model["w"] - 4).abs()}


BASE = mp.Experiment(
    Overshoot(),
    steps=100,
    save=mp.Every(steps=2),
    keep=mp.Keep(last=1),
    early_stop=mp.EarlyStop("eval_dev/loss", window=6),
    export=mp.Exporting(best=True),
)


def best_exported(run):
    (best,) = mp.checkpoints(run / "exported_ckpts/best")
    return best.step, best.load()["model"]["w"].item()


@pytest.mark.parametrize(
    ("options", "scores", "stops"),
    [
        ({}, [3, 2, 2, 2], True),
        ({}, [3, 2, 2, 1.99], False),
        ({"tolerance": 0.1}, [3, 2, 2, 1.99], True),
        ({"min_steps": 40}, [3, 2, 2, 2], False),
        ({"mode": "max"}, [1, 2, 3, 4], False),
        ({}, [3, float("nan"), float("nan")], True),
    ],
)
def test_the_rule_has_a_window_a_tolerance_and_a_least_length(options, scores, stops):
    history = {10 * index: score for index, score in enumerate(scores)}
    assert bool(find_stop(mp.EarlyStop(window=20, **options), history)) == stops


def test_a_sidecars_scores_stop_the_run_and_patience_survives_restarts(tmp_path):
    while train(BASE, tmp_path, 2):
        mp.RunnerManager(BASE, tmp_path).run("eval_dev", once=True)
        assert best_exported(tmp_path)[0] == min(4, saved_steps(tmp_path)[-1])
    mp.RunnerManager(BASE, tmp_path).run("eval_dev")  # Ends, since the run is now over.
    assert saved_steps(tmp_path)[-1] == 10
    assert 4 in saved_steps(tmp_path)
    assert best_exported(tmp_path) == (4, 4.0)


def test_scores_made_in_place_stop_the_run_at_an_exact_step_and_keep_the_best(tmp_path):
    experiment = replace(BASE, save=mp.Every(steps=7), eval=mp.Evaluation(every_steps=2))
    assert train(experiment, tmp_path)[-1].step == 10
    assert train(experiment, tmp_path) == []
    assert {c.step: c.scores["eval_dev/loss"] for c in saved(tmp_path)} == {4: 0, 10: 6}
    assert best_exported(tmp_path) == (4, 4.0)
