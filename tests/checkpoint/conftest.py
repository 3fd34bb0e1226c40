import time
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from milepost.checkpoint import writer
from milepost.lifecycle import life_cycle, save_schedule

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def clock(monkeypatch):
    """The Checkpointer's time, which moves only when a test adds to `now`."""
    clock = SimpleNamespace(now=time.time() // 1)
    clock.time = clock.monotonic = lambda: clock.now
    for module in (writer, life_cycle, save_schedule):
        monkeypatch.setattr(module, "time", clock)
    return clock
