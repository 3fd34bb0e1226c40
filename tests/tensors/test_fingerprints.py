"""The arithmetic is a GPU's method, and runs on any device."""

from itertools import pairwise

import pytest
import torch

from milepost.tensors.fingerprints import PiecewiseFingerprint, by_arithmetic, fingerprints
from milepost.tensors.raw import flat_bytes


def as_on_a_gpu(tensors):
    return list(map(by_arithmetic, tensors))


def in_pieces(tensors):
    found = []
    for tensor in tensors:
        data = memoryview(flat_bytes(tensor.resolve_conj().contiguous()).numpy())
        cuts = [0, *(cut for cut in (3, 70_001, 70_002, 300_000) if cut < len(data)), len(data)]
        copy = PiecewiseFingerprint(len(data))
        for start, end in reversed(list(pairwise(cuts))):
            copy.add(start, data[start:end])
        found.append(copy.result())
    assert found == as_on_a_gpu(tensors)
    return found


pytestmark = pytest.mark.parametrize("method", [fingerprints, as_on_a_gpu, in_pieces])


def swapped(tensor, first, second):
    tensor[[first, second]] = tensor[[second, first]]
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("length", [101, 3 << 16, (9 << 20) + 3])
def test_every_kind_of_change_shows(method, dtype, length):
    values = (torch.arange(length) % 101 + 1).to(dtype)
    last, pair = values.clone(), values.clone()
    last[-1] = 0
    pair[[3, 7]] *= -1
    changed = [last, pair, -values, values.flip(0), swapped(values.clone(), 0, 4)]
    if length > 1 << 16:
        changed += [swapped(values.clone(), 0, 1 << 16), values.roll(1 << 16)]
    found = method([values.clone(), values, *changed])
    assert found[0] == found[1]
    assert len(set(found)) == 1 + len(changed)


def test_the_layout_in_memory_makes_no_difference(method):
    base = torch.randn(301, 403).to(torch.bfloat16)
    views = [base.t(), base.view(-1)[1:], base[:, 5], base[0, 0], base[:0], base.cfloat().conj()]
    plain = [view.resolve_conj().clone(memory_format=torch.contiguous_format) for view in views]
    assert method(views) == method(plain)
