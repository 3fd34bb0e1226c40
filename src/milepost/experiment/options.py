"""An experiment's groups of options."""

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
    from milepost.device.accelerator import built_for  # Commands read this module before torch.

    name = isinstance(device, str) and _DEVICE.fullmatch(device)
    require(
        device is None or (name and name[1] in ("cpu", "cuda", "mps", "xpu", built_for())),
        f'device must be like "cpu", "cuda" or "cuda:1", not {device!r}.',
    )


@dataclass(frozen=True)
class Logging:
    every_steps: int = 20
    to: tuple[str, ...] = ()
    """The trackers that get the run's numbers too: "wandb", "mlflow" or both."""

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
    """How a sidecar goes over its data. `steps` limits the batches, and `samples` the examples."""

    splits: tuple[str, ...] = ("dev",)
    steps: int | None = None
    samples: int | None = None
    first_step: int = 0
    device: str | None = None
    """By default a spare GPU, else the trainer's if there is room on it, else the CPU."""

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
    every_steps: int | None = None
    """Has the trainer itself evaluate at this interval, in a sidecar's stead."""
    every_epochs: int | None = None
    """The same, in epochs."""

    either_field: ClassVar[tuple[str, str]] = ("every_steps", "every_epochs")

    @property
    def is_in_place(self) -> bool:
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
    """Which plain checkpoints, with the weights alone, go to `exported_ckpts/`."""

    every_steps: int | None = None
    """At this interval, and at the last step."""
    stages: Literal["last", "all"] = "last"
    keep: int | None = 5
    best: bool = False
    """The best so far goes to `exported_ckpts/best/`, each time that it improves."""
    pretrained: bool | None = None
    """Whether the best also goes to `exported_ckpts/best_pretrained/`, for `from_pretrained`.

    None does that where the model can. With True, a model that can't is refused at the start.
    """

    def __post_init__(self) -> None:
        require_choice("pretrained", self.pretrained, (None, True, False))
        require(self.best or not self.pretrained, "export.pretrained needs export.best.")
        require_count("every_steps", self.every_steps, optional=True)
        require_count("keep", self.keep, optional=True)
        require_choice("stages", self.stages, ("last", "all"))


@dataclass(frozen=True)
class EarlyStop:
    """Ends the run once `metric` hasn't improved by more than `tolerance` for `window` steps."""

    metric: str = "eval_dev/loss"
    window: int = 1000
    tolerance: float = 0.0
    min_steps: int = 0
    mode: Mode = "min"
    window_epochs: int | None = None
    """In place of `window`."""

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
    """What counts as divergence beside a non-finite loss, and how often to recover from it."""

    rollbacks: int = 0
    max_loss: float | None = None
    spike: float | None = None
    """A loss above this many times its running mean."""
    skip_steps: int = 1
    """How many steps' data to leave out after a roll-back, ending with the offending step's."""
    check_weights: bool = False
    """Refuses to publish a checkpoint with non-finite weights."""

    def __post_init__(self) -> None:
        require_count("rollbacks", self.rollbacks, least=0)
        require_count("skip_steps", self.skip_steps)
        require_positive("max_loss", self.max_loss, optional=True)
        require(self.spike is None or self.spike > 1, f"spike must be above 1, not {self.spike}.")


@dataclass(frozen=True)
class WarmStart:
    """First weights, from a checkpoint, a run, a file of weights or a `save_pretrained` folder.

    `rename` maps regular expressions to replacements, on the source's names. Names that match an
    `ignore` expression, before or after renaming, are left out.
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
