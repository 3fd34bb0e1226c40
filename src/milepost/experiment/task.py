"""The `Task` class that users subclass, and the values that its methods take and return.

A task says what to learn: the model, its optimizer, its data and its loss. `builders` and the
trainer call these methods.
"""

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
    """A metric that adds up over batches and ranks, where others are averaged.

    Args:
        value: This batch's number, or a tensor whose elements are added up.
    """

    value: Any


@dataclass(frozen=True)
class Output:
    """What a task's `loss`, `train_step`, `evaluate` and `decode` may return.

    Args:
        loss: The batch's mean loss, or a `(mean, weight)` pair, such as the mean over tokens and
            their number.
        metrics: The metrics by name. Each is a number, a `(value, weight)` pair, a `Sum`, a tensor
            with a value for each example, or a dict of these.
        per_example: Columns by name, with a value for each example. Hooks get them, and a decoder
            writes them out.
    """

    loss: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    per_example: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """What hooks get of one training step on this rank.

    On a GPU the values are tensors, and reading one waits for the GPU.

    Attributes:
        step: The step that has just been taken, counted from 1.
        stage: The index of its stage, counted from 0.
        metrics: Each metric as `(value, weight)`.
        per_example: The `per_example` columns of the step's `Output`.
        task: Which task of a `MultiTask` took the step, or None for a plain task.
    """

    step: int
    stage: int
    metrics: Mapping[str, tuple[Any, Any]]
    per_example: Mapping[str, Any]
    task: str | None = None


@dataclass(frozen=True)
class Signature:
    """One entry point of an exported model.

    Args:
        function: The module or function to export.
        inputs: A tuple of example arguments. The first dimension of each is the batch.
        dynamic_shapes: The dimensions that may vary, as `torch.export` takes them, if that isn't
            the batch alone.
        files: Contents by file name, such as a vocabulary, to write beside the program.

    Raises:
        UsageError: An argument has the wrong type, or a file's name isn't a plain one.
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
    """Says what to learn. Subclass it as a frozen dataclass, whose fields are its parameters.

    It needs `build_model`, `build_optimizer`, `build_data`, and `loss` or `train_step`. Each job
    that needs a model or data calls the builders itself, with the generators seeded alike.
    """

    def build_model(self) -> nn.Module:
        """Returns a new model, which Milepost moves to the device and puts into training mode."""
        raise self._missing("build_model")

    def build_optimizer(self, model: Any) -> Any:
        """Builds what trains the model.

        Args:
            model: What `build_model` returned, already sharded if the run uses FSDP2.

        Returns:
            One optimizer, or a list or dict of them.
        """
        raise self._missing("build_optimizer")

    def build_data(self, split: str) -> Any:
        """Builds the batches of one split.

        Args:
            split: "train", or the name of a split to score, such as "dev".

        Returns:
            A `Loader`, or any iterable of batches.
        """
        raise self._missing("build_data")

    def loss(self, model: Any, batch: Any) -> Any:
        """Computes one batch's loss.

        Args:
            model: The model, which may be wrapped by DDP or compiled.
            batch: One batch, already on the model's device.

        Returns:
            The batch's mean loss, or an `Output` that has it.
        """
        raise self._missing("loss")

    def build_schedule(self, optimizer: Any, steps: int) -> Any:
        """Builds the learning-rate schedule. By default there is none.

        Args:
            optimizer: What `build_optimizer` returned.
            steps: The length of this stage.

        Returns:
            A scheduler, a list or dict of them, or None. Each is stepped after every step. A
            `ReduceLROnPlateau` is stepped after each evaluation in place instead, with its score.
        """
        return None

    def build_metrics(self) -> Mapping[str, Any]:
        """Builds the metrics that need the whole set, such as an AUC. By default there are none.

        Returns:
            New objects with `update` and `compute`, by name. What `evaluate` or `decode` returns
            under such a name is passed to its `update`.
        """
        return {}

    def evaluate(self, model: Any, batch: Any) -> Any:
        """Scores one batch. By default it gives what `loss` does.

        Args:
            model: The model in evaluation mode, with its averaged weights if the run keeps any.
            batch: One batch of the split that is being scored.

        Returns:
            A mapping of metrics, or an `Output`.
        """
        return self.loss(model, batch)

    def decode(self, model: Any, batch: Any) -> Any:
        """Makes predictions for one batch. Only a task that defines this has decoder jobs.

        Args:
            model: The model, as `evaluate` gets it.
            batch: One batch of the split that is being decoded.

        Returns:
            An `Output` whose `per_example` columns are written out, a line for each example.
        """
        raise self._missing("decode")

    def signatures(self, model: Any) -> Mapping[str, Signature] | None:
        """Says what to export of `model`.

        Returns:
            A `Signature` for each entry point, by name. None, the default, exports the model
            itself, called as `loss` calls it.
        """
        return None

    def on_step(self, result: StepResult) -> None:
        """Is called after each training step, with that step's `StepResult`."""

    def train_step(self, model: Any, optimizer: Any, batch: Any) -> Any:
        """Takes over the whole step, from zeroing gradients to stepping the optimizers.

        It can't be combined with `accumulate`, `clip_norm`, `loss_scale` or float16.

        Args:
            model: The model, which may be compiled.
            optimizer: What `build_optimizer` returned.
            batch: One batch, already on the model's device.

        Returns:
            An `Output` with the step's loss and metrics.
        """
        raise self._missing("train_step")

    def extra_state(self) -> Mapping[str, Any]:
        """Names more objects to save, and to restore in place, also for scoring and export.

        Returns:
            The objects by name. They must be the same ones throughout a stage.
        """
        return {}

    def parallelize(self, model: Any, mesh: Any) -> Any:
        """Shards the model in place, for `parallel="fsdp"`. By default that goes block by block.

        Args:
            model: What `build_model` returned.
            mesh: The `DeviceMesh` of all ranks, arranged as `mesh_shape` says.
        """
        raise self._missing("parallelize")

    def mesh_shape(self, world_size: int) -> Mapping[str, int] | None:
        """Arranges the ranks for `parallelize`.

        Args:
            world_size: The number of ranks.

        Returns:
            The sizes of some of "replicate", "shard" and "tp", whose product is `world_size`. The
            ranks along "tp" take the same batches. None, the default, is one dimension.
        """
        return None

    def init_weights(self, model: Any) -> None:
        """Sets all parameters and buffers of `model`, if that was built on the meta device.

        It sees the model unsharded, so ordinary initialisation code works.
        """
        raise self._missing("init_weights")

    def _missing(self, method: str) -> UsageError:
        return UsageError(f"{type(self).__name__} needs a {method} method for this.")


def defines(task: Task, method: str) -> bool:
    """Whether the task's class overrides this method of `Task`."""
    return getattr(type(task), method) is not getattr(Task, method)


def check_task(task: object) -> None:
    """Raises UsageError unless this is an instance of `Task` that has the required methods."""
    if not isinstance(task, Task):
        hint = f" Pass {task.__name__}(), not the class." if isinstance(task, type) else ""
        raise UsageError(f"A task must be a milepost.Task, not {task!r:.80}.{hint}")
    for method in ("build_model", "build_optimizer", "build_data", "loss"):
        if not defines(task, method) and not (method == "loss" and defines(task, "train_step")):
            raise UsageError(f"{type(task).__name__} needs a {method} method.")


def can_evaluate(task: Task) -> bool:
    """Whether the task can score a batch, which one with only a `train_step` can't."""
    return defines(task, "evaluate") or defines(task, "loss")
