"""The `Trial` class, through which a tuner sets a run's parameters, follows it and stops it.

`milepost tune` implements it for Optuna, in `tuning/`. Users subclass it for other tuners.
"""

from collections.abc import Mapping

from milepost.checkpoint import Checkpoint
from milepost.errors import DivergedError
from milepost.experiment.experiment import Experiment


class Trial:
    """Subclass it to steer a run, and give it to a `Trainer` or a `RunnerManager`.

    Attributes:
        name: What the tuner calls this trial.
    """

    name: str = "trial"

    def override(self, experiment: Experiment) -> Experiment:
        """Applies this trial's parameters before the run starts.

        Args:
            experiment: The experiment as it was declared.

        Returns:
            A copy with the trial's values, as `dataclasses.replace` gives it.
        """
        return experiment

    def should_stop(self) -> bool:
        """Returns whether the run should stop now. It is asked throughout training."""
        return False

    def report_train(self, step: int, metrics: Mapping[str, float]) -> bool | None:
        """Receives the training's metrics at each logged step.

        Args:
            step: The step that was logged.
            metrics: The means over the logging interval.

        Returns:
            True to stop the run.
        """
        return False

    def report_eval(
        self, step: int, metrics: Mapping[str, float], checkpoint: Checkpoint | None
    ) -> bool | None:
        """Receives each set of scores of the experiment's `reporting_job`.

        Args:
            step: The step that was scored.
            metrics: The scores, named without their job.
            checkpoint: That step's checkpoint, or None if it isn't saved yet or has been deleted.

        Returns:
            True to stop the run.
        """
        return False

    def report_done(self, infeasible: bool, reason: str) -> None:
        """Is called when the run has ended.

        Args:
            infeasible: Whether it diverged or ran out of memory.
            reason: Why it ended, in words.
        """


def is_infeasible(error: BaseException | None) -> bool:
    """Whether a failure is the parameters' doing: divergence, or running out of memory."""
    if isinstance(error, DivergedError | MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # torch gives a failed allocation on the CPU no class of its own.
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
