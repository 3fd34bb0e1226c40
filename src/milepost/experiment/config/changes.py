"""Finds how a resume's parameters differ from the run's, and refuses what it may not change.

A resume may change parameters that don't affect learning, and may make the run longer. Any other
change must be named in `allow_change`. The parameters here are flat, as `params.flatten` gives.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

from milepost.errors import UsageError, command_line, first_few, require, suggest
from milepost.experiment.config import params
from milepost.experiment.experiment import FREE_PARAMETERS
from milepost.runtime import allowances
from milepost.scrubbing import comparable

LENGTH = ("steps", "epochs")
"""The parameters that say how long a run is. It may always be made longer."""


def is_under(key: str, prefixes: Collection[str]) -> bool:
    """Whether a dotted key is one of `prefixes`, or lies within one of those groups."""
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def affects_learning(key: str) -> bool:
    """Whether a change of this parameter changes what is learnt, unlike one of `save` or `log`."""
    return not is_under(key, FREE_PARAMETERS)


def learning_params(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters that affect learning, in the form in which a checkpoint holds them."""
    return {key: params.listed(values[key], key) for key in filter(affects_learning, values)}


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Returns the keys whose values differ.

    A field that the code has gained or lost has no other value to differ from, and is left out. A
    stage that has come or gone counts, and so does a group that was None.
    """

    def counts(key: str) -> bool:
        other = old if key in new else new
        parents = [key.rsplit(".", depth)[0] for depth in range(1, key.count(".") + 1)]
        was_none = any(other.get(parent, "") is None for parent in parents)
        return key in other or was_none or key.rpartition(".")[2] == "task"

    return [
        key for key in {**old, **new} if counts(key) and differ(key, old.get(key), new.get(key))
    ]


def differ(key: str, old: Any, new: Any) -> bool:
    """Whether two values of a parameter differ. Either may have been scrubbed.

    Credentials don't count, so that they can be rotated.
    """
    return not (params.same(old, new) or params.same(comparable(old, key), comparable(new, key)))


def describe(key: str, old: Any, new: Any) -> str:
    """Words one change for a message, without its secrets."""
    before, now = (params.show(params.listed(value, key)) for value in (old, new))
    return f"{key} was {before} and is now {now}"


def check_allowances(allowed: Collection[str], known: Collection[str]) -> None:
    """Raises UsageError for a name in `allowed` that is no `known` key, group or kind."""
    require(not isinstance(allowed, str), f"allow_change must be like [{allowed!r}].")
    for key in allowed:
        require(
            key in allowances.KINDS or any(is_under(other, [key]) for other in known),
            f"There is no parameter {key} to allow a change of.{suggest(key, known)}",
        )


def refuse_unallowed(
    run: object, old: Mapping[str, Any], new: Mapping[str, Any], allowed: Collection[str]
) -> None:
    """Raises UsageError, which names `run`, for changes that are neither free nor `allowed`."""
    refused = [
        key
        for key in changed_keys(old, new)
        if not is_under(key, (*FREE_PARAMETERS, *allowed))
        and not (key in LENGTH and (new[key] or 0) > (old[key] or math.inf))
    ]
    if refused:
        raise refusal(run, [describe(key, old.get(key), new.get(key)) for key in refused], refused)


def refusal(run: object, differences: list[str], keys: list[str]) -> UsageError:
    """Returns the error that lists the `differences`, and the flags that would allow the `keys`."""
    flags = " ".join(command_line("--allow-change", key) for key in keys[:5])
    return UsageError(
        f"{run} was trained with other parameters: {first_few(differences, 5)}. To resume with the "
        f"new ones, pass {flags} (in Python, allow_change=[…]). Otherwise use a new run directory."
    )
