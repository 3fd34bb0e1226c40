"""Fuzzes the readers of other tools' files, guided by coverage. It needs `pip install atheris`.

    python -m tests.checkpoint.layouts.fuzz CORPUS -max_total_time=1800

An input's first byte picks one file of a sound checkpoint, and the rest replaces it. A finding is
any error that isn't Milepost's own, or a second of CPU time, which other load doesn't lengthen.
"""

import argparse
import gc
import importlib
import io
import json
import pickle
import resource
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter, defaultdict, deque
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.testing._internal.two_tensor import TwoTensor

with atheris.instrument_imports(include=["milepost"], enable_loader_override=False):
    import milepost as mp
    from milepost.checkpoint import outline

    for reader in ("dcp", "huggingface", "foreign_manifest"):
        importlib.import_module(f"milepost.checkpoint.layouts.readers.{reader}")

MODEL = torch.nn.BatchNorm1d(2)


def write_sound_checkpoints(root):
    weights, optimizer = MODEL.state_dict(), torch.optim.SGD(MODEL.parameters()).state_dict()
    extra = [np.ones((2, 2)), np.float32(1), np.str_("a"), argparse.Namespace(a={1}), Path("a")]
    extra += [torch.eye(2).to_sparse(), torch.eye(3).t()[1:], torch.ones(1).expand(3), MODEL.weight]
    extra += [deque([1], 2), Counter("a"), defaultdict(int, {(1, 2): 3}), frozenset([1]), range(2)]
    extra += [TwoTensor(torch.ones(1), torch.ones(1)), torch.ones(1, dtype=torch.uint16), 1j, b"a"]
    state = {"model": weights, "optimizer": optimizer, "step": 1}
    torch.save(state, root / "zip.pt")
    torch.save({"state_dict": {"net": weights, "head": weights}, "x": extra}, root / "extra.pt")
    torch.save({"g": weights, "x": extra}, root / "protocol_5.pt", pickle_protocol=5)
    torch.save({"x": OmegaConf.create({"a": [1]}), "y": torch.Size([1])}, root / "config.pt")
    torch.save(state, root / "old.pt", _use_new_zipfile_serialization=False)
    for form in SerializationFormat:
        writer = dcp.FileSystemWriter(root / form.value, serialization_format=form)
        dcp.save({"model": weights, "x": [1, {"2": 3}]}, storage_writer=writer, no_dist=True)
    for folder in ("both", "shards", "checkpoint-1"):
        (root / folder).mkdir()
    for name in ("both/model", "shards/a", "checkpoint-1/adapter_model"):
        save_file(weights, root / f"{name}.safetensors")
    torch.save(weights, root / "both/pytorch_model.bin")
    rng = {"python": (3, (1, 2), None), "numpy": ("MT", np.ones(2)), "cpu": torch.ones(2).byte()}
    torch.save(rng, root / "checkpoint-1/rng_state.pth")
    for name, content in {
        "shards/model.safetensors.index": {"weight_map": dict.fromkeys(weights, "a.safetensors")},
        "checkpoint-1/adapter_config": {"r": 2, "init_lora_weights": "pissa", "alpha_pattern": {}},
        "checkpoint-1/trainer_state": {"global_step": 1, "log_history": [{"loss": 0.5}]},
    }.items():
        (root / f"{name}.json").write_text(json.dumps(content))
    (root / "plain.pkl").write_bytes(pickle.dumps(state["step"]))


def targets_in(root):
    """Each is a file, a seed, and what makes the file of an input."""
    for file in sorted(path for path in root.rglob("*") if path.is_file()):
        data = file.read_bytes()
        yield file, data, bytes
        # Mutations seldom get past a checksum or a length, so these are also put right.
        if file.suffix == ".safetensors":
            end = 8 + int.from_bytes(data[:8], "little")
            yield file, data[8:end], lambda h, t=data[end:]: len(h).to_bytes(8, "little") + h + t
        elif file.suffix in (".pt", ".pth", ".bin") and data.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                entries = {name: archive.read(name) for name in archive.namelist()}
            name = f"{file.stem}/data.pkl"
            yield file, entries[name], lambda new, old=entries, at=name: zipped(old | {at: new})


def zipped(entries):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return file.getvalue()


def read(path):
    with suppress(mp.MilepostError):
        checkpoint = mp.Checkpoint(path)
        with suppress(mp.MilepostError):
            checkpoint.verify()
        if checkpoint.nbytes < 16 << 20:  # An expanded tensor may rightly take longer.
            outline(checkpoint)
            checkpoint.load()
            checkpoint.restore({"model": MODEL, "optimizer": torch.optim.SGD(MODEL.parameters())})


def fuzz(root, corpus):
    write_sound_checkpoints(root)
    targets = list(targets_in(root))
    corpus.mkdir(exist_ok=True)
    for number, (_, seed, _) in enumerate(targets):
        (corpus / f"seed-{number}").write_bytes(bytes([number]) + seed)

    def attempt(data):
        file, _, make = targets[sum(data[:1]) % len(targets)]
        sound, started = file.read_bytes(), time.process_time()
        file.write_bytes(make(data[1:]))
        read(root / file.relative_to(root).parts[0])
        file.write_bytes(sound)
        assert time.process_time() - started < 1, f"{file.name} took over a second"

    read(root / "zip.pt")  # The first read imports and compiles.
    gc.freeze()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
    atheris.Setup([*sys.argv, "-timeout=120", "-max_len=16384"], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        fuzz(Path(folder), Path(sys.argv[1]))
