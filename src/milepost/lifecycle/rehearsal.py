"""Tries out a resume in memory after the first step, so that a run which can't resume fails then.

A resume restores into the state as the script builds it. If training changes that state's form, as
by resizing a layer, the fault would otherwise show only after the first kill, when it costs the
run.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from milepost.checkpoint import DryRestore, StateIndex, is_stateful, walk
from milepost.data import rng
from milepost.errors import MismatchError, UsageError, first_few
from milepost.runtime.allowances import refuse_inexact

ADVICE = (
    '"There" is the state now, and "here" is as it was built. Build all of it in its final form, '
    "or give it a load_state_dict that takes what its state_dict gives."
)


class Rehearsal:
    """Is made from a state that has just been built, and `run` once that has taken a step.

    Data is left out, since loading a position may read samples or start workers.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        parts = {name: part for name, part in state.items() if not _has_data(name, part)}
        self._kinds, self._restore = _kinds_of_parameters(state), DryRestore(parts)

    def run(self, state: Mapping[str, Any]) -> None:
        """Raises UsageError if this state couldn't be restored into the one that was built.

        A script may move, cast or shard its model after the resume, which a checkpoint allows and a
        restore in memory can't imitate. Nothing is rehearsed then.
        """
        if _kinds_of_parameters(state) == self._kinds:
            devices = (device for _, device, _ in self._kinds if device.type != "cpu")
            rehearse(self._restore, state, next(devices, None))


def rehearse(
    restore: DryRestore, parts: Mapping[str, Any], device: torch.device | None = None
) -> None:
    """Restores the parts into their copies, with the generators of the host and `device` set aside.

    It raises UsageError if that fails, and MismatchError if a part comes back different.
    """
    try:
        with rng.isolated(device=device):
            changed = restore.run(parts)
    except MismatchError as error:
        raise unresumable(str(error), ADVICE) from error
    if changed:
        refuse_inexact(
            f"This run couldn't be resumed exactly: after load_state_dict, {first_few(changed)} "
            "gives another state_dict than it was given. Have it load all that it saves."
        )


def unresumable(reason: str, advice: str) -> UsageError:
    """Returns the error that stops a run whose checkpoints couldn't be resumed."""
    return UsageError(f"This run couldn't be resumed: {reason}. {advice}")


def _has_data(name: str, part: Any) -> bool:
    objects = (value for _, value in walk({name: part}) if is_stateful(value))
    return any(isinstance(one, Iterable) and not isinstance(one, nn.Module) for one in objects)


def _kinds_of_parameters(state: Mapping[str, Any]) -> set[tuple[type, torch.device, torch.dtype]]:
    modules = StateIndex(state).modules.values()
    return {(type(p), p.device, p.dtype) for module in modules for p in module.parameters()}
