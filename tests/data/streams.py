"""Streams as users write them, and ways to read a Loader over one."""

import random
from contextlib import contextmanager

import torch
from torch.utils.data import IterableDataset, get_worker_info

import milepost as mp
from milepost.runtime import distributed
from milepost.runtime.allowances import Allowances


class Numbers(IterableDataset):
    """Knows nothing of ranks, workers or resuming."""

    reads = 0

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        for number in range(self.count):
            Numbers.reads += 1
            yield number


class Stateful(Numbers):
    given = 0

    def __iter__(self):
        while self.given < self.count:
            Numbers.reads += 1
            self.given += 1
            yield self.sample(self.given - 1)

    def sample(self, number):
        return number

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Noisy(Stateful):
    def sample(self, number):
        return number + (random.random() + torch.rand(1).item()) / 4


class Sharded(Stateful):
    """Files of these lengths, which hold the numbers from 0 on."""

    def __init__(self, lengths):
        numbers = iter(range(sum(lengths)))
        self.files = [[next(numbers) for _ in range(length)] for length in lengths]
        self.num_shards, self.count = len(lengths), sum(lengths)

    def shard(self, num_shards, index):
        part = Sharded([])
        part.files = self.files[index::num_shards]
        part.count = sum(map(len, part.files))
        return part

    def sample(self, number):
        return [number for file in self.files for number in file][number]


class ByWorker(Numbers):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, self.count, worker.num_workers))


class ByRank(Numbers):
    def __iter__(self):
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return iter(range(rank, self.count, ranks))


class Unseeded(Numbers):
    """Shuffles with a generator of its own."""

    def __init__(self, count, seed=None):
        self.count, self.seed = count, seed

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(self.count), self.count))


def other_data_allowed():
    return Allowances(frozenset(["data"])).in_force()


@contextmanager
def as_rank(rank, ranks):
    token = distributed.job_share.set((rank, ranks))
    try:
        yield
    finally:
        distributed.job_share.reset(token)


def take(loader, count):
    """The samples that count on this rank, in each batch."""
    return [next(loader).tolist()[: loader.examples] for _ in range(count)]


def rest_of_epoch(loader):
    return [batch.tolist()[: loader.examples] for batch in loader]


def flat(*lists_of_batches):
    return [sample for batches in lists_of_batches for batch in batches for sample in batch]


def save(loader, folder):
    with mp.Checkpointer(folder) as saver:
        saver.save(1, {"data": {"train": loader}})


def resumed(loader, folder):
    with mp.Checkpointer(folder) as saver:
        assert saver.resume({"data": {"train": loader}}) == 1
    return loader
