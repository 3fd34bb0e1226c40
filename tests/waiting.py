"""Waiting on a condition, which tests do in place of sleeping for a guessed time."""

import time

PATIENCE = 180
"""Seconds. Only a test that is failing waits this long."""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.005)
