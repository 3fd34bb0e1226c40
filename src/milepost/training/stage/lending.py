"""Lends the model that is being trained to an evaluation, and takes it back as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from torch import nn

from milepost.tensors import modes
from milepost.tensors.backup import Backup
from milepost.tensors.sharding import is_dtensor
from milepost.tensors.weights import Variant
from milepost.training.stage.active import ActiveStage
from milepost.training.stage.averaging import swapped_in


@contextmanager
def swapped_weights(stage: ActiveStage, ranks: int) -> Iterator[nn.Module]:
    """The model with the weights and buffers that this step's checkpoint would have."""
    model, weights = stage.model, stage.scored_weights()
    with ExitStack() as stack:
        if isinstance(weights, Variant):
            stack.enter_context(swapped_in(weights))
        backup = stack.enter_context(Backup())
        stack.callback(modes.reshard, model)
        for module in model.modules() if ranks > 1 else ():
            for buffer in modes.saved_buffers(module).values():
                if not is_dtensor(buffer):
                    backup.tensor(buffer)
                    dist.broadcast(buffer, src=0)
        yield model
