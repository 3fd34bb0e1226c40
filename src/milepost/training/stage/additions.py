"""Parameters that the user's code gives to an optimizer while it trains.

That code doesn't run again on a resume, so each addition is noted, and is made again from the note.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from milepost.checkpoint import StateIndex
from milepost.errors import MismatchError
from milepost.log import Logger
from milepost.tensors import private
from milepost.tensors.optimizers import add_group

logger = Logger(__name__)

Addition = dict[str, Any]
"""`optimizer` and `group` by number, the parameters' `names`, the stage's `step`, and for a new
group its `settings`."""

# Where torch's schedulers keep something for each group: in the group, or in lists of their own.
_GROUP_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
_LISTS = ("base_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums", "min_lrs")


class Additions:
    """`state` returns the stage's parts. A note names each parameter by its place in them."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        first_rates: Sequence[Any],
        schedules: Sequence[Any],
        state: Callable[[], Mapping[str, Any]],
    ) -> None:
        self.noted: list[Addition] = []
        self._optimizers, self._first_rates = optimizers, first_rates
        self._schedules, self._state = schedules, state
        self._sizes = self._measure()

    def notice(self, step: int) -> bool:
        """Whether any optimizer's parameters have changed since the last call."""
        before, self._sizes = self._sizes, self._measure()
        if before == self._sizes:
            return False
        objects = StateIndex(self._state())
        for number, optimizer in enumerate(self._optimizers):
            sizes = dict(enumerate(before[number]))
            if len(sizes) > len(optimizer.param_groups):
                _warn_of_resume("an optimizer has lost a parameter group")
            for index, group in enumerate(optimizer.param_groups):
                if len(group["params"]) < sizes.get(index, 0):
                    _warn_of_resume("an optimizer has lost parameters")
                elif index not in sizes or len(group["params"]) > sizes[index]:
                    names = list(map(objects.name_of, group["params"][sizes.get(index, 0) :]))
                    place = {"optimizer": number, "group": index, "step": step}
                    self._note(place | {"names": names}, None if index in sizes else group)
        return True

    def make_again(self, addition: Addition) -> None:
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
        self.noted.append(addition)
        self._sizes = self._measure()

    def _note(self, addition: Addition, new_group: dict[str, Any] | None) -> None:
        settings = new_group and {k: v for k, v in new_group.items() if k != "params"}
        self.noted.append(addition | {"settings": copy.deepcopy(settings)})
        if None in addition["names"]:
            _warn_of_resume("an optimizer's new parameters aren't in the model or in extra_state")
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
            if len(functions) > index and functions[index] is not functions[0]:
                logger.warning(
                    "A resume will give the new parameter group the first group's function in "
                    "lr_lambdas, not the one that it has now. To be exact, leave that list alone."
                )
            for name in _LISTS:
                if len(items := getattr(schedule, name, [])) == index:
                    items.append(like(name, items[0]))

    def _measure(self) -> list[list[int]]:
        return [[len(group["params"]) for group in o.param_groups] for o in self._optimizers]


def with_inner(schedules: Iterable[Any]) -> Iterator[Any]:
    for schedule in schedules:
        yield schedule
        yield from with_inner(private.inner_schedulers(schedule))


def _warn_of_resume(reason: str) -> None:
    logger.warning("This run can't be resumed from here on: %s.", reason)
