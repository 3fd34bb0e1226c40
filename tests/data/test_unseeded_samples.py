"""A Loader spares the seeding of samples that draw nothing, and gives the same batches for it."""

import random

import numpy as np
import pytest
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

import milepost as mp
from milepost.data import rng

ROWS = torch.arange(120.0).view(40, 3)


def seeded_one_by_one(dataset, collate, size, seed=0):
    """An unshuffled first epoch, as the format of saved runs fixes it."""
    batches = []
    for start in range(0, len(dataset), size):
        samples = []
        for index in range(start, min(start + size, len(dataset))):
            rng.seed_host(xxhash.xxh3_64_intdigest(repr(index).encode(), rng.derive(seed, 0)))
            samples.append(dataset[index])
        batches.append(collate(samples))
    return batches


class Computed(Dataset):
    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.sample(index)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)[0]


def masking(samples):
    return default_collate(samples) * torch.rand(len(samples), 1) + np.random.rand()


DATA = {
    "a tensor": ROWS.t().contiguous().t(),
    "an array": ROWS.numpy().astype(np.float16),
    "tensors": TensorDataset(ROWS, torch.arange(40) % 3 == 0),
    "a subset": Subset(TensorDataset(ROWS), list(range(39, 9, -1))),
    "a subclass": Doubled(ROWS),
    "no draws": Computed(lambda index: {"x": ROWS[index], "index": index}),
    "torch's, late": Computed(lambda index: torch.rand(3) if index == 21 else ROWS[index]),
    "NumPy's, late": Computed(lambda index: np.random.rand() if index % 17 == 16 else 0.0),
    "Python's, late": Computed(lambda index: random.random() if index > 30 else 0.0),
    "a look at the seed": Computed(lambda index: torch.initial_seed()),
}


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("kind", DATA)
def test_the_batches_are_those_of_seeding_each_sample(kind, size):
    before = torch.get_rng_state()
    found = list(mp.Loader(DATA[kind], size, seed=0))
    assert torch.equal(before, torch.get_rng_state())
    expected = seeded_one_by_one(DATA[kind], default_collate, size)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def test_a_collate_function_draws_what_it_drew_after_the_last_seeded_sample():
    found = list(mp.Loader(ROWS, 8, seed=0, collate=masking))
    torch.testing.assert_close(found, seeded_one_by_one(ROWS, masking, 8), rtol=0, atol=0)


def test_the_trainings_own_numpy_numbers_are_as_without_the_loader():
    def normals(between):
        np.random.seed(0)
        return [[between(), np.random.randn(n % 2).sum()][1] for n in range(9)]

    loader = mp.Loader(DATA["no draws"], 4, seed=0)
    assert normals(lambda: next(loader)) == normals(int)


class InBulk(Dataset):
    sizes = ()

    def __len__(self):
        return 40

    def __getitems__(self, indices):
        type(self).sizes += (len(indices),)
        return [ROWS[index] for index in indices]


def test_a_dataset_that_loads_in_bulk_is_asked_for_whole_batches():
    assert torch.equal(torch.cat(list(mp.Loader(InBulk(), 8))), ROWS)
    assert InBulk.sizes[-4:] == (8, 8, 8, 8)


@pytest.mark.slow
def test_a_table_gives_what_its_rows_do():
    import datasets

    columns = {"x": ROWS.tolist(), "y": list(range(40)), "text": list(map(str, range(40)))}
    table = datasets.Dataset.from_dict(columns)
    by_size = table.with_transform(lambda rows: {"y": [len(rows["y"])] * len(rows["y"])})
    for data in (table.with_format("torch"), table.shuffle(0).with_format("numpy"), table, by_size):
        expected = seeded_one_by_one(data, default_collate, 8)
        assert repr(list(mp.Loader(data, 8, seed=0))) == repr(expected)


class DrawsLate(IterableDataset):
    """Draws for the first time in the middle of a block, long after its start."""

    def __init__(self):
        self.done = 0

    def __iter__(self):
        while self.done < 300:
            self.done += 1
            yield self.done + (torch.rand(()).item() if self.done in (150, 170, 230) else 0.0)


class DrawsLateWithAState(DrawsLate):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("kind", [DrawsLate, DrawsLateWithAState])
def test_a_stream_that_draws_late_gives_the_same_with_any_batches_and_resumes(kind):
    expected = torch.cat(list(mp.Loader(kind(), 300, seed=0)))
    assert len((expected % 1).unique()) == 4
    for size in (7, 64):
        assert torch.equal(torch.cat(list(mp.Loader(kind(), size, seed=0))), expected)
    for batches in (10, 15, 16, 18, 20, 24):
        first, second = (mp.Loader(kind(), 10, seed=0) for _ in range(2))
        for _ in range(batches):
            next(first)
        second.load_state_dict(first.state_dict())
        assert torch.equal(torch.cat(list(second)), expected[10 * batches :])
