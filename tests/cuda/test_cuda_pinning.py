"""Saves and restores through pinned memory."""

import weakref
from contextlib import suppress

import pytest
import torch

import milepost as mp
from milepost.checkpoint.format.chunks import address_of, allocate
from milepost.checkpoint.load import tensor_reader
from milepost.checkpoint.load.tensor_reader import PinnedScratch
from milepost.device import cuda
from milepost.storage import ALIGNMENT
from milepost.storage.local import LocalLocation
from milepost.storage.local_files import LocalWriter
from tests.checkpoint.disks import WatchedDisk, quick
from tests.checkpoint.support import assert_same, file_of, flip, save

STATE = {"weights": torch.arange(40.0 * ALIGNMENT).view(160, -1)}


class Runtime:
    """Notes what CUDA is asked to pin."""

    def __init__(self, real):
        self.pinned, self.calls, self.refuses, self._real = {}, 0, False, real

    def cudaHostRegister(self, address, size, flags):
        self.calls += 1
        error = self._real.cudaHostRegister(address, size, 1 << 20 if self.refuses else flags)
        if not int(error):
            self.pinned[address] = size
        return error

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return self._real.cudaHostUnregister(address)


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime(torch.cuda.cudart())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(tensor_reader, "_LEAST_PINNED_BYTES", 0)
    monkeypatch.setattr(LocalWriter, "chunk_size", 4 * ALIGNMENT)
    return runtime


def restored(checkpoint):
    live = {"weights": torch.zeros_like(STATE["weights"], device="cuda")}
    checkpoint.restore(live)
    return live


@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_chunk_passes_through_a_few_pinned_ones(
    tmp_path, runtime, monkeypatch, is_transposed
):
    monkeypatch.setattr(tensor_reader, "_STAGING_BYTES", 32 * ALIGNMENT)
    path, in_pinned = save(quick(tmp_path), STATE).path, []

    def note(operation, _, buffer=None, *__):
        if operation == "read":
            in_pinned.append(address_of(buffer) in runtime.pinned)

    live = torch.zeros(ALIGNMENT // 4, 160, device="cuda").T
    live = live if is_transposed else live.contiguous()
    mp.Checkpoint(WatchedDisk(note).at(path)).restore({"weights": live})
    assert_same(live, STATE["weights"])
    assert sum(in_pinned) >= 41
    assert 0 < runtime.calls <= LocalLocation.parallelism
    assert runtime.pinned == {}


def test_damage_leaves_nothing_pinned(tmp_path, runtime):
    checkpoint = save(quick(tmp_path), STATE)
    flip(file_of(checkpoint, "weights"))
    with pytest.raises(mp.DamagedError):
        restored(checkpoint)
    assert runtime.calls and runtime.pinned == {}


def test_memory_that_is_dropped_leaves_no_address_pinned(tmp_path, runtime):
    """CUDA would send a later save's copies to the old pages, and that save would hold zeros."""
    with PinnedScratch(torch.device("cuda", 0)).lent(2 * ALIGNMENT):
        assert runtime.pinned
    assert runtime.pinned == {}
    state = {"weights": torch.ones(ALIGNMENT // 4, device="cuda")}
    assert save(quick(tmp_path), state).load()["weights"].all()


def test_an_interrupt_at_the_end_of_pinning_leaves_no_address_pinned(runtime, monkeypatch):
    def interrupted(*arguments, register=runtime.cudaHostRegister):
        register(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(runtime, "cudaHostRegister", interrupted)
    with suppress(KeyboardInterrupt):
        cuda.Pin(allocate(ALIGNMENT), torch.device("cuda", 0))
    assert runtime.calls == 1 and runtime.pinned == {}


def test_memory_that_cannot_be_unpinned_stays_mapped(runtime, monkeypatch):
    memory = allocate(ALIGNMENT)
    address, mapped = address_of(memory), weakref.ref(memory)
    pin = cuda.Pin(memory, torch.device("cuda", 0))
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "cudaHostUnregister", lambda _: 1)
        del pin, memory
    assert mapped() is not None and address in runtime.pinned


def test_a_refusal_to_pin_only_costs_time(tmp_path, runtime):
    runtime.refuses = True
    assert_same(restored(save(quick(tmp_path), STATE)), STATE)
    assert runtime.calls


def test_a_chunk_that_is_too_small_is_unpinned_and_replaced(runtime):
    scratch = PinnedScratch(torch.device("cuda", 0))
    for size in (ALIGNMENT, 2 * ALIGNMENT, ALIGNMENT):
        with scratch.lent(size) as memory:
            assert runtime.pinned == {address_of(memory): len(memory)} and len(memory) >= size
    assert runtime.calls == 2
