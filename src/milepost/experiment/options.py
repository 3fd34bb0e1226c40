"""The groups of options that an `Experiment` holds, such as `eval` and `early_stop`.

Each is a frozen dataclass that checks its own fields. Where a class names two fields in
`either_field`, an override of one resets the other. Importing this module mustn't import torch.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from milepost.checkpoint import Mode
from milepost.errors import UsageError, require, require_choice, require_count, require_positive

SPLIT = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,60}")
TRACKERS = ("wandb", "mlflow")
_DEVICE = re.compile(r"([a-z]+)(:[0-9]+)?")


def check_device(device: str | None) -> None:
    """Raises UsageError unless this is None or names a device. The device needn't be present."""
    from milepost.device.accelerator import built_for  # Commands read this module before torch.

    name = isinstance(device, str) and _DEVICE.fullmatch(device)
    require(
        device is None or (name and name[1] in ("cpu", "cuda", "mps", "xpu", built_for())),
        f'device must be like "cpu", "cuda" or "cuda:1", not {device!r}.',
    )


@dataclass(frozen=True)
class Logging:
    """How the training's metrics are logged.

    Args:
        every_steps: The interval at which their means go to TensorBoard, `metrics.jsonl` and a
            trial.
        to: The trackers that get the run's numbers too: "wandb", "mlflow" or both.
    """

    every_steps: int = 20
    to: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_count("every_steps", self.every_steps)
        require(
            isinstance(self.to, tuple | list),
            f'to must be names of trackers, like ("wandb",), not {self.to!r}.',
        )
        for name in self.to:
            require_choice("Each tracker", name, TRACKERS)
        object.__setattr__(self, "to", tuple(dict.fromkeys(self.to)))


@dataclass(frozen=True)
class Decoding:
    """What a decoder, the sidecar that runs the task's `decode`, goes over.

    Args:
        splits: The splits of the data. Each gets a job of its own.
        steps: The most batches to take. None takes all.
        samples: The most examples to take. None takes all.
        first_step: Earlier checkpoints are skipped.
        device: Where the job runs. By default that is a spare GPU, else the trainer's if there is
            room on it, else the CPU.
    """

    splits: tuple[str, ...] = ("dev",)
    steps: int | None = None
    samples: int | None = None
    first_step: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.splits, tuple | list) and all(map(SPLIT.fullmatch, self.splits)),
            f'splits must be names, like ("dev",), not {self.splits!r}.',
        )
        require_count("steps", self.steps, optional=True)
        require_count("samples", self.samples, optional=True)
        require_count("first_step", self.first_step, least=0)
        check_device(self.device)


@dataclass(frozen=True)
class Evaluation(Decoding):
    """What is evaluated, and by whom. It has the fields of `Decoding`, and two more.

    By default a sidecar scores the checkpoints. With an interval, the trainer pauses to evaluate
    instead, which is called evaluating in place.

    Args:
        every_steps: The interval at which the trainer evaluates.
        every_epochs: The same in epochs, in place of `every_steps`.
    """

    every_steps: int | None = None
    every_epochs: int | None = None

    either_field: ClassVar[tuple[str, str]] = ("every_steps", "every_epochs")

    @property
    def is_in_place(self) -> bool:
        """Whether the trainer evaluates, and not a sidecar."""
        return bool(self.every_steps or self.every_epochs)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("every_steps", self.every_steps, optional=True)
        require_count("every_epochs", self.every_epochs, optional=True)
        require(
            not (self.every_steps and self.every_epochs),
            "Evaluation takes every_steps or every_epochs, not both.",
        )


@dataclass(frozen=True)
class Exporting:
    """Which checkpoints of the weights alone are written to `exported_ckpts/` during the run.

    Args:
        every_steps: Exports at this interval, and at the last step.
        stages: Whether that happens in the last stage only, or in all.
        keep: How many of the newest such exports to keep. None keeps all.
        best: Writes the best weights so far to `exported_ckpts/best/`, each time that they improve.
        pretrained: Whether the best also go to `exported_ckpts/best_pretrained/`, for
            `from_pretrained`. None does that where the model can. With True, a model that can't is
            refused at the start.
    """

    every_steps: int | None = None
    stages: Literal["last", "all"] = "last"
    keep: int | None = 5
    best: bool = False
    pretrained: bool | None = None

    def __post_init__(self) -> None:
        require_choice("pretrained", self.pretrained, (None, True, False))
        require(self.best or not self.pretrained, "export.pretrained needs export.best.")
        require_count("every_steps", self.every_steps, optional=True)
        require_count("keep", self.keep, optional=True)
        require_choice("stages", self.stages, ("last", "all"))


@dataclass(frozen=True)
class EarlyStop:
    """Ends a run once a score has stopped improving, and keeps the best checkpoint.

    The run ends at the same step however late a sidecar's scores come, by going back if need be.

    Args:
        metric: The score to follow, named by its job and its metric.
        window: How many steps may pass without an improvement.
        tolerance: A score must beat the best by more than this to count as an improvement.
        min_steps: The run doesn't end before this step.
        mode: "min" if a lower score is better, and "max" if a higher one is.
        window_epochs: The window in epochs, in place of `window`.
    """

    metric: str = "eval_dev/loss"
    window: int = 1000
    tolerance: float = 0.0
    min_steps: int = 0
    mode: Mode = "min"
    window_epochs: int | None = None

    either_field: ClassVar[tuple[str, str]] = ("window", "window_epochs")

    def __post_init__(self) -> None:
        require(
            isinstance(self.metric, str) and re.match(r"(eval|decoder)_[^/]+/.", self.metric),
            f'metric must be a job and its metric, like "eval_dev/loss", not {self.metric!r}.',
        )
        require_count("window", self.window)
        require_count("window_epochs", self.window_epochs, optional=True)
        require(
            not self.window_epochs or self.window == EarlyStop.window,
            "EarlyStop takes window or window_epochs, not both.",
        )
        require_count("min_steps", self.min_steps, least=0)
        require(self.tolerance >= 0, f"tolerance can't be {self.tolerance}.")
        require_choice("mode", self.mode, ("min", "max"))


@dataclass(frozen=True)
class Divergence:
    """What counts as divergence beside a non-finite loss, and how often to recover from it.

    A roll-back returns to the last checkpoint on the save interval, and leaves out the offending
    data. With none left, the trainer raises `DivergedError`.

    Args:
        rollbacks: How many times to roll back. Above 0, non-finite gradients and weights count as
            divergence too.
        max_loss: A loss above this counts as divergence.
        spike: So does a loss above this many times its running mean.
        skip_steps: How many steps' data to leave out, ending with the step that diverged.
        check_weights: Refuses to save or export non-finite weights.
    """

    rollbacks: int = 0
    max_loss: float | None = None
    spike: float | None = None
    skip_steps: int = 1
    check_weights: bool = False

    def __post_init__(self) -> None:
        require_count("rollbacks", self.rollbacks, least=0)
        require_count("skip_steps", self.skip_steps)
        require_positive("max_loss", self.max_loss, optional=True)
        require(self.spike is None or self.spike > 1, f"spike must be above 1, not {self.spike}.")


@dataclass(frozen=True)
class WarmStart:
    """The weights that a new run starts from. A run that has a checkpoint ignores them.

    Args:
        path: A checkpoint, a run, a file of weights or a `save_pretrained` folder.
        rename: Maps regular expressions to replacements in the source's names. Only the first that
            matches a name applies.
        ignore: Regular expressions. A weight whose name matches one, before or after renaming, is
            left out.

    Raises:
        UsageError: A pattern or a replacement isn't valid.
    """

    path: str | Path
    rename: Mapping[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(not isinstance(self.ignore, str), f"ignore must be like ({self.ignore!r},).")
        for pattern, replacement in (*self.rename.items(), *((p, "") for p in self.ignore)):
            try:
                re.sub(pattern, replacement, "")
            except (re.error, IndexError) as error:
                raise UsageError(
                    f"{pattern!r} isn't a usable regular expression: {error}."
                ) from None
