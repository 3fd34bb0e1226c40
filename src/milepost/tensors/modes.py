"""The one place that switches models and optimizers between training and evaluation.

It always calls their own `train` and `eval`, since those may do more than set a flag: loralib
merges an adapter into its weight, and a schedule-free optimizer moves the weights. Undoing such a
change rounds, so the tensors are put back from a backup.
"""

import functools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from milepost.tensors import private, wrappers
from milepost.tensors.backup import Backup
from milepost.tensors.optimizers import parameters_of, state_tensors

_FLAG_SETTERS = ("torch.", "transformers.modeling_utils")
"""The packages whose `train` and `eval` are known to leave the weights alone."""


def in_evaluation_mode(model: nn.Module) -> set[nn.Module]:
    """Returns the model's modules that are in evaluation mode now, itself included."""
    return {module for module in model.modules() if not module.training}


def switch(model: nn.Module, evaluating: Collection[nn.Module]) -> None:
    """Leaves these modules in evaluation mode, and all others in training mode."""
    # Parents come first, since their methods switch their children too.
    for _, module in model.named_modules(remove_duplicate=False):
        if module.training and module in evaluating:
            module.eval()
        elif not module.training and module not in evaluating:
            module.train()


def train_except(model: nn.Module, kept: Collection[nn.Module]) -> None:
    """Calls the model's `train`, but leaves the `kept` modules in evaluation mode.

    Any module that the model's own `train` leaves in evaluation mode stays so too.
    """
    with suppress(NotImplementedError):  # A program from `torch.export` has one mode only.
        model.train()
    switch(model, {*kept, *in_evaluation_mode(model)})


def frozen_norms(model: nn.Module) -> set[nn.Module]:
    """Returns the BatchNorms that are frozen, and would learn statistics in training mode."""
    return {
        module
        for module in in_evaluation_mode(model)
        if getattr(module, "track_running_stats", False)
        and {parameter.requires_grad for parameter in module.parameters()} == {False}
    }


def reacts_to_mode(module: nn.Module) -> bool:
    """Whether a module has a `train` or `eval` of its own, which may rewrite its weights."""
    return _overrides_modes(type(module))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _overrides_modes(kind: type[nn.Module]) -> bool:
    homes = [getattr(method, "__module__", "") for method in (kind.train, kind.eval)]
    return not all(home.startswith(_FLAG_SETTERS) for home in homes)


def mode_of_weights(model: nn.Module) -> list[str] | None:
    """Names the modules that react to their mode and are in evaluation mode.

    Weights have to be loaded in the mode in which they were saved, so a save records this. It is
    None where no module reacts to its mode.
    """
    if not any(map(reacts_to_mode, private.one_of_each_class(model))):
        return None
    named = wrappers.named_modules(model)
    return [name for name, module in named if reacts_to_mode(module) and not module.training]


def modes_for_weights(model: nn.Module, mode: Collection[str] | None) -> set[nn.Module]:
    """Returns the modules to `switch` to evaluation mode, for weights of this `mode_of_weights`.

    Modules that don't react to their mode keep the one that they have, as all do if `mode` is None.
    """
    return {
        module
        for name, module in wrappers.named_modules(model)
        if (name in mode if mode is not None and reacts_to_mode(module) else not module.training)
    }


@contextmanager
def switched(model: nn.Module, evaluating: Collection[nn.Module]) -> Iterator[None]:
    """Applies `switch` within the block, and puts each module's mode back afterwards."""
    before = in_evaluation_mode(model)
    try:
        switch(model, evaluating)
        yield
    finally:
        switch(model, before)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Runs the block in evaluation mode, without gradients, and leaves the model as it was.

    Its modes, its persistent buffers and any weights that evaluation rewrites are put back bit for
    bit.
    """
    reshard(model)
    before = in_evaluation_mode(model)
    with _backup_for_evaluation(model):
        try:
            model.eval()
            with torch.no_grad():
                yield
        finally:
            reshard(model)
            switch(model, before)


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns a module's own buffers, without the caches that it leaves out of its state dict."""
    buffers = module.named_buffers(recurse=False)
    return {name: b for name, b in buffers if name not in module._non_persistent_buffers_set}


def reshard(model: nn.Module) -> None:
    """Frees the gathered parameters that FSDP2 keeps after a forward pass with no backward."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()  # type: ignore[operator]


def _backup_for_evaluation(model: nn.Module) -> Backup:
    backup = Backup()
    for module in model.modules():
        # An embedding with `max_norm` rescales the rows that it looks up.
        if reacts_to_mode(module) or getattr(module, "max_norm", None):
            for parameter in module.parameters():
                backup.tensor(parameter)
        for parameter in module.parameters(recurse=False):
            backup.tensor(parameter, values=False)
        for name, buffer in saved_buffers(module).items():
            backup.tensor(buffer)
            backup.call(functools.partial(module._buffers.__setitem__, name, buffer))
    return backup


def has_modes(optimizer: Any) -> bool:
    """Whether an optimizer has `train` and `eval` methods, as a schedule-free one does."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def train_optimizers(optimizers: Iterable[Any]) -> None:
    """Puts those of the optimizers that have modes into training mode."""
    for optimizer in filter(has_modes, optimizers):
        optimizer.train()


@contextmanager
def optimizers_evaluating(optimizers: Iterable[Any]) -> Iterator[None]:
    """Puts the optimizers that have modes into evaluation mode, within the block.

    The parameters are then those that they want scored. Afterwards the optimizers are in training
    mode, with their state and parameters as they were, bit for bit.
    """
    switching = list(filter(has_modes, optimizers))
    with Backup() as backup:
        for optimizer in switching:
            backup.contents(optimizer.state)
            for tensor in (*parameters_of(optimizer), *state_tensors(optimizer)):
                backup.tensor(tensor)
        try:
            for optimizer in switching:
                optimizer.eval()
            yield
        finally:
            train_optimizers(switching)
