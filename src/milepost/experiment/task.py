"""A task: a model, how it learns, and its data."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from milepost.errors import UsageError, require

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Sum:
    """A metric that adds up over batches and ranks, where others are averaged."""

    value: Any


@dataclass(frozen=True)
class Output:
    """What `loss`, `train_step`, `evaluate` and `decode` may return.

    A metric is a number, a `(value, weight)` pair, a `Sum`, a tensor with a value per example, or a
    dict of these. `loss` may be a pair too, such as (mean over tokens, number of tokens).
    """

    loss: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    per_example: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """One training step on this rank. On a GPU the values are tensors: reading one waits for it."""

    step: int
    stage: int
    metrics: Mapping[str, tuple[Any, Any]]
    """Each metric as (value, weight)."""
    per_example: Mapping[str, Any]
    task: str | None = None
    """Which task of a MultiTask took the step."""


@dataclass(frozen=True)
class Signature:
    """One way into an exported model: a module or a function, and example inputs.

    The first dimension of each input is the batch, unless `dynamic_shapes` (as `torch.export`
    takes them) says otherwise. `files` are written beside the program, by name: a vocabulary, say.
    """

    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    dynamic_shapes: Any = None
    files: Mapping[str, str | bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(callable(self.function), "A Signature's function must be a module or a function.")
        require(
            type(self.inputs) is tuple,
            f"A Signature's inputs are a tuple like (x,), not a {type(self.inputs).__name__}.",
        )
        require(isinstance(self.files, Mapping), "A Signature's files map names to contents.")
        for name, content in self.files.items():
            require(
                isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,100}", name),
                f"{name!r} can't be a file's name. Use letters, digits, '_', '.' and '-'.",
            )
            require(isinstance(content, str | bytes), f"The file {name} must be text or bytes.")


class Task:
    """Subclass it as a frozen dataclass, whose fields are then the task's parameters.

    It needs `build_model`, `build_optimizer`, `build_data`, and `loss` or `train_step`.
    """

    def build_model(self) -> nn.Module:
        raise self._missing("build_model")

    def build_optimizer(self, model: Any) -> Any:
        """One optimizer, or a list or dict of them."""
        raise self._missing("build_optimizer")

    def build_data(self, split: str) -> Any:
        """A `Loader`, or any iterable of batches. `split` is "train" or one to evaluate."""
        raise self._missing("build_data")

    def loss(self, model: Any, batch: Any) -> Any:
        """The batch's mean loss, or an `Output`. `model` may be wrapped by DDP or compiled."""
        raise self._missing("loss")

    def build_schedule(self, optimizer: Any, steps: int) -> Any:
        """A scheduler, or several, stepped after each of this stage's `steps`.

        A `ReduceLROnPlateau` is stepped after each evaluation in place instead, with its score.
        """
        return None

    def build_metrics(self) -> Mapping[str, Any]:
        """New objects with `update` and `compute`, for metrics that need the whole set.

        What `evaluate` or `decode` returns under such a name is passed to its `update`.
        """
        return {}

    def evaluate(self, model: Any, batch: Any) -> Any:
        """A mapping of metrics, or an `Output`. By default, what `loss` gives."""
        return self.loss(model, batch)

    def decode(self, model: Any, batch: Any) -> Any:
        """An `Output` whose `per_example` columns are written out, a line for each example."""
        raise self._missing("decode")

    def signatures(self, model: Any) -> Mapping[str, Signature] | None:
        """What to export. By default the model itself, called as `loss` calls it."""
        return None

    def on_step(self, result: StepResult) -> None:
        """Called after each training step."""

    def train_step(self, model: Any, optimizer: Any, batch: Any) -> Any:
        """Takes over the whole step, from zeroing gradients to stepping the optimizers."""
        raise self._missing("train_step")

    def extra_state(self) -> Mapping[str, Any]:
        """More parts to save and to restore in place."""
        return {}

    def parallelize(self, model: Any, mesh: Any) -> Any:
        """Shards the model in place, for `parallel="fsdp"`. By default, block by block."""
        raise self._missing("parallelize")

    def mesh_shape(self, world_size: int) -> Mapping[str, int] | None:
        """The sizes of the mesh for `parallelize`: some of "replicate", "shard" and "tp".

        The ranks along "tp" take the same batches. By default the mesh has one dimension.
        """
        return None

    def init_weights(self, model: Any) -> None:
        """Sets all parameters and buffers of a model that was built on the meta device."""
        raise self._missing("init_weights")

    def _missing(self, method: str) -> UsageError:
        return UsageError(f"{type(self).__name__} needs a {method} method for this.")


def defines(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def check_task(task: object) -> None:
    if not isinstance(task, Task):
        hint = f" Pass {task.__name__}(), not the class." if isinstance(task, type) else ""
        raise UsageError(f"A task must be a milepost.Task, not {task!r:.80}.{hint}")
    for method in ("build_model", "build_optimizer", "build_data", "loss"):
        if not defines(task, method) and not (method == "loss" and defines(task, "train_step")):
            raise UsageError(f"{type(task).__name__} needs a {method} method.")
