"""Follows parameters that the user's code gives to an optimizer while it trains.

That code doesn't run again on a resume, so each addition is recorded, and is made again from its
record. A change that can't be made again, such as a removal, stops the run.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from milepost.checkpoint import StateIndex
from milepost.errors import MismatchError
from milepost.lifecycle.rehearsal import unresumable
from milepost.tensors import private
from milepost.tensors.optimizers import add_group

Addition = dict[str, Any]
"""`optimizer` and `group` by number, the parameters' `names`, the stage's `step`, and for a new
group its `settings`."""

# Where torch's schedulers keep something for each group: in the group, or in lists of their own.
_GROUP_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
_LISTS = ("base_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums", "min_lrs")


class AddedParameters:
    """Records additions to a stage's optimizers in `records`, and replays them on a resume.

    `state` returns the stage's parts, and a record names each parameter by its place in them.
    `first_rates` has each optimizer's learning rate as it was built, and `steps` is the length of
    the stage.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        first_rates: Sequence[Any],
        schedules: Sequence[Any],
        state: Callable[[], Mapping[str, Any]],
        steps: int,
    ) -> None:
        self.records: list[Addition] = []
        self._optimizers, self._first_rates = optimizers, first_rates
        self._schedules, self._state, self._steps = schedules, state, steps
        self._built = StateIndex(state())
        self._remember(self._built)

    def detect(self, step: int) -> bool:
        """Records any parameters added since the last call, and returns whether there are some.

        It is cheap if nothing has changed. `step` counts within the stage. Raises UsageError for a
        change that a resume couldn't repeat.
        """
        if self._sizes == self._measure():
            return False
        objects = StateIndex(self._state())
        self._require_none_lost(objects)
        for number, optimizer in enumerate(self._optimizers):
            sizes = dict(enumerate(self._sizes[number]))
            for index, group in enumerate(optimizer.param_groups):
                if index not in sizes or len(group["params"]) > sizes[index]:
                    names = list(map(objects.name_of, group["params"][sizes.get(index, 0) :]))
                    place = {"optimizer": number, "group": index, "step": step}
                    self._note(place | {"names": names}, None if index in sizes else group)
        self._remember(objects)
        return True

    def check(self) -> None:
        """Refuses a group that has as many parameters as before, but others."""
        if self._ids != self._list(id):
            objects = StateIndex(self._state())
            self._require_none_lost(objects)
            self._remember(objects)

    def _require_none_lost(self, objects: StateIndex) -> None:
        """Refuses a removal. Another order is fine, since a resume pairs parameters by name."""
        for before, now in zip(self._names, self._list(objects.name_of), strict=True):
            pairs = zip(before, now, strict=False)
            if len(now) < len(before) or any(Counter(a) != Counter(b[: len(a)]) for a, b in pairs):
                raise unresumable(
                    "an optimizer has lost parameters or a parameter group",
                    "Leave them in it, and freeze them with requires_grad_(False).",
                )

    def replay(self, addition: Addition) -> None:
        """Repeats a recorded addition. Raises MismatchError if the stage lacks its parameters."""
        objects, optimizer = StateIndex(self._state()), self._optimizers[addition["optimizer"]]
        names = addition["names"]
        parameters = [p for p in map(objects.named, names) if p is not None]
        if len(parameters) < len(names):
            raise MismatchError(
                f"After step {addition['step']} of its stage, the run gave an optimizer parameters "
                "that a new model lacks. Build them in build_model, or put them in extra_state."
            )
        if addition["settings"] is None:
            optimizer.param_groups[addition["group"]]["params"] += parameters
        else:
            add_group(optimizer, parameters, names, **copy.deepcopy(addition["settings"]))
            self._extend_schedules(addition)
        self.records.append(addition)
        self._remember(objects)

    def _note(self, addition: Addition, new_group: dict[str, Any] | None) -> None:
        if any(self._built.named(name) is None for name in addition["names"]):
            raise unresumable(
                "an optimizer has been given parameters that a newly built stage lacks",
                "Build them in build_model, or have extra_state return them from the start.",
            )
        settings = new_group and {k: v for k, v in new_group.items() if k != "params"}
        self.records.append(addition | {"settings": copy.deepcopy(settings)})
        if new_group:
            self._extend_schedules(addition)

    def _extend_schedules(self, addition: Addition) -> None:
        """A new group follows the schedule of the first one, in proportion to its own rate."""
        optimizer, index = self._optimizers[addition["optimizer"]], addition["group"]
        first, group = optimizer.param_groups[0], optimizer.param_groups[index]
        first_rate = self._first_rates[addition["optimizer"]]

        def like(name: str, value: Any) -> Any:
            # A plateau's floor is the same for all groups.
            if not name.endswith(("lr", "lrs")) or name == "min_lrs":
                return value
            return group["lr"] * (float(value) / first_rate if first_rate else 1.0)

        for schedule in with_inner(self._schedules):
            if getattr(schedule, "optimizer", None) is not optimizer:
                continue
            group |= {k: like(k, first[k]) for k in _GROUP_KEYS if k in first and k not in group}
            functions: list[Any] = getattr(schedule, "lr_lambdas", [])
            if len(functions) > index and self._differ(functions[index], functions[0]):
                raise unresumable(
                    "a new parameter group has a function of its own in lr_lambdas, and a resume "
                    "would give it the first group's",
                    "Have build_optimizer make that group, with its parameters frozen.",
                )
            for name in _LISTS:
                if len(items := getattr(schedule, name, [])) == index:
                    items.append(like(name, items[0]))

    def _differ(self, first: Callable[[int], float], second: Callable[[int], float]) -> bool:
        return first is not second and any(first(at) != second(at) for at in range(self._steps))

    def _remember(self, objects: StateIndex) -> None:
        self._sizes, self._ids = self._measure(), self._list(id)
        self._names = self._list(objects.name_of)

    def _list(self, describe: Callable[[Any], Any]) -> list[list[list[Any]]]:
        """Returns `describe` of each parameter, by optimizer and group."""
        return [[[*map(describe, g["params"])] for g in o.param_groups] for o in self._optimizers]

    def _measure(self) -> list[list[int]]:
        return [[len(group["params"]) for group in o.param_groups] for o in self._optimizers]


def with_inner(schedules: Iterable[Any]) -> Iterator[Any]:
    """Yields each scheduler, and those inside it, as in a `SequentialLR`."""
    for schedule in schedules:
        yield schedule
        yield from with_inner(private.inner_schedulers(schedule))
