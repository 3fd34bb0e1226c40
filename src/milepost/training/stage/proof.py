"""Rehearses a resume after the first step, so that a run that can't resume fails at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from milepost.building.builders import MODEL
from milepost.checkpoint import Rehearsal
from milepost.distributed import Ranks
from milepost.errors import MismatchError, UsageError, first_few, require
from milepost.log import Logger
from milepost.tensors import optimizers, subclasses
from milepost.tensors.sharding import is_dtensor
from milepost.tensors.weights import shape_of

logger = Logger(__name__)

_PATIENCE = 50
"""How many steps to wait for every optimizer to have state. In float16 the first may be skipped."""

_ADVICE = (
    '"There" is the state now, and "here" is as it was built. Build all of it in its final form, '
    "or give it a load_state_dict that takes what its state_dict gives."
)


class ResumeProof:
    """Make it from a stage's newly built parts, since that is what a resume would load into."""

    def __init__(self, parts: Mapping[str, Any], built: Sequence[Optimizer], ranks: Ranks) -> None:
        self._rehearsal = Rehearsal(parts)
        self._optimizers, self._ranks = built, ranks
        self._steps = 0
        self._with_state = -1
        """How many optimizers had state at the last step."""
        self._layout: list[Any] = []

    def is_due(self) -> bool:
        """After a step: whether it was the first, or has given one more optimizer its state."""
        if self._steps >= _PATIENCE or self._with_state == len(self._optimizers):
            return False
        self._steps += 1
        own = sum(bool(optimizers.state_tensors(optimizer)) for optimizer in self._optimizers)
        before, self._with_state = self._with_state, int(self._ranks.largest([own])[0])
        return self._with_state > before

    def run(self, parts: Mapping[str, Any]) -> None:
        if self._steps > 1:
            parts = {name: parts[name] for name in (MODEL, "optimizer")}
        changed = self._ranks.together(lambda: require_resumable(self._rehearsal, parts))
        self._layout = _layout_of(parts[MODEL])
        self._require_equal_replicas()
        if changed and self._ranks.is_first:
            logger.warning(
                "A resume may not be exact: after load_state_dict, %s gives another state_dict "
                "than the one that it was given.",
                first_few(changed),
            )

    def check_layout(self, model: nn.Module) -> None:
        """Warns if the model's keys, shapes or dtypes have changed so that a resume would fail.

        It doesn't raise, since the checkpoint is still good for a warm start.
        """
        if self._layout and self._layout != (layout := _layout_of(model)):
            self._layout = layout
            try:
                require_resumable(self._rehearsal, {MODEL: model})
            except UsageError as error:
                self._layout = []
                logger.warning("%s", error)

    def _require_equal_replicas(self) -> None:
        """The ranks share the writing of replicated optimizer state, so their copies must agree."""
        for optimizer in self._optimizers if self._ranks.size > 1 else ():
            if optimizers.is_divided(optimizer) or getattr(optimizer, "per_rank", False):
                continue
            whole = [t for t in optimizers.state_tensors(optimizer) if not is_dtensor(t)]
            plain = [part for tensor in whole for part in subclasses.local_tensors(tensor)]
            sums = sorted(f"{tensor.shape} {tensor.float().sum().item()}" for tensor in plain)
            require(
                len({tuple(own) for own in self._ranks.exchange(sums)}) == 1,
                f"The state of {type(optimizer).__name__} differs between the ranks, so this run "
                "couldn't be resumed. Set optimizer.per_rank = True, and each rank's is saved.",
            )


def require_resumable(rehearsal: Rehearsal, parts: Mapping[str, Any]) -> list[str]:
    try:
        return rehearsal.run(parts)
    except MismatchError as error:
        raise UsageError(f"This run couldn't be resumed: {error}. {_ADVICE}") from error


def _layout_of(model: nn.Module) -> list[Any]:
    state = model.state_dict()
    return [(key, shape_of(value), getattr(value, "dtype", None)) for key, value in state.items()]
