"""Saves through a ring that is smaller than the state."""

import errno
import os
import signal
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import milepost as mp
from milepost.checkpoint.save import staging
from milepost.storage.local_files import LocalWriter
from milepost.tensors import raw
from tests.checkpoint import disks
from tests.checkpoint.disks import StallingDisk, WatchedDisk, quick
from tests.checkpoint.support import assert_same, copy_of, litter_in, python, train, training
from tests.waiting import PATIENCE, wait_until

CHUNK = 8192


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(LocalWriter, "chunk_size", CHUNK)


def wide():
    model = nn.Sequential(nn.Linear(3, 200), nn.BatchNorm1d(200), nn.Linear(200, 200))
    return train(training(model=model))


@pytest.mark.parametrize("memory", [1, 5 * CHUNK + 1, 40 * CHUNK])
@pytest.mark.parametrize(
    "options", [{}, {"overlap": "optimizer"}, {"overlap": "all"}, {"background": False}], ids=str
)
def test_training_on_at_once_mixes_no_steps(tmp_path, small_chunks, memory, options):
    state, saved = wide(), []
    with mp.Checkpointer(quick(tmp_path), memory=memory, **options) as saver:
        for step in range(3):
            saved.append((copy_of(train(state)), saver.save(step, state)))
            assert saver._writer._pipeline.buffer.size <= max(memory, 2 * CHUNK)
        train(state)
    for expected, future in saved:
        assert_same(future.result().load(), expected)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data(), chunks=st.integers(1, 7))
def test_tensors_of_any_layout_are_cut_into_chunks_intact(tmp_path_factory, data, chunks):
    def tensor():
        shape = data.draw(st.lists(st.integers(0, 23), max_size=3))
        dtype = data.draw(st.sampled_from([torch.int8, torch.bfloat16, torch.complex128]))
        order = data.draw(st.permutations(range(len(shape))))
        return (torch.randn(shape) * 50).to(dtype).permute(order).conj()

    state = {name: [tensor() for _ in range(4)] for name in "ab"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalWriter, "chunk_size", CHUNK)
        root = quick(tmp_path_factory.mktemp("ring"))
        with mp.Checkpointer(root, memory=chunks * CHUNK) as saver:
            assert_same(saver.save(1, state).result().load(), state)


def test_save_returns_without_the_disk_where_what_is_due_at_once_fits(tmp_path, small_chunks):
    state, disk = wide(), StallingDisk()
    with mp.Checkpointer(disk.at(tmp_path), memory=30 * CHUNK, overlap="optimizer") as saver:
        saver.resume(state)
        expected = copy_of(train(state))
        disk.stall()
        future = saver.save(1, state)
        disk.wait_until_stalled()
        disk.release()
        train(state)
    assert future.result().nbytes > 2 * 30 * CHUNK
    assert_same(future.result().load(), expected)


@pytest.mark.parametrize("overlap", ["none", "all"])
@pytest.mark.parametrize(("failing", "offset"), [("allocate", None), ("write", 9 * CHUNK)])
def test_a_failed_write_frees_the_loop_that_waits_for_room(
    tmp_path, small_chunks, overlap, failing, offset
):
    def fail(operation, path, *arguments):
        if operation == failing and offset in (None, *arguments[1:]):
            raise disks.error(errno.ENOSPC)

    state = wide()
    saver = mp.Checkpointer(WatchedDisk(fail).at(tmp_path), memory=1, overlap=overlap)
    saver.resume(state)
    saver.save(1, train(state))
    train(state)
    with pytest.raises(mp.SaveError, match="disk is full"):
        saver.close()
    assert (mp.checkpoints(tmp_path), litter_in(tmp_path)) == ([], [])


def test_an_interrupted_wait_for_room_fails_the_save(tmp_path, small_chunks):
    def interrupt(*_):
        if not heard.is_set():
            heard.set()
            raise KeyboardInterrupt

    def signal_once_stalled():
        disk.wait_until_stalled()
        # Python doesn't wake for a signal that comes just as a thread begins to wait.
        while not heard.wait(0.05):
            os.kill(os.getpid(), signal.SIGUSR1)

    heard, sender = threading.Event(), threading.Thread(target=signal_once_stalled)

    disk, before = StallingDisk(), signal.signal(signal.SIGUSR1, interrupt)
    saver, state = mp.Checkpointer(disk.at(tmp_path), memory=1), wide()
    disk.stall()
    sender.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            saver.save(1, state)
    finally:
        heard.set()
        sender.join()
        signal.signal(signal.SIGUSR1, before)
        disk.release()
    with pytest.raises(mp.SaveError, match="cut short by KeyboardInterrupt"):
        saver.wait()
    assert (mp.checkpoints(tmp_path), saver.last_step) == ([], None)
    assert_same(saver.save(1, state).result().load(), copy_of(state))
    saver.close()


@pytest.mark.parametrize("overlap", ["none", "all"])
def test_a_signals_handler_can_save_while_the_loop_waits_for_the_copy(
    tmp_path, small_chunks, monkeypatch, overlap
):
    def signal_in_mid_copy(address, source, start, size):
        if start > 5 * CHUNK and not signalled:
            signalled.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            wait_until(lambda: handled)
        copy(address, source, start, size)

    def save_again(*_):
        handled.append(True)
        saver.save(2, state).result()

    state, signalled, handled, copy = {"model": wide()["model"][2]}, [], [], raw.copy_to_host
    state["optimizer"] = torch.optim.SGD(state["model"].parameters())
    state["optimizer"].zero_grad()
    monkeypatch.setattr(raw, "copy_to_host", signal_in_mid_copy)
    before = signal.signal(signal.SIGUSR1, save_again)
    try:
        with mp.Checkpointer(quick(tmp_path), memory=1, overlap=overlap) as saver:
            saver.resume(state)
            state["optimizer"].step()
            saver.save(1, state)
            state["optimizer"].step()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same([c.load() for c in mp.checkpoints(tmp_path)], [copy_of(state)] * 2)


def test_by_default_a_save_takes_no_more_than_the_machine_can_spare(
    tmp_path, small_chunks, monkeypatch
):
    monkeypatch.setattr(staging, "available_bytes", lambda: 12 * CHUNK)
    state = wide()
    with mp.Checkpointer(quick(tmp_path)) as saver:
        assert_same(saver.save(1, state).result().load(), copy_of(state))
        assert saver._writer._pipeline.buffer.size == 8 * CHUNK
        monkeypatch.setattr(staging, "available_bytes", lambda: 1 << 30)
        assert saver.save(2, train(state)).result().nbytes <= saver._writer._pipeline.buffer.size


@pytest.mark.slow
def test_a_state_is_saved_where_the_kernel_would_refuse_a_copy_of_it(tmp_path):
    script = """
import re, resource, sys, torch, milepost as mp
state = {"weights": torch.ones(100_000_000)}
with mp.Checkpointer(sys.argv[1]) as saver:
    saver.save(0, {"weights": torch.ones(20_000_000)}).result()  # Each thread takes an arena.
    used = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (used + 300_000_000, resource.RLIM_INFINITY))
    print(saver.save(1, state).result().nbytes)
"""
    printed, _ = python(script, tmp_path).communicate(timeout=PATIENCE)
    assert int(printed) == 400_000_000 + 4096


@pytest.mark.parametrize("memory", [0, -1, 1.5, "1GB"])
def test_memory_is_a_number_of_bytes(tmp_path, memory):
    with pytest.raises(mp.UsageError, match="memory must be a whole number"):
        mp.Checkpointer(tmp_path, memory=memory)
