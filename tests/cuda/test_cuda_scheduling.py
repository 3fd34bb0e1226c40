"""The order of a save's copies, with chunks so small that a little state has many."""

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.save import device_copies, snapshot
from milepost.device.cuda import CopyStream
from milepost.storage.local_files import LocalWriter
from milepost.tensors import fingerprints
from tests.checkpoint.disks import StallingDisk, quick
from tests.checkpoint.support import assert_same, copy_of, save, steps_in, training
from tests.cuda.support import step as train

CHUNK, GIB = 64 << 10, 1 << 30


class Spy:
    """Sets a GPU's spare memory, and notes what a save clones and queues."""

    def __init__(self, monkeypatch):
        self.spare, self.cloned, self.queued, self.longest_queue = 0, [], 0, 0
        clones_in, queue, waited = device_copies.clones_in, CopyStream.queue, set()

        def noting_clones(block, tensors):
            self.cloned = tensors
            return clones_in(block, tensors)

        def noting_queue(stream, copies):
            wait = queue(stream, copies)
            number = self.queued = self.queued + 1
            self.longest_queue = max(self.longest_queue, number - max(waited, default=0))
            return lambda: (wait(), waited.add(number))

        self.reset = lambda: (waited.clear(), vars(self).update(queued=0, longest_queue=0))
        monkeypatch.setattr(CopyStream, "spare_bytes", lambda _: self.spare)
        monkeypatch.setattr(CopyStream, "queue", noting_queue)
        monkeypatch.setattr(device_copies, "clones_in", noting_clones)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(LocalWriter, "chunk_size", CHUNK)
    monkeypatch.setattr(snapshot, "_BATCH_BYTES", 2 * CHUNK)
    monkeypatch.setattr(snapshot, "_URGENT_BATCH_BYTES", 3 * CHUNK)
    return Spy(monkeypatch)


def wide():
    model = nn.Sequential(nn.Linear(3, 300), nn.Linear(300, 300), nn.Linear(300, 100))
    return train(training(model=model.cuda()))


def warmed_up(root, state, **options):
    saver = mp.Checkpointer(root, **options)
    saver.save(0, state).result()
    train(state)
    return saver


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
@pytest.mark.parametrize("memory", [None, 3 * CHUNK])
@pytest.mark.parametrize("spare", [0, 400_000, GIB])
def test_the_training_never_overtakes_a_copy(tmp_path, device, overlap, memory, spare):
    state, saved, device.spare = wide(), [], spare
    with mp.Checkpointer(quick(tmp_path), overlap=overlap, memory=memory) as saver:
        for step in range(3):
            saved.append((copy_of(train(state)), saver.save(step, state)))
        train(state)
    for expected, future in saved:
        assert_same(future.result().load(), expected)
    assert bool(device.cloned) == bool(spare)


@pytest.mark.usefixtures("_racing_on_purpose")
@pytest.mark.parametrize("element", [0, 16_384, -1])
def test_one_element_that_is_written_before_its_copy_fails_the_save(tmp_path, device, element):
    state, disk = wide(), StallingDisk()
    moment = state["optimizer"].state[state["model"][1].weight]["exp_avg_sq"]
    ring = 10 * CHUNK  # The weights fit, and that moment has to wait for the disk.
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

    monkeypatch.setattr(fingerprints, "_sums_of", no_room)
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
        device.reset()
        future = saver.save(1, weights)
        train(train(state))
        torch.cuda.current_stream().synchronize()
        assert device.queued <= 4 and not future.done()
        disk.release()
    assert_same(future.result().load()["model"], expected)


def test_the_background_lets_the_queue_run_empty_after_each_batch(tmp_path, device):
    state = wide()
    with warmed_up(quick(tmp_path), state, overlap="all") as saver:
        device.reset()
        saver.save(1, state).result()
    assert 6 < device.queued < 12  # There are two dozen chunks.
    assert device.longest_queue == 1


def test_only_a_dense_tensors_chunks_are_copied_as_one(tmp_path, device, monkeypatch):
    sizes, begin = {}, snapshot.begin_copy

    def noting(target, source, start):
        sizes.setdefault(source.is_contiguous(), []).append(len(target))
        begin(target, source, start)

    monkeypatch.setattr(snapshot, "begin_copy", noting)
    dense = torch.randn(300, 300, device="cuda")
    state = {"both": {"dense": dense, "strided": dense.clone().t()}}
    assert_same(save(quick(tmp_path), state).load(), state)
    assert (max(sizes[True]) > CHUNK, max(sizes[False])) == (True, CHUNK)


def test_spare_memory_goes_first_to_what_the_training_would_wait_for_first(tmp_path, device):
    state = wide()
    state = {"optimizer": state["optimizer"], "model": state["model"]}
    with warmed_up(quick(tmp_path), state, overlap="optimizer") as saver:
        weights = list(state["model"].parameters())
        device.spare = sum(weight.nbytes + -weight.nbytes % 512 for weight in weights)
        saver.save(1, state)
    assert [t.data_ptr() for t in device.cloned] == [weight.data_ptr() for weight in weights]


def test_a_save_falls_back_where_the_spare_memory_is_refused(tmp_path, device, monkeypatch):
    block = CopyStream.spare_block
    monkeypatch.setattr(CopyStream, "spare_block", lambda stream, _: block(stream, 1 << 50))
    state, device.spare = wide(), GIB
    with warmed_up(quick(tmp_path), state) as saver:
        expected, future = copy_of(state), saver.save(1, state)
        train(state)
    assert device.cloned == []
    assert_same(future.result().load(), expected)
