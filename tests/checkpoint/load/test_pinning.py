"""Restores through pinned chunks, with a stand-in for CUDA's runtime."""

from contextlib import nullcontext

import pytest
import torch

import milepost as mp
from milepost.checkpoint.format.chunks import address_of
from milepost.checkpoint.load import tensor_reader
from milepost.checkpoint.load.pinning import PinnedScratch
from milepost.storage import ALIGNMENT
from milepost.storage.local import LocalLocation
from milepost.storage.local_files import LocalWriter
from tests.checkpoint.disks import WatchedDisk, quick
from tests.checkpoint.support import assert_same, file_of, flip, save

STATE = {"weights": torch.arange(40.0 * ALIGNMENT).view(160, -1)}


class Runtime:
    def __init__(self):
        self.pinned, self.calls, self.refuses = {}, 0, False

    def cudaHostRegister(self, address, size, flags):
        self.calls += 1
        if self.refuses:
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(tensor_reader, "_scratch_for", lambda _: PinnedScratch(torch.device("cpu")))
    monkeypatch.setattr(LocalWriter, "chunk_size", 4 * ALIGNMENT)
    return runtime


@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_chunk_passes_through_a_few_pinned_ones(
    tmp_path, runtime, monkeypatch, is_transposed
):
    monkeypatch.setattr(tensor_reader, "_STAGING_BYTES", 32 * ALIGNMENT)
    path, in_pinned = save(quick(tmp_path), STATE).path, []

    def note(operation, _, buffer=None, *__):
        if operation == "read":
            in_pinned.append(address_of(buffer) in runtime.pinned)

    live = torch.zeros(ALIGNMENT // 4, 160).T if is_transposed else torch.zeros(160, ALIGNMENT // 4)
    mp.Checkpoint(WatchedDisk(note).at(path)).restore({"weights": live})
    assert_same(live, STATE["weights"])
    assert sum(in_pinned) >= 41
    assert 0 < runtime.calls <= LocalLocation.parallelism
    assert runtime.pinned == {}


def test_damage_leaves_nothing_pinned(tmp_path, runtime):
    checkpoint = save(quick(tmp_path), STATE)
    flip(file_of(checkpoint, "weights"))
    with pytest.raises(mp.DamagedError):
        checkpoint.load()
    assert runtime.calls and runtime.pinned == {}


def test_a_refusal_to_pin_only_costs_time(tmp_path, runtime):
    runtime.refuses = True
    assert_same(save(quick(tmp_path), STATE).load(), STATE)
    assert runtime.calls


def test_a_chunk_that_is_too_small_is_unpinned_and_replaced(runtime):
    scratch = PinnedScratch(torch.device("cpu"))
    for size in (ALIGNMENT, 2 * ALIGNMENT, ALIGNMENT):
        with scratch.lent(size) as memory:
            assert runtime.pinned == {address_of(memory): len(memory)} and len(memory) >= size
    assert runtime.calls == 2
