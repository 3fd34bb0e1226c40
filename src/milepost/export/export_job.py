"""`milepost export`, which writes one checkpoint's inference programs and weights."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import nn

from milepost.errors import MilepostError, UsageError, require, require_choice
from milepost.experiment import builders
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.extra_state import restore_extra_state
from milepost.export.checkpoint_choice import (
    WhichCheckpoint,
    leased_checkpoint,
)
from milepost.export.draft import Draft
from milepost.export.formats import onnx_programs
from milepost.export.signatures import gather_signatures
from milepost.lifecycle.implicit_state import ModelAttributes
from milepost.log import Logger
from milepost.run import publishing
from milepost.run.directory import RunDirectory
from milepost.storage import Location, Place, locate
from milepost.tensors import modes

logger = Logger(__name__)

_PROGRAMS = ("portable", "accel", "onnx")
_DEFAULT_FORMATS = ("weights", *_PROGRAMS)
FORMATS = (*_DEFAULT_FORMATS, "pretrained")


def run_export(
    experiment: Experiment,
    run: RunDirectory,
    *,
    checkpoint: WhichCheckpoint = "newest",
    signatures: Iterable[str] | str | None = None,
    formats: Iterable[str] | str | None = None,
    output: Place | None = None,
) -> list[Path | str]:
    """Exports a checkpoint to `output`, or to `inference_graphs/`, and returns the files' paths.

    `signatures` and `formats` choose among them, as names or as one string with commas. A format
    that is named must succeed, while by default the accelerated and ONNX files may be left out. A
    run with no trained checkpoint gives programs alone, with a warning.

    Nothing is published until all is made and verified, so a failure leaves the last export as it
    was.
    """
    chosen = _words("signatures", signatures)
    wanted, optional = _formats(_words("formats", formats))
    folder = run.inference if output is None else locate(output)
    job = builders.cpu_context(experiment)
    model, record = _load(experiment, run, checkpoint, job)
    if record["step"] is None:
        wanted = _without_weights(wanted, run, folder)
    stage, has_programs = record["stage"], not wanted.isdisjoint(_PROGRAMS)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        draft = Draft(Path(scratch), wanted, optional)
        draft.add_weights(model, record["step"])
        if "pretrained" in wanted:
            with builders.building(job, "export"):
                draft.add_pretrained(model, partial(builders.build_model, experiment, stage, job))
            record["left_out"] = draft.left_out
        stack.enter_context(modes.evaluating(model))
        entries = gather_signatures(
            experiment, stage, model, job, chosen, infer=has_programs or bool(chosen)
        )
        draft.add_companions(entries)
        with builders.building(job, "export"):
            for entry in entries:
                draft.add_dynamic(entry)
            for entry in entries if "accel" in wanted else ():
                draft.add_accelerated(entry)
        require(draft.files, "There is nothing to export: the task has no signatures.")
        record |= {"torch": str(torch.__version__), "skipped": draft.skipped}
        try:
            return publishing.publish(Path(scratch), folder, record)
        except OSError as error:
            error.add_note(f"If {folder} can't be written, give --output another folder.")
            raise


def _words(name: str, given: Iterable[str] | str | None) -> list[str] | None:
    if given is None:
        return None
    words = [word.strip() for word in (given.split(",") if isinstance(given, str) else given)]
    require(words and all(words), f"{name} needs one or more names, not {given!r}.")
    return words


def _formats(named: list[str] | None) -> tuple[set[str], set[str]]:
    """The formats to make, and those of them that may fail. One asked for by name may not."""
    for name in named or ():
        require_choice("Each format", name, FORMATS)
    wanted = set(named or _DEFAULT_FORMATS)
    if "onnx" in wanted:
        try:
            onnx_programs.require_extra()
        except UsageError as missing:
            if named:
                raise
            logger.info("ONNX is left out. %s", missing)
            wanted.remove("onnx")
    return wanted, set() if named else {"accel", "onnx"}


def _load(
    experiment: Experiment, run: RunDirectory, choice: WhichCheckpoint, job: Context
) -> tuple[nn.Module, publishing.ExportRecord]:
    """The model, and where its weights are from."""
    with leased_checkpoint(run, experiment.retention, choice) as found:
        stage = builders.stage_of(found, experiment) if found else len(experiment.stages) - 1
        # The Trainer saves before its first step, so a run that failed early has that checkpoint.
        if found is None or (choice == "newest" and found.step == 0 and not found.origin):
            model = builders.build_model(experiment, stage, job)
            builders.init_lazy_modules(experiment, stage, model, job)
            return model, {"step": None, "save_id": None, "stage": stage, "weights": "untrained"}
        model, part = builders.load_model(experiment, found), builders.weights_part(found)
        ModelAttributes(builders.MODEL, model).restore(found)
        restore_extra_state(experiment, stage, model, job, found)
    averaged = ", with its averaged weights" if part == builders.AVERAGED else ""
    logger.info("Exporting %s%s.", found.location, averaged)
    return model, {"step": found.step, "save_id": found.save_id, "stage": stage, "weights": part}


def _without_weights(wanted: set[str], run: RunDirectory, folder: Location) -> set[str]:
    """The formats to make for an untrained model, whose weights would pass for trained ones."""
    if (step := publishing.exported_step(folder)) is not None:
        raise MilepostError(
            f"{run} has no trained checkpoint, and untrained weights won't replace the export of "
            f"step {step} in {folder}. Name a --checkpoint, or choose another --output."
        )
    programs = wanted.intersection(_PROGRAMS)
    if not programs:
        raise MilepostError(
            f"{run} has no trained checkpoint, so there are no weights to export. Train first, or "
            "name a --checkpoint."
        )
    logger.notice(
        "%s has no trained checkpoint, so only programs are written. Their weights are untrained.",
        run,
    )
    return programs
