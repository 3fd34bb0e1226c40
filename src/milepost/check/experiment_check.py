"""Checks an experiment, as `comparison` does any training, and then checks its scoring too.

Each start is a `probe_runs` process in a temporary directory, with the stages cut short so that
all of them are reached.
"""

from __future__ import annotations

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from milepost.check.comparison import Step, Verdict, compare_starts, difference, steps_of
from milepost.check.probe_runs import RESCORED_FILE
from milepost.errors import MilepostError, UsageError, require
from milepost.experiment.config import epoch_length, provenance
from milepost.experiment.experiment import Experiment
from milepost.experiment.task import defines
from milepost.launch import cores
from milepost.launch.job_processes import JobProcess, importable_origin, stop_all
from milepost.run.directory import Job, RunDirectory
from milepost.runtime.check_orders import Orders
from milepost.trainer.stage.plateaus import NEEDS_EVALUATION

_EVALUATION_WRITES = (
    "Evaluating changes something that training uses, such as a counter on the model or the task, "
    "a part of extra_state(), or data that both share."
)
_SCORE_CAUSES = {
    "sidecar": (
        "in a sidecar. The score depends on something that training has set and the checkpoint "
        "lacks. Make it a persistent buffer, or return it from extra_state()."
    ),
    "export": (
        "from the exported weights. The score depends on something that a file of tensors can't "
        "hold, such as a plain attribute or a state dict's metadata. Make it a persistent buffer."
    ),
}
_SCORED_BATCHES = 2


def check_experiment(experiment: Experiment, length: int = 8) -> Verdict:
    """Runs `length` steps of each stage: straight, with kills, and with scoring.

    It touches no run directory, mirror or tracker of the user's. If a run fails, its error is
    raised.
    """
    length = min(length, epoch_length.with_measured_epoch(experiment).steps)
    require(length >= 2, "A check needs at least 2 steps.")
    half, stages = length // 2, len(experiment.stages)
    quiet: dict[str, Any] = {"save.steps": half, "keep.last": 1, "keep.best": 0, "early_stop": None}
    quiet |= {"eval.every_steps": None, "export.every_steps": None, "export.best": False}
    quiet |= {"export.pretrained": None, "log.to": [], "mirror": None, "eval.every_epochs": None}
    # A ReduceLROnPlateau may take its metric from early stopping.
    quiet |= {"keep.metric": experiment.retention.metric, "keep.mode": experiment.retention.mode}
    plain = provenance.with_overrides(experiment, quiet)
    kills = [(2 * stage + 1) * half for stage in range(stages)]
    span = {"stage_steps": 2 * half, "until": length + 2 * half * (stages - 1)}
    with tempfile.TemporaryDirectory(prefix="milepost-check-") as folder:

        def compare(name: str) -> tuple[Verdict, list[Step]]:
            os.mkdir(f"{folder}/{name}")
            return compare_starts(
                partial(_start, plain, span), f"{folder}/{name}", span["until"], kills
            )

        try:
            resuming, straight = compare("plain")
        except UsageError as error:
            if not (NEEDS_EVALUATION in str(error) and experiment.eval.is_in_place):
                raise
            plain = _scoring(experiment, plain, span, every_steps=1)
            resuming, straight = compare("evaluated")
        if not resuming.matches:
            return resuming
        scoring = _check_scoring(experiment, plain, f"{folder}/scored", span, straight)
    if scoring.matches:
        return Verdict(True, f"{resuming.text}\n{scoring.text}")
    return Verdict(
        False, f"{scoring.text}\nThe resume is sound: {resuming.text.partition(': ')[2]}"
    )


def _check_scoring(
    given: Experiment, plain: Experiment, folder: str, span: dict[str, int], straight: list[Step]
) -> Verdict:
    """`given` is the user's experiment, and `plain` the one that trained the `straight` run."""
    can_score = all(defines(t, "loss") or defines(t, "evaluate") for t in given.all_tasks)
    if not (can_score and given.eval.splits):
        return Verdict(True, "Scoring isn't checked, since the experiment has none.")
    scored = _scoring(given, plain, span, plain.eval.every_steps or span["stage_steps"] // 2)
    try:
        start = partial(_start, scored, span | {"steps": span["until"]})
        steps = steps_of(start, orders := Orders(folder, until=span["until"] + 1))
    except MilepostError as error:
        if given.eval.is_in_place:
            raise
        # An experiment that is only ever trained needs no data to be scored on.
        return Verdict(True, f"Scoring isn't checked, since it fails. {error}")
    for expected, found in zip(straight, steps, strict=False):
        if part := difference(expected, found):
            where = f"differs from one without at step {found[0]['step']}, in {part}"
            return Verdict(False, f"A run with evaluation in place {where}. {_EVALUATION_WRITES}")
    if failure := _start(scored, span | {"rescore": True}, orders):
        raise failure
    outcome = json.loads(Path(folder, "run", RESCORED_FILE).read_text())
    if outcome["differences"]:
        step, metric, own, other, place = outcome["differences"][0]
        numbers = f"{own:.8g} in the trainer and {other:.8g}"
        return Verdict(False, f"At step {step}, {metric} is {numbers} {_SCORE_CAUSES[place]}")
    others = "gives" if outcome["unexported"] else "and the exported weights give"
    effect = "changes nothing"
    if plain.eval.is_in_place:
        effect = "was part of every run, for ReduceLROnPlateau"
    text = f"Evaluating in place {effect}, and a sidecar {others} the trainer's own scores."
    return Verdict(True, f"{text} {outcome['unexported']}".rstrip())


def _scoring(
    given: Experiment, plain: Experiment, span: dict[str, int], every_steps: int
) -> Experiment:
    changes: dict[str, Any] = {
        "eval.every_steps": every_steps,
        "eval.first_step": 0,
        "eval.steps": min(given.eval.steps or _SCORED_BATCHES, _SCORED_BATCHES),
        "keep.every_steps": span["stage_steps"],
    }
    return provenance.with_overrides(plain, changes)


def _start(experiment: Experiment, options: dict[str, Any], orders: Orders) -> BaseException | None:
    source, job = importable_origin(experiment), Job("trainer", "trainer")
    run = RunDirectory(f"{orders.folder}/run")
    threads = experiment.threads or cores.trainer_threads()
    entry = "milepost.check.probe_runs:run_probe"
    process = JobProcess(run, source, job, threads, options | {"orders": orders}, entry)
    try:
        return process.finish()
    finally:
        stop_all([process])
