"""The other libraries, each in the fastest of its documented configurations.

Each imports its library only when it takes its turn.
"""

import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch.utils.serialization import config as serialization

from benchmarks.contender import Contender, Wait
from benchmarks.workload import Workload, tensors_in

_WRITER_THREADS = 2


def _already_written() -> None:
    """The wait of a library that writes on the loop's thread."""


def _copy_into(workload: Workload, loaded: Mapping[str, torch.Tensor]) -> None:
    for name, live in workload.tensors().items():
        live.copy_(loaded[name])


class TorchSave(Contender):
    """`torch.save`, without the CRC, which `torch.load` never checks."""

    def save(self, step: int) -> Wait:
        self.folder(step).mkdir()
        pinned = self.workload.device.type == "cuda"
        options = {"save.compute_crc32": False, "save.use_pinned_memory_for_d2h": pinned}
        with serialization.patch(options):  # type: ignore[attr-defined]
            torch.save(self.workload.state_dicts(), self.folder(step) / "state.pt")
        return _already_written

    def restore(self, step: int, mmap: bool = True) -> None:
        loaded = torch.load(self.folder(step) / "state.pt", "cpu", mmap=mmap)
        _copy_into(self.workload, tensors_in(loaded))

    def other_restores(self) -> dict[str, Callable[[int], None]]:
        return {"torch.save, no mmap": partial(self.restore, mmap=False)}


class Safetensors(Contender):
    """The safetensors library, with all the tensors in one file."""

    def save(self, step: int) -> Wait:
        from safetensors.torch import save_file

        self.folder(step).mkdir()
        save_file(self.workload.tensors(), self.folder(step) / "state.safetensors")
        return _already_written

    def restore(self, step: int, backend: str = "mmap") -> None:
        from safetensors.torch import load_file

        loaded = load_file(self.folder(step) / "state.safetensors", backend=backend)
        _copy_into(self.workload, loaded)

    def other_restores(self) -> dict[str, Callable[[int], None]]:
        return {"safetensors, no mmap": partial(self.restore, backend="pread")}


class DistributedCheckpoint(Contender):
    """`async_save`: as it comes, with a reused stager, or with one that copies on a thread."""

    def __init__(
        self, workload: Workload, root: Path, staging: Literal["fresh", "reused", "overlapped"]
    ) -> None:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(workload, root)
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        on_gpu = workload.device.type == "cuda"
        options = StagingOptions(
            use_pinned_memory=on_gpu,
            use_shared_memory=False,
            use_async_staging=staging == "overlapped",
            use_non_blocking_copy=on_gpu,
        )
        self._stager = None if staging == "fresh" else DefaultStager(options)
        self._staging: Future[None] | None = None
        self._kept_open = ExitStack()
        if self._stager:  # torch 2.11 closes this after each save, and then fails at the next.
            self._kept_open.enter_context(patch.object(self._stager._state_dict_stager, "close"))

    def save(self, step: int) -> Wait:
        from torch.distributed.checkpoint.filesystem import FileSystemWriter
        from torch.distributed.checkpoint.state_dict_saver import async_save

        response = async_save(
            self.workload.state_dicts(),
            storage_writer=FileSystemWriter(self.folder(step), thread_count=_WRITER_THREADS),
            async_stager=self._stager,
            no_dist=True,
        )
        if isinstance(response, Future):
            return response.result
        self._staging = response.staging_completion
        wait: Wait = response.upload_completion.result
        return wait

    def finish_copy(self) -> None:
        if self._staging:
            self._staging.result()

    def restore(self, step: int) -> None:
        from torch.distributed.checkpoint.state_dict_loader import load

        load(self.workload.state_dicts(), checkpoint_id=self.folder(step), no_dist=True)

    def close(self) -> None:
        self._kept_open.close()
        if self._stager:
            self._stager.close()


class TorchCheckpointing(Contender):
    """Copies in the background, and writes from a process. ext4 refuses its direct writes."""

    def __init__(self, workload: Workload, root: Path) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(workload, root)
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        config = CheckpointManager.Config(storage_config=storage)
        config.save.writer_config.file_write_max_threads = _WRITER_THREADS
        config.subprocess_init_fn = _skip_crc
        self._manager = config.build()

    def save(self, step: int) -> Wait:
        written: Any = self._manager.save(str(self.folder(step)), self.workload.state_dicts())
        wait: Wait = written.result
        return wait

    def finish_copy(self) -> None:
        with self._manager.lock():
            pass

    def restore(self, step: int) -> None:
        self._manager.load(self.folder(step), into=self.workload.state_dicts())

    def close(self) -> None:
        self._manager.close()


def _skip_crc() -> None:
    torch.serialization.set_crc32_options(False)


class Orbax(Contender):
    """Orbax, uncompressed. It copies NumPy views, where it would take JAX arrays for immutable."""

    def __init__(self, workload: Workload, root: Path) -> None:
        import orbax.checkpoint as ocp  # type: ignore[import-untyped]

        super().__init__(workload, root)
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(use_compression=False)
        )

    def save(self, step: int) -> Wait:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.workload.tensors().items()}
        self._checkpointer.save(self.folder(step), arrays)
        wait: Wait = self._checkpointer.wait_until_finished
        return wait

    def restore(self, step: int) -> None:
        arrays: dict[str, Any] = self._checkpointer.restore(self.folder(step))
        _copy_into(self.workload, {name: torch.as_tensor(x) for name, x in arrays.items()})

    def close(self) -> None:
        self._checkpointer.close()
