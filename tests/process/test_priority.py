import os
import subprocess
import sys
from pathlib import Path

import pytest

AUTOGROUP = Path("/proc/self/autogroup")

PROGRAM = f"""
import os
from milepost.process import priority

priority.lower(3)
print(os.nice(0), open({str(AUTOGROUP)!r}).read().split()[-1])
"""

pytestmark = pytest.mark.skipif(not AUTOGROUP.exists(), reason="This system has no autogroups.")


def niceness_after(program):
    """The process's and its session's. The session is a new one, so that this one is left alone."""
    printed = subprocess.check_output([sys.executable, "-c", program], start_new_session=True)
    return tuple(map(int, printed.split()))


def test_a_sessions_leader_lowers_its_session_too():
    expected = min(19, os.nice(0) + 3)
    assert niceness_after(PROGRAM) == (expected, expected)


def test_another_process_leaves_its_session_alone():
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {PROGRAM!r}])"
    assert niceness_after(parent) == (min(19, os.nice(0) + 3), 0)


def test_a_change_that_the_kernel_puts_off_is_tried_again():
    putting_off = """
import os

def refuse_once(*_, write=os.write):
    os.write = write
    raise BlockingIOError

os.write = refuse_once
"""
    assert niceness_after(putting_off + PROGRAM)[1] == min(19, os.nice(0) + 3)
