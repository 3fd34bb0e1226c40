"""Manifests and headers that are wrong although their checksums match."""

import copy
import json
import os
import re
from collections import deque
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import milepost as mp
from milepost.checkpoint.comparison import compare
from milepost.checkpoint.format import manifest
from milepost.checkpoint.state import parts
from tests.checkpoint.support import (
    assert_same,
    file_of,
    forge_manifest,
    numbered,
    raw,
    read_manifest,
    resume,
    save,
    train,
    training,
)

DELETE = object()
REPLACEMENTS = st.sampled_from(
    [
        *(DELETE, None, True, -1, 0, 1, 4096, 2**31, 2**55, 2**63, 10**30, 0.5, float("nan")),
        *("", "x", "../x", "|O", "int8", "\ud800", [], [[]], [0], [2**40, 2**10], [1] * 65, {}),
        *({tag: content} for tag in ("dict", "set", "size", "deque") for content in (0, [[[], 1]])),
        *({tag: None} for tag in ("tensor", "array", "optimizer", "lazy", "dtype", "exec")),
    ]
)


def varied_state():
    values = [np.arange(3), np.array(["a"]), np.float32(1), deque([b"x"], 2), {(1,): {2**70}}]
    values += [1j, range(3), torch.int8, torch.Size([1]), torch.nn.Parameter(torch.rand(2))]
    return train(training(model=torch.nn.Linear(3, 2))) | {"values": values}


def places(node, path=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*path, key), node[key]
            yield from places(node[key], (*path, key))


@st.composite
def mutations(draw, document):
    """The document with a node dropped, or replaced by an odd value or another of its nodes."""
    paths, nodes = zip(*places(document), strict=True)
    *path, last = draw(st.sampled_from(paths))
    value = draw(REPLACEMENTS | st.sampled_from(nodes))
    mutated = parent = copy.deepcopy(document)
    for key in path:
        parent = parent[key]
    if value is DELETE:
        del parent[last]
    else:
        parent[last] = value
    return mutated


def tensors_in(loaded):
    leaves = (leaf for _, leaf in parts.walk(loaded) if not torch.nn.parameter.is_lazy(leaf))
    return {(t.dtype, t.shape, raw(t)) for t in leaves if isinstance(t, torch.Tensor)}


@contextmanager
def header_forged(checkpoint, part, entries):
    file, fields = file_of(checkpoint, part), read_manifest(checkpoint.path)
    original, original_fields = file.read_bytes(), copy.deepcopy(fields)
    text = json.dumps(entries).encode().ljust(4088)
    header = len(text).to_bytes(8, "little") + text
    data = header + original[4096:]
    file.write_bytes(data)
    fields["files"][f"{part}.0"] |= {
        "size": len(data),
        "header_size": len(header),
        "header_checksum": manifest.checksum(header),
        "checksums": [manifest.checksum(data)],
    }
    forge_manifest(checkpoint.path, fields)
    try:
        yield
    finally:
        file.write_bytes(original)
        forge_manifest(checkpoint.path, original_fields)


@pytest.mark.slow
def test_a_forged_manifest_gives_a_clear_error_or_only_tensors_that_were_saved(tmp_path):
    checkpoint, pristine = (save(tmp_path / name, varied_state()) for name in "ab")
    saved = tensors_in(checkpoint.load())
    saved |= {(torch.int64, (3,), np.arange(3).tobytes()), (torch.uint8, (1, 4), b"a\0\0\0")}

    @settings(max_examples=500)
    @given(mutations(read_manifest(checkpoint.path)))
    def check(fields):
        forge_manifest(checkpoint.path, fields)
        with suppress(mp.MilepostError):
            assert tensors_in(mp.Checkpoint(checkpoint.path).load()) <= saved
        for use in (
            lambda forged: (forged.step, forged.scores, forged.nbytes, forged.verify()),
            lambda forged: forged.restore(varied_state()),
            lambda forged: compare(forged, pristine),
        ):
            with suppress(mp.MilepostError):
                use(mp.Checkpoint(checkpoint.path))

    check()


def test_a_forged_header_gives_a_clear_error_or_the_right_values(tmp_path):
    state = {"weights": {"a": torch.rand(2, 3), "b": torch.rand(2, 3), "c": torch.arange(4)}}
    checkpoint = save(tmp_path, state)

    @settings(max_examples=300)
    @given(mutations(json.loads(file_of(checkpoint, "weights").read_bytes()[8:4096])))
    def check(entries):
        with header_forged(checkpoint, "weights", entries), suppress(mp.DamagedError):
            assert_same(mp.Checkpoint(checkpoint.path).load(), state)

    check()


def test_any_edit_without_a_new_checksum_is_damage(tmp_path):
    folder = save(tmp_path, numbered(1)).path
    originals = {file: file.read_bytes() for file in sorted(folder.iterdir())}

    @settings(max_examples=150)
    @given(st.integers(0, 2), st.integers(0, 600), st.integers(0, 9), st.binary(max_size=9))
    def check(index, start, length, inserted):
        file, data = list(originals.items())[index]
        edited = data[:start] + inserted + data[start + length :]
        if edited != data:
            file.write_bytes(edited)
            with pytest.raises(mp.DamagedError, match=re.escape(file.name)):
                mp.Checkpoint(folder).load()
            file.write_bytes(data)

    check()


def nest(depth):
    return lambda f: json.dumps(f).replace('"number": 1', f'"number": {"[" * depth}{"]" * depth}')


def set_file(**changes):
    return lambda fields: fields["files"]["weights.0"].update(changes)


def set_tensor(**changes):
    return lambda fields: fields["tensors"]["weights/weights"].update(changes)


def set_layout(shape, *pieces):
    def forge(fields):
        fields["layouts"] = [list(pieces)]
        fields["tensors"]["weights/weights"] = {"dtype": "float32", "shape": shape, "layout": 0}

    return forge


def set_value(node):
    return lambda fields: fields["parts"].update(progress=[node])


FORGERIES = {
    "parent path": (set_file(name="../x.safetensors"), "isn't a tensor file in its own folder"),
    "absolute path": (set_file(name="/x.safetensors"), "isn't a tensor file in its own folder"),
    "another save's file": (set_file(name=f"weights.{'0' * 16}.0.safetensors"), "a field is"),
    "absurd file": (set_file(size=2**62), "out of range"),
    "absurd chunk": (set_file(chunk_size=2**40), "out of range"),
    "absurd tensor": (set_tensor(shape=[2**50]), "disagree about weights"),
    "overflowing tensor": (set_tensor(shape=[2**40] * 3), "malformed"),
    "gap": (set_layout([10], ["weights.0", [0], [5]]), "malformed"),
    "one file as two pieces": (
        set_layout([10], ["weights.0", [0], [5]], ["weights.0", [5], [5]]),
        "malformed",
    ),
    "deep": (nest(100), "nests deeper than 64"),
    "absurdly deep": (nest(100_000), "nests deeper than 64"),
    "pickle": (set_value({"pickle": "cos\nsystem"}), "unknown type 'pickle'"),
    "object array": (set_value({"array": ["progress/seen", "|O"]}), "malformed"),
    "function as dtype": (set_value({"dtype": "load"}), "malformed"),
}


@pytest.mark.parametrize(("forge", "message"), FORGERIES.values(), ids=FORGERIES)
def test_a_hostile_manifest_is_refused_clearly(tmp_path, forge, message):
    folder = save(tmp_path, numbered(1)).path
    fields = read_manifest(folder)
    forge_manifest(folder, forge(fields) or fields)
    with pytest.raises(mp.DamagedError, match=message):
        mp.Checkpoint(folder).load()


def test_a_newer_format_asks_for_an_upgrade_and_is_left_alone(tmp_path):
    save(tmp_path, numbered(1))
    folder = save(tmp_path, numbered(2), step=2).path
    forge_manifest(folder, {"format_version": 3})
    for use in (lambda: mp.Checkpoint(folder), lambda: resume(tmp_path, numbered(0))):
        with pytest.raises(mp.MilepostError, match=r"format version 3.* Upgrade Milepost"):
            use()
    assert len(os.listdir(folder)) == 3


def test_a_manifest_above_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch):
    folder = save(tmp_path, numbered(1)).path
    os.truncate(folder / "manifest.json", 1 << 36)
    with pytest.raises(mp.DamagedError, match="above the limit of 268,435,456 bytes"):
        mp.Checkpoint(folder).load()
    (folder / "manifest.json").unlink()
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    with pytest.raises(mp.SaveError, match="Keep large data in tensors"):
        save(tmp_path, {"log": list(range(1000))}, step=2)
    assert not (tmp_path / "ckpt-00000002").exists()
