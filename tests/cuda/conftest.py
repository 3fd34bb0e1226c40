import os

import pytest
import torch

from milepost.device.cuda import SPARE_MEMORY_VARIABLE
from tests.simulated_gpu.timeline import timeline

# Deterministic cuBLAS reads this once, at the process's first matrix product on a GPU.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def _needs_a_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    monkeypatch.delenv(SPARE_MEMORY_VARIABLE, raising=False)


@pytest.fixture
def _no_spare_memory(_needs_a_gpu, monkeypatch):
    monkeypatch.setenv(SPARE_MEMORY_VARIABLE, "0")


@pytest.fixture(params=["spare", "full"])
def _on_a_full_card_too(request):
    if request.param == "full":
        request.getfixturevalue("_no_spare_memory")


@pytest.fixture
def _racing_on_purpose(_no_spare_memory, monkeypatch):
    monkeypatch.setattr(timeline, "allows_races", True)
