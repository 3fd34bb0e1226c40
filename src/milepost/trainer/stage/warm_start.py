"""Gives a new run its first weights from somewhere else, as `init_from` asks.

Unlike a resume, it takes weights alone, may rename them, and reports those that don't fit.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from milepost.checkpoint import EvaluationPoint, require_fitting_adapter, resolve
from milepost.errors import MismatchError, UsageError, first_few, require, suggest
from milepost.experiment.builders import MODEL
from milepost.experiment.options import WarmStart
from milepost.log import Logger
from milepost.run.records import write_report
from milepost.storage import Location, locate
from milepost.tensors import wrappers
from milepost.tensors.dtensors import is_dtensor
from milepost.tensors.weights import UNKNOWN, WeightReceiver, Weights, tie_of, transfer

logger = Logger(__name__)


@dataclass
class WarmStartReport:
    """What a warm start took from its source, and what it left on either side."""

    source: Location
    taken: list[str]
    unused: list[str]
    """The source's weights that were left, each with the reason."""
    fresh: list[str]
    """The model's weights that keep their initial values."""
    is_as_asked: bool
    """Whether all that was left on either side matches an `ignore` pattern."""

    def publish(self, file: Location) -> None:
        """Writes the lists to `file`, and logs a summary, as a warning unless all is as asked."""
        lists = {"taken": self.taken, "left in the source": self.unused, "left fresh": self.fresh}
        lines = [f"{label}: {name}\n" for label, items in lists.items() for name in items]
        write_report(file, f"source: {self.source}\n{''.join(lines)}")
        left = [
            f" {k.capitalize()}: {first_few(v)}." for k, v in lists.items() if v and k != "taken"
        ]
        facts = self.source, len(self.taken), "".join(left)
        if self.is_as_asked:
            logger.info("Warm start from %s took %d weights.%s", *facts)
        else:
            logger.notice("Warm start from %s took %d weights.%s", *facts)


def warm_start(model: nn.Module, options: WarmStart) -> WarmStartReport:
    """Loads the source's weights that fit into `model`, and returns what it took and left.

    Raises MismatchError if none fits. Raises UsageError if a pattern matches no name, or if two of
    the source's weights map to one.
    """
    location, live = locate(options.path), WeightReceiver(model).live
    checkpoint = resolve(location)
    if MODEL not in checkpoint.parts:
        raise MismatchError(
            f"Nothing to load: {checkpoint.location} has no model's weights, only "
            f"{', '.join(checkpoint.parts)}."
        )

    def targets(saved: list[str]) -> dict[str, Any]:
        return {n.saved: live.get(n.key) for n in _names(saved, live, options) if not n.is_ignored}

    if options.rename:
        require_fitting_adapter(model, checkpoint.origin or {}, checkpoint.location)
    is_sharded = any(map(is_dtensor, live.values()))
    source = checkpoint.load_weights(
        MODEL, None if options.rename else model, targets if is_sharded else None
    )
    # Prefer the weights after a schedule-free optimizer's `eval()`. Where those can't be worked
    # out, the weights that the source trained with are as good a start.
    with suppress(MismatchError), checkpoint.reading():
        EvaluationPoint(checkpoint.manifest).move(MODEL, source.values)
    names = _names(source.values, live, options)
    plain_names = [name.plain for name in names]
    unused = [f"{name.saved} (ignored)" for name in names if name.is_ignored]
    name_of = _sources_by_key([name for name in names if not name.is_ignored], source, live)
    was_parallel = plain_names != list(map(wrappers.plain_name, source.values))
    moved = partial(_renamed_module, options=options, prefix="module." if was_parallel else "")
    chosen = Weights(
        {key: source.values[name] for key, name in name_of.items()},
        source.metadata and {moved(name): entry for name, entry in source.metadata.items()},
        list(map(moved, source.mode or ())),
    )
    result = transfer(chosen, model)
    for key, reason in result.unused.items():
        why = "not in the model" if reason == UNKNOWN else reason.replace("] there and", "] there,")
        unused.append(f"{name_of.get(key, key)} ({why})")
    fitting = {key: name for key, name in name_of.items() if key not in result.unused}
    taken = [key if key == name else f"{key} (from {name})" for key, name in fitting.items()]
    if not taken:
        raise MismatchError(
            f"Nothing to load: no weight in {location} fits this model. It has "
            f"{first_few(unused) or 'none'}, and the model {first_few(list(live))}. "
            "Use WarmStart's rename to match them."
        )
    _require_matches("rename", options.rename, plain_names)
    _require_matches("ignore", options.ignore, [*plain_names, *(name.key for name in names), *live])
    is_as_asked = not result.unused and all(_is_ignored(options, key) for key in result.fresh)
    return WarmStartReport(checkpoint.location, taken, unused, result.fresh, is_as_asked)


class _Name(NamedTuple):
    """A weight's name in the source, then without wrappers' prefixes, and then after `rename`."""

    saved: str
    plain: str
    key: str
    is_ignored: bool


def _names(saved: Collection[str], live: Collection[str], options: WarmStart) -> list[_Name]:
    names = []
    for name, plain in zip(saved, wrappers.without_wrapper_prefixes(saved, live), strict=True):
        key = _renamed(plain, options)
        names.append(_Name(name, plain, key, _is_ignored(options, plain, key)))
    return names


def _is_ignored(options: WarmStart, *names: str) -> bool:
    return any(re.search(pattern, name) for pattern in options.ignore for name in names)


def _sources_by_key(names: list[_Name], source: Weights, live: dict[str, Any]) -> dict[str, str]:
    """Maps the model's keys to the source's names. Tied weights may have several equal sources."""
    filled: dict[Any, tuple[str, str]] = {}
    for name, _, key, _ in names:
        other, other_key = filled.setdefault(tie_of(live[key]) if key in live else key, (name, key))
        if other != name and (other_key == key or not _is_alike(source, other, name)):
            raise UsageError(
                f"The warm start has two sources for {key}: {other} and {name}. Ignore one."
            )
    return {name.key: name.saved for name in names}


def _require_matches(option: str, patterns: Iterable[str], names: list[str]) -> None:
    """Refuses a pattern that matches nothing, since a typo would load or skip the wrong weights."""
    for pattern in patterns:
        require(
            any(re.search(pattern, name) for name in names),
            f"WarmStart's {option} has the pattern '{pattern}', which matches none of "
            f"{first_few(list(dict.fromkeys(names)))}. Correct it, or leave it out."
            f"{suggest(pattern, names)}",
        )


def _is_alike(source: Weights, first: str, second: str) -> bool:
    values = source.values[first], source.values[second]
    return all(map(torch.is_tensor, values)) and torch.equal(*values)


def _renamed_module(module: str, options: WarmStart, prefix: str) -> str:
    """Renames a module in the same way as its weights' keys."""
    return _renamed(f"{wrappers.plain_name(module)}.".removeprefix(prefix), options).strip(".")


def _renamed(name: str, options: WarmStart) -> str:
    """Applies the first pattern of `rename` that matches."""
    for pattern, replacement in options.rename.items():
        if re.search(pattern, name):
            return re.sub(pattern, replacement, name, count=1)
    return name
