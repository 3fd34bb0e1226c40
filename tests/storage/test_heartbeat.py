import errno
import itertools
import os
import subprocess
import sys
import threading

import pytest

from milepost.errors import UsageError
from milepost.storage import heartbeat, locate
from tests.waiting import wait_until


def test_the_record_is_rewritten_through_failures_until_stopped(tmp_path):
    beats = itertools.count()

    def describe():
        if (number := next(beats)) == 1:
            raise OSError(errno.ENOSPC, "Full")
        return {"beat": number}

    location = locate(tmp_path / "status.json")
    threads = set(threading.enumerate())
    pulse = heartbeat.Heartbeat(location, describe, period=0.01)
    pulse.start()
    assert heartbeat.is_alive(location.read_record())
    wait_until(lambda: location.read_record()["beat"] >= 2)
    pulse.stop()
    assert set(threading.enumerate()) <= threads


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere only the expiry tells.")
def test_a_process_here_counts_as_dead_at_once_and_one_elsewhere_on_expiry():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        record = heartbeat.stamp() | {"pid": child.pid}
        assert heartbeat.is_alive(record)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not heartbeat.is_alive(record), "A zombie isn't alive."
    assert not heartbeat.is_alive(record)
    assert heartbeat.is_alive(record | {"machine": "another"})
    assert not heartbeat.is_alive(record | {"machine": "another", "expires": record["time"]})


@pytest.mark.parametrize("record", [None, {}, {"expires": "soon"}, {"expires": float("nan")}])
def test_a_torn_record_is_not_alive(record):
    assert not heartbeat.is_alive(record)


@pytest.mark.parametrize(("text", "expected"), [("", (5, 60)), ("2", (2, 24)), ("1,9", (1, 9))])
def test_the_environment_sets_the_timing(monkeypatch, text, expected):
    monkeypatch.setenv(heartbeat.TIMING_VARIABLE, text)
    assert heartbeat.timing() == expected
    record = heartbeat.stamp()
    assert record["expires"] == record["time"] + expected[1]


@pytest.mark.parametrize("text", ["fast", "0", "-1", "nan", "inf", "5,6", "1,20,3"])
def test_an_unusable_timing_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv(heartbeat.TIMING_VARIABLE, text)
    with pytest.raises(UsageError, match=heartbeat.TIMING_VARIABLE):
        heartbeat.timing()


def test_a_heartbeat_that_was_stopped_can_start_again(tmp_path):
    file = locate(tmp_path / "beat.json")
    beating = heartbeat.Heartbeat(file, period=0.01)
    for _ in range(2):
        beating.start()
        file.remove()
        wait_until(file.exists)
        beating.stop()
