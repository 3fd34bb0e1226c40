"""Gathers the ways into a model that its tasks declare, under the names of their files."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from milepost.building import builders
from milepost.data.batches import leaves
from milepost.errors import UsageError, require, suggest
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.multitask import qualified
from milepost.experiment.task import Signature, Task, defines

DEFAULT = "default"


@dataclass(frozen=True)
class NamedSignature:
    task: str | None
    name: str
    signature: Signature
    model: nn.Module

    @property
    def label(self) -> str:
        return qualified(self.task, self.name)

    @property
    def prefix(self) -> str:
        return f"{self.task}_" if self.task else ""

    @property
    def stem(self) -> str:
        return f"{self.prefix}inference" + ("" if self.name == DEFAULT else f"_{self.name}")


def gather(
    experiment: Experiment,
    stage: int,
    model: nn.Module,
    job: Context,
    chosen: Collection[str] | None,
    *,
    infer: bool = True,
) -> list[NamedSignature]:
    """With `infer`, a task that declares none gets the call that its loss makes."""
    entries = []
    for task_name, task, part in builders.task_models(experiment, stage, model):
        with builders.building(job, "signatures"):
            declared = task.signatures(part)
            if declared is None:
                declared = {DEFAULT: _inferred(task, part, job)} if infer else {}
        _check(declared, f"{type(task).__name__}.signatures")
        entries += [
            NamedSignature(task_name, name, found, part) for name, found in declared.items()
        ]
    return entries if chosen is None else _pick(entries, chosen)


def parameter_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _pick(entries: list[NamedSignature], chosen: Collection[str]) -> list[NamedSignature]:
    labels = [entry.label for entry in entries]
    for word in chosen:
        require(
            any(word in (entry.label, entry.name, entry.task) for entry in entries),
            f"There is no signature {word!r}.{suggest(word, labels)} "
            f"This model has: {', '.join(labels) or 'none'}.",
        )
    return [entry for entry in entries if {entry.label, entry.name, entry.task} & set(chosen)]


def _check(declared: Any, where: str) -> None:
    require(
        isinstance(declared, Mapping) and all(isinstance(s, Signature) for s in declared.values()),
        f'{where} must return a dict like {{"default": milepost.Signature(model, (example,))}}.',
    )
    for name, signature in declared.items():
        require(
            isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name),
            f"{name!r} can't be a signature's name. Use letters, digits, '_' and '-'.",
        )
        require(
            _is_plain(signature.inputs),
            f"The inputs of the signature {name} must be tensors and numbers, or plain tuples, "
            f"lists and dicts of them, since its callers won't have your classes. In {where}, "
            "give a function that takes those.",
        )


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, torch.Tensor | int | float | str)


def _inferred(task: Task, model: nn.Module, job: Context) -> Signature:
    """The model, called as the loss first calls it. Arguments without tensors stay as they were."""
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
    if defines(task, "loss"):
        batch = builders.first_batch(task, "train", job)
        with model.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True, prepend=True
        ):
            task.loss(model, batch)
    if not calls:
        raise UsageError(
            f"{type(task).__name__} has no loss that calls the model itself, so there is no "
            "telling what to export. Give it a signatures method, or pass --formats weights."
        )
    args, kwargs = calls[0]
    if not kwargs:
        return Signature(model, args)
    given = [key for key, value in kwargs.items() if any(map(torch.is_tensor, leaves(value)))]

    def call(*inputs: Any) -> Any:
        named = dict(zip(given, inputs[len(args) :], strict=True))
        return model(*inputs[: len(args)], **kwargs | named)

    return Signature(call, (*args, *(kwargs[key] for key in given)))
