"""The stage that is being trained: its model, its tasks' learners, and their state."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from milepost.checkpoint import ChangedAttributes, StateIndex
from milepost.data.endless import TrainingData, open_training_data
from milepost.data.loader import Loader
from milepost.device import accelerator, cuda
from milepost.errors import require
from milepost.experiment import builders, meta_device
from milepost.experiment.builders import AVERAGED, MODEL, STAND_INS
from milepost.experiment.extra_state import check_restorable, extra_parts, scored_parts
from milepost.experiment.multitask import MultiTask, tasks_of
from milepost.tensors import modes, wrappers
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage import parallel
from milepost.trainer.stage.added_parameters import AddedParameters
from milepost.trainer.stage.learner import Learner, StepOutcome
from milepost.trainer.stage.optimization import Precision
from milepost.trainer.stage.plateaus import PlateauSchedulers
from milepost.trainer.stage.pretrained_modes import PretrainedModes
from milepost.trainer.stage.proof import ResumeProof
from milepost.trainer.stage.weight_averaging import (
    MovingAverage,
    ScoredWeights,
    at_evaluation_point,
    hidden_parameters,
)


def new_model(context: TrainerContext, index: int, *, whole: bool = False) -> nn.Module:
    """A stage's unwrapped model. For FSDP2 it stays on the host, since one GPU may not hold it.

    One that is built on the meta device comes sharded, unless it is asked for `whole`, on the host.
    """
    experiment, job, shards = context.experiment, context.job, context.parallel == "fsdp"
    model = builders.build_model(experiment, index, job, to_be_sharded=shards)
    models = builders.task_models(experiment, index, model)
    if not meta_device.has_meta_tensors(model):
        builders.init_lazy_modules(experiment, index, model, job)
    elif whole:
        with builders.building(job, "model", index):
            meta_device.prepare_init(
                model, models, index, dataclasses.replace(job, device=accelerator.CPU)
            )()
    else:
        with builders.building(job, "shards", index):
            parallel.shard(
                model, models, context, meta_device.prepare_init(model, models, index, job)
            )
    return model


class ActiveStage:
    """One stage of the experiment, built. It has a `Learner` for each task, by name.

    A plain task's name is None. A "part" is one named entry of the state that is saved.
    """

    def __init__(
        self,
        context: TrainerContext,
        index: int,
        model: nn.Module,
        before: ActiveStage | None = None,
    ) -> None:
        experiment = context.experiment
        self.index, self.model = index, model
        self.first_step = experiment.stage_start(index)
        self._context, self._stage = context, experiment.stages[index]
        self._precision = Precision(experiment, context.job.device)
        models = builders.task_models(experiment, index, model)
        self.learners: dict[str | None, Learner] = {}
        with builders.building(context.job, "learners", index):
            if context.parallel == "fsdp" and not parallel.is_sharded(model):
                parallel.shard(model, models, context)
            self._rnn_hooks = cuda.resumable_rnn_dropout(model)
            for name, task, part in models:
                data = self._open_data(name, index, before)
                self.learners[name] = Learner(
                    task, part, data, self._stage.steps, context, self._precision
                )
        optimizations = [learner.optimization for learner in self.learners.values()]
        self.optimizers = [optimizer for built in optimizations for optimizer in built.optimizers]
        self._schedules = [schedule for built in optimizations for schedule in built.schedules]
        self.plateaus = PlateauSchedulers(experiment, index, self._schedules)
        self._stepped = [s for s in self._schedules if s not in self.plateaus.schedules]
        self._settings_by_optimizer = [
            groups for built in optimizations for groups in built.first_settings
        ]
        self.first_settings = [
            settings for groups in self._settings_by_optimizer for settings in groups
        ]
        self.first_frozen = self._frozen()
        # After the optimizers are built, since a module's own `train()` may freeze parameters.
        modes.train_except(model, modes.in_evaluation_mode(model))
        self.pretrained_modes = PretrainedModes(
            self.optimizers, is_compiled=bool(experiment.compile)
        )
        self.as_built: ChangedAttributes | None = None
        """Knows the model's attributes from before the last stage's weights were carried over."""
        self.steps_taken = 0
        """Within this stage, counting those before a resume."""
        check_restorable(self._stage.task)
        first_rates = [groups[0].get("lr") for groups in self._settings_by_optimizer]
        self.additions = AddedParameters(
            self.optimizers, first_rates, self._schedules, self._built_parts, self._stage.steps
        )
        self._modal_optimizers = list(filter(modes.has_modes, self.optimizers))
        """Those with `train()` and `eval()` of their own, as schedule-free optimizers have."""
        decay = experiment.ema_decay
        self.hidden = hidden_parameters(model) if decay or self._modal_optimizers else set()
        self.averaged = MovingAverage(model, decay, self.hidden) if decay else None
        self.proof = ResumeProof(self._built_parts(), self.optimizers, context)

    def scored_weights(self) -> nn.Module:
        """The weights to score and export: the moving averages, or those after `optimizer.eval()`.

        With neither, the model itself.
        """
        if not self._modal_optimizers:
            return self.averaged.weights if self.averaged else self.model
        averages = self.averaged.weights.stand_ins if self.averaged else {}
        averaged = set(self.model.parameters()) if self.averaged else set()
        stand_ins = averages | at_evaluation_point(self._modal_optimizers, averaged)
        return ScoredWeights(self.model, stand_ins, self.hidden)

    def _other_stand_ins(self, weights: nn.Module) -> dict[str, Any]:
        """The part for the stand-ins of hidden parameters, and of those outside the model."""
        if not isinstance(weights, ScoredWeights):
            return {}
        shown = set(self.model.parameters()) - self.hidden
        if not (others := {p: value for p, value in weights.stand_ins.items() if p not in shown}):
            return {}
        name_of = StateIndex(self._built_parts()).name_of
        require(
            all(map(name_of, others)),
            "An optimizer with an eval() has parameters that sidecars and exports couldn't find. "
            "Make them part of the model, or have extra_state return them or their module.",
        )
        return {STAND_INS: {name_of(parameter): value for parameter, value in others.items()}}

    @property
    def optimized(self) -> set[torch.Tensor]:
        return {p for learner in self.learners.values() for p in learner.optimization.trained}

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizers' parameter groups: first those that were built, then those added since."""
        pairs = zip(self.optimizers, self._settings_by_optimizer, strict=True)
        built = [group for o, first in pairs for group in o.param_groups[: len(first)]]
        new = [addition for addition in self.additions.records if addition["settings"]]
        return built + [self.optimizers[a["optimizer"]].param_groups[a["group"]] for a in new]

    def _frozen(self) -> list[str]:
        parameters = wrappers.named_parameters(self.model)
        return [name for name, parameter in parameters.items() if not parameter.requires_grad]

    def by_task(self, values: Mapping[str | None, Any]) -> Any:
        """A plain task's one value, or a MultiTask's by name."""
        return values.get(None, values)

    def _built_parts(self) -> dict[str, Any]:
        """The parts that the task has built, except the data."""
        return {
            MODEL: self.model,
            "optimizer": self.by_task({n: x.optimization.part for n, x in self.learners.items()}),
            **({"schedule": self._schedules} if self._schedules else {}),
            **extra_parts(self._stage.task),
        }

    def parts(self) -> dict[str, Any]:
        """What a resume restores."""
        return {
            **self._built_parts(),
            "data": self.by_task({name: learner.data for name, learner in self.learners.items()}),
            **(self.averaged.parts if self.averaged else {}),
            **(self._other_stand_ins(self.averaged.weights) if self.averaged else {}),
            **self._precision.parts,
        }

    def parts_to_save(self) -> dict[str, Any]:
        """Adds the weights after `optimizer.eval()`, so that scoring jobs need no optimizer."""
        self.follow_changes()
        if not self._modal_optimizers:
            return self.parts()
        weights = self.scored_weights()
        return self.parts() | {AVERAGED: weights} | self._other_stand_ins(weights)

    def notes(self) -> dict[str, Any]:
        """What a resume needs of the stage that no `state_dict` holds."""
        modules = wrappers.named_modules(self.model)
        weights = [learner.largest_weight for learner in self.learners.values()]
        extra = extra_parts(self._stage.task)
        return {
            "stage": self.index,
            "frozen_at_first": self.first_frozen,
            "frozen": self._frozen(),
            "in_evaluation_mode": list(dict.fromkeys(n for n, m in modules if not m.training)),
            "optimizers": self.first_settings,
            **({"additions": self.additions.records} if self.additions.records else {}),
            **({"averaged": self.averaged.names} if self.averaged else {}),
            **({"scored_parts": [*scored_parts(extra)]} if extra else {}),
            **({"plateaus": self.plateaus.notes()} if self.plateaus else {}),
            **({"step_weights": weights} if any(weights) else {}),
            **({"peers": self.peers} if self.peers else {}),
        }

    @property
    def peers(self) -> list[int] | None:
        """How many ranks there are, and how many take each batch. None where each has its own."""
        ranks = self._context.ranks
        return [ranks.size, ranks.peers] if ranks.peers > 1 else None

    def prove_resumable(self) -> None:
        """Rehearses a resume on all ranks together. Raises UsageError if one would fail."""
        self.proof.run(self._parts_to_prove())

    def check_resumable(self) -> None:
        """As `prove_resumable`, but on this rank alone, and only for what has changed its form."""
        self.proof.check(self._parts_to_prove())

    def _parts_to_prove(self) -> dict[str, Any]:
        self.follow_changes()
        self.additions.check()
        parts = self._built_parts()
        if self.additions.records:  # The proof's copy of a schedule lacks the added groups.
            parts.pop("schedule", None)
        return parts

    def follow_changes(self) -> None:
        """Notices parameters that the user's code has added or unfrozen since the last call."""
        if self.additions.detect(self.steps_taken):
            self.list_parameters()
        elif self.averaged:
            self.averaged.follow_changes()

    def list_parameters(self) -> None:
        for learner in self.learners.values():
            learner.list_parameters()
        if self.averaged:
            self.averaged.include()

    def task_at(self, step: int) -> str | None:
        """Which task of a MultiTask takes that step; None for a plain task."""
        task = self._stage.task
        return task.choose(step, self._context.job.seed) if isinstance(task, MultiTask) else None

    def take_step(self, name: str | None) -> StepOutcome:
        self.follow_changes()
        if self.pretrained_modes:
            with self.pretrained_modes.checking():
                outcome = self.learners[name].take_step()
        else:
            outcome = self.learners[name].take_step()
        self.advance_schedules()
        if self.averaged:
            self.averaged.update(self.steps_taken)
        return outcome

    def advance_schedules(self) -> None:
        if self._schedules:
            self.follow_changes()  # A scheduler raises at a group that it doesn't know.
        for schedule in self._stepped:
            schedule.step()
        self.steps_taken += 1

    def close(self, successor: ActiveStage | None = None) -> None:
        self._rnn_hooks.close()
        inherited = [learner.data for learner in successor.learners.values()] if successor else []
        for learner in self.learners.values():
            if learner.data not in inherited:
                learner.data.close()

    def _open_data(self, name: str | None, index: int, before: ActiveStage | None) -> TrainingData:
        """With `keep_data`, a new Loader takes the old one's position, and other data is reused."""
        stages, job = self._context.experiment.stages, self._context.job
        task = tasks_of(stages[index].task)[name]
        data = open_training_data(builders.data_builder(task, "train", job), job.seed)
        if not (index and stages[index].keep_data and name in tasks_of(stages[index - 1].task)):
            return data
        old = before.learners[name].data if before else self._open_data(name, index - 1, None)
        if not (isinstance(old, Loader) and isinstance(data, Loader)):
            return old
        lengths = [loader.state_dict()["length"] for loader in (old, data)]
        require(
            lengths[0] == lengths[1],
            f"Stage {index} has keep_data, but {lengths[1]} samples where the stage before has "
            f"{lengths[0]}. Leave keep_data out, and its data starts afresh.",
        )
        data.load_state_dict(old.state_dict())
        return data
