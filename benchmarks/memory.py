"""The host memory that saving and restoring add, each in a fresh process."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import milepost as mp
from benchmarks import measuring
from benchmarks.contender import require_full
from benchmarks.measuring import Samples
from benchmarks.settings import Settings
from benchmarks.workload import Workload


def measure(settings: Settings, samples: Samples) -> None:
    """Records the growth of the peak resident size, beside its allowance."""
    for job in (_saving, _reading, _saving_in_a_tenth):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for name, megabytes in process.submit(job, settings).result().items():
                samples.add("extra memory, MB", name, megabytes)
    measuring.remove(settings.folder / "memory")
    measuring.remove(settings.folder / "tenth")


def _saving(settings: Settings) -> dict[str, float]:
    workload = Workload(settings.size, settings.device)
    with mp.Checkpointer(settings.folder / "memory", keep=mp.Keep(last=1), overlap="all") as saver:
        return {
            "saving": _peak_growth(lambda: _save_thrice(saver, workload)),
            "allowance for saving": 1.05 * workload.nbytes / 1e6 + 64,
            "resuming": _peak_growth(lambda: saver.resume(workload.parts)),
        }


def _reading(settings: Settings) -> dict[str, float]:
    workload = Workload(settings.size, settings.device)
    (checkpoint,) = mp.checkpoints(settings.folder / "memory")
    return {
        "a reader's restore": _peak_growth(lambda: checkpoint.restore(workload.parts)),
        "allowance for restoring": 256,
    }


def _saving_in_a_tenth(settings: Settings) -> dict[str, float]:
    workload = Workload(settings.size, settings.device)
    root, tenth = settings.folder / "tenth", workload.nbytes // 10
    with mp.Checkpointer(root, keep=mp.Keep(last=1), overlap="all", memory=tenth) as saver:
        return {
            "saving in a tenth": _peak_growth(lambda: _save_thrice(saver, workload)),
            "allowance for a tenth": tenth / 1e6 + 64,
        }


def _save_thrice(saver: mp.Checkpointer, workload: Workload) -> None:
    for step in range(3):
        workload.change()
        require_full(saver.save(step, workload.parts).result())


def _peak_growth(action: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak to its present.
    before = _resident("VmRSS")
    action()
    return _resident("VmHWM") - before


def _resident(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6
