"""Writes `.pt2` programs: traces a signature with torch.export, saves it, and verifies the file."""

from __future__ import annotations

import dataclasses
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from milepost.export import shapes
from milepost.export.graph import forget_sources, nodes_of
from milepost.export.signatures import NamedSignature
from milepost.export.verification import Case, VerificationError, check_outputs, to_plain
from milepost.tensors.private import pytree

_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 2e-2
_TORCH_OPERATORS = ("aten", "prims", "higher_order", "quantized", "quantized_decomposed")


@dataclasses.dataclass(frozen=True)
class Traced:
    """A program with dynamic shapes, and the model's own outputs at several sizes."""

    program: ExportedProgram
    cases: list[Case]


def trace(entry: NamedSignature) -> Traced:
    """Exports a signature with its dynamic shapes, and collects the cases to verify it by."""
    dynamic, example = shapes.dynamic_shapes(entry.signature), shapes.copied(entry.signature.inputs)
    module = _Standalone(entry)
    cases = [entry.buffers.first_case(module, example)]
    inputs = shapes.widened(example, dynamic)
    program = _export(module, inputs, (dynamic,))
    batch_alone = entry.signature.dynamic_shapes is None
    for other in shapes.other_sizes(program, inputs, any_size=batch_alone):
        with suppress(Exception):  # What the model itself refuses, the program needn't take.
            cases.append(entry.buffers.case(module, other))
    return Traced(program, cases)


def write_portable(traced: Traced, path: Path) -> None:
    """Saves a traced program, loads it again, and verifies it on each case."""
    _save(traced.program, path, traced.cases, _TOLERANCE)


def write_accelerated(entry: NamedSignature, path: Path) -> None:
    """Saves and verifies a program with static shapes, in bfloat16.

    It casts the model in place, so write the other formats first.
    """
    module = _Standalone(entry).bfloat16()
    inputs = pytree.tree_map_only(
        Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, entry.signature.inputs
    )
    case = entry.buffers.first_case(module, inputs)
    _save(_export(module, inputs), path, [case], _BFLOAT16_TOLERANCE)


def _export(module: nn.Module, inputs: shapes.Inputs, dynamic: Any = None) -> ExportedProgram:
    """A program that holds neither the example's values nor the paths of source files."""
    program = torch.export.export(module, shapes.copied(inputs), dynamic_shapes=dynamic)
    # Without any example, a loaded program would skip the checks of its inputs' shapes.
    program.example_inputs = pytree.tree_map_only(Tensor, torch.zeros_like, program.example_inputs)
    forget_sources(program)
    for held in (*program.state_dict.values(), *program.constants.values()):
        is_plain = type(held) in (Tensor, nn.Parameter) and held.layout is torch.strided
        # A view is saved with its whole storage, which may be the data set.
        if is_plain and held.untyped_storage().nbytes() > held.nbytes:
            held.data = held.data.clone()
    return program


def _save(program: ExportedProgram, path: Path, cases: list[Case], tolerance: float) -> None:
    for node in nodes_of(program):
        if getattr(node.target, "namespace", "aten") not in _TORCH_OPERATORS:
            raise VerificationError(f"it calls {node.target}, an operator that torch alone lacks")
    torch.export.save(program, path)
    check_outputs(torch.export.load(path).module(), cases, tolerance)


class _Standalone(nn.Module):
    """Owns the weights that a plain function uses, and returns none of the user's classes."""

    def __init__(self, entry: NamedSignature) -> None:
        super().__init__()
        function = entry.signature.function
        self.model = function.eval() if isinstance(function, nn.Module) else entry.model
        # It is wrapped, so that it isn't registered as a submodule a second time.
        self._call = functools.partial(function)

    def forward(self, *inputs: Any) -> Any:
        return to_plain(self._call(*inputs))
