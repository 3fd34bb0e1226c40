"""Builds the stage that a checkpoint was saved in, with any settings that have changed since.

A checkpoint is restored in place, so its stage must first exist in the same form: with the same
frozen parameters, modes and parameter groups. `Resumption` does that for the trainer's own
checkpoints, and `Takeover` for converted ones. `Resumer` chooses between them.
"""

from __future__ import annotations

import copy
import gc
import math
from typing import Any

from torch import nn

from milepost.checkpoint import IMPLICIT, Checkpoint
from milepost.data.endless import TrainingData
from milepost.data.loader import Loader
from milepost.errors import MismatchError, first_few, require
from milepost.experiment import builders
from milepost.experiment.builders import AVERAGED, MODEL, PROGRESS, STAND_INS
from milepost.experiment.config import changes, epoch_length, params, secrets
from milepost.experiment.extra_state import extra_parts
from milepost.experiment.options import WarmStart
from milepost.experiment.stages import Epoch
from milepost.runtime.allowances import CODE, OPTIMIZER, refuse_inexact
from milepost.tensors import modes, wrappers
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage import transitions
from milepost.trainer.stage.active import ActiveStage, new_model
from milepost.trainer.stage.following import StageFollower
from milepost.trainer.stage.optimization import settings_of
from milepost.trainer.stage.warm_start import warm_start

_KERNEL_SETTINGS = ("foreach", "fused", "capturable")
"""These only choose how an optimizer computes, so a resume may change them freely."""
_HYPERPARAMETERS = (
    *("lr", "initial_lr", "max_lr", "min_lr", "weight_decay", "eps", "betas", "alpha", "momentum"),
    *("base_momentum", "max_momentum", "dampening", "nesterov", "maximize"),
)
"""Anything else in another trainer's parameter group may be state, such as a count of steps."""


class Resumer:
    """Builds a state for each checkpoint that `CheckpointWriter.resume` tries, newest first."""

    def __init__(
        self, context: TrainerContext, loop_parts: dict[str, Any], follower: StageFollower
    ) -> None:
        self.latest: Resumption | Takeover | None = None
        """After the resume, the one that was restored. None where there is no checkpoint."""
        self._context, self._loop_parts, self._follower = context, loop_parts, follower

    def state_for(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Builds the checkpoint's stage, and returns the parts to restore into."""
        if self.latest:  # That checkpoint was damaged. Free its model before building another.
            self.latest = None
            self._follower.let_go()
            gc.collect()
        kind = Takeover if checkpoint.origin else Resumption
        self.latest = kind(self._context, checkpoint, self._loop_parts, self._follower)
        return self.latest.parts


class Resumption:
    """A stage that is built to fit one checkpoint. Restore into `parts`, and then call `finish`.

    `progress` is the trainer's own record in that checkpoint. `loop_parts` are the parts of the
    state that outlive a stage, such as the generators. Raises MismatchError if the checkpoint
    doesn't fit, and UsageError for a change of settings that isn't allowed.
    """

    def __init__(
        self,
        context: TrainerContext,
        checkpoint: Checkpoint,
        loop_parts: dict[str, Any],
        follower: StageFollower,
    ) -> None:
        experiment = context.experiment
        if PROGRESS not in checkpoint.parts:
            raise MismatchError(
                f"{checkpoint.location} wasn't written by a Trainer. Use a new run directory, and "
                "warm-start it from this one."
            )
        self.progress = progress = checkpoint.load(PROGRESS)[PROGRESS]
        now = changes.learning_params(params.flatten(experiment))
        then = changes.learning_params(secrets.recorded_params(progress, now))
        changed = set(changes.changed_keys(then, now))
        if "epoch" in progress and (epoch := Epoch(**progress["epoch"])) != experiment.epoch:
            changed.add("epochs")  # The schedules may have been built for another length.
            if checkpoint.step:
                epoch_length.require_same_epoch(checkpoint.location, epoch, experiment)
        learns_otherwise = bool(changed.difference(changes.LENGTH))
        index = builders.stage_of(checkpoint, experiment)
        model = new_model(context, index)
        if index and experiment.stages[index].grow:
            # `grow` may have frozen parameters, and it doesn't run again on a resume.
            _freeze(model, progress["frozen_at_first"])
        self.stage = stage = ActiveStage(context, index, model)
        self._follower, self._checkpoint = follower, checkpoint
        follower.follow(stage)
        if len(stage.first_settings) != len(progress["optimizers"]):
            raise checkpoint.manifest.mismatch(
                f"the optimizers were built with {len(progress['optimizers'])} parameter groups "
                f"there and {len(stage.first_settings)} here"
            )
        if checkpoint.step:
            evaluating = set(_plain(progress["in_evaluation_mode"]))
            modules = wrappers.named_modules(model)
            modes.switch(model, {module for name, module in modules if name in evaluating})
        else:  # No hook has run, and the user may have corrected a mode since the first start.
            stage.pretrained_modes.enable_training(model)
        # Repeat what hooks have frozen or unfrozen, unless the model is now built differently.
        if stage.first_frozen == _plain(progress["frozen_at_first"]):
            _freeze(model, progress["frozen"])
        if stage.averaged:
            stage.averaged.include(progress.get("averaged", ()))
        weights = [] if learns_otherwise else progress.get("step_weights", [])
        for learner, weight in zip(stage.learners.values(), weights, strict=False):
            learner.largest_weight = weight
        # The ranks of a tensor-parallel group must draw the same numbers, and other ranks mustn't.
        is_reseeded = "seed" in changed or progress.get("peers") != stage.peers
        self.parts = stage.parts() | {
            name: part
            for name, part in loop_parts.items()
            if name in checkpoint.parts and not (name == "rng" and is_reseeded)
        }
        if STAND_INS not in checkpoint.parts:
            self.parts.pop(STAND_INS, None)
        reset = self._changed_settings(context, checkpoint, explained=learns_otherwise)
        self.parts = follower.state_to_restore(checkpoint, self.parts, changed)
        if stage.plateaus and "plateaus" in progress:
            # A change of the parameter itself has been allowed already, at a start or in a fork.
            allowed = [*context.allowances.names, *changed]
            if stage.plateaus.restore(progress["plateaus"], checkpoint.location, allowed):
                changed.add("plateau_metric")
        self._new_settings: list[dict[str, Any]] = []
        follower.has_changes |= bool(changed or any(reset))
        if follower.has_changes:
            self._prepare_for_changes(checkpoint, reset)
        for addition in progress.get("additions", [])[len(stage.additions.records) :]:
            stage.additions.replay(addition)
        stage.steps_taken = checkpoint.step - stage.first_step
        stage.list_parameters()

    def finish(self) -> None:
        """Applies the changed settings, which the restore has just overwritten."""
        self._follower.finish_resume(self._checkpoint)
        for group, settings in zip(self.stage.groups, self._new_settings, strict=False):
            group.update(settings)
        if averaged := self.stage.averaged:
            if AVERAGED not in self.parts:
                averaged.restart()
            elif STAND_INS not in self.parts:  # The first release didn't save these.
                averaged.restart(self.stage.hidden)

    def _changed_settings(
        self, context: TrainerContext, checkpoint: Checkpoint, *, explained: bool
    ) -> list[list[str]]:
        """For each parameter group, the settings that are built differently now than then.

        A change in code, such as a new learning rate, shows in none of the experiment's
        parameters, and a restore would silently undo it. So it is refused unless it is allowed.
        """
        pairs = list(zip(self.progress["optimizers"], self.stage.first_settings, strict=False))
        reset = [changes.changed_keys(then, now) for then, now in pairs]
        differences = [
            (key, then[key], now[key])
            for (then, now), keys in zip(pairs, reset, strict=True)
            for key in keys
            if key not in _KERNEL_SETTINGS
        ]
        if not explained:
            _refuse_other_settings(context, checkpoint, differences)
        return reset

    def _prepare_for_changes(self, checkpoint: Checkpoint, reset: list[list[str]]) -> None:
        """Runs the new schedules up to this step, and notes the settings for `finish` to apply.

        Whatever else a group holds comes from the checkpoint.
        """
        stage, additions = self.stage, self.progress.get("additions", [])
        for step in range(checkpoint.step - stage.first_step):
            for addition in additions:
                if addition["step"] == step:
                    stage.additions.replay(addition)
            stage.advance_schedules()
            stage.plateaus.replay(stage.first_step + step + 1)
        added = [settings_of(a["settings"]) for a in stage.additions.records if a["settings"]]
        firsts, resets = stage.first_settings + added, reset + [[]] * len(added)
        for group, first, keys in zip(stage.groups, firsts, resets, strict=True):
            now = settings_of(group)
            scheduled = [key for key in now if key not in first or now[key] != first[key]]
            rate = ["lr"] if "initial_lr" in group or stage.plateaus.governs(group) else []
            self._new_settings.append(
                {k: copy.deepcopy(group[k]) for k in {*keys, *scheduled, *rate}}
            )
        saved = {*checkpoint.parts, MODEL, IMPLICIT} - {"schedule"}
        self.parts = {name: part for name, part in self.parts.items() if name in saved}


class Takeover:
    """As `Resumption`, for what `milepost convert` has made of another trainer's checkpoint.

    The schedules and the data are the experiment's own, run forward. The rates that the schedules
    arrive at must be those that the other trainer had.
    """

    def __init__(
        self,
        context: TrainerContext,
        checkpoint: Checkpoint,
        loop_parts: dict[str, Any],
        follower: StageFollower,
    ) -> None:
        experiment, step = context.experiment, checkpoint.step
        self._context, self._checkpoint = context, checkpoint
        if "optimizer" not in checkpoint.parts:
            raise MismatchError(
                f"{checkpoint.location} has no optimizer to resume with, only "
                f"{', '.join(checkpoint.parts)}. Use a new run directory, and give this checkpoint "
                "to it as init_from."
            )
        require(
            step <= experiment.steps,
            f"{checkpoint.location} is at step {step} already, so steps can't be "
            f"{experiment.steps}.",
        )
        self.progress: dict[str, Any] = {"draws": step, "unscored": False}
        index = experiment.stage_after(step - 1) if step else 0
        model, base = new_model(context, index), experiment.init_from
        if isinstance(base, WarmStart) and (checkpoint.origin or {}).get("names") == "peft":
            warm_start(model, base)  # An adapter comes without its base.
        self.stage = stage = transitions.begin(context, index, model, None)
        follower.follow(stage)
        for _ in range(step - stage.first_step):
            stage.advance_schedules()
        self._own_settings = [
            {key: copy.deepcopy(group[key]) for key in _HYPERPARAMETERS if key in group}
            for group in stage.groups
        ]
        optimizers = stage.optimizers
        self.parts = {
            MODEL: stage.model,
            "optimizer": optimizers[0] if len(optimizers) == 1 else list(optimizers),
        }
        self._extra = extra_parts(experiment.stages[index].task)
        wanted = self._extra | {"scaler": stage.parts().get("loss_scale")}
        self.parts |= {k: v for k, v in wanted.items() if k in checkpoint.parts and v is not None}
        saved = checkpoint.load("rng")["rng"] if "rng" in checkpoint.parts else {}
        self._generators = loop_parts["rng"], saved

    def finish(self) -> None:
        """Applies the experiment's own settings after the restore, and runs its data forward.

        Raises UsageError if the other trainer's optimizer settings differ, unless that is allowed.
        """
        stage, checkpoint = self.stage, self._checkpoint
        self._apply_own_settings()
        turns = list(map(stage.task_at, range(stage.first_step + 1, checkpoint.step + 1)))
        for name, learner in stage.learners.items():
            _skip(learner.data, turns.count(name) * self._context.experiment.accumulate)
        generators, saved = self._generators
        fits = isinstance(saved, dict) and saved.keys() == generators.state_dict().keys()
        if fits and not stage.peers:
            generators.load_state_dict(saved)
        if stage.averaged:
            stage.averaged.restart()
        fresh = [name for name in self._extra if name not in self.parts]
        fresh += ["state of ReduceLROnPlateau"] if stage.plateaus else []
        if fresh:
            refuse_inexact(
                f"{checkpoint.location} has no {first_few(fresh)}, which would start afresh.", CODE
            )

    def _apply_own_settings(self) -> None:
        """Replaces the other trainer's settings, which the restore has put into the groups."""
        differences = []
        for group, own in zip(self.stage.groups, self._own_settings, strict=True):
            there, here = settings_of(group), settings_of(own)
            differences += [
                (key, there[key], here[key])
                for key in here
                if key in there and _differ(there[key], here[key])
            ]
            group.update(own)
        _refuse_other_settings(self._context, self._checkpoint, differences)


def _refuse_other_settings(
    context: TrainerContext, checkpoint: Checkpoint, differences: list[tuple[str, Any, Any]]
) -> None:
    """Refuses optimizer settings that differ, each given as (name, saved, now), unless allowed."""
    if differences and OPTIMIZER not in context.allowances:
        texts = [changes.describe(f"the optimizer's {key}", *pair) for key, *pair in differences]
        raise changes.refusal(checkpoint.location, list(dict.fromkeys(texts)), [OPTIMIZER])


def _differ(there: Any, here: Any) -> bool:
    if isinstance(there, int | float) and isinstance(here, int | float):
        return not math.isclose(there, here)
    return not params.same(there, here)


def _skip(data: TrainingData, batches: int) -> None:
    """Moves the data on by this many batches. Only a `Loader` can do that without reading them."""
    if isinstance(data, Loader):
        data.skip(batches)
    else:
        for _ in range(batches):
            next(data)


def _plain(names: list[str]) -> list[str]:
    """Removes the prefixes that wrappers add, with which the first release saved these names."""
    return list(map(wrappers.plain_name, names))


def _freeze(model: nn.Module, frozen: list[str]) -> None:
    names = set(_plain(frozen))
    for name, parameter in wrappers.named_parameters(model).items():
        if parameter.requires_grad == (name in names):
            parameter.requires_grad_(name not in names)
