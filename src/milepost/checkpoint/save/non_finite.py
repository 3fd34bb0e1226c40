"""Counts the NaNs and infinities in a chunk that is being written, for retention to go by.

It runs on the writer's threads, on the copy. It uses NumPy, since torch's thread pool would compete
with the training's, and reads the numbers as integers, since NumPy has no bfloat16.
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from milepost.checkpoint.save.staging import Segment

_FORMATS = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80 << 16),
    "float64": (8, 0x7FF0 << 48),
}
"""Each type's size, and the bits of its exponent, which are all set unless a number is finite."""


def count_in_segments(
    data: memoryview, segments: Iterable[Segment], dtype_of: Callable[[int], str]
) -> int:
    """Counts in these segments of a chunk, which have no gaps. `dtype_of` gives a slot's dtype."""
    count = 0
    for dtype, group in itertools.groupby(segments, lambda segment: dtype_of(segment.slot)):
        run = list(group)
        count += count_non_finite(data[run[0].offset : run[-1].offset + run[-1].size], dtype)
    return count


def count_non_finite(data: memoryview, dtype: str) -> int:
    """Returns how many of the numbers in `data` aren't finite."""
    if dtype not in _FORMATS:
        return 0
    size, exponent = _FORMATS[dtype]
    bits = np.frombuffer(data, f"u{size}")
    # Two maxima, for the positive and the negative numbers, need no temporary array.
    largest, lowest = bits.view(f"i{size}").max(initial=0), bits.max(initial=0)
    if int(largest) < exponent and int(lowest) < exponent | 1 << 8 * size - 1:
        return 0
    mask = bits.dtype.type(exponent)
    return int(np.count_nonzero(bits & mask == mask))
