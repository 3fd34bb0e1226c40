"""`milepost convert`: saves another tool's checkpoint as one of Milepost's, to resume from.

The source is read through its layout like any checkpoint, and saved by an ordinary writer. The
result keeps the part `tree.ORIGIN`, so a restore still treats its state as another tool's.
"""

from __future__ import annotations

import errno
import mmap
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from milepost.checkpoint.checkpoint import Checkpoint, newest_first
from milepost.checkpoint.format.manifest import StoredTensor
from milepost.checkpoint.format.tensor_file import byte_count
from milepost.checkpoint.layouts.native import MilepostLayout
from milepost.checkpoint.load.tensor_reader import empty_for
from milepost.checkpoint.load.tree import ORIGIN, Tree
from milepost.checkpoint.policy import Keep
from milepost.checkpoint.resolver import resolve, run_checkpoint_folder
from milepost.checkpoint.writer import CheckpointWriter
from milepost.errors import SaveError, require, require_count
from milepost.scrubbing import without_secrets
from milepost.storage import Location, reserve

_HELD_BYTES = 1 << 30
"""A larger state passes through a temporary file, so that it needn't fit in memory."""
_STAGED_BYTES = 256 << 20
_ALIGNMENT = 64
_SETTINGS = re.compile(
    rf"(.*_)?(hyper_?parameters|hparams|args|arguments|config|cfg|options|settings)|values|{ORIGIN}"
)
"""The parts that may hold a token or a password. Masking would corrupt others, such as texts."""


def convert(
    source: Location, directory: Location, step: int | None = None, *, has_same_order: bool = False
) -> Checkpoint:
    """Saves another tool's checkpoint, or the newest in its output folder, in `directory`.

    `step` replaces the source's own. `has_same_order` is the user's word that the optimizer will
    list its parameters as before. Secrets among the source's settings are masked. Raises UsageError
    if the step is unknown or `directory` has reached it, and DamagedError for a damaged source.
    """
    require_count("--step", step, least=0, optional=True)
    found = resolve(source, prefer_weights=False)
    require(found.is_foreign, f"{found.location} is a checkpoint of Milepost's already. Copy it.")
    require(
        step is not None or found.has_step,
        f"{found.location} doesn't tell its step. Give that as --step N.",
    )
    require(
        step is not None or not _counts_each_optimizer(found),
        f"{found.location} has several optimizers, and Lightning counts a step for each. Give the "
        "number of training steps as --step N.",
    )
    left_out = ", ".join((found.origin or {})["left_out"])
    require(
        found.manifest.tensor_ids,
        f"{found.location} has no tensors that can be read without running its code. Left out: "
        f"{left_out:.200}."
        if left_out
        else f"{found.location} has no tensors.",
    )
    step, directory = found.step if step is None else step, run_checkpoint_folder(directory)
    require(
        not MilepostLayout.recognizes(directory, directory.names()),
        f"{directory} is named as one checkpoint is. Give the directory that is to hold it.",
    )
    newest = next((earlier.step for earlier in newest_first(directory)), -1)
    require(
        newest < step,
        f"{directory} has a checkpoint of step {newest} already, and this one is of step {step}. "
        "Convert into a new directory.",
    )
    found.verify()
    saver = CheckpointWriter(
        directory, keep=Keep(last=None), background=False, collective=False, memory=_STAGED_BYTES
    )
    try:
        state = _read(found, directory)
        for name in filter(_SETTINGS.fullmatch, list(state)):
            state[name] = without_secrets(state[name], name)
        state[ORIGIN]["has_same_order"] = has_same_order
        # Lightning's WeightAveraging saves its average as the model.
        if "current_model_state" in state and "model" in state:
            state["averaged"], state["model"] = state["model"], state.pop("current_model_state")
        return saver.save(step, state).result()
    finally:
        saver.close(outcome="stopped")  # So that followers wait for the trainer that resumes.


def _counts_each_optimizer(found: Checkpoint) -> bool:
    """Whether it is Lightning's and has several optimizers, whose steps `global_step` adds up."""
    trees = found.manifest.parts
    return "loops" in trees and "optimizer" in trees and type(trees["optimizer"][0]) is list


def _read(found: Checkpoint, directory: Location) -> dict[str, Any]:
    with found.reading():
        tree = Tree(found.manifest)
        if found.nbytes > _HELD_BYTES:
            _allocate_in_a_file(tree, directory)
        state = tree.part_values(found.parts)
        tree.reader.read()
        return state


def _allocate_in_a_file(tree: Tree, directory: Location) -> None:
    """Has the tree's new tensors lie in a mapped temporary file.

    The system writes such tensors out and drops them whenever memory is short.
    """
    manifest = tree.manifest
    size = manifest.nbytes + _ALIGNMENT * (len(manifest.tensor_ids) + 1)
    where = directory.path if isinstance(directory.path, Path) else tempfile.gettempdir()
    try:
        with tempfile.TemporaryFile(dir=where) as file:
            file.truncate(size)
            # A full disk would kill the process later, in the middle of a write to the mapping.
            if not reserve(file.fileno(), size) and shutil.disk_usage(where).free < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            memory = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise SaveError(f"Converting needs {size:,} more bytes in {where}: {error}") from error
    used = 0

    def allocate(stored: StoredTensor) -> torch.Tensor:
        nonlocal used
        if not (length := byte_count(stored.dtype, stored.shape)):
            return empty_for(stored)
        flat = torch.frombuffer(memory, dtype=torch.uint8, count=length, offset=used)
        used += length + -length % _ALIGNMENT
        return flat.view(getattr(torch, stored.dtype)).view(stored.shape)

    tree.reader.allocate = allocate
