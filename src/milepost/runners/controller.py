"""The controller job, which describes the experiment to people."""

import torch
from torch import nn

from milepost.building import builders
from milepost.config import params
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.export.graph import graph_text
from milepost.run.directory import RunDirectory
from milepost.run.events import write_events
from milepost.run.job_status import JobStatus


def analyse(experiment: Experiment) -> tuple[str, nn.Module]:
    """A table of each stage's parameters, and the last stage's model, built on the CPU."""
    context, sections = _on_cpu(experiment), []
    for stage in range(len(experiment.stages)):
        model = nn.Module()  # Frees the last stage's model before the next is built.
        model = builders.build_model(experiment, stage, context, to_be_sharded=True)
        builders.materialise(experiment, stage, model, context)
        heading = f"stage {stage}\n" if len(experiment.stages) > 1 else ""
        sections.append(heading + _parameter_table(model))
    return "\n".join(sections), model


def run_controller(experiment: Experiment, run: RunDirectory) -> None:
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
