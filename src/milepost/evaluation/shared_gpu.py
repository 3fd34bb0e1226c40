"""Lets a sidecar use a machine's only GPU, within the memory that the trainer leaves.

The sidecar starts on the CPU. Once the trainer has reached its peak, `SharedGpu` measures what is
free, and either takes a capped share of that or takes nothing.
"""

from __future__ import annotations

import torch

from milepost.checkpoint import Checkpoint, DirectoryView, writer_state
from milepost.device.cuda import Memory, SoleGpu, margin_of
from milepost.experiment.builders import MODEL, weights_part
from milepost.experiment.experiment import Experiment
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.job_status import job_names, read_status

logger = Logger(__name__)

_CONTEXT_BYTES = 1 << 30
"""What CUDA and its libraries take in a process, outside torch's allocator and its limit."""


def share_of(memory: Memory, sidecars: int) -> int:
    """Returns the bytes that one sidecar may allocate, even if all decide at the same moment."""
    return max(0, (memory.free - margin_of(memory.total)) // sidecars - _CONTEXT_BYTES)


class SharedGpu:
    """Decides whether one sidecar moves to the trainer's GPU, once for each stage.

    `job` is the sidecar's name. `peers` are the sidecars that the run is expected to have, whether
    or not they have started.
    """

    def __init__(
        self, experiment: Experiment, run: RunDirectory, job: str, peers: set[str], card: SoleGpu
    ) -> None:
        self._experiment, self._run, self._job, self._peers = experiment, run, job, peers
        self._card = card
        self._decided_stage: int | None = None
        self.device: torch.device | None = None
        """The GPU, while this sidecar has a share of it."""

    def decide(self, checkpoint: Checkpoint, stage: int) -> None:
        """Sets `device` if this checkpoint's model fits in the sidecar's share, and logs why.

        It does nothing if the stage has been decided, or the trainer's memory may still grow.
        """
        if stage == self._decided_stage or not self._is_past_peak(checkpoint):
            return
        self._decided_stage = stage
        memory = self._card.memory()
        if memory is None:
            logger.info(
                "%s scores on the CPU: the GPU takes one process only, or nvidia-smi doesn't "
                "show its memory.",
                self._job,
            )
            return
        share = share_of(memory, self._count_sidecars())
        # The activations are unknown, and are guessed to take as much as the weights.
        needed = 2 * max(map(checkpoint.nbytes_of, {MODEL, weights_part(checkpoint)}))
        if needed >= share:
            text = "%s scores on the CPU: it needs about %.1f GiB, and the GPU can spare it %.1f."
            logger.info(text, self._job, needed / 2**30, share / 2**30)
            return
        try:
            self._card.limit_memory(share / memory.total)
        except RuntimeError as error:
            self.give_up(error)
        else:
            self.device = self._card.device
            logger.info("%s shares the GPU, and takes at most %.1f GiB.", self._job, share / 2**30)

    def give_up(self, error: Exception) -> None:
        """Warns of an error on the GPU, and stays on the CPU for the rest of this stage."""
        self.device = None
        # As text, since a record with the error itself would keep the model alive.
        logger.trouble("%s goes back to the CPU after %.200s.", self._job, repr(error))

    def release(self) -> None:
        """Gives the GPU's memory back to the driver. Call it once the model has been freed."""
        self.device = None
        self._card.lift_limit()

    def _is_past_peak(self, checkpoint: Checkpoint) -> bool:
        """Whether the trainer already holds all the memory that it is going to."""
        if writer_state(DirectoryView(self._run.train).writer()) == "finished":
            return True
        trainer = read_status(self._run, "trainer") or {}
        # A later stage may need more, and would begin before this sidecar could make room.
        last_stage = len(self._experiment.stages) - 1
        return (
            trainer.get("state") == "running"
            and trainer.get("steps_taken", 0) > 0
            and checkpoint.step > trainer.get("first_step", checkpoint.step)
            and self._experiment.stage_after(checkpoint.step - 1) == last_stage
        )

    def _count_sidecars(self) -> int:
        others = set(job_names(self._run)) - {"controller", "trainer"}
        states = {name: (read_status(self._run, name) or {}).get("state") for name in others}
        running = {name for name, state in states.items() if state == "running"}
        return len({self._job, *self._peers, *running})
