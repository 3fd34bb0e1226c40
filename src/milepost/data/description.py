"""Describes a loader as it is built, so that a resume can tell its data from other data.

A description has the data's length, the batch size, the seed, and one number for each of a few
hundred samples. That number changes with any label, token or word, and barely with rounding or with
another library's decoding of an image. A stream has no samples in it, since only reading reaches
them. Its resume compares what it reads.
"""

from __future__ import annotations

import functools
import math
import os
import re
import time
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader

from milepost.data import set_epoch
from milepost.data.adapter import holders_of
from milepost.data.batches import leaves
from milepost.data.fetching import Fetcher, Request, put_back, unchanged
from milepost.data.loader import Loader
from milepost.data.streams import is_stream
from milepost.data.workers import WorkerInit
from milepost.runtime import distributed
from milepost.runtime.callers import is_users_module

Description = dict[str, Any]

_MOST_SAMPLES, _SAMPLES_AT_ONCE, _SECONDS = 256, 8, 0.2
"""Samples are read until there are that many, or until that time is up."""
_MOST_VALUES = 4096
_TOLERANCE = 0.02
_DRAWN_SEED = 10**8
"""A seed above this comes from the clock or the system, and is no setting."""
_PATH = re.compile(r"\S*/")

_read: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
"""The samples of the user's own datasets as they first were, since training may change those."""


def describe(loader: Any) -> Description:
    """Returns plain values that tell a loader's data from other data, or none where it can't."""
    source = next((one for one in reversed(holders_of(loader)) if _is_loader(one)), None)
    if source is None:
        return {}
    found: Description = {"ranks": distributed.share()[1]}
    if isinstance(source, Loader):
        is_setting = source.given_seed is not None and source.given_seed < _DRAWN_SEED
        found["seed"] = source.given_seed if is_setting else None
    else:  # Its position counts batches, where a Loader's counts samples.
        found["batch size"] = source.batch_size
    dataset = source.dataset
    if not (is_stream(dataset) or set_epoch.listeners(dataset)):
        with suppress(Exception):  # It may take other keys. If it is broken, a step will say so.
            found["length"] = len(dataset)
            found["samples"] = _samples_of(source)
    return found


def differences(before: Description, now: Description) -> list[str]:
    """Says in words how two descriptions differ. Each rank may have a share of its own."""
    if before.get("ranks") != now.get("ranks"):
        return []
    known = [key for key in before if None not in (before[key], now.get(key))]
    found = [
        f"{key} was {before[key]} and is {now[key]}"
        for key in known
        if key != "samples" and before[key] != now[key]
    ]
    if "samples" in known and before["length"] == now["length"]:
        then, present = (
            np.frombuffer(bytes.fromhex(one["samples"]), "<f4") for one in (before, now)
        )
        count = min(len(then), len(present))
        if (abs(then[:count] - present[:count]) > _TOLERANCE).any():
            found.append("samples are other ones")
    return found


def _is_loader(value: Any) -> bool:
    return isinstance(value, Loader | DataLoader)


def _samples_of(loader: Any) -> str | None:
    dataset = loader.dataset
    is_remembered = is_users_module(type(dataset).__module__) and isinstance(dataset, Hashable)
    if is_remembered and dataset in _read:
        return _read[dataset]
    if getattr(loader, "worker_init_fn", None) and loader.num_workers:
        # The dataset may open its files only there.
        (samples,) = DataLoader(
            _Reader(dataset, has_workers=False),  # type: ignore[arg-type]
            batch_size=None,
            sampler=[0],
            collate_fn=unchanged,
            num_workers=1,
            multiprocessing_context=loader.multiprocessing_context,
            worker_init_fn=WorkerInit(loader.worker_init_fn),
            generator=torch.Generator(),
        )
    else:
        has_workers = isinstance(loader, Loader) or loader.num_workers > 0
        samples = _Reader(dataset, has_workers=has_workers)[0]
    if is_remembered:
        _read[dataset] = samples
    return samples  # type: ignore[no-any-return]


class _Reader:
    """Its one item is the numbers for a dataset's samples, or None if they can't be read alike."""

    def __init__(self, dataset: Any, *, has_workers: bool) -> None:
        self._dataset, self._has_workers = dataset, has_workers

    def __getitem__(self, _: int) -> str | None:
        deadline, length = time.monotonic() + _SECONDS, len(self._dataset)
        # Multiples of the golden ratio lie evenly spread, however few of them are taken.
        spread = (int(n * 0.6180339887498949 % 1 * length) for n in range(3 * _MOST_SAMPLES))
        indices = list(dict.fromkeys(spread))[:_MOST_SAMPLES]
        fetcher, numbers = Fetcher(_Numbers(self._dataset), unchanged), []
        # Reading mustn't advance a counter, or open a file that forked workers would share.
        with put_back(self._dataset, keeps_caches=not self._has_workers):
            for start in range(0, len(indices), _SAMPLES_AT_ONCE):
                request = Request(indices[start : start + _SAMPLES_AT_ONCE], f"description {start}")
                numbers += fetcher[request]
                if not start and not np.allclose(fetcher[request], numbers, 0, _TOLERANCE):
                    return None
                if time.monotonic() > deadline:
                    break
        return np.array(numbers, "<f4").tobytes().hex()


class _Numbers:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> float:
        return _number_for(self.dataset[index])


def _number_for(sample: Any) -> float:
    """Adds a hash of the sample's whole numbers and text to a projection of its other numbers."""
    digest, total = xxhash.xxh3_64(), 0.0
    for leaf in leaves(dict(sorted(sample.items())) if type(sample) is dict else sample):
        if isinstance(leaf, str | os.PathLike):
            text = str(leaf)  # Data may move, so a path counts by its last part alone.
            digest.update(ascii(text.rpartition("/")[2] if _PATH.match(text) else text).encode())
        elif (values := _values_of(leaf)) is None:
            continue
        elif values.dtype.kind == "f" or (values.dtype == np.uint8 and values.size > _MOST_VALUES):
            some = values[:: 1 + values.size // _MOST_VALUES | 1].astype(float)
            some[~np.isfinite(some)] = 0
            size = math.sqrt(np.square(some).sum())
            total += (some * _weights()[: some.size]).sum() / (size + 1e-3) + math.log1p(size)
        else:
            digest.update(values.astype("<i8").tobytes())
    return total + digest.intdigest() % 1000


def _values_of(leaf: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided or leaf.is_nested:
            return None
        leaf = leaf.detach().cpu()
        leaf = leaf.float() if leaf.is_floating_point() else leaf
    elif not (isinstance(leaf, int | float | list | tuple) or hasattr(leaf, "__array_interface__")):
        return None
    values = np.asarray(leaf).reshape(-1)
    return values if values.dtype.kind in "biuf" else None


@functools.cache
def _weights() -> np.ndarray[Any, Any]:
    return np.random.RandomState(0).choice([-1.0, 1.0], _MOST_VALUES)
