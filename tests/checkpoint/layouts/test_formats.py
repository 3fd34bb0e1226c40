"""Files that torch and safetensors write, read by the store's own loader."""

import argparse
import json
import os
import pickle
import zipfile
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing._internal.two_tensor import TwoTensor

import milepost as mp
from milepost.storage.local_files import LocalReader
from tests.checkpoint.support import assert_same
from tests.ranks import run_ranks
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")


def write_shards(weights, path):
    path.mkdir()
    shard_of = {key: f"{number % 2}.safetensors" for number, key in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in weights.items() if shard_of[k] == shard}, path / shard)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def write_dcp(weights, path, **options):
    writer = dcp.FileSystemWriter(path, sync_files=False, **options)
    dcp.save({"model": weights}, storage_writer=writer, no_dist=True)


WRITERS = {
    "zip.pt": torch.save,
    "protocol_5.pt": lambda weights, path: torch.save(weights, path, pickle_protocol=5),
    "old.pt": lambda w, path: torch.save(w, path, _use_new_zipfile_serialization=False),
    "w.safetensors": save_file,
    "shards": write_shards,
    "dcp": write_dcp,
    "dcp_safetensors": lambda weights, path: write_dcp(
        weights, path, serialization_format=SerializationFormat.SAFETENSORS
    ),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]


def written(kind, weights, folder):
    if "pt" not in kind:
        weights = {k: v.clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
    WRITERS[kind](weights, folder / kind)
    return folder / kind


@st.composite
def tensors(draw):
    """Also views: transposed, with gaps, at an offset, and expanded."""
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = torch.randint(100, shape, generator=generator).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[
        tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    ]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


WEIGHTS = st.dictionaries(st.sampled_from(["a", "b.c", "0.weight", "é"]), tensors(), min_size=1)
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(max_size=5)),
    *(st.binary(max_size=5), st.complex_numbers(allow_nan=False), st.frozensets(st.integers())),
    st.sampled_from([torch.bfloat16, torch.device("cpu"), torch.Size([2]), Path("a/b"), range(3)]),
    st.sampled_from([np.float32(2), np.arange(6).reshape(2, 3).T, Counter([1]), deque([1], 4)]),
    tensors(),
)
KEYS = st.one_of(st.integers(), st.text(max_size=3), st.tuples(st.integers()))
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3), st.tuples(inner, inner)),
        *(st.dictionaries(KEYS, inner, max_size=3), st.dictionaries(KEYS, inner).map(OrderedDict)),
    ),
    max_leaves=8,
)


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=25)
@given(weights=WEIGHTS)
def test_any_weights_come_back_as_they_were_saved(tmp_path_factory, kind, weights):
    checkpoint = mp.Checkpoint(written(kind, weights, tmp_path_factory.mktemp("w")))
    checkpoint.verify()
    torch.testing.assert_close(checkpoint.load("model")["model"], weights, rtol=0, atol=0)


@settings(max_examples=100)
@given(value=VALUES, protocol=st.sampled_from([2, 4, 5]))
def test_any_plain_value_comes_back_as_it_was_saved(tmp_path_factory, value, protocol):
    file = tmp_path_factory.mktemp("v") / "v.pt"
    torch.save({"extra": [value]}, file, pickle_protocol=protocol)
    assert_same(mp.Checkpoint(file).load("extra")["extra"], [value])


def network():
    layers = nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5), nn.Linear(7, 7), nn.Linear(7, 7)
    layers[3].weight = layers[2].weight
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def files_of(path):
    return sorted(path.iterdir()) if path.is_dir() else [path]


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=60)
@given(random=st.randoms(use_true_random=True), is_cut=st.booleans())
def test_a_cut_file_is_refused_and_a_garbled_one_never_crashes(
    tmp_path_factory, kind, random, is_cut
):
    path = written(kind, nn.Linear(2, 2).state_dict(), tmp_path_factory.mktemp("w"))
    file = random.choice(files_of(path))
    data = bytearray(file.read_bytes())
    for _ in range(0 if is_cut else random.randint(1, 4)):
        data[random.randrange(len(data))] = random.randrange(256)
    file.write_bytes(data[: random.randrange(len(data))] if is_cut else data)
    try:
        checkpoint = mp.Checkpoint(path)
        checkpoint.load()
        checkpoint.restore({"model": nn.Linear(2, 2)})
    except mp.MilepostError as error:
        assert path.name in str(error)
    else:
        assert not is_cut


@settings(max_examples=200)
@given(random=st.randoms(use_true_random=True))
def test_a_garbled_pickle_with_a_right_checksum_never_crashes(tmp_path_factory, random):
    folder, model = tmp_path_factory.mktemp("w"), nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters())
    extra = [np.ones(2), argparse.Namespace(a={1}), torch.eye(2).to_sparse(), deque([1], 2)]
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "extra": extra}
    torch.save(state, folder / "whole.pt")
    with zipfile.ZipFile(folder / "whole.pt") as old, zipfile.ZipFile(folder / "w.pt", "w") as new:
        for name in old.namelist():
            data = bytearray(old.read(name))
            if name.endswith(".pkl"):
                data[random.randrange(len(data))] = random.choice(data)
            new.writestr(name, data)
    try:
        checkpoint = mp.Checkpoint(folder / "w.pt")
        checkpoint.load()
        checkpoint.restore({"model": model, "optimizer": optimizer})
    except mp.MilepostError as error:
        assert "w.pt" in str(error)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@dataclass
class Settings:
    width: int
    activation: type


@pytest.mark.parametrize("kind", ["zip.pt", "old.pt", "dcp"])
def test_objects_are_never_built_but_made_plain_or_left_out_by_name(tmp_path, kind, capsys):
    loop = []
    loop.append(loop)
    extra = {
        "trap": Trap(tmp_path / "sprung"),
        "settings": Settings(3, nn.ReLU),
        "hydra": (OmegaConf.create({"a": [1, {"b": 2}]}),),
        "teacher": (nn.Linear(1, 1), loop),
    }
    state = {"model": {"w": torch.ones(1)}, "extra": extra, "step": 4}
    if kind == "dcp":
        dcp.save(state, checkpoint_id=tmp_path / kind, no_dist=True)
    else:
        WRITERS[kind](state, tmp_path / kind)
    assert command("convert", tmp_path / kind, tmp_path / "out") == 0
    assert mp.checkpoints(tmp_path / "out")[0].load("extra")["extra"] == {
        "settings": {"width": 3},
        "hydra": ({"a": [1, {"b": 2}]},),
        "teacher": (None, [None]),
    }
    printed = capsys.readouterr().out
    assert "Left out: extra.trap (posix.mkdir)" in printed
    assert "Left out: extra.settings.activation (torch.nn.modules.activation.ReLU)" in printed
    assert "Kept as plain data: extra.settings (" in printed
    assert not (tmp_path / "sprung").exists()


def test_a_distributed_checkpoints_metadata_is_not_run_either(tmp_path):
    write_dcp({"w": torch.ones(1)}, tmp_path / "dcp")
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(mp.DamagedError, match=r"\.metadata can't be read"):
        mp.Checkpoint(tmp_path / "dcp")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("saved", "rest"),
    [
        (lambda weights: weights | {"step": 3}, {"step": 3}),
        (lambda weights: {"model": {"width": 2}, "net": weights}, {"model": {"width": 2}}),
        (lambda weights: {"state_dict": {"model": weights}, "epoch": 1}, {"epoch": 1}),
    ],
)
def test_the_weights_are_found_wherever_scripts_usually_put_them(tmp_path, saved, rest):
    torch.save(saved({"w": torch.ones(2)}), tmp_path / "w.pt")
    loaded = mp.Checkpoint(tmp_path / "w.pt").load("model", "values")
    assert_same(loaded, {"model": {"w": torch.ones(2)}, "values": rest})


def doubling(levels):
    value = [1]
    for _ in range(levels):
        value = [value, value]
    return {"extra": value}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: file.touch(), "cut short"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
        (lambda file: file.write_bytes(pickle.dumps({"w": 1})), "a plain pickle"),
        (lambda file: torch.save(torch.ones(2), file), "no dict but a Tensor"),
        (lambda file: torch.jit.script(nn.Linear(1, 1)).save(file), "TorchScript"),
        (lambda file: torch.save(doubling(40), file), "can't be read"),
        (lambda file: None, "doesn't exist"),
    ],
)
def test_an_odd_file_gets_an_error_that_says_what_it_is(tmp_path, write, message):
    write(tmp_path / "w.pt")
    with pytest.raises(mp.UsageError, match=rf"w\.pt.*{message}"):
        mp.Checkpoint(tmp_path / "w.pt")


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_large", [False, True])
def test_weights_are_restored_with_their_ties_and_cast(
    tmp_path, monkeypatch, kind, dtype, is_large
):
    if is_large:
        monkeypatch.setattr("milepost.checkpoint.load.restoration._ALL_OR_NOTHING_BYTES", 0)
    source, model = network(), network().to(dtype)
    mp.Checkpoint(written(kind, source.state_dict(), tmp_path)).restore({"model": model})
    torch.testing.assert_close(model.state_dict(), source.to(dtype).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_misfit_is_reported_as_for_the_stores_own_and_changes_nothing(tmp_path, kind):
    weights = network().state_dict() | {"0.bias": torch.ones(4), "3.weight": torch.ones(7, 7)}
    model = network()
    before = model[1].weight.data.fill_(3).clone()
    with pytest.raises(mp.MismatchError) as raised:
        mp.Checkpoint(written(kind, weights, tmp_path)).restore({"model": model})
    assert "model.0.bias is [4] there and [5] here" in str(raised.value)
    assert "separate there and tied here" in str(raised.value)
    assert torch.equal(model[1].weight, before)


def test_sparse_tensors_subclasses_and_old_versions_of_modules_load(tmp_path):
    def build(scale):
        model = nn.Sequential(nn.BatchNorm1d(2))
        model.register_buffer("sparse", torch.eye(2).to_sparse() * scale)
        model.register_buffer("pair", TwoTensor(torch.ones(2) * scale, torch.ones(2) + scale))
        return model

    weights, model = build(3).state_dict(), build(1)
    del weights["0.num_batches_tracked"]
    weights._metadata["0"]["version"] = 1
    torch.save(weights, tmp_path / "w.pt")
    mp.Checkpoint(tmp_path / "w.pt").restore({"model": model})
    assert model.sparse.sum() == 6 and model.pair.b.tolist() == [4, 4]


@pytest.mark.parametrize("kind", ["zip.pt", "dcp"])
def test_restoring_the_weights_neither_reads_nor_holds_the_rest(tmp_path, monkeypatch, kind):
    state = {"model": nn.Linear(2, 2).state_dict(), "other": {"large": torch.zeros(16 << 20)}}
    if kind == "dcp":
        dcp.save(state, checkpoint_id=tmp_path / kind, no_dist=True)
    else:
        torch.save(state, tmp_path / kind)
    sizes, read = [], LocalReader.read_into
    monkeypatch.setattr(LocalReader, "read_into", lambda *a: sizes.append(len(a[2])) or read(*a))
    mp.Checkpoint(tmp_path / kind).restore({"model": nn.Linear(2, 2)})
    assert 0 < sum(sizes) < 20 << 20


def test_a_file_that_is_replaced_after_it_was_opened_is_not_mixed_up(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "w.pt")
    checkpoint = mp.Checkpoint(tmp_path / "w.pt")
    torch.save({"v": torch.zeros(300), "w": torch.ones(3)}, tmp_path / "w.pt")
    with pytest.raises(mp.VanishedError):
        checkpoint.load()


def sharded(seed, axis=0):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5))
    fully_shard(model, shard_placement_fn=lambda p: Shard(axis if p.ndim > 1 else 0))
    return model, torch.optim.AdamW(model.parameters())


def stepped(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 4)).square().sum().backward()
    optimizer.step()
    return {key: value.full_tensor() for key, value in model.state_dict().items()}


def save_and_restore_in_shards(folder):
    model, optimizer = sharded(1)
    whole = stepped(model, optimizer)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=folder / "dcp")
    if torch.distributed.get_rank() == 0:
        torch.save({k: v.t().contiguous().t().double() for k, v in whole.items()}, folder / "w.pt")
        save_file(whole, folder / "w.safetensors")
    torch.distributed.barrier()
    for name in ("w.pt", "w.safetensors"):
        other, _ = sharded(2, axis=1)
        mp.Checkpoint(folder / name).restore({"model": other})
        assert_same({k: v.full_tensor() for k, v in other.state_dict().items()}, whole)
    other, its_optimizer = sharded(2, axis=1)
    mp.Checkpoint(folder / "dcp").restore({"model": other, "optimizer": its_optimizer})
    assert_same(stepped(other, its_optimizer), stepped(model, optimizer))
    return whole


def test_sources_shard_into_dtensors_and_shards_join_again(tmp_path):
    whole, _ = run_ranks(2, save_and_restore_in_shards, tmp_path)
    assert_same(mp.Checkpoint(tmp_path / "dcp").load("model")["model"], whole)
    (tmp_path / "dcp/__1_0.distcp").unlink()
    with pytest.raises(mp.DamagedError, match=r"__1_0\.distcp.*isn't there"):
        mp.Checkpoint(tmp_path / "dcp")
