"""An MLP's training in each way in, and its chores by hand: `python -m … NAME ARGUMENTS…`.

Each function imports only what a user's own script would, since whole processes are timed.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

BATCH = 16
AfterStep = Callable[[int], object]


def mlp(width: int) -> nn.Module:
    """Returns a model of about `width` squared parameters."""
    layers = nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 1))


def rows(batches: int) -> list[dict[str, torch.Tensor]]:
    """Returns the same samples each time."""
    values = torch.randn(batches * BATCH, 33, generator=torch.Generator().manual_seed(0))
    return [{"x": row[1:], "labels": row[:1]} for row in values]


def loss_of(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Returns the mean squared error."""
    return (model(batch["x"]) - batch["labels"]).square().mean()


def own_loop(
    folder: Path, is_ours: bool, width: int, steps: int, every: int, after_step: AfterStep
) -> None:
    """Trains with a Checkpointer, or else with `torch.save` and a resume that isn't exact."""
    model, loader = mlp(width), DataLoader(rows(steps), BATCH, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(step: int, save: AfterStep) -> None:
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            save(step := step + 1)
            after_step(step)
            if step == steps:
                return

    def save_by_hand(step: int) -> None:
        if not step % every:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step}, folder / "last.pt")

    if is_ours:
        import milepost as mp

        state = {"model": model, "optimizer": optimizer, "data": loader}
        with mp.Checkpointer(folder, every=mp.Every(steps=every)) as saver:
            train(saver.resume(state), lambda step: saver.maybe_save(step, state))
    elif (folder / "last.pt").exists():
        saved = torch.load(folder / "last.pt", mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train(saved["step"], save_by_hand)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        train(0, save_by_hand)


def experiment(
    folder: Path, _is_ours: bool, width: int, steps: int, every: int, after_step: AfterStep
) -> None:
    """Trains with Milepost's own Trainer."""
    import milepost as mp
    from benchmarks.everyday.regression import Regression

    declared = mp.Experiment(Regression(width), steps, save=mp.Every(steps=every), device="cpu")
    with mp.Trainer(declared, folder, hooks=[lambda result: after_step(result.step)]) as trainer:
        trainer.train()


def under_transformers(
    folder: Path, is_ours: bool, width: int, steps: int, every: int, after_step: AfterStep
) -> None:
    """Trains with the plug-in or the stock Trainer, which is told to resume where it can."""
    import transformers

    kind = transformers.Trainer
    if is_ours:
        from milepost.integrations.transformers import Trainer as kind

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = mlp(width)

        def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": loss_of(self.net, {"x": x, "labels": labels})}

    class Telling(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            after_step(state.global_step)

    args = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        save_steps=every,
        per_device_train_batch_size=BATCH,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = kind(Model(), args, train_dataset=rows(steps), callbacks=[Telling()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(any(folder.glob("checkpoint-*")) or None)


def under_lightning(
    folder: Path, is_ours: bool, width: int, steps: int, every: int, after_step: AfterStep
) -> None:
    """Trains with the plug-in or the stock Trainer, which is given its file where there is one."""
    import lightning.pytorch as pl

    kind = pl.Trainer
    if is_ours:
        from milepost.integrations.lightning import Trainer as kind

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = mlp(width)

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return loss_of(self.net, batch)

        def on_train_batch_end(self, *_: Any) -> None:
            after_step(self.global_step)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    trainer = kind(
        max_steps=steps,
        callbacks=[pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=every)],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    file = None if is_ours else next(folder.glob("*.ckpt"), None)
    trainer.fit(Module(), DataLoader(rows(steps), BATCH, shuffle=True), ckpt_path=file)


def train(way: str, saver: str, folder: str, width: str, steps: str, pause_after: str = "") -> None:
    """Saves at the half. At the step after `pause_after`, says how many it took, and waits."""
    taken = []

    def after_step(step: int) -> None:
        taken.append(step)
        if pause_after and step > int(pause_after):
            print(f"Steps taken: {len(taken)}", flush=True)
            time.sleep(600)

    torch.manual_seed(0)
    sizes = int(width), int(steps), int(steps) // 2
    globals()[way](Path(folder), saver == "milepost", *sizes, after_step)


def export(file: str, folder: str, width: str) -> None:
    """Writes the weights, and a program with a dynamic batch size."""
    import safetensors.torch

    model = mlp(int(width)).eval()
    model.load_state_dict(torch.load(file, mmap=True)["model"])
    safetensors.torch.save_file(model.state_dict(), f"{folder}/model.safetensors")
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model, (torch.randn(BATCH, 32),), dynamic_shapes=shapes)
    torch.export.save(program, f"{folder}/inference.pt2")
    os.sync()


def tune(folder: str, trials: str, steps: str) -> None:
    """Searches for a rate with Optuna. A trial is saved and scored twice, as Milepost's are."""
    import optuna

    def objective(trial: optuna.Trial) -> float:
        model, loader = mlp(64), DataLoader(rows(int(steps)), BATCH, shuffle=True)
        rate = trial.suggest_float("lr", 1e-4, 1e-2, log=True)
        optimizer, scores = torch.optim.AdamW(model.parameters(), rate), []
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            if not step % (int(steps) // 2):
                state = model.state_dict(), optimizer.state_dict()
                torch.save(state, f"{folder}/{trial.number}-{step}.pt")
                with torch.no_grad():
                    scores.append(sum(loss_of(model, one) for one in DataLoader(rows(4), BATCH)))
        return float(min(scores))

    journal = optuna.storages.journal.JournalFileBackend(f"{folder}/journal.log")
    study = optuna.create_study(storage=optuna.storages.JournalStorage(journal))
    study.optimize(objective, int(trials))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
