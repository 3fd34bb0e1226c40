"""What a Checkpointer adds to one's own loop, beyond the saves themselves.

`in_turns` times the Trainer's step, with its default logging, against a bare loop.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import milepost as mp
from benchmarks import measuring
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings
from benchmarks.workload import Workload
from milepost.checkpoint import CheckpointWriter
from milepost.data.adoption import StrayPasses

_NEVER = 10**9
_BLOCKS_PER_REPEAT = 5
_SAVE_INTERVAL = 100
_BATCH, _BATCHES_IN_AN_EPOCH = 16, 4000
_OWN_LOOPS = ("saves alone", "Checkpointer")


@dataclass(frozen=True)
class TinyMLP(mp.Task):
    """A task whose batches are ready-made, so that the loops differ in nothing but the Trainer."""

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters())

    def build_data(self, split: str) -> mp.Loader:
        batches = [(torch.randn(32, 32), torch.randint(10, (32,))) for _ in range(1000)]
        return ready_made(batches)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])


def ready_made(batches: list[Any]) -> mp.Loader:
    """Returns a Loader that hands these batches on as they are."""
    return mp.Loader(batches, 1, collate=_only, seed_samples=False)


def _only(samples: list[Any]) -> Any:
    return samples[0]


def measure(settings: Settings, samples: Samples) -> None:
    """Records the time of a step in each loop."""
    rows = torch.randn(_BATCH * _BATCHES_IN_AN_EPOCH, 128)
    _own_loop("own loop's step, µs", None, settings, samples)
    _own_loop("own loop's step over tensors, µs", TensorDataset(rows), settings, samples)
    _own_loop("own loop's step over a Python dataset, µs", _Rows(rows), settings, samples)
    _own_save(settings, samples)


class _Rows(Dataset[tuple[torch.Tensor]]):
    """Might draw random numbers, for all that Milepost can tell."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor]:
        return (self.rows[index],)


def _own_loop(title: str, data: Dataset[Any] | None, settings: Settings, samples: Samples) -> None:
    """Times a step of about 1 ms under a Checkpointer, without its exactness, and with saves.

    With `data`, each loop reads it through a DataLoader, which is in the exact one's state.
    """
    every, folder = mp.Every(steps=_SAVE_INTERVAL), settings.folder / "own"
    with (
        mp.Checkpointer(folder / "exact", every=every) as saver,
        mp.Checkpointer(folder / "inexact", every=every) as inexact,
        CheckpointWriter(folder / "store") as writer,
        # Signals, the status and the watchdog stay. With no state to follow, nothing is traced.
        patch.multiple(inexact._own_loop, follow=lambda _: None, state_to_save=lambda state: state),
        # The other loops' loaders would be watched, and then refused as left out of the state.
        patch.object(StrayPasses, "__enter__", return_value=None),
    ):

        def save_if_due(step: int, state: dict[str, Any]) -> None:
            if step % _SAVE_INTERVAL == 0:
                writer.save(step, state)

        ends: dict[str, Callable[[int, dict[str, Any]], object]] = {
            "saves alone": save_if_due,
            "no exactness": inexact.maybe_save,
            "Checkpointer": saver.maybe_save,
        }
        states = {name: _own_state() for name in ends}
        loaders: dict[str, Any] = dict.fromkeys(ends, [[torch.randn(64, 128)]] * _SAVE_INTERVAL)
        if data:
            loaders = {name: DataLoader(data, _BATCH, shuffle=True) for name in ends}
            states["Checkpointer"]["data"] = loaders["Checkpointer"]
        batches = {n: itertools.chain.from_iterable(itertools.repeat(loaders[n])) for n in ends}
        saver.resume(states["Checkpointer"])
        inexact.resume(states["no exactness"])
        # Each block has its save in the middle, so that it pays for the writing too.
        steps = {name: itertools.count(_SAVE_INTERVAL // 2) for name in ends}

        def run(name: str) -> None:
            state, end = states[name], ends[name]
            for step in itertools.islice(steps[name], _SAVE_INTERVAL):
                (inputs,) = next(batches[name])
                state["optimizer"].zero_grad()
                state["model"](inputs).square().mean().backward()
                state["optimizer"].step()
                end(step, state)

        # The differences are small beside the noise of one block.
        for name in alternating(list(ends), settings.size.repeats * 3 * _BLOCKS_PER_REPEAT):
            step = milliseconds(partial(run, name)) / _SAVE_INTERVAL
            for each in (saver, inexact, writer):
                each.wait()
            samples.add(title, name, step * 1e3)
    measuring.remove(folder)


def _own_save(settings: Settings, samples: Samples) -> None:
    """Times how long a save of GPT-2 blocks under a Checkpointer, and in the store alone."""
    work, keep = Workload(settings.size, settings.device), mp.Keep(last=1)
    with (
        mp.Checkpointer(settings.folder / "own", keep=keep) as saver,
        CheckpointWriter(settings.folder / "store", keep=keep) as writer,
    ):
        saver.resume(work.parts)
        savers: dict[str, Any] = dict(zip(_OWN_LOOPS, (writer, saver), strict=True))
        for step, name in enumerate(alternating(_OWN_LOOPS, settings.size.repeats + 1), 1):
            work.change()
            blocked = milliseconds(partial(savers[name].save, step, work.parts))
            savers[name].wait()
            if step > len(savers):  # A first save also allocates its buffer.
                samples.add("own loop's save: blocked, ms", name, blocked)
    for folder in ("own", "store"):
        measuring.remove(settings.folder / folder)


def _own_state() -> dict[str, Any]:
    model = nn.Sequential(nn.Linear(128, 192), nn.ReLU(), nn.Linear(192, 128))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def in_turns(
    task: mp.Task,
    settings: Settings,
    steps: int,
    blocks: int,
    precision: Literal["float32", "bfloat16"] = "float32",
) -> Iterator[tuple[str, float]]:
    """Times blocks of steps in both loops by turns. Yields the loop's name, and a step's ms."""
    device, never = settings.device, mp.Every(steps=_NEVER)
    experiment = mp.Experiment(task, _NEVER, save=never, device=device, precision=precision)
    with mp.Trainer(experiment, settings.folder / "run") as trainer:
        loops = {"bare": _bare_loop(task, device, precision), "Trainer": trainer.train}

        def run(name: str) -> None:
            loops[name](steps)
            measuring.synchronize()

        for name in loops:
            run(name)
        for name in alternating(list(loops), blocks):
            yield name, milliseconds(partial(run, name)) / steps
    measuring.remove(settings.folder / "run")


def _bare_loop(task: mp.Task, device: str, precision: str) -> Callable[[int], object]:
    model = task.build_model().to(device)
    optimizer = task.build_optimizer(model)
    batches = itertools.cycle(task.build_data("train").dataset)
    loss = task.loss
    if precision == "bfloat16":
        loss = torch.autocast(device, torch.bfloat16)(loss)

    def train(steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            if device != "cpu":
                batch = [tensor.to(device, non_blocking=True) for tensor in batch]
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()

    return train
