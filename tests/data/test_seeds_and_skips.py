"""A Loader's default seed, `skip` and `batch`."""

import random

import numpy as np
import pytest
import torch

import milepost as mp
from milepost.data import default_seed, rng
from milepost.data.passes import Passes
from milepost.tensors import private
from tests.data.released import Augmented, ShuffledInPlace
from tests.data.streams import Numbers, take
from tests.ranks import run_ranks


def shuffled(**options):
    return mp.Loader(Augmented(), 4, shuffle=True, **options)


@pytest.mark.parametrize("seed", [3, 1 << 60])
def test_without_a_seed_it_follows_torchs_and_draws_nothing(seed):
    before = torch.manual_seed(seed).get_state()
    loader = shuffled()
    assert take(loader, 2) == take(shuffled(seed=seed), 2) != take(shuffled(seed=0), 2)
    assert (loader.given_seed, shuffled(seed=5).given_seed) == (None, 5)
    assert torch.equal(before, torch.get_rng_state())


def test_an_unseeded_script_gets_0_and_one_that_seeds_late_gets_its_seed(monkeypatch):
    monkeypatch.setattr(private, "has_manual_seed", lambda: False)
    with rng.preserved():
        torch.default_generator.manual_seed(1 << 60)
        used, unused = shuffled(), shuffled()
        assert used.seed == 0
        torch.manual_seed(4)
        assert (used.seed, unused.seed) == (0, 4)


def test_an_evaluation_has_the_same_samples_whatever_torchs_seed_is():
    def scored(seed):
        torch.manual_seed(seed)
        return [batch.tolist() for batch, _ in Passes(shuffled).start(steps=1)]

    assert scored(1) == scored(2)


def with_more_seedings_and_loaders_on_one_rank():
    torch.manual_seed(10 + (rank := torch.distributed.get_rank()))
    seeds = [shuffled().seed]
    if rank:
        torch.manual_seed(5)
    else:
        next(shuffled())
    return [*seeds, shuffled().seed]


def test_all_ranks_get_rank_zeros_seed_and_it_never_waits_for_them():
    assert run_ranks(2, with_more_seedings_and_loaders_on_one_rank) == [[10, 10]] * 2


def with_rank_zero_late():
    default_seed.WAIT_SECONDS = 0.05
    torch.manual_seed(7 + (rank := torch.distributed.get_rank()))
    if rank:
        shuffled().state_dict()
    torch.distributed.barrier()
    return shuffled().seed


def test_a_loader_that_rank_zero_lacks_hangs_nobody_and_the_ranks_still_agree():
    assert run_ranks(2, with_rank_zero_late) == [8, 8]


LOADERS = {
    "shuffled": shuffled,
    "drop_last": lambda: mp.Loader(Augmented(), 3, drop_last=True),
    "sampler": lambda: mp.Loader(Augmented(), 4, sampler=ShuffledInPlace()),
    "batch sampler": lambda: mp.Loader(Augmented(), batch_sampler=[[0], [1, 2, 3], [4, 5]]),
    "stream": lambda: mp.Loader(Numbers(10), 4, shuffle=True, buffer=3),
}


@pytest.mark.parametrize("batches", [0, 1, 2, 7])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_skip_ends_where_reading_does_and_a_resume_knows_the_batch(kind, batches):
    read, skipped, resumed = (LOADERS[kind]() for _ in range(3))
    take(read, 1 + batches)
    next(skipped)
    skipped.skip(batches)
    resumed.load_state_dict(skipped.state_dict())
    for loader in (read, skipped, resumed):
        assert (loader.epoch, loader.batch) == divmod(1 + batches, 3)
    assert take(skipped, 4) == take(read, 4) == take(resumed, 4)


def test_a_long_skip_is_arithmetic():
    loader = shuffled()
    loader.skip(3 * 10**12 + 1)
    assert (loader.epoch, loader.batch) == (10**12, 1)


@pytest.mark.parametrize("data", [range(4), Numbers(4)])
def test_a_skip_past_its_epoch_ends_a_for_loop_also_after_a_resume(data):
    loader, resumed, seen = mp.Loader(data, 1), mp.Loader(data, 1), []
    for batch in loader:
        seen.append(int(batch))
        loader.skip(1 if batch == 0 else 2)
        state = loader.state_dict()
        assert loader.epoch == 0
    assert (seen, loader.epoch, list(map(int, loader))) == ([0, 2], 1, [1, 2, 3])
    resumed.load_state_dict(state)
    resumed.skip(1)
    assert (resumed.epoch, list(resumed), list(map(int, resumed))) == (0, [], [2, 3])


DRAWS = {
    "Python": random.random,
    "a whole round of Python's": lambda: random.getrandbits(32 * 624),
    "Python's spare normal value": random.gauss,
    "NumPy": np.random.rand,
    "NumPy's spare normal value": np.random.randn,
    "torch": lambda: torch.rand(()).item(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_any_draw_is_noticed_and_undone(draw):
    def begin():
        rng.seed_host(1)
        random.gauss(), np.random.randn()

    begin()
    expected = draw()
    begin()
    assert rng.unless_it_draws(lambda: "quiet") == "quiet"
    assert rng.unless_it_draws(draw) is None
    with rng.preserved():
        assert draw() == expected
    assert draw() == expected
