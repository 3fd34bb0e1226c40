"""Makes a resume exact, or refuses it before any harm, in every way in.

It joins three mechanisms. `implicit_state` saves what can be reached, `build_record` notices an
edit that a restore would undo, and `redone_steps` compares the steps that are taken again. What
they keep lies in a checkpoint's two hidden parts. Under `milepost check`, it also feeds the
`probe`.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from milepost.checkpoint import IMPLICIT, RECORD, ChangedAttributes, Checkpoint, is_stateful
from milepost.data.adapter import holders_of
from milepost.data.loader import Loader
from milepost.lifecycle.build_record import BuildRecord
from milepost.lifecycle.implicit_state import ImplicitState, record_of
from milepost.lifecycle.probe import Probe, WayIn
from milepost.lifecycle.redone_steps import RedoneSteps
from milepost.run.directory import RunDirectory
from milepost.runtime.allowances import THREADS, Allowances
from milepost.runtime.callers import is_users_module
from milepost.runtime.check_orders import orders
from milepost.runtime.distributed import Ranks

State = Mapping[str, Any]

_resumed: weakref.WeakKeyDictionary[Exactness, int] = weakref.WeakKeyDictionary()
"""The step at which each open one has set the global generators. A loop may have several."""


class Exactness:
    """Follows one training's state until `close`. A way in makes these calls, in this order:

    1. `follow`, `note_build` and `note_data`, once it has built the state.
    2. For a resume, `state_to_restore` for each checkpoint that it tries, and `finish_resume`.
    3. `begin_steps`, and then `note_batch` for each batch and `state_to_save` for each save.

    Its life cycle calls `end_step`, `note_save` and `close`.
    """

    def __init__(
        self, run: RunDirectory, ranks: Ranks, allowances: Allowances, way_in: WayIn
    ) -> None:
        self.allowances, self.ranks, self._way_in = allowances, ranks, way_in
        # A Trainer builds each stage to fit its checkpoint, by records of its own.
        self._is_rebuilt = way_in == "Trainer"
        self._redone = RedoneSteps(run, ranks)
        self._implicit = ImplicitState(is_rebuilt=self._is_rebuilt)
        self._state: State = {}
        self._build: BuildRecord | None = None
        self._built_as_text = ""
        self._received: dict[str, Any] = {}
        self.restored_notes: dict[str, Any] = {}
        """The record of the checkpoint that is being restored, with what a way in has added."""
        self.before_draw = self._redone.before_draw
        """Is for a way in that can't tell what its script draws between a save and a batch."""
        self.batches_left: Callable[[], int | None] = lambda: None
        """Returns how many batches this epoch has left, if the way in knows."""
        self.probe: Probe | None = None
        """Watches the loop under `milepost check`."""

    @property
    def optimizer_steps(self) -> int:
        """How many steps the followed optimizers have taken."""
        return self._implicit.optimizer_steps

    @property
    def has_traces(self) -> bool:
        """Whether the steps that follow this resume are compared with what they were."""
        return self._redone.has_traces

    def follow(
        self,
        state: State,
        data: Mapping[str, Any],
        others: Mapping[str, Any] | None = None,
        *,
        may_accumulate: bool = True,
        as_built: ChangedAttributes | None = None,
    ) -> None:
        """Notes how the state is built, as far as it is new.

        Args:
            state: The live parts.
            data: The training's loaders and datasets, by name.
            others: More objects whose changed attributes are saved, such as callbacks.
            may_accumulate: False if no gradient outlasts a step, which spares each step some time.
            as_built: Has followed a model since before something, such as a `grow`, changed it.
        """
        if as_built:
            self._implicit.attributes.take_over(as_built)
        self._state, holders = state, dict(others or {})
        for path, source in data.items():
            if isinstance(source, Loader):
                holders[f"{path}.dataset"] = source.dataset
            elif isinstance(source, Dataset) and not hasattr(source, "__iter__"):
                holders[path] = source
            else:
                is_own = isinstance(source, DataLoader | Dataset) or path not in state
                held = holders_of(source, with_dataset=True)[not is_own :]
                holders |= {
                    f"{path}.{number}": one
                    for number, one in enumerate(held)
                    if self._is_followed(one, source)
                }
        self._implicit.follow(state, holders, may_accumulate=may_accumulate)
        self._redone.follow(state)

    def _is_followed(self, holder: Any, source: Any) -> bool:
        """Leaves out what a loader's own state covers, and a stream that a Trainer replays."""
        if is_stateful(source) and not is_users_module(type(holder).__module__):
            return False
        is_stream = hasattr(holder, "__iter__") and not isinstance(holder, DataLoader | Sampler)
        return not (self._is_rebuilt and is_stream and not hasattr(holder, "__getitem__"))

    def note_build(self, state: State, length: object = None, *, is_as_built: bool = True) -> None:
        """Records the state's settings, unless it has been trained or restored already.

        A schedule may differ from a checkpoint's if the run's `length` does.
        """
        self._build = BuildRecord(
            state, length, is_as_built=is_as_built, is_rebuilt=self._is_rebuilt
        )
        self.restored_notes, self._built_as_text = {}, ""

    def note_data(self, data: Mapping[str, Any]) -> None:
        """Adds the training's loaders, by name, to what `note_build` has recorded."""
        assert self._build
        self._build.add_data(data)
        self._built_as_text = ""

    def state_to_restore(
        self, checkpoint: Checkpoint, state: State, allowances: Allowances | None = None
    ) -> dict[str, Any]:
        """Returns what to restore a checkpoint into. Raises MismatchError after an edit.

        `allowances` replaces the training's own, where an allowed change brings others with it.
        """
        assert self._build
        parts, saved = checkpoint.manifest.parts, {*checkpoint.parts, *checkpoint.manifest.dropped}
        record = record_of(checkpoint)
        allowances = allowances or self.allowances
        self._build.check(checkpoint.path, _built(record), allowances)
        self._build.detach(record.get("rebound", ()))
        self.restored_notes = record
        self._received = self._implicit.receiver(record) if record else {}
        wanted = {k: v for k, v in state.items() if k in saved or k not in allowances}
        return wanted | ({IMPLICIT: self._received} if IMPLICIT in parts else {})

    @property
    def has_changes(self) -> bool:
        """Whether the checkpoint that is being restored was built otherwise, as is allowed."""
        return bool(self._build and self._build.has_changes)

    def finish_resume(self, checkpoint: Checkpoint, *, rebuilds: bool = False) -> None:
        """Applies all that lies outside the state's own parts, once those are restored.

        With `rebuilds`, the schedules are run again, since they may have changed out of sight.
        """
        assert self._build
        self._build.apply(checkpoint.path, _built(self.restored_notes), rebuilds=rebuilds)
        self._built_as_text = ""
        if record := self.restored_notes:
            keeps_threads = THREADS not in self.allowances
            self._implicit.restore(record, self._received, keeps_threads=keeps_threads)
        if "generators" in record:
            _resumed[self] = checkpoint.step
            if checkpoint.step == max(_resumed.values()):
                self._implicit.restore_generators(record)
        self._received = {}

    def begin_steps(
        self, resumed: Checkpoint | None, setup: object = None, *, has_changes: bool = False
    ) -> None:
        """Has the steps after a resume compared with what they were. All ranks call it together.

        `setup` is whatever else decides how steps come out, and may differ between two starts.
        `has_changes` says that the way in has accepted a change by itself.
        """
        if (given := orders()) and not Probe.current:
            self.probe = Probe(given, self.ranks, self._way_in, lambda: self._state)
        compares = self.allowances.is_exact and not (has_changes or self.has_changes)
        self._redone.begin(resumed, repr(setup), self.allowances if compares else None)

    def note_batch(self, batch: Any) -> None:
        """Takes a batch that the training has drawn."""
        self._redone.after_draw(batch)
        if self.probe:
            self.probe.note_batch(batch)

    def end_step(self, step: int, *, is_next: bool) -> None:
        """Raises MismatchError if this step is redone, and has come out otherwise.

        `is_next` is False for a loop that tells of a step only when it saves one.
        """
        if self.probe:
            has_gradients = bool(self._implicit.pending_gradients())
            self.probe.end_step(step, self.batches_left(), has_gradients=has_gradients)
        if is_next:
            self._redone.end_step(step)

    def state_to_save(self, state: State) -> dict[str, Any]:
        """Returns the state with the hidden parts. A way in may add to those."""
        record, reached = self._implicit.read()
        # As one text, the settings cost a save next to nothing.
        self._built_as_text = self._built_as_text or json.dumps(
            self._build and self._build.settings
        )
        record["built"] = self._built_as_text
        record["rebound"] = self._build.rebound(state) if self._build else []
        return {**state, RECORD: record, IMPLICIT: reached}

    def note_save(self, saving: Future[Checkpoint]) -> None:
        """Has the next steps traced."""
        self._redone.note_save(saving)

    def close(self) -> None:
        """Gives the optimizers back as they were, and lets go of the state."""
        _resumed.pop(self, None)
        self.follow({}, {})
        self._build, self.batches_left = None, lambda: None
        self._redone.close()


def _built(record: Mapping[str, Any]) -> Any:
    return json.loads(record.get("built", "null"))
