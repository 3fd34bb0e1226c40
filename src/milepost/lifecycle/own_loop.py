"""Adds to `exactness` what only one's own loop needs, where no trainer reads the data.

The script iterates over its loaders itself, so those in its state are adopted. It also lists the
state itself, so one that is known to lack something is refused.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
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
from milepost.data.adoption import AdoptedLoader, StrayPasses, adopted, is_adopted, is_loader
from milepost.data.drawing import Draws
from milepost.data.loader import Loader
from milepost.errors import require
from milepost.lifecycle.build_record import is_resumed
from milepost.lifecycle.exactness import Exactness, State
from milepost.lifecycle.reentry import Reentry
from milepost.tensors import private
from milepost.tensors.optimizers import inner_optimizer, parameters_of

_OR_INEXACT = "If the script takes care of that itself, give exact=False."


class OwnLoop:
    """Follows a script's state, from `resume` or else from its first save, until `close`.

    A resume calls `state_to_restore` for each checkpoint that it tries, after `begin_resume` and
    before `finish_resume`. A save takes the state from `state_to_save`.
    """

    def __init__(self, exactness: Exactness) -> None:
        self._exactness, self._is_exact = exactness, exactness.allowances.is_exact
        self._following = ExitStack()
        self._objects: list[Any] | None = None
        """The models, optimizers and loaders among the parts of the state that is followed."""
        self._loaders: dict[str, AdoptedLoader] = {}
        self._draws: dict[str, Draws] = {}
        self._strays: StrayPasses | None = None
        self._has_resumed = False
        self._until_a_save = self._following.enter_context(ExitStack())
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """All this process's optimizers that have stepped between the resume and the first save."""
        self._reentry = Reentry(exactness)

    def follow(self, state: State) -> None:
        """Adopts the state's loaders and notes how it is built, unless it is followed already."""
        if not isinstance(state, Mapping):
            check_state(state)
        objects = [p for p in state.values() if isinstance(p, nn.Module | Optimizer) or _is_data(p)]
        if self._objects is not None and list(map(id, objects)) == list(map(id, self._objects)):
            return
        data = dict(_data_in(state))
        for path, value in data.items():
            if isinstance(value, Loader):
                self._adopt_own(path, value)
            elif is_loader(value) or not isinstance(value, Dataset):
                self._adopt(path, value)
        check_state(state)
        self._reentry.follow(state, self._draws)
        self._exactness.follow(state, data)
        self._exactness.batches_left = self._batches_left
        self._objects = objects

    def begin_resume(self, state: State) -> None:
        """Follows the state, and raises UsageError if it is known to lack something."""
        self._objects = None
        self.follow(state)
        if self._is_exact:
            _require_whole(state)
            self._strays = self._strays or self._following.enter_context(StrayPasses())
            self._until_a_save.enter_context(register_optimizer_step_post_hook(self._note_step))
        self._exactness.note_build(state, is_as_built=not self._has_resumed)
        self._exactness.note_data(dict(_data_in(state)))
        self._has_resumed = True

    def state_to_restore(self, checkpoint: Checkpoint, state: State) -> State:
        """Returns what to restore a checkpoint into. Raises MismatchError after an edit."""
        wanted = self._exactness.state_to_restore(checkpoint, state)
        if IMPLICIT in wanted:
            saved = self._exactness.restored_notes.get("epochs", ())
            wanted[IMPLICIT]["passes"] = {k: v for k, v in self._passes().items() if k in saved}
        return wanted

    def finish_resume(self, checkpoint: Checkpoint | None) -> None:
        """Notes where the script's loops stood, once the checkpoint, if any, is restored."""
        for path, counters in self._exactness.restored_notes.get("epochs", {}).items():
            if checkpoint and path in self._draws:
                self._draws[path].restore(counters)
        works = self._exactness.restored_notes.get("works_between_epochs")
        self._reentry.begin(is_resumed=bool(checkpoint), works_between_epochs=works)

    def end_step(self, step: int) -> None:
        """Tells the loaders that a step has ended."""
        self._reentry.end_step()
        for loader in self._loaders.values():
            loader.end_step()
        if self._strays:
            self._strays.step = step

    def state_to_save(self, state: State) -> State:
        """Returns the state with the hidden parts. Raises UsageError if a loader is left out."""
        self.follow(state)
        if self._is_exact and (self._strays or self._loaders):
            self._exactness.ranks.together(lambda: self._refuse_strays(state))
        whole = self._exactness.state_to_save(state)
        whole[RECORD]["epochs"] = {path: draws.state() for path, draws in self._draws.items()}
        whole[RECORD]["works_between_epochs"] = self._reentry.works_between_epochs
        whole[IMPLICIT]["passes"] = self._passes()
        return whole

    def close(self) -> None:
        """Gives the loaders back as they were."""
        for loader in self._loaders.values():
            loader.close()
        self._following.close()
        # Workers take seconds to end if it is the garbage collector that frees their loader.
        self._objects, self._loaders, self._draws = None, {}, {}
        self._reentry.follow({}, {})

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._stepped.add(optimizer)

    def _batches_left(self) -> int | None:
        return next((draws.batches_left() for draws in self._draws.values()), None)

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
        loader.seed  # noqa: B018  The ranks agree on a default one now, while all are here.
        if loader.draws is None:
            self._draws[path] = loader.draws = Draws(loader.batches_left)
            self._following.callback(setattr, loader, "draws", None)

    def _refuse_strays(self, state: State) -> None:
        for path, loader in self._loaders.items():
            is_known = self._has_resumed or loader.knows_position or not loader.stands_in
            require(
                is_known or all(value is not loader.loader for _, value in walk(state)),
                f"{path} can't be saved, since its position isn't known. Call resume(state) before "
                "the loop, also in a new run.",
            )
        self._until_a_save.close()
        stepped, self._stepped = self._stepped, weakref.WeakSet()
        if stepped:
            _require_optimizers(StateIndex(state), stepped)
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
    for path, value in walk(state, with_tensors=False):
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
    index = StateIndex(state, with_tensors=False)
    others = [other for other in index.others.values() if not isinstance(other, Optimizer)]
    for path, optimizer in index.others.items():
        if isinstance(optimizer, Optimizer):
            inner = inner_optimizer(optimizer)
            require(
                not private.has_scheduler(inner) or _any_holds(others, optimizer, inner),
                f"{path} has a learning-rate scheduler that isn't in the state, so a resume would "
                f'begin the schedule again. Add state["schedule"] = scheduler. {_OR_INEXACT}',
            )


def _require_optimizers(index: StateIndex, stepped: Iterable[Optimizer]) -> None:
    """Refuses an optimizer that has state for the saved weights, and isn't saved itself."""
    holders = [one for one in index.others.values() if not hasattr(one, "get_last_lr")]
    for optimizer in stepped:
        is_needed = optimizer.state and any(map(index.name_of, parameters_of(optimizer)))
        require(
            not is_needed or is_resumed(optimizer) or _any_holds(holders, optimizer),
            f"The script's {type(optimizer).__name__} isn't in the state, so a resume would begin "
            f'it anew. Add state["optimizer"] = optimizer before resume. {_OR_INEXACT}',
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
