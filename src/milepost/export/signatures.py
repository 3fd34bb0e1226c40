"""Gathers a model's signatures: the functions, with example inputs, that become its programs.

A task may declare them. Otherwise one is inferred from how its loss calls the model, with care that
no training data ends up in the program as a constant.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import nn

from milepost.data.batches import fingerprint, leaves, stand_in
from milepost.data.passes import Passes
from milepost.errors import UsageError, require, suggest
from milepost.experiment import builders
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.experiment.multitask import qualified
from milepost.experiment.task import Signature, Task, defines
from milepost.export.verification import BufferGuard, outputs_of
from milepost.scrubbing import quoted

DEFAULT = "default"


@dataclass(frozen=True)
class NamedSignature:
    """A signature with its name, its task's name in a `MultiTask`, and that task's model."""

    task: str | None
    name: str
    signature: Signature
    model: nn.Module
    buffers: BufferGuard

    @property
    def label(self) -> str:
        """The name by which a user chooses this signature, which includes its task's."""
        return qualified(self.task, self.name)

    @property
    def prefix(self) -> str:
        """What the names of this task's files start with."""
        return f"{self.task}_" if self.task else ""

    @property
    def stem(self) -> str:
        """The name of this signature's programs, without an ending, such as `a_inference`."""
        return f"{self.prefix}inference" + ("" if self.name == DEFAULT else f"_{self.name}")


def gather_signatures(
    experiment: Experiment,
    stage: int,
    model: nn.Module,
    job: Context,
    chosen: Collection[str] | None,
    *,
    infer: bool = True,
) -> list[NamedSignature]:
    """Returns the signatures of a stage's tasks, or those that `chosen` names by name or by task.

    With `infer`, a task that declares none gets the call that its loss makes. Raises UsageError for
    a signature that is unknown, malformed or can't be inferred.
    """
    entries, buffers = [], BufferGuard(model.modules() if infer else ())
    for task_name, task, part in builders.task_models(experiment, stage, model):
        with builders.building(job, "signatures"):
            declared = task.signatures(part)
            if declared is None:
                declared = {DEFAULT: _inferred(task, part, job)} if infer else {}
        _check(declared, f"{type(task).__name__}.signatures")
        entries += [
            NamedSignature(task_name, name, found, part, buffers)
            for name, found in declared.items()
        ]
    return entries if chosen is None else _pick(entries, chosen)


def _pick(entries: list[NamedSignature], chosen: Collection[str]) -> list[NamedSignature]:
    labels = [entry.label for entry in entries]
    for word in chosen:
        require(
            any(word in (entry.label, entry.name, entry.task) for entry in entries),
            f"There is no signature {quoted(word)}.{suggest(word, labels)} "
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
    """The model, called as the loss first calls it.

    Tracing turns all but the tensors among the arguments into constants of the program. Two batches
    show which of those are data. They are left out, and the model must answer alike without them.
    """
    if not defines(task, "loss"):
        raise _no_call(task)
    batch, other_batch = _two_batches(task, job)
    args, kwargs = _first_call(task, model, batch, job)
    given = [key for key, value in kwargs.items() if _has_tensors(value)]
    inputs = (*args, *(kwargs[key] for key in given))

    def call(fixed: dict[str, Any], *inputs: Any) -> Any:
        named = dict(zip(given, inputs[len(args) :], strict=True))
        return model(*inputs[: len(args)], **fixed | named)

    try:
        expected = outputs_of(partial(call, kwargs), inputs)
    except Exception:  # Tracing fails alike, and explains it.
        return Signature(partial(call, kwargs), inputs)
    try:
        other_args, other_kwargs = _first_call(task, model, other_batch, job)
        others = (*other_args, *(other_kwargs[key] for key in given))
    except Exception:  # A made-up batch may not suit the loss, and then shows nothing.
        other_kwargs, others = kwargs, inputs
    public = _without_data(inputs, others)

    def standalone(*tensors: Any) -> Any:
        return call(other_kwargs, *_filled(tensors, others))

    with suppress(Exception):
        if fingerprint(outputs_of(standalone, public)) == fingerprint(expected):
            is_as_called = not kwargs and fingerprint(public) == fingerprint(inputs)
            return Signature(model if is_as_called else standalone, public)
    raise UsageError(
        f"{type(task).__name__}'s model depends on more than the tensors that its loss passes: on "
        "other parts of the batch, or on earlier calls. A program would have one training batch "
        "built in. Give the task a signatures method whose function takes all that it needs as "
        "tensors, or pass --formats weights."
    )


def _two_batches(task: Task, job: Context) -> tuple[Any, Any]:
    """The first training batches. Where there is no different second one, it is made up."""
    with builders.building(job, "first batch"):
        passes = Passes(builders.data_builder(task, "train", job))
        batches = [batch for batch, _ in passes.start(steps=2)]
    require(batches, f"{type(task).__name__}'s train data is empty.")
    is_alone = fingerprint(batches[0]) == fingerprint(batches[-1])
    return batches[0], stand_in(batches[0]) if is_alone else batches[-1]


class _Called(BaseException):
    """Ends a loss where it calls the model, with the positional and the keyword arguments."""


def _first_call(task: Task, model: nn.Module, batch: Any, job: Context) -> tuple[Any, ...]:
    def stop(_model: nn.Module, args: Any, kwargs: Any) -> None:
        raise _Called(args, kwargs)

    hook = model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
    try:
        with hook, builders.building(job, "signatures"):
            task.loss(model, batch)
    except _Called as called:
        return called.args
    raise _no_call(task)


def _no_call(task: Task) -> UsageError:
    return UsageError(
        f"{type(task).__name__} has no loss that calls the model itself, so there is no "
        "telling what to export. Give it a signatures method, or pass --formats weights."
    )


def _has_tensors(value: Any) -> bool:
    return any(map(torch.is_tensor, leaves(value)))


def _without_data(value: Any, other: Any) -> Any:
    """Drops what isn't a tensor and differs in `other`. In a sequence, None takes its place."""
    if not _has_tensors(value):
        return value if fingerprint(value) == fingerprint(other) else None
    if type(value) is dict and type(other) is dict:
        kept = {key: _without_data(item, other.get(key)) for key, item in value.items()}
        return {key: item for key, item in kept.items() if item is not None or value[key] is None}
    if type(value) in (tuple, list):
        return type(value)(map(_without_data, value, chain(other or (), repeat(None))))
    return value


def _filled(value: Any, other: Any) -> Any:
    """Takes from `other` what `_without_data` has dropped."""
    if type(value) is dict and type(other) is dict:
        dropped = {key: item for key, item in other.items() if not _has_tensors(item)}
        return dropped | {key: _filled(item, other.get(key)) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_filled, value, chain(other or (), repeat(None))))
    return other if value is None else value
