"""Reads any range of a tensor's bytes, in row-major order, however it lies in memory.

Saves and fingerprints work in chunks with this, so no tensor has to be made contiguous whole.
"""

import ctypes
import threading
from collections.abc import Iterator

import torch

_ALL_MEMORY = ctypes.c_char * (1 << 48)
"""One type serves every size, since ctypes is slow to make a new one."""
_other_devices = threading.Lock()
"""Only the CPU and CUDA are known to take copies from several threads at once."""


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor's memory holds just its values, in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def flat_bytes(dense: torch.Tensor) -> torch.Tensor:
    """Returns a flat `uint8` view of a tensor that `is_dense`."""
    # `view(-1)` would leave a single element whatever stride it had.
    return dense.detach().as_strided([dense.numel()], [1]).view(torch.uint8)


def memory_at(address: int, size: int) -> memoryview:
    """Returns a writable view of host memory, which the caller must keep alive."""
    return memoryview(_ALL_MEMORY.from_address(address)).cast("B")[:size]


def copy_range(
    target: torch.Tensor, source: torch.Tensor, start: int, *, non_blocking: bool = False
) -> None:
    """Fills `target`, which is flat `uint8`, with the source's bytes from `start`."""
    first, elements = start // source.element_size(), target.view(source.dtype)
    source = source.detach().view(-1) if source.is_contiguous() else source.detach()
    done = 0
    for box in _boxes(source, first, first + len(elements)):
        # From a GPU, torch would apply a view's sign on the host, before the values have arrived.
        plain = box.resolve_conj().resolve_neg()
        elements[done : done + box.numel()].view(box.shape).copy_(plain, non_blocking=non_blocking)
        done += box.numel()


def copy_to_host(address: int, source: torch.Tensor, start: int, size: int) -> None:
    """Copies `size` of the source's bytes, from `start`, to the host memory at `address`.

    For a dense CPU tensor it uses only the caller's core.
    """
    if source.is_cpu and is_dense(source):
        # `copy_` would start a second OpenMP team, which fights the training's for the cores.
        ctypes.memmove(address, address_in(source, start, size), size)
        return
    target = torch.frombuffer(memory_at(address, size), dtype=torch.uint8)
    if source.is_cpu or source.is_cuda:
        copy_range(target, source, start)
    else:
        with _other_devices:
            copy_range(target, source, start)


def address_in(dense: torch.Tensor, start: int, size: int) -> int:
    """Returns the address of a dense tensor's byte `start`.

    Raises RuntimeError if it no longer has `size` bytes from there, since reading them could crash.
    """
    address = dense.data_ptr()
    if not address or start + size > dense.nbytes:
        raise RuntimeError("A tensor was resized or freed while it was being read.")
    return address + start


def _boxes(tensor: torch.Tensor, first: int, end: int) -> Iterator[torch.Tensor]:
    """Views that hold the elements from `first` to before `end`, in order."""
    if (first, end) == (0, tensor.numel()):
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    while first < end:
        index, inside = divmod(first, row)
        if rows := 0 if inside else (end - first) // row:
            yield tensor[index : index + rows]
            first += rows * row
        else:
            stop = min(row, end - index * row)
            yield from _boxes(tensor[index], inside, stop)
            first += stop - inside
