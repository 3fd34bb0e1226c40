import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from botocore.exceptions import ReadTimeoutError

from milepost.errors import LockedError
from milepost.storage import heartbeat
from milepost.storage.remote import remote_lock


@pytest.fixture
def new_lock(folder, monkeypatch):
    locks = []

    def make(timing="0.05,3600"):
        monkeypatch.setenv(heartbeat.TIMING_VARIABLE, timing)
        locks.append((folder / "lock").lock())
        return locks[-1]

    yield make
    for lock in locks:
        lock.release()


@pytest.fixture
def silent(new_lock):
    """A holder that has stopped beating, as if its machine were suspended."""
    lock = new_lock("1000,4000")
    assert lock.acquire()
    return lock


@pytest.fixture
def clock(monkeypatch):
    """Moves on by `step` at each look."""
    clock = SimpleNamespace(skipped=0, step=0)

    def now():
        clock.skipped += clock.step
        return time.monotonic() + clock.skipped

    monkeypatch.setattr(remote_lock, "_now", now)
    return clock


def take_over(lock, clock):
    clock.step = 500
    assert lock.acquire()
    clock.step = 0


def test_a_silent_holder_is_waited_out_for_its_own_expiry_and_then_can_not_commit(
    clock, silent, new_lock, caplog
):
    successor = new_lock("0.05,2000")
    take_over(successor, clock)
    assert clock.skipped >= 4000
    assert caplog.text.count("Waiting") == 1
    with pytest.raises(LockedError, match="taken over by process"):
        silent.check()
    silent.release()
    successor.check()
    assert not new_lock().acquire()


def test_a_lost_lock_stays_lost_after_its_successor_has_come_and_gone(clock, silent, new_lock):
    successor = new_lock()
    take_over(successor, clock)
    successor.release()
    with pytest.raises(LockedError):
        silent.check()


def test_a_long_silence_that_nobody_used_costs_nothing(clock, silent, folder):
    clock.skipped = 10_000
    silent.check()
    assert (folder / "lock").names() == ["0000000002"]


def test_a_late_holder_loses_to_a_contender_that_is_one_request_ahead(
    clock, silent, wire, s3_client
):
    def get_there_first(operation, arguments):
        if operation == "PutObject":
            key = arguments["Key"].rpartition("/")[0] + "/0000000002"
            s3_client.put_object(Bucket=arguments["Bucket"], Key=key, Body=b'{"owner": "other"}')

    clock.skipped = 10_000
    wire.before = get_there_first
    with pytest.raises(LockedError, match="taken over"):
        silent.check()


def test_a_lock_that_can_not_be_renewed_counts_as_lost(clock, silent, wire):
    wire.before = lambda *_: wire.refusal(403, "Outage")
    with pytest.raises(OSError, match="Outage"):
        silent.check()
    clock.skipped = 2001
    with pytest.raises(LockedError, match="couldn't be renewed"):
        silent.check()


def test_a_deleted_lock_counts_as_lost(silent, folder):
    (folder / "lock" / "0000000001").remove()
    with pytest.raises(LockedError, match="deleted"):
        silent.check()


def test_a_live_holder_whose_clock_is_far_behind_keeps_the_lock(new_lock, monkeypatch):
    stamp = heartbeat.stamp() | {"time": 0, "expires": 60, "machine": "another"}
    monkeypatch.setattr(heartbeat, "stamp", lambda: stamp)
    assert new_lock().acquire()
    assert not new_lock().acquire()


def test_one_of_several_contenders_wins(new_lock):
    locks = [new_lock() for _ in range(6)]
    together = threading.Barrier(len(locks))

    def contend(lock):
        together.wait()
        return lock.acquire()

    with ThreadPoolExecutor(len(locks)) as pool:
        assert sum(pool.map(contend, locks)) == 1


def test_a_claim_whose_answer_was_lost_still_wins(new_lock, wire):
    lose = wire.once("PutObject", ReadTimeoutError(endpoint_url="here"))
    wire.after = lambda operation, request: "IfNoneMatch" in request and lose(operation, request)
    assert new_lock().acquire()
    assert sum(key.endswith("1") for name, key in wire.requests if name == "PutObject") >= 2
