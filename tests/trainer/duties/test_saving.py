import itertools
import time

import pytest

import milepost as mp
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_attempts
from tests.support import train
from tests.tasks import Regress


def test_an_optimizers_wait_for_the_copy_counts_as_saving_once(tmp_path, monkeypatch):
    settle, waits, readings = Snapshot.settle, [], itertools.count()

    def clock():
        """Only a wait takes time. Readings still differ, as rates are divided by the difference."""
        return sum(waits) + next(readings) * 1e-9

    def slow_settle(snapshot):
        waits.append(1.0)
        settle(snapshot)

    monkeypatch.setattr(Snapshot, "settle", slow_settle)
    monkeypatch.setattr(time, "monotonic", clock)
    monkeypatch.setattr(time, "perf_counter", clock)
    train(mp.Experiment(Regress(), 5, save=mp.Every(steps=3), overlap="all"), tmp_path)
    (attempt,) = read_attempts(RunDirectory(tmp_path))
    assert waits
    assert attempt["seconds"]["saving"] == pytest.approx(sum(waits), abs=0.01)
    assert 0 <= attempt["seconds"]["steps"] < 0.01
