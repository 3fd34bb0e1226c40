"""Finds a state's tensors in the files that another tool is saving, so that none is stored twice.

A file's spans are the live tensors' own memory, so a tensor is found by its address. The manifest
then lists its *extents*: boxes of it, each with the offset at which it lies in such a file.
"""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from milepost.checkpoint.format.tensor_file import Shape
from milepost.checkpoint.load.tensor_reader import span_of
from milepost.checkpoint.save.file_images import Span
from milepost.tensors import private, raw

Extent = list[Any]
"""A file's name, an offset in it, a box's offsets and shape, and its strides unless it is dense."""


class _Range(NamedTuple):
    first: int
    end: int
    file: str
    offset: int


class ExtentIndex:
    """The memory that lies in some files. Where several have the same, the last one counts."""

    def __init__(self, spans: Iterable[tuple[str, Span]]) -> None:
        ranges: dict[torch.device, dict[int, _Range]] = defaultdict(dict)
        for file, (offset, tensor, _) in spans:
            first = tensor.data_ptr()
            ranges[tensor.device][first] = _Range(first, first + tensor.nbytes, file, offset)
        self._ranges = {device: sorted(found.values()) for device, found in ranges.items()}

    def find(self, tensor: torch.Tensor) -> list[Extent] | None:
        """Returns extents that cover a tensor once, or None if the files lack some of it."""
        if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            return None
        ranges, first = self._ranges.get(tensor.device, []), tensor.data_ptr()
        index = bisect_right(ranges, first, key=operator.itemgetter(0)) - 1
        if index < 0 or ranges[index].end <= first:
            return None
        shape, width, is_dense = tuple(tensor.shape), tensor.element_size(), tensor.is_contiguous()
        end = first + (tensor.nbytes if is_dense else span_of(shape, tensor.stride()) * width)
        if ranges[index].end >= end and end - first >= tensor.nbytes:
            start = ranges[index].offset + first - ranges[index].first
            strides = [] if is_dense else [tensor.stride()]
            return [[ranges[index].file, start, [0] * len(shape), shape, *strides]]
        # A fused tensor, such as all experts of a layer, is saved as its slices.
        extents, reached = [], first
        while is_dense and reached < end and index < len(ranges):
            one, index = ranges[index], index + 1
            box = _box(shape, (reached - first) // width, (one.end - one.first) // width)
            if one.first != reached or (one.end - one.first) % width or not box:
                return None
            extents.append([one.file, one.offset, *box])
            reached = one.end
        is_grid = reached == end and len({extent[3] for extent in extents}) == 1
        return extents if is_grid else None


def twins_among(spans: Iterable[tuple[str, Span]]) -> list[tuple[str, str, int]]:
    """Lists two files where the second has all the first's tensors, with how many bytes later."""
    offsets: dict[str, dict[Any, int]] = defaultdict(dict)
    for file, (offset, tensor, _) in spans:
        offsets[file][tensor.device, tensor.data_ptr(), tensor.nbytes] = offset
    twins = []
    for (file, own), (other, theirs) in itertools.permutations(offsets.items(), 2):
        if own.keys() <= theirs.keys() and len(shifts := {theirs[k] - own[k] for k in own}) == 1:
            twins.append((file, other, shifts.pop()))
    return twins


class Origins(TorchFunctionMode):
    """Notes what `contiguous` copies, to trace a slice of a copy to the live tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.contiguous and result is not args[0]:
            self._copies[result.untyped_storage().data_ptr()] = result, args[0]
        return result

    def traced(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a view of the original with the same values, if they lie together there too."""
        if not (self._copies and raw.is_dense(tensor)):
            return tensor
        copy, source = self._copies.get(tensor.untyped_storage().data_ptr(), (None, tensor))
        if copy is None or copy.dtype != tensor.dtype or private.version_of(copy):
            return tensor
        box = _box(tuple(copy.shape), int(tensor.storage_offset()), tensor.numel())
        view = source[tuple(slice(o, o + n) for o, n in zip(*box, strict=True))] if box else tensor
        return view.view(tensor.shape) if raw.is_dense(view) else tensor


def _box(shape: Shape, first: int, count: int) -> tuple[Shape, Shape] | None:
    """Returns the offsets and the shape of a run of a dense tensor's elements, if it is a box."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offsets = tuple(first // stride % size for stride, size in zip(strides, shape, strict=True))
    for axis, stride in enumerate(strides):
        if (
            not (first % stride or count % stride)
            and offsets[axis] + count // stride <= shape[axis]
        ):
            return offsets, (*[1] * axis, count // stride, *shape[axis + 1 :])
    return None
