"""Compares an exported file's outputs with the eager model's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from milepost.export.shapes import Inputs, copied, describe
from milepost.tensors.private import pytree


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
        outputs = pytree.tree_leaves(function(*copied(inputs)))
    return [torch.as_tensor(x).clone() for x in outputs if not isinstance(x, str | None)]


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
    return f"{type(cause).__name__}: {gist:.300}".rstrip(". ")


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
