"""Makes a signature's example inputs at the sizes that tracing and verification need.

A program with dynamic shapes is traced at one size, and then compared with the model at others.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from milepost.errors import require
from milepost.experiment.task import Signature
from milepost.tensors.private import pytree

Inputs = tuple[Any, ...]


def copied(inputs: Inputs) -> Inputs:
    """Returns contiguous copies of the tensors among the inputs, in the same structure.

    A function may write to its inputs, and saving a view would save its whole storage.
    """
    twin: Inputs = pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), inputs
    )
    return twin


def parameter_names(function: Any) -> list[str]:
    """Returns the names of a function's or module's positional parameters, if they can be told."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def dynamic_shapes(signature: Signature) -> Inputs:
    """Returns torch.export's specification for each input. By default the batch is dynamic.

    Raises UsageError if the signature's own `dynamic_shapes` don't match its inputs.
    """
    given, inputs = signature.dynamic_shapes, signature.inputs
    if given is None:
        batched: Inputs = pytree.tree_map(
            lambda x: {0: Dim.DYNAMIC} if torch.is_tensor(x) and x.ndim else None, inputs
        )
        return batched
    if isinstance(given, Mapping):
        names = parameter_names(signature.function)[: len(inputs)]
        require(
            len(names) == len(inputs) and given.keys() <= set(names),
            f"dynamic_shapes names {list(given)}, but the function's inputs are {names}.",
        )
        return tuple(given.get(name) for name in names)
    require(
        isinstance(given, tuple | list) and len(given) == len(inputs),
        f"dynamic_shapes needs one item for each of the {len(inputs)} inputs, not {given!r:.80}.",
    )
    return tuple(given)


def widened(value: Any, shapes: Any) -> Any:
    """Returns the inputs with each dynamic size of 1 made 2, as tracing takes 1 for a constant."""
    if shapes is None:
        return value
    if isinstance(value, Tensor):
        sizes = list(value.shape)
        for axis, dim in shapes.items() if isinstance(shapes, dict) else enumerate(shapes):
            is_fixed = dim is None or isinstance(dim, int) or dim == Dim.STATIC
            if sizes[axis] == 1 and not is_fixed and (axis == 0 or dim != Dim.AUTO):
                sizes[axis] = 2
        return _resized(value, sizes)
    if isinstance(value, dict):
        return {key: widened(item, shapes.get(key)) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(widened(*pair) for pair in zip(value, shapes, strict=True))
    return value


def other_sizes(program: ExportedProgram, inputs: Inputs, any_size: bool) -> Iterator[Inputs]:
    """Yields the traced `inputs` with each dynamic dimension smaller and larger in turn.

    With `any_size` the limits that tracing found are disregarded, since none were asked for.
    """
    flat, structure = pytree.tree_flatten(inputs)
    symbolic = _symbolic_shapes(program)
    traced = {
        size: value.shape[axis]
        for value, shape in zip(flat, symbolic, strict=True)
        for axis, size in enumerate(shape)
        if getattr(size, "is_Symbol", False)
    }
    # Dimensions of equal size move together, as they may be one without the trace knowing.
    for size in sorted(set(traced.values())):
        group = [symbol for symbol in traced if traced[symbol] == size]
        others = {1, size + 1, 2 * size + 1}
        if not any_size:
            ranges = [program.range_constraints[symbol] for symbol in group]
            least, most = max(r.lower for r in ranges), min(r.upper for r in ranges)
            others = {int(max(least, min(most, other))) for other in others}
        for other in sorted(others - {size}):
            sizes = traced | dict.fromkeys(group, other)
            resized = [
                _resized(value, _evaluated(shape, sizes, value)) if shape else value
                for value, shape in zip(flat, symbolic, strict=True)
            ]
            yield pytree.tree_unflatten(resized, structure)


def describe(inputs: Inputs) -> str:
    """Returns the shapes of the tensors among the inputs, for a message."""
    return ", ".join(str(list(x.shape)) for x in pytree.tree_leaves(inputs) if torch.is_tensor(x))


def _symbolic_shapes(program: ExportedProgram) -> list[list[Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    values = [
        node.meta.get("val")
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind.name == "USER_INPUT"
    ]
    return [
        [size if isinstance(size, int) else size.node.expr for size in getattr(value, "shape", ())]
        for value in values
    ]


def _evaluated(shape: list[Any], sizes: dict[Any, int], example: Tensor) -> list[int]:
    return [
        int(size.subs(sizes))
        if not isinstance(size, int) and size.free_symbols <= {*sizes}
        else now
        for size, now in zip(shape, example.shape, strict=True)
    ]


def _resized(tensor: Tensor, sizes: list[int]) -> Tensor:
    """Repeats the example's own values, which are sure to be valid ones."""
    for axis, size in enumerate(sizes):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor
