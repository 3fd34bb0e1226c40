"""`mp.SidecarEvaluator`, which scores any training loop's checkpoints from another process.

It needs no experiment and no run directory. Its scores are noted on the checkpoints, and written as
TensorBoard events. An experiment's sidecars are in `sidecar_job`.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import nn

from milepost.checkpoint import (
    Checkpoint,
    DirectoryView,
    ScoreName,
    check_follower_name,
    directory_of,
    is_one_checkpoint,
    resolve,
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
from milepost.evaluation.follower import Follower, Metrics, refuse_incomplete_ranking
from milepost.evaluation.scorer import TOTAL_SAMPLES, Scorer
from milepost.experiment.builders import weights_part
from milepost.experiment.context import Context
from milepost.run.directory import RunDirectory
from milepost.run.events import Curves, Point
from milepost.run.score_journal import Withdrawals
from milepost.run.score_writer import log_end_of_evaluation
from milepost.storage import Location, Place, locate
from milepost.storage.retry import retrying
from milepost.tensors import modes


class SidecarEvaluator:
    """Restores each checkpoint's weights into a model, and scores it on a data set.

    The weights of a schedule-free optimizer are scored as its `eval()` would set them.

    Args:
        model: The model to restore into. It is scored on the device that it is on.
        data: The batches to score, which are read from the beginning for each checkpoint.
        checkpoint_dir: A directory of checkpoints, a run, one checkpoint, another trainer's output
            folder, or one of another tool's checkpoints.
        evaluate: Called as `evaluate(model, batch)`. It returns a loss, a dict of metrics or an
            `Output`.
        name: The scores are noted on each checkpoint as `NAME/metric`.
        log_dir: If given, TensorBoard events are written to its folder `validation`.
        steps: The most batches to score for each checkpoint.
        max_evaluations: `start` returns after this many evaluations.
        all_checkpoints: Whether to score every checkpoint, oldest first, or only the newest.
        callbacks: Functions that get the step and the metrics after each evaluation.
        metrics: Objects with `update` and `compute`, by name, for metrics over the whole set.
            Whatever `evaluate` returns under that name is passed to `update`.
        part: The checkpoint's part that has the weights. By default it is `averaged` if there is
            one, and otherwise `model`.
        step: The step of another tool's file that doesn't record its own.
        timeout: The most seconds to wait for a new checkpoint. None waits for ever.

    Raises:
        UsageError: The name, a count or the time-out isn't valid.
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
        self._follower: Follower | None = None
        if not is_one_checkpoint(self._location, prefer_weights=step is not None):
            self._work.follow_roll_backs(self._location)
            self._follower = Follower(
                self._location, name, self._work, all_checkpoints=all_checkpoints
            )

    def start(self) -> None:
        """Scores checkpoints until the run has ended and is scored, or `max_evaluations` is met.

        Raises:
            MismatchError: A checkpoint's weights don't fit the model.
            DamagedError: The run's `Keep` ranks by these scores, and a checkpoint that may have
                been the best couldn't be scored. The others have been.
            MilepostError: No new checkpoint came within `timeout`.
        """
        self._evaluations = 0
        with closing(self._work):
            if self._follower is None:
                self._score_one(resolve(self._location))
                return
            self._follower.follow(
                lambda checkpoint, metrics: self._finish(checkpoint.step, metrics),
                timeout=self._timeout,
                should_stop=lambda: self._evaluations == self._limit,
            )
        if unscorable := self._follower.unscorable:
            directory, name = directory_of(self._location), self._work.name
            keep = DirectoryView(directory).keep()
            if keep and keep.best and ScoreName.parse(keep.metric or "").scorer == name:
                refuse_incomplete_ranking(name, directory, unscorable)

    def _score_one(self, checkpoint: Checkpoint) -> None:
        step = self._file_step if checkpoint.is_foreign else None
        require(
            step is not None or checkpoint.has_step,
            f"The step can't be loaded from {self._location}, which holds weights alone. Give it "
            "as SidecarEvaluator(…, step=N).",
        )
        step = checkpoint.step if step is None else step
        retrying(lambda: self._work.restore(checkpoint))
        metrics = self._work.run()
        retrying(lambda: self._work.show(Point(step, time.time(), metrics)))
        self._finish(step, metrics)

    def _finish(self, step: int, metrics: Metrics) -> None:
        self.step, self.results = step, metrics
        self._evaluations += 1
        log_end_of_evaluation(self._work.name, step, metrics)
        for callback in self._callbacks:
            callback(step, metrics)


class _Evaluation:
    """The `SidecarWork` of a `SidecarEvaluator`."""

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
        self._curves: Curves | None = None
        self._roots: list[Location] = []
        """Where the followed directory may have its withdrawals."""
        self._withdrawals = Withdrawals()

    def follow_roll_backs(self, place: Location) -> None:
        """Has the events follow `place`: a plain directory, a run, or a run's `train` folder."""
        run = place.parent if place.name == "train" else place
        self._roots = [RunDirectory(place, is_plain=True).own, run]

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
        if lazy := [n for n, p in self._model.named_parameters() if nn.parameter.is_lazy(p)]:
            raise MismatchError(
                f"Nothing to load: {checkpoint.location} has no values for {first_few(lazy)}."
            )

    def run(self) -> Metrics:
        metrics = self._scorer.score(self._model, self._steps)
        del metrics[TOTAL_SAMPLES]
        return metrics

    def catch_up(self) -> None:
        if not self._events:
            return
        withdrawals = max(map(Withdrawals.read, self._roots), key=len, default=Withdrawals())
        if withdrawals != self._withdrawals:
            self.close()
            with closing(Curves(self._events, self.name)) as curves:
                points = curves.points.values()
                curves.update((), [p.step for p in points if withdrawals.withdraws(p.step, p.time)])
            self._withdrawals = withdrawals

    def has_results(self, checkpoint: Checkpoint) -> bool:
        return True

    def publish(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        # The time of the save tells a point from one of the same step before a roll-back.
        saved = time.time() if checkpoint.is_foreign else checkpoint.manifest.time
        self.show(Point(checkpoint.step, saved, metrics))

    def show(self, point: Point) -> None:
        if not self._events:
            return
        tags = {f"evaluation_{name}_vs_iterations": value for name, value in point.scalars.items()}
        try:
            self._curves = self._curves or Curves(self._events, self.name)
            self._curves.update([point._replace(scalars=tags)])
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._curves:
            self._curves.close()
        self._curves = None

    def fail(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        """Nothing to write: the follower logs the error, and marks the checkpoint as done."""
