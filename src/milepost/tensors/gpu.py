"""What saves, restores and sidecars all ask of a GPU's memory."""

from contextlib import suppress

import torch

_PORTABLE = 1
"""`cudaHostRegisterPortable`: pinned for every device."""
_LEAST_MARGIN = 2 << 30


def pin(address: int, size: int, device: torch.device) -> bool:
    """Lets CUDA copy to and from this host memory by itself. False where it refuses.

    torch's own pinned memory wouldn't do, since it needn't be aligned for direct I/O.
    """
    with torch.cuda.device(device):  # Or another thread would open a context on GPU 0.
        if int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0:
            return True
        # CUDA reports the refusal again at the next kernel, which mustn't be the training's.
        with suppress(RuntimeError):
            torch.ones(1, device=device)
    return False


def unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


def margin_of(capacity: int) -> int:
    """What is left free for needs that the training hasn't shown yet, such as its longest batch."""
    return max(_LEAST_MARGIN, capacity // 10)
