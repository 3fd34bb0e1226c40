"""Measures Milepost beside its peers, on Linux, and judges it by its targets."""

import argparse
import math
import os
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import (
    everyday,
    full_saves,
    gpu_saving,
    gpu_stepping,
    growth,
    hosts,
    lora,
    memory,
    pacing,
    phases,
    report,
    saving,
    scale,
    startup,
    stepping,
)
from benchmarks.measuring import Samples, tell
from benchmarks.registry import CONTENDERS, is_installed
from benchmarks.settings import FULL, QUICK, TENFOLD, Settings

_EVERYDAY = {f"everyday.{p}": import_module(f"benchmarks.everyday.{p}") for p in everyday.PARTS}
_SECTIONS = {
    "stepping": stepping,
    "startup": startup,
    **_EVERYDAY,
    "growth": growth,
    "scale": scale,
    "memory": memory,
    "phases": phases,
    "pacing": pacing,
    "lora": lora,
    "full-saves": full_saves,
    "hosts": hosts,
    "saving": saving,
}
_GPU_SECTIONS = {"gpu-stepping": gpu_stepping, "gpu-saving": gpu_saving}


def main() -> None:
    """Runs the chosen sections, writes their samples as JSON, and prints the tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    sections = _SECTIONS | _GPU_SECTIONS
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=[*sections, "everyday"],
        help="by default, the CPU's, and with --quick all",
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--tenfold", action="store_true", help="larger sizes, for everyday")
    parser.add_argument("--folder", type=Path, default="runs", help="on the disk to measure")
    parser.add_argument("--json", type=Path, default="runs/benchmark.json")
    parser.add_argument(
        "--update", action="store_true", help="keep the JSON's figures that aren't measured anew"
    )
    parser.add_argument("--live", action="store_true", help="print each sample as it comes")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="gpu-saving leaves out peers to end by then"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    chosen = options.sections or [*(sections if options.quick else _SECTIONS)]
    chosen = [one for name in chosen for one in (_EVERYDAY if name == "everyday" else [name])]
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none.")
    if options.device == "cpu" and not options.quick and _GPU_SECTIONS.keys() & chosen:
        parser.error("The GPU's sections need --device cuda, or --quick to try them on the CPU.")
    contenders = tuple(filter(is_installed, options.contenders))
    if missing := [name for name in options.contenders if name not in contenders]:
        tell(f"Left out, since they aren't installed: {', '.join(missing)}")
    # Orbax brings JAX and Google's clients, which would claim the GPU and look for a cloud.
    os.environ.update(JAX_PLATFORMS="cpu", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    for folder in (options.folder, options.json.parent):
        folder.mkdir(parents=True, exist_ok=True)
    earlier = report.read_samples(options.json) if options.update else Samples()
    samples = Samples()
    samples.is_live = options.live
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.folder.resolve()) as scratch:
        size = QUICK if options.quick else TENFOLD if options.tenfold else FULL
        settings = Settings(size, Path(scratch), options.device, contenders, deadline)
        try:
            for name in chosen:
                tell(f"Measuring {name}")
                sections[name].measure(settings, samples)
        finally:  # A run that is cut short still reports what it has.
            samples = Samples(earlier | samples)
            report.write_json(options.json, settings, samples)
            print(report.tables(samples))


if __name__ == "__main__":
    main()
