"""Optuna's TPE sampler, kept from repeating a trial, which would only give the same score again."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from milepost.tuning.space import Choice, Range, Space


def sampler_for(space: Space, seed: int) -> optuna.samplers.BaseSampler:
    """Returns a seeded sampler for the space.

    Only a finite space is guarded against repeats, since real numbers never come up twice.
    """
    sampler = optuna.samplers.TPESampler(seed=seed)
    is_finite = all(isinstance(values, Choice) or values.step for values in space.values())
    return _WithoutRepeats(sampler, space) if is_finite else sampler


class _WithoutRepeats(optuna.samplers.BaseSampler):
    """Draws the keys in turn, and moves a value to the nearest one that can give a new trial.

    A value is exhausted once it has been tried with every combination of the later keys.
    """

    def __init__(self, inner: optuna.samplers.BaseSampler, space: Space) -> None:
        self._inner = inner
        self._values = {key: _all_values(values) for key, values in space.items()}

    def infer_relative_search_space(self, *_: Any, **__: Any) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        proposed = self._inner.sample_independent(study, trial, param_name, param_distribution)
        keys = list(self._values)
        earlier, later = keys[: keys.index(param_name)], keys[keys.index(param_name) + 1 :]
        tried = {
            tuple(other.params[key] for key in (param_name, *later))
            for other in study.get_trials(deepcopy=False)
            if other.params.keys() >= {*keys}
            and all(other.params[key] == trial.params[key] for key in earlier)
        }
        combinations = math.prod(len(self._values[key]) for key in later)
        exhausted = {
            value for value, n in Counter(row[0] for row in tried).items() if n >= combinations
        }
        values = self._values[param_name]
        at = values.index(proposed)
        nearest = (at + sign * away for away in range(len(exhausted) + 1) for sign in (1, -1))
        available = (
            values[i] for i in nearest if 0 <= i < len(values) and values[i] not in exhausted
        )
        return next(available, proposed)


def _all_values(values: Choice | Range) -> Sequence[Any]:
    if isinstance(values, Choice):
        return values.words
    return range(int(values.low), int(values.high) + 1, values.step or 1)
