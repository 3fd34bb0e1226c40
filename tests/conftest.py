"""What holds for every test: no network, no GPU unless asked for, and which files are slow."""

import compileall
import gc
import os
import socket
import sys
from itertools import pairwise
from pathlib import Path

# Most tests compare with results of the CPU, and start more ranks than a machine has GPUs.
if any("tests/cuda" in word for before, word in pairwise(sys.argv) if before != "--ignore"):
    os.environ["MILEPOST_TEST_GPU"] = "1"
elif not os.environ.get("MILEPOST_TEST_GPU"):
    os.environ.update(CUDA_VISIBLE_DEVICES="")

import pytest
import torch

from tests import simulated_gpu

# A port that is ours and refuses every connection, for a URL that a test didn't mean to open.
_NOWHERE = socket.socket()
_NOWHERE.bind(("127.0.0.1", 0))
_DEAD_END = f"http://127.0.0.1:{_NOWHERE.getsockname()[1]}"

# Child processes inherit these: nothing may leave this machine, and tests share two cores.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=_DEAD_END,
    DO_NOT_TRACK="true",
    GCE_METADATA_HOST=_DEAD_END.removeprefix("http://"),
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # Its gRPC client takes no other endpoint.
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    NO_GCE_CHECK="true",
    OMP_NUM_THREADS="1",
    STORAGE_EMULATOR_HOST=_DEAD_END,
    USE_HUB_KERNELS="0",  # On a GPU, Transformers would download some.
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_BASE_URL=_DEAD_END,
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=_DEAD_END,
)


_TESTS = Path(__file__).parent
# Every test in these is `slow`: they import large libraries, start many interpreters or ranks, or
# need a GPU or a server. Any other slow test carries the marker itself.
_SLOW_PATHS = {
    _TESTS / name
    for name in (
        "checkpoint/load/test_ranks_layouts.py",
        "cuda",
        "faults",
        "integrations",
        "launch/test_late_failures.py",
        "launch/test_spawning.py",
        "launch/test_stalls.py",
        "launch/test_torchrun_agents.py",
        "s3",
        "simulated_gpu",
        "soak",
        "test_benchmarks.py",
        "test_examples.py",
        "trainer/test_meshes.py",
        "tuning/test_workers.py",
    )
}


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, as in many containers, each new process would compile it again.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(_TESTS.parent / "src", quiet=2)


def pytest_ignore_collect(collection_path, config):
    """Spares `-m "not slow"` the import of modules in which it would select nothing."""
    if config.option.markexpr == "not slow" and collection_path in _SLOW_PATHS:
        return True
    return None


def pytest_itemcollected(item):
    if not _SLOW_PATHS.isdisjoint([item.path, *item.path.parents]):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all of torch, Transformers and ONNX.


@pytest.fixture(autouse=True)
def _same_start_for_every_test():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_fsync_in_fast_tests(request):
    """Saves a third of a small run's time. Slow tests, storage's tests and ranks still sync.

    Only a power cut could show the difference, and `tests.checkpoint.power_loss` simulates those.
    """
    with pytest.MonkeyPatch.context() as patch:
        is_about_storage = request.path.is_relative_to(_TESTS / "storage")
        if not (is_about_storage or request.node.get_closest_marker("slow")):
            patch.setattr(os, "fsync", os.fstat)  # It still refuses a closed descriptor.
        yield


@pytest.fixture(autouse=bool(simulated_gpu.KIND))
def _no_race_on_the_simulated_gpu():
    """The code under test may have caught the error, or met it on another thread."""
    from tests.simulated_gpu.timeline import timeline

    yield
    torch.accelerator.synchronize()
    races, timeline.races = timeline.races, []
    assert races == []
