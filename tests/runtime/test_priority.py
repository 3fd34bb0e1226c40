import os
import subprocess
from pathlib import Path

import pytest

from milepost.launch import cores

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/self/autogroup"), reason="This system has no autogroups."
)


@pytest.fixture
def leader():
    """The id of a process in a new session, so that this one is left alone."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        yield process.pid


def niceness_of_session(pid):
    return int(Path(f"/proc/{pid}/autogroup").read_text().split()[-1])


@pytest.mark.parametrize(("own", "expected"), [(0, [10, 0]), (15, [19, 15]), (-5, [5, 0])])
def test_a_session_is_lowered_and_raised_again_within_what_anyone_may_set(
    leader, monkeypatch, own, expected
):
    monkeypatch.setattr(os, "nice", lambda _: own)
    for increment, niceness in zip([10, 0], expected, strict=True):
        cores.set_session_niceness(leader, increment)
        assert niceness_of_session(leader) == niceness


def test_a_change_that_the_kernel_puts_off_is_tried_again(leader, monkeypatch):
    def refuse_once(*_):
        monkeypatch.undo()
        raise BlockingIOError

    monkeypatch.setattr(os, "write", refuse_once)
    cores.set_session_niceness(leader, 30)
    assert niceness_of_session(leader) > 0
