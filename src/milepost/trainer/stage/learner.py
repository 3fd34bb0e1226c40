"""One task's optimizers, schedules and data, and the training step that it takes with them.

This is where the forward pass, the backward pass and the optimizers run. `ActiveStage` chooses the
learner for each step, and advances the schedules afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from milepost.data.batches import require_same_for_peers, to_device
from milepost.data.endless import TrainingData
from milepost.errors import UsageError
from milepost.evaluation.aggregation import Mean, Tally, as_output, read_metrics, scalar_of
from milepost.experiment.task import Output, Task, defines
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage import gradients, parallel
from milepost.trainer.stage.optimization import Optimization, Precision


class StepOutcome(NamedTuple):
    """What one step gives to the loop on this rank: its metrics and its per-example columns."""

    metrics: dict[str, Mean]
    per_example: list[Mapping[str, Any]]
    """The columns of each micro-batch."""


class Learner:
    """Trains one task's model. It builds the optimizers, and wraps the model for DDP or compiling.

    `steps` is the length of the stage, which the task's schedule is built for.
    """

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        data: TrainingData,
        steps: int,
        context: TrainerContext,
        precision: Precision,
    ) -> None:
        self.task, self.model, self.data = task, model, data
        self.optimization = Optimization(task, model, steps)
        self._optimizers = self.optimization.optimizers
        self._context, self._precision = context, precision
        self._experiment = experiment = context.experiment
        self._has_own_step = defines(task, "train_step")
        self._is_on_cpu = context.job.device.type == "cpu"
        self._is_one_batch = experiment.accumulate == 1 and context.ranks.size == 1
        self._measures_norm = bool(experiment.clip_norm or experiment.divergence.rollbacks)
        self._share: Callable[[], float] = lambda: 1.0
        """This rank's share of the step's examples, for averaging a `train_step`'s gradients."""
        self.largest_weight: float | None = None
        """The largest total loss weight of any step on several ranks. Losses are scaled by it."""
        self._has_drawn = False
        self._is_replicated = context.parallel == "ddp" and not self._has_own_step
        if context.parallel == "ddp" and self._has_own_step:
            gradients.average_at_each_step(self._optimizers, lambda: self._share())
        self.list_parameters()
        self._wrap()

    def list_parameters(self) -> None:
        """Notes which parameters are trained. Call it whenever an optimizer has been given more."""
        self._trained = self.optimization.trained
        inside = dict.fromkeys(self.model.parameters())
        self._outside_model = [p for p in self._trained if p not in inside]
        self._parameters = [*inside, *self._outside_model]

    def _wrap(self) -> None:
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        self._wrapped: Any = self.model
        self._no_sync: Any = nullcontext
        if self._is_replicated:
            self._wrapped = parallel.replicate(self.model)
            self._no_sync = self._wrapped.no_sync
        if chosen := self._experiment.compile:
            backend = "inductor" if chosen is True else chosen
            # Dynamic kernels depend on the sizes seen so far, which a resume would change.
            self._wrapped = torch.compile(self._wrapped, backend=backend, dynamic=False)

    def skip_step(self) -> None:
        """Draws one step's batches and doesn't train on them, as after a roll-back."""
        for _ in range(self._experiment.accumulate):
            self._next_batch()

    def take_step(self) -> StepOutcome:
        """Draws one step's batches, and updates the weights.

        Raises UsageError if the task's `loss` gives nothing that has a gradient.
        """
        # DDP averages only the gradients of what was trainable when it was made.
        if self._is_replicated and self._trainable != [p.requires_grad for p in self._parameters]:
            self._wrap()
        rate = self._optimizers[0].param_groups[0].get("lr")
        if self._has_own_step:
            outcome, examples = self._run_own_step()
        else:
            for parameter in self._parameters:
                parameter.grad = None
            outcome, examples = self._backward_once() if self._is_one_batch else self._accumulate()
            self._update(outcome.metrics)
        outcome.metrics.setdefault("num_samples_in_batch", Mean(examples, 1.0))
        if rate is not None:
            if type(rate) is not float:
                rate = scalar_of(rate) if isinstance(rate, torch.Tensor) else float(rate)
            outcome.metrics.setdefault("learning_rate", Mean(rate, 1.0))
        return outcome

    def _next_batch(self) -> tuple[Any, int]:
        batch = next(self.data)
        self._context.note_batch(batch)
        return batch, self.data.examples

    def _draw(self) -> tuple[Any, int]:
        stopwatch = self._context.stopwatch
        stopwatch.switch("data")
        batch, examples = self._next_batch()
        stopwatch.switch("steps")
        if not self._has_drawn:
            self._has_drawn = True
            require_same_for_peers(batch, self._context.ranks)
        return batch if self._is_on_cpu else to_device(batch, self._context.job.device), examples

    def _run_own_step(self) -> tuple[StepOutcome, int]:
        batch, examples = self._draw()
        ranks = self._context.ranks
        totals = ranks.start_reducing([examples], "SUM")
        self._share = lambda: examples / _or_one(totals()[0])
        with self._precision.autocast(cache=False):
            output = as_output(self.task.train_step(self._wrapped, self.optimization.built, batch))
        metrics = read_metrics(output, examples) if examples else {}
        return StepOutcome(metrics, [output.per_example]), int(totals()[0]) // ranks.peers

    def _forward(self, batch: Any) -> tuple[Output, torch.Tensor]:
        with self._precision.autocast():
            output = as_output(self.task.loss(self._wrapped, batch))
        loss = output.loss[0] if type(output.loss) is tuple and output.loss else output.loss
        if not isinstance(loss, torch.Tensor) or not loss.requires_grad:
            raise UsageError(
                f"{type(self.task).__name__}.loss must give a tensor that has a gradient, or an "
                f"Output with one as its loss, not {loss!r:.80}."
            )
        if type(output.loss) is tuple:
            # A loss with a weight of 0 isn't checked, so a NaN would show only in the gradients.
            self._measures_norm = True
        return output, loss.mean() if loss.ndim else loss

    def _backward_once(self) -> tuple[StepOutcome, int]:
        batch, examples = self._draw()
        output, loss = self._forward(batch)
        self._precision.backward(loss)
        return StepOutcome(read_metrics(output, examples), [output.per_example]), examples

    def _accumulate(self) -> tuple[StepOutcome, int]:
        """Gives the gradients of one large batch, by weighting every rank's micro-batches."""
        count, ranks = self._experiment.accumulate, self._context.ranks
        tally, samples = Tally(), 0
        per_example: list[Mapping[str, Any]] = []
        weights: list[Any] = []
        # The total weight isn't known yet. Estimate it now, and correct it below. The ranks need
        # one estimate, and an earlier step's spares them a wait between forward and backward.
        expected: Any = self.largest_weight if ranks.size > 1 else None
        for index in range(count):
            batch, examples = self._draw()
            with nullcontext() if index == count - 1 else self._no_sync():
                output, loss = self._forward(batch)
                metrics = read_metrics(output, examples)
                weights.append(weight := metrics["loss"].weight * bool(examples))
                if expected is None:
                    expected = _or_one(self._over_ranks(weight, 0)[0]) * count
                # A loss over nothing may be NaN, so this is worth a wait for the GPU's weight.
                if ranks.size > 1 or weight:
                    self._precision.backward(loss * (weight * ranks.size / expected))
            samples += examples
            if examples:
                tally.add(metrics)
                per_example.append({k: _copied(v) for k, v in output.per_example.items()})
        total_weight, total_samples = self._over_ranks(sum(weights), samples)
        if ranks.size > 1:  # DDP and FSDP2 average only the model's own gradients.
            gradients.all_reduce(self._outside_model, 1 / ranks.size)
            self.largest_weight = max(total_weight, self.largest_weight or 0) or None
        correction = expected / _or_one(total_weight)
        if isinstance(correction, torch.Tensor) or correction != 1:
            for parameter in self._trained:
                gradients.scale(parameter, correction)
        return StepOutcome(tally.combined(), per_example), int(total_samples) // ranks.peers

    def _over_ranks(self, weight: Any, examples: int) -> list[Any]:
        """Adds both up over the ranks. A single rank keeps its tensor, to spare a GPU sync."""
        ranks = self._context.ranks
        return [weight, examples] if ranks.size == 1 else ranks.total([float(weight), examples])

    def _update(self, metrics: dict[str, Mean]) -> None:
        if self._measures_norm:
            self._precision.unscale(self._optimizers)
            norm = gradients.total_norm(self._trained)
            value = scalar_of(norm)
            weight: Any = 1.0
            if self._precision.scaler:
                # Overflows are routine with a loss scale. Leave them out of the metric, and don't
                # let clipping spread a NaN to the other gradients.
                weight = scalar_of(norm.isfinite())
                norm = norm.nan_to_num(nan=torch.inf, posinf=torch.inf)
            metrics["grad_norm"] = Mean(value, weight)
            if limit := self._experiment.clip_norm:
                gradients.clip(self._trained, limit, norm)
        self._precision.step(self._optimizers)


def _copied(value: Any) -> Any:
    """Copies a tensor, whose memory the next micro-batch may reuse, as a CUDA graph does."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _or_one(weight: Any) -> Any:
    """Returns 1 in place of 0. It has no branch, which for a tensor would wait for the GPU."""
    return weight + (weight == 0)
