import time

import milepost as mp
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_attempts
from tests.support import train
from tests.tasks import Regress


def test_an_optimizers_wait_for_the_copy_counts_as_saving_once(tmp_path, monkeypatch):
    settle, waits = Snapshot.settle, []

    def slow_settle(snapshot):
        waits.append(1.0)
        time.sleep(1.0)
        settle(snapshot)

    monkeypatch.setattr(Snapshot, "settle", slow_settle)
    train(mp.Experiment(Regress(), 5, save=mp.Every(steps=3), overlap="all"), tmp_path)
    (attempt,) = read_attempts(RunDirectory(tmp_path))
    assert waits
    assert attempt["seconds"]["saving"] >= sum(waits)
    assert 0 <= attempt["seconds"]["steps"] < 1.0
