"""A Loader over a stream, in one process."""

import collections
import dataclasses
import datetime
import decimal
import http
import io
import pathlib
import random
import threading
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import milepost as mp
from milepost.data.batches import sample_fingerprint
from milepost.data.streams.packing import pack, unpack
from milepost.data.streams.sharding import Partition, Share
from tests.data.streams import (
    ByWorker,
    Noisy,
    Numbers,
    Sharded,
    Stateful,
    Unseeded,
    flat,
    other_data_allowed,
    rest_of_epoch,
    resumed,
    save,
    take,
)
from tests.support import differences, train, train_until_crash
from tests.tasks import Regress

SHUFFLED = {"shuffle": True, "buffer": 7}


@pytest.mark.parametrize("workers", [0, 3])
def test_a_stream_that_ignores_its_workers_comes_in_its_own_order(workers):
    loader = mp.Loader(Numbers(22), 4, workers=workers)
    expected = [list(range(22)[start : start + 4]) for start in range(0, 22, 4)]
    assert [rest_of_epoch(loader) for _ in range(2)] == [expected] * 2
    assert (loader.epoch, loader.position) == (2, 0)


@pytest.mark.parametrize("options", [{}, SHUFFLED])
@pytest.mark.parametrize("stream", [ByWorker(23), Sharded([9, 0, 3, 11]), Sharded([23])])
@pytest.mark.parametrize("workers", [1, 3])
def test_an_epoch_has_each_sample_once(stream, workers, options):
    loader = mp.Loader(stream, 4, workers=workers, **options)
    assert sorted(flat(rest_of_epoch(loader))) == list(range(23))


def test_shuffling_differs_by_seed_and_epoch_and_stays_within_the_buffer():
    loader = mp.Loader(Numbers(200), 4, shuffle=True, buffer=20)
    first, second = flat(rest_of_epoch(loader)), flat(rest_of_epoch(loader))
    other = flat(rest_of_epoch(mp.Loader(Numbers(200), 4, shuffle=True, buffer=20, seed=1)))
    assert len({tuple(first), tuple(second), tuple(other), tuple(range(200))}) == 4
    assert all(number < place + 24 for place, number in enumerate(first))


@pytest.mark.parametrize("options", [{}, SHUFFLED])
def test_drop_last_leaves_out_the_short_batch(options):
    loader = mp.Loader(Numbers(10), 4, drop_last=True, **options)
    assert [list(map(len, rest_of_epoch(loader))) for _ in range(2)] == [[4, 4]] * 2


@pytest.mark.parametrize("options", [{}, SHUFFLED, {"drop_last": True}])
@pytest.mark.parametrize("stream", [Numbers(18), Noisy(18), Sharded([7, 11])])
def test_a_resume_from_any_batch_gives_the_same_batches(stream, options):
    loader = mp.Loader(stream, 4, **options)
    states, batches = zip(
        *[(loader.state_dict(), *take(loader, 1)) for _ in range(12)], strict=True
    )
    for step, state in enumerate(states):
        again = mp.Loader(stream, 4, **options)
        again.load_state_dict(state)
        assert take(again, 12 - step) == list(batches[step:])


@pytest.mark.parametrize("options", [{}, SHUFFLED])
@pytest.mark.parametrize("stream", [Noisy(90), ByWorker(90), Sharded([20, 30, 40])])
@pytest.mark.parametrize("workers", [0, 2, 3])
def test_the_epoch_goes_on_alike_from_a_checkpoint_with_any_workers(
    tmp_path, stream, options, workers
):
    loader = mp.Loader(stream, 4, workers=2, **options)
    take(loader, 5)
    save(loader, tmp_path)
    again = resumed(mp.Loader(stream, 4, workers=workers, **options), tmp_path)
    assert rest_of_epoch(again) == rest_of_epoch(loader)


@pytest.mark.parametrize("options", [{}, SHUFFLED])
@pytest.mark.parametrize("steps", [20, 2000])
def test_a_stream_with_a_state_is_not_read_again(steps, options, caplog):
    loader = mp.Loader(Stateful(10**6), 4, seed_samples=False, **options)
    take(loader, steps)
    again = mp.Loader(Stateful(10**6), 4, seed_samples=False, **options)
    again.load_state_dict(loader.state_dict())
    Numbers.reads = 0
    batch = take(again, 1)
    assert Numbers.reads == 9  # This batch, the next one, and a sample to know it by.
    assert (batch, caplog.text) == (take(loader, 1), "")


def test_a_stream_without_a_state_is_replayed_and_says_so(caplog):
    loader, again = (mp.Loader(Numbers(99), 4) for _ in range(2))
    take(loader, 5)
    again.load_state_dict(loader.state_dict())
    assert take(again, 1) == [[20, 21, 22, 23]]
    assert "has no state_dict" in caplog.text
    assert "20 samples are read again" in caplog.text


class Packer(Stateful):
    """Its state leaves out the tokens that are left over from a document."""

    def __iter__(self):
        tokens = []
        for document in super().__iter__():
            tokens += [document] * 7
            while len(tokens) >= 5:
                yield torch.tensor(tokens[:5])
                del tokens[:5]


def test_a_state_that_leaves_something_out_is_noticed_and_not_used(caplog):
    loader, again = (mp.Loader(Packer(50), 2) for _ in range(2))
    take(loader, 4)
    again.load_state_dict(loader.state_dict())
    assert take(again, 5) == take(loader, 5)
    assert "leaves something out" in caplog.text


@pytest.mark.parametrize("stream", [Noisy, Packer])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_resume_in_other_data_is_refused(stream, workers):
    loader, again = mp.Loader(Stateful(50), 2), mp.Loader(stream(50), 2, workers=workers)
    take(loader, 4)
    again.load_state_dict(loader.state_dict())
    with pytest.raises(mp.MismatchError, match="other samples than before"):
        next(again)
    with other_data_allowed():
        next(again)


def test_a_stream_that_begins_differently_each_time_gives_each_sample_once_with_workers(caplog):
    next(mp.Loader(ByWorker(9), 2, workers=2))
    assert not caplog.text
    assert sorted(flat(rest_of_epoch(mp.Loader(Unseeded(200), 4, workers=2)))) == list(range(200))


def test_a_stream_that_begins_differently_each_time_is_refused_in_a_state(tmp_path):
    loader = mp.Loader(Unseeded(200), 4, workers=2)
    with mp.Checkpointer(tmp_path) as saver:
        saver.resume({"data": loader})
        with pytest.raises(mp.MismatchError, match="can't be resumed exactly"):
            next(loader)


def test_a_generator_that_the_state_leaves_out_is_noticed_though_it_seldom_shows():
    class Seldom(Stateful):
        def __init__(self):
            self.count, self.chance = 200, random.Random(0)

        def sample(self, number):
            return number + 1000 * (self.chance.random() < 0.05)

    loader, again = (mp.Loader(Seldom(), 4) for _ in range(2))
    take(loader, 5)
    again.load_state_dict(loader.state_dict())
    assert rest_of_epoch(again) == rest_of_epoch(loader)


def test_a_worker_s_seed_is_one_seed_plus_its_id_as_in_torch():
    class ByBaseSeed(Numbers):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            order = random.Random(worker.seed - worker.id).sample(range(40), 40)
            return iter(order[worker.id :: worker.num_workers])

    assert sorted(flat(rest_of_epoch(mp.Loader(ByBaseSeed(40), 4, workers=2)))) == list(range(40))


def test_a_wrapper_is_not_divided_by_the_shard_of_what_it_wraps():
    class Negating:
        inner = Sharded([3, 3])

        def __getattr__(self, name):
            if name not in ("shard", "num_shards"):
                raise AttributeError(name)
            return getattr(self.inner, name)

        def __iter__(self):
            return (-number for number in range(6))

    assert flat(rest_of_epoch(mp.Loader(Negating(), 2, workers=2))) == list(range(0, -6, -1))


class ShufflingItself(Stateful):
    def __iter__(self):
        self.order = random.sample(range(self.count), self.count)
        return super().__iter__()

    def sample(self, number):
        return self.order[number]


def test_a_stream_that_shuffles_when_it_opens_gets_that_seed_again(caplog):
    loader, again = (mp.Loader(ShufflingItself(40), 4) for _ in range(2))
    before = take(loader, 3)
    again.load_state_dict(loader.state_dict())
    assert sorted(flat(before, rest_of_epoch(again))) == list(range(40))
    assert not caplog.text


def test_a_stream_is_told_each_epoch_and_leaves_the_model_s_generators_alone():
    class Seasonal(Noisy):
        def set_epoch(self, epoch):
            self.given = epoch

    before = torch.get_rng_state(), random.getstate()
    loader = mp.Loader(Seasonal(3), 3, collate=lambda x: torch.tensor(x) + torch.rand(1) / 4)
    assert [list(map(int, batch)) for batch in take(loader, 3)] == [[0, 1, 2], [1, 2], [2]]
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert torch.utils.data.get_worker_info() is None


def test_a_mapped_file_is_not_copied_into_memory(tmp_path):
    class Tokens(Numbers):
        def __iter__(self):
            yield int(self.tokens[0])
            yield int(self.tokens.filename is not None)

    stream = Tokens(2)
    stream.tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=9)
    assert take(mp.Loader(stream, 2), 1) == [[0, 1]]


def test_a_loader_over_a_stream_has_no_length_and_is_true():
    loader = mp.Loader(Numbers(5), 2)
    assert loader
    with pytest.raises(TypeError, match="no length"):
        len(loader)


class Objects(Stateful):
    def sample(self, number):
        return object()


def test_what_cannot_work_is_refused_by_the_first_batch():
    locked = Numbers(5)
    locked.lock = threading.Lock()
    for message, build in {
        "can't be copied": lambda: mp.Loader(locked, 2),
        "is empty": lambda: mp.Loader(Numbers(0), 2),
        "doesn't fill a batch": lambda: mp.Loader(Numbers(1), 2, drop_last=True),
        "a stream has none": lambda: mp.Loader(Numbers(5), 2, sampler=[0]),
        "with shuffle=True": lambda: mp.Loader(Numbers(5), 2, buffer=3),
        "divided is for a stream": lambda: mp.Loader(range(5), 2, divided=True),
        "True, False or None": lambda: mp.Loader(Numbers(5), 2, divided="no"),
        "can't hold a object": lambda: mp.Loader(Objects(2), 2, shuffle=True),
    }.items():
        with pytest.raises(mp.UsageError, match=message):
            next(build())


def test_a_place_in_a_stream_is_no_position_in_a_dataset():
    loaders = [mp.Loader(Numbers(5), 2), mp.Loader(range(5), 2)]
    for loader, other in (loaders, loaders[::-1]):
        with pytest.raises(mp.MismatchError, match="a stream"):
            loader.load_state_dict(other.state_dict())


def test_a_sample_comes_out_of_the_buffer_as_it_went_in():
    sample = {
        "text": "naïve \ud800",
        7: (None, True, 1 << 70, float("inf"), b"\0\xff", [], [1, 2.0], [(1,), {"list": [2]}]),
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(1.5), np.array(["a"])],
        "tensors": [torch.arange(99)[3:9:2], torch.ones(2, 0), torch.tensor(2.0).bfloat16()],
        "more": [torch.tensor([True]), torch.tensor([1j]), np.zeros((0, 2))],
    }
    assert repr(unpack(pack(sample))) == repr(sample)
    assert len(pack(torch.arange(10**5)[:2])) < 99


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    pair: Pair


def test_objects_come_out_of_the_buffer_with_their_classes():
    times = datetime.datetime.now(datetime.UTC), datetime.date.today(), datetime.timedelta(1, 2, 3)
    pair = Pair(types.SimpleNamespace(path=pathlib.Path("a/b")), {http.HTTPStatus.OK.value})
    sample = [Record(pair), times, decimal.Decimal("1.10"), http.HTTPStatus.OK]
    assert repr(unpack(pack(sample))) == repr(sample)
    packed = pack(Record(pair))
    for other in (b"Absent", b"Packer"):  # The second exists, and is no dataclass.
        with pytest.raises(mp.MismatchError, match="no such class"):
            unpack(packed.replace(b"Record", other))


@pytest.mark.parametrize(
    "kind", ["RGB JPEG", "RGBA PNG", "P PNG", "P GIF", "1 PNG", "I;16 PNG", "F TIFF"]
)
def test_an_image_comes_out_of_the_buffer_as_it_went_in(kind):
    mode, suffix = kind.split()
    pixels = np.random.default_rng(0).integers(0, 255, (5, 7, 3), np.uint8)
    image = Image.fromarray(pixels).convert("L" if mode == "I;16" else mode).convert(mode)
    image.save(file := io.BytesIO(), suffix, **({"transparency": 0} if mode == "P" else {}))
    again, image = unpack(pack(Image.open(file))), Image.open(file)
    assert (again.mode, again.size, again.tobytes()) == (image.mode, image.size, image.tobytes())
    assert again.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_samples_that_are_objects_are_told_apart():
    samples = [types.SimpleNamespace(x=torch.tensor(n)) for n in (1, 2)] + [np.int8(1), np.int8(2)]
    assert len(set(map(sample_fingerprint, samples))) == 4


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 7)), min_size=1, max_size=3))
def test_partitions_cover_each_sample_once_through_any_changes_of_the_ranks(changes):
    held = [[Partition(0, (shard, 3))] for shard in range(3)]
    for ranks, extra in changes:
        shares = [Share(rank, ranks, ranks + extra) for rank in range(ranks)]
        held = [[x.cut(cut) for n, cut in s.of(len(held)) for x in held[n]] for s in shares]
    kept = [
        (x.shard[0], n) for partitions in held for x in partitions for n in range(99) if x.keeps(n)
    ]
    assert sorted(kept) == [(shard, n) for shard in range(3) for n in range(99)]


class Points(Stateful):
    def sample(self, number):
        return {"x": torch.randn(4), "y": torch.tensor([float(number % 3)]), "index": number}


class OnAStream(Regress):
    def build_data(self, split):
        return mp.Loader(Points(50), 8, shuffle=split == "train")


def test_a_killed_run_on_a_stream_ends_as_an_undisturbed_one(tmp_path):
    evaluation = mp.Evaluation(every_steps=5, samples=19)
    experiment = mp.Experiment(OnAStream(), 20, save=mp.Every(3), eval=evaluation)
    train(experiment, tmp_path / "whole")
    train_until_crash(experiment, tmp_path / "killed", 11)
    train(experiment, tmp_path / "killed")
    assert differences(tmp_path / "whole", tmp_path / "killed") == []
    assert mp.checkpoints(tmp_path / "killed/train")[-1].scores["eval_dev/total_samples"] == 19
