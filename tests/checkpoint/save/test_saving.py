import gc
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import milepost as mp
from tests.checkpoint.disks import StallingDisk, WatchedDisk, quick
from tests.checkpoint.support import (
    assert_same,
    copy_of,
    litter_in,
    number_in,
    numbered,
    resume,
    save,
    steps_in,
    train,
    training,
)
from tests.waiting import wait_until


class Recorder:
    def __init__(self):
        self.events = []

    def begin(self):
        self.events.append("begin")

    def before_save(self, step):
        self.events.append(("before", step))

    def after_save(self, step, checkpoint):
        checkpoint.verify()
        self.events.append(("after", step, checkpoint.step))

    def end(self, step):
        self.events.append(("end", step))


@pytest.mark.parametrize("background", [False, True])
def test_a_loop_saves_every_fifth_step_keeps_ten_and_tells_its_listener(tmp_path, background):
    model, recorder = nn.Linear(1000, 10), Recorder()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer}
    options = {"every": mp.Every(steps=5), "keep": mp.Keep(last=10), "background": background}
    with mp.Checkpointer(tmp_path, listeners=[recorder], **options) as saver:
        saver.maybe_save(saver.resume(state), state)
        for step in range(1, 101):
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(torch.randn(32, 1000)), torch.arange(32) % 10
            ).backward()
            optimizer.step()
            saver.maybe_save(step, state)
    saves = [event for s in range(0, 101, 5) for event in (("before", s), ("after", s, s))]
    assert recorder.events == ["begin", *saves, ("end", 100)]
    assert steps_in(tmp_path) == list(range(55, 101, 5))
    assert saver.metrics.blocked.count == saver.metrics.written.count == 21
    assert saver.metrics.training_time_saved > 0
    assert_same(mp.checkpoints(tmp_path)[-1].load(), copy_of(state))


@pytest.mark.parametrize("event", ["begin", "before_save", "after_save", "end"])
@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_a_listener_that_raises_is_reported_and_costs_no_checkpoint(tmp_path, event, kind):
    def fail(self, *arguments):
        raise kind("from the listener")

    listeners = [type("Faulty", (), {event: fail})(), recorder := Recorder()]
    with pytest.raises(kind, match="from the listener"):
        save(tmp_path, numbered(1), listeners=listeners)
    assert steps_in(tmp_path) == [1]
    assert recorder.events == ["begin", ("before", 1), ("after", 1, 1), ("end", 1)]


@pytest.mark.parametrize(
    "interval", [{}, {"steps": 1, "seconds": 1}, {"steps": 0}, {"steps": 1.5}, {"seconds": -1}]
)
def test_an_interval_is_exactly_one_positive_amount(interval):
    with pytest.raises(mp.UsageError):
        mp.Every(**interval)


@pytest.mark.parametrize("every", [mp.Every(steps=2), mp.Every(seconds=1e-9)])
def test_an_interval_saves_no_step_twice_even_across_a_resume(tmp_path, every):
    with mp.Checkpointer(tmp_path, every=every) as saver:
        assert saver.maybe_save(2, numbered(2))
        assert saver.maybe_save(2, numbered(2)) is None
    with mp.Checkpointer(tmp_path, every=every) as saver:
        assert saver.maybe_save(saver.resume(numbered(0)), numbered(2)) is None


def test_saving_by_the_clock_counts_from_the_last_save(tmp_path, clock):
    with mp.Checkpointer(tmp_path, every=mp.Every(seconds=60)) as saver:
        for step in range(1, 10):
            clock.now += 25
            saver.maybe_save(step, numbered(step))
    assert steps_in(tmp_path) == [3, 6, 9]


def test_wrong_arguments_are_refused_with_advice(tmp_path):
    for options in ({"every": 5}, {"keep": 3}, {"overlap": "some"}):
        with pytest.raises(mp.UsageError, match=next(iter(options))):
            mp.Checkpointer(tmp_path, **options)
    with mp.Checkpointer(tmp_path) as saver:
        for advice, call in {
            "needs an interval": lambda: saver.maybe_save(1, numbered(1)),
            "step must be a whole number": lambda: saver.save(-1, numbered(1)),
            "dict of named parts": lambda: saver.save(1, nn.Linear(1, 1)),
            "Put plain values into a dict": lambda: saver.resume({"epoch": 3}),
            "A score is one number": lambda: saver.save(1, numbered(1), {"loss": torch.ones(2)}),
            "Scores are a dict": lambda: saver.save(1, numbered(1), 0.5),
        }.items():
            with pytest.raises(mp.UsageError, match=advice):
                call()
    with pytest.raises(mp.UsageError, match="is closed"):
        saver.save(1, numbered(1))


def test_saving_a_step_again_replaces_it_only_once_the_new_one_is_whole(tmp_path):
    disk = StallingDisk()
    with mp.Checkpointer(disk.at(tmp_path)) as saver:
        first = saver.save(1, numbered(10)).result()
        disk.stall()
        future = saver.save(1, numbered(11))
        disk.wait_until_stalled()
        assert not future.done()
        assert number_in(*mp.checkpoints(tmp_path)) == 10
        disk.release()
    assert number_in(*mp.checkpoints(tmp_path)) == 11
    assert litter_in(tmp_path) == []
    with pytest.raises(mp.VanishedError):
        first.load()


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
def test_a_held_writer_saves_its_own_step_while_training_goes_on(tmp_path, overlap):
    disk, progress = StallingDisk(), {"count": 1, "metrics": {"loss": [0.5]}, "sum": torch.ones(2)}
    state, scores = train(training()) | {"progress": progress}, {"loss": torch.tensor(0.5)}
    expected = copy_of(state)
    with mp.Checkpointer(disk.at(tmp_path), overlap=overlap) as saver:
        disk.stall()
        future = saver.save(1, state, scores)
        for _ in range(5):
            train(state)
            progress["count"] += 1
            progress["metrics"]["loss"].append(0.1)
            progress["sum"] += 1
            scores["loss"] += 1
            state["optimizer"].param_groups[0]["lr"] /= 2
        disk.release()
    assert_same(future.result().load(), expected)
    assert future.result().scores == {"loss": 0.5}


def test_memory_threads_and_files_level_off_without_the_garbage_collector(tmp_path):
    def usage():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        files = len(os.listdir("/proc/self/fd"))
        return pages * os.sysconf("SC_PAGE_SIZE"), threading.active_count(), files

    state, samples = train(training()), []
    gc.disable()
    try:
        with mp.Checkpointer(quick(tmp_path), keep=mp.Keep(last=2), overlap="all") as saver:
            for step in range(1, 201):
                # Faster than the disk, and with a new megabyte each time that must be let go.
                saver.save(step, train(state) | {"fresh": torch.ones(1 << 18)})
                if step in (50, 200):
                    saver.wait()
                    samples.append(usage())
    finally:
        gc.enable()
    (memory, *handles), (later_memory, *later_handles) = samples
    assert later_memory - memory < 30 << 20
    assert all(later <= earlier for earlier, later in zip(handles, later_handles, strict=True))
    assert saver.metrics.written.count == 200
    assert not state["optimizer"]._optimizer_step_pre_hooks


def test_a_save_after_an_interrupted_wait_still_waits_for_the_one_in_flight(tmp_path):
    disk, main = StallingDisk(), threading.main_thread()

    def waits_in(function):
        frame, stack = sys._current_frames()[main.ident], []
        while frame:
            stack.append(frame.f_code.co_name)
            frame = frame.f_back
        return "_join" in stack[1:] and stack[stack.index("_join") + 1] == function

    def interrupt_then_release():
        wait_until(lambda: waits_in("wait"))
        signal.pthread_kill(main.ident, signal.SIGINT)
        wait_until(lambda: waits_in("_prepare") or waits_in("_close"))
        disk.release()

    with mp.Checkpointer(disk.at(tmp_path)) as saver:
        disk.stall()
        saver.save(1, numbered(1))
        disk.wait_until_stalled()
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt_then_release).start()
            saver.wait()
        saver.save(2, numbered(2))
    assert [number_in(checkpoint) for checkpoint in mp.checkpoints(tmp_path)] == [1, 2]


def test_an_interrupted_foreground_save_leaves_nothing_and_is_due_again(tmp_path):
    interruptions = [KeyboardInterrupt()]

    def interrupt(operation, path, *arguments):
        if operation == "truncate" and interruptions:
            raise interruptions.pop()

    root = WatchedDisk(interrupt).at(tmp_path)
    with mp.Checkpointer(root, every=mp.Every(steps=1), background=False) as saver:
        with pytest.raises(KeyboardInterrupt):
            saver.maybe_save(1, numbered(1))
        assert litter_in(tmp_path) == []
        assert saver.maybe_save(1, numbered(1)).result().step == 1


def test_saving_works_where_no_more_threads_are_to_be_had(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with mp.Checkpointer(tmp_path) as saver:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert number_in(saver.save(1, numbered(1)).result()) == 1


def test_a_warmed_buffer_saves_the_same_bytes(tmp_path):
    with mp.Checkpointer(tmp_path) as saver:
        saver.warm(numbered(0))
        assert number_in(saver.save(1, numbered(1)).result()) == 1


def test_resuming_where_nothing_was_saved_changes_nothing(tmp_path):
    state = numbered(7)
    assert resume(tmp_path / "new/ckpts", state) == 0
    assert_same(state, numbered(7))
