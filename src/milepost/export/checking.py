"""Compares an exported file's outputs with the eager model's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from milepost.export.shapes import Inputs, copied, describe
from milepost.scrubbing import censor
from milepost.tensors.private import pytree, version_of


class UnfitError(Exception):
    """Why a file can't be published, as the end of a sentence."""


@dataclass(frozen=True)
class Case:
    inputs: Inputs
    expected: list[Tensor]


def answer(function: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    """With the same random draws each time, so that a function that samples can be compared."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        outputs = pytree.tree_leaves(plain(function(*copied(inputs))))
    return [torch.as_tensor(x).clone() for x in outputs if not isinstance(x, str | None)]


def plain(value: Any) -> Any:
    """The same output in dicts, tuples and lists, with none of the user's classes."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return value


class Buffers:
    """Keeps examples out of the buffers that a model writes at each call, as a memory bank is.

    A program is saved with its model's buffers. Make this before the model has seen an example.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._originals = {
            (owner, name): buffer.clone()
            for owner in modules
            for name, buffer in owner.named_buffers(recurse=False)
        }
        self._written: set[tuple[nn.Module, str]] = set()

    def first_case(self, function: Callable[..., Any], inputs: Inputs) -> Case:
        """As `case`, once it has found out which buffers each call of this function writes.

        A cache is written by the first call alone. It stays, so that tracing needn't fill it.
        """
        answer(function, inputs)
        before = {key: (getattr(*key), version_of(getattr(*key))) for key in self._originals}
        answer(function, inputs)
        for key, (buffer, version) in before.items():
            if getattr(*key) is not buffer or version_of(buffer) != version:
                self._written.add(key)
        self._reset()
        return self.case(function, inputs)

    def case(self, function: Callable[..., Any], inputs: Inputs) -> Case:
        """The model's own answer to these inputs, of which it keeps nothing."""
        try:
            return Case(inputs, answer(function, inputs))
        finally:
            self._reset()

    def _reset(self) -> None:
        for key in self._written:
            buffer = getattr(*key)
            buffer.data = self._originals[key].to(buffer.dtype, copy=True)


def check(function: Callable[..., Any], cases: list[Case], tolerance: float) -> None:
    for case in cases:
        where = f"on inputs of shape {describe(case.inputs)}"
        try:
            actual = answer(function, case.inputs)
        except Exception as error:
            raise UnfitError(f"it fails {where}: {reason(error)}") from error
        if [x.shape for x in actual] != [x.shape for x in case.expected]:
            raise UnfitError(f"its outputs' shapes aren't the model's {where}")
        for index, (found, expected) in enumerate(zip(actual, case.expected, strict=True)):
            if (distance := difference(found, expected)) > (
                tolerance if _is_inexact(expected) else 0
            ):
                raise UnfitError(
                    f"its output {index} differs from the model's {where}, by {distance:.2g} of "
                    "the largest value"
                )


def difference(found: Tensor, expected: Tensor) -> float:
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


def reason(error: Exception) -> str:
    """The gist of an error, from exporters whose messages run to pages."""
    if isinstance(error, UnfitError):
        return str(error)
    cause: BaseException = error
    while cause.__cause__ and type(cause).__module__.startswith("torch.onnx"):
        cause = cause.__cause__
    lines = [line.strip(" -") for line in str(cause).splitlines() if line.strip()]
    gist = " ".join(lines[1:2] if str(cause).startswith("Constraints violated") else lines[:1])
    return f"{type(cause).__name__}: {censor(gist):.300}".rstrip(". ")


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
