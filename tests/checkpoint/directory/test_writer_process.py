"""The lock, and writers that end without closing."""

import os
import shutil

import pytest

import milepost as mp
from milepost.checkpoint.directory import writer_status
from milepost.storage import locate
from tests.checkpoint.support import litter_in, number_in, numbered, python, resume, save, steps_in

STALLED_WRITER = """
import sys, milepost as mp
from tests.checkpoint.disks import StallingDisk
from tests.checkpoint.support import numbered

disk = StallingDisk(lambda operation, path: operation == "fsync" and path.endswith(".safetensors"))
saver = mp.Checkpointer(disk.at(sys.argv[1]), keep=mp.Keep(last=1), label="first")
saver.save(1, numbered(1)).result()
disk.stall()
saver.save(2, numbered(2))
disk.wait_until_stalled()
print("stalled", flush=True)
input()
"""


def test_a_writer_killed_in_its_second_save_leaves_the_first_and_no_lock(tmp_path):
    with python(STALLED_WRITER, tmp_path) as writer:
        assert writer.stdout.readline() == "stalled\n"
        with pytest.raises(mp.LockedError, match=rf"process {writer.pid} on .* \(first\)"):
            mp.Checkpointer(tmp_path)
        writer.kill()
    with pytest.raises(mp.MilepostError, match=rf"process {writer.pid} .* has died"):
        list(mp.watch(tmp_path, timeout=0.01))
    assert steps_in(tmp_path) == [1] and litter_in(tmp_path)
    assert resume(tmp_path, numbered(0)) == 1
    assert litter_in(tmp_path) == []


CARELESS_WRITER = """
import sys, threading, milepost as mp
from tests.checkpoint.disks import WatchedDisk
from tests.checkpoint.support import numbered

def wait_for_exit(operation, path, *arguments):
    if "ckpt-" in path:
        threading.main_thread().join()

saver = mp.Checkpointer(WatchedDisk(wait_for_exit).at(sys.argv[1]))
saver.save(1, numbered(1))
"""


def test_a_program_that_ends_without_closing_still_gets_its_last_checkpoint(tmp_path):
    python(CARELESS_WRITER, tmp_path).communicate()
    assert [number_in(checkpoint) for checkpoint in mp.watch(tmp_path, timeout=0.01)] == [1]


def test_a_second_writer_in_the_same_process_is_refused_and_disturbs_nothing(tmp_path):
    with mp.Checkpointer(tmp_path) as first:
        with pytest.raises(mp.LockedError, match=f"process {os.getpid()}"):
            mp.Checkpointer(tmp_path)
        assert writer_status.writer_state(writer_status.read_status(locate(tmp_path))) == "running"
        first.save(1, numbered(1))
    assert resume(tmp_path, numbered(0)) == 1


def test_a_checkpointer_that_is_dropped_frees_its_directory(tmp_path):
    mp.Checkpointer(tmp_path)
    assert save(tmp_path, numbered(1)).step == 1


def test_a_writer_whose_directory_was_replaced_cannot_write_into_the_new_one(tmp_path):
    directory = tmp_path / "ckpts"
    with pytest.raises(mp.LockedError, match="moved or deleted"), mp.Checkpointer(directory) as old:
        shutil.rmtree(directory)
        save(directory, numbered(1))
        old.save(1, numbered(666))
    assert [number_in(checkpoint) for checkpoint in mp.watch(directory, timeout=0.01)] == [1]
