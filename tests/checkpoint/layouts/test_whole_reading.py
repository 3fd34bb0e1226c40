"""Every tensor of another tool's file arrives or is named, and an ambiguity is refused."""

import gzip
import json
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import milepost as mp
from tests.checkpoint.support import assert_same
from tests.support import command

NET, HEAD = nn.Linear(3, 3).state_dict(), nn.Linear(3, 7).state_dict()
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


def opened(folder, content):
    torch.save(content, folder / "w.pt")
    return mp.Checkpoint(folder / "w.pt")


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ({"model": {"net": NET, "head": HEAD}, "step": 5}, {"head": HEAD}),
        ({"state_dict": {"model": NET, "optim": HEAD, "step": 5}, "x": 1}, {"optimizer": HEAD}),
        (
            {"model": {"net": NET, "head": HEAD}, "head": NET, "step": 5},
            {"head": NET, "model_head": HEAD},
        ),
    ],
)
def test_what_stands_beside_nested_weights_is_converted_too(tmp_path, content, parts):
    assert command("convert", opened(tmp_path, content).path, tmp_path / "out") == 0
    (made,) = mp.checkpoints(tmp_path / "out")
    assert made.step == 5
    torch.testing.assert_close(made.load("model", *parts), {"model": NET} | parts, rtol=0, atol=0)


@pytest.mark.parametrize(
    "content",
    [
        {"generator": NET},
        {"params": NET, "loss": torch.tensor(0.5), "rng": {"cpu": torch.get_rng_state()}},
        {"run": {"weights": NET}, "adam": {"state": {0: HEAD}, "param_groups": []}},
        {"model": NET, "state_dict": NET},
    ],
)
def test_the_only_weights_are_the_model_under_any_key(tmp_path, content):
    checkpoint, model = opened(tmp_path, content), nn.Linear(3, 3)
    checkpoint.restore({"model": model})
    assert_same(model.state_dict(), NET)
    assert next(iter(content)) in checkpoint.parts


@pytest.mark.parametrize(
    ("first", "second"), [("generator", "critic"), ("state_dict", "net"), ("model", "state_dict")]
)
def test_of_two_models_neither_is_taken_for_the_model(tmp_path, first, second):
    checkpoint = opened(tmp_path, {first: NET, second: nn.Linear(3, 3).state_dict()})
    with pytest.raises(mp.MilepostError, match=f"{first}.*{second}|{second}.*{first}"):
        checkpoint.restore({"model": nn.Linear(3, 3)})
    checkpoint.restore({second: nn.Linear(3, 3)})


def test_an_average_is_not_taken_for_a_model_that_was_pickled_whole(tmp_path):
    assert "model" not in opened(tmp_path, {"model": nn.Linear(3, 3), "ema": NET}).parts


def test_of_two_optimizers_neither_is_taken_for_the_optimizer(tmp_path):
    state = torch.optim.SGD(nn.Linear(1, 1).parameters()).state_dict()
    assert "optimizer" not in opened(tmp_path, {"net": NET, "optim": state, "opt": state}).parts
    assert "optimizer" in opened(tmp_path, {"net": NET, "optim": state, "opt": {"lr": 1}}).parts


def test_a_secret_among_the_settings_is_not_converted(tmp_path):
    settings, texts = {"hub_token": "Zq81kPw03mVx", "lr": 0.1}, ["password=Hunter2000"]
    source = opened(tmp_path, {"model": NET, "hyper_parameters": settings, "texts": texts})
    assert command("convert", source.path, tmp_path / "out", "--step", 1) == 0
    loaded = mp.checkpoints(tmp_path / "out")[0].load("hyper_parameters", "texts")
    assert loaded == {"hyper_parameters": {"hub_token": "***", "lr": 0.1}, "texts": texts}


def test_tensors_that_do_not_arrive_are_named(tmp_path, capsys):
    source, weight = tmp_path / "source", nn.Parameter(torch.ones(2))
    (source / "2_Dense").mkdir(parents=True)
    weight.mask = torch.zeros(2)
    torch.save({"w": weight, "unlisted": torch.ones(1)}, source / "1.bin")
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"w": "1.bin"}}))
    save_file(HEAD, source / "value_head.safetensors")
    save_file(HEAD, source / "2_Dense/model.safetensors")
    assert command("convert", source, tmp_path / "out", "--step", 1) == 0
    printed = capsys.readouterr().out
    for name in ("value_head.safetensors", "2_Dense"):
        assert f"Left out: what is in {source / name} (" in printed
    for what in ("the attribute mask", "the key unlisted"):
        assert f"Left out: {what} in {source / '1.bin'} (" in printed


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("pytorch_model.bin", NET | {"bias": NET["bias"] + torch.tensor([0, 0, 1e-3])}),
        ("pytorch_model.bin", NET | {"head": HEAD["weight"]}),
        ("adapter_model.bin", {"lora_A.weight": HEAD["weight"]}),
    ],
    ids=["stale", "grown", "adapter"],
)
def test_a_folder_with_two_sets_of_weights_is_refused_until_one_is_named(tmp_path, name, weights):
    save_file(NET, tmp_path / "model.safetensors")
    torch.save(weights, tmp_path / name)
    with pytest.raises(mp.UsageError, match=rf"both model\.safetensors and {name}"):
        mp.Checkpoint(tmp_path)
    assert_same(mp.Checkpoint(tmp_path / name).load("model")["model"], weights)


@pytest.mark.parametrize("other", ["same", "more precise", "pointer", "index alone"])
def test_a_folder_with_one_model_in_two_formats_is_read(tmp_path, other):
    full = NET | {"odd": torch.tensor([float("nan")])}
    weights = {k: v.bfloat16() if other == "more precise" else v for k, v in full.items()}
    save_file(weights, tmp_path / "model.safetensors")
    if other == "pointer":
        (tmp_path / "pytorch_model.bin").write_text(LFS_POINTER)
    elif other == "index alone":
        (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"bias": "1.bin"}}')
    else:
        extra = {"tied": full["weight"], "position_ids": torch.arange(3)}
        torch.save(full | extra, tmp_path / "pytorch_model.bin")
    loaded = mp.Checkpoint(tmp_path).load("model")["model"]
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0, equal_nan=True)


def test_a_file_from_python_2_with_numpy_values_is_read(tmp_path):
    def text(data):
        return b"U" + bytes([len(data)]) + data

    dtype = b"cnumpy\ndtype\nU\2f8K\0K\1\x87R(K\3U\1<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    scalar = b"cnumpy.core.multiarray\nscalar\n%b%b\x86R"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
    array += b"(K\1K\2\x85%b\x89%btb" % (dtype, text(struct.pack("<2d", 0.1, 2)))
    tensor = b"ctorch._utils\n_rebuild_tensor\n((U\7storagectorch\nFloatStorage\nU\0017U\3cpu"
    tensor += b"\x8a\1\1NtQK\0K\1\x85K\1\x85tR"
    items = {
        b"state_dict": b"ccollections\nOrderedDict\n]](U\1w%bea\x85R" % tensor,
        b"best": scalar % (dtype, text(struct.pack("<d", 76.13))),
        b"whole": scalar % (dtype, text(struct.pack("<d", 2))),  # Its bytes are also valid text.
        b"losses": array,
        b"name": text("café".encode()),
    }
    heads = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    (tmp_path / "w.pth").write_bytes(
        b"".join(pickle.dumps(head, 2) for head in heads)
        + b"\x80\2}(%bu." % b"".join(text(key) + value for key, value in items.items())
        + pickle.dumps(["7"], 2)
        + struct.pack("<Qf", 1, 1.5)
    )
    loaded = mp.Checkpoint(tmp_path / "w.pth").load("model", "values")
    stock = torch.load(tmp_path / "w.pth", weights_only=False, encoding="latin1")
    assert_same(loaded["model"], stock.pop("state_dict"))
    assert_same(loaded["values"], stock | {"name": "café"})
    assert loaded["values"]["best"] == 76.13


def write_keras(file):
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("metadata.json", "config.json", "model.weights.h5"):
            archive.writestr(name, "{}")


def write_tar(file):
    with tarfile.open(file, "w") as archive:
        archive.addfile(tarfile.TarInfo("model_weights.ckpt"))


def write_program(file):
    torch.export.save(torch.export.export(nn.Linear(1, 1), (torch.ones(1),)), file)


@pytest.mark.parametrize(
    ("name", "write", "kind"),
    [
        ("a.keras", write_keras, "Keras model"),
        ("a.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("a.onnx", b"\x08\x0a\x12\x07pytorch", "ONNX"),
        ("a.npz", lambda file: np.savez_compressed(file, w=np.ones(2)), ".npz"),
        ("a.npy", lambda file: np.save(file, np.ones(2)), ".npy"),
        ("a.gguf", b"GGUF\3\0\0\0", "GGUF"),
        ("a.pt2", write_program, "torch.export"),
        ("a.msgpack", b"\x81\xa6params\x80", "msgpack"),
        ("a.pt", gzip.compress(b"weights", mtime=0), "compressed"),
        ("a.nemo", write_tar, "tar archive"),
        ("a.safetensors", b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        ("a.weights", b"\0\0\0\0\2\0\0\0\5\0", "neither torch's nor safetensors"),
    ],
)
def test_an_intact_file_of_another_format_is_named_and_not_called_damaged(
    tmp_path, name, write, kind
):
    (tmp_path / name).write_bytes(write) if type(write) is bytes else write(tmp_path / name)
    with pytest.raises(mp.UsageError, match=f"{name} is .*{kind}.*unsupported") as raised:
        mp.Checkpoint(tmp_path / name)
    assert not isinstance(raised.value, mp.DamagedError)


def test_a_file_is_read_by_its_contents_whatever_its_name(tmp_path):
    save_file(NET, tmp_path / "a.sft")
    torch.save(NET, tmp_path / "b.safetensors")
    for file in tmp_path.iterdir():
        torch.testing.assert_close(mp.Checkpoint(file).load("model")["model"], NET, rtol=0, atol=0)
