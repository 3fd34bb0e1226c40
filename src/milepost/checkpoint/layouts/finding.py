"""Recognises other tools' checkpoints by their names, without reading them and without torch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from milepost.checkpoint.format import names
from milepost.storage import Location

INDEX = ".index.json"
DCP_METADATA = ".metadata"
TRAINER_STATE = "trainer_state.json"
"""The last file that Transformers' Trainer writes of a checkpoint."""

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", INDEX)
PRETRAINED = [
    f"{stem}{index}"
    for stem in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
        *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
    )
    for index in ("", INDEX)
]
NUMBERED = re.compile(r"checkpoint-[0-9]{1,18}")
_STEP = re.compile(r"(?:^checkpoint-|(?<![A-Za-z])step[-_=]?)([0-9]{1,18})(?![0-9])")
_VERSION = re.compile(r"version_([0-9]+)")


def is_foreign(location: Location) -> bool:
    """Whether it is one checkpoint of another tool's, or is named as a file of weights is."""
    if listing := location.names():
        return DCP_METADATA in listing or bool(weights_among(listing))
    if location.name.endswith(SUFFIXES):
        return True
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        location.open_reader().close()
        return True
    return False


def weights_among(listing: list[str]) -> list[str]:
    """The files of weights that `save_pretrained` has left in a folder, or the indexes of them."""
    return [name for name in PRETRAINED if name in listing]


def step_in_name(location: Location) -> int | None:
    """From names such as `checkpoint-500` and `step_500.pt`, or from the folder that it is in."""
    if match := _STEP.search(location.name):
        return int(match[1])
    folder = location.parent.name
    return int(folder.partition("-")[2]) if NUMBERED.fullmatch(folder) else names.step_of(folder)


def saves_in(folder: Location) -> list[Location]:
    """What another trainer has begun to save in its output folder, whole or not."""
    return next(filter(None, map(saves_at_top, output_folders(folder))), [])


def saves_at_top(folder: Location) -> list[Location]:
    return [
        folder / name
        for name in folder.names()
        if NUMBERED.fullmatch(name)
        or name.endswith(".ckpt")
        or (_STEP.search(name) and (folder / name / DCP_METADATA).exists())
    ]


def output_folders(folder: Location) -> Iterator[Location]:
    """The folder, and then where Lightning saves below it by default, newest first.

    That is lightning_logs/version_N/checkpoints, with a new N for each start.
    """
    yield folder
    listing = folder.names()
    versions = sorted(filter(_VERSION.fullmatch, listing), key=lambda name: -int(name[8:]))
    for name in [name for name in ("checkpoints", "lightning_logs") if name in listing] + versions:
        yield from output_folders(folder / name)
