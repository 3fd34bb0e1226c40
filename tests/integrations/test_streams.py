"""A Loader over the streams of `datasets` and litdata, on local files."""

import dataclasses
import functools
import itertools
import json
import random
import types

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from PIL import Image

import milepost as mp
from milepost.data.adapter import ResumableLoader
from tests.data.streams import flat, rest_of_epoch, resumed, save, take
from tests.data.test_streams_on_ranks import go_on, read_epochs, with_messages
from tests.ranks import run_ranks
from tests.support import differences, train, train_until_crash
from tests.tasks import Regress

BLOCK, TOKENS = 4, 720
SHUFFLED = {"shuffle": True, "buffer": 10}
packed_documents = []


def pack(documents):
    """Each token is another number, and three documents always fill whole blocks."""
    packed_documents.extend(documents["tokens"])
    tokens = [token for document in documents["tokens"] for token in document]
    return {"block": [tokens[at : at + BLOCK] for at in range(0, len(tokens), BLOCK)]}


def first_tokens(samples):
    return torch.tensor([int(sample["block"][0]) for sample in samples])


@pytest.fixture(scope="module")
def documents(request, tmp_path_factory):
    kind = getattr(request, "param", "json")
    folder, tokens = tmp_path_factory.mktemp("documents"), iter(range(TOKENS))
    for number, count in enumerate((5, 20, 10, 15, 10)):
        rows = [{"tokens": [next(tokens) for _ in range(size)]} for size in (3, 7, 2) * count]
        if kind == "json":
            (folder / f"{number}.json").write_text("\n".join(map(json.dumps, rows)))
        else:
            datasets.Dataset.from_list(rows).to_parquet(folder / f"{number}.parquet")
    files = sorted(map(str, folder.iterdir()))
    return datasets.load_dataset(
        kind, data_files=files, split="train", streaming=True, cache_dir=folder / "cache"
    )


@pytest.fixture(scope="module")
def blocks(documents):
    return documents.map(pack, batched=True, batch_size=6, remove_columns=["tokens"])


@pytest.fixture(scope="module")
def of_litdata(tmp_path_factory):
    import litdata  # Not at the top, where every rank of the other tests would import it.

    folder = str(tmp_path_factory.mktemp("chunks"))
    cache = litdata.streaming.Cache(folder, chunk_size=13)
    for index in range(TOKENS // BLOCK):
        cache[index] = {"block": np.arange(index * BLOCK, (index + 1) * BLOCK)}
    cache.done()
    cache.merge()
    return functools.partial(litdata.StreamingDataset, folder)


EACH_ONCE = list(range(0, TOKENS, BLOCK))


def assert_resumes(stream, folder, steps=(1, 7, 29, 33), **options):
    def build():
        return mp.Loader(stream, 6, **{"collate": first_tokens} | options)

    expected = take(build(), 45)
    for step in steps:
        take(loader := build(), step)
        save(loader, folder / str(step))
        assert take(resumed(build(), folder / str(step)), 45 - step) == expected[step:]
    return expected


@pytest.mark.parametrize("options", [{}, SHUFFLED, SHUFFLED | {"workers": 2}])
@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("documents", ["json", "parquet"], indirect=True)
def test_packed_blocks_resume_exactly(blocks, tmp_path, options, as_tensors, caplog, capfd):
    stream = blocks.with_format("torch") if as_tensors else blocks
    batches = assert_resumes(stream, tmp_path, **options)
    assert sorted(flat(batches[:30])) == EACH_ONCE
    assert "read again" not in caplog.text + capfd.readouterr().err


def test_a_resume_packs_only_the_documents_that_it_needs(blocks):
    loader, again = (mp.Loader(blocks, 6, collate=first_tokens, **SHUFFLED) for _ in range(2))
    take(loader, 22)
    again.load_state_dict(loader.state_dict())
    packed_documents.clear()
    next(again)
    assert 0 < len(packed_documents) <= 24
    assert packed_documents[0][0] >= 22 * 6 * BLOCK


def mask(batch):
    return {"block": [[b[0] + 1000 * (random.random() < 0.2), *b[1:]] for b in batch["block"]]}


def test_randomness_in_a_batched_map_comes_out_the_same(blocks, tmp_path, caplog):
    assert_resumes(blocks.map(mask, batched=True, batch_size=40), tmp_path)
    assert not caplog.text


@pytest.mark.parametrize("is_also_by_sample", [False, True])
def test_randomness_that_a_resume_cannot_repeat_is_replayed(blocks, tmp_path, is_also_by_sample):
    stream = blocks.map(mask, batched=True, batch_size=12)
    if is_also_by_sample:
        stream = stream.map(lambda _: {"other": random.random() < 0.01})
    assert_resumes(stream, tmp_path, steps=range(1, 9))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_in_a_map_s_closure_resumes(blocks, tmp_path, workers):
    def build():
        own = np.random.default_rng()
        noisy = blocks.map(lambda x: {"block": [x["block"][0] + 1000 * (own.random() < 0.1)]})
        return mp.Loader(noisy, 6, collate=first_tokens, workers=workers)

    before = take(loader := build(), 7)
    save(loader, tmp_path)
    after = take(loader, 53)
    assert take(resumed(build(), tmp_path), 53) == after
    assert sorted(flat(before, after[:23])) != sorted(flat(after[23:]))


def test_a_split_by_index_is_the_same_with_workers(blocks):
    held_out = blocks.filter(lambda _, index: index % 7 == 0, with_indices=True)
    loader = mp.Loader(held_out, 6, collate=first_tokens, workers=2)
    assert flat(rest_of_epoch(loader)) == EACH_ONCE[::7]


def test_a_stream_s_own_shuffle_is_replayed_or_without_a_seed_refused(blocks, tmp_path, caplog):
    assert_resumes(blocks.shuffle(seed=1, buffer_size=9), tmp_path, steps=[7, 33])
    assert "leaves out its shuffle buffer" in caplog.text
    assert "not exact" not in caplog.text
    with pytest.raises(mp.UsageError, match="shuffled without a seed"):
        mp.Loader(blocks.shuffle(buffer_size=9), 6)


def test_a_split_by_take_and_skip_is_the_same_with_workers(blocks):
    parts = [blocks.take(30), blocks.skip(30)]
    loaders = [mp.Loader(x, 6, collate=first_tokens, workers=n + 2) for n, x in enumerate(parts)]
    assert flat(*map(rest_of_epoch, loaders)) == EACH_ONCE


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, inner, rounds=1):
        self.inner, self.rounds = inner, rounds

    def __iter__(self):
        for _ in range(self.rounds):
            is_empty = True
            for sample in self.inner:
                is_empty = False
                yield sample
            assert not is_empty, "An endless loop would hang here."


class Forwarding(torch.utils.data.IterableDataset):
    """Endless, with its stream in an object of settings."""

    def __init__(self, inner):
        self.settings = types.SimpleNamespace(inner=inner)

    def __iter__(self):
        while True:
            yield from self.settings.inner

    def state_dict(self):
        return self.settings.inner.state_dict()

    def load_state_dict(self, state):
        self.settings.inner.load_state_dict(state)


class Sharding(Forwarding):
    @property
    def num_shards(self):
        return self.settings.inner.num_shards

    def shard(self, num_shards, index):
        return Sharding(self.settings.inner.shard(num_shards, index))


@pytest.mark.parametrize("wrap", [Wrapper, Forwarding, Sharding])
def test_a_wrapped_split_is_the_same_with_workers(blocks, wrap):
    loader = mp.Loader(wrap(blocks.skip(30)), 6, collate=first_tokens, workers=2)
    assert flat(take(loader, 25)) == EACH_ONCE[30:]


@pytest.mark.parametrize("wrap", [Forwarding, Sharding])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_loop_begins_its_next_pass_at_the_beginning(
    blocks, tmp_path, wrap, workers, caplog, capfd
):
    assert_resumes(wrap(blocks), tmp_path, steps=[7, 30], workers=workers)
    assert "read again" not in caplog.text + capfd.readouterr().err


@dataclasses.dataclass(frozen=True)
class OnALoop(Regress):
    def build_data(self, split):
        rows = {"x": torch.arange(24.0).view(6, 1, 4) / 9, "y": torch.ones(6, 1, 1)}
        return Forwarding(
            datasets.Dataset.from_dict(rows).to_iterable_dataset().with_format("torch")
        )

    def loss(self, model, batch):
        return model(batch["x"]).square().mean()


def test_a_trainer_resumes_a_loop_over_a_stream_without_a_loader(tmp_path):
    experiment = mp.Experiment(OnALoop(), 30, save=mp.Every(11))
    train(experiment, tmp_path / "whole")
    train_until_crash(experiment, tmp_path / "killed", 13)
    train(experiment, tmp_path / "killed")
    assert differences(tmp_path / "whole", tmp_path / "killed") == []


def test_a_wrapped_stream_s_own_shuffle_is_replayed(blocks, caplog):
    mp.Loader(Forwarding(blocks.shuffle(seed=1, buffer_size=9)), 6)
    assert "leaves out its shuffle buffer" in caplog.text


def test_a_split_by_node_is_refused_only_where_it_would_move_the_held_out_samples(blocks):
    with pytest.raises(mp.UsageError, match="held-out samples would be trained on"):
        mp.Loader(split_dataset_by_node(blocks.skip(30), 0, 5), 6)
    mp.Loader(split_dataset_by_node(blocks, 0, 5).skip(3), 6)
    by_sample = mp.Loader(split_dataset_by_node(blocks.skip(30), 0, 2), 6, collate=first_tokens)
    assert flat(rest_of_epoch(by_sample)) == EACH_ONCE[30::2]


@pytest.mark.parametrize("count", [1, 2])
def test_a_loop_over_fewer_files_than_workers_leaves_no_worker_without_samples(blocks, count):
    files = blocks.shard(6 - count, 0)
    assert files.num_shards == count
    loader = mp.Loader(Wrapper(files, 2), 6, collate=first_tokens, workers=3)
    assert sorted(flat(rest_of_epoch(loader))) == sorted(first_tokens(files).tolist() * 2)


def assert_goes_on_with_other_ranks(stream, folder):
    cases = [(stream, {"collate": first_tokens} | x) for x in ({}, SHUFFLED | {"workers": 2})]
    results = [
        result
        for size, batches in ((2, 7), (3, 6), (2, None))
        for result in run_ranks(size, go_on, cases, folder, batches)
    ]
    for batches in zip(*results, strict=True):
        assert sorted(flat(*batches)) == EACH_ONCE


def test_packed_blocks_go_on_with_other_ranks(blocks, tmp_path):
    assert_goes_on_with_other_ranks(blocks, tmp_path)


def read_own_share(blocks):
    own = split_dataset_by_node(blocks, torch.distributed.get_rank(), 2)
    return read_epochs([(own, {"collate": first_tokens, "workers": 2})])[0]


def test_a_stream_that_is_split_by_node_is_not_divided_again(blocks):
    by_rank, messages = zip(*run_ranks(2, with_messages, read_own_share, blocks), strict=True)
    for epoch in zip(*by_rank, strict=True):
        assert sorted(flat(*epoch)) == EACH_ONCE
    assert "divided" not in messages[0]


def go_on_with_split_streams(blocks, folder, batches):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def split(stream):
        return split_dataset_by_node(stream, rank, ranks) if ranks > 1 else stream

    rows = datasets.Dataset.from_dict({"block": [[first] for first in EACH_ONCE]})
    by_file, options = split(rows.to_iterable_dataset(6)), {"collate": first_tokens}
    cases = [(split(blocks), {}), (by_file, SHUFFLED | {"workers": 2}), (Wrapper(by_file), {})]
    return go_on([(stream, options | more) for stream, more in cases], folder, batches)


@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 2, 2)])
def test_a_stream_that_is_split_by_node_goes_on_with_other_ranks(blocks, tmp_path, sizes):
    results = [
        result
        for size, batches in zip(sizes, (7, 6, None), strict=True)
        for result in run_ranks(size, go_on_with_split_streams, blocks, tmp_path, batches)
    ]
    for batches in zip(*results, strict=True):
        assert sorted(flat(*batches)) == EACH_ONCE


class Building(torch.utils.data.IterableDataset):
    """Builds its stream only when it is read."""

    def __init__(self, build):
        self.build = build

    def __iter__(self):
        yield from self.build()


class BuildingShards(Building):
    num_shards = 5

    def shard(self, num_shards, index):
        return Building(lambda: self.build().shard(num_shards, index))


def test_samples_that_are_held_out_in_iter_are_the_same_with_workers(blocks):
    for stream, expected in [
        (Building(lambda: blocks.skip(30)), EACH_ONCE[30:]),
        (Building(lambda: blocks.take(30)), EACH_ONCE[:30]),
        (Building(lambda: itertools.islice(blocks, 30, None)), EACH_ONCE[30:]),
        (Building(lambda: itertools.islice(blocks, 120)), EACH_ONCE[:120]),
        (BuildingShards(lambda: blocks.skip(30)), EACH_ONCE[30:]),
        (Building(lambda: Wrapper(blocks.shard(5, 0))), EACH_ONCE[:15]),
    ]:
        loader = mp.Loader(stream, 6, collate=first_tokens, workers=2)
        assert flat(rest_of_epoch(loader)) == expected


def test_a_split_by_node_that_would_leak_is_refused_in_iter_too(blocks):
    stream = Building(lambda: split_dataset_by_node(blocks.skip(30), 0, 5))
    with pytest.raises(mp.UsageError, match="held-out samples would be trained on"):
        next(mp.Loader(stream, 6, collate=first_tokens, workers=2))


def test_decoded_images_are_shuffled_and_resume(tmp_path):
    rows = {"image": [Image.new("RGB", (3, 2), (shade, 0, 0)) for shade in range(40)]}

    def shades(samples):
        return torch.tensor([sample["image"].getpixel((0, 0))[0] for sample in samples])

    stream = datasets.Dataset.from_dict(rows).to_iterable_dataset(2)
    batches = assert_resumes(stream, tmp_path, [3], collate=shades, **SHUFFLED)
    assert sorted(flat(batches[:7])) == list(range(40))


def test_litdata_cannot_be_declared_divided(of_litdata):
    with pytest.raises(mp.UsageError, match="always divides"):
        next(mp.Loader(of_litdata(), 6, divided=True))


@pytest.mark.parametrize("options", [{}, SHUFFLED | {"workers": 2}])
@pytest.mark.parametrize("shuffle", [False, True])
def test_litdata_resumes_exactly(of_litdata, tmp_path, options, shuffle, caplog, capfd):
    batches = assert_resumes(of_litdata(shuffle=shuffle), tmp_path, **options)
    assert sorted(flat(batches[:30])) == EACH_ONCE
    assert (batches[:15] != batches[30:]) == bool(shuffle or options)
    assert "read again" not in caplog.text + capfd.readouterr().err


def test_litdata_goes_on_with_other_ranks(of_litdata, tmp_path):
    assert_goes_on_with_other_ranks(of_litdata(shuffle=True), tmp_path)


def test_the_adapter_applies_a_streams_saved_state_to_one_pass_only():
    def adapted():
        rows = datasets.Dataset.from_dict({"i": [0, 1, 2]})
        return ResumableLoader(rows.to_iterable_dataset())

    first, second = adapted(), adapted()
    next(iter(first))
    second.resume_at(first.position(), 1)
    assert [[row["i"] for row in second] for _ in range(2)] == [[1, 2], [0, 1, 2]]
