"""The contenders by name: Milepost at each overlap, its peers, and the floor."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import peers
from benchmarks.contender import Contender, Milepost
from benchmarks.floor import Floor
from benchmarks.workload import Workload

CONTENDERS: dict[str, Callable[[Workload, Path], Contender]] = {
    "torch.save": peers.TorchSave,
    "milepost-none": partial(Milepost, overlap="none"),
    "floor": Floor,
    "safetensors": peers.Safetensors,
    "dcp": partial(peers.DistributedCheckpoint, staging="fresh"),
    "milepost-optimizer": partial(Milepost, overlap="optimizer"),
    "dcp-reused": partial(peers.DistributedCheckpoint, staging="reused"),
    "dcp-overlapped": partial(peers.DistributedCheckpoint, staging="overlapped"),
    "milepost-all": partial(Milepost, overlap="all"),
    "torch-checkpointing": peers.TorchCheckpointing,
    "orbax": peers.Orbax,
}
OURS = tuple(name for name in CONTENDERS if name.startswith("milepost"))
PEERS = tuple(name for name in CONTENDERS if name not in (*OURS, "floor"))
PEERS_RESTORING = (*PEERS, "torch.save, no mmap", "safetensors, no mmap")
_OWN_PACKAGES = {"torch-checkpointing": "torch_checkpointing", "orbax": "orbax"}


def is_installed(name: str) -> bool:
    """Whether this contender's library can be imported, or its server is there."""
    if name == "rclone":
        return "MILEPOST_TEST_S3_ENDPOINT" in os.environ and bool(shutil.which(name))
    return name not in _OWN_PACKAGES or find_spec(_OWN_PACKAGES[name]) is not None
