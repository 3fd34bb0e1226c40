"""The sizes and options of a run, which every section is given."""

import math
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Size:
    """How large the models are, and how often each figure is sampled."""

    layers: int = 12
    width: int = 768
    vocabulary: int = 50257
    tokens: int = 64
    """In one training step: enough that forward and backward outlast a copy of the state."""
    rounds: int = 2
    saves: int = 2
    """In each turn: this many saves on an idle machine, saves in a busy loop, and restores."""
    repeats: int = 7
    steps: int = 200
    batches: int = 200
    small_bytes: int = 100_000_000
    few_tensors: int = 2_000
    few_kept: int = 100
    ranks: int = 1024
    steady_saves: int = 20
    """Enough that each of the two copies of a shared file is checked once."""
    host_saves: int = 4
    host_steps: int = 1000
    wide: int = 5000
    """The width of an MLP that takes 100 MB, and 300 MB with AdamW."""
    trials: int = 4
    log_rows: int = 5_000
    overhead: float = 0.01
    paced_width: int = 256
    paced_seconds: float = 150
    large_layers: int = 24
    large_width: int = 2048
    gpu_batch: tuple[int, int] = (8, 1024)
    gpu_steps: int = 20
    """In a block. The Trainer logs once in as many."""
    resnet_depths: tuple[int, ...] = (3, 4, 6, 3)
    images: int = 128
    image_side: int = 224


FULL = Size()
TENFOLD = Size(
    layers=24,
    width=2048,
    saves=1,
    repeats=1,
    steps=2_000,
    batches=2_000,
    host_steps=10_000,
    wide=15_800,
    log_rows=50_000,
)
"""Ten times the everyday work, with few samples. It needs 50 GB of disk."""
QUICK = Size(
    layers=1,
    width=64,
    vocabulary=100,
    tokens=8,
    rounds=1,
    saves=1,
    repeats=1,
    steps=2,
    batches=2,
    small_bytes=10_000,
    few_tensors=2,
    few_kept=1,
    ranks=4,
    steady_saves=1,
    host_saves=1,
    host_steps=2,
    wide=10,
    trials=1,
    log_rows=2,
    overhead=0.2,
    paced_width=64,
    paced_seconds=0,
    large_layers=1,
    large_width=64,
    gpu_batch=(1, 8),
    gpu_steps=1,
    resnet_depths=(1,),
    images=2,
    image_side=16,
)


@dataclass(frozen=True)
class Settings:
    """What the command line has chosen."""

    size: Size
    folder: Path
    """Scratch space, on the disk that is being measured."""
    device: str = "cpu"
    contenders: tuple[str, ...] = ()
    deadline: float = math.inf
    """By `time.monotonic`. No peer begins a turn on the GPU that is likely to end later."""
