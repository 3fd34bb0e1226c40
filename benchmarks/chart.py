"""Draws the contenders side by side: `python -m benchmarks.chart RESULTS.json CHART.png`."""

import argparse
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.registry import OURS, PEERS
from benchmarks.report import number, read_samples

_PANELS = {
    "blocked in a busy loop, ms": "Loop blocked",
    "added to a busy loop, ms": "Added to a busy loop",
    "durable, ms": "Time to durable",
    "CPU time, ms": "CPU time",
    "cold restore, ms": "Cold restore",
}


def _fastest_way(contenders: dict[str, list[float]], name: str) -> list[float]:
    ways = [values for way, values in contenders.items() if way.partition(",")[0] == name]
    return min(ways, key=statistics.median)


def draw(results: Path, chart: Path) -> None:
    """Reads a run's JSON, and writes an image with a panel for each headline figure."""
    samples = read_samples(results)
    names = [name for name in (*OURS, *PEERS, "floor") if name in samples["durable, ms"]]
    colours = ["#1f6fb2" if n in OURS else "#a9adb3" if n in PEERS else "#dcdee1" for n in names]
    canvas = Figure(figsize=(12.5, 4.2), layout="constrained")
    panels = canvas.subplots(1, len(_PANELS), sharey=True)
    for panel, (figure, title) in zip(panels, _PANELS.items(), strict=True):
        series = [_fastest_way(samples[figure], name) for name in names]
        panel.barh(names, [statistics.median(values) for values in series], color=colours)
        for row, values in enumerate(series):
            panel.plot([min(values), max(values)], [row, row], color="#333333", linewidth=0.8)
            label, end = number(statistics.median(values)), (max(values), row)
            panel.annotate(label, end, (4, 0), textcoords="offset points", va="center", size=9)
        panel.set_title(title, loc="left", size=11)
        panel.set_xlim(min(0, *map(min, series)), 1.3 * max(map(max, series)))
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    gigabytes = samples["state, MB"]["saved"][0] / 1e3
    canvas.supxlabel(
        f"Milliseconds for one checkpoint of {gigabytes:.2f} GB; less is better. "
        "Bars and numbers are medians, and lines run from the least to the most.",
        size=10,
    )
    canvas.savefig(chart, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    draw(**vars(parser.parse_args()))
