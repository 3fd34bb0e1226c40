"""Hostile files are refused by a stated limit, and large honest ones are still read."""

import json
import pickle
import resource
import struct
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

import milepost as mp
from tests.checkpoint.support import assert_same
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

HUGE = 3 << 30
OLD_START = pickle.dumps(0x1950A86A20F9469CFC6C, 2)
DOUBLING = b")" + b"2\x86" * 60  # A tuple that holds one tuple twice, and so on.
COLLIDING = [number * (2**61 - 1) for number in range(1, 50_000)]


@contextmanager
def little_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (512 << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def zipped(file, opcodes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")


def sparse(file, head, tail=b""):
    """A file of 3 GB that takes no room on the disk."""
    with file.open("wb") as opened:
        opened.write(head)
        opened.truncate(HUGE)
        opened.seek(HUGE)
        opened.write(tail)


def with_header(file, header):
    file.write_bytes(len(header).to_bytes(8, "little") + header)


def pairs(keys):
    return b"".join(pickle.dumps(key, 2)[2:-1] + b"N" for key in keys)


def views(count):
    storage = torch.zeros(1 << 18)
    return {str(offset): storage[offset:] for offset in range(count)}


def huge_directory(file):
    sparse(file, b"PK\3\4", struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, HUGE, 0, 0))


HOSTILE = {
    "deep_key.pt": (lambda f: zipped(f, b"})" + b"\x85" * 300_000 + b"Ns"), "levels of nesting"),
    "deep_set.pt": (lambda f: zipped(f, b"()" + b"\x85" * 300_000 + b"\x91"), "levels of nesting"),
    "deep_list.pt": (lambda f: zipped(f, b"]" * 5000 + b"a" * 4999), "levels of nesting"),
    "marks.pt": (lambda f: zipped(f, b"(" * 1_000_000), "levels of nesting"),
    "doubling_key.pt": (lambda f: zipped(f, b"}" + DOUBLING + b"Ns"), "each reference"),
    "repeated_text.pt": (lambda f: torch.save({"x": ["a" * 10**6] * 10**4}, f), "each reference"),
    "long_key.pt": (lambda f: torch.save({"a" * 10**6: [{}] * 10**5}, f), "each reference"),
    "flood.pt": (lambda f: zipped(f, b"\x8f" * 20_000_000), "opcodes in a pickle"),
    "collisions.pt": (lambda f: zipped(f, b"}(" + pairs(COLLIDING) + b"u"), "keys with one hash"),
    "integer.pt": (lambda f: torch.save({"x": 10**6000}, f), "bits in an integer"),
    "line.pt": (lambda f: sparse(f, OLD_START + b"c"), "characters in a name"),
    "bytes.pt": (lambda f: sparse(f, OLD_START + b"B\0\0\0\x80"), "bytes in a pickle"),
    "directory.pt": (huge_directory, "bytes in its zip directory"),
    "expanded.pt": (lambda f: torch.save({"w": torch.ones(1).expand(1 << 40)}, f), "expand to"),
    "views.pt": (lambda f: torch.save(views(1000), f), "expand to"),
    "a.safetensors": (lambda f: sparse(f, struct.pack("<Q", HUGE - 8) + b"{"), "bytes of JSON"),
    "b.safetensors": (lambda f: with_header(f, b'{"":[' + b"[]," * 10**7), "values of JSON"),
    "c.safetensors": (lambda f: with_header(f, b'{"":' + b"[" * 10**6), "levels of nesting"),
    "m.safetensors.index.json": (lambda f: sparse(f, b"{"), "bytes of JSON"),
    "line/.metadata": (lambda f: sparse(f, b"\x80\4c"), "characters in a name"),
    "flood/.metadata": (lambda f: f.write_bytes(b"]" * 20_000_000), "opcodes in a pickle"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_refused_by_its_limit_in_little_memory(tmp_path, capsys, name):
    write, limit = HOSTILE[name]
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write(tmp_path / name)
    with little_memory():
        assert command("inspect", tmp_path / name.partition("/")[0]) == 2
    error = capsys.readouterr().err
    assert name in error and limit in error and "limit" in error


def test_a_zip_bomb_is_never_unpacked(tmp_path):
    zipped(tmp_path / "w.pt", b"N" * 10**7, zipfile.ZIP_DEFLATED)
    with pytest.raises(mp.UsageError, match="compressed archive"):
        mp.Checkpoint(tmp_path / "w.pt")


def test_a_huge_file_beside_the_weights_spoils_only_its_own_part(tmp_path):
    folder = tmp_path / "checkpoint-3"
    folder.mkdir()
    torch.save({"w": torch.ones(2)}, folder / "pytorch_model.bin")
    sparse(folder / "trainer_state.json", b"{")
    with little_memory():
        checkpoint = next(iter(mp.watch(tmp_path, timeout=60)))
    assert checkpoint.step == 3 and checkpoint.load("model")["model"]["w"].tolist() == [1, 1]
    with pytest.raises(mp.DamagedError, match=r"trainer_state\.json.*bytes of JSON"):
        checkpoint.load("trainer_state")


def write_columns(folder, starts):
    """The metadata of a matrix of which each rank holds one column."""
    size, one = torch.Size([2, len(starts)]), torch.Size([2, 1])
    chunks = [metadata.ChunkStorageMetadata(torch.Size([0, at]), one) for at in starts]
    entry = metadata.TensorStorageMetadata(metadata.TensorProperties(), size, chunks)
    places = {
        metadata.MetadataIndex("w", (0, at)): _StorageInfo("0.distcp", at, 1) for at in starts
    }
    (folder / "0.distcp").write_bytes(bytes(len(starts) + 1))
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata({"w": entry}, None, places)))


@pytest.mark.parametrize("starts", [[0, 0, 2], [0, 1, 3]], ids=["overlap", "outside"])
def test_pieces_that_do_not_tile_their_tensor_are_refused(tmp_path, starts):
    write_columns(tmp_path, starts)
    with pytest.raises(mp.DamagedError, match="don't add up"):
        mp.Checkpoint(tmp_path)


def test_the_pieces_of_thousands_of_ranks_are_within_the_limits(tmp_path):
    write_columns(tmp_path, range(4096))
    assert mp.Checkpoint(tmp_path).nbytes == 2 * 4096 * 4


@pytest.mark.slow
@pytest.mark.parametrize("is_zipped", [True, False])
def test_a_large_honest_file_is_read(tmp_path, is_zipped):
    weights = {f"experts.{n}.weight": torch.full([1], n + 0.5) for n in range(3000)}
    weights["many_axes"] = torch.ones([2] * 14)
    extra = {"order": list(range(200_000)), "replay": np.arange(1 << 20), "big": 10**600}
    extra["texts"] = [str(number) * number for number in range(300)]
    state = {"model": weights, "extra": extra}
    torch.save(state, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zipped)
    assert_same(mp.Checkpoint(tmp_path / "w.pt").load("model", "extra"), state)


def test_the_index_of_a_model_with_many_experts_is_within_the_limits(tmp_path):
    keys = [f"model.layers.0.mlp.experts.{number}.weight" for number in range(20_000)]
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    with_header(tmp_path / "1.safetensors", json.dumps(dict.fromkeys(keys, entry)).encode())
    index = {"weight_map": dict.fromkeys(keys, "1.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert len(mp.Checkpoint(tmp_path).manifest.tensor_ids) == len(keys)
