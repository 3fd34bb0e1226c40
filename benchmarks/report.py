"""A run's results, as Markdown tables and as JSON."""

import json
import os
import platform
import statistics
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import Samples
from benchmarks.settings import Settings
from benchmarks.targets import judge

_PACKAGES = (
    "milepost",
    "torch",
    "safetensors",
    "torch-checkpointing",
    "orbax-checkpoint",
    "peft",
    "transformers",
    "lightning",
)


def number(value: float) -> str:
    """Formats a figure with three significant digits, or whole from 100 on."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def tables(samples: Samples) -> str:
    """Returns a table of all the figures, and one of the targets with their verdicts."""
    lines = ["| Figure | Of | Median | Least | Most | Samples |", "|---|---|--:|--:|--:|--:|"]
    for figure, contenders in samples.items():
        for name, values in contenders.items():
            spread = map(number, (statistics.median(values), min(values), max(values)))
            lines.append(_row(figure, name, *spread, len(values)))
    lines += ["", "| Figure | Of | Against | Ratio | Target | |", "|---|---|---|--:|--:|---|"]
    for v in judge(samples):
        sides = f"{v.subject}: {number(v.value)}", f"{v.rival}: {number(v.rival_value)}"
        verdict = "holds" if v.holds else "**missed**"
        target = f"≤ {v.limit:g}" if v.least is None else f"{v.least:g} to {v.limit:g}"
        lines.append(_row(v.figure, *sides, number(v.ratio), target, verdict))
    return "\n".join(lines)


def write_json(path: Path, settings: Settings, samples: Samples) -> None:
    """Writes the samples and the verdicts, with the machine and the sizes behind them."""
    fields = {
        "machine": _machine(settings),
        "size": asdict(settings.size),
        "targets": [verdict._asdict() for verdict in judge(samples)],
        "samples": samples,
    }
    path.write_text(json.dumps(fields, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_samples(path: Path) -> Samples:
    """Reads the samples from a file that `write_json` has written."""
    return Samples(json.loads(path.read_text(encoding="utf-8"))["samples"])


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _machine(settings: Settings) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    return {
        "processor": model.strip("\t: ") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory, GB": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "device": torch.cuda.get_device_name() if settings.device == "cuda" else "cpu",
        "versions": versions,
    }
