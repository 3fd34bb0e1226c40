"""Scores any Checkpointer's directory from another process, with no Experiment."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from milepost.building.builders import AVERAGED, weights_part
from milepost.checkpoint import (
    MANIFEST,
    Checkpoint,
    check_follower_name,
    is_weight_file,
    read_weights,
    step_of,
    weight_file_in,
)
from milepost.data.passes import Passes, rewindable
from milepost.errors import (
    DamagedError,
    MismatchError,
    first_few,
    require,
    require_count,
    require_positive,
)
from milepost.experiment.context import Context
from milepost.run.events import write_events
from milepost.run.results import log_end_of_evaluation
from milepost.scoring.evaluation import TOTAL_SAMPLES, Scorer
from milepost.sidecar.follower import Follower, Metrics, score_checkpoint
from milepost.storage import Location, Place, locate
from milepost.tensors import modes, wrappers
from milepost.tensors.weights import Receiver, transfer

logger = logging.getLogger(__name__)


class SidecarEvaluator:
    """Restores each checkpoint's weights into `model`, and runs `evaluate(model, batch)` on `data`.

    `checkpoint_dir` may also be one checkpoint, or with its `step` a bare `.safetensors` file or a
    `save_pretrained` folder.
    `metrics` holds objects with `update` and `compute`; `callbacks` get the step and the metrics.
    The weights are the checkpoint's `part`: by default `averaged` where it has one, else `model`.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        checkpoint_dir: Place,
        *,
        evaluate: Callable[[Any, Any], Any],
        name: str = "eval",
        log_dir: Place | None = None,
        steps: int | None = None,
        max_evaluations: int | None = None,
        all_checkpoints: bool = False,
        callbacks: Iterable[Callable[[int, Mapping[str, float]], object]] = (),
        metrics: Mapping[str, Any] | None = None,
        part: str | None = None,
        step: int | None = None,
        timeout: float | None = None,
    ) -> None:
        check_follower_name(name)
        require_count("steps", steps, optional=True)
        require_count("max_evaluations", max_evaluations, optional=True)
        require_count("step", step, least=0, optional=True)
        require_positive("timeout", timeout, optional=True)
        self.model = model
        self.step: int | None = None
        """The step whose weights the model holds."""
        self.results: dict[str, float] = {}
        """The newest evaluation's metrics."""
        self._location, self._file_step = locate(checkpoint_dir), step
        self._limit, self._timeout, self._callbacks = max_evaluations, timeout, list(callbacks)
        self._evaluations = 0
        device = next((p.device for p in model.parameters()), torch.device("cpu"))
        scorer = Scorer(
            evaluate,
            Passes(rewindable(data)),
            Context(0, 1, device, 0),
            lambda: copy.deepcopy(dict(metrics or {})),
        )
        events = None if log_dir is None else locate(log_dir) / "validation"
        self._work = _Evaluation(model, scorer, steps, name, part, events)
        self._follower = None
        self._file = self._location if is_weight_file(self._location) else None
        if step is not None and not self._file:
            self._file = weight_file_in(self._location)
        if not self._file and not (self._location / MANIFEST).exists():
            self._follower = Follower(
                self._location, name, self._work, all_checkpoints=all_checkpoints
            )

    def start(self) -> None:
        """Returns once the run has ended and is scored, or after `max_evaluations`."""
        self._evaluations = 0
        if self._follower:
            self._follower.follow(
                lambda checkpoint, metrics: self._finish(checkpoint.step, metrics),
                timeout=self._timeout,
                should_stop=lambda: self._evaluations == self._limit,
            )
        elif self._file:
            self._score_file(self._file)
        else:
            checkpoint = Checkpoint(self._location)
            self._finish(checkpoint.step, score_checkpoint(self._work, checkpoint))

    def _score_file(self, file: Location) -> None:
        step = self._file_step
        if step is None:
            step = step_of(self._location.parent.name)
        require(
            step is not None,
            f"The step can't be loaded from {self._location}, which holds weights alone. Give it "
            "as SidecarEvaluator(…, step=N).",
        )
        assert step is not None
        weights = read_weights(file, self.model)
        keys = wrappers.without_wrapper_prefixes(weights.values, Receiver(self.model).live)
        weights.values = dict(zip(keys, weights.values.values(), strict=True))
        transfer(weights, self.model, strict_for=file)
        metrics = self._work.run()
        self._work.write_events(step, metrics)
        self._finish(step, metrics)

    def _finish(self, step: int, metrics: Metrics) -> None:
        self.step, self.results = step, metrics
        self._evaluations += 1
        log_end_of_evaluation(self._work.name, step, metrics)
        for callback in self._callbacks:
            callback(step, metrics)


class _Evaluation:
    """The `Work` of a `SidecarEvaluator`."""

    def __init__(
        self,
        model: nn.Module,
        scorer: Scorer,
        steps: int | None,
        name: str,
        part: str | None,
        events: Location | None,
    ) -> None:
        self.name = name
        self._model, self._scorer, self._steps = model, scorer, steps
        self._part, self._events = part, events
        self._has_warned = False

    def restore(self, checkpoint: Checkpoint) -> None:
        part = self._part or weights_part(checkpoint)
        if part not in checkpoint.parts:
            raise MismatchError(
                f"Nothing to load: {checkpoint.location} has no part {part!r}, only "
                f"{', '.join(checkpoint.parts)}. Name the weights' part with part=…."
            )
        # Some modules change their weights with their mode. Unless the checkpoint notes another,
        # they were saved in training mode, so they are loaded in it.
        with modes.switched(self._model, modes.modes_for_weights(self._model, ())):
            checkpoint.restore({part: self._model})
        if part != AVERAGED and not self._has_warned and checkpoint.is_at_training_point:
            self._has_warned = True
            logger.warning(
                "%s has a schedule-free optimizer in training mode, so these aren't the weights "
                "that it means to be scored. Save between optimizer.eval() and optimizer.train().",
                checkpoint.location,
            )
        if lazy := [n for n, p in self._model.named_parameters() if nn.parameter.is_lazy(p)]:
            raise MismatchError(
                f"Nothing to load: {checkpoint.location} has no values for {first_few(lazy)}."
            )

    def run(self) -> Metrics:
        metrics = self._scorer.score(self._model, self._steps)
        del metrics[TOTAL_SAMPLES]
        return metrics

    def publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        self.write_events(checkpoint.step, metrics)

    def write_events(self, step: int, metrics: Metrics) -> None:
        if self._events:
            self._events.make_folder()
            tags = {f"evaluation_{name}_vs_iterations": value for name, value in metrics.items()}
            write_events(self._events, step, self.name, tags)

    def fail(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        """Nothing to write: the follower logs the error, and marks the checkpoint as done."""
