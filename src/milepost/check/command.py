"""Proves that a command with its own loop resumes exactly, or says why it doesn't.

The command is started several times, with orders for its `lifecycle.probe`: straight, straight
again, and then killed and resumed at several points. The first step whose hashes differ, and the
variables that differ as that step begins, give the likely cause.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from milepost.check.verdict import Verdict
from milepost.errors import MilepostError, UsageError, command_line, first_few, require
from milepost.lifecycle.probe import VARIABLE, Orders

Step = list[dict[str, Any]]
"""The line that each rank's probe has written for one step."""

_LONGEST_EPOCH = 100
_SHOWN_LINES = 12
_ERROR = re.compile(r"(\[rank[0-9]+\]: )?[\w.]+(Error|Exception)\b")
_SEEDS = {"torch": "torch.manual_seed(0)", "NumPy": "np.random.seed(0)", "Python": "random.seed(0)"}


def check_command(command: Sequence[str], length: int = 8) -> Verdict:
    """Runs `length` steps, or a short first epoch if that is longer, with and without kills.

    It touches no directory, mirror or tracker that the command gives to Milepost. Raises
    MilepostError, with the end of the command's output, if that fails.
    """
    require(length >= 3, "A check needs at least 3 steps.")
    with tempfile.TemporaryDirectory(prefix="milepost-check-") as folder:
        first = Orders(f"{folder}/straight", until=length, longest_epoch=_LONGEST_EPOCH)
        straight = _start(command, first)
        require(
            len(straight) >= 3,
            f"{command_line(*command)} has ended {len(straight)} steps, and a check needs 3. It "
            "must call a Checkpointer's resume, and then maybe_save after each step.",
        )
        again = _start(command, Orders(f"{folder}/again", until=len(straight)))
        if text := _why_unrepeatable(straight, again):
            return Verdict(False, text)
        kills, done = _kill_points(straight), 0
        loose: set[str] = set()
        for until in [*kills, len(straight)]:
            steps = _start(command, Orders(f"{folder}/killed", done, until, until in kills))
            if done:
                found = _loose_variables(straight, again, done, steps)
                if text := _why_inexact(straight, again, done, steps, until, found):
                    return Verdict(False, text)
                loose |= set(found)
            done = until
    return Verdict(True, _summary(straight, kills, sorted(loose)))


@contextmanager
def training_forbidden() -> Iterator[None]:
    """Within the block, a script that is imported as an experiment can't start to train."""
    os.environ[VARIABLE] = json.dumps(Orders())
    try:
        yield
    finally:
        del os.environ[VARIABLE]


def _start(command: Sequence[str], orders: Orders) -> list[Step]:
    """Runs the command to its end or its kill, and returns the steps that it has taken."""
    folder = Path(str(orders.folder))
    folder.mkdir(exist_ok=True)
    for file in folder.glob("steps-*"):
        file.unlink()
    offline = {"WANDB_MODE": "disabled", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | offline | {VARIABLE: json.dumps(orders)},
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"{command[0]} can't be started: {error.strerror}.") from None
        try:
            process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # Its data workers may have outlived it.
        files = sorted(folder.glob("steps-*"))
        ranks = [list(map(json.loads, file.read_text().splitlines())) for file in files]
        steps = list(map(list, zip(*ranks, strict=False)))
        if process.returncode and not (folder / "killed").exists():
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()
            # A launcher's own error follows that of the script.
            end = next((n for n, line in enumerate(lines, 1) if _ERROR.match(line)), None)
            last = lines[:end][-_SHOWN_LINES:]
            when = f"after a resume from its step {orders.done}" if orders.done else "by itself"
            raise MilepostError("\n".join([f"The command has failed {when}:", *last]))
        (folder / "killed").unlink(missing_ok=True)
    return steps


def _kill_points(straight: list[Step]) -> list[int]:
    """Picks two early steps, an epoch's last batch, and the middle of an accumulation."""
    lines = [step[0] for step in straight[:-1]]
    numbers = {1, len(straight) // 2}
    for mark in ("ends_epoch", "has_gradients"):
        marked = [line["number"] for line in lines if line[mark]]
        numbers |= set(marked[:1] if numbers.isdisjoint(marked) else ())
    return sorted(numbers)


def _difference(expected: Step, found: Step, again: Step | None = None) -> str | None:
    """Names what differs first. A part that differs between straight runs too, `again`, doesn't."""
    for ours, theirs, third in itertools.zip_longest(expected, found, again or ()):
        if ours["step"] != theirs["step"]:
            return "its number"
        if ours["data"] != theirs["data"]:
            return "the data"
        for kind in ("weights", "parts") if third else ("weights",):
            for name, digest in ours[kind].items():
                if digest != theirs[kind].get(name) and (not third or digest == third[kind][name]):
                    return f'state["{name}"]'
    return None


def _why_unrepeatable(straight: list[Step], again: list[Step]) -> str | None:
    for expected, found in zip(straight, again, strict=False):
        if not (part := _difference(expected, found)):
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
        if "torch" in unseeded or any(_changes(straight, "generators", name) for name in unseeded):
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
        if part := _difference(expected, found, repeated):
            cause = _cause(part, expected[0], found[0], loose)
            return f"{start}, step {expected[0]['step']} differs in {part}. {cause}"
    if done + len(resumed) < until:
        return f"{start}, the loop ends too early. {_cause('', {}, {}, loose)}"
    return None


def _cause(part: str, expected: dict[str, Any], found: dict[str, Any], loose: list[str]) -> str:
    if loose:
        example = f'state["loop"] = loop = {{"{loose[0]}": {loose[0]}}}'
        return (
            f"The loop changes {first_few(loose, 6)}, which a resume doesn't restore. Put each "
            f"that lasts from step to step into the state before resume, as in {example}, and "
            f'then use loop["{loose[0]}"] in its place.'
        )
    if part == "the data":
        return (
            "The data has a position or randomness that isn't in the state. Put the loader there, "
            "open it after resume, and have it draw from the global generators."
        )
    if expected and expected["generators"]["torch"] != found["generators"]["torch"]:
        return (
            "It has drawn other random numbers. Move whatever seeds or draws between resume and "
            "the loop to before resume, and call maybe_save last in a step, after any evaluation."
        )
    return (
        "Something that training changes isn't in the state, or its state_dict leaves that out. "
        "Add it to the state, or to that state_dict."
    )


def _summary(straight: list[Step], kills: list[int], loose: list[str]) -> str:
    lines = [step[0] for step in straight]
    points = ", ".join(str(lines[number - 1]["step"]) for number in kills)
    text = (
        f"Exact: killed and resumed after steps {points}, the run matches a straight one bit for "
        f"bit through step {lines[-1]['step']}."
    )
    if lines[0]["has_epochs"] and not any(line["ends_epoch"] for line in lines[:-1]):
        text += "\nNo epoch has ended in those steps. To try that too, raise --length."
    if loose:
        text += (
            f"\nA resume doesn't restore {first_few(loose, 6)}, which made no difference in those "
            "steps. Put any that later steps depend on into the state."
        )
    return text
