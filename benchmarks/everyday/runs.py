"""The commands that work on runs, each against what one would do without Milepost."""

import subprocess
import sys
from functools import partial

import torch

import milepost as mp
from benchmarks import measuring
from benchmarks.everyday import programs, regression
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings

Line = list[object]

_MILEPOST: Line = [sys.executable, "-m", "milepost"]
_BY_HAND: Line = [sys.executable, "-m", programs.__name__]
_EXPERIMENT = f"{regression.__name__}:experiment"
_COPY = 'cp -r "$0" "$1" && sync'
_PLOT = """
import json, sys
from matplotlib.figure import Figure
rows = [json.loads(line) for line in open(sys.argv[1])]
names = "loss", "learning_rate", "steps/sec", "checkpoint/blocked_seconds"
figure = Figure()
for axes, name in zip(figure.subplots(len(names)), names):
    axes.plot([row["step"] for row in rows], [row.get(name) for row in rows])
figure.savefig(sys.argv[2])
"""


def measure(settings: Settings, samples: Samples) -> None:
    """Times whole processes. `check` has no rival, and stands beside one start of its script."""
    root, size = settings.folder / "runs", settings.size
    run, loop, logged, output = (root / name for name in ("run", "loop", "logged", "output"))
    new, log, file = output / "new", logged / "train/metrics.jsonl", root / "last.pt"
    _run([*_MILEPOST, "train", _EXPERIMENT, run, "--task.width", size.wide])
    each_step = ["--steps", size.log_rows, "--log.every_steps", 1]
    _run([*_MILEPOST, "train", _EXPERIMENT, logged, *each_step])
    programs.own_loop(loop, True, size.wide, 2, 2, lambda _: None)
    torch.save(mp.checkpoints(loop)[-1].load("model"), file)
    measuring.make_durable(root)
    script = [*_BY_HAND, "train", "own_loop", "milepost", new, 64, 20]
    exported = ["--formats", "weights,portable", "--output", output]
    searched = ["--search", "task.lr=log:1e-4:1e-2", "--trials", size.trials, "--steps", size.steps]
    pairs: dict[str, tuple[Line, Line]] = {
        "export": (["export", run, *exported], [*_BY_HAND, "export", file, output, size.wide]),
        "fork": (["fork", loop, new], ["sh", "-c", _COPY, mp.checkpoints(loop)[-1].path, new]),
        "report": (
            ["report", logged, "--output", output / "report.html"],
            [sys.executable, "-c", _PLOT, log, output / "report.svg"],
        ),
        "tune": (
            ["tune", _EXPERIMENT, new, *searched, "--save.steps", size.steps // 2],
            [*_BY_HAND, "tune", output, size.trials, size.steps],
        ),
        "check": (["check", "--", *script], script),
    }
    for figure, (command, by_hand) in pairs.items():
        lines = {"milepost": [*_MILEPOST, *command], "by hand": by_hand}
        for name in alternating(list(lines), 1 if figure == "check" else size.saves):
            output.mkdir()
            measuring.drop_from_cache(root)
            samples.add(f"{figure}, ms", name, milliseconds(partial(_run, lines[name])))
            measuring.remove(output)
    measuring.remove(root)


def _run(line: Line) -> None:
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{line} failed:\n{done.stdout}{done.stderr}")
