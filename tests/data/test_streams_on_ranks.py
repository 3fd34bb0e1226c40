"""A stream divided between ranks, whose number may change."""

import logging
import logging.handlers
from fractions import Fraction

import pytest
import torch

import milepost as mp
from tests.data.streams import (
    ByRank,
    ByWorker,
    Numbers,
    Sharded,
    Stateful,
    Unseeded,
    flat,
    rest_of_epoch,
    resumed,
    save,
    take,
)
from tests.data.test_streams import OnAStream, Points
from tests.ranks import run_ranks
from tests.support import differences, train, train_until_crash

SHUFFLED = {"shuffle": True, "buffer": 5}
DIVISIBLE = [
    (Numbers(101), {}),
    (Stateful(101), SHUFFLED),
    (ByWorker(101), {"workers": 2}),
    (Sharded([50, 51]), {}),
    (Sharded([40, 3, 18, 0, 40]), SHUFFLED | {"workers": 2}),
]


def with_messages(function, *arguments):
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("milepost").addHandler(handler)
    return function(*arguments), " ".join(record.getMessage() for record in handler.buffer)


def read_epochs(cases, size=6):
    """Takes part in a collective at each batch, as a training step does."""
    results = []
    for stream, options in cases:
        loader, epochs = mp.Loader(stream, size, **options), [[], []]
        for batches in epochs:
            for batch in loader:
                torch.distributed.barrier()
                batches.append(batch.tolist()[: loader.examples])
        results.append(epochs)
    return results


@pytest.mark.slow
def test_the_ranks_take_as_many_batches_and_each_sample_once():
    cases = [*DIVISIBLE, (ByRank(101), {}), (ByRank(101), SHUFFLED | {"workers": 2})]
    for by_rank in zip(*run_ranks(3, read_epochs, cases, 7), strict=True):
        for epoch in zip(*by_rank, strict=True):
            assert len(set(map(len, epoch))) == 1
            assert sorted(flat(*epoch)) == list(range(101))


def test_an_undivided_stream_gives_the_batches_that_one_rank_gets():
    (first,), (second,) = run_ranks(2, read_epochs, [(Numbers(31), {"workers": 2})])
    together = [ours + theirs for ours, theirs in zip(first[0], second[0], strict=True)]
    assert together == rest_of_epoch(mp.Loader(Numbers(31), 6))


def test_uneven_shares_lose_no_more_than_a_last_short_batch():
    cases = [(Sharded([6, 93]), {"drop_last": True}), (Sharded([0, 90]), {})]
    (first, messages), (second, _) = run_ranks(2, with_messages, read_epochs, cases)
    for epoch in zip(first[0], second[0], strict=True):
        assert [list(map(len, batches)) for batches in epoch] == [[3] * 16] * 2
        assert sorted(flat(*epoch)) == list(range(96))
    assert (flat(first[1][0]), flat(second[1][0])) == ([], list(range(90)))
    assert messages.count("have run out of their share") == 1


def go_on(cases, folder, batches, allowed=()):
    """Resumes each case, and takes that many batches and saves, or takes the rest of the epoch."""
    results = []
    for number, (stream, options) in enumerate(cases):
        state = {"data": {"train": (loader := mp.Loader(stream, 6, **options))}}
        with mp.Checkpointer(folder / str(number), allow_change=allowed) as saver:
            step = saver.resume(state)
            results.append(take(loader, batches) if batches else rest_of_epoch(loader))
            if batches:
                saver.save(step + batches, state)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 4, 2)])
def test_on_other_numbers_of_ranks_no_sample_is_lost_or_repeated(tmp_path, sizes):
    results = [
        result
        for size, batches in zip(sizes, (4, 3, None), strict=True)
        for result in run_ranks(size, go_on, DIVISIBLE, tmp_path, batches)
    ]
    for batches in zip(*results, strict=True):
        assert sorted(flat(*batches)) == list(range(101))


class OfFiles(Numbers):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        return (int(name) * 10 + line for name in self.files for line in range(10))


class Strided(Numbers):
    def __init__(self, first, step):
        self.first, self.step = first, step

    def __iter__(self):
        return iter(range(self.first, 90, self.step))


def go_on_with_own_shares(folder, batches):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    cases = [
        (ByRank(90), {}),
        (ByRank(90), SHUFFLED | {"workers": 2, "divided": True}),
        (OfFiles(list("012345678")[rank::ranks]), {}),
        (Strided(rank, ranks), SHUFFLED),
    ]
    return go_on(cases, folder, batches)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 2, 3)])
def test_other_ranks_take_over_a_stream_that_the_user_has_divided(tmp_path, sizes):
    results = [
        result
        for size, batches in zip(sizes, (4, 3, None), strict=True)
        for result in run_ranks(size, go_on_with_own_shares, tmp_path, batches)
    ]
    for batches in zip(*results, strict=True):
        assert sorted(flat(*batches)) == list(range(90))


def take_and_save(stream, folder, collate):
    next(loader := mp.Loader(stream, 8, collate=collate))
    save(loader, folder)


def numbers_of(samples):
    return torch.tensor(list(map(int, samples)))


class Unpackable(ByRank):
    def __iter__(self):
        return map(Fraction, super().__iter__())


@pytest.mark.parametrize(("kind", "sizes"), [(ByRank, [8] * 5), (Unpackable, [8] * 4 + [4] * 2)])
def test_the_shares_of_several_ranks_fill_whole_batches_if_they_can(tmp_path, kind, sizes):
    run_ranks(2, take_and_save, kind(48), tmp_path, numbers_of)
    ((batches, again),) = run_ranks(1, resume_twice, kind(48), {"collate": numbers_of}, tmp_path)
    assert (list(map(len, batches)), sorted(flat(batches))) == (sizes, list(range(8, 48)))
    assert again == batches[2:]


def resume_twice(stream, options, folder):
    loader, again = (resumed(mp.Loader(stream, 8, **options), folder) for _ in range(2))
    first = take(loader, 2)
    again.load_state_dict(loader.state_dict())
    return first + rest_of_epoch(loader), rest_of_epoch(again)


class ByHiddenRank(Numbers):
    def __iter__(self):
        group = torch.distributed.group.WORLD
        return iter(range(group.rank(), self.count, group.size()))


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
def test_a_share_that_cannot_be_taken_over_begins_again_only_if_allowed(tmp_path, sizes):
    cases = [(ByHiddenRank(60), {})]
    run_ranks(sizes[0], go_on, cases, tmp_path, 4)
    results = run_ranks(sizes[1], refused_and_allowed, cases, tmp_path)
    assert sorted(flat(*(batches for (batches,), _ in results))) == list(range(60))
    assert results[0][1].count("takes it as divided already") == sizes[1] - 1


def refused_and_allowed(cases, folder):
    with pytest.raises(mp.MismatchError, match="has to begin again"):
        go_on(cases, folder, None)
    return with_messages(go_on, cases, folder, None, ["data"])


def resume_with_one_shard_changed():
    loader, changed = (mp.Loader(Sharded([20, 20]), 4) for _ in range(2))
    changed.dataset.files[1].reverse()
    take(loader, 2)
    changed.load_state_dict(loader.state_dict())
    with pytest.raises(mp.MismatchError, match="other samples than before"):
        next(changed)


def test_all_ranks_refuse_a_stream_that_has_changed_on_one():
    run_ranks(2, resume_with_one_shard_changed)


class AfterAHeader(ByRank):
    def __iter__(self):
        yield from [-1] * 130
        yield from super().__iter__()


def refusal(function, *arguments):
    with pytest.raises(mp.UsageError) as error:
        function(*arguments)
    return str(error.value)


def judge_streams():
    def of(stream, **options):
        return refusal(read_epochs, [(stream, options)])

    assert "samples would be lost" in of(AfterAHeader(2))
    assert "samples would be lost" in of(AfterAHeader(600), workers=2, **SHUFFLED)
    assert "samples would be lost" in refusal(draw, AfterAHeader(10**12), 70)
    assert "several ranks get the same samples" in of(Numbers(9), divided=True)
    assert "can't tell" in of(Unseeded(300))
    assert "can't tell" in of(Unseeded(30, seed=torch.distributed.get_rank()))
    cases = [(AfterAHeader(40), {"divided": True}), (Numbers(300), SHUFFLED | {"workers": 2})]
    return with_messages(read_epochs, cases)


@pytest.mark.slow
def test_a_stream_whose_samples_would_be_lost_or_repeated_is_refused_unless_declared():
    (first, messages), (second, _) = run_ranks(2, judge_streams)
    assert messages == ""
    assert sorted(flat(first[0][0], second[0][0])) == [-1] * 260 + list(range(40))


def draw(stream, batches):
    return take(mp.Loader(stream, 6), batches)


class Marked(Numbers):
    """Whole on each rank, though each rank's samples differ."""

    def __iter__(self):
        return (number + torch.distributed.get_rank() / 4 for number in super().__iter__())


def test_a_stream_that_is_declared_whole_is_divided_though_it_differs():
    results = run_ranks(2, with_messages, read_epochs, [(Marked(40), {"divided": False})])
    assert sorted(map(int, flat(*(epochs[0] for (epochs,), _ in results)))) == list(range(40))
    assert results[0][1] == ""


def go_on_by_epochs(folder):
    loader, other = (resumed(mp.Loader(Numbers(12), 10, drop_last=True), folder) for _ in range(2))
    return [(loader.epoch, len(rest_of_epoch(loader))) for _ in range(2)], next(other).tolist()


def test_an_epoch_whose_rest_fills_no_batch_on_other_ranks_ends_its_loop(tmp_path):
    take(loader := mp.Loader(Numbers(12), 4, drop_last=True), 2)
    save(loader, tmp_path)
    assert run_ranks(2, go_on_by_epochs, tmp_path) == [
        ([(0, 0), (1, 1)], [0, 1, 2, 3, 4]),
        ([(0, 0), (1, 1)], [5, 6, 7, 8, 9]),
    ]


def resume_in_the_tail(folder, drop_last=False):
    def build():
        return mp.Loader(Sharded([4, 30]), 6, drop_last=drop_last, **SHUFFLED)

    take(loader := build(), 4)
    save(loader, folder)
    again = resumed(build(), folder)
    return [[(next(x).tolist(), x.examples, x.position) for _ in range(9)] for x in (loader, again)]


def test_a_rank_that_has_run_out_gets_the_same_stand_ins_after_a_resume(tmp_path):
    first, second = run_ranks(2, resume_in_the_tail, tmp_path)
    assert (first[0], second[0]) == (first[1], second[1])
    assert first[0][0] == (second[0][0][0], 0, 4 + 5 * 3)


def test_ranks_that_have_run_out_are_given_the_same_batches_after_a_resume(tmp_path):
    first, second = run_ranks(2, resume_in_the_tail, tmp_path, True)
    assert (first[0], second[0]) == (first[1], second[1])
    assert first[0][0][1:] == (3, 0) and first[0][0][0] != second[0][0][0]


def load_the_first_rank_s_place():
    take(loader := mp.Loader(Numbers(30), 4), 2)
    torch.distributed.broadcast_object_list(states := [loader.state_dict()])
    try:
        return loader.load_state_dict(states[0])
    except mp.MismatchError as error:
        return str(error)


def test_another_rank_s_place_is_refused():
    assert "is rank 0's, and not rank 1's" in run_ranks(2, load_the_first_rank_s_place)[1]


class Uneven(Points):
    num_shards = 2

    def shard(self, num_shards, index):
        return Points([9, 41][index])


class OnUnevenShards(OnAStream):
    def build_data(self, split):
        return mp.Loader(Uneven(50), 8, shuffle=split == "train")


def train_on_uneven_shards(run, crash=None):
    experiment = mp.Experiment(
        OnUnevenShards(), 24, save=mp.Every(3), eval=mp.Evaluation(every_steps=6)
    )
    if crash:
        train_until_crash(experiment, run, crash)
    train(experiment, run)


@pytest.mark.slow
def test_the_trainer_trains_scores_and_resumes_on_shares_that_end_at_different_times(tmp_path):
    run_ranks(2, train_on_uneven_shards, tmp_path / "whole")
    run_ranks(2, train_on_uneven_shards, tmp_path / "killed", 8)
    assert differences(tmp_path / "whole", tmp_path / "killed") == []
    assert mp.checkpoints(tmp_path / "killed/train")[-1].scores["eval_dev/total_samples"] == 50
