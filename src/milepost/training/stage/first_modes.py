"""Decides which modules of a new stage stay in evaluation mode, and says which do."""

import logging
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.errors import first_few
from milepost.tensors import modes, wrappers
from milepost.tensors.optimizers import parameters_of

logger = logging.getLogger(__name__)


def wake_pretrained(model: nn.Module, optimized: Collection[torch.Tensor]) -> dict[str, nn.Module]:
    """`from_pretrained` gives a model in evaluation mode, which is no wish of the user's.

    Such a part is put into training mode if it is being trained, itself or through peft. A teacher
    isn't, and any other module is in evaluation mode because someone has asked for that.
    Returns the parts that were switched, by name.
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


def warn_of_idle(woken: Mapping[str, nn.Module], optimizers: Iterable[Optimizer]) -> None:
    """After the first step. A part that it didn't train may be a teacher that isn't frozen."""
    for optimizer in optimizers:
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


def announce(model: nn.Module, optimized: Collection[torch.Tensor]) -> None:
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
