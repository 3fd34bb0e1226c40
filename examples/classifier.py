"""Classifies noisy drawings of strokes: `plain/classifier.py`, as an experiment.

    milepost run examples/classifier.py runs/classifier
    milepost eval runs/classifier --split test --checkpoint best

Kill it anywhere, and the same command resumes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import TensorDataset

import milepost as mp


def strokes(split: str) -> TensorDataset:
    """Made-up images, so that nothing is downloaded. The class is the stroke's direction."""
    count, seed = {"train": (1000, 0), "dev": (300, 1), "test": (300, 2)}[split]
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(6, (count,), generator=generator)
    angles = labels.view(-1, 1, 1, 1) * torch.pi / 6
    shifts = 1.5 * torch.randn(count, 1, 1, 1, generator=generator)
    axis = torch.arange(12) - 5.5
    distances = axis * angles.cos() + axis[:, None] * angles.sin() - shifts
    noise = 0.5 * torch.randn(count, 1, 12, 12, generator=generator)
    return TensorDataset((-(distances**2)).exp() + noise, labels)


@dataclass(frozen=True)
class Classify(mp.Task):
    batch_size: int = 64
    lr: float = 1e-2

    def build_model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(16 * 6 * 6, 6),
        )

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), self.lr)

    def build_schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> ReduceLROnPlateau:
        return ReduceLROnPlateau(optimizer, factor=0.3, patience=1)

    def build_data(self, split: str) -> mp.Loader:
        return mp.Loader(strokes(split), self.batch_size, shuffle=split == "train")

    def loss(self, model: nn.Module, batch: list[Tensor]) -> mp.Output:
        images, labels = batch
        logits = model(images)
        return mp.Output(F.cross_entropy(logits, labels), {"accuracy": logits.argmax(1) == labels})


experiment = mp.Experiment(
    Classify(),
    epochs=40,
    save=mp.Every(epochs=1),
    eval=mp.Evaluation(every_epochs=1),
    early_stop=mp.EarlyStop("eval_dev/loss", window_epochs=5),  # It also keeps the best.
)
