"""The Trainer's step for ResNet-50 and GPT-2 small under bfloat16, against a bare loop."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import milepost as mp
from benchmarks import models, stepping
from benchmarks.measuring import Samples
from benchmarks.settings import Settings, Size

_BATCHES = 4


@dataclass(frozen=True)
class _Network(mp.Task):
    size: Size

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def build_data(self, split: str) -> mp.Loader:
        batches = [self.make_batch() for _ in range(_BATCHES)]
        if torch.cuda.is_available():  # Or the bare loop's copies would wait for the GPU.
            batches = [tuple(tensor.pin_memory() for tensor in batch) for batch in batches]
        return stepping.ready_made(batches * 250)

    def make_batch(self) -> tuple[torch.Tensor, ...]:
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch[0], labels=batch[-1]).loss


@dataclass(frozen=True)
class ResNet(_Network):
    """Trains a ResNet on random images."""

    def build_model(self) -> nn.Module:
        return models.resnet(self.size)

    def make_batch(self) -> tuple[torch.Tensor, ...]:
        count, side = self.size.images, self.size.image_side
        return torch.randn(count, 3, side, side), torch.randint(1000, (count,))


@dataclass(frozen=True)
class GPT2(_Network):
    """Trains GPT-2 on random tokens."""

    def build_model(self) -> nn.Module:
        return models.gpt2(self.size)

    def make_batch(self) -> tuple[torch.Tensor, ...]:
        return (torch.randint(self.size.vocabulary, self.size.gpu_batch),)


def measure(settings: Settings, samples: Samples) -> None:
    """Times blocks of steps of each model, in the Trainer and in the bare loop by turns."""
    size = settings.size
    for name, task in {"ResNet-50": ResNet(size), "GPT-2 small": GPT2(size)}.items():
        figure = f"GPU: a step of {name}, ms"
        blocks = stepping.in_turns(task, settings, size.gpu_steps, size.repeats, "bfloat16")
        for loop, milliseconds in blocks:
            samples.add(figure, loop, milliseconds)
