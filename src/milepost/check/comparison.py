"""Proves that a training resumes exactly, or says why it doesn't, by comparing several starts.

The training is started with orders for its `lifecycle.probe`: straight, straight again, and then
killed and resumed at several points. The first step whose hashes differ, and the variables that
differ as that step begins, give the likely cause.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from milepost.errors import first_few, require
from milepost.runtime.check_orders import Orders

Step = list[dict[str, Any]]
"""The line that each rank's probe has written for one step."""
Start = Callable[[Orders], BaseException | None]
"""Runs the training under these orders, and returns its error if it didn't end well."""

_LONGEST_EPOCH = 100
_MOST_NAMED = 30
_SEEDS = {"torch": "torch.manual_seed(0)", "NumPy": "np.random.seed(0)", "Python": "random.seed(0)"}
_WHERE_TO_KEEP = {
    "Checkpointer": "Add it to the state, or to that state_dict.",
    "Trainer": "Make it an attribute of the model, or return it from extra_state().",
    "plug-in": "Make it an attribute of the model or of a callback.",
}


class Verdict(NamedTuple):
    """Whether the check passed, and the sentences that tell the user what it found."""

    matches: bool
    text: str


def compare_starts(
    start: Start, folder: str, length: int, also_kill_at: Iterable[int] = ()
) -> tuple[Verdict, list[Step]]:
    """Runs `length` steps, or two short epochs if those are longer, with and without kills.

    Everything is written under `folder`. Returns the verdict, and the steps of a straight run. If
    a start fails, its error is raised.
    """
    require(length >= 2, "A check needs at least 2 steps.")
    straight = steps_of(
        start, Orders(f"{folder}/straight", until=length, longest_epoch=_LONGEST_EPOCH)
    )
    require(
        len(straight) >= 2,
        f"The training has ended {len(straight)} steps, and a check needs 2. Your own loop must "
        "call a Checkpointer's resume, and then maybe_save after each step.",
    )
    again = steps_of(start, Orders(f"{folder}/again", until=len(straight)))
    if text := _why_unrepeatable(straight, again):
        return Verdict(False, text), straight
    kills, done = _kill_points(straight, also_kill_at), 0
    loose: set[str] = set()
    for until in [*kills, len(straight)]:
        steps = steps_of(start, Orders(f"{folder}/killed", done, until, until in kills))
        if done:
            found = _loose_variables(straight, again, done, steps)
            if text := _why_inexact(straight, again, done, steps, until, found):
                return Verdict(False, text), straight
            loose |= set(found)
        done = until
    return Verdict(True, _summary(straight, kills, sorted(loose))), straight


def steps_of(start: Start, orders: Orders) -> list[Step]:
    """Runs the training to its end or its kill, and returns the steps that it has taken."""
    folder = Path(str(orders.folder))
    folder.mkdir(exist_ok=True)
    for file in (*folder.glob("steps-*"), *folder.glob("killed")):
        file.unlink()
    if (error := start(orders)) and not (folder / "killed").exists():
        raise error
    files = sorted(folder.glob("steps-*"))
    ranks = [list(map(json.loads, file.read_text().splitlines())) for file in files]
    return list(map(list, zip(*ranks, strict=False)))


def _kill_points(straight: list[Step], also: Iterable[int]) -> list[int]:
    """Picks the first step, a middle one, an epoch's last batch, and one within an accumulation."""
    lines = [step[0] for step in straight[:-1]]
    numbers = {1, *(also or [len(straight) // 2])}
    for mark in ("ends_epoch", "has_gradients"):
        marked = [line["number"] for line in lines if line[mark]]
        numbers |= set(marked[:1] if numbers.isdisjoint(marked) else ())
    return sorted(numbers)


def difference(expected: Step, found: Step, again: Step | None = None) -> str | None:
    """Names what differs first. A part that differs between straight runs too, `again`, doesn't."""
    for ours, theirs, third in itertools.zip_longest(expected, found, again or ()):
        if ours["step"] != theirs["step"]:
            return "its number"
        if ours["data"] != theirs["data"]:
            return "the data"
        for kind in ("weights", "parts") if third else ("weights",):
            for name, digest in ours[kind].items():
                is_repeatable = not third or digest == third[kind].get(name)
                if is_repeatable and digest != theirs[kind].get(name):
                    return f"state{name}"
    return None


def _why_unrepeatable(straight: list[Step], again: list[Step]) -> str | None:
    for expected, found in zip(straight, again, strict=False):
        if not (part := difference(expected, found)):
            continue
        ours, theirs = expected[0], found[0]
        unseeded = [
            name for name in _SEEDS if ours["generators"][name] != theirs["generators"][name]
        ]
        cause = (
            "Something draws from a generator without a seed, such as np.random.default_rng() or "
            "an environment's, or iterates over a set of strings. Or a kernel isn't deterministic, "
            "which torch.use_deterministic_algorithms(True) fixes."
        )
        if ours["way_in"] == "Trainer":
            cause += " In an experiment, that is --deterministic true."
        elif "torch" in unseeded or any(
            _changes(straight, "generators", name) for name in unseeded
        ):
            calls = ", ".join(_SEEDS[name] for name in unseeded)
            cause = f"A generator has no seed. Begin the script with {calls}."
        return f"Two straight runs already differ at step {ours['step']}, in {part}. {cause}"
    return None


def _changes(steps: list[Step], kind: str, name: str) -> bool:
    return len({step[0][kind].get(name) for step in steps} - {None}) > 1


def _loose_variables(
    straight: list[Step], again: list[Step], done: int, resumed: list[Step]
) -> list[str]:
    """Those that the loop changes, and that begin the first resumed step with another value."""
    if not resumed or done >= len(again):
        return []
    then, repeated, now = (
        step[0]["variables"] for step in (straight[done], again[done], resumed[0])
    )
    return [
        name
        for name, digest in then.items()
        if digest == repeated.get(name) != now.get(name, digest)
        and _changes(straight, "variables", name)
    ]


def _why_inexact(
    straight: list[Step],
    again: list[Step],
    done: int,
    resumed: list[Step],
    until: int,
    loose: list[str],
) -> str | None:
    start = f"After a resume from step {straight[done - 1][0]['step']}"
    for expected, repeated, found in zip(straight[done:], again[done:], resumed, strict=False):
        if part := difference(expected, found, repeated):
            cause = _cause(part, expected[0], found[0], loose)
            return f"{start}, step {expected[0]['step']} differs in {part}. {cause}"
    if done + len(resumed) < until:
        line = straight[done][0] | {"gradients": None}
        return f"{start}, the loop ends too early. {_cause('', line, line, loose)}"
    return None


def _cause(part: str, expected: dict[str, Any], found: dict[str, Any], loose: list[str]) -> str:
    way_in = expected["way_in"]
    is_own_loop = way_in == "Checkpointer"
    if loose and is_own_loop:
        names = loose[:_MOST_NAMED]
        items = ", ".join(f"{name}={name}" for name in names)
        return (
            f"The loop changes {', '.join(names)}, which a resume doesn't restore. Keep those that "
            "last from step to step in the state:\n"
            f'  before resume:      state["loop"] = dict({items})\n'
            f'  after resume:       {", ".join(names)}, = state["loop"].values()\n'
            f'  before maybe_save:  state["loop"].update({items})\n'
            "A variable that the loop first sets needs a first value, and a `for` statement must "
            "begin at its own."
        )
    if part == "the data":
        place = "Put the loader there, open it after resume, and have" if is_own_loop else "Have"
        return (
            f"The data has a position or randomness that isn't in the state. {place} it draw from "
            "the global generators, and keep any count in an attribute."
        )
    if expected["generators"]["torch"] != found["generators"]["torch"]:
        return "It has drawn other random numbers. " + (
            "Move whatever seeds or draws between resume and the loop to before resume, and call "
            "maybe_save last in a step, after any evaluation."
            if is_own_loop
            else "Something seeds, or draws only in a process's first step. Do that as the model "
            "is built."
        )
    if loose:
        what = f"Training changes the variable {first_few(loose, 6)}, which isn't in the state."
    elif expected["gradients"] and expected["gradients"] == found["gradients"]:
        what = "The gradients are equal, so the optimizer has state that isn't saved."
    else:
        what = (
            "Something that training changes isn't in the state, or its state_dict leaves that out."
        )
    return f"{what} {_WHERE_TO_KEEP[way_in]}"


def _summary(straight: list[Step], kills: list[int], loose: list[str]) -> str:
    lines = [step[0] for step in straight]
    points = ", ".join(str(lines[number - 1]["step"]) for number in kills)
    text = (
        f"Exact: killed and resumed after steps {points}, the run matches a straight one bit for "
        f"bit through step {lines[-1]['step']}."
    )
    if lines[0]["has_epochs"] and not any(line["ends_epoch"] for line in lines[:-1]):
        text += "\nNo epoch has ended in those steps. To try that too, raise --length."
    if all(line["weights"] == lines[0]["weights"] for line in lines):
        text += "\nThe weights haven't changed in those steps. To try that too, raise --length."
    if loose:
        text += (
            f"\nA resume doesn't restore {first_few(loose, _MOST_NAMED)}, which made no "
            "difference in those steps. Put any that later steps depend on into the state."
        )
    return text
