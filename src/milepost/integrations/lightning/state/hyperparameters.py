"""Hyperparameters without pickles or secrets. Code, such as a class, is left out by name."""

from __future__ import annotations

import argparse
import ast
import copy
import dataclasses
import enum
import functools
import importlib
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

import milepost as mp
from milepost.lifecycle import identity
from milepost.scrubbing import (
    has_mask,
    map_leaves,
    unset_credential,
    without_credentials,
    without_secrets,
)

_KEYS = (
    ("hyper_parameters", "hparams_type"),
    ("datamodule_hyper_parameters", "datamodule_hparams_type"),
)
"""Where Lightning's checkpoint has the module's and the datamodule's, and their types."""
_LEFT_OUT = "left_out_hyper_parameters"
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, PosixPath}
_PLAIN |= {torch.dtype, torch.device, torch.Size, torch.Tensor}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def make_storable(checkpoint: dict[str, Any]) -> None:
    """Takes code and secrets out of the hyperparameters in Lightning's checkpoint, in place."""
    for key, type_key in _KEYS:
        if key not in checkpoint:
            continue
        if type_key in checkpoint:
            checkpoint[type_key] = _is_config(checkpoint[key])
        values = {name: _detached(value) for name, value in _resolved(checkpoint[key]).items()}
        storable = {name: value for name, value in values.items() if _is_storable(value)}
        checkpoint[key] = _changed(storable, "", without_secrets)
        if left_out := [name for name in values if name not in checkpoint[key]]:
            checkpoint.setdefault(_LEFT_OUT, {})[key] = left_out


def without_their_secrets(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint for the host's file, in which each credential is None.

    All else stays as the host would save it, even what may be either a secret or a setting.
    """
    safe = dict(checkpoint)
    for key in (key for key, _ in _KEYS if key in checkpoint):
        values = dict(_resolved(checkpoint[key]))
        for name, value in values.items():
            public = _changed(_detached(value), str(name), without_credentials)
            if describe(public) != describe(_detached(value)):
                safe[key] = copy.copy(_detached(safe[key]))
                safe[key][name] = public
    return safe


def import_omegaconf() -> None:
    """The store rebuilds an OmegaConf config only where that library has been imported."""
    with suppress(ImportError):
        importlib.import_module("omegaconf")


def rebuild_configs(checkpoint: dict[str, Any]) -> None:
    """Turns hyperparameters that were an OmegaConf config into one again, in place."""
    for key, type_key in _KEYS:
        if checkpoint.pop(type_key, None) is True:
            config = importlib.import_module("omegaconf").DictConfig
            checkpoint[key] = config(checkpoint[key], flags={"allow_objects": True})
            checkpoint[type_key] = functools.partial(config, flags={"allow_objects": True})


def require_left_out(cls: Any, checkpoint: dict[str, Any], keywords: Mapping[str, Any]) -> None:
    """Without this, a default or a mask would silently stand in for a value that was left out.

    A credential has no bearing on the weights, so one that isn't given again becomes None.
    """
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY
    if "milepost" not in checkpoint or key not in checkpoint:  # It is the host's own file.
        return
    left_out = checkpoint.get(_LEFT_OUT, {}).get(key, ())
    missing = [name for name in left_out if name not in checkpoint[key]]
    for name, value in dict(_resolved(checkpoint[key])).items():
        if name not in keywords and _has_mask(value, str(name)):
            checkpoint[key][name] = value = _changed(value, str(name), _unset_credentials)
            missing += [name] * _has_mask(value, str(name))
    if missing and checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) not in keywords:
        raise mp.UsageError(
            f"This checkpoint leaves out {cls.__name__}'s {', '.join(missing)}, since checkpoints "
            "hold no code and no secrets. Pass each again: "
            f"load_from_checkpoint(path, {missing[0]}=…)."
        )


def describe(value: Any) -> str:
    """Text that is the same in each process that has the same value."""
    if _is_config(value):  # Unresolved, since a reference may stand for the time of day.
        value = sys.modules["omegaconf"].OmegaConf.to_container(value)
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{key}: {describe(item)}' for key, item in value.items()))}}}"
    if isinstance(value, list | tuple | set | frozenset):
        items = map(describe, value)
        return f"[{', '.join(items if isinstance(value, list | tuple) else sorted(items))}]"
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if type(value) in _PLAIN or isinstance(value, enum.Enum | np.generic | torch.nn.Module):
        return _ADDRESS.sub("", repr(value))
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def describe_each(hparams: Any) -> dict[str, str]:
    """Returns `describe` of each hyperparameter by its name, without secrets."""
    if _is_config(hparams):
        hparams = sys.modules["omegaconf"].OmegaConf.to_container(hparams)
    return {
        str(name): without_secrets(describe(_changed(value, str(name), without_secrets)))
        for name, value in hparams.items()
    }


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """How two results of `describe_each` differ, in words."""
    return identity.changes(*({k: _literal(v) for k, v in each.items()} for each in (before, now)))


def _literal(text: str) -> Any:
    """Whether something is a secret depends on its type too, which its description hides."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return text


def _changed(value: Any, name: str, change: Callable[[Any, str], Any]) -> Any:
    """Applies `change`, which sees into dicts and lists alone, within other containers too."""

    def within(leaf: Any, name: str) -> Any:
        if _is_config(leaf):
            plain = sys.modules["omegaconf"].OmegaConf.to_container(leaf)
            return type(leaf)(_changed(plain, name, change), flags={"allow_objects": True})
        if type(leaf) is argparse.Namespace:
            return argparse.Namespace(**_changed(vars(leaf), name, change))
        if type(leaf) in (set, frozenset):
            return type(leaf)(_changed(list(leaf), name, change))
        # Without its name, since a URL may hold a secret, and the path of a key's file doesn't.
        return PosixPath(change(str(leaf), "")) if type(leaf) is PosixPath else leaf

    return change(map_leaves(value, name, within), name)


def _unset_credentials(value: Any, name: str) -> Any:
    return map_leaves(value, name, unset_credential)


def _has_mask(value: Any, name: str) -> bool:
    found: list[bool] = []

    def note(part: Any, name: str) -> Any:
        found.append(has_mask(part, name))
        return part

    _changed(value, name, note)
    return any(found)


def _is_config(value: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return bool(omegaconf and omegaconf.OmegaConf.is_config(value))


def _resolved(value: Any) -> Any:
    """A part of a config may refer to its other parts, which aren't saved with it."""
    if not _is_config(value):
        return value
    omegaconf = sys.modules["omegaconf"]
    with suppress(omegaconf.errors.OmegaConfBaseException):
        return omegaconf.OmegaConf.to_container(value, resolve=True)
    return omegaconf.OmegaConf.to_container(value)


def _detached(value: Any) -> Any:
    if not _is_config(value):
        return value
    return type(value)(_resolved(value), flags={"allow_objects": True})


def _is_storable(value: Any) -> bool:
    if _is_config(value):
        value = sys.modules["omegaconf"].OmegaConf.to_container(value)
    if type(value) is argparse.Namespace:
        value = vars(value)
    if type(value) is dict:
        return all(map(_is_storable, [*value, *value.values()]))
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_storable, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufcSU"
    return type(value) in _PLAIN
