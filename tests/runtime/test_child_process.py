import logging
import signal
import subprocess
import sys

import psutil
import pytest

from milepost.runtime.child_process import ChildProcess
from tests.waiting import PATIENCE, wait_until

CHILD = """
import sys, time
from milepost.log import Logger
from milepost.runtime.child_process import Parent

parent = Parent()
Logger("milepost.child").trouble("Got %s.", parent.orders["word"])
if parent.orders["word"] == "die":
    parent.die_with()
    print("Ready.", flush=True)
    time.sleep(600)
parent.wait_for_release()
parent.report(path=sys.path, input=sys.stdin.read())
"""

PARENT = """
import sys
from milepost.runtime.child_process import ChildProcess

child = ChildProcess("child", flags=["-S"], start_new_session=True)
print(child.pid, flush=True)
child.send_orders(word=sys.argv[1])
child.wait()
"""


@pytest.fixture(autouse=True)
def _importable_child(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.syspath_prepend(tmp_path)


def finished(child):
    code = child.wait(PATIENCE)
    child.close()
    return code


@pytest.mark.parametrize("flags", [[], ["-S"]])
def test_a_child_gets_its_orders_and_our_path_and_its_log_comes_back(flags, tmp_path, caplog):
    child = ChildProcess("child", flags=flags, job="helper")
    sys.path.append(tmp_path / "added later")  # Scripts often append a Path, and not a string.
    child.send_orders(word="hello")
    child.release()
    assert finished(child) == 0
    assert child.report == {"path": list(map(str, sys.path)), "input": ""}
    assert [(r.name, r.levelno, r.category, r.job, r.message) for r in caplog.records] == [
        ("milepost.child", logging.WARNING, "trouble", "helper", "Got hello.")
    ]


@pytest.mark.parametrize(("ignores", "code"), [(True, 0), (False, -signal.SIGTERM)])
def test_a_child_can_ignore_a_stop_signal_from_its_very_start(ignores, code):
    child = ChildProcess("child", ignores_stop_signals=ignores)
    child.terminate()
    child.send_orders(word="hello")
    child.release()
    assert finished(child) == code
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.parametrize("word", ["die", "wait"])
def test_a_child_ends_when_its_parent_is_killed(word):
    line = [sys.executable, "-c", PARENT, word]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert parent.stderr.readline() == f"Got {word}.\n".encode()
        assert word == "wait" or parent.stdout.readline() == b"Ready.\n"
        parent.kill()

        def has_ended():
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(has_ended)
