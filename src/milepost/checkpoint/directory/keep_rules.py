"""The rules of a `Keep`: why each checkpoint stays, and which may share files.

These are functions of what is known of the checkpoints, and touch no file. `retention` acts on
them, and `milepost status` shows their reasons. Throughout, `followers` gives each registered
follower's first step by its name, and `scored` is the directory's `last_scored`.
"""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.checkpoint.policy import Keep, Mode, ScoreName
from milepost.errors import UsageError, first_few, suggest

BEST, DAMAGED_SCORE, LAST_FINITE = "best", "its score is damaged", "last with finite weights"
"""The reasons to keep a checkpoint that other modules look up."""

BACKLOG = 20
"""How many checkpoints keep their whole state while they wait for a score, by default."""


@dataclass
class KnownSave:
    """What retention knows of a checkpoint, from its manifest and its followers' files."""

    step: int
    save_id: str
    time: float
    scores: dict[str, float]
    done: set[str] = field(default_factory=set)
    """The followers that have finished with it."""
    damaged_scores: list[str] = field(default_factory=list)
    """What is wrong with each score file that can't be read."""
    given: frozenset[str] = frozenset()
    """The names of the scores that were given to `save`."""
    is_resumable: bool = True
    """False once it has been slimmed."""
    nbytes: int = 0
    own_bytes: int = 0
    """What deleting it is sure to free: the files that no other checkpoint may share."""
    optimizer_bytes: int = 0
    """What slimming it would free."""
    non_finite: int = 0
    """How many NaNs and infinities it holds outside its optimizers."""
    items: Collection[str] = ()
    """Its attached files and folders."""


class Milestones:
    """Picks the checkpoints that `every_steps` and `every_hours` keep for good."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._next_step, self._next_time = 0, -math.inf

    def reasons(self, entry: KnownSave) -> list[str]:
        """Returns the rules that keep this checkpoint. Give it each one once, oldest first."""
        steps, hours, reasons = self._keep.every_steps, self._keep.every_hours, []
        # No multiple has been passed between step 0 and the first interval's end.
        if steps and entry.step >= self._next_step and not 0 < entry.step < steps:
            self._next_step = (entry.step // steps + 1) * steps
            reasons.append(f"every {steps} steps")
        if hours and entry.time >= self._next_time:
            self._next_time = entry.time + hours * 3600
            reasons.append(f"every {hours:g} h")
        return reasons


def ranking_key(step: int, score: float, mode: Mode) -> tuple[float, int] | None:
    """Returns a key that sorts the best first, and the earlier of equals. NaN has none."""
    return None if math.isnan(score) else (score if mode == "min" else -score, step)


def ranked(scores: Mapping[int, float], mode: Mode) -> list[int]:
    """Returns the steps from best to worst, without those whose score is NaN."""
    keys = (ranking_key(step, score, mode) for step, score in scores.items())
    return [step for _, step in sorted(filter(None, keys))]


def best_step(scores: Mapping[int, float], mode: Mode) -> int | None:
    """Returns the step with the best score, or the earliest of equals. None if all are NaN."""
    return next(iter(ranked(scores, mode)), None)


def reasons_to_keep(
    entries: Sequence[KnownSave],
    keep: Keep,
    followers: Mapping[str, int],
    pinned: Collection[int],
) -> dict[str, set[int]]:
    """Returns the steps that stay, under each reason as `milepost status` words it.

    All others may be deleted. `entries` come oldest first.
    """
    reasons = _plain_reasons(entries, keep)
    reasons[BEST] = best_steps(entries, keep)
    reasons[LAST_FINITE] = last_finite(entries)
    reasons["pinned"] = set(pinned)
    kept = set[int]().union(*reasons.values())
    return reasons | reasons_to_wait(entries, keep, followers, kept, last_scored(keep, entries))


def reasons_to_wait(
    entries: Sequence[KnownSave],
    keep: Keep,
    followers: Mapping[str, int],
    kept: set[int],
    scored: int | None,
) -> dict[str, set[int]]:
    """Returns the steps that stay until they are scored, as a part of `reasons_to_keep`.

    The steps in `kept` stay anyway, and so don't count towards `Keep.unscored`.
    """
    reasons: dict[str, set[int]] = {}
    if keep.best:  # Any of these may be the best.
        unranked = [entry for entry in entries if keep.metric not in entry.scores]
        reasons[DAMAGED_SCORE] = {e.step for e in unranked if e.damaged_scores}
    kept = kept.union(*reasons.values())
    waiting = [
        (entry.step, awaited)
        for entry in reversed(entries)
        if entry.step not in kept and (awaited := awaited_by(entry, keep, followers, scored))
    ]
    # Only `save` can give a name without a slash, so once the loop has given that to a later step,
    # it has passed the earlier ones over for good.
    passed = 0 if ScoreName.parse(keep.metric or "").scorer else scored or 0
    for position, (step, awaited) in enumerate(waiting[: keep.unscored]):
        is_in_vain = step < passed and awaited == [keep.metric]
        if not (is_in_vain and position >= (keep.unscored or BACKLOG)):
            reasons.setdefault(f"awaits {' and '.join(awaited)}", set()).add(step)
    return reasons


def steps_to_slim(steps: Sequence[int], waiting: Collection[int], keep: Keep) -> Sequence[int]:
    """Returns the steps that needn't stay resumable, unless they are pinned.

    `steps` are all that stay, in order, and `waiting` are those that stay only until they are
    scored.
    """
    if keep.resumable:
        return steps[: -keep.resumable]
    return sorted(waiting)[:-BACKLOG] if keep.unscored is None else []


def _plain_reasons(entries: Sequence[KnownSave], keep: Keep) -> dict[str, set[int]]:
    """The part of `reasons_to_keep` that depends on no score."""
    if keep.last is None:
        return {"all are kept": {entry.step for entry in entries}}
    reasons = {f"last {keep.last}": {entry.step for entry in entries[-keep.last :]}}
    milestones = Milestones(keep)
    for entry in entries:
        for reason in milestones.reasons(entry):
            reasons.setdefault(reason, set()).add(entry.step)
    return reasons


def best_steps(entries: Sequence[KnownSave], keep: Keep) -> set[int]:
    """Returns the steps that `Keep.best` keeps among these entries."""
    if not keep.best or not keep.metric:
        return set()
    scores = {e.step: e.scores[keep.metric] for e in entries if keep.metric in e.scores}
    return set(ranked(scores, keep.mode)[: keep.best])


def last_finite(entries: Sequence[KnownSave]) -> set[int]:
    """Returns the step to go back to if the newest checkpoint has diverged, or else none.

    It is the newest with the fewest numbers that aren't finite, since a healthy model may hold
    some, as in an attention mask. `entries` come oldest first.
    """
    good = min(reversed(entries), key=lambda entry: entry.non_finite, default=None)
    return {good.step} if good and good is not entries[-1] else set()


def last_scored(keep: Keep, entries: Iterable[KnownSave]) -> int | None:
    """Returns the newest step that has `keep.metric`. Until one has, that name may be wrong."""
    return max((entry.step for entry in entries if keep.metric in entry.scores), default=None)


def awaited_by(
    entry: KnownSave, keep: Keep, followers: Mapping[str, int], scored: int | None = 0
) -> list[str]:
    """Returns the names of the followers, and of the metric, that a checkpoint is waiting for."""
    awaited = [
        name
        for name, first_step in followers.items()
        if entry.step >= first_step and name not in entry.done
    ]
    if keep.best and keep.metric and keep.metric not in entry.scores:
        scorer = ScoreName.parse(keep.metric).scorer
        # Until the metric has been seen, its scorer may be recording it under another name.
        gave_up = scored is not None and scorer in entry.done
        gave_up = gave_up and not _has_scores_from(entry, scorer)
        too_early = entry.step < followers.get(scorer, 0)
        if not (gave_up or too_early or scorer in awaited):
            awaited.append(keep.metric)
    return awaited


def _has_scores_from(entry: KnownSave, scorer: str) -> bool:
    return any(ScoreName.parse(name).scorer == scorer for name in entry.scores)


def check_metric(
    keep: Keep, entries: Iterable[KnownSave], followers: Collection[str], is_final: bool
) -> None:
    """Raises UsageError if these scores show that a metric, which none of them has, won't come.

    That is so once its scorer has recorded others, or a score has come under nearly its name. A
    loop may give it to later saves only, so otherwise it is known at the writer's end: `is_final`.
    """
    metric = keep.metric or ""
    scorer = ScoreName.parse(metric).scorer
    for entry in entries:
        has_near_match = any(_is_misspelling(metric, name) for name in entry.scores)
        related = {name for name in entry.scores if name.startswith(f"{scorer}/") or not scorer}
        has_scored = related if is_final else scorer and related - entry.given
        if has_scored or (has_near_match and scorer not in followers):
            raise UsageError(
                f"Keep ranks by {metric}, but step {entry.step} has only "
                f"{first_few(sorted(entry.scores), 10)}.{suggest(metric, entry.scores)} Correct "
                "Keep's metric, and start again."
            )


def _is_misspelling(one: str, other: str) -> bool:
    """Whether two names are nearly the same, also in the words that they don't share.

    So `val_cross_entropy` is another metric than `cross_entropy` or `train_cross_entropy`.
    """
    words = [re.findall(r"[^\W_]+", name.lower()) for name in (one, other)]
    shared = set(words[0]) & set(words[1])
    left, right = ("".join(word for word in some if word not in shared) for some in words)
    is_near = difflib.SequenceMatcher(None, one, other).ratio() >= 0.85
    return is_near and difflib.SequenceMatcher(None, left, right).ratio() >= 0.6


class Donors(NamedTuple):
    """The steps whose files a save may share, except for any that step `apart_from` has too."""

    steps: list[int]
    apart_from: int | None
    are_last_copies: bool = False
    """Whether damage in them would leave no recent checkpoint intact."""
    is_kept_for_good: bool = False
    """Whether a rule will keep the new checkpoint for good, so that it mustn't take over damage."""


def donors_for(step: int, steps: Sequence[int], doomed: Collection[int] | None) -> Donors:
    """Chooses donors so that the newest two checkpoints share no file, and no fault damages both.

    Saves therefore alternate between two copies. `steps` are the newest that exist, in order. With
    `last=1`, any older checkpoint may come to be the second newest, so a save shares only with
    those that will be deleted after it, which are `doomed`. Otherwise `doomed` is None.
    """
    replaced = [step] if step in steps else []
    others = [other for other in steps if other != step]
    if doomed is None:
        return Donors(replaced + others[-2:-1], max(others, default=None))
    survivors = [other for other in others if other not in doomed]
    return Donors(replaced + sorted(doomed), max(survivors, default=None), True)
