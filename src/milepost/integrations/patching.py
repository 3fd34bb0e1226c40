"""Makes the stock trainers resumable, for frameworks that build the Trainer themselves.

A host is patched when it is imported, so that a program pays only for the one that it uses.
"""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLUG_INS = {
    "transformers.trainer": "transformers.transformers_trainer",
    "lightning.pytorch.trainer.trainer": "lightning.overrides",
    "pytorch_lightning.trainer.trainer": "lightning.overrides",
}
"""For each module with a stock `Trainer`, the one that has its `OVERRIDES`."""
_NAMES = {
    "transformers.transformers_trainer": ("__init__", "train", "_save", "push_to_hub"),
    "lightning.overrides": ("__init__", "fit", "_run", "save_checkpoint"),
}
"""The keys of each one's `OVERRIDES`, which can't be read while its host is being imported."""


def patch() -> None:
    """From here on, the stock trainers and all their subclasses save and resume as ours do.

    That is Transformers' Trainer and Lightning's, under either of its package names, whether they
    are imported already or only later. Call it in each rank's process, before a trainer is made.
    `milepost run -- COMMAND` does that for you.
    """
    if not any(isinstance(finder, _PatchOnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _PatchOnImport())
        for name in _PLUG_INS.keys() & sys.modules.keys():
            _patch(sys.modules[name])


def _patch(module: Any) -> None:
    plug_in = _PLUG_INS[module.__name__]
    for name in _NAMES[plug_in]:
        setattr(module.Trainer, name, _overriding(getattr(module.Trainer, name), plug_in, name))


def _overriding(stock: Callable[..., Any], plug_in: str, name: str) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: object, *arguments: Any, **keywords: Any) -> Any:
        # Only now, since the plug-in imports the host, which was still being imported before.
        overrides = importlib.import_module(f"milepost.integrations.{plug_in}").OVERRIDES
        return overrides[name](functools.partial(stock, self), self, *arguments, **keywords)

    return method


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and name in _PLUG_INS)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
