"""What the loop and its duties tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from milepost.trainer.stage.active import ActiveStage
from milepost.trainer.stage.learner import StepOutcome


class Progress:
    """Where the training is now. A resume or a roll-back can move it backwards."""

    stage: ActiveStage
    """Absent while a restore builds it anew. Don't keep it: memory may hold only one model."""

    def __init__(self) -> None:
        self.step = 0
        self.stage_index = 0
        self.draws = 0
        """How many steps' data has been drawn: more than `step` once a roll-back skips some."""
        self.owes_evaluation = False
        """Whether this step's evaluation was cut short, and must be made before the next step."""

    @property
    def has_stage(self) -> bool:
        """False while a restore builds the stage anew."""
        return hasattr(self, "stage")


class Due(NamedTuple):
    """The periodic work that follows a step."""

    log: bool
    evaluation: bool
    export: bool
    save: bool

    @property
    def publishes(self) -> bool:
        """Whether the weights or their scores will be written for others to read."""
        return self.evaluation or self.export or self.save


@dataclass(slots=True)
class Step:
    """The step that has just been taken."""

    number: int
    stage: ActiveStage
    task: str | None
    """Which task of a MultiTask took it."""
    outcome: StepOutcome
    is_last: bool
    """Whether it is the last of the whole experiment."""
    due: Due
    scores: dict[str, float] = field(default_factory=dict)
    """Set by the evaluation, and saved with the checkpoint."""


class Fault(NamedTuple):
    """A sign that the training has diverged."""

    step: int
    draw: int
    """`Progress.draws` at that step."""
    reason: str


class Duty(Protocol):
    """A piece of work that the loop does after each step, such as logging or saving."""

    def after_step(self, step: Step) -> Fault | None:
        """Does the work if it is due. On a fault, the loop skips later duties and rolls back."""
