"""Keeps a script from taking another run's checkpoints for its own.

A way in records the settings that identify its run in each checkpoint, and compares them with
`changes` before it resumes. A script that trains several models into one directory has the same
settings each time, so this process also remembers the weights that it began each run with.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from milepost.errors import UsageError
from milepost.scrubbing import comparable, without_secrets
from milepost.tensors.sketches import are_alike

_MOST_DIFFERENCES = 5

_runs: dict[str, tuple[object, float]] = {}
"""The length and a sketch of the first weights of this process's runs, by their directory."""


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Says in words how the settings that both runs have differ. Credentials may be rotated."""
    return [
        f"{name} was {without_secrets(before[name], name)!s:.60} "
        f"and is {without_secrets(value, name)!s:.60}"
        for name, value in now.items()
        if comparable(before.get(name, value), name) != comparable(value, name)
    ]


def listed(differences: Sequence[str]) -> str:
    """Joins the first few differences for a message."""
    return "; ".join(differences[:_MOST_DIFFERENCES])


def refuse_other_run(path: object, differences: Sequence[str], remedy: str) -> None:
    """Raises UsageError if there are any differences from the run that wrote `path`."""
    if differences:
        raise UsageError(f"{path} seems to be of another run: {listed(differences)}. {remedy}")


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
