import errno
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from milepost.storage import deadlines, locate, retry
from tests.waiting import PATIENCE


def test_a_hung_write_fails_and_cannot_land_on_top_of_a_later_one(monkeypatch):
    answering, written = threading.Event(), []

    class Hanging(MemoryFileSystem):
        def pipe_file(self, path, value, **_):
            if value == b"old":
                answering.wait(PATIENCE)
            written.append(value)

    fsspec.register_implementation("hanging", Hanging, clobber=True)
    file = locate("hanging://bucket/a")
    file.write(b"first")
    with monkeypatch.context() as patch:
        patch.setattr(deadlines, "REQUEST_SECONDS", 0.1)
        patch.setattr(retry, "ATTEMPTS", 1)
        for data in (b"old", b"refused"):
            with pytest.raises(OSError, match="hanging://bucket/a: It gave no answer") as caught:
                file.write(data)
            assert caught.value.errno == errno.EIO
    answering.set()
    file.write(b"new")
    assert written == [b"first", b"old", b"new"]


def test_a_call_that_makes_progress_has_its_time_anew(monkeypatch):
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(deadlines, "time", clock)

    def work():
        for _ in range(10):
            clock.now += 0.009
            deadlines.note_progress()
            threading.Event().wait(0.02)
        return "done"

    assert deadlines.within(0.01, "subject", work) == "done"
