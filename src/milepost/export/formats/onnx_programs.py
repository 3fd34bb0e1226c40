"""Converts a traced program to ONNX, and checks the file in onnxruntime."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from milepost.errors import import_extra
from milepost.export.formats.programs import Traced
from milepost.export.shapes import parameter_names
from milepost.export.signatures import NamedSignature
from milepost.export.verification import check_outputs
from milepost.tensors.private import pytree

_TOLERANCE = 1e-3  # Another runtime adds up in another order.


def require_extra() -> None:
    """Raises UsageError, with the command that installs them, if ONNX's packages are missing."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")


def write_onnx(entry: NamedSignature, traced: Traced, path: Path) -> None:
    """Converts a signature's traced program, saves it, and runs the saved file on its cases.

    Weights beyond ONNX's limit of 2 GB go to a second file beside it.
    """
    import onnxruntime

    with redirect_stdout(io.StringIO()):
        converted = torch.onnx.export(
            traced.program,
            dynamo=True,
            verbose=False,
            input_names=_input_names(entry),
            output_names=_output_names(entry, traced),
        )
    assert converted is not None
    converted.save(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its log is silenced, since any failure is also raised.
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*inputs: Any) -> list[torch.Tensor]:
        arrays = [x.numpy() for x in pytree.tree_leaves(inputs) if torch.is_tensor(x)]
        feed = {given.name: x for given, x in zip(session.get_inputs(), arrays, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    check_outputs(run, traced.cases, _TOLERANCE)


def _input_names(entry: NamedSignature) -> list[str] | None:
    inputs = entry.signature.inputs
    names = parameter_names(entry.signature.function)[: len(inputs)]
    return names if len(names) == len(inputs) and all(map(torch.is_tensor, inputs)) else None


def _output_names(entry: NamedSignature, traced: Traced) -> list[str] | None:
    """The keys of an output that is a flat dict of tensors. None leaves the naming to ONNX."""
    structure = traced.program.call_spec.out_spec
    outputs = pytree.tree_unflatten([None] * structure.num_leaves, structure)
    if not isinstance(outputs, dict) or any(outputs.values()):
        return None
    names = list(map(str, outputs))
    are_free = not {*names} & {*(_input_names(entry) or ())}
    return names if are_free and len(names) == len(traced.cases[0].expected) else None
