"""Sees through `torch.compile`, DDP and activation checkpointing, which change a model's names.

Checkpoints use *plain* names, as the model has without any wrapper, so that a run can be resumed or
scored with other wrappers.
"""

import re
from collections.abc import Collection

from torch import nn

RECOMPUTED = "_checkpoint_wrapped_module"
"""What activation checkpointing adds to modules' and parameters' names, but not to a state dict."""

_ADDED = re.compile(rf"(?<![^.])(_orig_mod|{RECOMPUTED})(\.|$)")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrap(module: nn.Module) -> nn.Module:
    """Returns the module inside any `torch.compile`, DDP or `DataParallel` that is around it."""
    while True:
        name = "module" if isinstance(module, _PARALLEL) else "_orig_mod"
        if name not in module._modules:  # TorchScript's isn't a dict, and has no `get`.
            return module
        module = module.get_submodule(name)


def plain_name(name: str) -> str:
    """Returns a name without the parts that `torch.compile` and activation checkpointing add.

    DDP's "module" stays, since a model may have a submodule of that name. See `plain_keys`.
    """
    if "_orig_mod" not in name and RECOMPUTED not in name:
        return name
    return _ADDED.sub("", name).removesuffix(".")


def plain_keys(module: nn.Module, keys: Collection[str]) -> list[str]:
    """Returns the keys of an unwrapped module, without what any wrapper inside it has added."""
    plain = list(map(plain_name, keys))
    if any("module" in key for key in plain):
        wrappers = {
            f"{plain_name(name)}."
            for name, child in module.named_modules(remove_duplicate=False)
            if isinstance(child, _PARALLEL)
        }
        for prefix in sorted(wrappers, key=len, reverse=True):
            long = f"{prefix}module."
            plain = [
                (prefix + key[len(long) :]).removesuffix(".") if f"{key}.".startswith(long) else key
                for key in plain
            ]
    return plain


def without_wrapper_prefixes(saved: Collection[str], live: Collection[str]) -> list[str]:
    """Returns the plain keys of a `saved` state dict that may come from a wrapped model.

    "module." is removed only if every key begins with it, and none is among the `live` keys.
    """
    keys = list(map(plain_name, saved))
    if all(key.startswith("module.") for key in keys) and not any(key in live for key in keys):
        return [key.removeprefix("module.") for key in keys]
    return keys


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters by their plain names. A tied one is listed once."""
    module = unwrap(module)
    parameters = dict(module.named_parameters())
    return dict(zip(plain_keys(module, parameters), parameters.values(), strict=True))


def named_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Returns the modules with their plain names, parents first, and shared ones under each name.

    A wrapper within the model has the name of the module in it.
    """
    module = unwrap(module)
    modules = dict(module.named_modules(remove_duplicate=False))
    return list(zip(plain_keys(module, modules), modules.values(), strict=True))
