"""Shows each stage to the life cycle's `exactness`, which does for it what it does for any loop.

A Trainer restores the generators, the modes and the optimizers' settings by records of its own. It
gets the rest from there: changed attributes, the record of schedules and data, and redone steps.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from milepost.checkpoint import Checkpoint
from milepost.data import rng
from milepost.data.loader import Loader
from milepost.experiment.config import changes
from milepost.experiment.task import defines
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.runtime.allowances import DATA, SCHEDULE
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage.active import ActiveStage


class StageFollower:
    """Has `exactness` follow the present stage: its parts, data and tasks, and the `hooks`."""

    def __init__(self, context: TrainerContext, cycle: LifeCycle, hooks: Mapping[str, Any]) -> None:
        self._context, self._cycle, self._hooks = context, cycle, hooks
        self._exactness, self._lasting = cycle.exactness, dict(hooks)
        """The followed objects that outlive a stage, and so aren't built again for a roll-back."""
        self.has_changes = False
        """Whether the checkpoint that is being restored was built otherwise, as is allowed."""

    def follow(self, stage: ActiveStage) -> None:
        """Takes a stage that has just been built."""
        parts, learners = stage.parts(), stage.learners
        labels = {name: f".{name}" if name else "" for name in learners}
        data = {f"data{labels[name]}": _source_of(one.data) for name, one in learners.items()}
        self._lasting = {f"task{labels[name]}": one.task for name, one in learners.items()}
        self._lasting |= self._hooks
        state = {name: part for name, part in parts.items() if name != "data"} | {"rng": rng.RNG()}
        has_own_step = any(defines(one.task, "train_step") for one in learners.values())
        self._exactness.follow(
            state, data, self._lasting, may_accumulate=has_own_step, as_built=stage.as_built
        )
        self._exactness.note_build(state)
        self._exactness.note_data(data)
        first = next(iter(learners.values())).data
        self._exactness.batches_left = (
            first.batches_left if isinstance(first, Loader) else lambda: None
        )
        self.has_changes = False

    def let_go(self) -> None:
        """Drops the stage, so that its model can be freed."""
        self._exactness.follow({}, {}, self._lasting)
        self._exactness.note_build({})

    def state_to_restore(
        self, checkpoint: Checkpoint, parts: Mapping[str, Any], changed: Collection[str]
    ) -> dict[str, Any]:
        """Adds the hidden part. Raises MismatchError if the schedules or the data were edited.

        `changed` are the parameters that differ from the checkpoint's, which may explain that.
        """
        allowances = self._context.allowances
        explained = {SCHEDULE} if changed else set()
        if set(changed).difference(changes.LENGTH) or not checkpoint.step:
            explained |= {DATA, *parts}
        allowances = replace(allowances, names=allowances.names | explained)
        if DATA in explained and checkpoint.step:  # The data finds its position at its next batch.
            self._cycle.resources.enter_context(allowances.in_force())
        wanted = self._exactness.state_to_restore(checkpoint, parts, allowances)
        self.has_changes = self._exactness.has_changes
        return wanted

    def finish_resume(self, checkpoint: Checkpoint) -> None:
        """Applies the hidden parts, once the others are restored."""
        self._exactness.finish_resume(checkpoint)

    def begin_steps(self, resumed: Checkpoint | None, rollbacks: int) -> None:
        """Has the redone steps compared, unless a roll-back has left some of their data out."""
        has_changes = self.has_changes or not (resumed and resumed.step)
        setup = self._context.numerics, rollbacks
        self._exactness.begin_steps(resumed, setup, has_changes=has_changes)


def _source_of(data: Any) -> Any:
    return data if isinstance(data, Loader) else data.source
