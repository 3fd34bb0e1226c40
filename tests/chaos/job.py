"""The experiment that `make chaos` trains. Files in a folder make it slow, or make it hang."""

import ctypes
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import milepost as mp
from tests.tasks import Regress

ORDERS_VARIABLE = "CHAOS_ORDERS"


@dataclass(frozen=True)
class Disturbed(Regress):
    """Has dropout, augmentation, each rank's own buffers, and a frozen table that saves share."""

    def build_model(self):
        model = super().build_model()
        model.table = nn.Parameter(torch.randn(300_000), requires_grad=False)
        return model

    def on_step(self, result):
        if folder := os.environ.get(ORDERS_VARIABLE):
            obey(Path(folder), os.environ["RANK"])


def obey(orders, rank):
    for order in orders.glob("slow-*"):
        time.sleep(float(order.name.removeprefix("slow-")))
    # A call through PyDLL keeps the GIL, and one through CDLL gives it up.
    for name, library in {"holding": ctypes.PyDLL, "waiting": ctypes.CDLL}.items():
        with suppress(FileNotFoundError):
            (orders / f"hang-{name}-{rank}").unlink()
            while True:
                library(None).sleep(3600)


experiment = mp.Experiment(
    Disturbed(width=64, count=100, norm=True, lr=1e-3),
    steps=100,
    save=mp.Every(steps=5),
    # An odd number of saves lies between two milestones, so they take turns at the shared files.
    keep=mp.Keep(last=3, every_steps=25, best=1, metric="eval_dev/loss"),
    ema_decay=0.9,
    log=mp.Logging(every_steps=1),
)
