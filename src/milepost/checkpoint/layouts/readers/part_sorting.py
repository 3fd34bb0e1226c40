"""Sorts the dict that another tool has saved into parts: `model`, `optimizer` and the rest.

Scripts name these as they like, so the usual keys are tried first, and then what the values look
like. Where two things could be the model or the optimizer, neither is chosen.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from milepost.checkpoint.format import names
from milepost.checkpoint.layouts.readers.file_contents import (
    FileTensor,
    InnerTensors,
    LeftOut,
    SparseTensor,
)
from milepost.checkpoint.layouts.readers.foreign_files import (
    UnreadableError,
    UnsupportedError,
)
from milepost.checkpoint.load.tree import ORIGIN
from milepost.storage import Location

_TENSORS = (FileTensor, SparseTensor, InnerTensors)
_ALIASES = {
    "model": ("state_dict", "model_state_dict", "model", "model_state", "module", "net"),
    "optimizer": (
        *("optimizer", "optimizer_states", "optimizer_state_dict", "optimizer_state"),
        *("optimizers", "optim", "opt"),
    ),
    "scheduler": (
        *("scheduler", "lr_schedulers", "lr_scheduler"),
        *("scheduler_state_dict", "lr_scheduler_state_dict"),
    ),
    "scaler": ("scaler", "MixedPrecision", "scaler_state_dict", "grad_scaler"),
}
_STEPS = ("global_step", "step", "iteration", "iter_num")
"""Not `epoch`, which counts something else."""


@dataclass
class SavedState:
    """What a reader has found in another tool's checkpoint, sorted into parts."""

    parts: dict[str, Any]
    """A part that can't be read is its error, since few readers need more than the weights."""
    step: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """What `load/` needs to know of the source. See `tree.ORIGIN`."""
    weight_sets: dict[str, Any] = field(default_factory=dict)
    """By file, the weights of a folder that has them in several formats. They must be the same."""


def as_dict(content: Any, location: Location) -> dict[Any, Any]:
    """Returns what the file at `location` holds if that is a dict, or raises UnsupportedError."""
    if isinstance(content, dict) and not isinstance(content, InnerTensors):
        return content
    what = content.name if isinstance(content, LeftOut) else type(content).__name__
    raise UnsupportedError(
        f"{location} holds no dict but a {what.removeprefix('File')}, and Milepost runs no "
        "pickles. Save the model's state_dict(), alone or in a dict."
    )


def sort(saved: Any, location: Location) -> SavedState:
    """Sorts a state dict, or a dict that holds one among other things.

    Each other dict or list becomes a part under its own key, and the rest goes into `values`.
    """
    content = as_dict(saved, location)
    # As in {"app": {"model": …, "optim": …}}, which torch's tutorial saves.
    if len(content) == 1 and _model_keys(only := next(iter(content.values()))):
        content = only
    parts: dict[str, Any] = {}
    weights, rest = _take_weights(content, location)
    if weights is not None:
        parts["model"] = weights
    step = step_among(rest)
    numbered = sorted(k for k in rest if re.fullmatch(r"optimizer_[0-9]", str(k)))
    if numbered and not _aliases_in(rest, "optimizer"):  # As in Lightning's sharded checkpoints.
        rest["optimizer"] = [rest.pop(k) for k in numbered]
    for part in ("optimizer", "scheduler", "scaler"):
        # Of several that could be the part, each keeps its own name.
        if len(keys := _aliases_in(rest, part)) == 1 or part in keys:
            value = rest.pop(keys[0])
            is_one = type(value) is list and len(value) == 1 and isinstance(value[0], dict)
            parts[part] = value[0] if is_one else value
    for key, value in list(rest.items()):
        is_name = type(key) is str and 0 < len(names.escape(key)) < 100
        is_free = key not in (*parts, "model", "values", ORIGIN)
        if is_name and is_free and isinstance(value, dict | list) and value:
            parts[key] = rest.pop(key)
    return SavedState(parts | ({"values": rest} if rest else {}), step)


def _take_weights(content: dict[Any, Any], location: Location) -> tuple[Any, dict[Any, Any]]:
    """The model's weights, or None where there is no telling; and all the rest of `content`."""
    if keys := _model_keys(content):
        if not all(_is_same(content[keys[0]], content[key]) for key in keys[1:]):
            doubt = UnreadableError(
                f"{location} has different weights under {' and '.join(keys)}, and either could "
                "be the model. Save the one that you mean in a file of its own."
            )
            return doubt if "model" in keys else None, dict(content)
        inner, rest = content[keys[0]], {k: v for k, v in content.items() if k != keys[0]}
        if _model_keys(inner):
            weights, beside = _take_weights(inner, location)
            return weights, joined(rest, beside, keys[0])
        weights = copy.copy(inner)  # A copy keeps the modules' versions.
        for key in [key for key in inner if not _is_weight(key, inner[key])]:
            weights[key] = LeftOut(f"a {type(inner[key]).__name__} among the weights")
        return weights, rest
    # A tensor beside a state dict, such as the last loss, is no model.
    if not any(map(is_learned, content.values())) and (found := list(_holders_of_weights(content))):
        is_lost = any(type(content.get(key)) is LeftOut for key in _ALIASES["model"])
        is_pure = all(type(key) is str and _is_weight(key, item) for key, item in found[0].items())
        is_only = all(_is_same(found[0], other) for other in found[1:])
        return found[0] if is_pure and is_only and not is_lost else None, dict(content)
    if not _has_weights(content):
        return None, dict(content)
    weights = copy.copy(content)
    return weights, {k: weights.pop(k) for k, item in content.items() if not _is_weight(k, item)}


def joined(outer: dict[Any, Any], inner: dict[Any, Any], prefix: str) -> dict[Any, Any]:
    """Merges two dicts. Where both have a key, the inner one's gets the prefix."""
    both = dict(outer)
    for key, value in inner.items():
        while key in both:
            key = f"{prefix}_{key}"
        both[key] = value
    return both


def _model_keys(content: Any) -> list[str]:
    """Those of the usual keys for a model under which `content` has weights."""
    keys = _ALIASES["model"] if isinstance(content, dict) else ()
    return [k for k in keys if _has_weights(content.get(k)) or _model_keys(content.get(k))]


def _aliases_in(content: dict[Any, Any], part: str) -> list[str]:
    keys = [k for k in _ALIASES[part] if isinstance(content.get(k), dict | list) and content[k]]
    # Beside an optimizer, `opt` holds a script's options.
    return keys[:-1] if keys[1:] and keys[-1] == "opt" and "state" not in content["opt"] else keys


def _holders_of_weights(value: Any) -> Iterator[dict[Any, Any]]:
    """The dicts at any depth that have weights among their values, other than an optimizer's."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _holders_of_weights(item)
    elif isinstance(value, dict) and "param_groups" not in value:
        if any(map(is_learned, value.values())):
            yield value
        else:
            yield from _holders_of_weights(
                [value[k] for k in value if k not in _ALIASES["optimizer"]]
            )


def _is_same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    """Whether both name the very same tensors, as two `state_dict()` calls of one model do."""
    return first.keys() == second.keys() and all(first[key] is second[key] for key in first)


def is_learned(value: Any) -> bool:
    """Whether a value looks like a weight, and not a loss, a counter or a generator's state."""
    if type(value) is FileTensor:
        return bool(value.shape) and not value.dtype.startswith(("int", "uint", "bool"))
    return isinstance(value, _TENSORS)


def _has_weights(content: Any) -> bool:
    is_mapping = isinstance(content, dict) and not isinstance(content, InnerTensors)
    return is_mapping and any(isinstance(value, _TENSORS) for value in content.values())


def _is_weight(key: Any, value: Any) -> bool:
    return isinstance(value, (*_TENSORS, LeftOut)) or str(key).endswith("_extra_state")


def step_among(content: Any) -> int | None:
    """The training step, if a dict or its `train_state` has one under a usual key."""
    holders = [content, content.get("train_state")] if isinstance(content, dict) else []
    for step in (h.get(key) for h in holders if isinstance(h, dict) for key in _STEPS):
        if (type(step) is int or isinstance(step, np.integer)) and 0 <= step < 1 << 63:
            return int(step)
    return None
