from dataclasses import dataclass

import milepost as mp
from milepost.run.metrics_log import read_metrics
from milepost.storage import locate
from tests.ranks import run_ranks
from tests.support import train, train_until_crash
from tests.tasks import Regress


@dataclass(frozen=True)
class Counting(Regress):
    count: int = 40

    def loss(self, model, batch):
        return mp.Output(super().loss(model, batch).loss, {"seen": mp.Sum(len(batch["x"]))})


def totals_of(run):
    return [(row["step"], row["total/seen"]) for row in read_metrics(locate(run / "train"))]


def test_a_total_goes_on_through_a_crash_and_other_numbers_of_ranks(tmp_path):
    experiment = mp.Experiment(Counting(), 9, save=mp.Every(steps=2), log=mp.Logging(3))
    train_until_crash(experiment, tmp_path, 4)
    run_ranks(2, train, experiment, tmp_path, 4)
    train(experiment, tmp_path)
    assert totals_of(tmp_path) == [(3, 12), (6, 24), (9, 36)]


def test_steps_that_are_rolled_back_or_skipped_do_not_count(tmp_path):
    task = Counting(batch=1, shuffle=False, poison=(4,))
    train(mp.Experiment(task, 6, save=mp.Every(steps=2), divergence=mp.Divergence(1)), tmp_path)
    assert totals_of(tmp_path) == [(6, 6)]
