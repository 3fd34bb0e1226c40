"""Shows a model's computation as text, for the `.graph.txt` files of a run.

It also has the helpers around `torch.export` that the inference programs share.
"""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from milepost.data.batches import leaves, stand_in, transform
from milepost.experiment import builders
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.task import Task
from milepost.export.verification import summarize_error
from milepost.scrubbing import censor
from milepost.tensors.modes import evaluating


def graph_text(
    experiment: Experiment, stage: int, model: nn.Module, split: str, job: Context
) -> str:
    """Returns the exported graph of each task's loss, traced on the first batch of `split`.

    For a model that can't be traced, it returns the reason and the module tree.
    """
    sections = []
    for name, task, part in builders.task_models(experiment, stage, model):
        try:
            with builders.building(job, "graph"), evaluating(part), quietly():
                text = _trace(task, part, builders.first_batch(task, split, job))
        except Exception as error:  # Tracing fails in many ways, and none should stop a job.
            reason = summarize_error(error)
            text = censor(f"This model can't be traced ({reason}). Its modules are:\n\n{part}")
        sections.append(f"# Task {name}\n\n{text}" if name else text)
    return "\n\n".join(sections) + "\n"


def nodes_of(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    """Yields the nodes of a program's graph and of those within it, such as a branch's."""
    for graph in program.graph_module.modules():
        if isinstance(graph, torch.fx.GraphModule):
            yield from graph.graph.nodes


def forget_sources(program: ExportedProgram) -> None:
    """Drops the stack traces, which quote the user's source files and give their paths."""
    for node in nodes_of(program):
        node.meta.pop("stack_trace", None)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences logs, warnings and stderr, where torch.export says at length what it then raises."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


class _Loss(nn.Module):
    """Takes a batch's tensors alone, since a graph can't take its strings or dataclasses."""

    def __init__(self, task: Task, model: nn.Module, batch: Any) -> None:
        super().__init__()
        self.model = model
        self._task = task
        # As a plain attribute, the batch's tensors would become constants of the graph.
        self._batch: Callable[[], Any] = lambda: batch

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        batch = transform(self._batch(), lambda x: next(given) if torch.is_tensor(x) else x)
        return [x for x in leaves(self._task.loss(self.model, batch)) if torch.is_tensor(x)]


def _trace(task: Task, model: nn.Module, batch: Any) -> str:
    # Tracing reads no tensor's values, but a plain number would be written into the graph.
    batch = transform(batch, lambda x: x if isinstance(x, str | torch.Tensor) else stand_in(x))
    tensors = tuple(leaf for leaf in leaves(batch) if torch.is_tensor(leaf))
    program = torch.export.export(_Loss(task, model, batch), tensors)
    forget_sources(program)
    return str(program)
