"""Begins a new stage, afresh or from the stage before, and sets its modules' training modes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from milepost.building import builders
from milepost.building.builders import MODEL
from milepost.checkpoint import Rehearsal
from milepost.errors import first_few, require
from milepost.experiment.options import WarmStart
from milepost.log import Logger
from milepost.storage import Location
from milepost.tensors import modes, wrappers
from milepost.tensors.optimizers import parameters_of
from milepost.tensors.weights import transfer, weights_of
from milepost.training.setup import TrainerContext
from milepost.training.stage import parallel
from milepost.training.stage.active import ActiveStage, new_model
from milepost.training.stage.proof import require_resumable
from milepost.training.stage.warm_start import warm_start

logger = Logger(__name__)


def start_afresh(context: TrainerContext, folder: Location) -> ActiveStage:
    model, source = new_model(context, 0), context.experiment.init_from
    if isinstance(source, WarmStart):
        report = context.ranks.together(lambda: warm_start(model, source))
        context.ranks.on_first(lambda: report.publish(folder / "warm_start.txt"))
    return begin(context, 0, model, None)


def grow_into(context: TrainerContext, old: ActiveStage, index: int) -> ActiveStage:
    model, grow = new_model(context, index), context.experiment.stages[index].grow
    old_model = old.model
    if context.parallel == "fsdp" and not parallel.is_sharded(model):
        old_model = new_model(context, old.index, whole=True)
        transfer(parallel.gathered_weights(old.model), old_model, strict_for=f"Stage {old.index}")
    with builders.building(context.job, "grow", index), torch.no_grad():
        if grow:
            _grow(grow, old_model, model)
        else:
            _copy_what_fits(old_model, model, warns=context.ranks.is_first)
    stage = begin(context, index, model, old)
    old.close(stage)
    return stage


def begin(
    context: TrainerContext, index: int, model: nn.Module, old: ActiveStage | None
) -> ActiveStage:
    stage = ActiveStage(context, index, model, old)
    stage.woken = _wake_pretrained(model, stage.optimized)
    return stage


def _grow(grow: Callable[[Any, Any], object], old_model: nn.Module, model: nn.Module) -> None:
    rehearsal = Rehearsal({MODEL: model})
    result = grow(old_model, model)
    require(
        not isinstance(result, nn.Module) or result in model.modules(),
        "grow must change the new model in place. A model that it returns would be lost.",
    )
    require_resumable(rehearsal, {MODEL: model})  # A resume builds the model without `grow`.


def _copy_what_fits(old_model: nn.Module, model: nn.Module, *, warns: bool) -> None:
    result = transfer(weights_of(old_model), model)
    unused = [f"{key} is {reason}" for key, reason in result.unused.items()]
    lists = {"Left in the stage before": unused, "Left fresh": result.fresh}
    left = [f"{label}: {first_few(items)}." for label, items in lists.items() if items]
    if left and warns:
        logger.warning("The new stage doesn't take over all weights. %s", " ".join(left))


def _wake_pretrained(model: nn.Module, optimized: Collection[torch.Tensor]) -> dict[str, nn.Module]:
    """Puts pretrained modules that are being trained into training mode, and returns them by name.

    `from_pretrained` leaves a model in evaluation mode without the user asking for it. A frozen
    teacher stays in that mode, and so does any other module, since there the user did ask.
    """
    woken: set[nn.Module] = set()
    parts = {}
    for name, module in wrappers.named_modules(model):
        is_peft = hasattr(type(module), "get_base_model")
        pretrained = module.get_base_model() if is_peft else module  # type: ignore[operator]
        is_from_a_loader = is_peft or hasattr(type(module), "from_pretrained")
        if is_from_a_loader and not pretrained.training and _is_trained(module, optimized):
            if module not in woken:
                parts[name] = module
            woken.update(module.modules())
    if woken:
        kept = modes.in_evaluation_mode(model) - woken
        modes.train_except(model, kept | modes.frozen_norms(model))
    return parts


def warn_of_idle_modules(stage: ActiveStage) -> None:
    """Warns once of a woken module that got no gradient, since it may be an unfrozen teacher."""
    woken, stage.woken = stage.woken, {}
    for optimizer in stage.optimizers:
        held = set(parameters_of(optimizer))
        stepped = {p for p in held if p.grad is not None or optimizer.state.get(p)}
        for name, part in woken.items() if stepped else ():
            if _is_trained(part, held) and stepped.isdisjoint(part.parameters()):
                logger.warning(
                    "%s was put into training mode, since the optimizer has its parameters, but it "
                    "got no gradient. If it is a teacher, call requires_grad_(False) on it, or "
                    "its dropout stays on.",
                    name,
                )


def announce_modes(model: nn.Module, optimized: Collection[torch.Tensor]) -> None:
    """Logs which modules stay in evaluation mode, as a warning if any of them is being trained."""
    outermost: dict[str, nn.Module] = {}
    covered: set[nn.Module] = set()
    for name, module in wrappers.named_modules(model):
        if not module.training and module not in covered:
            outermost[name or "the whole model"] = module
            covered.update(module.modules())
    if outermost:
        is_surprising = any(_is_trained(module, optimized) for module in outermost.values())
        level = logging.WARNING if is_surprising else logging.INFO
        logger.log(level, "In evaluation mode while training: %s.", first_few([*outermost], 8))


def _is_trained(module: nn.Module, optimized: Collection[torch.Tensor]) -> bool:
    return any(p.requires_grad and p in optimized for p in module.parameters())
