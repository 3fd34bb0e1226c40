"""Runs one job in this process. The simplest job, the controller, is defined here too.

The controller describes the experiment to people: it writes the parameters, a table of the model's
weights and the model's graph. The trainer is in `milepost.trainer`, and the sidecars are in
`milepost.evaluation`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from milepost.evaluation.sidecar_job import run_sidecar, sidecar_names
from milepost.experiment import builders
from milepost.experiment.config import params
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.trial import Trial
from milepost.export.graph import graph_text
from milepost.run.directory import Job, RunDirectory
from milepost.run.events import write_events
from milepost.run.job_status import JobStatus
from milepost.trainer.trainer import Trainer


def analyse(experiment: Experiment) -> tuple[str, nn.Module]:
    """Returns a table of each stage's weights, and the last stage's model, built on the CPU."""
    context, sections = _on_cpu(experiment), []
    for stage in range(len(experiment.stages)):
        model = nn.Module()  # Frees the last stage's model before the next is built.
        model = builders.build_model(experiment, stage, context, to_be_sharded=True)
        builders.init_lazy_modules(experiment, stage, model, context)
        heading = f"stage {stage}\n" if len(experiment.stages) > 1 else ""
        sections.append(heading + _parameter_table(model))
    return "\n".join(sections), model


def run_controller(experiment: Experiment, run: RunDirectory) -> None:
    """Writes the experiment's parameters, its table of weights and its graph to `run.control`."""
    with JobStatus(run, "controller"):
        run.control.make_folder()
        parameters = params.to_text(params.flatten(experiment))
        (run.control / "params.txt").write_text(parameters)
        analysis, model = analyse(experiment)
        (run.control / "model_analysis.txt").write_text(analysis)
        texts = {"params": parameters, "model_analysis": analysis}
        write_events(
            run.control, 0, "control", {"total_num_params": _parameter_count(model)}, texts
        )
        graph = graph_text(
            experiment, len(experiment.stages) - 1, model, "train", _on_cpu(experiment)
        )
        (run.control / "train.graph.txt").write_text(graph)


def _on_cpu(experiment: Experiment) -> Context:
    return Context(0, 1, torch.device("cpu"), experiment.seed)


def _parameter_count(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))


def _parameter_table(model: nn.Module) -> str:
    rows = [("name", "shape", "size")]
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if nn.parameter.is_lazy(parameter):
            rows.append((name, "lazy", "unknown"))
        else:
            size = f"{parameter.numel():,}" if first == name else f"tied to {first}"
            rows.append((name, str(list(parameter.shape)), size))
    widths = [max(len(row[column]) for row in rows) for column in range(2)]
    lines = [f"{name:<{widths[0]}}  {shape:<{widths[1]}}  {size}\n" for name, shape, size in rows]
    return f"{''.join(lines)}total #params: {_parameter_count(model):,}\n"


def default_jobs(experiment: Experiment) -> list[str]:
    """Returns the names of the jobs that `milepost run` starts when none are named."""
    return ["controller", "trainer", *sidecar_names(experiment)]


def run_job(
    experiment: Experiment,
    run: RunDirectory,
    job: Job,
    trial: Trial | None = None,
    allow_change: Collection[str] = (),
    **sidecar_options: Any,
) -> None:
    """Runs a job to its end in this process.

    `experiment` must have the trial's overrides already. `allow_change` is for the trainer, and
    `sidecar_options` are those of `run_sidecar`.
    """
    if job.kind == "controller":
        run_controller(experiment, run)
    elif job.kind == "trainer":
        reports = _without_override(trial) if trial else None
        with Trainer(experiment, run.root, trial=reports, allow_change=allow_change) as trainer:
            trainer.train()
    else:
        run_sidecar(experiment, run, job, trial=trial, **sidecar_options)


def _without_override(trial: Trial) -> Trial:
    """Returns a trial that forwards all but `override`, which mustn't be applied a second time."""
    forwarder = Trial()
    for name in ("should_stop", "report_train", "report_eval", "report_done"):
        setattr(forwarder, name, getattr(trial, name))
    return forwarder
