"""Datasets and collate functions with random generators of their own."""

import functools
import random
from typing import TypeVar

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

import milepost as mp
from milepost.data import description, generators
from milepost.data.adapter import ResumableLoader
from milepost.data.endless import open_training_data
from tests.data.streams import Numbers, Stateful, resumed, save
from tests.ranks import run_ranks

SHARED = np.random.default_rng(0)


class Jitter:
    """Has each kind of generator, without a seed."""

    __slots__ = ("draws", "of_torch")

    def __init__(self):
        kinds = np.random.default_rng(), np.random.RandomState(), random.Random()
        others = np.random.Generator(np.random.Philox()), np.random.RandomState(np.random.PCG64())
        self.draws = [one.random for one in (*kinds, *others)]
        self.of_torch = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))

    def __call__(self, value):
        noise = torch.rand((), generator=self.of_torch).item()
        return value + (noise + sum(draw() for draw in self.draws)) / 8


class Transformed:
    def __init__(self, *transforms):
        self.pipeline = {"transforms": list(transforms)}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return functools.reduce(lambda x, f: f(x), self.pipeline["transforms"], index)


class Lazy(Transformed):
    own = None

    def __getitem__(self, index):
        self.own = self.own or np.random.default_rng()
        return index + self.own.random()


class Seasonal(Lazy):
    def set_epoch(self, epoch):
        self.own = random.Random(epoch)


class Global(Transformed):
    def __getitem__(self, index):
        return index + SHARED.random()


def jittering():
    jitter = Jitter()
    return lambda samples: torch.tensor(list(map(jitter, samples)))


DATA = {
    "nested": lambda: (Subset(Transformed(Jitter()), range(12)), None),
    "collate": lambda: (Transformed(), jittering()),
    "lazy": lambda: (Lazy(), None),
    "replaced": lambda: (Seasonal(), None),
    "global": lambda: (Global(), None),
}


def take(loader, count):
    return [next(loader).tolist() for _ in range(count)]


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"seed_samples": False}])
@pytest.mark.parametrize("kind", [*DATA, "stream", "shuffled stream"])
def test_a_loader_resumes_them(kind, options, tmp_path):
    def build():
        dataset, collate = DATA[kind]() if kind in DATA else (Numbers(12), jittering())
        return mp.Loader(dataset, 3, shuffle=kind != "stream", collate=collate, **options)

    before = take(loader := build(), 6)
    save(loader, tmp_path)
    after = take(loader, 6)
    assert take(resumed(build(), tmp_path), 6) == after
    assert len({value % 1 for batch in before + after for value in batch}) == 36


class JitteredStream(IterableDataset):
    def __init__(self):
        self.transforms = [Jitter()]

    def __iter__(self):
        return map(self.transforms[0], range(12))


class Seldom(Stateful):
    """Its state leaves out a generator whose effect seldom shows."""

    def __init__(self):
        self.count, self.transforms = 300, [random.Random(0)]

    def sample(self, number):
        return number + 1000 * (self.transforms[0].random() < 0.05)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize("stream", [JitteredStream, Seldom])
def test_a_loader_resumes_those_of_a_stream(stream, stop, workers, tmp_path, caplog):
    take(loader := mp.Loader(stream(), 3, workers=workers), stop)
    save(loader, tmp_path)
    assert take(resumed(mp.Loader(stream(), 3, workers=workers), tmp_path), 30) == take(loader, 30)
    assert "exact" not in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [*DATA, "stream"])
def test_the_adapter_resumes_them(kind, workers, tmp_path, caplog):
    def build():
        dataset, collate = DATA[kind]() if kind in DATA else (JitteredStream(), jittering())
        return ResumableLoader(DataLoader(dataset, 3, num_workers=workers, collate_fn=collate))

    list(loader := build())
    take(batches := iter(loader), 2)
    with mp.Checkpointer(tmp_path) as saver:
        checkpoint = saver.save(1, {"data": loader.position()}).result()
    (again := build()).resume_at(checkpoint.load("data")["data"], 2)
    assert [x.tolist() for x in again] == [x.tolist() for x in batches]
    assert "exact" not in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_an_experiment_s_data_loader_resumes_them_without_a_replay(workers, caplog):
    def build():
        return DataLoader(Transformed(Jitter()), 3, shuffle=True, num_workers=workers)

    first, second = open_training_data(build, 0), open_training_data(build, 0)
    take(first, 6)
    second.load_state_dict(state := first.state_dict())
    assert take(second, 5) == (expected := take(first, 5))
    first.load_state_dict(state)
    assert (take(first, 5), caplog.text) == (expected, "")


def drawing(*seeds):
    own = list(map(random.Random, seeds))
    return Transformed(lambda _: torch.tensor([one.random() for one in own]))


def test_the_samples_follow_their_seeds_and_not_the_workers():
    train, again, dev = (
        take(mp.Loader(drawing(*seeds), 3, workers=workers), 4)
        for seeds, workers in [((0, 0, 5), 0), ((0, 0, 5), 2), ((1, 1, 5), 0)]
    )
    assert train == again != dev
    assert all(image == mask != other for batch in train for image, mask, other in batch)


def test_a_generator_that_the_loop_shares_is_left_as_it_was():
    before = SHARED.bit_generator.state
    take(mp.Loader(Global(), 3), 2)
    assert SHARED.bit_generator.state == before


def test_data_without_any_is_not_searched_at_each_batch_and_adds_nothing(monkeypatch):
    loader = mp.Loader(Transformed(float), 3)
    next(loader)
    monkeypatch.setattr(generators, "find", None)
    take(loader, 3)
    assert "origin" not in loader.state_dict()
    monkeypatch.undo()
    assert generators.find([random.random, np.random.rand, torch.default_generator]) == []


def test_a_replay_leaves_a_generator_that_only_the_loop_draws_from():
    stream = Numbers(9)
    stream.settings = {"of the loop": (own := random.Random(0))}
    batches = iter(loader := ResumableLoader(DataLoader(stream, 3)))
    next(batches)
    own.random()
    position, before = loader.position(), own.getstate()
    loader.resume_at(position, 1)
    assert (take(iter(loader), 1), own.getstate()) == ([[3, 4, 5]], before)


def test_generators_without_a_seed_do_not_make_a_dataset_look_like_another():
    first, second = (description.describe(DataLoader(Transformed(Jitter()))) for _ in range(2))
    assert description.differences(first, second) == []


def resume_on_each_rank(folder):
    take(loader := mp.Loader(Transformed(Jitter()), 4), 2)
    save(loader, folder)
    return take(loader, 3), take(resumed(mp.Loader(Transformed(Jitter()), 4), folder), 3)


def test_each_rank_resumes_its_own(tmp_path):
    assert all(whole == again for whole, again in run_ranks(2, resume_on_each_rank, tmp_path))
    next(resumed(mp.Loader(Transformed(Jitter()), 4), tmp_path))


def test_an_object_that_hides_its_dict_is_passed_over():
    """From Python 3.12 on, a TypeVar has one, and no attribute that gives it."""
    own = random.Random()
    assert generators.find([TypeVar("T"), own]) == [own]
