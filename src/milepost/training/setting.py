"""What all stages and tasks of one trainer share."""

from collections.abc import Collection
from dataclasses import dataclass

from milepost.distributed import Ranks
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.training.stopwatch import Stopwatch


@dataclass(frozen=True)
class TrainerContext:
    experiment: Experiment
    job: Context
    ranks: Ranks
    stopwatch: Stopwatch
    allow_change: Collection[str]

    @property
    def parallel(self) -> str | None:
        return (self.experiment.parallel or "ddp") if self.ranks.size > 1 else None
