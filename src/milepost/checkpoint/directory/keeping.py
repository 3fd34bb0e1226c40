"""Works out why each checkpoint stays, and which may share files. No file is touched here."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.checkpoint.policy import Keep, Mode, ScoreName

BEST, DAMAGED_SCORE = "best", "its score is damaged"
"""The reasons to keep a checkpoint that retention acts on."""


@dataclass
class KnownSave:
    """What retention knows of a checkpoint."""

    step: int
    save_id: str
    time: float
    scores: dict[str, float]
    done: set[str] = field(default_factory=set)
    """The followers that have finished with it."""
    damaged_scores: list[str] = field(default_factory=list)
    """What is wrong with each score file that can't be read."""


def ranked(scores: Mapping[int, float], mode: Mode) -> list[int]:
    """Steps from best to worst. NaN has no rank, and of equals the earlier is better."""
    sign = 1 if mode == "min" else -1
    steps = [step for step, score in scores.items() if not math.isnan(score)]
    return sorted(steps, key=lambda step: (sign * scores[step], step))


def best_step(scores: Mapping[int, float], mode: Mode) -> int | None:
    return next(iter(ranked(scores, mode)), None)


def reasons_to_keep(
    entries: Sequence[KnownSave],
    keep: Keep,
    followers: Mapping[str, int],
    pinned: Collection[int],
) -> dict[str, set[int]]:
    """The steps that stay, under each reason as `milepost status` words it. All others may go.

    `entries` come oldest first, and `followers` gives each registered follower's first step.
    """
    reasons = plain_reasons(entries, keep)
    reasons[BEST] = best_steps(entries, keep)
    reasons["pinned"] = set(pinned)
    return reasons | reasons_to_wait(entries, keep, followers, set[int]().union(*reasons.values()))


def reasons_to_wait(
    entries: Sequence[KnownSave], keep: Keep, followers: Mapping[str, int], kept: set[int]
) -> dict[str, set[int]]:
    """Those of `reasons_to_keep` that hold a checkpoint until it is scored. `kept` need none."""
    reasons: dict[str, set[int]] = {}
    if keep.best:  # Any of these may be the best.
        unranked = [entry for entry in entries if keep.metric not in entry.scores]
        reasons[DAMAGED_SCORE] = {e.step for e in unranked if e.damaged_scores}
    kept = kept.union(*reasons.values())
    waiting = [
        (entry.step, awaited)
        for entry in reversed(entries)
        if entry.step not in kept and (awaited := awaited_by(entry, keep, followers))
    ]
    for step, awaited in waiting[: keep.unscored]:
        reasons.setdefault(f"awaits {' and '.join(awaited)}", set()).add(step)
    return reasons


def plain_reasons(entries: Sequence[KnownSave], keep: Keep) -> dict[str, set[int]]:
    """Those of `reasons_to_keep` that depend on no score."""
    if keep.last is None:
        return {"all are kept": {entry.step for entry in entries}}
    reasons = {f"last {keep.last}": {entry.step for entry in entries[-keep.last :]}}
    if every := keep.every_steps:
        reasons[f"every {every} steps"] = {e.step for e in entries if e.step % every == 0}
    if keep.every_hours:
        spaced = reasons[f"every {keep.every_hours:g} h"] = set()
        due = -math.inf
        for entry in entries:
            if entry.time >= due:
                spaced.add(entry.step)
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
        scorer = ScoreName.parse(keep.metric).scorer
        gave_up = scorer in entry.done and not has_scores_from(entry, scorer)
        too_early = entry.step < followers.get(scorer, 0)
        if not (gave_up or too_early or scorer in awaited):
            awaited.append(keep.metric)
    return awaited


def has_scores_from(entry: KnownSave, scorer: str) -> bool:
    return any(ScoreName.parse(name).scorer == scorer for name in entry.scores)


class Donors(NamedTuple):
    """The steps whose files a save may share, unless `apart_from` has the same file."""

    steps: list[int]
    apart_from: int | None
    are_last_copies: bool = False
    """Whether damage in them would leave no recent checkpoint intact."""


def donors_for(step: int, steps: Sequence[int], doomed: Collection[int] | None) -> Donors:
    """Keeps the newest two checkpoints from sharing a file, so that one fault can't damage both.

    Saves therefore alternate between two copies. With `last=1`, any older checkpoint may come to be
    the second newest, so a save shares only with those that it dooms. Otherwise `doomed` is None.
    """
    replaced = [step] if step in steps else []
    others = [other for other in steps if other != step]
    if doomed is None:
        return Donors(replaced + others[-2:-1], max(others, default=None))
    survivors = [other for other in others if other not in doomed]
    return Donors(replaced + sorted(doomed), max(survivors, default=None), True)
