"""Compares an exported file's outputs with the eager model's, before the file is published."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from milepost.export.shapes import Inputs, copied, describe
from milepost.scrubbing import censor
from milepost.tensors.private import pytree, version_of


class VerificationError(Exception):
    """Says why a file can't be published, in words that end a sentence."""


@dataclass(frozen=True)
class Case:
    """Some inputs, and the eager model's outputs for them."""

    inputs: Inputs
    expected: list[Tensor]


def outputs_of(function: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    """Calls a function on copies of the inputs, and returns its outputs as a flat list of tensors.

    The random draws are the same each time, so that a function that samples can be compared.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        outputs = pytree.tree_leaves(to_plain(function(*copied(inputs))))
    return [torch.as_tensor(x).clone() for x in outputs if not isinstance(x, str | None)]


def to_plain(value: Any) -> Any:
    """Returns the same output in dicts, tuples and lists, with none of the user's classes."""
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(to_plain, value))
    return value


class BufferGuard:
    """Keeps examples out of the buffers that a model writes at each call, such as a memory bank.

    A program is saved with its model's buffers, so those are reset after each example. Make this
    before the model has seen any.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._originals = {
            (owner, name): buffer.clone()
            for owner in modules
            for name, buffer in owner.named_buffers(recurse=False)
        }
        self._written: set[tuple[nn.Module, str]] = set()

    def first_case(self, function: Callable[..., Any], inputs: Inputs) -> Case:
        """Finds out which buffers each call of this function writes, and then does as `case`.

        A cache is written by the first call alone. It stays, so that tracing needn't fill it.
        """
        outputs_of(function, inputs)
        before = {key: (getattr(*key), version_of(getattr(*key))) for key in self._originals}
        outputs_of(function, inputs)
        for key, (buffer, version) in before.items():
            if getattr(*key) is not buffer or version_of(buffer) != version:
                self._written.add(key)
        self._reset()
        return self.case(function, inputs)

    def case(self, function: Callable[..., Any], inputs: Inputs) -> Case:
        """Returns the inputs with the function's outputs, and resets the buffers that it wrote."""
        try:
            return Case(inputs, outputs_of(function, inputs))
        finally:
            self._reset()

    def _reset(self) -> None:
        for key in self._written:
            buffer = getattr(*key)
            buffer.data = self._originals[key].to(buffer.dtype, copy=True)


def check_outputs(function: Callable[..., Any], cases: list[Case], tolerance: float) -> None:
    """Raises VerificationError unless the function gives each case's expected outputs.

    `tolerance` is a share of an output's largest value. Integers must be equal.
    """
    for case in cases:
        where = f"on inputs of shape {describe(case.inputs)}"
        try:
            actual = outputs_of(function, case.inputs)
        except Exception as error:
            raise VerificationError(f"it fails {where}: {summarize_error(error)}") from error
        if [x.shape for x in actual] != [x.shape for x in case.expected]:
            raise VerificationError(f"its outputs' shapes aren't the model's {where}")
        for index, (found, expected) in enumerate(zip(actual, case.expected, strict=True)):
            if (distance := _relative_difference(found, expected)) > (
                tolerance if _is_inexact(expected) else 0
            ):
                raise VerificationError(
                    f"its output {index} differs from the model's {where}, by {distance:.2g} of "
                    "the largest value"
                )


def _relative_difference(found: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest expected value."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    gap = (found[differs].to(wide) - expected[differs].to(wide)).abs().max()
    sizes = expected.abs() if _is_inexact(expected) else expected.to(wide).abs()
    # A mask's stand-in for minus infinity would make every difference look small.
    scale = float(sizes.where(sizes < 1e8, 0).max()) or 1.0
    return float(gap.nan_to_num(torch.inf, torch.inf)) / scale


def summarize_error(error: Exception) -> str:
    """Returns an error's gist in one scrubbed line, as the exporters' messages run to pages."""
    if isinstance(error, VerificationError):
        return str(error)
    cause: BaseException = error
    while cause.__cause__ and type(cause).__module__.startswith("torch.onnx"):
        cause = cause.__cause__
    lines = [line.strip(" -") for line in str(cause).splitlines() if line.strip()]
    gist = " ".join(lines[1:2] if str(cause).startswith("Constraints violated") else lines[:1])
    return f"{type(cause).__name__}: {censor(gist):.300}".rstrip(". ")


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
