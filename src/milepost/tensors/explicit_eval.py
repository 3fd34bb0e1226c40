"""Tells an `eval()` that the user asked for from the one with which a loader ends.

`from_pretrained` returns a model in evaluation mode, and a model that is being fine-tuned must
leave it. A teacher on which the user has called `eval()` must not. The two modules look the same
afterwards, and torch has no hook for a change of mode, so `Module.train` is wrapped while the
user's builders run.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn

_LIBRARIES = ("transformers.", "peft.", "diffusers.", "huggingface_hub.")
"""These call `eval()` as they load models and adapters, and not because the user wants it."""

_asked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_wrapping = threading.RLock()


@contextmanager
def recording() -> Iterator[None]:
    """Notes each module on which the user's code within the block calls `eval()`."""
    with _wrapping:
        original = nn.Module.train

        @functools.wraps(original)
        def train(module: nn.Module, mode: bool = True) -> Any:
            if mode:
                _asked.discard(module)
            elif _is_asked_for(inspect.currentframe()):
                _asked.add(module)
            return original(module, mode)

        nn.Module.train = train  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            nn.Module.train = original  # type: ignore[method-assign]


def asked_for(model: nn.Module) -> list[nn.Module]:
    """Returns the submodules on which the user called `eval()` during a `recording`.

    The model itself doesn't count.
    """
    return [module for module in model.modules() if module in _asked and module is not model]


def _is_asked_for(wrapper: FrameType | None) -> bool:
    """Whether the call of `train(False)` in this frame is the user's, and for this very module."""
    frame = wrapper and wrapper.f_back
    while wrapper and frame and frame.f_code.co_name in ("train", "eval"):
        if frame.f_code is wrapper.f_code:  # A parent is passing its own call on.
            return False
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        return False
    # A constructor that freezes one of its parts means it, even where a loader has called it.
    while frame and frame.f_code.co_name != "__init__":
        if frame.f_code.co_name.endswith("from_pretrained"):
            return False
        frame = frame.f_back
    return True
