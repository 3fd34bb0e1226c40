"""Keeps a script from taking another run's checkpoints for its own.

A way in records the settings that identify its run in each checkpoint, and compares them with
`changes` before it resumes. A script that trains several models into one directory has the same
settings each time, so this process also remembers the weights that it began each run with.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from milepost.errors import UsageError
from milepost.runtime.allowances import CODE, DATA, OPTIMIZER, SCHEDULE, Allowances
from milepost.scrubbing import comparable, without_secrets
from milepost.tensors.sketches import are_alike

_MOST_DIFFERENCES = 5
_WORDS = {
    SCHEDULE: "sched|warmup",
    OPTIMIZER: "optim|adam|(^|_)lr($|_)|(learning_|first )rate|weight_decay|betas|clip|grad_norm",
    DATA: "data|batch|epoch|sampling|seed",
}
"""The kind of change that allows a setting, by the words in its name."""

_runs: dict[str, tuple[object, float]] = {}
"""The length and a sketch of the first weights of this process's runs, by their directory."""


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Says in words, by name, how the settings that both runs have differ.

    Credentials may be rotated.
    """
    return {
        name: f"{name} was {without_secrets(before[name], name)!s:.60} "
        f"and is {without_secrets(value, name)!s:.60}"
        for name, value in now.items()
        if comparable(before.get(name, value), name) != comparable(value, name)
    }


def refuse_other_run(path: object, differences: Iterable[str], remedy: str) -> None:
    """Raises UsageError if there are any differences from the run that wrote `path`."""
    if listed := "; ".join(itertools.islice(differences, _MOST_DIFFERENCES)):
        raise UsageError(f"{path} seems to be of another run: {listed}. {remedy}")


def refuse_unallowed(
    path: object, differences: Mapping[str, str], allowances: Allowances, remedy: str
) -> Allowances:
    """Raises UsageError for those of the `changes` that aren't allowed, by name or by their kind.

    Returns the allowances for the rest of the resume. An allowed setting may well show in the
    optimizers, the schedules and the data too.
    """
    refused = [name for name in differences if not allowances.names & {name, _kind_of(name)}]
    names = (name if name.isidentifier() else _kind_of(name) for name in refused)
    remedy += f" To resume with the new values, give {allowances.how_to_allow(names)}."
    refuse_other_run(path, map(differences.__getitem__, refused), remedy)
    explained = {OPTIMIZER, SCHEDULE, DATA} if differences else set()
    return replace(allowances, names=allowances.names | explained)


def _kind_of(name: str) -> str:
    return next((kind for kind, words in _WORDS.items() if re.search(words, name)), CODE)


def note_run(places: Iterable[str], weights: float, length: object = None) -> None:
    """Remembers that this process has trained in these places, from weights with this sketch."""
    _runs.update(dict.fromkeys(places, (length, weights)))


def began_otherwise(places: Iterable[str], weights: float | None, length: object = None) -> bool:
    """Whether this process has trained a run of this length there, from other weights.

    With another length, the run is being extended. Without `weights`, any count as other ones.
    """
    earlier = (_runs[place] for place in places if place in _runs)
    return any(
        to == length and (weights is None or not are_alike(first, weights)) for to, first in earlier
    )
