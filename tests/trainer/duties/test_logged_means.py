"""A run that is stopped or killed between two rows logs what an undisturbed one does."""

import os
import signal
from dataclasses import replace

import pytest

import milepost as mp
from milepost.run.metrics_log import read_metrics
from milepost.storage import locate
from tests.ranks import run_ranks
from tests.support import Crash, differences, train, train_until_crash
from tests.trainer.duties.test_totals import Counting

ONE_STAGE = mp.Experiment(Counting(), 11, save=mp.Every(steps=3), log=mp.Logging(4))
TWO_STAGES = mp.Experiment(
    mp.Progressive([mp.Stage(Counting(), 6), mp.Stage(Counting(), 5)]),
    save=mp.Every(steps=3),
    log=mp.Logging(4),
)


def rows_of(run):
    return [
        {k: v for k, v in row.items() if k not in ("time", "steps/sec") and "checkpoint/" not in k}
        for row in read_metrics(locate(run / "train"))
    ]


def stop(experiment, run, step):
    def send(result):
        if result.step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(mp.Interrupted), mp.Trainer(experiment, run, hooks=[send]) as trainer:
        trainer.train()


def save_in_a_hook_and_crash(experiment, run, step):
    def save(result):
        if result.step == step:
            trainer.save()
            raise Crash

    with pytest.raises(Crash), mp.Trainer(experiment, run, hooks=[save]) as trainer:
        trainer.train()


@pytest.mark.parametrize("experiment", [ONE_STAGE, TWO_STAGES], ids=["one stage", "two stages"])
@pytest.mark.parametrize("disturb", [stop, train_until_crash, save_in_a_hook_and_crash])
def test_the_log_is_that_of_an_undisturbed_run(tmp_path, experiment, disturb):
    train(experiment, tmp_path / "straight")
    for step in (2, 4, 6, 7, 8, 10):
        disturb(experiment, tmp_path / "cut", step)
    train(experiment, tmp_path / "cut")
    assert rows_of(tmp_path / "cut") == rows_of(tmp_path / "straight")
    assert differences(tmp_path / "straight", tmp_path / "cut") == []


def test_each_rank_resumes_its_own_sums_and_other_ranks_lose_none(tmp_path):
    run_ranks(2, train, ONE_STAGE, tmp_path / "straight")
    run_ranks(2, train_until_crash, ONE_STAGE, tmp_path / "cut", 7)
    run_ranks(2, train_until_crash, ONE_STAGE, tmp_path / "cut", 10)
    train(ONE_STAGE, tmp_path / "cut")
    straight, cut = rows_of(tmp_path / "straight"), rows_of(tmp_path / "cut")
    assert cut[:2] == straight[:2]
    assert [row["seen"] for row in cut] == [16, 16, 12]


def test_how_often_a_run_logs_is_no_difference_between_checkpoints(tmp_path):
    for interval in (2, 4):
        train_until_crash(replace(ONE_STAGE, log=mp.Logging(interval)), tmp_path / f"{interval}", 7)
    assert differences(tmp_path / "2", tmp_path / "4") == []
