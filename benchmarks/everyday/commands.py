"""The commands that work on checkpoints, each against what one would do without Milepost."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import milepost as mp
from benchmarks import measuring
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings
from benchmarks.workload import GPT

_STEPS = 1, 2, 3
_LOAD = "import os, sys, torch; m = [torch.load(p, mmap=True)['model'] for p in sys.argv[2:]]; "
_SYNC = "; os.fsync(os.open(sys.argv[1], 0))"
_CONVERT = "import safetensors.torch as s; s.save_file(m[0], sys.argv[1])" + _SYNC
_AVERAGE = "torch.save({k: sum(x[k] for x in m) / len(m) for k in m[0]}, sys.argv[1])" + _SYNC


def measure(settings: Settings, samples: Samples) -> None:
    """Times whole processes. The files aren't cached, as a save of Milepost's leaves them."""
    root = settings.folder / "commands"
    ours, same, output = root / "ours", root / "same", root / "output"
    theirs = _save(settings, ours, root)
    newest, new = Path(mp.checkpoints(ours)[-1].path), output / "new"
    shutil.copytree(newest, same)
    measuring.make_durable(root)
    pairs: dict[str, tuple[list[object], list[object]]] = {
        "inspect": (["inspect", newest], _python("", new, theirs[-1])),
        "verify": (["verify", ours], ["cksum", *ours.glob("*/*.safetensors")]),
        "diff of equals": (["diff", newest, same], ["diff", "--brief", newest, same]),
        "convert": (["convert", theirs[-1], new, "--step", 3], _python(_CONVERT, new, theirs[-1])),
        "average": (["average", ours, new, "--last", 3], _python(_AVERAGE, new, *theirs)),
    }
    for figure, (command, by_hand) in pairs.items():
        lines = {"milepost": [sys.executable, "-m", "milepost", *command], "by hand": by_hand}
        for name in alternating(list(lines), settings.size.saves + 1):
            output.mkdir()
            measuring.drop_from_cache(root)
            line = list(map(str, lines[name]))
            run = partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL)
            samples.add(f"{figure}, ms", name, milliseconds(run))
            measuring.remove(output)
    measuring.remove(root)


def _save(settings: Settings, ours: Path, root: Path) -> list[Path]:
    """Saves a model at three steps, also with `torch.save`, and returns those files."""
    model, files = GPT(settings.size), [root / f"{step}.pt" for step in _STEPS]
    with mp.Checkpointer(ours) as saver:
        for step, file in zip(_STEPS, files, strict=True):
            for parameter in model.parameters():
                parameter.data += 1
            saver.save(step, {"model": model})
            torch.save({"model": model.state_dict()}, file)
    return files


def _python(code: str, *paths: Path) -> list[object]:
    return [sys.executable, "-c", _LOAD + code, *paths]
