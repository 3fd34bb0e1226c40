"""Small states, and ways to compare and to damage them."""

import json
import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.format import manifest


def numbered(number):
    """A state of two files, all of which tells its number."""
    return {
        "weights": torch.full((5,), float(number)),
        "progress": {"number": number, "seen": torch.full((3,), number)},
    }


def numbered_on_a_base(number):
    """The same, with a frozen part that is just large enough to be shared."""
    base = nn.ParameterDict({"table": torch.arange(16384.0)}).requires_grad_(False)
    return numbered(number) | {"base": base}


def number_in(checkpoint):
    loaded = checkpoint.load()
    if "base" in loaded:
        assert_same(loaded.pop("base"), {"table": torch.arange(16384.0)})
    number = loaded["progress"]["number"]
    assert_same(loaded, numbered(number))
    return number


def save(directory, state, step=1, **options):
    with mp.Checkpointer(directory, **options) as saver:
        return saver.save(step, state).result()


def save_steps(directory, steps, **options):
    with mp.Checkpointer(directory, **options) as saver:
        return [saver.save(step, numbered(step)).result() for step in steps]


def resume(directory, state):
    with mp.Checkpointer(directory) as saver:
        return saver.resume(state)


def steps_in(directory):
    return [checkpoint.step for checkpoint in mp.checkpoints(directory)]


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def training(make_optimizer=torch.optim.AdamW, model=None):
    model = network() if model is None else model
    return {"model": model, "optimizer": make_optimizer(model.parameters())}


def fine_tuning(width=256):
    """Most of it is one frozen layer."""
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 2))
    model[1].requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trained)}


def train(state, steps=1):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.linspace(-1, 2, 12).view(4, 3)).square().sum().backward()
        state["optimizer"].step()
    return state


def copy_of(value):
    """What `load` should give for a state as it is now."""
    if hasattr(value, "state_dict"):
        return copy_of(dict(value.state_dict()))
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: copy_of(item) for key, item in value.items()}
    return [copy_of(item) for item in value] if isinstance(value, list) else value


def raw(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, path="state"):
    """Equal bit for bit, and of the same types throughout."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} for {type(expected)}"
    if isinstance(expected, torch.Tensor | np.ndarray | np.generic):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), path
        to_bytes = raw if isinstance(expected, torch.Tensor) else lambda array: array.tobytes()
        assert to_bytes(actual) == to_bytes(expected), f"{path}: {actual} for {expected}"
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"{path} (keys)")
        for key, item in expected.items():
            assert_same(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}.{index}")
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected), path
    else:
        assert actual == expected, f"{path}: {actual!r} for {expected!r}"


def file_of(checkpoint, part, rank=0):
    (file,) = checkpoint.path.glob(f"{part}.*.{rank}.safetensors")
    return file


def flip(file, offset=-1, bits=1):
    with open(file, "r+b") as stream:
        stream.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = stream.read(1)[0]
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ bits]))


def rot(file):
    """Flips a bit as a failing disk would, which leaves the file's time as it was."""
    status = file.stat()
    flip(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def steady_file(checkpoint):
    (name,) = [file.name for file in checkpoint.manifest.files.values() if file.sharing]
    return checkpoint.path / name


def read_manifest(folder):
    fields = json.loads((folder / "manifest.json").read_bytes())
    del fields["checksum"]
    return fields


def forge_manifest(folder, fields):
    """Writes a manifest, given as fields or as JSON, under a checksum that matches it."""
    rest = (fields if isinstance(fields, str) else json.dumps(fields))[1:].encode()
    first_line = f'{{"checksum":"{manifest.checksum(rest)}",\n'.encode()
    (folder / "manifest.json").write_bytes(first_line + rest)


def litter_in(directory):
    """All that is neither a published checkpoint's file nor the writer's lock, log or records."""
    store = directory / ".milepost"
    wanted = {store, store / "writer.lock", store / "writer.json", store / "saved.json"}
    wanted |= {*store.glob("writer.lock.held"), *store.glob("writer.lock.held/*")}
    wanted |= {directory / "metrics.jsonl", store / "jobs", *store.glob("jobs/trainer.*.json")}
    wanted |= {store / "traces", *store.glob("traces/[0-9]*.json")}
    for checkpoint in mp.checkpoints(directory):
        files = [file.name for file in checkpoint.manifest.files.values()]
        wanted |= {checkpoint.path, *(checkpoint.path / name for name in ["manifest.json", *files])}
    return sorted(str(path.relative_to(directory)) for path in {*directory.rglob("*")} - wanted)


def python(script, *arguments):
    """Starts a script whose input and output are pipes."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root)
