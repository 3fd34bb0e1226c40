"""A score's name that matches nothing is refused, before it can cost a checkpoint."""

from dataclasses import dataclass, replace

import pytest

import milepost as mp
from tests.support import saved_steps, train
from tests.tasks import Regress

IN_PLACE = mp.Evaluation(every_steps=1)


def ranked_by(metric, task=None, **options):
    keep = mp.Keep(last=1, best=1, metric=metric)
    return mp.Experiment(task or Regress(), 4, save=mp.Every(steps=1), keep=keep, **options)


@pytest.mark.parametrize(
    ("metric", "advice"),
    [
        ("loss", "--keep.metric eval_dev/loss"),
        ("dev/loss", "Did you mean eval_dev?"),
        ("eval_dve/loss", "Did you mean eval_dev?"),
        ("evl_dev/loss", "Did you mean eval_dev?"),
        ("decoder_dev/loss", "needs a task with a decode method"),
    ],
)
@pytest.mark.parametrize("start", [train, lambda *given: mp.RunnerManager(*given).start()])
def test_a_misspelt_job_is_refused_before_anything_is_written(tmp_path, metric, advice, start):
    with pytest.raises(mp.UsageError, match=advice):
        start(ranked_by(metric), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_trials_misspelt_reporting_job_is_refused(tmp_path):
    with pytest.raises(mp.UsageError, match=r"reporting_job names eval_dve.*mean eval_dev\?"):
        train(mp.Experiment(Regress(), 1, reporting_job="eval_dve"), tmp_path, trial=mp.Trial())


@pytest.mark.parametrize(
    "options",
    [
        {"keep": mp.Keep(last=1, best=1, metric="eval_dev/los")},
        {"keep": mp.Keep(last=1), "early_stop": mp.EarlyStop("eval_dev/los")},
        {"keep": mp.Keep(metric="eval_dev/los"), "export": mp.Exporting(best=True)},
    ],
)
def test_a_misspelt_metric_is_refused_at_the_first_score(tmp_path, options):
    experiment = mp.Experiment(Regress(), 4, save=mp.Every(steps=1), **options)
    refusal = r"metric is eval_dev/los, which isn't scored\. Did you mean eval_dev/loss\?"
    with pytest.raises(mp.UsageError, match=refusal):
        train(replace(experiment, eval=IN_PLACE), tmp_path / "in_place")
    assert saved_steps(tmp_path / "in_place")[-1] == 1
    train(experiment, tmp_path / "followed")
    with pytest.raises(mp.UsageError, match=refusal):
        mp.RunnerManager(experiment, tmp_path / "followed").run("eval_dev")
    assert saved_steps(tmp_path / "followed") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("split", ["val", "dev2"])
def test_checkpoints_wait_for_another_splits_sidecar_that_is_started_by_hand(tmp_path, split):
    experiment = ranked_by(f"eval_{split}/counter", eval=IN_PLACE)  # Of equals, the first is best.
    train(experiment, tmp_path)
    mp.RunnerManager(experiment, tmp_path).run(f"eval_{split}")
    assert saved_steps(tmp_path) == [0, 4]


@dataclass(frozen=True)
class Graded(Regress):
    def evaluate(self, model, batch):
        return {"grade": 1.0}


def test_a_metric_may_begin_with_a_later_stage(tmp_path):
    stages = mp.Progressive([mp.Stage(Regress(), 2), mp.Stage(Graded(), 2)])
    train(ranked_by("eval_dev/grade", stages, eval=IN_PLACE), tmp_path)
    assert saved_steps(tmp_path) == [3, 4]
