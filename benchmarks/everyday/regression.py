"""The training of `programs`, as an experiment."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import milepost as mp
from benchmarks.everyday import programs


@dataclass(frozen=True)
class Regression(mp.Task):
    """An MLP with AdamW, on random rows."""

    width: int = 64
    lr: float = 1e-3

    def build_model(self) -> nn.Module:
        return programs.mlp(self.width)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), self.lr)

    def build_data(self, split: str) -> mp.Loader:
        is_training = split == "train"
        rows = programs.rows(100 if is_training else 4)
        return mp.Loader(rows, programs.BATCH, shuffle=is_training)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return programs.loss_of(model, batch)


experiment = mp.Experiment(Regression(), 2, device="cpu")
