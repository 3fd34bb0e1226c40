"""The tuner's side of a run."""

from collections.abc import Mapping

from milepost.checkpoint import Checkpoint
from milepost.errors import DivergedError
from milepost.experiment.experiment import Experiment


class Trial:
    """Subclass it to steer a run. A true result from either report stops the run."""

    name: str = "trial"

    def override(self, experiment: Experiment) -> Experiment:
        """The experiment with this trial's parameters, as `dataclasses.replace` gives it."""
        return experiment

    def should_stop(self) -> bool:
        return False

    def report_train(self, step: int, metrics: Mapping[str, float]) -> bool | None:
        """Gets the training's metrics at the logging interval."""
        return False

    def report_eval(
        self, step: int, metrics: Mapping[str, float], checkpoint: Checkpoint | None
    ) -> bool | None:
        """Gets the reporting job's scores. `checkpoint` is None where the step has none (now)."""
        return False

    def report_done(self, infeasible: bool, reason: str) -> None:
        """The run has ended; as infeasible where it diverged or ran out of memory."""


def is_infeasible(error: BaseException | None) -> bool:
    """Whether a failure is the parameters' doing: divergence, or running out of memory."""
    if isinstance(error, DivergedError | MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # torch gives a failed allocation on the CPU no class of its own.
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
