"""Works out why each checkpoint stays. No file is touched here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from milepost.checkpoint.policy import Keep, Mode


@dataclass
class KnownSave:
    """What retention knows of a checkpoint."""

    step: int
    save_id: str
    time: float
    scores: dict[str, float]
    done: set[str] = field(default_factory=set)
    """The followers that have finished with it."""


def ranked(scores: Mapping[int, float], mode: Mode) -> list[int]:
    """Steps from best to worst. NaN has no rank, and of equals the earlier is better."""
    sign = 1 if mode == "min" else -1
    steps = [step for step, score in scores.items() if not math.isnan(score)]
    return sorted(steps, key=lambda step: (sign * scores[step], step))


def plain_reasons(entries: Sequence[KnownSave], keep: Keep) -> dict[str, set[int]]:
    """The steps that stay whatever their scores, by rule. `entries` come oldest first."""
    if keep.last is None:
        return {"all": {entry.step for entry in entries}}
    reasons = {"last": {entry.step for entry in entries[-keep.last :]}}
    if every := keep.every_steps:
        reasons["every_steps"] = {entry.step for entry in entries if entry.step % every == 0}
    if keep.every_hours:
        reasons["every_hours"] = set()
        due = -math.inf
        for entry in entries:
            if entry.time >= due:
                reasons["every_hours"].add(entry.step)
                due = entry.time + keep.every_hours * 3600
    return reasons


def best_steps(entries: Sequence[KnownSave], keep: Keep) -> set[int]:
    if not keep.best or not keep.metric:
        return set()
    scores = {e.step: e.scores[keep.metric] for e in entries if keep.metric in e.scores}
    return set(ranked(scores, keep.mode)[: keep.best])


def awaited_by(entry: KnownSave, keep: Keep, followers: Mapping[str, int]) -> list[str]:
    """The followers, and the metric, that a checkpoint is still waiting for."""
    awaited = [
        name
        for name, first_step in followers.items()
        if entry.step >= first_step and name not in entry.done
    ]
    if keep.best and keep.metric and keep.metric not in entry.scores:
        scorer = keep.metric.partition("/")[0]
        gave_up = scorer in entry.done and not has_scores_from(entry, scorer)
        too_early = entry.step < followers.get(scorer, 0)
        if not (gave_up or too_early or scorer in awaited):
            awaited.append(keep.metric)
    return awaited


def has_scores_from(entry: KnownSave, scorer: str) -> bool:
    return any(name.startswith(f"{scorer}/") for name in entry.scores)
