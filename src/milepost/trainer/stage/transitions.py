"""Begins a stage at its first step: afresh, by a warm start, or from the stage before.

A stage that resumes from a checkpoint is built by `rebuilding` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from milepost.checkpoint import ChangedAttributes, DryRestore
from milepost.errors import first_few, require
from milepost.experiment import builders
from milepost.experiment.builders import MODEL
from milepost.experiment.options import WarmStart
from milepost.lifecycle.rehearsal import rehearse
from milepost.log import Logger
from milepost.storage import Location
from milepost.tensors import explicit_eval, wrappers
from milepost.tensors.weights import transfer, weights_of
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage import parallel
from milepost.trainer.stage.active import ActiveStage, new_model
from milepost.trainer.stage.warm_start import warm_start

logger = Logger(__name__)


def start_first_stage(context: TrainerContext, folder: Location | None) -> ActiveStage:
    """Builds stage 0 of a new run. With `init_from`, it writes `warm_start.txt` into `folder`."""
    model, source = new_model(context, 0), context.experiment.init_from
    if isinstance(source, WarmStart):
        report = context.ranks.together(lambda: warm_start(model, source))
        if folder:
            context.ranks.on_rank_zero(lambda: report.publish(folder / "warm_start.txt"))
    return begin(context, 0, model, None)


def start_next_stage(context: TrainerContext, old: ActiveStage, index: int) -> ActiveStage:
    """Builds the stage at `index`, gives it the weights of `old`, and closes `old`."""
    model, grow = new_model(context, index), context.experiment.stages[index].grow
    old_model = old.model
    if context.parallel == "fsdp" and not parallel.is_sharded(model):
        old_model = new_model(context, old.index, whole=True)
        transfer(parallel.gathered_weights(old.model), old_model, strict_for=f"Stage {old.index}")
    as_built = ChangedAttributes()
    as_built.follow({MODEL: model}, set())
    with builders.building(context.job, "grow", index), torch.no_grad():
        if grow:
            _grow(grow, old_model, model)
        else:
            _copy_what_fits(old_model, model, warns=context.ranks.is_rank_zero)
    stage = begin(context, index, model, old)
    stage.as_built = as_built
    old.close(stage)
    return stage


def begin(
    context: TrainerContext, index: int, model: nn.Module, old: ActiveStage | None
) -> ActiveStage:
    """Makes a stage of a model that has its first weights. `old` may hand its data on."""
    stage = ActiveStage(context, index, model, old)
    stage.pretrained_modes.enable_training(model)
    return stage


def log_eval_modules(model: nn.Module, optimized: Collection[torch.Tensor]) -> None:
    """Logs which modules stay in evaluation mode, as a warning if an optimizer has any of them."""
    outermost: dict[str, nn.Module] = {}
    covered: set[nn.Module] = set()
    for name, module in wrappers.named_modules(model):
        if not module.training and module not in covered:
            outermost[name or "the whole model"] = module
            covered.update(module.modules())
    names = first_few([*outermost], 8)
    if any(p.requires_grad and p in optimized for m in outermost.values() for p in m.parameters()):
        logger.notice("In evaluation mode while training: %s.", names)
    elif outermost:
        logger.info("In evaluation mode while training: %s.", names)


def _grow(grow: Callable[[Any, Any], object], old_model: nn.Module, model: nn.Module) -> None:
    as_built = DryRestore({MODEL: model})
    with explicit_eval.recording():
        result = grow(old_model, model)
    require(
        not isinstance(result, nn.Module) or result in model.modules(),
        "grow must change the new model in place. A model that it returns would be lost.",
    )
    rehearse(as_built, {MODEL: model})  # A resume builds the model without `grow`.


def _copy_what_fits(old_model: nn.Module, model: nn.Module, *, warns: bool) -> None:
    result = transfer(weights_of(old_model), model)
    unused = [f"{key} is {reason}" for key, reason in result.unused.items()]
    lists = {"Left in the stage before": unused, "Left fresh": result.fresh}
    left = [f"{label}: {first_few(items)}." for label, items in lists.items() if items]
    if left and warns:
        logger.notice("The new stage doesn't take over all weights. %s", " ".join(left))
