"""The `Experiment` class: a task, and the settings for running it.

It checks its fields when it is made, and answers what follows from them, such as which stage a step
belongs to. Its groups of options are in `options`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from milepost.checkpoint import Every, Keep, Overlap, ScoreName
from milepost.errors import UsageError, require, require_choice, require_count, require_positive
from milepost.experiment.multitask import MultiTask, tasks_of
from milepost.experiment.options import (
    Decoding,
    Divergence,
    EarlyStop,
    Evaluation,
    Exporting,
    Logging,
    WarmStart,
    check_device,
)
from milepost.experiment.stages import CountedSteps, Epoch, Progressive, Stage
from milepost.experiment.task import Task, check_task, defines
from milepost.run.directory import Job

PrecisionName = Literal["float32", "bfloat16", "float16"]

_FREE = {"changes_learning": False}
"""Marks a parameter that a resume may change unasked, such as where and how often to save."""

STEP_COUNTERPARTS = {
    "epochs": "steps",
    "save.epochs": "save.steps",
    "eval.every_epochs": "eval.every_steps",
    "early_stop.window_epochs": "early_stop.window",
}
"""Each parameter that counts in epochs, and the one in steps that it replaces."""


class SummedSteps(int):
    """The sum of the stages' steps. Nobody has set it, so it follows when they change."""


@dataclass(frozen=True)
class Experiment:
    """A task, and the settings for running it. Give it to a `Trainer` or to `milepost run`.

    Its fields and the task's are the run's parameters, which flags such as `--task.lr` override. A
    resume refuses a change to one that affects learning, unless `allow_change` names it.

    Args:
        task: What to learn: one task, several, or stages.
        steps: The number of optimizer steps. For stages it is their sum by default.
        epochs: The length in epochs, in place of `steps`, for one task whose data has a length.
        seed: Seeds the weights, the data and the training.
        save: When to save. Step 0 and the last step are saved too.
        keep: Which checkpoints to keep.
        overlap: How much of a save's copying runs in the background.
        save_memory: The most host bytes that a save may hold.
        mirror: A second run directory, such as a bucket, that the run is copied to and resumed
            from.
        stall_timeout: Seconds without progress after which the trainer ends itself.
        accumulate: The number of batches in one step.
        clip_norm: The limit of the gradients' norm.
        plateau_metric: The score that a `ReduceLROnPlateau` follows. By default it is the one that
            ranks checkpoints, or else the loss of the only split.
        precision: The dtype for autocast.
        loss_scale: "dynamic" or a number. For float16, None means dynamic.
        ema_decay: Keeps a moving average of the weights, which scoring and export use.
        compile: True, or the name of a `torch.compile` backend.
        exact: If False, a resume that can't be exact is accepted, as with live rollouts.
        deterministic: Turns on torch's deterministic kernels.
        parallel: How several ranks share the model. By default it is "ddp", or "fsdp" if the task
            has a `mesh_shape`.
        device: Such as "cpu" or "cuda:1". By default it is the accelerator, if there is one.
        threads: The number of torch's CPU threads. By default a run keeps the number it began with.
        init_from: The weights that a new run starts from.
        early_stop: Ends the run once a score has stopped improving.
        divergence: What counts as divergence, and how often to roll back.
        log: How often to log, and to which trackers.
        eval: What is evaluated, and whether by a sidecar or by the trainer.
        decode: What the task's `decode` is run on.
        export: Which weights are exported during the run.
        reporting_job: The job whose scores a trial gets.

    Raises:
        UsageError: A field has a wrong value, or two fields contradict each other.
    """

    task: Task | MultiTask | Progressive
    steps: int = SummedSteps(0)
    _: dataclasses.KW_ONLY
    epochs: int | None = None
    seed: int = 0
    save: Every = field(default_factory=lambda: Every(steps=500), metadata=_FREE)
    keep: Keep = field(default_factory=Keep, metadata=_FREE)
    overlap: Overlap = field(default="auto", metadata=_FREE)
    save_memory: int | None = field(default=None, metadata=_FREE)
    mirror: str | Path | None = field(default=None, metadata=_FREE)
    stall_timeout: float | None = field(default=None, metadata=_FREE)
    accumulate: int = 1
    clip_norm: float | None = None
    plateau_metric: str | None = None
    precision: PrecisionName = "float32"
    loss_scale: float | Literal["dynamic"] | None = None
    ema_decay: float | None = None
    compile: bool | str = field(default=False, metadata=_FREE)
    exact: bool = field(default=True, metadata=_FREE)
    deterministic: bool = field(default=False, metadata=_FREE)
    parallel: Literal["ddp", "fsdp"] | None = field(default=None, metadata=_FREE)
    device: str | None = field(default=None, metadata=_FREE)
    threads: int | None = field(default=None, metadata=_FREE)
    init_from: WarmStart | str | Path | None = field(default=None, metadata=_FREE)
    early_stop: EarlyStop | None = field(default=None, metadata=_FREE)
    divergence: Divergence = field(default_factory=Divergence, metadata=_FREE)
    log: Logging = field(default_factory=Logging, metadata=_FREE)
    eval: Evaluation = field(default_factory=Evaluation, metadata=_FREE)
    decode: Decoding = field(default_factory=Decoding, metadata=_FREE)
    export: Exporting = field(default_factory=Exporting, metadata=_FREE)
    reporting_job: str = field(default="eval_dev", metadata=_FREE)
    origin: Any = field(default=None, init=False, repr=False, compare=False)
    """How another process gets this experiment, where it was loaded by name."""
    epoch: Epoch | None = field(default=None, init=False, repr=False, compare=False)
    """An epoch's length, once a job has measured it. It stays None if nothing counts in epochs."""

    either_field: ClassVar[tuple[str, str]] = ("steps", "epochs")
    """Overriding one of these resets the other."""

    def __post_init__(self) -> None:
        if not isinstance(self.task, MultiTask | Progressive):
            check_task(self.task)
        has_steps = not isinstance(self.steps, SummedSteps | CountedSteps | None)
        if self.epochs is not None:
            require(
                not has_steps,
                "An Experiment takes steps or epochs, not both. Leave one out, or set it to None.",
            )
            object.__setattr__(self, "steps", CountedSteps(0))
        elif not has_steps:
            if not isinstance(self.task, Progressive):
                raise UsageError("An Experiment needs steps or epochs.")
            total = SummedSteps(sum(stage.steps for stage in self.task.stages))
            object.__setattr__(self, "steps", total)
        if isinstance(self.init_from, str | os.PathLike):
            object.__setattr__(self, "init_from", WarmStart(self.init_from))
        self._check_values()
        self._check_combinations()

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        """The run's stages, of which a plain run has one. The last one stretches to `steps`."""
        if not isinstance(self.task, Progressive):
            return (Stage(self.task, self.steps or 1),)  # Only a trainer reads a stage's length.
        *earlier, last = self.task.stages
        rest = self.steps - sum(stage.steps for stage in earlier)
        return (*earlier, dataclasses.replace(last, steps=rest if rest > 0 else last.steps))

    @property
    def all_tasks(self) -> list[Task]:
        """Every task of every stage, in order."""
        return [task for stage in self.stages for task in tasks_of(stage.task).values()]

    def stage_start(self, index: int) -> int:
        """Returns how many steps come before the stage with this index."""
        return sum(stage.steps for stage in self.stages[:index])

    def stage_after(self, step: int) -> int:
        """Returns the index of the stage that takes the step after this one."""
        ends = itertools.accumulate(stage.steps for stage in self.stages[:-1])
        return sum(end <= step for end in ends)

    @property
    def in_epochs(self) -> dict[str, str]:
        """The parameters that are given in epochs, each with its counterpart in steps."""
        given = {}
        for key, in_steps in STEP_COUNTERPARTS.items():
            group, _, name = key.rpartition(".")
            if getattr(getattr(self, group) if group else self, name, None):
                given[key] = in_steps
        return given

    @property
    def advice_on_steps(self) -> str:
        """The end of an error message, which tells the user how to count in steps instead."""
        return f"give {', '.join(self.in_epochs.values())} in place of {', '.join(self.in_epochs)}"

    def is_on_save_interval(self, step: int) -> bool:
        """Whether every run saves this step, however it is timed or interrupted."""
        return self._is_on_interval(step, self.save.steps, self.save.epochs)

    def regular_save_before(self, step: int) -> int | None:
        """Returns the last earlier step on the save interval, or None if saves go by the clock."""
        if step and (epochs := self.save.epochs) and self.epoch:
            return self.epoch.end_of(self.epoch.count_at(step - 1) // epochs * epochs)
        return (step - 1) // self.save.steps * self.save.steps if step and self.save.steps else None

    def is_on_eval_interval(self, step: int) -> bool:
        """Whether this step is on the interval of evaluation in place, and not too early."""
        steps, epochs = self.eval.every_steps, self.eval.every_epochs
        return step >= self.eval.first_step and self._is_on_interval(step, steps, epochs)

    def _is_on_interval(self, step: int, steps: int | None, epochs: int | None) -> bool:
        if epochs and self.epoch:
            return self.epoch.is_due(step, epochs)
        return steps is not None and step % steps == 0

    def options_of(self, job: Job) -> Decoding:
        """Returns `eval` for an evaluator, and `decode` for any other job."""
        return self.eval if job.kind == "eval" else self.decode

    def is_scored_in_place(self, score: str) -> bool:
        """Whether the trainer itself gives a score of this name, such as `eval_dev/loss`."""
        jobs = [f"eval_{split}" for split in self.eval.splits]
        return self.eval.is_in_place and ScoreName.parse(score).scorer in jobs

    @property
    def stops_by_sidecar(self) -> bool:
        """Whether the run may learn of its early stop only after it has trained beyond it."""
        return self.early_stop is not None and not self.is_scored_in_place(self.early_stop.metric)

    @property
    def retention(self) -> Keep:
        """The `Keep` rules that apply, which are `keep` plus what the other options imply."""
        keep, stop = self.keep, self.early_stop
        if stop and not keep.best:
            keep = dataclasses.replace(keep, best=1, metric=stop.metric, mode=stop.mode)
        if self.is_scored_in_place(keep.metric or ""):
            # The trainer scores before it saves, so no checkpoint has a score to wait for.
            keep = dataclasses.replace(keep, unscored=0)
        return keep

    def _check_values(self) -> None:
        require_count("epochs", self.epochs, optional=True)
        require_count("steps", self.steps, least=0 if self.epochs else 1)
        require_count("seed", self.seed, least=0)
        require_count("accumulate", self.accumulate)
        require_count("save_memory", self.save_memory, optional=True)
        require_count("threads", self.threads, optional=True)
        require(
            self.mirror is None or (isinstance(self.mirror, str | os.PathLike) and self.mirror),
            f"mirror must be a path or a URL, not {self.mirror!r}.",
        )
        require_positive("stall_timeout", self.stall_timeout, optional=True)
        require_positive("clip_norm", self.clip_norm, optional=True)
        require(
            (metric := self.plateau_metric) is None
            or (isinstance(metric, str) and re.match(r"eval_[^/]+/.", metric)),
            f'plateau_metric must be a score like "eval_dev/loss", not {metric!r}.',
        )
        require_choice("overlap", self.overlap, get_args(Overlap))
        require_choice("precision", self.precision, get_args(PrecisionName))
        require_choice("parallel", self.parallel, (None, "ddp", "fsdp"))
        check_device(self.device)
        if self.loss_scale != "dynamic":
            require_positive("loss_scale", self.loss_scale, optional=True)
        require(
            self.ema_decay is None or 0 < self.ema_decay < 1,
            f"ema_decay must be between 0 and 1, not {self.ema_decay}.",
        )
        groups = {"save": Every, "keep": Keep, "divergence": Divergence, "log": Logging}
        groups |= {"eval": Evaluation, "decode": Decoding, "export": Exporting}
        for name, kind in {**groups, "early_stop": EarlyStop, "init_from": WarmStart}.items():
            value = getattr(self, name)
            require(
                isinstance(value, kind) or (value is None and name not in groups),
                f"{name} must be a milepost.{kind.__name__}, not {value!r}.",
            )

    def _check_combinations(self) -> None:
        require(
            isinstance(self.task, Task) or not self.in_epochs,
            f"A {type(self.task).__name__} has several sets of training data, so it has no one "
            f"epoch to count: {self.advice_on_steps}.",
        )
        keep, stop = self.keep, self.early_stop
        require(
            not (stop and keep.best)
            or (stop and (stop.metric, stop.mode) == (keep.metric, keep.mode)),
            "early_stop and keep must agree on the metric and mode that make a checkpoint best.",
        )
        require(
            not self.export.best or self.retention.metric,
            'export.best needs keep.metric, such as "eval_dev/loss", or early_stop.',
        )
        plain = self.accumulate == 1 and not (self.clip_norm or self.loss_scale)
        require(
            (plain and self.precision != "float16")
            or not any(defines(task, "train_step") for task in self.all_tasks),
            "train_step takes over the whole step, so accumulate, clip_norm, loss_scale and "
            "float16 can't be applied for it. Do what you need within each call.",
        )


FREE_PARAMETERS = tuple(
    f.name for f in dataclasses.fields(Experiment) if not f.metadata.get("changes_learning", True)
)
