import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

import milepost as mp
from milepost.data import rng
from milepost.runtime import distributed
from tests.data.streams import flat
from tests.tasks import Points


def take(loader, count):
    return [next(loader) for _ in range(count)]


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def samples_by_index(loader):
    return {int(i): x.tolist() for b in loader for i, x in zip(b["index"], b["x"], strict=True)}


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.rand(1).item()


def test_a_for_loop_gives_the_rest_of_one_epoch_and_next_runs_on():
    loader = mp.Loader(Points(5), 2)
    assert indices(take(loader, 1)) == [[0, 1]]
    assert indices(loader) == [[2, 3], [4]]
    assert (loader.epoch, len(loader)) == (1, 3)
    assert indices(take(loader, 4)) == [[0, 1], [2, 3], [4], [0, 1]]


def test_drop_last_leaves_out_the_short_batch():
    loader = mp.Loader(Points(5), 2, drop_last=True)
    assert indices(loader) == indices(loader) == [[0, 1], [2, 3]]


def test_each_epoch_and_seed_shuffles_all_samples_anew():
    loader, other = (mp.Loader(Points(20), 20, shuffle=True, seed=seed) for seed in (1, 2))
    orders = indices([*take(loader, 2), next(other)])
    assert all(sorted(order) == list(range(20)) for order in orders)
    assert len({tuple(order) for order in orders}) == 3


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_resume_around_an_epochs_end_leaves_no_epoch_empty_or_repeated(stop):
    straight, first, second = (mp.Loader(Points(6), 2, shuffle=True) for _ in range(3))
    expected = indices(take(straight, 6))
    take(first, stop)
    second.load_state_dict(first.state_dict())
    assert indices(second) == expected[stop : 3 if stop < 3 else 6]


def test_a_samples_randomness_depends_on_the_seed_the_epoch_and_its_index_alone():
    points = Points(9, augment=True)
    plain = mp.Loader(points, 2)
    first_epoch = samples_by_index(plain)
    assert samples_by_index(mp.Loader(points, 4, shuffle=True, workers=2)) == first_epoch
    for other in (samples_by_index(plain), samples_by_index(mp.Loader(points, 2, seed=1))):
        assert all(other[index] != first_epoch[index] for index in range(9))


def test_numpy_and_torch_draw_different_numbers_for_a_sample():
    class Draws(list):
        def __getitem__(self, index):
            return np.random.randint(1 << 16), torch.randint(1 << 16, ()).item()

    from_numpy, from_torch = next(mp.Loader(Draws(range(8)), 8))
    assert not (from_numpy == from_torch).any()


@pytest.mark.parametrize("workers", [0, 2])
def test_loading_leaves_the_global_streams_alone(workers):
    draws()  # Leaves half of a Gaussian pair waiting.
    before = mp.RNG().state_dict()
    expected = draws()
    mp.RNG().load_state_dict(before)
    take(mp.Loader(Points(9, augment=True), 2, shuffle=True, workers=workers), 7)
    assert draws() == expected


@pytest.mark.parametrize("step", [20, 2000])
def test_a_resume_reads_one_batch_however_late(step):
    reads = []

    class Counted(list):
        def __getitem__(self, index):
            reads.append(index)
            return index

    first, second = (
        mp.Loader(Counted(range(9000)), 4, shuffle=True, seed_samples=False) for _ in "ab"
    )
    take(first, step)
    second.load_state_dict(first.state_dict())
    reads.clear()
    batch = next(second)
    assert len(reads) == 4
    assert batch.tolist() == next(first).tolist()


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_random_sampler_resumes(generator):
    def build():
        sampler = WeightedRandomSampler([1, 2, 3, 4, 0], 7, generator=generator)
        return mp.Loader(Points(5), 3, sampler=sampler)

    first, second = build(), build()
    take(first, 4)
    second.load_state_dict(first.state_dict())
    assert indices(take(second, 5)) == indices(take(first, 5))


def test_after_a_failed_sample_the_same_batch_comes_again():
    failures = [OSError("flaky")]

    class Flaky(list):
        def __getitem__(self, index):
            if index == 3 and failures:
                raise failures.pop()
            return index

    loader = mp.Loader(Flaky(range(6)), 2)
    next(loader)
    with pytest.raises(OSError, match="flaky"):
        next(loader)
    assert next(loader).tolist() == [2, 3]


def test_a_position_in_other_data_is_refused():
    with pytest.raises(mp.MismatchError, match="saved for 5 samples"):
        mp.Loader(Points(6), 2).load_state_dict(mp.Loader(Points(5), 2).state_dict())


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "empty"),
        ([1], {"drop_last": True}, "don't fill one batch"),
        (iter([1]), {}, "can be read only once"),
        (7, {}, "length and indices, or a stream"),
        (range(9), {"num_workers": 2, "collate_fn": list}, "Call it workers.* Call it collate"),
        (range(9), {"shuffle": True, "buffer": 4}, "buffer is for a stream"),
        (range(9), {"batch_sampler": [[0, 1]]}, "leave out batch_size"),
        ([1], {"workers": -1}, "workers"),
        ([1], {"shuffle": True, "sampler": [0]}, "shuffle or a sampler"),
        ([1], {"sampler": DistributedSampler([1], 2, 0)}, "for all ranks"),
    ],
)
def test_unusable_arguments_are_refused(dataset, options, message):
    with pytest.raises(mp.UsageError, match=message):
        mp.Loader(dataset, 2, **options)


def test_the_generators_come_back_through_a_checkpoint(tmp_path):
    draws()
    with mp.Checkpointer(tmp_path) as saver:
        saver.save(1, {"rng": mp.RNG()})
        expected = draws()
        saver.resume({"rng": mp.RNG()})
    assert draws() == expected


def epoch_loop(folder, counter, stop_at=None):
    """Returns what happened, in order. The log is a part of the state."""
    loader, log = mp.Loader(range(4), 2, shuffle=True), {"epoch": 0, "events": []}
    with mp.Checkpointer(folder) as saver:
        step = saver.resume({"data": loader, "log": log})
        for epoch in range(log["epoch"] if counter == "own" else loader.epoch, 3):
            log["epoch"] = epoch
            for batch in loader:
                step += 1
                log["events"].append((loader.epoch, batch.tolist()))
                saver.save(step, {"data": loader, "log": log})
                if step == stop_at:
                    return None
            log["events"].append("end of epoch")
    return log["events"]


@pytest.mark.parametrize("counter", ["own", "loader"])
@pytest.mark.parametrize("stop_at", [1, 2, 6])
def test_a_loop_over_epochs_resumes_from_any_batch(tmp_path, counter, stop_at):
    epoch_loop(tmp_path / "resumed", counter, stop_at)
    events = epoch_loop(tmp_path / "resumed", counter)
    assert events == epoch_loop(tmp_path / "straight", counter)
    assert [event[0] for event in events] == [0, 0, "e", 1, 1, "e", 2, 2, "e"]


def test_a_loop_that_is_left_at_its_last_batch_is_followed_by_a_whole_epoch():
    loader = mp.Loader(range(4), 2)
    abandoned = iter(loader)
    take(abandoned, 2)
    resumed = mp.Loader(range(4), 2)
    resumed.load_state_dict(loader.state_dict())
    assert [len(list(loader)), loader.epoch, next(resumed).tolist()] == [2, 2, [0, 1]]
    del abandoned
    assert loader.epoch == 2


class Seasonal:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_is_told_the_epoch_of_each_batch_even_where_another_loader_shares_it(workers):
    dataset = torch.utils.data.ConcatDataset([Seasonal()])
    loader, seen = mp.Loader(dataset, 1, workers=workers), []
    for _ in range(6):
        seen.append(next(loader).item())
        assert next(mp.Loader(dataset, 1)).item() == 0
    assert seen == [0, 0, 1, 1, 2, 2]


def test_a_position_in_a_last_batch_resumes_with_the_empty_rest_of_that_epoch():
    first, second = (mp.Loader(list(range(4)), 2) for _ in range(2))
    second.load_state_dict([first.state_dict() for _ in first][-1])
    assert (second.epoch, list(second), second.epoch) == (0, [], 1)


def test_a_loop_that_is_left_is_continued_only_by_a_loader_whose_state_is_saved():
    loader = mp.Loader(list(range(6)), 2)
    assert [next(iter(loader)).tolist() for _ in range(2)] == [[0, 1], [0, 1]]
    loader.state_dict()
    assert next(iter(loader)).tolist() == [2, 3]


class ByLength:
    """Batches of at most 12 tokens, where sample n has n % 5 + 1, in a random order."""

    def __iter__(self):
        batches = [[]]
        for index in sorted(range(23), key=lambda index: (index % 5, random.random())):
            if (len(batches[-1]) + 1) * (index % 5 + 1) > 12:
                batches.append([])
            batches[-1].append(index)
        random.shuffle(batches)
        return iter(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_sampler_s_batches_resume_from_anywhere(workers):
    loader, states, batches = mp.Loader(range(23), batch_sampler=ByLength()), [], []
    while loader.epoch < 2:
        states.append(loader.state_dict())
        batches.append(next(loader).tolist())
    half = len(batches) // 2
    assert sorted(flat(batches[:half])) == sorted(flat(batches[half:])) == list(range(23))
    assert batches[:half] != batches[half:]
    assert len(set(map(len, batches))) > 2
    for step in range(0, len(batches), 3):
        again = mp.Loader(range(23), batch_sampler=ByLength(), workers=workers)
        again.load_state_dict(states[step])
        assert [next(again).tolist() for _ in batches[step:]] == batches[step:]


def test_the_ranks_divide_each_of_a_batch_sampler_s_batches():
    seen = []
    for rank in range(2):
        token = distributed.job_share.set((rank, 2))
        loader = mp.Loader(range(9), batch_sampler=[[4, 1, 2], torch.tensor([7]), (0, 8)])
        seen.append([batch.tolist()[: loader.examples] for batch in loader])
        distributed.job_share.reset(token)
    assert seen == [[[4], [], [0]], [[1, 2], [7], [8]]]
    loader.skip(2)
    assert (len(loader), loader.epoch, loader.position) == (3, 1, 4)


def test_torch_s_batch_sampler_with_a_generator_resumes_in_a_later_epoch():
    def build():
        order = torch.utils.data.RandomSampler(range(9), generator=torch.Generator())
        return mp.Loader(range(9), batch_sampler=torch.utils.data.BatchSampler(order, 2, True))

    loader, again = build(), build()
    for _ in range(5):
        next(loader)
    again.load_state_dict(loader.state_dict())
    assert [x.tolist() for x in again] == [x.tolist() for x in loader]


def test_a_sampler_of_single_indices_is_no_batch_sampler():
    with pytest.raises(mp.UsageError, match="lists of indices"):
        next(mp.Loader(range(9), batch_sampler=range(9)))


class Buckets:
    """Each epoch's order follows from the one before."""

    def __init__(self, seed=0):
        self.batches, self.chance = [[n, n + 1] for n in range(0, 20, 2)], random.Random(seed)

    def __iter__(self):
        self.chance.shuffle(self.batches)
        return iter(self.batches)


@pytest.mark.parametrize("steps", [13, 20, 34])
def test_a_sampler_with_a_history_resumes_in_a_later_epoch(steps, caplog):
    loader, again = (mp.Loader(range(20), batch_sampler=Buckets()) for _ in range(2))
    take(loader, steps)
    again.load_state_dict(loader.state_dict())
    take(again.copy(), 1)
    assert torch.equal(torch.cat(take(again, 25)), torch.cat(take(loader, 25)))
    assert not caplog.text


def test_a_sampler_that_gives_another_order_after_a_resume_is_refused():
    loader, again = (mp.Loader(range(20), batch_sampler=Buckets(seed)) for seed in range(2))
    take(loader, 3)
    again.load_state_dict(loader.state_dict())
    with pytest.raises(mp.MismatchError, match="would be lost and repeated"):
        next(again)


class Late:
    """Draws for its later samples alone."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return float(self.draw()) if index in (13, 20) else 0.0


@pytest.mark.parametrize("normals", [0, 1])
@pytest.mark.parametrize("draw", [random.random, np.random.randn, lambda: torch.rand(())])
def test_a_dataset_that_draws_only_later_is_seeded_and_leaves_the_generators_alone(draw, normals):
    np.random.seed(0)
    np.random.randn(normals)  # After one, NumPy holds a spare value.
    before = rng.state_as_text()
    alone, together = (torch.cat([*mp.Loader(Late(draw), size, seed=0)]) for size in (1, 4))
    assert torch.equal(alone, together) and alone[13] != alone[20]
    assert rng.state_as_text() == before


class Rewinding(torch.utils.data.IterableDataset):
    """It is its own iterator, and begins again when it is asked for one, or has ended."""

    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count = (self.count + 1) % 151
        if not self.count:
            raise StopIteration
        return self.count


def test_a_stream_that_rewinds_itself_is_read_once_in_an_epoch():
    assert torch.cat([*mp.Loader(Rewinding(), 40)]).tolist() == [*range(1, 151)]
