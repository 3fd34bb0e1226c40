import errno
import itertools
import os
import shutil
from contextlib import contextmanager

import pytest
import torch

import milepost as mp
from milepost.checkpoint import CheckpointWriter
from tests.checkpoint import disks
from tests.checkpoint.disks import FailingDisk, FillingDisk, WatchedDisk, quick
from tests.checkpoint.support import (
    assert_same,
    litter_in,
    number_in,
    numbered,
    numbered_on_a_base,
    resume,
    save,
    save_steps,
    steps_in,
)


@pytest.fixture
def no_leaked_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    yield
    assert len(os.listdir("/proc/self/fd")) <= before


@contextmanager
def hearing_of_a_disk_error():
    """Gives a list, which gets the error that ends the block."""
    heard = []
    try:
        yield heard
    except (mp.SaveError, OSError) as error:
        assert "Input/output error" in str(error)
        heard.append(str(error))


def is_harmless(operation, path):
    """Failures that the store is right to ride out."""
    synced_or_read = operation == "close" and path.endswith(".safetensors")
    only_for_a_warning = operation == "free_bytes"
    return synced_or_read or only_for_a_warning


@pytest.mark.slow
@pytest.mark.usefixtures("no_leaked_descriptors")
@pytest.mark.parametrize("for_good", [False, True], ids=["once", "for good"])
def test_whichever_operation_fails_the_caller_hears_and_earlier_saves_load(
    tmp_path, caplog, for_good
):
    save_steps(quick(tmp_path / "start"), [1])
    failed = set()
    for n in itertools.count():
        directory = shutil.copytree(tmp_path / "start", tmp_path / str(n))
        disk, newest = FailingDisk(n, for_good=for_good), 1
        caplog.clear()
        with (
            hearing_of_a_disk_error() as heard,
            CheckpointWriter(disk.at(directory), keep=mp.Keep(last=1)) as saver,
        ):
            assert saver.resume(numbered(0)) == 1
            for step, number in [(1, 2), (2, 3)]:
                saver.save(step, numbered(number)).result()
                newest = number
        if not disk.failed:
            break
        operation, path = disk.failed[0]
        failed.add(operation)
        # A deletion's mark is made empty where it can't be filled.
        rode_out_mark = not for_good and newest == 3 and path.endswith((".partial", "00000001"))
        kept_too_much = newest == 3 and "can't be deleted for now" in caplog.text
        assert heard or is_harmless(operation, path) or rode_out_mark or kept_too_much, disk.failed
        assert max(map(number_in, mp.checkpoints(directory))) >= newest
        save_steps(quick(directory), [3], keep=mp.Keep(last=1))
        assert (steps_in(directory), litter_in(directory)) == ([3], [])
        shutil.rmtree(directory)
    assert failed == set(disks.OPERATIONS) - {"link"}  # The next test has that.


@pytest.mark.slow
@pytest.mark.usefixtures("no_leaked_descriptors")
@pytest.mark.parametrize("for_good", [False, True], ids=["once", "for good"])
@pytest.mark.parametrize("last", [1, 2])
def test_whichever_operation_fails_while_files_are_shared_no_save_is_wrong(
    tmp_path, for_good, last
):
    """With `last=2`, the first save copies the steady file and the second links to it."""
    keep, failed = mp.Keep(last=last), set()
    for n in itertools.count():
        directory = tmp_path / str(n)
        save(quick(directory), numbered_on_a_base(1))  # A copy's files would have other revisions.
        disk, newest = FailingDisk(n, for_good=for_good, within="/base."), 1
        with (
            hearing_of_a_disk_error() as heard,
            mp.Checkpointer(disk.at(directory), keep=keep) as saver,
        ):
            assert saver.resume(numbered_on_a_base(0)) == 1
            for step in (2, 3):
                checkpoint = saver.save(step, numbered_on_a_base(step)).result()
                newest = step
        if not disk.failed:
            break
        failed.add(disk.failed[0][0])
        assert heard or newest == 3
        assert max(map(number_in, mp.checkpoints(directory))) >= newest
        save(quick(directory), numbered_on_a_base(4), 4, keep=mp.Keep(last=1))
        assert (list(map(number_in, mp.checkpoints(directory))), litter_in(directory)) == ([4], [])
        shutil.rmtree(directory)
    assert checkpoint.new_bytes < checkpoint.nbytes / 2
    assert {"link", "read", "stat", "unlink" if last == 1 else "write"} <= failed


def test_a_read_error_is_not_taken_for_damage(tmp_path):
    def fail_reads(operation, path, *arguments):
        if operation == "read" and "ckpt-00000002/weights" in path:
            raise disks.error(errno.EIO)

    save_steps(tmp_path, [1, 2])
    with pytest.raises(OSError, match="Input/output"):
        resume(WatchedDisk(fail_reads).at(tmp_path), numbered(0))
    assert resume(tmp_path, numbered(0)) == 2


def test_a_failed_write_raises_with_its_cause_at_the_next_save_at_wait_and_at_close(tmp_path):
    disk = FillingDisk()
    saver = mp.Checkpointer(disk.at(tmp_path))
    disk.full = True
    future = saver.save(1, numbered(1))
    for call in (future.result, lambda: saver.save(2, numbered(2)), saver.wait, saver.close):
        with pytest.raises(mp.SaveError, match=r"Step 1 wasn't saved .* disk is full") as caught:
            call()
        assert caught.value.__cause__.errno == errno.ENOSPC
    assert save(tmp_path, numbered(1)).step == 1  # The lock is free.


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_leaves_no_debris_and_the_step_can_be_saved_again(tmp_path, background):
    disk = FillingDisk()
    options = {"every": mp.Every(steps=1), "keep": mp.Keep(last=1), "background": background}
    with mp.Checkpointer(disk.at(tmp_path), **options) as saver:
        saver.save(1, numbered(1))
        saver.wait()
        disk.full = True
        for step in (1, 2):
            with pytest.raises(mp.SaveError, match="Free some space"):
                saver.save(step, numbered(7))
                saver.wait()
            assert litter_in(tmp_path) == []
            assert [number_in(checkpoint) for checkpoint in mp.checkpoints(tmp_path)] == [1]
        disk.full = False
        assert number_in(saver.maybe_save(2, numbered(2)).result()) == 2


def test_old_checkpoints_can_be_deleted_on_a_full_disk(tmp_path):
    disk = FillingDisk()

    class FillsTheDisk:
        def after_save(self, step, checkpoint):
            disk.full = True

    save_steps(tmp_path, [1])
    root = disk.at(tmp_path)
    with mp.Checkpointer(root, keep=mp.Keep(last=1), listeners=[FillsTheDisk()]) as saver:
        saver.save(2, numbered(2))
        saver.wait()
        assert (steps_in(tmp_path), litter_in(tmp_path)) == ([2], [])
        disk.full = False


@pytest.mark.parametrize(("room", "warnings"), [(3, 1), (10, 0)])
def test_too_little_room_for_the_policy_is_a_warning_at_the_first_save(
    tmp_path, caplog, room, warnings
):
    nbytes = save(tmp_path / "probe", numbered(0)).nbytes

    class SmallDisk(WatchedDisk):
        def free_bytes(self, path):
            return room * nbytes

    save_steps(SmallDisk().at(tmp_path / "ckpts"), [1, 2], keep=mp.Keep(last=10))
    assert caplog.text.count("keeping 10 checkpoints") == warnings


def test_the_loops_own_error_outranks_a_failed_save(tmp_path):
    disk = FillingDisk()
    with pytest.raises(KeyError) as caught, mp.Checkpointer(disk.at(tmp_path)) as saver:
        disk.full = True
        saver.save(1, numbered(1))
        raise KeyError
    assert "disk is full" in caught.value.__notes__[0]


@pytest.mark.parametrize("refused", ["open", "transfer", "allocate"])
def test_a_file_system_without_direct_io_or_allocation_works(tmp_path, refused):
    direct, refusals = set(), []

    def refuse():
        refusals.append(refused)
        raise disks.error(errno.EINVAL)

    class PlainDisk(WatchedDisk):
        def open(self, path, flags):
            if flags & os.O_DIRECT and refused == "open":
                refuse()
            descriptor = super().open(path, flags & ~os.O_DIRECT)
            (direct.add if flags & os.O_DIRECT else direct.discard)(descriptor)
            return descriptor

        def read(self, descriptor, buffer, offset):
            if descriptor in direct and refused == "transfer":
                refuse()
            return super().read(descriptor, buffer[:5000], offset)

        def write(self, descriptor, data, offset):
            if descriptor in direct and refused == "transfer":
                refuse()
            return super().write(descriptor, data[:5000], offset)

        def allocate(self, descriptor, size):
            if refused == "allocate":
                refuse()

    state = {"weights": torch.randn(10_001)}
    assert_same(save(PlainDisk().at(tmp_path), state).load(), state)
    assert refusals


def test_a_directory_that_is_a_file_is_refused_clearly(tmp_path):
    (tmp_path / "ckpts").write_text("notes")
    with pytest.raises(mp.SaveError, match="ckpts can't be opened for saving"):
        mp.Checkpointer(tmp_path / "ckpts")
