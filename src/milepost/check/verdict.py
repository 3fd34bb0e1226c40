"""Compares a short run with one that is killed and resumed, and with one that is scored.

Each run is a probe in a new process, in a temporary directory. The first step and part in which
their hashes differ point to a likely cause, which the verdict gives.
"""

from __future__ import annotations

import json
import tempfile
from typing import Any, NamedTuple

from milepost.check.probe_runs import HASHES_FILE, RESCORED_FILE
from milepost.errors import MilepostError, UsageError, require
from milepost.experiment.config import epoch_length, provenance
from milepost.experiment.experiment import Experiment
from milepost.experiment.task import defines
from milepost.launch import cores
from milepost.launch.job_processes import JobProcess, importable_origin, stop_all
from milepost.run.directory import Job, RunDirectory
from milepost.trainer.stage.plateaus import NEEDS_EVALUATION

Hashes = dict[int, dict[str, str]]
"""For each step, the probe's hash of each part of the training, such as the data or weights."""

_UNSEEDED = (
    "Two straight runs already differ. Something draws from a generator that Milepost doesn't "
    "seed, such as np.random.default_rng() or the clock, or iterates over a set of strings"
)
_KERNELS = f"{_UNSEEDED}; or a kernel isn't deterministic, which --deterministic true fixes."
_CAUSES_AFTER = {
    "data": (
        "The data keeps state or randomness of its own. Draw from Python's, NumPy's or torch's "
        "global generator inside a Loader's dataset, or give the data a complete state_dict."
    ),
    "generator": (
        "Something reseeds the global generators, or draws from them only on a process's first "
        "step, such as a cache that fills on first use. Build that in build_model."
    ),
    "weights": (
        "The model or the task keeps state that the checkpoint lacks, such as a counter or a "
        "generator of its own. Make it a persistent buffer, or return it from extra_state()."
    ),
    "optimizer": (
        "The optimizer or its schedule keeps state that its state_dict leaves out. Add it there, "
        "or return it from extra_state()."
    ),
}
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
        "hold, such as a state dict's metadata. Make it a persistent buffer."
    ),
}
_SCORED_BATCHES = 2


class Verdict(NamedTuple):
    """Whether the check passed, and the sentences that tell the user what it found."""

    matches: bool
    text: str


def check_experiment(experiment: Experiment, length: int = 8) -> Verdict:
    """Runs `length` steps of each stage: straight, with a kill in the middle, and with scoring.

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
    kills = [(2 * stage + 1) * half + 1 for stage in range(stages)]
    span = {"stage_steps": 2 * half, "until": length + 2 * half * (stages - 1)}
    with tempfile.TemporaryDirectory(prefix="milepost-check-") as folder:
        try:
            straight = _train(plain, RunDirectory(f"{folder}/straight"), span)
        except UsageError as error:
            if not (NEEDS_EVALUATION in str(error) and experiment.eval.is_in_place):
                raise
            plain = _scoring(experiment, plain, span, every_steps=1)
            straight = _train(plain, RunDirectory(f"{folder}/straight-scored"), span)
        killed = RunDirectory(f"{folder}/killed")
        for leg, kill_at in enumerate([*kills, None]):
            if found := _first_difference(straight, _train(plain, killed, span, kill_at)):
                return Verdict(False, _explain(*found, kills[leg - 1] - 1 if leg else None))
        scored = RunDirectory(f"{folder}/scored")
        scoring = _check_scoring(experiment, plain, scored, span, straight)
    listed = [", ".join(str(step - back) for step in kills) for back in (0, 1)]
    resuming = (
        f"killed after step {listed[0]} and resumed from step {listed[1]}, the run matches a "
        f"straight one bit for bit through step {span['until']}."
    )
    if scoring.matches:
        return Verdict(True, f"Exact: {resuming}\n{scoring.text}")
    return Verdict(False, f"{scoring.text}\nThe resume is sound: {resuming}")


def _check_scoring(
    given: Experiment, plain: Experiment, run: RunDirectory, span: dict[str, int], straight: Hashes
) -> Verdict:
    """`given` is the user's experiment, and `plain` the one that trained the `straight` run."""
    can_score = all(defines(t, "loss") or defines(t, "evaluate") for t in given.all_tasks)
    if not (can_score and given.eval.splits):
        return Verdict(True, "Scoring isn't checked, since the experiment has none.")
    scored = _scoring(given, plain, span, plain.eval.every_steps or span["stage_steps"] // 2)
    try:
        hashes = _train(scored, run, span)
    except MilepostError as error:
        if given.eval.is_in_place:
            raise
        # An experiment that is only ever trained needs no data to be scored on.
        return Verdict(True, f"Scoring isn't checked, since it fails. {error}")
    if found := _first_difference(straight, hashes):
        where = f"differs from one without at step {found[0]}, in the {found[1]}"
        return Verdict(False, f"A run with evaluation in place {where}. {_EVALUATION_WRITES}")
    if failure := _run_probe(scored, run, {**span, "rescore": True})[1]:
        raise failure
    outcome = json.loads((run.root / RESCORED_FILE).read())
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


def _explain(step: int, part: str, resumed_from: int | None) -> str:
    where = f"runs differ at step {step}, in the {part}"
    if resumed_from is None:
        return f"The {where}. {f'{_UNSEEDED}.' if part in ('data', 'generator') else _KERNELS}"
    cause = _CAUSES_AFTER.get(part, "Its state_dict or load_state_dict leaves something out.")
    return f"After a resume from step {resumed_from}, the {where}. {cause}"


def _train(
    experiment: Experiment, run: RunDirectory, span: dict[str, int], kill_at: int | None = None
) -> Hashes:
    run.root.make_folder()
    (run.root / HASHES_FILE).remove()
    was_killed, error = _run_probe(experiment, run, {**span, "kill_at": kill_at})
    rows = map(json.loads, (run.root / HASHES_FILE).read_log().splitlines())
    found = {row["step"]: row["hashes"] for row in rows}
    if error and not (was_killed and kill_at in found):
        raise error
    return found


def _run_probe(
    experiment: Experiment, run: RunDirectory, options: dict[str, Any]
) -> tuple[bool, BaseException | None]:
    """Runs the probe in a new process. Returns whether it was killed, and its error if any."""
    source, job = importable_origin(experiment), Job("trainer", "trainer")
    threads = experiment.threads or cores.trainer_threads()
    entry = "milepost.check.probe_runs:run_probe"
    process = JobProcess(run, source, job, threads, options, entry)
    try:
        error = process.finish()
    finally:
        stop_all([process])
    return process.was_killed, error


def _first_difference(expected: Hashes, found: Hashes) -> tuple[int, str] | None:
    """Returns the first step that differs and the part to blame, or None.

    A step's parts come in the order in which a difference spreads, so the first one is the cause.
    """
    for step in sorted(found):
        ours, theirs = expected.get(step, {}), found[step]
        differing = [part for part in theirs if ours.get(part) != theirs[part]]
        if differing:
            # Different gradients point to the model. Different parameters from the same gradients
            # point to the optimizer.
            blame = {"gradients": "weights", "parameters": "optimizer"}
            return step, blame.get(differing[0], differing[0])
    return None
