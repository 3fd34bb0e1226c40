"""Small tasks. They are at the top of a module, so that other processes can import them."""

import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import milepost as mp


class Points:
    """Noisy points. With `augment` they draw on all three global generators."""

    def __init__(self, count, augment=False, poison=()):
        generator = torch.Generator().manual_seed(count)
        self.inputs = torch.randn(count, 4, generator=generator)
        self.targets = self.inputs.sum(1, keepdim=True) + torch.randn(count, 1, generator=generator)
        self.inputs[list(poison)] = float("nan")
        self.augment = augment

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = random.gauss(0, 1) + np.random.randn() + torch.randn(4) if self.augment else 0
        return {"x": self.inputs[index] + 0.1 * noise, "y": self.targets[index], "index": index}


class Counting:
    """An iterator with a state of its own."""

    def __init__(self, points, size):
        self.points, self.size, self.next = points, size, 0

    def __iter__(self):
        return self

    def __next__(self):
        indices = [(self.next + offset) % len(self.points) for offset in range(self.size)]
        self.next += self.size
        return torch.utils.data.default_collate([self.points[index] for index in indices])

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Merging(nn.Linear):
    """An adapter that is a part of its weight while in evaluation mode."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down = nn.Parameter(torch.randn(2, inputs))
        self.up = nn.Parameter(torch.zeros(outputs, 2))
        self.is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += (self.up @ self.down).data * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.is_merged else inputs @ (self.up @ self.down).T)


class Resizing(nn.Linear):
    """Has a buffer that gets its shape from the first batch, as a quantization observer does."""

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.register_buffer("largest", torch.empty(0))

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if not self.largest.numel():
            self.largest.resize_(self.out_features).zero_()
        self.largest.copy_(self.largest.maximum(outputs.detach().abs().amax(0)))
        return outputs / self.largest.clone()

    def _load_from_state_dict(self, state, prefix, *rest):
        self.largest.resize_(state.get(f"{prefix}largest", self.largest).shape)
        super()._load_from_state_dict(state, prefix, *rest)


@dataclass(frozen=True)
class Regress(mp.Task):
    width: int = 8
    lr: float = 0.01
    batch: int = 4
    count: int = 14
    dropout: float = 0.2
    norm: bool = False
    optimizer: str = "AdamW"
    schedule: str = "ramp"
    data: str = "loader"
    workers: int = 0
    shuffle: bool = True
    augment: bool = True
    poison: tuple[int, ...] = ()
    frozen: bool = False

    def build_model(self):
        norm = nn.BatchNorm1d(self.width) if self.norm else nn.Identity()
        layers = nn.Linear(4, self.width), norm, nn.Tanh(), nn.Dropout(self.dropout)
        model = nn.Sequential(*layers, nn.Linear(self.width, 1))
        model[0].requires_grad_(not self.frozen)
        return model

    def build_optimizer(self, model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.optimizer == "two":
            return [
                torch.optim.Adam(trained[:1], self.lr),
                torch.optim.SGD(trained[1:], self.lr, 0.9),
            ]
        return getattr(torch.optim, self.optimizer)(trained, lr=self.lr)

    def build_schedule(self, optimizer, steps):
        schedules = torch.optim.lr_scheduler
        first = optimizer[0] if isinstance(optimizer, list) else optimizer
        if self.schedule == "ramp":
            return schedules.LambdaLR(first, lambda step: 1 - step / (steps + 1))
        if self.schedule == "drop":
            phases = [
                schedules.LinearLR(first, 0.25, total_iters=3),
                schedules.MultiStepLR(first, [2]),
            ]
            return schedules.SequentialLR(first, phases, [3])
        return None

    def build_data(self, split):
        if split != "train":
            return mp.Loader(Points(11), 4)
        points = Points(self.count, self.augment, self.poison)
        if self.data == "loader":
            return mp.Loader(points, self.batch, shuffle=self.shuffle, workers=self.workers)
        if self.data == "stateful":
            return Counting(points, self.batch)
        loader = DataLoader(points, self.batch, shuffle=self.shuffle, num_workers=self.workers)
        return loader if self.data == "torch" else (batch for batch in loader)

    def loss(self, model, batch):
        loss = F.mse_loss(model(batch["x"]).float(), batch["y"])
        return mp.Output(loss, {"counter": mp.Sum(1)}, {"index": batch["index"]})


@dataclass(frozen=True)
class Fated(Regress):
    """Sends its own process a signal once for each `<step>.<signal>[.<rank>]` file in FATE."""

    def on_step(self, result):
        meet_fate(result.step)

    def evaluate(self, model, batch):
        meet_fate("evaluation")
        return self.loss(model, batch)


def meet_fate(moment, *_):
    folder = os.environ.get("FATE")
    for file in Path(folder).glob(f"{moment}.*") if folder else ():
        _, names, *rank = file.name.split(".")
        if rank in ([], [os.environ.get("RANK")]):
            file.unlink()
            for name in names.split("+"):
                os.kill(os.getpid(), signal.Signals[name])


@dataclass(frozen=True)
class LeNet(mp.Task):
    classes: int = 10
    filters: tuple[tuple[int, int], ...] = ((4, 3), (6, 3))
    schedule_start: int = 0

    def build_model(self):
        layers, channels = [], 1
        for count, size in self.filters:
            layers += [nn.Conv2d(channels, count, size, padding="same"), nn.ReLU(), nn.MaxPool2d(2)]
            channels = count
        return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(self.classes))

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.5)

    def build_data(self, split):
        generator = torch.Generator().manual_seed(len(split))
        images = torch.rand(7, 1, 8, 8, generator=generator)
        labels = torch.randint(self.classes, (7,), generator=generator)
        return mp.Loader(list(zip(images, labels, strict=True)), 2)

    def loss(self, model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return mp.Output(loss, {"log_pplx": loss})

    def decode(self, model, batch):
        guesses = model(batch[0]).argmax(1)
        columns = {"guess": guesses, "label": batch[1]}
        return mp.Output(metrics={"accuracy": guesses == batch[1]}, per_example=columns)


lenet = mp.Experiment(LeNet(), steps=2, ema_decay=0.9)
regress = mp.Experiment(Fated(), steps=12, save=mp.Every(steps=4), log=mp.Logging(2))
