"""Running a notebook's cell again, while its earlier Trainer or Checkpointer is still open."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint import DirectoryView
from milepost.storage import locate
from tests.ranks import run_ranks
from tests.support import Crash, differences, saved_steps, train
from tests.tasks import Regress

EXPERIMENT = mp.Experiment(Regress(), steps=9)


def test_a_trainer_goes_on_exactly_where_the_earlier_one_stood(tmp_path):
    train(EXPERIMENT, tmp_path / "straight")
    earlier = mp.Trainer(EXPERIMENT, tmp_path / "run", take_over=True)
    earlier.train(4)
    with pytest.raises(mp.LockedError, match="take_over=True"):
        mp.Trainer(EXPERIMENT, tmp_path / "run")
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with mp.Trainer(EXPERIMENT, tmp_path / "link", take_over=True) as trainer:
        assert trainer.step == 4
        for call in (earlier.train, earlier.save, earlier.evaluate):
            with pytest.raises(mp.UsageError, match="a newer one has taken over"):
                call()
        earlier.close()
        trainer.train()
    assert differences(tmp_path / "straight", tmp_path / "run") == []


def test_a_step_that_failed_midway_is_not_saved(tmp_path):
    def crash(result):
        if result.step == 3:
            raise Crash

    earlier = mp.Trainer(EXPERIMENT, tmp_path, hooks=[crash])
    with pytest.raises(Crash):
        earlier.train()
    with mp.Trainer(EXPERIMENT, tmp_path, take_over=True) as trainer:
        assert trainer.step == 0


def test_a_checkpointer_gets_the_earlier_ones_pending_save(tmp_path):
    class Holding:
        def _before_publishing(self):
            assert may_publish.wait(60)

    may_publish, state = threading.Event(), {"weights": torch.ones(3)}
    earlier = mp.Checkpointer(tmp_path, every=mp.Every(steps=5), listeners=[Holding()])
    pending = earlier.save(7, state)
    with pytest.raises(mp.LockedError, match="take_over=True"):
        mp.Checkpointer(tmp_path)
    assert not pending.done()
    threading.Timer(0.2, may_publish.set).start()
    with mp.Checkpointer(tmp_path, take_over=True) as saver:
        assert pending.done()
        assert saver.resume({"weights": torch.zeros(3)}) == 7
        for call in (earlier.maybe_save, earlier.save):  # Though no save is due at this step.
            with pytest.raises(mp.UsageError, match="a newer one has taken over"):
                call(8, state)
        earlier.close()
        assert DirectoryView(locate(tmp_path)).writer()["state"] == "running"


def test_either_kind_takes_over_from_the_other(tmp_path):
    earlier = mp.Trainer(EXPERIMENT, tmp_path)
    earlier.train(2)
    saver = mp.Checkpointer(tmp_path / "train", take_over=True)
    assert saved_steps(tmp_path) == [0, 2]
    assert len(train(EXPERIMENT, tmp_path, take_over=True)) == 7
    with pytest.raises(mp.UsageError, match="taken over"):
        saver.pin(1)


def test_a_trainer_in_a_call_is_left_alone(tmp_path):
    def intrude(_):
        with pytest.raises(mp.LockedError, match="Trainer, since that is busy"):
            mp.Trainer(EXPERIMENT, tmp_path, take_over=True)

    trainer = mp.Trainer(EXPERIMENT, tmp_path, hooks=[intrude])
    trainer.train()
    trainer.close()
    assert saved_steps(tmp_path) == [0, 9]


def test_one_in_its_with_block_is_left_alone(tmp_path):
    with mp.Trainer(EXPERIMENT, tmp_path), pytest.raises(mp.LockedError, match="is busy"):
        mp.Trainer(EXPERIMENT, tmp_path, take_over=True)
    with mp.Checkpointer(tmp_path / "own"), pytest.raises(mp.LockedError, match="is busy"):
        mp.Checkpointer(tmp_path / "own", take_over=True)


def test_one_that_another_thread_uses_is_left_alone_while_that_runs(tmp_path):
    earlier = mp.Checkpointer(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(earlier.save, 1, {"model": nn.Linear(1, 1)}).result()
        with pytest.raises(mp.LockedError, match="which is still running"):
            mp.Checkpointer(tmp_path, take_over=True)
    mp.Checkpointer(tmp_path, take_over=True).close()


def try_to_take_over(folder):
    with pytest.raises(mp.LockedError, match="A directory has one writer"):
        mp.Checkpointer(folder, take_over=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_process_never_takes_over_even_if_it_is_forked_from_this_one(tmp_path):
    earlier = mp.Checkpointer(tmp_path)
    process = multiprocessing.get_context("fork").Process(target=try_to_take_over, args=[tmp_path])
    process.start()
    process.join()
    assert process.exitcode == 0
    earlier.save(1, {"model": nn.Linear(1, 1)})
    earlier.close()


def take_over_on_ranks(folder):
    earlier = mp.Checkpointer(folder)
    with pytest.raises(mp.LockedError, match="has several ranks"):
        mp.Checkpointer(folder, take_over=True)
    earlier.close()


def test_one_of_several_ranks_is_left_alone(tmp_path):
    run_ranks(2, take_over_on_ranks, tmp_path)


def test_the_earlier_ones_failure_is_raised_and_the_directory_is_then_free(tmp_path):
    class Failing:
        def after_save(self, step, checkpoint):
            raise Crash

    earlier = mp.Checkpointer(tmp_path, listeners=[Failing()])
    earlier.save(1, {"model": nn.Linear(1, 1)})
    with pytest.raises(Crash, match="closing the earlier Checkpointer"):
        mp.Checkpointer(tmp_path, take_over=True)
    mp.Checkpointer(tmp_path, take_over=True).close()
