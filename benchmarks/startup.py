"""How long commands take to start: those that need no torch, and those that train."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import milepost as mp
from benchmarks import measuring
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings
from benchmarks.stepping import TinyMLP

_STEPPED = "The first step has ended."
_MODEL = "nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))"

_BARE_SCRIPT = f"""
import torch
from torch import nn

model = {_MODEL}
optimizer = torch.optim.AdamW(model.parameters())
nn.functional.cross_entropy(model(torch.randn(32, 32)), torch.randint(10, (32,))).backward()
optimizer.step()
print({_STEPPED!r}, flush=True)
"""

_EXPERIMENT = f"""
from dataclasses import dataclass

import torch
from torch import nn

import milepost as mp


@dataclass(frozen=True)
class Tiny(mp.Task):
    def build_model(self):
        return {_MODEL}

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters())

    def build_data(self, split):
        return mp.Loader(list(zip(torch.randn(32, 32), torch.randint(10, (32,)))), 32)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def on_step(self, result):
        print({_STEPPED!r}, flush=True)


experiment = mp.Experiment(Tiny(), 1, device="cpu")
"""


def measure(settings: Settings, samples: Samples) -> None:
    """Times each command in new processes, beside a bare script or a bare import of torch."""
    _measure_commands_without_torch(settings, samples)
    _measure_first_step(settings, samples)


def _measure_commands_without_torch(settings: Settings, samples: Samples) -> None:
    run = settings.folder / "run"
    with mp.Trainer(mp.Experiment(TinyMLP(), 100, save=mp.Every(steps=20)), run) as trainer:
        trainer.train()
    commands = {
        "import torch": ["-c", "import torch"],
        "milepost --help": ["-m", "milepost", "--help"],
        "milepost status": ["-m", "milepost", "status", str(run)],
    }
    for name in alternating(list(commands), settings.size.repeats):
        command = [sys.executable, *commands[name]]
        start = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        samples.add("command, ms", name, milliseconds(start))
    measuring.remove(run)


def _measure_first_step(settings: Settings, samples: Samples) -> None:
    """`milepost run` has its default jobs: the controller and an evaluator beside the trainer."""
    folder = settings.folder / "first-step"
    folder.mkdir()
    (folder / "bare.py").write_text(_BARE_SCRIPT)
    (folder / "tiny.py").write_text(_EXPERIMENT)
    commands = {
        "bare script": ["bare.py"],
        "milepost train": ["-m", "milepost", "train", "tiny.py"],
        "milepost run": ["-m", "milepost", "run", "tiny.py"],
    }
    for turn, name in enumerate(alternating(list(commands), settings.size.repeats)):
        command = [sys.executable, *commands[name], f"run-{turn}"]
        samples.add("to the end of the first step, ms", name, _until_stepped(command, folder))
    measuring.remove(folder)


def _until_stepped(command: list[str], folder: Path) -> float:
    """The milliseconds until the command says so. It then runs to its end, untimed."""
    started, elapsed, output = time.perf_counter(), None, []
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            if _STEPPED in line:
                elapsed = (time.perf_counter() - started) * 1e3
            output.append(line)
    if process.returncode or elapsed is None:
        raise RuntimeError(f"{' '.join(command)} failed:\n{''.join(output)}")
    return elapsed
