"""LoRA on GPT-2 small, with peft and Transformers: what a save costs where little changes."""

import copy
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import milepost as mp
from benchmarks import measuring, models
from benchmarks.contender import require_full
from benchmarks.measuring import Samples, cpu_milliseconds
from benchmarks.settings import Settings

_FIRST_SAVES = 10
_UNTIMED_FULL_SAVES = 3
"""Frozen weights are fingerprinted until a save has seen them change, then laid out anew."""
_CYCLES = 2
"""Of `steady_saves`. One save's CPU time varies by a fifth, so a median needs many."""
_TOKENS = 8
_KEEP = mp.Keep(last=1000)
"""More than are saved. With `last=None`, each would be kept for good, and so be checked."""


class _FineTuning:
    """A LoRA run that deletes no checkpoint, so that no deletion falls into a measurement."""

    def __init__(self, model: Any, root: Path) -> None:
        self.model, self.root = model, root
        self.optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        self.saver = mp.Checkpointer(root, keep=_KEEP)
        self._step = 0

    def train(self) -> None:
        tokens = torch.randint(self.model.config.vocab_size, (1, _TOKENS), device=self.model.device)
        self.optimizer.zero_grad()
        self.model(input_ids=tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self._step += 1

    def keep_for_good(self) -> None:
        self.saver.pin(self._step)

    def change_the_base(self) -> None:
        for parameter in self.model.parameters():
            parameter.data.add_(1e-5)

    def save(self) -> tuple[mp.Checkpoint, dict[str, float]]:
        """Returns the checkpoint, and what it cost by figure."""
        measuring.synchronize()
        cpu, started = cpu_milliseconds(), time.perf_counter()
        future = self.saver.save(self._step, {"model": self.model, "optimizer": self.optimizer})
        returned = time.perf_counter()
        checkpoint = future.result()
        costs = {
            "durable": (time.perf_counter() - started) * 1e3,
            "CPU time": cpu_milliseconds() - cpu,
            "the call": (returned - started) * 1e3,
        }
        self.saver.wait()
        return checkpoint, costs

    def pause(self, milliseconds: float) -> dict[str, float]:
        """In place of a save. OpenMP's threads spin for a while after a step, with one or not."""
        cpu = cpu_milliseconds()
        time.sleep(milliseconds / 1e3)
        return {"CPU time": cpu_milliseconds() - cpu}


def measure(settings: Settings, samples: Samples) -> None:
    """Compares saves of a frozen base with full saves, and their size with peft's own."""
    import peft

    root = settings.folder / "lora"
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    model = peft.get_peft_model(models.gpt2(settings.size), config).to(settings.device)
    frozen = _FineTuning(model, root / "frozen")
    # The same state with a base that is written to, which is the only way to have it saved whole.
    changing = _FineTuning(copy.deepcopy(model), root / "changing")
    with frozen.saver, changing.saver:
        _measure_disk(frozen, samples)
        _measure_steady_state(frozen, changing, settings.size.steady_saves, samples)
    _measure_peft(frozen, root / "peft", samples)
    measuring.remove(root)


def _measure_disk(run: _FineTuning, samples: Samples) -> None:
    for count in range(1, _FIRST_SAVES + 1):
        run.train()
        run.save()
        if count in (1, _FIRST_SAVES):
            held = sum(file.st_blocks * 512 for file in _files_in(run.root).values())
            name = "1 checkpoint" if count == 1 else f"{count} checkpoints"
            samples.add("LoRA: disk held, MB", name, held / 1e6)


def _measure_steady_state(
    frozen: _FineTuning, changing: _FineTuning, saves: int, samples: Samples
) -> None:
    def save_whole() -> dict[str, float]:
        changing.train()
        changing.change_the_base()
        checkpoint, costs = changing.save()
        require_full(checkpoint)
        measuring.remove(Path(checkpoint.path))  # Or they would fill the disk.
        return costs

    def record(name: str, costs: dict[str, float]) -> None:
        for figure, value in costs.items():
            samples.add(f"LoRA: {figure}, ms", name, value)

    for _ in range(_UNTIMED_FULL_SAVES):
        save_whole()
    for _ in range(_CYCLES * saves):
        frozen.train()
        earlier = _files_in(frozen.root)
        checkpoint, costs = frozen.save()
        record("milepost", costs)
        files = _files_in(Path(checkpoint.path))
        written = sum(file.st_size for inode, file in files.items() if inode not in earlier)
        samples.add("LoRA: written, MB", "milepost", written / 1e6)
        frozen.train()
        record("no save", frozen.pause(costs["durable"]))
        record("a full save", save_whole())
    for _ in range(saves):
        frozen.train()
        frozen.keep_for_good()
        record("kept for good", frozen.save()[1])
    # A median hides the few saves that read a shared file again to check it.
    for name, values in samples["LoRA: CPU time, ms"].items():
        samples.add("LoRA: mean CPU time, ms", name, statistics.mean(values))


def _measure_peft(run: _FineTuning, folder: Path, samples: Samples) -> None:
    # By default peft would ask the hub whether the base's vocabulary has been resized.
    run.model.save_pretrained(folder, save_embedding_layers=False)
    torch.save(run.optimizer.state_dict(), folder / "optimizer.pt")
    written = sum(file.st_size for file in _files_in(folder).values())
    samples.add("LoRA: written, MB", "peft and torch.save", written / 1e6)


def _files_in(folder: Path) -> dict[int, os.stat_result]:
    """By inode, so that a file with several names counts once."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return {file.st_ino: file for file in files}
