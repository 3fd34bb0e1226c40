"""Reads what Transformers, peft and diffusers save: a folder of weights, or one file of it.

A folder that Transformers' Trainer saved also has the optimizer, the scheduler, the generators and
the Trainer's own state, each in a file beside the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from milepost.checkpoint.layouts.readers import (
    file_types,
    part_sorting,
    pickles,
    torch_files,
    weight_files,
)
from milepost.checkpoint.layouts.readers.foreign_files import (
    AbsentError,
    ForeignFiles,
    UnreadableError,
    UnsupportedError,
)
from milepost.checkpoint.layouts.readers.part_sorting import SavedState
from milepost.checkpoint.load import peft_adapters
from milepost.storage import Location

_BESIDE_WEIGHTS = {
    "optimizer": ("optimizer.pt", "optimizer.bin"),
    "scheduler": ("scheduler.pt", "scheduler.bin"),
    "scaler": ("scaler.pt",),
    "rng": ("rng_state.pth", "rng_state_0.pth"),
}
_ADAPTER_CONFIG = "adapter_config.json"


def read(files: ForeignFiles, location: Location, listing: list[str]) -> SavedState:
    """Reads the headers of a folder whose entries are `listing`, or of one file if it has none."""
    if not listing:
        return _weights(files, location.name, location)
    saved = _all_weights(files, listing)
    _add_trainer_files(saved, files, listing)
    return saved


def _all_weights(files: ForeignFiles, listing: list[str]) -> SavedState:
    """The weights in the folder's preferred format, with those in any other as `weight_sets`."""
    folder = files.folder
    found: dict[str, SavedState] = {}
    error = UnreadableError(f"{folder} has no file of weights that Milepost knows.")
    for name in reversed(file_types.weights_among(listing)):
        try:
            found = {name: _weights(files, name, folder)} | found
        except AbsentError as absent:
            error = absent
    if not found:
        raise error
    name, saved = next(iter(found.items()))
    if name.startswith("adapter_model") and _ADAPTER_CONFIG not in listing:
        raise UnreadableError(
            f"{folder} has no {_ADAPTER_CONFIG}, which says what its weights mean. Put that "
            f"back, or name {name} itself if your model has the adapter's settings."
        )
    saved.weight_sets = {name: other.parts.get("model") for name, other in found.items()}
    return saved


def _weights(files: ForeignFiles, name: str, location: Location) -> SavedState:
    """One file of weights, with the library whose names its keys are."""
    saved = part_sorting.sort(weight_files.content_of(files, name), location)
    beside = files.folder.names()
    if name.startswith("adapter_model"):
        saved.facts["names"] = "peft"
        if _ADAPTER_CONFIG in beside:
            config = _json(files, _ADAPTER_CONFIG)
            saved.facts["adapter_config"] = peft_adapters.significant_settings(config)
    elif "config.json" in beside:
        saved.facts["names"] = "transformers"
    return saved


def _add_trainer_files(saved: SavedState, files: ForeignFiles, listing: list[str]) -> None:
    def add(part: str, name: str, read: Callable[[ForeignFiles, str], Any]) -> None:
        try:
            saved.parts[part] = read(files, name)
        except (UnreadableError, UnsupportedError) as error:
            saved.parts[part] = UnreadableError(*error.args)

    for part, candidates in _BESIDE_WEIGHTS.items():
        present = [name for name in candidates if name in listing]
        if len(present) > 1:
            saved.parts[part] = UnreadableError(
                f"{files.folder} has both {' and '.join(present)}. Move the stale one away."
            )
        elif present:
            add(part, present[0], _generators if part == "rng" else weight_files.saved_dict)
    if file_types.TRAINER_STATE in listing:
        add("trainer_state", file_types.TRAINER_STATE, _json)
        saved.step = part_sorting.step_among(saved.parts["trainer_state"])


def _json(files: ForeignFiles, name: str) -> dict[str, Any]:
    with files.parsing(name, "a JSON object"):
        content: dict[str, Any] = pickles.Interpreter(files.budget).value(files.read_json(name))
        return content


def _generators(files: ForeignFiles, name: str) -> dict[str, Any]:
    """Transformers' record of the generators, in the form that `RNG` loads."""
    saved = torch_files.read(files, name)
    with files.parsing(name, "a record of random generators"):
        version, words, gauss = saved["python"]
        cuda = saved.get("cuda", [])
        return {
            "rank": 0,
            "python": {"version": version, "words": np.array(words, np.uint32), "gauss": gauss},
            "numpy": saved["numpy"],
            "torch": saved["cpu"],
            "cuda": cuda if isinstance(cuda, list) else [cuda],
        }
