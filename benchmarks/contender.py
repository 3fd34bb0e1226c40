"""What the benchmark asks of a checkpointing library, and Milepost's answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import milepost as mp
from benchmarks.workload import Workload
from milepost.checkpoint.format import names
from milepost.checkpoint.policy import Overlap

Wait = Callable[[], object]


def require_full(checkpoint: mp.Checkpoint) -> None:
    """A save that shared files did less work than the full save that it is counted as."""
    if checkpoint.new_bytes != checkpoint.nbytes:
        raise RuntimeError(
            f"A full save wrote only {checkpoint.new_bytes:,} of {checkpoint.nbytes:,} bytes."
        )


class Contender(ABC):
    def __init__(self, workload: Workload, root: Path) -> None:
        self.workload, self.root = workload, root

    def folder(self, step: int) -> Path:
        return self.root / names.folder_name(step)

    @abstractmethod
    def save(self, step: int) -> Wait:
        """Returns as soon as the loop may go on, with a way to wait until all is written."""

    def finish_copy(self) -> None:  # noqa: B027
        """Returns once the optimizer may take its step. Only an overlapped copy needs this."""

    @abstractmethod
    def restore(self, step: int) -> None:
        """Into the workload's live tensors."""

    def other_restores(self) -> dict[str, Callable[[int], None]]:
        """Where the library has more ways to read, and the fastest depends on the machine."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Frees threads, processes and buffers, where there are any."""


class Milepost(Contender):
    def __init__(
        self, workload: Workload, root: Path, overlap: Overlap = "none", memory: int | None = None
    ) -> None:
        super().__init__(workload, root)
        self._saver = mp.Checkpointer(root, keep=mp.Keep(last=None), overlap=overlap, memory=memory)

    def save(self, step: int) -> Wait:
        future = self._saver.save(step, self.workload.parts)
        return lambda: require_full(future.result())

    def finish_copy(self) -> None:
        self._saver.finish_copy()

    def restore(self, step: int) -> None:
        self._saver.resume(self.workload.parts)

    def close(self) -> None:
        self._saver.close()
