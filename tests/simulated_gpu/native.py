"""Loads the library that `make` builds from `device.cpp`. Nothing here imports torch."""

import ctypes
import enum
import functools
import importlib.machinery
import os
from pathlib import Path

from tests.simulated_gpu import KIND

LIBRARY = Path(__file__).parents[2] / ".tools/simulated_gpu.so"
CAPACITY = 8 << 30

Request = enum.IntEnum(
    "Request",
    "NEW_STREAM RECORD BLOCK QUERY_EVENT WAIT_FOR_EVENT QUERY_STREAM WAIT_FOR_STREAM "
    "WAIT_FOR_DEVICE",
    start=0,
)
Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Usage(ctypes.Structure):
    """One device's memory, in bytes. Setting `limit` makes allocations beyond it fail."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("capacity", "limit"))


def objection():
    """Why the simulator mustn't be loaded here, if there is a reason."""
    torch = Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent
    if list(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/kfd").exists():
        return "this machine has a real one"
    if list(torch.glob("lib/libc10_*")):
        return "torch is built for a real one"
    return None


def device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    return len({"0", "1"}.intersection(visible.split(",")))


@functools.cache
def library():
    loaded = ctypes.CDLL(str(LIBRARY))
    loaded.install.argtypes = [ctypes.c_bool, ctypes.c_int, ctypes.c_int64]
    loaded.usage_of.restype = ctypes.POINTER(Usage)
    loaded.current_stream_of.restype = ctypes.c_int64
    loaded.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    loaded.pin.argtypes = [ctypes.c_int64, ctypes.c_int64]
    for function in (loaded.unpin, loaded.is_pinned):
        function.argtypes, function.restype = [ctypes.c_int64], ctypes.c_bool
    return loaded


def install():
    if reason := objection():
        raise RuntimeError(f"The simulated GPU can't be used, since {reason}.")
    library().install(KIND == "cuda", device_count(), CAPACITY)


def usage_of(device):
    return library().usage_of(device).contents
