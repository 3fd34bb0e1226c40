"""Where a save's time goes: the store's stages one by one, with no disk."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.measuring import Samples
from benchmarks.settings import Settings
from benchmarks.workload import Workload
from milepost.checkpoint.format.manifest import checksum
from milepost.checkpoint.policy import Overlap
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.pipeline import SavePipeline, SaveRequest
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.runtime import memory
from milepost.runtime.distributed import Ranks
from milepost.storage import locate


def measure(settings: Settings, samples: Samples) -> None:
    """Times each stage on its own, after a change of every tensor."""
    workload = Workload(settings.size, settings.device)
    pipeline = SavePipeline(locate(settings.folder / "phases"), None, 0, 1)
    pipeline.warm(workload.parts)()
    if pipeline.buffer.size < workload.nbytes:
        raise MemoryError("With no disk to drain it, the ring must hold the whole state.")
    earlier = Capture(workload.parts, "all", earlier={}).cached

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        started = time.perf_counter()
        with memory.gc_paused():
            yield
        samples.add("a save's phases, ms", name, (time.perf_counter() - started) * 1e3)

    def begin(overlap: Overlap) -> Snapshot:
        save = pipeline.begin(
            SaveRequest(0, time.time(), workload.parts, {}, overlap, lambda _: True, False), Ranks()
        )
        if save.steady.files:
            raise RuntimeError("Part of the state was taken to be steady.")
        return save.snapshot

    for _ in range(settings.size.repeats):
        workload.change()  # Also leaves the caches as a save finds them.
        with phase("state_dict alone"):
            workload.state_dicts()
        workload.change()
        with phase("capture, with state_dict"):
            Capture(workload.parts, "all", earlier=earlier)
        workload.change()
        with phase("capture, without the plan cache"):
            Capture(workload.parts, "all")
        begin("all").complete()  # A change of overlap makes a new schedule, which saves reuse.
        workload.change()
        with phase("capture and fingerprint everything"):
            snapshot = begin("all")
        with phase("copy and check everything, deferred"):
            snapshot.complete()
        with phase("hash"):
            checksum(pipeline.buffer.view(0, pipeline.buffer.size))
        begin("optimizer").complete()
        workload.change()
        with phase("capture, copy the weights and fingerprint the rest"):
            snapshot = begin("optimizer")
            workload.synchronize()
        snapshot.complete()
    pipeline.buffer.release()
