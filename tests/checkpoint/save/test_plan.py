import math

import pytest

from milepost.checkpoint.save.plan import SavePlan, TensorSpec
from milepost.tensors.dtensors import Sharding

RANKS = 16


def plans(specs):
    return [SavePlan(specs, "model", rank, RANKS) for rank in range(RANKS)]


def spec(key, *shape, sharded=False):
    sharding = Sharding((RANKS,), tuple(range(RANKS)), (0,)) if sharded else None
    return TensorSpec(f"model/{key}", "model", "float32", shape, "shared", sharding)


@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_agree_unasked_on_even_shares_that_add_up_to_the_state(sharded):
    specs = [spec("embedding", 50_257, 768), spec("table", 500_001, 768, sharded=sharded)]
    specs += [spec(f"layer{n}", 768 + n, 768) for n in range(60)]
    everyones = plans(specs)
    shares = [sum(math.prod(slot.shape) for slot in plan.slots) for plan in everyones]
    assert len({plan.fingerprint for plan in everyones}) == 1
    assert sum(shares) == sum(math.prod(spec.shape) for spec in specs)
    assert max(shares) < 1.05 * min(shares)


def test_scalars_among_shards_lie_together_so_that_a_reader_needs_one_chunk_for_them():
    specs = [s for n in range(40) for s in (spec(n, 4096, 4096, sharded=True), spec(f"step{n}"))]
    first, *others = plans(specs)
    offsets = [slot.offset for slot in first.slots if not slot.shape]
    assert (len(offsets), max(offsets) - min(offsets)) == (40, 39 * 4)
    assert all(slot.shape for plan in others for slot in plan.slots)
