"""What streams and events mean: which work is known to come before which.

Each stream has a vector clock, which says how much of every stream's work it has waited for. Two
accesses to the same bytes, of which one writes, are a race unless one's clock includes the other.

The device is as slow as it may be. Nothing counts as finished until the host has waited for it, and
a copy to the host arrives only then. So a missing wait shows every time, and not by luck.
"""

import inspect
import os
import threading
import time
import traceback
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

from tests.simulated_gpu.native import Request

LAUNCH_QUEUE = 1024
"""How many unfinished copies a stream holds before the host has to wait, as on a GPU."""
_LONGEST_LAG = 0.5
"""For how many seconds of the process's CPU time a background thread's wait may be drawn out."""

REMOVED_WAIT_VARIABLE = "MILEPOST_SIMULATED_GPU_WITHOUT_WAIT"
"""Names a line of Milepost, as `FOLDER/FILE.py:12`, whose waits are to have no effect."""
_WAITS = {Request.BLOCK, Request.WAIT_FOR_EVENT, Request.WAIT_FOR_STREAM, Request.WAIT_FOR_DEVICE}


class RaceError(RuntimeError):
    """On a GPU, the result would depend on timing."""


class Span(NamedTuple):
    """Bytes within the allocation at `base`. All host memory has the base 0."""

    base: int
    start: int
    stop: int


class Stream:
    def __init__(self, number, device):
        self.number, self.device = number, device
        self.clock = {number: 0}
        self.endings = deque()
        """For work that has an effect on the host: its tick, and what happens when it ends."""
        self.holding = deque()
        """Endings that have been delivered early. torch keeps their memory until they are over."""


class Timeline:
    def __init__(self):
        self.races = []
        """All that were raised, since the code under test may have caught one."""
        self.forbids_waiting = False
        self.allows_races = False
        self._streams = [Stream(0, 0), Stream(1, 1)]
        self._events = [None]
        self._finished = {}
        self._queried = set()
        self._accesses = defaultdict(lambda: defaultdict(dict))
        self._lock = threading.RLock()
        self._lagging = set()

    def answer(self, request, first, second):
        """Serves the C++ side. An answer of -1 makes it raise."""
        removed = request in _WAITS and os.environ.get(REMOVED_WAIT_VARIABLE)
        if removed and removed in _running_lines():
            return 0
        match request:
            case Request.NEW_STREAM:
                with self._lock:
                    self._streams.append(Stream(len(self._streams), first))
                    return len(self._streams) - 1
            case Request.RECORD:
                with self._lock:
                    self._events.append(self._clock_of(first))
                    return len(self._events) - 1
            case Request.BLOCK:
                with self._lock:
                    _merge(self._streams[second].clock, self._events[first])
                return 0
            case Request.QUERY_EVENT:
                return self._query(self._events[first])
            case Request.QUERY_STREAM:
                return self._query(self._clock_of(first))
            case Request.WAIT_FOR_EVENT:
                clocks = [self._events[first]]
            case Request.WAIT_FOR_STREAM:
                clocks = [self._clock_of(first)]
            case _:
                clocks = [self._clock_of(s.number) for s in self._streams if s.device == first]
        return 0 if all(map(self._wait, clocks)) else -1

    def launch(self, number, name, reads=(), writes=(), at_end=None):
        """Queues work on a stream. `at_end` is called once the host has waited for it."""
        with self._lock:
            stream = self._streams[number]
            _merge(stream.clock, self._finished)
            tick = stream.clock[number] = stream.clock[number] + 1
            for is_write, spans in ((False, reads), (True, writes)):
                for span in spans:
                    self._check(stream, name, span, is_write)
                    self._accesses[span.base][number][span, is_write] = tick, name
            if at_end:
                stream.endings.append((tick, at_end))
                if len(stream.endings) > LAUNCH_QUEUE:
                    self._finish({number: stream.endings[0][0]})

    def order(self, later, earlier):
        """Makes one stream wait for what another has queued."""
        with self._lock:
            _merge(self._streams[later].clock, self._streams[earlier].clock)

    def wait_for_stream(self, number):
        if not self._wait(self._clock_of(number)):
            raise RuntimeError("called a synchronizing CUDA operation")

    def deliver_to(self, number):
        """Lets a stream that is about to read host memory see the copies that it has waited for."""
        with self._lock:
            self._end(self._streams[number].clock)

    def report(self, text):
        self.races.append(error := RaceError(text))
        return error

    def _clock_of(self, number):
        with self._lock:
            return self._streams[number].clock.copy()

    def _check(self, stream, name, span, is_write):
        if self.allows_races:
            return
        for number, accesses in self._accesses[span.base].items():
            if number == stream.number:
                continue
            for (other, wrote), (tick, other_name) in list(accesses.items()):
                overlaps = span.start < other.stop and other.start < span.stop
                if tick <= self._finished.get(number, 0):
                    del accesses[other, wrote]
                elif overlaps and (is_write or wrote) and tick > stream.clock.get(number, 0):
                    raise self.report(
                        f"{name} {'writes' if is_write else 'reads'} on stream {stream.number} "
                        f"what {other_name} {'writes' if wrote else 'reads'} on stream {number}, "
                        "and hasn't waited for it."
                    )

    def _is_finished(self, clock):
        return all(tick <= self._finished.get(number, 0) for number, tick in clock.items())

    def _query(self, clock):
        """Work is unfinished at the first look and finished at the second, so that polling ends."""
        with self._lock:
            if (key := tuple(clock.items())) in self._queried:
                self._finish(clock)
            self._queried.add(key)
            return self._is_finished(clock)

    def _wait(self, clock):
        """False where the main thread mustn't wait."""
        if threading.current_thread() is threading.main_thread():
            if self.forbids_waiting:
                return False
        else:
            self._lag(clock)
        with self._lock:
            self._finish(clock)
        return True

    def _lag(self, clock):
        """Returns once no other thread can get on without the device, or they have run for long.

        Otherwise a background thread's wait could end early, and hide one that the training lacks.
        """
        self._lagging.add(own := threading.get_native_id())
        started, earlier = time.process_time(), None
        while not self._is_finished(clock) and time.process_time() - started < _LONGEST_LAG:
            others = {thread.native_id for thread in threading.enumerate()} - self._lagging
            activity = {thread: _activity_of(thread) for thread in others}
            if activity == earlier and "busy" not in activity.values():
                break
            earlier = activity
            time.sleep(0.008)  # A thread that only waits for the GIL wakes every 5 ms.
        self._lagging.discard(own)

    def _finish(self, clock):
        _merge(self._finished, clock)
        self._end(clock)
        # Host memory has no owner whose next use would clear these.
        for number, accesses in self._accesses[0].items():
            for access, (tick, _) in list(accesses.items()):
                if tick <= self._finished.get(number, 0):
                    del accesses[access]

    def _end(self, clock):
        for number, tick in clock.items():
            endings, holding = self._streams[number].endings, self._streams[number].holding
            while endings and endings[0][0] <= tick:
                holding.append(ending := endings.popleft())
                ending[1]()
            while holding and holding[0][0] <= self._finished.get(number, 0):
                holding.popleft()


def _running_lines():
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        _, found, file = frame.f_code.co_filename.rpartition("/src/milepost/")
        if found:
            yield f"{file}:{line}"


def _activity_of(thread):
    """Either "busy", or what stays the same for as long as the thread sleeps."""
    try:
        status = Path(f"/proc/self/task/{thread}/status").read_text()
    except OSError:
        return "ended"
    return status.partition("voluntary_ctxt_switches")[2] if "S (sleeping)" in status else "busy"


def _merge(clock, other):
    for number, tick in other.items():
        if tick > clock.get(number, 0):
            clock[number] = tick


timeline = Timeline()
