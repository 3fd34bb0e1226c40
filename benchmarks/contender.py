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
    """Raises if a save shared files, since it then did less work than it is credited with."""
    if checkpoint.new_bytes != checkpoint.nbytes:
        raise RuntimeError(
            f"A full save wrote only {checkpoint.new_bytes:,} of {checkpoint.nbytes:,} bytes."
        )


class Contender(ABC):
    """One way to save and restore the workload's state, in a folder of its own."""

    def __init__(self, workload: Workload, root: Path) -> None:
        self.workload, self.root = workload, root

    def folder(self, step: int) -> Path:
        """Returns the folder that holds this step's checkpoint."""
        return self.root / names.folder_name(step)

    @abstractmethod
    def save(self, step: int) -> Wait:
        """Returns as soon as the loop may continue, with a function that waits for the writing."""

    def finish_copy(self) -> None:  # noqa: B027
        """Returns once the optimizer may take its step. Only an overlapped copy needs this."""

    @abstractmethod
    def restore(self, step: int) -> None:
        """Loads this step into the workload's live tensors."""

    def other_restores(self) -> dict[str, Callable[[int], None]]:
        """Returns the library's other ways to read, by name. The fastest depends on the machine."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Frees threads, processes and buffers, where there are any."""


class Milepost(Contender):
    """A `Checkpointer` that deletes nothing, and whose saves must all be full ones."""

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
