"""Makes the resume of a script's own state exact, or refuses it before any harm.

It joins the three mechanisms. `implicit_state` saves what can be reached, `build_record` notices
an edit that a restore would undo, and `redone_steps` compares the steps that are taken again. It
also adopts the state's loaders, and refuses a state that is known to lack something.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from milepost.checkpoint import (
    IMPLICIT,
    RECORD,
    Checkpoint,
    StateIndex,
    attributes_of,
    check_state,
    is_stateful,
    kind_of,
    walk,
)
from milepost.data import rng
from milepost.data.adapter import holders_of
from milepost.data.adoption import AdoptedLoader, StrayPasses, adopted, is_adopted, is_loader
from milepost.data.drawing import Draws
from milepost.data.loader import Loader
from milepost.errors import require
from milepost.lifecycle.build_record import BuildRecord
from milepost.lifecycle.implicit_state import ImplicitState
from milepost.lifecycle.probe import Probe, orders
from milepost.lifecycle.redone_steps import RedoneSteps
from milepost.run.directory import RunDirectory
from milepost.runtime.distributed import Ranks
from milepost.tensors import private

State = Mapping[str, Any]

_OR_INEXACT = "If the script takes care of that itself, give exact=False."

_resumed: weakref.WeakKeyDictionary[Exactness, int] = weakref.WeakKeyDictionary()
"""The step at which each open one has set the global generators. A loop may have several."""


class Exactness:
    """Follows one loop's state, from `resume` or else from its first save, until `close`.

    A resume calls `state_to_restore` for each checkpoint that it tries, after `begin_resume` and
    before `finish_resume` and `begin_steps`. A save takes the state from `state_to_save`, and gives
    its future to `note_save`.
    """

    def __init__(
        self, run: RunDirectory, ranks: Ranks, allowed: Collection[str], *, is_exact: bool
    ) -> None:
        self._allowed, self._is_exact, self._ranks = allowed, is_exact, ranks
        self._redone = RedoneSteps(run, ranks, allowed)
        self._following = ExitStack()
        self._objects: list[Any] | None = None
        """The models, optimizers and loaders among the parts of the state that is followed."""
        self._loaders: dict[str, AdoptedLoader] = {}
        self._draws: dict[str, Draws] = {}
        self._implicit = ImplicitState()
        self._build: BuildRecord | None = None
        self._strays: StrayPasses | None = None
        self._generators = ""
        """The global generators as a resume has left them, until a step has ended."""
        self.probe: Probe | None = None
        """Watches the loop under `milepost check`."""
        self._restoring: tuple[Checkpoint, dict[str, Any], dict[str, Any]] | None = None

    @property
    def optimizer_steps(self) -> int:
        """How many steps the followed optimizers have taken."""
        return self._implicit.optimizer_steps

    def follow(self, state: State) -> None:
        """Adopts the state's loaders and notes how it is built, unless it is followed already."""
        if not isinstance(state, Mapping):
            check_state(state)
        objects = [p for p in state.values() if isinstance(p, nn.Module | Optimizer) or _is_data(p)]
        if self._objects is not None and list(map(id, objects)) == list(map(id, self._objects)):
            return
        data = {}
        for path, value in _data_in(state):
            if isinstance(value, Loader):
                self._adopt_own(path, value)
                data[f"{path}.dataset"] = value.dataset
            elif isinstance(value, Dataset) and not is_loader(value):
                data[path] = value
            else:
                self._adopt(path, value)
                held = holders_of(value, with_dataset=True)[not is_loader(value) :]
                data |= {f"{path}.{number}": one for number, one in enumerate(held)}
        check_state(state)
        for draws in self._draws.values():
            draws.before_draw, draws.after_draw = self._redone.before_draw, self._after_draw
            draws.before_rest = self._before_rest
        self._implicit.follow(state, data)
        self._redone.follow(state)
        self._objects = objects

    def begin_resume(self, state: State) -> None:
        """Follows the state, and raises UsageError if it is known to lack something."""
        self._objects = None
        self.follow(state)
        if self._is_exact:
            _require_whole(state)
            self._strays = self._strays or self._following.enter_context(StrayPasses())
        is_again = self._build is not None
        self._build, self._restoring = BuildRecord(state, self._allowed), None
        if is_again:
            self._build.settings = None

    def state_to_restore(self, checkpoint: Checkpoint, state: State) -> State:
        """Returns what to restore a checkpoint into. Raises MismatchError after an edit."""
        assert self._build
        parts, saved = checkpoint.manifest.parts, {*checkpoint.parts, *checkpoint.manifest.dropped}
        record = checkpoint.load(RECORD)[RECORD] if RECORD in parts else {}
        if self._is_exact:
            self._build.check(checkpoint.path, record.get("built"))
        self._build.detach(record.get("rebound", ()))
        received = self._implicit.receiver(record) if record else {}
        if record:
            received["passes"] = {k: v for k, v in self._passes().items() if k in record["epochs"]}
        self._restoring = checkpoint, record, received
        wanted = {k: v for k, v in state.items() if k in saved or k not in self._allowed}
        return wanted | ({IMPLICIT: received} if IMPLICIT in parts else {})

    def finish_resume(self, checkpoint: Checkpoint | None) -> None:
        """Applies all that lies outside the state's own parts, once those are restored."""
        if not (checkpoint and self._restoring and self._build):
            return
        (_, record, received), self._restoring = self._restoring, None
        self._build.apply(checkpoint.path, record.get("built") if self._is_exact else None)
        if record:
            self._implicit.restore(record, received, keeps_threads="threads" not in self._allowed)
            for path, counters in record["epochs"].items():
                if path in self._draws:
                    self._draws[path].restore(counters)
            if all(step <= checkpoint.step for one, step in _resumed.items() if one is not self):
                self._implicit.restore_generators(record)
        _resumed[self] = checkpoint.step

    def begin_steps(self, state: State, resumed: Checkpoint | None) -> None:
        """Has the steps after a resume compared with what they were. All ranks call it together."""
        if (given := orders()) and not Probe.current:
            self.probe = Probe(given, state, self._ranks)
        self._generators = rng.state_as_text() if resumed else ""
        if resumed and self._build:
            compares = self._is_exact and not self._build.has_changes
            self._redone.note_resume(resumed, compares=compares)

    def end_step(self, step: int, *, is_next: bool) -> None:
        """Raises MismatchError if this step is redone, and has come out otherwise.

        `is_next` is False for a loop that tells of a step only when it saves one.
        """
        self._generators = ""
        for loader in self._loaders.values():
            loader.end_step()
        if self._strays:
            self._strays.step = step
        if self.probe:
            left = next((draws.batches_left() for draws in self._draws.values()), None)
            self.probe.end_step(step, left, has_gradients=bool(self._implicit.pending_gradients()))
        if is_next:
            self._redone.end_step(step)

    def state_to_save(self, state: State) -> State:
        """Returns the state with the hidden parts. Raises UsageError if a loader is left out."""
        self.follow(state)
        if self._is_exact and (self._strays or self._loaders):
            self._ranks.together(lambda: self._refuse_strays(state))
        record, reached = self._implicit.read()
        record["built"] = self._build and self._build.settings
        record["rebound"] = self._build.rebound(state) if self._build else []
        record["epochs"] = {path: draws.state() for path, draws in self._draws.items()}
        return {**state, RECORD: record, IMPLICIT: reached | {"passes": self._passes()}}

    def note_save(self, saving: Future[Checkpoint]) -> None:
        """Has the next steps traced."""
        self._redone.note_save(saving)

    def close(self) -> None:
        """Gives the loaders and the optimizers back as they were."""
        _resumed.pop(self, None)
        for loader in self._loaders.values():
            loader.close()
        self._following.close()
        self._implicit.close()
        self._objects, self._loaders, self._build = None, {}, None
        self._redone.close()

    def _before_rest(self) -> None:
        """What the script has drawn on its way back into the loop, it had drawn before the save."""
        if self._generators:
            rng.set_state_from_text(self._generators)

    def _after_draw(self, batch: Any) -> None:
        self._redone.after_draw(batch)
        if self.probe:
            self.probe.note_batch(batch)

    def _passes(self) -> dict[str, AdoptedLoader]:
        return {path: loader for path, loader in self._loaders.items() if not loader.stands_in}

    def _adopt(self, path: str, loader: Any) -> None:
        if is_adopted(loader):  # Perhaps by another Checkpointer of the same loop.
            return
        if earlier := self._loaders.get(path):
            earlier.close()
        self._loaders[path] = AdoptedLoader(loader)
        self._draws[path] = self._loaders[path].draws

    def _adopt_own(self, path: str, loader: Loader) -> None:
        if loader.draws is None:
            self._draws[path] = loader.draws = Draws(loader.batches_left)
            self._following.callback(setattr, loader, "draws", None)

    def _refuse_strays(self, state: State) -> None:
        for path, loader in self._loaders.items():
            is_known = self._build or loader.knows_position or not loader.stands_in
            require(
                is_known or all(value is not loader.loader for _, value in walk(state)),
                f"{path} can't be saved, since its position isn't known. Call resume(state) before "
                "the loop, also in a new run.",
            )
        for stray in self._strays.in_mid_epoch() if self._strays else ():
            require(
                _reaches(state, stray.dataset, stray.order, getattr(stray.order, "sampler", stray)),
                f"The loop is {stray.batches} batches into a DataLoader over a "
                f"{type(stray.dataset).__name__}, whose position no checkpoint would have. Add "
                f'state["data"] = loader before resume, and open the loader after it. '
                + _OR_INEXACT,
            )


def _is_data(part: Any) -> bool:
    return isinstance(part, Loader) or is_loader(part)


def _data_in(state: State) -> Iterator[tuple[str, Any]]:
    """Yields the loaders and datasets in a state. A part that is iterable counts as a loader."""
    seen = set()
    for path, value in walk(state):
        is_object = kind_of(value) == "object" and not is_stateful(value)
        is_iterable = path in state and is_object and _gives_passes(value)
        found = [(path, value)] if _is_data(value) or is_iterable else []
        if is_object and not found:
            held = attributes_of(value).items()
            found = [(f"{path}.{name}", one) for name, one in held if isinstance(one, Dataset)]
        yield from (each for each in found if id(each[1]) not in seen)
        seen |= {id(each) for _, each in found}


def _gives_passes(value: Any) -> bool:
    is_collection = any(hasattr(value, name) for name in ("__next__", "__getitem__"))
    return isinstance(value, Iterable) and not is_collection


def _require_whole(state: State) -> None:
    for name, part in state.items():
        require(
            not (isinstance(part, dict) and {"state", "param_groups"} <= part.keys()),
            f"state[{name!r}] is an optimizer's state_dict(), which is a copy, so a resume would "
            f"leave the optimizer empty. Give the optimizer itself. {_OR_INEXACT}",
        )
    index = StateIndex(state)
    others = [other for other in index.others.values() if not isinstance(other, Optimizer)]
    for path, optimizer in index.others.items():
        if isinstance(optimizer, Optimizer):
            inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps torch's.
            require(
                not private.has_scheduler(inner) or _any_holds(others, optimizer, inner),
                f"{path} has a learning-rate scheduler that isn't in the state, so a resume would "
                f'begin the schedule again. Add state["schedule"] = scheduler. {_OR_INEXACT}',
            )


def _reaches(state: State, *targets: Any) -> bool:
    """Whether a part, other than a model or an optimizer, is one of these objects or holds one."""
    values = (value for _, value in walk(state) if not isinstance(value, nn.Module | Optimizer))
    return _any_holds([v for v in values if is_stateful(v) and adopted(v) is v], *targets)


def _any_holds(holders: list[Any], *targets: Any) -> bool:
    for _ in range(4):
        if any(holder is target for holder in holders for target in targets):
            return True
        held = [one for holder in holders for one in getattr(holder, "__dict__", {}).values()]
        lists = (one for one in held if type(one) in (list, tuple) and len(one) < 100)
        holders = [*held, *(item for one in lists for item in one)]
    return False
