"""The options that say when to save and what to keep, which every way in shares.

They are plain, checked values. `directory/keep_rules` gives `Keep` its effect.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from milepost.errors import require, require_choice, require_count, require_positive

Mode = Literal["min", "max"]
"""Whether the lowest or the highest score is the best."""
Overlap = Literal["auto", "none", "optimizer", "all"]
"""Which tensors a save may copy in the background, during the next forward and backward pass."""


@dataclass(frozen=True)
class Every:
    """How often something is due, such as a save. Give exactly one of the arguments.

    Args:
        steps: It is due whenever the step reaches or passes a multiple of this.
        seconds: It is due when this long has passed since the last time.
        overhead: A share of the time, such as 0.01. Saves come as often as they can while they take
            no more than that.
        epochs: It is due after each so many epochs of the training data.

    Raises:
        UsageError: If not exactly one is given, or it is out of range.
    """

    steps: int | None = None
    seconds: float | None = None
    overhead: float | None = None
    epochs: int | None = None

    exclusive_fields: ClassVar[bool] = True
    """Overriding one field clears the others."""

    def __post_init__(self) -> None:
        given = (self.steps, self.seconds, self.overhead, self.epochs)
        require(
            sum(value is not None for value in given) == 1,
            "Every takes exactly one of steps and seconds, or else overhead or epochs.",
        )
        require_count("epochs", self.epochs, optional=True)
        require_count("steps", self.steps, optional=True)
        require_positive("seconds", self.seconds, optional=True)
        require_positive("overhead", self.overhead, optional=True)
        require(
            self.overhead is None or self.overhead < 1,
            f"overhead is a share of the time, such as 0.01 for 1%. It can't be {self.overhead}.",
        )


@dataclass(frozen=True)
class Keep:
    """Which checkpoints stay: the union of these rules.

    Args:
        last: This many of the highest steps. None keeps all.
        every_steps: The first checkpoint at or after each multiple of this.
        every_hours: The first checkpoint, and then one for each such interval.
        best: This many of the best, by `metric`.
        metric: A key of `Checkpoint.scores`, such as `"eval_dev/loss"`.
        mode: Whether the lowest or the highest score is the best.
        unscored: The most checkpoints to keep while they wait for `metric` or for a named follower.
            Beyond it, the oldest are deleted unscored. With None they all wait, unless a save needs
            their room, but all except the newest 20 lose their optimizers' state.
        resumable: Only this many of the newest keep their optimizers' state. Older ones can still
            be scored and exported, but not resumed. With None, all can be resumed.

    Raises:
        UsageError: If a value is out of range, or `best` has no `metric`.
    """

    last: int | None = 5
    every_steps: int | None = None
    every_hours: float | None = None
    best: int = 0
    metric: str | None = None
    mode: Mode = "min"
    unscored: int | None = None
    resumable: int | None = None

    def __post_init__(self) -> None:
        require_count("last", self.last, optional=True)
        require_count("every_steps", self.every_steps, optional=True)
        require_positive("every_hours", self.every_hours, optional=True)
        require_count("best", self.best, least=0)
        require_count("unscored", self.unscored, least=0, optional=True)
        require_count("resumable", self.resumable, optional=True)
        require_choice("mode", self.mode, ("min", "max"))
        require(
            self.metric or not self.best,
            'Keeping the best checkpoints needs a metric, such as metric="eval_dev/loss".',
        )


class ScoreName(NamedTuple):
    """A key of `Checkpoint.scores`, such as `eval_dev/loss`."""

    scorer: str
    """The job that gives the score. Empty for a name without a slash, as `save` may be given."""
    metric: str

    @property
    def job(self) -> str:
        """The job to look to for this score. A name without a slash is taken for a job's."""
        return self.scorer or self.metric

    @classmethod
    def parse(cls, name: str) -> "ScoreName":
        """Splits a score's name at its first slash."""
        scorer, slash, metric = name.partition("/")
        return cls(scorer, metric) if slash else cls("", name)
