"""A sidecar's delay, from the call to save until the score, against a loop that polls for files."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import milepost as mp
from benchmarks import measuring
from benchmarks.everyday import programs
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings

_POLL_SECONDS = 0.1
Report = Callable[..., object]


def measure(settings: Settings, samples: Samples) -> None:
    """Both scorers are threads here. Each save is durable before it is scored."""
    root, size = settings.folder / "scoring", settings.size
    for label, width in {"small": size.wide // 10, "large": size.wide}.items():
        (root / "theirs").mkdir(parents=True)
        _compare(f"from a {label} save to its score, ms", root, width, 3 * size.repeats, samples)
        measuring.remove(root)


def _compare(figure: str, root: Path, width: int, count: int, samples: Samples) -> None:
    model, scores = programs.mlp(width), queue.Queue[object]()
    with mp.Checkpointer(root / "ours") as saver:
        savers: dict[str, Callable[[int], object]] = {
            "milepost": lambda step: saver.save(step, {"model": model}),
            "by hand": partial(_save_by_hand, model, root / "theirs"),
        }
        for score, name in ((_sidecar, "ours"), (_poll, "theirs")):
            arguments = programs.mlp(width), root / name, count + 1, lambda *_: scores.put(None)
            threading.Thread(target=score, args=arguments, daemon=True).start()

        def save_and_wait(name: str, step: int) -> None:
            savers[name](step)
            scores.get(timeout=60)

        for turn, name in enumerate(alternating(list(savers), count + 1)):
            for parameter in model.parameters():
                parameter.data += 1
            # The saves are spread evenly between two polls, since chance would outweigh the rest.
            time.sleep(_POLL_SECONDS * (1 + turn // 2 / count))
            taken = milliseconds(partial(save_and_wait, name, turn // 2 + 1))
            if turn >= len(savers):
                samples.add(figure, name, taken)
        time.sleep(2 * _POLL_SECONDS)  # The sidecar marks its last checkpoint.


def _sidecar(model: torch.nn.Module, folder: Path, count: int, report: Report) -> None:
    mp.SidecarEvaluator(
        model,
        DataLoader(programs.rows(1), programs.BATCH),
        folder,
        evaluate=lambda model, batch: {"loss": programs.loss_of(model, batch)},
        max_evaluations=count,
        callbacks=[report],
    ).start()


def _save_by_hand(model: torch.nn.Module, folder: Path, step: int) -> None:
    torch.save(model.state_dict(), folder / "partial")
    measuring.make_durable(folder)
    (folder / "partial").rename(folder / f"{step}.pt")


def _poll(model: torch.nn.Module, folder: Path, count: int, report: Report) -> None:
    for step in range(1, count + 1):
        while not (file := folder / f"{step}.pt").exists():
            time.sleep(_POLL_SECONDS)
        model.load_state_dict(torch.load(file, mmap=True))
        with torch.no_grad():
            batches = DataLoader(programs.rows(1), programs.BATCH)
            report([programs.loss_of(model, batch) for batch in batches])
