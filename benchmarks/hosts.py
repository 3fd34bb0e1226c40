"""GPT-2 small under the Transformers Trainer and under Lightning: the time that saves add.

A run saves at every eighth step, and keeps two. What a save adds is the time of four steps, with
the save after the first, less that of four steps without one. Those stretches alternate within
one run, since the machine's speed drifts.
"""

import logging
import shutil
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import milepost as mp
from benchmarks import measuring, models
from benchmarks.floor import Floor
from benchmarks.measuring import Samples
from benchmarks.settings import Settings, Size
from benchmarks.workload import Workload

_STRETCH = 4
"""Steps. A save's writing must be over within as many, which the benchmark checks."""
_CYCLE = 2 * _STRETCH


class _Clock:
    """Marks each step's beginning. A save follows every `_CYCLE`th step."""

    def __init__(self, settings: Settings, folder: Path, saver: str) -> None:
        self._folder, self._is_ours = folder, saver == "milepost"
        self._starts: list[float] = []
        self._floor = None
        if saver == "floor":
            folder.mkdir(parents=True)
            self._floor = Floor(Workload(settings.size, settings.device), folder)

    def mark(self) -> None:
        measuring.synchronize()
        done = len(self._starts)
        if self._floor and done and not done % _CYCLE:
            self._save_at_the_floor(self._floor, done)
        self._starts.append(time.perf_counter())
        if self._is_ours and done > _CYCLE and done % _CYCLE == _STRETCH - 1:
            saved = mp.checkpoints(self._folder)
            if not saved or saved[-1].step != done - done % _CYCLE:
                measuring.tell("  A save outlasts its stretch, so its cost is counted too low.")

    def _save_at_the_floor(self, floor: Floor, step: int) -> None:
        def write_and_delete(wait: Callable[[], object]) -> None:
            wait()
            shutil.rmtree(floor.folder(step - 2 * _CYCLE), ignore_errors=True)

        self._writing = threading.Thread(target=write_and_delete, args=[floor.save(step)])
        self._writing.start()

    def close(self) -> None:
        """Waits for the floor's last save."""
        if self._floor:
            self._writing.join()
            self._floor.close()

    def added_milliseconds(self) -> list[float]:
        """For each save but the first, against the quiet stretches on both sides of it."""

        def stretch(first: int) -> float:
            return self._starts[first + _STRETCH] - self._starts[first]

        return [
            (stretch(n) - statistics.mean([stretch(n - _STRETCH), stretch(n + _STRETCH)])) * 1e3
            for n in range(2 * _CYCLE - 1, len(self._starts) - _CYCLE, _CYCLE)
        ]


def _batches(size: Size, steps: int) -> list[dict[str, torch.Tensor]]:
    rows = torch.randint(size.vocabulary, (steps, size.tokens))
    return [{"input_ids": row, "labels": row} for row in rows]


def _under_transformers(
    settings: Settings, steps: int, folder: Path, saver: str, *, has_adapter: bool = False
) -> _Clock:
    import peft
    import transformers

    from milepost.integrations.transformers import Trainer

    clock = _Clock(settings, folder, saver)

    class Marking(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.mark()

    args = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,
        save_strategy="no" if saver == "floor" else "steps",
        save_steps=_CYCLE,
        save_total_limit=2,
        use_cpu=settings.device == "cpu",
        disable_tqdm=True,
    )
    model = models.gpt2(settings.size)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    trainer = (Trainer if saver == "milepost" else transformers.Trainer)(
        peft.get_peft_model(model, adapter) if has_adapter else model,
        args,
        train_dataset=_batches(settings.size, steps),
        callbacks=[Marking()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return clock


def _under_lightning(settings: Settings, steps: int, folder: Path, saver: str) -> _Clock:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from milepost.integrations.lightning import Trainer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    clock = _Clock(settings, folder, saver)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = models.gpt2(settings.size)

        def on_train_batch_start(self, *_: Any) -> None:
            clock.mark()

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), fused=True)  # As Transformers' default.

    trainer = (Trainer if saver == "milepost" else lightning.Trainer)(
        max_steps=steps,
        callbacks=[
            ModelCheckpoint(
                folder, every_n_train_steps=_CYCLE, monitor="step", mode="max", save_top_k=2
            )
        ],
        accelerator=settings.device,
        devices=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(_batches(settings.size, steps)))
    return clock


_HOSTS: dict[str, Callable[[Settings, int, Path, str], _Clock]] = {
    "Transformers": _under_transformers,
    "Lightning": _under_lightning,
}


def measure(settings: Settings, samples: Samples) -> None:
    """Trains under each host, by turns with the plug-in, the stock trainer and the floor."""
    size, folder = settings.size, settings.folder / "host"
    steps = (size.host_saves + 2) * _CYCLE + 1
    for host, train in _HOSTS.items():
        savers = ["milepost", "stock"] + ["floor"] * (host == "Transformers")
        for saver in measuring.alternating(savers, size.rounds):
            with warnings.catch_warnings(action="ignore"):
                clock = train(settings, steps, folder, saver)
            clock.close()
            for added in clock.added_milliseconds():
                samples.add(f"{host}: added by a save, ms", saver, added)
            measuring.remove(folder)
    for name in ("milepost", "stock"):
        _under_transformers(settings, 2 * _CYCLE, folder, name, has_adapter=True)
        sizes = (path.stat().st_size for path in folder.rglob("*") if path.is_file())
        samples.add("Transformers: a LoRA run's folder, MB", name, sum(sizes) / 1e6)
        measuring.remove(folder)
