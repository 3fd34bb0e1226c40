import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, get_worker_info

import milepost as mp
from milepost.data import adapter
from milepost.data.adapter import ResumableLoader
from milepost.runtime.allowances import Allowances
from tests.data.released import Augmented
from tests.data.streams import as_rank, flat


class Noisy(Dataset):
    offset = 0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.offset + index + random.random() + np.random.rand() + torch.rand(()).item()


class Counting(Sampler):
    """Counts its own epochs."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 20

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(20).tolist())


class Drawing(Sampler):
    """Draws each index only when it is asked for."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (int((self.source or random).random() * 20) for _ in range(20))


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "unbatched": lambda: DataLoader(Noisy(), None, shuffle=True, collate_fn=torch.tensor),
    "counting": lambda: DataLoader(Noisy(), 3, sampler=Counting()),
    "drawing": lambda: DataLoader(Noisy(), 3, sampler=Drawing(None)),
    "numpy": lambda: DataLoader(Noisy(), 3, sampler=Drawing(np.random.default_rng(0))),
    "legacy numpy": lambda: DataLoader(Noisy(), 3, sampler=Drawing(np.random.RandomState(0))),
    "python": lambda: DataLoader(Noisy(), 3, sampler=Drawing(random.Random(0))),
    "subclass": lambda: Doubling(Noisy(), 3, shuffle=True),
}


def epoch_of(loader):
    """Each batch, with a number that the model might draw after it."""
    return [(batch.tolist(), torch.rand(()).item()) for batch in loader]


@pytest.mark.parametrize("done", [0, 1, 5])
@pytest.mark.parametrize("kind", LOADERS)
def test_it_resumes_with_the_same_batches_and_generators(kind, done, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(adapter, "_INDEX_BATCHES", 2)
    loader = ResumableLoader(LOADERS[kind]())
    epoch_of(loader)
    second = iter(loader)
    for _ in range(done):
        next(second)
    with mp.Checkpointer(tmp_path) as saver:
        checkpoint = saver.save(1, {"data": loader.position(), "rng": mp.RNG()}).result()
    expected = epoch_of(second) + epoch_of(loader)

    resumed = ResumableLoader(LOADERS[kind]())
    checkpoint.restore({"rng": mp.RNG()})
    resumed.resume_at(checkpoint.load("data")["data"], done)
    assert epoch_of(resumed) + epoch_of(resumed) == expected
    assert "exact" not in caplog.text


def shift_the_workers_dataset(_):
    get_worker_info().dataset.offset = 100


def test_a_workers_init_function_finds_the_users_dataset():
    loader = DataLoader(Noisy(), 20, num_workers=1, worker_init_fn=shift_the_workers_dataset)
    assert next(iter(ResumableLoader(loader))).min() >= 100


def test_randomness_that_no_seed_controls_is_refused_at_the_first_batch_of_a_training():
    own = random.SystemRandom()
    loader = DataLoader(Noisy(), 3, collate_fn=lambda b: own.random() + b[0])
    with pytest.raises(mp.MismatchError, match="gave two results"):
        next(iter(ResumableLoader(loader)))
    with torch.no_grad():
        next(iter(ResumableLoader(loader)))
    with Allowances(is_exact=False).in_force():
        next(iter(ResumableLoader(loader)))


def test_another_order_at_a_resume_is_refused():
    loader = ResumableLoader(DataLoader(Noisy(), 3))
    next(iter(loader))
    reversed_ = ResumableLoader(DataLoader(Noisy(), 3, sampler=range(19, -1, -1)))
    reversed_.resume_at(loader.position(), 1)
    with pytest.raises(mp.MismatchError, match="first batch isn't what it was"):
        next(iter(reversed_))


def test_other_ranks_take_over_a_distributed_sampler_only_with_the_same_total_batch_size():
    def read(rank, ranks, size, position=None):
        sampler = DistributedSampler(range(24), ranks, rank)
        loader = ResumableLoader(DataLoader(range(24), size, sampler=sampler))
        with as_rank(rank, ranks):
            loader.resume_at(position, 2 if position else 0)
            return [batch.tolist() for batch in loader], loader.position()

    (first, position), (second, _) = read(0, 2, 3), read(1, 2, 3)
    rest = [read(rank, 3, 2, position)[0] for rank in range(3)]
    assert sorted(flat(first[:2], second[:2], *rest)) == list(range(24))
    with pytest.raises(mp.MismatchError, match="on 2 ranks, so on 3 it would lose"):
        read(0, 3, 3, position)


def test_batches_get_the_random_numbers_that_the_released_plug_ins_gave_them():
    torch.manual_seed(0)
    skipped = [batch.tolist() for batch in ResumableLoader(DataLoader(Augmented(), 2, True))]
    assert skipped[:3] == [[6525, 7525], [1262, 4241], [2518, 380]]
    torch.manual_seed(0)
    assert list(ResumableLoader(Augmented()[i] for i in range(3))) == [525, 1262, 2518]


def test_a_loader_with_a_state_continues_its_pass_or_begins_the_next():
    loader = ResumableLoader(mp.Loader(range(4), 2, collate=list))
    batches = iter(loader)
    positions = [next(batches) and loader.position() for _ in range(2)]
    loader.resume_at(positions[0], 1)
    assert list(loader) == [[2, 3]]
    loader.resume_at(positions[1], 2)
    assert list(loader) == []
    loader.resume_after(positions[1], was_complete=True)
    assert list(loader) == [[0, 1], [2, 3]]
    loader.resume_at(None, 1)
    assert list(loader) == [[2, 3]]
