import itertools
import json
import random
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
)

import milepost as mp
from milepost.data.batches import count_examples, first_examples, to_device
from milepost.data.endless import open_training_data
from tests.data import released
from tests.data.released import ShuffledInPlace
from tests.data.streams import Numbers, as_rank, other_data_allowed
from tests.tasks import Counting, Points

POINTS = Points(10, augment=True)


class Stream(IterableDataset):
    def __iter__(self):
        return (POINTS[index] for index in torch.randperm(10).tolist())


class StatefulStream(IterableDataset):
    next = 0

    def __iter__(self):
        while self.next < 10:
            self.next += 1
            yield POINTS[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class OwnNoise:
    """Its noise is rare, so that the last batch before a resume seldom shows it."""

    def __init__(self):
        self.chance = random.Random(0)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"x": index + 100 * (self.chance.random() < 0.3)}


def with_own_noise():
    chance = random.Random(0)
    return lambda samples: {"x": samples[0]["x"] + chance.random()}


def seeded():
    return BatchSampler(RandomSampler(POINTS, generator=torch.Generator()), 4, drop_last=False)


SOURCES = {
    "data loader": (lambda: DataLoader(POINTS, 5, shuffle=True), False),
    "own generator": (lambda: DataLoader(POINTS, 4, True, generator=torch.Generator()), False),
    "workers": (lambda: DataLoader(POINTS, 4, shuffle=True, num_workers=2), False),
    "persistent workers": (
        lambda: DataLoader(POINTS, 4, True, num_workers=1, persistent_workers=True),
        False,
    ),
    "a generator in the batch sampler": (lambda: DataLoader(POINTS, batch_sampler=seeded()), False),
    "a sampler's own order": (lambda: DataLoader(POINTS, 4, sampler=ShuffledInPlace()), False),
    "a dataset's own generator": (lambda: DataLoader(OwnNoise(), 1, shuffle=True), False),
    "a hidden generator": (lambda: DataLoader(POINTS, 1, collate_fn=with_own_noise()), False),
    "generator": (lambda _=0: (b for b in DataLoader(POINTS, 4, shuffle=True)), True),
    "iterable dataset": (lambda: DataLoader(Stream(), 4), True),
    "stateful dataset": (lambda: DataLoader(StatefulStream(), 5), False),
    "stateful iterator": (lambda: Counting(POINTS, 4), False),
}


def drawn(data, count):
    return [next(data)["x"].tolist() for _ in range(count)]


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("kind", SOURCES)
def test_any_data_resumes_exactly_and_a_replay_warns_once(kind, stop, caplog):
    build, is_replayed = SOURCES[kind]
    first, second = open_training_data(build, 0), open_training_data(build, 0)
    drawn(first, stop)
    second.load_state_dict(first.state_dict())
    torch.rand(3)
    assert drawn(second, 4) == drawn(first, 4)
    assert ["drawn again" in message for message in caplog.messages] == [True] * is_replayed


class Watched(released.Augmented):
    def __init__(self):
        self.loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("sampler", [lambda: RandomSampler(range(10)), ShuffledInPlace])
def test_a_data_loader_skips_the_batches_that_were_drawn(sampler, caplog):
    datasets = []

    def build():
        datasets.append(Watched())
        return DataLoader(datasets[-1], 2, sampler=sampler())

    first, second = resumed_at(24, build)
    assert torch.equal(next(second), next(first))
    assert (sum(dataset.loaded for dataset in datasets[1:]), caplog.text) == (2, "")


class Scaled(released.Augmented):
    scale = 1

    def __getitem__(self, index):
        return {"x": torch.tensor(index * self.scale)}


def test_a_dataset_that_was_steered_after_its_last_batch_is_not_taken_for_other_data():
    first, second = (open_training_data(lambda: DataLoader(Scaled(), 2), 0) for _ in range(2))
    drawn(first, 3)
    first.source.dataset.scale = second.source.dataset.scale = 5
    second.load_state_dict(first.state_dict())
    assert drawn(second, 1) == drawn(first, 1)


def test_a_users_sampler_is_asked_only_when_a_batch_is_needed():
    wanted = [0]
    sampler = iter(lambda: wanted[0], None)
    data = open_training_data(lambda: DataLoader(range(9), sampler=sampler), 0)
    for wanted[0] in (3, 5, 2):
        assert next(data).tolist() == wanted


def test_a_plain_data_loader_that_has_changed_replays_only_its_current_epoch(caplog):
    first = open_training_data(SOURCES["data loader"][0], 0)
    second = open_training_data(lambda: DataLoader(POINTS, 5), 0)
    drawn(first, 21)
    second.load_state_dict(first.state_dict())
    with pytest.raises(mp.MismatchError, match="replayed data differs"):
        next(second)
    assert "so 1 batches" in caplog.text


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("stop", [0, 4])
def test_data_that_has_moved_on_goes_back_to_an_earlier_position(kind, stop):
    data = open_training_data(SOURCES[kind][0], 0)
    drawn(data, stop)
    position = data.state_dict()
    expected = drawn(data, 4)
    data.load_state_dict(position)
    assert drawn(data, 4) == expected


@pytest.mark.parametrize("kind", released.DATA)
def test_a_run_of_the_released_trainer_ends_with_the_batches_it_would_have(kind, caplog):
    fixture = Path(__file__).parents[1] / "fixtures" / "data_positions_1"
    expected = json.loads((fixture / "batches.json").read_text())[kind]
    position = mp.Checkpoint(fixture / "ckpt-00000007").load(kind)[kind]
    for batches in (expected[:4], expected[4:]):  # The second resume is from our own position.
        data = open_training_data(lambda _=0: released.DATA[kind](), 0)
        data.load_state_dict(position)
        assert [next(data).tolist() for _ in batches] == batches
        position = data.state_dict()
    assert "exact" not in caplog.text


def test_a_replay_that_is_not_exact_is_refused():
    def build():
        unseeded = np.random.default_rng()
        return (torch.tensor([unseeded.random()]) for _ in itertools.count())

    first, second = open_training_data(build, 0), open_training_data(build, 0)
    next(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(mp.MismatchError, match="replayed data differs"):
        next(second)


class Counted:
    """Gives the numbers up to `count`, one in each batch, and has a state."""

    def __init__(self, count):
        self.count, self.given = count, 0

    def __iter__(self):
        while self.given < self.count:
            self.given += 1
            yield torch.tensor([self.given - 1])
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


KINDS = {
    "Loader": lambda count: mp.Loader(range(count), 1),
    "stream": lambda count: mp.Loader(Numbers(count), 1),
    "DataLoader": lambda count: DataLoader(range(count)),
    "list": lambda count: list(torch.arange(count).split(1)),
    "stateful": Counted,
}


@pytest.mark.parametrize(("count", "expected"), [(9, (1, 4)), (3, (2, 0))])
@pytest.mark.parametrize(
    ("before", "now"),
    [(a, b) for a in KINDS for b in KINDS if a != b or a in ("Loader", "DataLoader")],
)
def test_other_data_is_taken_up_in_the_same_epoch_once_that_is_allowed(
    before, now, count, expected
):
    first = open_training_data(lambda: KINDS[before](6), 0)
    second, third = (open_training_data(lambda: KINDS[now](count), 0) for _ in range(2))
    for _ in range(10):
        next(first)
    with other_data_allowed():
        second.load_state_dict(first.state_dict())
        number = int(next(second))
    assert (second.state_dict()["epoch"], number) == expected
    third.load_state_dict(second.state_dict())
    assert [int(next(third)) for _ in range(9)] == [int(next(second)) for _ in range(9)]


def test_other_ranks_resume_only_where_each_sample_still_comes_once():
    def read(rank, ranks, size, batches, position=None):
        sampler = DistributedSampler(range(12), ranks, rank, shuffle=False)
        with as_rank(rank, ranks):
            data = open_training_data(lambda: DataLoader(range(12), size, sampler=sampler), 0)
            if position:
                data.load_state_dict(position)
            return [next(data).tolist() for _ in range(batches)], data.state_dict()

    (_, within), (_, at_end) = read(0, 2, 2, 1), read(0, 2, 2, 3)
    assert read(0, 1, 4, 1, within)[0] == [[4, 5, 6, 7]]
    assert read(0, 1, 2, 1, at_end)[0] == [[0, 1]]
    with pytest.raises(mp.MismatchError, match="would lose or repeat samples"):
        read(0, 1, 2, 1, within)


def test_data_that_runs_dry_is_an_error_rather_than_a_hang():
    once = iter([1])
    data = open_training_data(lambda _=0: once, 0)
    next(data)
    with pytest.raises(mp.UsageError, match="gave no batch"):
        next(data)


@dataclass(frozen=True)
class Batch:
    names: list
    inputs: dict


def test_nested_batches_are_moved_counted_and_cut():
    pair = namedtuple("Pair", "left right")(torch.ones(3), [torch.ones(3, 2)])
    batch = Batch(["a", "b", "c"], {"pair": pair, "scale": 2.0})
    moved = to_device(batch, torch.device("meta"))
    assert moved.inputs["pair"].left.is_meta and moved.inputs["pair"].right[0].is_meta
    assert not batch.inputs["pair"].left.is_meta
    assert count_examples(batch) == 3
    cut = first_examples(batch, 2)
    assert (cut.names, cut.inputs["pair"].right[0].shape, cut.inputs["scale"]) == (
        ["a", "b"],
        (2, 2),
        2,
    )


class Seasonal(IterableDataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


class SeasonalBatches:
    set_epoch = Seasonal.set_epoch

    def __iter__(self):
        return iter([[self.epoch]] * 2)


@pytest.mark.parametrize(
    "build",
    [
        Seasonal,
        lambda: DataLoader(Seasonal()),
        lambda: DataLoader(torch.utils.data.ChainDataset([Seasonal()])),
        lambda: DataLoader(Seasonal(), num_workers=1, persistent_workers=True),
        lambda: DataLoader(range(9), batch_sampler=SeasonalBatches()),
    ],
    ids=["itself", "dataset", "nested", "persistent workers", "batch sampler"],
)
def test_whatever_has_set_epoch_is_told(build):
    first, second = open_training_data(build, 0), open_training_data(build, 0)
    assert [int(next(first)) for _ in range(3)] == [0, 0, 1]
    second.load_state_dict(first.state_dict())
    assert [int(next(second)) for _ in range(3)] == [1, 2, 2]


class Buffered:
    """Shuffles in a buffer, and counts its epochs. Its state has neither."""

    def __init__(self, buffer, counts_epochs=False, seed=0):
        self.size, self.counts_epochs, self.seed = buffer, counts_epochs, seed
        self.read = self.reads = 0

    def __iter__(self):
        order, buffer = random.Random(self.seed), []
        while self.read < 40 or buffer:
            while self.read < 40 and len(buffer) < self.size:
                buffer.append(self.read)
                self.read, self.reads = self.read + 1, self.reads + 1
            yield torch.tensor([buffer.pop(order.randrange(len(buffer))), self.seed])
        self.read, self.seed = 0, self.seed + self.counts_epochs

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def resumed_at(stop, build):
    first, second = open_training_data(build, 0), open_training_data(build, 0)
    for _ in range(stop):
        next(first)
    second.load_state_dict(first.state_dict())
    return first, second


@pytest.mark.parametrize("stop", [1, 2, 3, 17, 40, 41, 95])
@pytest.mark.parametrize("options", [(8,), (1, True)], ids=["buffer", "epoch"])
def test_a_state_that_leaves_something_out_still_resumes_exactly(stop, options):
    first, second = resumed_at(stop, lambda: Buffered(*options))
    for _ in range(45):
        assert torch.equal(next(first), next(second))
    assert first.state_dict() == second.state_dict()


def test_a_whole_state_is_trusted_after_a_few_batches(caplog):
    sources = []
    _, second = resumed_at(230, lambda: sources.append(Buffered(1)) or sources[-1])
    assert next(second)[0] == 30
    assert (sum(source.reads for source in sources[1:]), caplog.text) == (6, "")


def test_data_that_cannot_be_replayed_resumes_from_its_own_state_if_allowed(caplog):
    seeds, sources = itertools.count(), []
    _, second = resumed_at(
        230, lambda: sources.append(Buffered(1, seed=next(seeds))) or sources[-1]
    )
    with other_data_allowed():
        assert next(second)[0] == 30
    assert sum(source.reads for source in sources[1:]) < 10
    assert "doesn't give its last batches again" in caplog.text


class Curriculum:
    def __init__(self):
        self.drawn, self.level = 0, 0

    def __iter__(self):
        while True:
            self.drawn += 1
            yield torch.tensor([self.drawn + 100 * self.level])

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("later", [1, 2, 3])
def test_a_change_from_outside_among_the_last_batches_is_not_refused(later):
    source = Curriculum()
    first = open_training_data(lambda *_: source, 0)
    for step in range(9 + later):
        source.level = int(step >= 9)
        next(first)
    second = open_training_data(lambda *_: Curriculum(), 0)
    second.load_state_dict(first.state_dict())
    assert torch.equal(next(second), next(first))


def test_what_was_changed_from_outside_since_the_last_batch_is_resumed(caplog):
    source = Curriculum()
    first, second = (
        open_training_data(lambda *_: source, 0),
        open_training_data(lambda *_: Curriculum(), 0),
    )
    for _ in range(4):
        next(first)
    source.level = 1
    second.load_state_dict(first.state_dict())
    assert next(second).tolist() == [105]
    assert not caplog.text
