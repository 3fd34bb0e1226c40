import itertools
import json
import threading
import time

import pytest

import milepost as mp
from milepost.checkpoint.directory.leases import Lease
from milepost.checkpoint.directory.removal import tidy, unpublish
from tests.checkpoint.disks import WatchedDisk, quick
from tests.checkpoint.support import (
    litter_in,
    number_in,
    numbered,
    python,
    save,
    save_steps,
    steps_in,
)
from tests.waiting import PATIENCE

ONE = mp.Keep(last=1)


def test_a_slow_readers_checkpoint_outlives_a_fast_trainer_until_it_is_let_go(tmp_path):
    with mp.Checkpointer(tmp_path, keep=ONE, background=False) as saver:
        saver.save(1, numbered(1))
        for checkpoint in mp.watch(tmp_path, once=True):
            for step in (2, 3, 4):
                saver.save(step, numbered(step))
            assert (steps_in(tmp_path), number_in(checkpoint)) == ([1, 4], 1)
        saver.save(5, numbered(5))
        assert (steps_in(tmp_path), litter_in(tmp_path)) == ([5], [])


def test_a_reader_keeps_its_bytes_when_the_step_is_saved_again(tmp_path):
    save(tmp_path, numbered(10))
    for checkpoint in mp.watch(tmp_path, once=True):
        assert number_in(save(tmp_path, numbered(11))) == 11
        assert number_in(checkpoint) == 10
    assert litter_in(tmp_path) == []


READER = """
import sys, milepost
for checkpoint in milepost.watch(sys.argv[1]):
    print(checkpoint.step, flush=True)
    input()
"""


def test_a_killed_readers_lease_holds_nothing(tmp_path):
    save(tmp_path, numbered(1))
    with python(READER, tmp_path) as reader:
        assert reader.stdout.readline() == "1\n"
        save_steps(tmp_path, [2], keep=ONE)
        assert steps_in(tmp_path) == [1, 2]
        reader.kill()
    save_steps(tmp_path, [3], keep=ONE)
    assert (steps_in(tmp_path), litter_in(tmp_path)) == ([3], [])


@pytest.mark.parametrize(("seconds_left", "expected"), [(3600, [1, 2]), (-1, [2])])
def test_a_lease_from_another_machine_holds_until_it_expires(tmp_path, seconds_left, expected):
    checkpoint = save(tmp_path, numbered(1))
    record = {"machine": "elsewhere", "pid": 1, "expires": time.time() + seconds_left}
    (checkpoint.path / f"lease.{checkpoint.save_id}.abc.json").write_text(json.dumps(record))
    save_steps(tmp_path, [2], keep=ONE)
    assert steps_in(tmp_path) == expected


class Race:
    """A reader makes `head_start` operations, then the deleter `reply`, and then both run on.

    The reader has the right of way from there, unless it is waiting for the deleter's decision.
    """

    def __init__(self, head_start, reply):
        self._left = {"reader": head_start, "deleter": reply}
        self._paused = {side: threading.Event() for side in self._left}
        self.cut_short = set()
        self._decided = threading.Event()

    def run(self, side, action):
        def before(operation, path, *arguments):
            if side == "deleter":
                assert self._paused["reader"].wait(PATIENCE)
            self._left[side] -= 1
            if self._left[side] == -1:
                self.cut_short.add(side)
                self._paused[side].set()
                awaited = self._paused["deleter"] if side == "reader" else self._decided
                assert awaited.wait(PATIENCE)
            elif side == "reader" and self._left[side] < -20:
                self._decided.set()

        try:
            return action(WatchedDisk(before))
        finally:
            self._paused[side].set()
            if side == "reader":
                self._decided.set()


def test_however_a_lease_and_a_deletion_interleave_exactly_one_side_prevails(tmp_path, monkeypatch):
    monkeypatch.setattr(type(quick(tmp_path)), "poll_seconds", 0)
    outcomes = set()
    with mp.Checkpointer(quick(tmp_path), background=False) as saver:
        for head_start in itertools.count():
            for reply in itertools.count():
                race = Race(head_start, reply)
                outcomes.add(contest(race, saver.save(1, numbered(1)).result()))
                if "deleter" not in race.cut_short:
                    break
            if "reader" not in race.cut_short:
                break
    assert outcomes == {"held", "deleted"}


def contest(race, checkpoint):
    def delete(disk):
        unpublish(disk.at(checkpoint.path), checkpoint.save_id)
        tidy(disk.at(checkpoint.path))

    def read(disk):
        lease = Lease(mp.Checkpoint.of(disk.at(checkpoint.path), checkpoint.manifest))
        return lease if lease.acquire() else None

    deleter = threading.Thread(target=race.run, args=["deleter", delete])
    deleter.start()
    lease = race.run("reader", read)
    deleter.join()
    assert checkpoint.is_current() == bool(lease)
    if not lease:
        return "deleted"
    checkpoint.verify()
    lease.release()
    return "held"


def test_a_score_survives_the_writer_clearing_partial_files_under_it(tmp_path):
    folder, cleared = save(tmp_path, numbered(1)).location, []

    def clear_once(operation, path, *arguments):
        if operation == "rename" and not cleared:
            cleared.append(folder.clear_partial_writes())

    mp.Checkpoint(WatchedDisk(clear_once).at(folder.path)).record("eval", {"loss": 1})
    assert cleared and mp.Checkpoint(folder).scores == {"eval/loss": 1}
