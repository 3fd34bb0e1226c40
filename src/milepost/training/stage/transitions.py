"""The ways into a new stage: a fresh start, and the stage before."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from milepost.building import builders
from milepost.building.builders import MODEL
from milepost.checkpoint import Rehearsal
from milepost.errors import first_few, require
from milepost.experiment.options import WarmStart
from milepost.storage import Location
from milepost.tensors.weights import transfer, weights_of
from milepost.training.setting import TrainerContext
from milepost.training.stage import parallel
from milepost.training.stage.active import ActiveStage, new_model
from milepost.training.stage.first_modes import wake_pretrained
from milepost.training.stage.proof import require_resumable
from milepost.training.stage.warm_start import warm_start

logger = logging.getLogger(__name__)


def start_afresh(context: TrainerContext, folder: Location) -> ActiveStage:
    model, source = new_model(context, 0), context.experiment.init_from
    if isinstance(source, WarmStart):
        report = context.ranks.together(lambda: warm_start(model, source))
        context.ranks.on_first(lambda: report.publish(folder / "warm_start.txt"))
    return _begin(context, 0, model, None)


def grow_into(context: TrainerContext, old: ActiveStage, index: int) -> ActiveStage:
    old_model = old.model
    if context.parallel == "fsdp":
        old_model = new_model(context, old.index)
        transfer(parallel.gathered_weights(old.model), old_model, strict_for=f"Stage {old.index}")
    model, grow = new_model(context, index), context.experiment.stages[index].grow
    with builders.building(context.job, "grow", index), torch.no_grad():
        if grow:
            _grow(grow, old_model, model)
        else:
            _copy_what_fits(old_model, model, is_loud=context.ranks.is_first)
    stage = _begin(context, index, model, old)
    old.close(stage)
    return stage


def _begin(
    context: TrainerContext, index: int, model: nn.Module, old: ActiveStage | None
) -> ActiveStage:
    stage = ActiveStage(context, index, model, old)
    stage.woken = wake_pretrained(model, stage.optimized)
    return stage


def _grow(grow: Callable[[Any, Any], object], old_model: nn.Module, model: nn.Module) -> None:
    rehearsal = Rehearsal({MODEL: model})
    result = grow(old_model, model)
    require(
        not isinstance(result, nn.Module) or result in model.modules(),
        "grow must change the new model in place. A model that it returns would be lost.",
    )
    require_resumable(rehearsal, {MODEL: model})  # A resume builds the model without `grow`.


def _copy_what_fits(old_model: nn.Module, model: nn.Module, *, is_loud: bool) -> None:
    result = transfer(weights_of(old_model), model)
    unused = [f"{key} is {reason}" for key, reason in result.unused.items()]
    lists = {"Left in the stage before": unused, "Left fresh": result.fresh}
    left = [f"{label}: {first_few(items)}." for label, items in lists.items() if items]
    if left and is_loud:
        logger.warning("The new stage doesn't take over all weights. %s", " ".join(left))
