"""A GPU's side of a save, with a device whose copies run as late as CUDA's rules would allow."""

import threading
from collections import deque

import pytest
import torch
import torch.distributed as dist
from torch import nn

import milepost as mp
from milepost.checkpoint.save.devices import Devices, clones_in, room_beside_training
from milepost.storage.local_files import LocalWriter
from milepost.tensors import fingerprints
from tests.checkpoint.disks import StallingDisk, quick
from tests.checkpoint.support import assert_same, copy_of, fine_tuning, steps_in, train, training
from tests.ranks import run_ranks
from tests.waiting import wait_until

CHUNK, GIB = 8192, 1 << 30


class LateDevice:
    def __init__(self):
        self.spare, self.refuses = 0, False
        self.cloned, self.queued, self.longest_queue, self.held_for = [], 0, 0, 0
        self._queue, self._lock = deque(), threading.RLock()

    def spare_bytes(self):
        return self.spare

    def set_aside(self, tensors):
        if self.refuses:
            raise torch.OutOfMemoryError
        self.cloned = tensors
        return clones_in(
            torch.empty(min(self.spare, 1 << 21) // 512 * 512, dtype=torch.uint8), tensors
        )

    def begin(self, buffer):
        self.queued = self.longest_queue = self.held_for = 0

    def queue(self, copies):
        with self._lock:
            self._queue.append(copies)
            self.queued += 1
            self.longest_queue = max(self.longest_queue, len(self._queue))
        return lambda: self._run(lambda: any(copies is waiting for waiting in self._queue))

    def hold_training(self):
        self.held_for += self._run(lambda: self._queue)

    def drain(self):
        self._run(lambda: self._queue)

    def _run(self, is_needed):
        count = 0
        with self._lock:
            while is_needed():
                for copy in self._queue.popleft():
                    copy.begin()
                count += 1
        return count


@pytest.fixture
def device(monkeypatch):
    device = LateDevice()
    monkeypatch.setattr(LocalWriter, "chunk_size", CHUNK)
    # An optimizer's step counts stay on the host, as they do beside a real GPU.
    monkeypatch.setattr(
        Devices, "of", lambda _, tensors: [device if t.ndim else None for t in tensors]
    )
    return device


def wide():
    model = nn.Sequential(nn.Linear(3, 200), nn.Linear(200, 200), nn.Linear(200, 100))
    return train(training(model=model))


def warmed_up(root, state, **options):
    saver = mp.Checkpointer(root, **options)
    saver.save(0, state).result()
    train(state)
    return saver


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
@pytest.mark.parametrize("memory", [None, 3 * CHUNK])
@pytest.mark.parametrize("spare", [0, 200_000, GIB])
def test_the_training_never_overtakes_a_copy(tmp_path, device, overlap, memory, spare):
    state, saved, device.spare = wide(), [], spare
    with mp.Checkpointer(quick(tmp_path), overlap=overlap, memory=memory) as saver:
        for step in range(3):
            saved.append((copy_of(train(state)), saver.save(step, state)))
        train(state)
    for expected, future in saved:
        assert_same(future.result().load(), expected)
    assert bool(device.cloned) == bool(spare)


@pytest.mark.parametrize("element", [0, 16_384, -1])
def test_one_element_that_is_written_before_its_copy_fails_the_save(tmp_path, device, element):
    state, disk = wide(), StallingDisk()
    moment = state["optimizer"].state[state["model"][1].weight]["exp_avg_sq"]
    ring = 35 * CHUNK  # The weights fit, and that moment has to wait for the disk.
    with warmed_up(disk.at(tmp_path), state, overlap="optimizer", memory=ring) as saver:
        disk.stall()
        saver.save(1, state)
        moment.data.view(-1)[element] += 1
        disk.release()
        with pytest.raises(mp.SaveError, match=r"model\.1\.weight\.exp_avg_sq was written"):
            saver.wait()
        assert steps_in(tmp_path) == [0]
        assert_same(saver.save(1, state).result().load(), copy_of(state))


def test_a_device_without_room_for_the_check_copies_at_once(tmp_path, device, monkeypatch):
    def no_room(tensor):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(fingerprints, "_row_sums", no_room)
    state = wide()
    with warmed_up(quick(tmp_path), state, overlap="all") as saver:
        expected, future = copy_of(state), saver.save(1, state)
        state["model"][1].weight.data.zero_()
    assert_same(future.result().load(), expected)


def test_a_snapshot_in_spare_memory_frees_the_training_from_the_ring_and_the_disk(tmp_path, device):
    state, disk, device.spare = wide(), StallingDisk(), GIB
    weights = {"model": state["model"]}
    with mp.Checkpointer(disk.at(tmp_path), memory=4 * CHUNK) as saver:
        saver.save(0, weights).result()
        assert device.cloned == []  # Before that, the training may not have shown its peak.
        expected = copy_of(train(state)["model"])
        disk.stall()
        future = saver.save(1, weights)
        train(state, 2)
        wait_until(lambda: device.queued == 4)
        assert (device.held_for, future.done()) == (0, False)
        disk.release()
    assert_same(future.result().load()["model"], expected)


def test_the_background_keeps_two_chunks_in_the_queue(tmp_path, device):
    state = wide()
    with warmed_up(quick(tmp_path), state, overlap="all") as saver:
        saver.save(1, state).result()
    assert device.queued > 80
    assert device.longest_queue <= 2


def test_spare_memory_goes_first_to_what_the_training_would_wait_for_first(tmp_path, device):
    state = wide()
    state = {"optimizer": state["optimizer"], "model": state["model"]}
    with warmed_up(quick(tmp_path), state, overlap="optimizer") as saver:
        weights = list(state["model"].parameters())
        device.spare = sum(weight.nbytes + -weight.nbytes % 512 for weight in weights)
        saver.save(1, state)
    assert [t.data_ptr() for t in device.cloned] == [weight.data_ptr() for weight in weights]


def test_clones_of_any_type_and_layout_lie_apart_in_one_block():
    values = torch.randn(5, 7)
    tensors = [
        values.t(),
        values.bfloat16(),
        (values > 0)[:, 1],
        values.cdouble().conj(),
        values[0, 0],
    ]
    tensors.append(nn.Parameter(values))
    clones = clones_in(torch.empty(4096, dtype=torch.uint8), tensors)
    assert_same(clones, [tensor.detach() for tensor in tensors])
    assert not any(clone.requires_grad for clone in clones)


def test_a_save_falls_back_where_the_spare_memory_is_refused(tmp_path, device):
    state, device.spare, device.refuses = wide(), GIB, True
    with warmed_up(quick(tmp_path), state) as saver:
        expected, future = copy_of(state), saver.save(1, state)
        train(state)
    assert device.held_for > 80
    assert_same(future.result().load(), expected)


@pytest.mark.parametrize(
    ("free", "allowed", "reserved", "peak", "room"),
    [
        (50, 80, 30, 30, 42),
        (70, 80, 10, 60, 12),
        (10, 80, 30, 30, 2),
        (50, 40, 30, 30, 6),
        (1, 16, 14, 14, 0),
    ],
    ids=["steady", "cache emptied", "another process", "a share of the card", "full"],
)
def test_the_trainings_peak_and_a_margin_are_left_free(free, allowed, reserved, peak, room):
    figures = {"free": free, "allowed": allowed, "reserved": reserved, "peak": peak}
    assert room_beside_training(**{name: n * GIB for name, n in figures.items()}) == room * GIB


@pytest.mark.parametrize(("reserved", "room"), [(72, 30), (73, 0)])
def test_the_last_saves_block_is_reused_until_the_training_grows_into_the_margin(reserved, room):
    figures = {"free": 80 - reserved, "allowed": 80, "reserved": reserved, "peak": reserved}
    figures["cached"] = 30
    assert room_beside_training(**{name: n * GIB for name, n in figures.items()}) == room * GIB


def save_after_disagreeing(directory):
    """The ranks plan differently, so each takes its snapshot again, with another layout."""
    device = LateDevice()
    device.hold_training = lambda: None  # As on a GPU, where the host doesn't wait.
    Devices.of = lambda _, tensors: [device if t.ndim else None for t in tensors]
    Devices.drain = lambda _: device.drain()
    torch.manual_seed(0)
    state = train(fine_tuning())
    with mp.Checkpointer(quick(directory)) as saver:
        saver._pipeline._grouping.takes_hints = dist.get_rank() == 1
        assert_same(saver.save(0, state).result().load(), copy_of(state))


def test_a_snapshot_that_is_taken_again_is_not_overwritten_by_the_first(tmp_path):
    assert run_ranks(2, save_after_disagreeing, tmp_path) == [None, None]
