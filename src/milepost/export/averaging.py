"""`milepost average`, which makes one checkpoint of the mean of several checkpoints' weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from milepost.checkpoint import (
    ORIGIN,
    Checkpoint,
    CheckpointWriter,
    EvaluationPoint,
    Keep,
    checkpoints,
    leasing,
)
from milepost.errors import MismatchError, first_few, require
from milepost.experiment.builders import MODEL, weights_part
from milepost.storage import Location

_BLOCK = 1 << 18
_STAGED_BYTES = 64 << 20


def average(sources: Sequence[Checkpoint], directory: Location) -> Checkpoint:
    """Saves the mean of `sources`, which may be another tool's, in a new `directory`.

    The last source gives the step, the counters, and whatever isn't a tensor. Raises MismatchError
    if the sources aren't of one model.
    """
    require(not checkpoints(directory), f"{directory} has checkpoints. Use a new directory.")
    *others, newest = sources
    result = _weights_of(newest)
    # Tied weights are one tensor, which is averaged once.
    keys = {value.data_ptr(): key for key, value in result.items() if _is_real(value)}.values()
    means = {key: result[key].to(_wide(result[key].dtype)) for key in keys}
    for count, source in enumerate(others, 2):
        if _adapter_of(source) != _adapter_of(newest):
            raise MismatchError(
                f"{source.location} and {newest.location} can't be averaged, as their adapters "
                "have different settings."
            )
        weights = _weights_of(source)
        if unfit := [k for k in {**result, **weights} if not _fit(result.get(k), weights.get(k))]:
            raise MismatchError(
                f"{source.location} and {newest.location} can't be averaged, as they differ in "
                f"the form or the integers of {first_few(unfit)}."
            )
        for key, mean in means.items():
            _move_towards(mean, weights[key], count)
        del weights  # Or the next source would be read beside it.
    for key, mean in means.items():
        result[key].copy_(mean)
    # Another tool's keys and an adapter's settings must still be known when the mean is loaded.
    state = {MODEL: result} | ({ORIGIN: newest.origin} if newest.origin else {})
    with CheckpointWriter(
        directory, keep=Keep(last=None), label="average", collective=False, memory=_STAGED_BYTES
    ) as saver:
        return saver.save(newest.step, state).result()


def _move_towards(mean: torch.Tensor, weight: torch.Tensor, count: int) -> None:
    """Adds the `count`th weight to a running mean, in blocks that stay in the processor's cache."""
    blocks = (tensor.detach().view(-1).split(_BLOCK) for tensor in (mean, weight))
    for block, given in zip(*blocks, strict=True):
        value = given.to(mean.dtype)
        # In this form, a weight that never changes comes out bit for bit, even if infinite.
        block.add_((value - block).div_(count).masked_fill_(value == block, 0))


def _weights_of(checkpoint: Checkpoint) -> dict[str, Any]:
    part = weights_part(checkpoint)
    if checkpoint.is_foreign:
        lost = [at for at in (checkpoint.origin or {})["left_out"] if at.startswith(f"{part}.")]
        require(not lost, f"{checkpoint.location} has unreadable weights: {first_few(lost)}.")
    checkpoint.layout.verify_unchecked(part)
    with nullcontext() if checkpoint.is_foreign else leasing(checkpoint):
        weights: dict[str, Any] = checkpoint.load(part)[part]
        if isinstance(weights, dict):
            EvaluationPoint(checkpoint.manifest).move(part, weights)
    require(
        isinstance(weights, dict)
        and not any(isinstance(v, dict) for k, v in weights.items() if "_extra_state" not in k),
        f"The part {part} of {checkpoint.location} isn't plain weights, so it can't be averaged.",
    )
    return weights


def _adapter_of(checkpoint: Checkpoint) -> Any:
    return (checkpoint.origin or {}).get("adapter_config")


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.itemsize >= 4 else torch.float32


def _fit(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    # Integers that change, other than a counter, are quantized weights or indices.
    return _is_real(first) or first.numel() == 1 or torch.equal(first, second)
