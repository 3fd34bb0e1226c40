"""Where a save's time goes: the store's stages one by one, with no disk."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.measuring import Samples
from benchmarks.settings import Settings
from benchmarks.workload import Workload
from milepost.checkpoint.format.manifest import checksum
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.plan import SavePlan
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.checkpoint.save.staging import Buffer
from milepost.process import collector


def measure(settings: Settings, samples: Samples) -> None:
    workload, buffer = Workload(settings.size, settings.device), Buffer()
    plan = SavePlan(Capture(workload.parts, "all").specs, "model", 0, 1)
    buffer.arrange(plan)
    buffer.touch()

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        started = time.perf_counter()
        with collector.paused():
            yield
        samples.add("a save's phases, ms", name, (time.perf_counter() - started) * 1e3)

    for _ in range(settings.size.repeats):
        workload.optimizer.step()  # Leaves the caches as a save finds them.
        with phase("state_dict alone"):
            workload.state_dicts()
        workload.optimizer.step()
        with phase("capture, with state_dict"):
            capture = Capture(workload.parts, "all")
        with phase("queue the copies"):
            assert capture.specs == plan.specs  # A save compares them, to reuse its plan.
            snapshot = Snapshot(capture, plan, buffer)
        with phase("copy everything, deferred"):
            snapshot.complete()
        with phase("hash"):
            checksum(buffer.view(0, plan.buffer_size))
        capture = Capture(workload.parts, "optimizer")
        with phase("copy the weights, at once"):
            snapshot = Snapshot(capture, plan, buffer)
            workload.synchronize()
        snapshot.complete()
    buffer.release()
