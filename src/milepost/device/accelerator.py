"""Chooses devices, moves tensors to them and keeps their generators, on any kind of accelerator.

torch is built for at most one kind, such as CUDA, Apple's MPS or Intel's XPU. Only with CUDA do
copies run beside other work. On the others each is a plain, blocking call.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from milepost.device import cuda
from milepost.errors import require

CPU = torch.device("cpu")

job_device: ContextVar[torch.device | None] = ContextVar("job_device", default=None)
"""The device of the job that is running, such as a trainer or an evaluator."""


def built_for() -> str | None:
    """Returns the kind of accelerator that this build of torch can use, such as "cuda", or None."""
    found = torch.accelerator.current_accelerator()
    return found.type if found else None


def available() -> str | None:
    """Returns the kind of accelerator that torch can use and this machine has, or None."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else None


def in_use() -> str | None:
    """Returns the kind of accelerator that this process has initialised, or None.

    Asking doesn't initialise it, which would break a later fork.
    """
    if not (kind := built_for()):
        return None
    module = torch.get_device_module(kind)
    has_started = getattr(module, "is_initialized", module.is_available)  # MPS needs no start.
    return kind if has_started() else None


def current(kind: str) -> torch.device:
    """Returns this thread's current device, which is an accelerator of this `kind`."""
    return torch.device(kind, torch.accelerator.current_device_index())


def make_current(device: torch.device) -> None:
    """Makes an accelerator this thread's current device. For the CPU it does nothing."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)


@contextmanager
def as_job_device(device: torch.device) -> Iterator[None]:
    """Makes the device `job_device` within the block, and also what a bare `.cuda()` means."""
    token = job_device.set(device)
    try:
        with torch.accelerator.device_index(None if device.type == "cpu" else device.index):
            yield
    finally:
        job_device.reset(token)


def for_trainer(chosen: str | None, local_rank: int = 0) -> torch.device:
    """Returns the `chosen` device, or else this rank's accelerator, or else the CPU.

    An accelerator without an index gets `local_rank`. Raises UsageError if the device is absent.
    """
    device = torch.device(chosen or _default_kind())
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, local_rank)
    return _present(device)


def for_sidecar(chosen: str | None, trainer: str | None, trainer_ranks: int = 1) -> torch.device:
    """Returns the `chosen` device, or else the last accelerator that is free, or else the CPU.

    `trainer` is the device that was chosen for the trainer, if any. Unless that names an index or
    the CPU, the first `trainer_ranks` accelerators count as busy.
    """
    if chosen:
        return for_trainer(chosen)
    busy = set(range(trainer_ranks))
    if trainer == "cpu":
        busy = set()
    elif trainer and (index := torch.device(trainer).index) is not None:
        busy = {index}
    kind = built_for()
    if kind is None or kind == "mps":  # Whoever trains on a Mac's CPU has a reason.
        return CPU
    spare = set(range(torch.get_device_module(kind).device_count())) - busy
    return torch.device(kind, max(spare)) if spare else CPU


def if_present(name: str) -> torch.device | None:
    """Returns the accelerator with a name such as "cuda:1", or None if this machine lacks it."""
    kind = available()
    count = torch.get_device_module(kind).device_count() if kind else 0
    return torch.device(name) if name in {f"{kind}:{index}" for index in range(count)} else None


def _default_kind() -> str:
    kind = available() or "cpu"
    # MPS has neither a second device nor collectives.
    return "cpu" if kind == "mps" and os.environ.get("WORLD_SIZE", "1") != "1" else kind


def _present(device: torch.device) -> torch.device:
    is_usable = device.type in ("cpu", built_for())
    count = torch.get_device_module(device).device_count() if is_usable else 0
    require(
        (device.index or 0) < count,
        f"There is no device {device} here: torch sees {count} of that kind.",
    )
    return device


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in pinned memory, from which CUDA copies without holding up the host.

    One that can't be pinned, or is pinned already, is returned as it is.
    """
    if not _can_be_pinned(tensor):
        return tensor
    # Pinning keeps the strides, so it fails for an expanded tensor, and fills a view's gaps.
    is_ready = tensor.is_contiguous() or tensor.is_pinned()
    return (tensor if is_ready else tensor.clone()).pin_memory()


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns the tensor on the device. To CUDA, the copy is only queued, as a prefetch.

    A source that was pinned already may still be being read, so it must not be changed yet.
    """
    if device.type != "cuda":
        return tensor.to(device)
    # From pageable memory, CUDA may make the host wait for the stream all the same.
    source = pinned(tensor)
    if _can_be_pinned(source):
        return cuda.prefetch(source, device)
    return source.to(device, non_blocking=True)


def _can_be_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def synchronize(devices: Iterable[torch.device]) -> None:
    """Returns once all the work that is queued on these devices is over."""
    for device in set(devices) - {CPU}:
        torch.accelerator.synchronize(device)


def finish_transfers(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for any `non_blocking` copy that may still be filling one of these on the host."""
    if kind := in_use():
        tensors = list(tensors)
        # CUDA finishes a copy into pageable memory before the call returns.
        if kind != "cuda" or any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
            synchronize({tensor.device for tensor in tensors} - {CPU} or [current(kind)])


@contextmanager
def seeded(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Puts an accelerator's generator back after the block, which starts from `seed` if given.

    For the CPU it does nothing.
    """
    if device.type == "cpu":
        yield
        return
    module = torch.get_device_module(device)
    before = module.get_rng_state(device)
    if seed is not None:
        with torch.accelerator.device_index(device.index):
            module.manual_seed(seed)
    try:
        yield
    finally:
        module.set_rng_state(before, device)


def name_of(device: torch.device) -> str:
    """Returns the device's kind, and the model of an accelerator."""
    describe = getattr(torch.get_device_module(device.type), "get_device_name", None)
    return f"{device.type} {describe(device)}" if describe else device.type


def generator_states() -> dict[str, Any]:
    """Returns the state of each accelerator's generator, or nothing if none is in use.

    The states are listed under the accelerator's kind, and "own_device" is this rank's index.
    """
    if not (kind := in_use()):
        return {}
    module = torch.get_device_module(kind)
    devices = [torch.device(kind, index) for index in range(module.device_count())]
    return {kind: list(map(module.get_rng_state, devices)), "own_device": _own_index(len(devices))}


def set_generator_states(saved: Mapping[str, Any]) -> None:
    """Restores what `generator_states` returned, as far as this machine has those devices.

    A rank's own state follows it to another device.
    """
    if not (saved.get(built_for() or "") and (kind := available())):
        return
    module, states = torch.get_device_module(kind), dict(enumerate(saved[kind]))
    count = module.device_count()
    if "own_device" in saved:
        states[_own_index(count)] = states[saved["own_device"]]
    # This starts the accelerator. Until then, torch would apply an earlier seed after the states.
    module.get_rng_state(current(kind))
    for index in states.keys() & range(count):
        module.set_rng_state(states[index], torch.device(kind, index))


def _own_index(count: int) -> int:
    """A script may use its local rank's device without making that the current one."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return torch.accelerator.current_device_index() or (local_rank if local_rank < count else 0)
