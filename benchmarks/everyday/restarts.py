"""The time from a kill to the end of the first new step, in each way in."""

import subprocess
import sys
import time
from pathlib import Path

import milepost as mp
from benchmarks import measuring
from benchmarks.everyday import programs
from benchmarks.measuring import Samples, alternating
from benchmarks.settings import Settings

_STEPS, _SAVED = 4, 2
_FIGURES = {
    "a loop": {
        "milepost": ("own_loop", "milepost"),
        "an experiment": ("experiment", "milepost"),
        "by hand": ("own_loop", "stock"),
    },
    "Transformers": {name: ("under_transformers", name) for name in ("milepost", "stock")},
    "Lightning": {name: ("under_lightning", name) for name in ("milepost", "stock")},
}


def measure(settings: Settings, samples: Samples) -> None:
    """Kills each training in the step after its save, and starts it again. No file is cached."""
    root, size = settings.folder / "restarts", settings.size
    for figure, contenders in _FIGURES.items():
        for name in alternating(list(contenders), size.saves + 1):
            folder = root / figure / name
            if is_resumed := folder.exists():
                measuring.make_durable(folder)
                measuring.drop_from_cache(folder)
            taken = _until_a_new_step(*contenders[name], folder, size.wide, is_resumed=is_resumed)
            if is_resumed:
                samples.add(f"a restart of {figure}, ms", name, taken)
        measuring.remove(root)


def _until_a_new_step(way: str, saver: str, folder: Path, width: int, *, is_resumed: bool) -> float:
    words = [sys.executable, "-m", programs.__name__, "train", way, saver, folder, width]
    command, started = [*map(str, [*words, _STEPS, _SAVED])], time.perf_counter()
    output: list[str] = []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            while not "".join(output[-1:]).startswith("Steps taken"):
                output.append(process.stdout.readline())
                if not output[-1]:
                    raise RuntimeError(f"{' '.join(command)} failed:\n{''.join(output)}")
            taken = (time.perf_counter() - started) * 1e3
            if saver == "milepost":
                next(found for found in mp.watch(folder, timeout=60) if found.step == _SAVED)
        finally:
            process.kill()
    if is_resumed and output[-1] != "Steps taken: 1\n":
        raise RuntimeError(f"{' '.join(command)} didn't resume:\n{''.join(output)}")
    return taken
